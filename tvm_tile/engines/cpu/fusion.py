"""Group the steps that can share one loop over their elements."""

from collections.abc import Callable, Hashable, Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.kernel.steps import Work


def _effects(works: Sequence[Work]) -> tuple[set[Hashable], set[Hashable]]:
    """What steps read and what they write. Arrays may be views of each other, so they count as one."""
    reads: set[Hashable] = {name for work in works for name in work.reads}
    writes: set[Hashable] = {name for work in works for name in work.writes}
    if ir.array_reads([work.stmt for work in works]):
        reads.add(None)
    if _arrays(works)[1]:
        writes.add(None)
    return reads, writes


def _conflicts(a: Sequence[Work], b: Sequence[Work]) -> set[Hashable]:
    (a_reads, a_writes), (b_reads, b_writes) = _effects(a), _effects(b)
    return a_writes & (b_reads | b_writes) | a_reads & b_writes


def _arrays(works: Sequence[Work]) -> tuple[set[ir.Buffer], set[ir.Buffer]]:
    statements = [work.stmt for work in works]
    stores = {
        each.buffer for each in ir.collect(statements, tirx.BufferStore) if each.buffer.scope() == "global"
    }
    return {each.source for each in ir.array_reads(statements)}, stores


def _can_share(group: Sequence[Work], work: Work) -> bool:
    """Whether `work` may handle an element before `group` has handled the ones after it."""
    if any(each.kind == "store" for each in group) and None in _conflicts(group, [work]):
        return False
    if _arrays(group)[0] & _arrays([work])[1]:
        return False
    results = {name for each in (*group, work) if each.kind == "reduce" for name in each.writes}
    return results.isdisjoint(_conflicts(group, [work]))


def fuse(works: Sequence[Work], loop_of: Callable[[Work], Hashable | None]) -> list[list[Work]]:
    """The steps in groups, in an order that gives the same results. A loop of None is never shared."""
    groups: list[list[Work]] = []
    for work in works:
        loop, joined = loop_of(work), []
        for n in reversed(range(len(groups) if loop is not None else 0)):
            later = [each for group in groups[n + 1 :] for each in group]
            if loop_of(groups[n][0]) == loop:
                # The earlier group waits for this step, if nothing between them needs it sooner.
                if _can_share(groups[n], work) and not _conflicts(groups[n], later):
                    joined = groups.pop(n)
                break
        groups.append([*joined, work])
    return groups
