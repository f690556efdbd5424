"""The changes that the tuner tries on a matmul's plan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tvm_tile.schedules.common.search import (
    Change,
    Search,
    launch_changes,
    pipeline_changes,
    size_changes,
    split_changes,
)

if TYPE_CHECKING:
    from tvm_tile.schedules.matmul_plan import MatmulPlan


def changes(plan: "MatmulPlan", search: Search) -> Iterator[Change]:
    multiprocessors = search.multiprocessors
    yield from size_changes(plan, "rows", "columns", "depth")
    if multiprocessors is None:
        return
    yield from pipeline_changes(plan, "columns", multiprocessors)
    if plan.engine == "wgmma":
        yield from _wgmma_changes(plan, search)
    yield {"stream": not plan.stream, "fill": plan.fill or plan.blocks or multiprocessors}
    yield from split_changes(plan, multiprocessors)
    yield from launch_changes(plan, search)


def _wgmma_changes(plan: "MatmulPlan", search: Search) -> Iterator[Change]:
    if search.problem["weight_bits"]:
        yield {"unpack_ahead": not plan.unpack_ahead}
    yield {"cluster": 1, "across": False}
    yield {"cluster": 2, "across": False}
    yield {"cluster": 2, "across": True}
    yield {"columns": plan.columns + 16}
    if plan.columns > 16:
        yield {"columns": plan.columns - 16}
    yield {"pingpong": False, "warps": (plan.rows // 16, 1)}
    yield {"pingpong": True, "warps": (4, 1)}
    yield {"transposed": not plan.transposed}
    if not plan.fill or plan.stream:  # A split's partial sums have 32 bits.
        yield {"stmatrix": not plan.stmatrix}
