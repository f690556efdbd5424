"""Group the steps that can share one loop over their elements."""

from collections.abc import Callable, Hashable, Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.kernel.steps import (
    MapStep,
    ReduceStep,
    StoreStep,
)
from tvm_tile.kernel.tree import Step


def _effects(steps: Sequence[Step]) -> tuple[set[Hashable], set[Hashable]]:
    """What steps read and what they write. Arrays may be views of each other, so they count as one."""
    reads: set[Hashable] = {name for step in steps for name in step.reads}
    writes: set[Hashable] = {name for step in steps for name in step.writes}
    if ir.array_reads([step.stmt for step in steps]):
        reads.add(None)
    if _arrays(steps)[1]:
        writes.add(None)
    return reads, writes


def _conflicts(a: Sequence[Step], b: Sequence[Step]) -> set[Hashable]:
    (a_reads, a_writes), (b_reads, b_writes) = _effects(a), _effects(b)
    return a_writes & (b_reads | b_writes) | a_reads & b_writes


def _arrays(steps: Sequence[Step]) -> tuple[set[ir.Buffer], set[ir.Buffer]]:
    statements = [step.stmt for step in steps]
    stores = {
        each.buffer for each in ir.collect(statements, tirx.BufferStore) if each.buffer.scope() == "global"
    }
    return {each.source for each in ir.array_reads(statements)}, stores


def _can_share(group: Sequence[Step], step: Step) -> bool:
    """Whether `step` may handle an element before `group` has handled the ones after it."""
    if any(isinstance(each, StoreStep) for each in group) and None in _conflicts(group, [step]):
        return False
    if _arrays(group)[0] & _arrays([step])[1]:
        return False
    results = {name for each in (*group, step) if isinstance(each, ReduceStep) for name in each.writes}
    return results.isdisjoint(_conflicts(group, [step]))


def _with_late_loads(steps: Sequence[Step]) -> list[Step]:
    """Each tile that comes from arrays is loaded just before it is needed, where it may share that loop."""
    ordered: list[Step] = []
    loads: list[Step] = []
    for step in steps:
        due = [load for load in loads if _conflicts([load], [step])]
        ordered += due
        loads = [load for load in loads if load not in due]
        is_load = isinstance(step, MapStep) and not step.reads and ir.array_reads(step.stmt)
        (loads if is_load else ordered).append(step)
    return ordered + loads


def fuse(steps: Sequence[Step], loop_of: Callable[[Step], Hashable | None]) -> list[list[Step]]:
    """The steps in groups, in an order that gives the same results. A loop of None is never shared."""
    groups: list[list[Step]] = []
    for step in _with_late_loads(steps):
        loop, joined = loop_of(step), []
        for n in reversed(range(len(groups) if loop is not None else 0)):
            later = [each for group in groups[n + 1 :] for each in group]
            if loop_of(groups[n][0]) == loop:
                # The earlier group waits for this step, if nothing between them needs it sooner.
                if _can_share(groups[n], step) and not _conflicts(groups[n], later):
                    joined = groups.pop(n)
                break
        groups.append([*joined, step])
    return groups
