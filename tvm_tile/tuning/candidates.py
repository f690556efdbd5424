"""The plans worth trying: those that the planner itself weighs, and each plan's neighbours."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm_tile.schedules.attention import AttentionPlan, attention_plans
from tvm_tile.schedules.attention.plan import attention_fits
from tvm_tile.schedules.common.devices import multiprocessors, shared_room
from tvm_tile.schedules.matmul_plan import MatmulPlan, matmul_plans, matmul_shared_bytes, ranked_plans
from tvm_tile.schedules.reduce.plan import ReducePlan, RowPlan
from tvm_tile.tile.primitives import LARGEST_CLUSTER
from tvm_tile.toolchain.archs import has_clusters

KINDS = (MatmulPlan, AttentionPlan, ReducePlan, RowPlan)
_RANKED = 12
"""How many of a matmul's plans are tried first, in the order of the cost model."""
Change = dict[str, Any]


@dataclass(frozen=True)
class Space:
    """The candidates for one problem. `sms` is the device's count of multiprocessors, None on a CPU."""

    target: Any
    problem: dict[str, Any]
    sms: int | None

    def seeds(self, default: Any) -> list[Any]:
        """The default, then the other plans that its planner knows."""
        others = []
        if isinstance(default, MatmulPlan):
            others = self._ask(matmul_plans) if self.sms is None else self._ask(ranked_plans)[:_RANKED]
        elif isinstance(default, AttentionPlan):
            others = self._ask(attention_plans, rows=self.problem["group"] * self.problem["queries"])
        return list(dict.fromkeys(map(self._for_device, [default, *others])))

    def neighbours(self, plan: Any) -> list[Any]:
        """The plans one change away. The compiler still refuses some of them."""
        if isinstance(plan, RowPlan):
            changes = [*_row_changes(plan)]
        else:
            sizes = _reduce_changes(plan) if isinstance(plan, ReducePlan) else self._tile_changes(plan)
            changes = [*sizes, *self._splits(plan)]
        if isinstance(plan, RowPlan | ReducePlan) and self.sms and has_clusters(str(self.target.arch)):
            changes += _cluster_changes(plan)
        plans = (plan._replace(**change) for change in changes)
        return [each for each in dict.fromkeys(plans) if each != plan and self._fits(each)]

    def _ask(self, plans: Callable[..., list[Any]], **more: Any) -> list[Any]:
        known, wanted = {**self.problem, **more}, inspect.signature(plans).parameters
        return plans(self.target, **{name: value for name, value in known.items() if name in wanted})

    def _for_device(self, plan: Any) -> Any:
        """Planners count this machine's multiprocessors, and a remote card may have another number."""
        if self.sms is None or isinstance(plan, RowPlan):
            return plan
        assumed, cluster = multiprocessors(self.target), getattr(plan, "cluster", 1)
        if getattr(plan, "blocks", None):
            plan = plan._replace(blocks=plan.blocks * self.sms // assumed // cluster * cluster)
        return plan._replace(fill=plan.fill * self.sms // assumed)

    def _tile_changes(self, plan: Any) -> Iterator[Change]:
        sizes = ("rows", "columns", "depth") if isinstance(plan, MatmulPlan) else ("rows", "keys")
        yield from ({name: size} for name in sizes for size in _around(getattr(plan, name)))
        if self.sms is None:
            return
        if isinstance(plan, AttentionPlan):
            yield from self._attention_changes(plan)
        down, across = plan.warps
        yield from ({"stages": stages} for stages in (plan.stages + 1, plan.stages - 1) if stages >= 2)
        for warps in (down * 2, down * 3 // 2, down // 2):
            yield {"warps": (warps, across), "rows": plan.rows * warps // down}
        yield from ({"warps": (warps, across)} for warps in (down * 2, down // 2))
        if plan.engine != "wgmma":
            yield from ({"warps": (down, warps)} for warps in (across * 2, across // 2))
            return
        # Three quarters of the width can leave the last wave of tiles fuller.
        yield {sizes[1]: getattr(plan, sizes[1]) * 3 // 4}
        yield {"blocks": None if plan.blocks else self.sms // 2 * 2}
        if isinstance(plan, MatmulPlan):
            yield from _wgmma_matmul_changes(plan)

    def _attention_changes(self, plan: AttentionPlan) -> Iterator[Change]:
        if self.problem["group"] > 1:
            yield {"packed": not plan.packed}
        if self.problem["indexed"]:
            yield {"staged": not plan.staged}
        if plan.engine == "wgmma":
            yield {"cluster": 3 - plan.cluster}
            yield from ({"keys": plan.keys + more} for more in (16, 32, 48, -16) if plan.keys + more > 0)

    def _splits(self, plan: Any) -> Iterator[Change]:
        if self.sms is not None and isinstance(plan, MatmulPlan):
            yield {"stream": not plan.stream, "fill": plan.fill or plan.blocks or self.sms}
        if self.sms is not None and getattr(plan, "cluster", 1) == 1:
            first = self.sms * (8 if isinstance(plan, ReducePlan) else 1)
            yield from ({"fill": fill} for fill in ((0, *_around(plan.fill)) if plan.fill else (first,)))

    def _fits(self, plan: Any) -> bool:
        """A winner serves operands in any order and with any option, so it must fit the worst of them."""
        if isinstance(plan, ReducePlan | RowPlan):
            return min(plan.outputs, plan.threads, plan.vector) >= 1
        if self.sms is None:
            return bool(plan.rows >= 1)
        if not 1 <= plan.warps[0] * plan.warps[1] <= 16:
            return False
        if isinstance(plan, AttentionPlan):
            return attention_fits(self.target, self.problem["dtype"], self.problem["dims"], plan)
        if plan.pingpong and not (plan.blocks and plan.warps == (4, 1)):
            return False
        needed = matmul_shared_bytes(plan, self.problem["dtype"], self.problem["weight_bits"])
        accumulators = plan.rows * plan.columns // (32 * plan.warps[0] * plan.warps[1])
        return needed <= shared_room(self.target) and accumulators <= 192


def _wgmma_matmul_changes(plan: MatmulPlan) -> Iterator[Change]:
    yield from ({"cluster": n, "across": across} for n, across in ((1, False), (2, False), (2, True)))
    yield from ({"columns": plan.columns + more} for more in (16, -16) if plan.columns + more > 0)
    yield {"pingpong": False, "warps": (plan.rows // 16, 1)}
    yield {"pingpong": True, "warps": (4, 1)}
    yield {"transposed": not plan.transposed}


def _reduce_changes(plan: ReducePlan) -> Iterator[Change]:
    yield {"outputs": plan.outputs * 2, "threads": plan.threads // 2}
    yield {"outputs": plan.outputs // 2, "threads": plan.threads * 2}
    for name in ("outputs", "threads", "vector", "steps"):
        yield from ({name: size} for size in _around(getattr(plan, name)))


def _row_changes(plan: RowPlan) -> Iterator[Change]:
    """A block keeps its width unless rows are split, or it might not hold the longest rows of the class."""
    yield from ({"outputs": outputs} for outputs in _around(plan.outputs))
    yield {"threads": plan.threads // 2, "steps": plan.steps * 2}
    if plan.steps % 2 == 0:
        yield {"threads": plan.threads * 2, "steps": plan.steps // 2}
    if plan.split:
        yield from ({"steps": steps} for steps in _around(plan.steps))


def _cluster_changes(plan: RowPlan | ReducePlan) -> Iterator[Change]:
    """A held row keeps its threads. A walk keeps the size of its blocks."""
    for cluster in _around(plan.cluster):
        threads = plan.threads if isinstance(plan, RowPlan) else plan.threads * cluster // plan.cluster
        if cluster <= min(LARGEST_CLUSTER, threads):
            yield {"cluster": cluster, "threads": threads}


def _around(size: int) -> tuple[int, ...]:
    return (size * 2, size // 2) if size > 1 else (2,)
