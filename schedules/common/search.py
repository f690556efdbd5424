"""What a plan needs in order to tell the tuner and its tables about itself.

A plan is a NamedTuple, which a planner returns for `(target, **problem)`. It may have these methods:

- `candidates(search)`: the plans to try first, starting with itself. By default there are no others.
- `neighbours(search)`: the plans one change away. By default each count is doubled and halved.
- `serves(measured, asked)`: whether a winner for one problem suits another of its class. By default it does.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, TypeVar

from tvm_tile.engines.cuda import dependent_launch

from .devices import multiprocessors

T = TypeVar("T")
Change = dict[str, Any]
"""New values for some of a plan's fields."""

ADDED = "added"
Added = Annotated[T, ADDED]
"""Marks a planner's argument that older tables lack. An entry without it serves every value of it."""
MOST_WARPS = 16


class Search(NamedTuple):
    """One problem that is being tuned."""

    target: Any
    problem: dict[str, Any]
    """The planner's arguments after the target, by name."""
    multiprocessors: int | None
    """Those of the GPU that times the plans. None on a CPU."""

    def rescaled(self, plan: Any) -> Any:
        """`plan`, with its counts of blocks in proportion to the GPU, which may be a remote one."""
        if self.multiprocessors is None:
            return plan
        assumed = multiprocessors(self.target)
        if getattr(plan, "blocks", None):
            clusters = plan.blocks * self.multiprocessors // assumed // plan.cluster
            plan = plan._replace(blocks=clusters * plan.cluster)
        return plan._replace(fill=plan.fill * self.multiprocessors // assumed)


def changed(plan: Any, changes: Iterable[Change]) -> list[Any]:
    return [plan._replace(**change) for change in changes]


def around(count: int) -> tuple[int, ...]:
    return (count * 2, count // 2) if count > 1 else (2,)


def size_changes(plan: Any, *names: str) -> Iterator[Change]:
    """Each of these fields doubled and halved."""
    for name in names:
        for size in around(getattr(plan, name)):
            yield {name: size}


def split_changes(plan: Any, first_fill: int) -> Iterator[Change]:
    """A split switched on, or else off, finer and coarser. Clusters do not split."""
    if plan.cluster > 1:
        return
    for fill in (0, *around(plan.fill)) if plan.fill else (first_fill,):
        yield {"fill": fill}


def launch_changes(plan: Any, search: Search) -> Iterator[Change]:
    """A split's merge, with or without an early start."""
    if plan.fill and dependent_launch.is_available(search.target):
        yield {"launch_dependents": not plan.launch_dependents}


def pipeline_changes(plan: Any, width: str, multiprocessors: int) -> Iterator[Change]:
    """Other stages, warps and persistent blocks for a GPU's tile of `rows` by the field `width`."""
    for stages in (plan.stages + 1, plan.stages - 1):
        if stages >= 2:
            yield {"stages": stages}
    down, across = plan.warps
    for warps in (down * 2, down * 3 // 2, down // 2):
        yield {"warps": (warps, across), "rows": plan.rows * warps // down}
    for warps in (down * 2, down // 2):
        yield {"warps": (warps, across)}
    if plan.engine == "wgmma":
        # Three quarters of the width can leave the last wave of tiles fuller.
        yield {width: getattr(plan, width) * 3 // 4}
        yield {"blocks": None if plan.blocks else multiprocessors // 2 * 2}
    else:
        for warps in (across * 2, across // 2):
            yield {"warps": (down, warps)}


def has_usable_warps(plan: Any) -> bool:
    return bool(1 <= plan.warps[0] * plan.warps[1] <= MOST_WARPS)
