"""The changes that the tuner tries on a matmul's plan."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tvm_tile.schedules.common.search import Change, pipeline_changes, size_changes, split_changes

if TYPE_CHECKING:
    from tvm_tile.schedules.matmul_plan import MatmulPlan


def changes(plan: "MatmulPlan", multiprocessors: int | None) -> Iterator[Change]:
    yield from size_changes(plan, "rows", "columns", "depth")
    if multiprocessors is None:
        return
    yield from pipeline_changes(plan, "columns", multiprocessors)
    if plan.engine == "wgmma":
        yield from _wgmma_changes(plan)
    yield {"stream": not plan.stream, "fill": plan.fill or plan.blocks or multiprocessors}
    yield from split_changes(plan, multiprocessors)


def _wgmma_changes(plan: "MatmulPlan") -> Iterator[Change]:
    yield {"cluster": 1, "across": False}
    yield {"cluster": 2, "across": False}
    yield {"cluster": 2, "across": True}
    yield {"columns": plan.columns + 16}
    if plan.columns > 16:
        yield {"columns": plan.columns - 16}
    yield {"pingpong": False, "warps": (plan.rows // 16, 1)}
    yield {"pingpong": True, "warps": (4, 1)}
    yield {"transposed": not plan.transposed}
