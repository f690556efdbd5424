"""The gradient of a grouped product's input, when its experts are quantised."""

from typing import Any, Self

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.fields import option, reads, writes
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.matmul.quantized import Weights
from tvm_tile.schedules.matmul.quantized_backward import (
    QuantizedBackwardPlan,
    plan_quantized_backward,
    times_transposed,
)
from tvm_tile.schedules.matmul.quantized_op import FLOATS
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH as DEPTH

from .offsets import Groups
from .op import QuantizedGroupedMatmul


class QuantizedGroupedBackward(WholeOp, name="tt.quantized_grouped_backward", trusted=True):
    """dA[rows] = dC[rows] @ weights[g].T, the gradient of the A of `tt.quantized_grouped_matmul`."""

    dC: View = reads(FLOATS)
    W: View = reads(QuantizedGroupedMatmul.fields["W"].dtypes, array_name="b")
    scales: View = reads(FLOATS)
    offsets: View = reads(QuantizedGroupedMatmul.fields["offsets"].dtypes)
    dA: View = writes(FLOATS)
    depth: int = option(only="arrays")
    group: int | None = DEPTH

    planner = plan_quantized_backward

    @property
    def _forward(self) -> QuantizedGroupedMatmul:
        weights = self.arrays("W", "scales", "offsets")
        return QuantizedGroupedMatmul(A=self.dA, C=self.dC, **weights, group=self.group)

    def results(self) -> Results:
        return {"dA": ((*self.dC.shape[:-1], self.depth), self.dC.dtype)}

    def rules(self) -> list[op.Rule]:
        return self._forward.rules()

    def check(self) -> None:
        if self.dA.dtype != self.dC.dtype:
            raise TypeError(f"dA must have dC's dtype, {self.dC.dtype}, not {self.dA.dtype}")
        self._forward.check()

    def problem(self) -> dict[str, Any]:
        return {"dtype": self.dC.dtype, "m": self._forward.problem()["m"]}

    def specialised(self, plan: QuantizedBackwardPlan) -> Self:
        return self.replace(W=self.W.fixed(-1), offsets=self.offsets.unaligned())

    def describe(self, plan: QuantizedBackwardPlan, target: Any) -> None:
        (rows, n), k = map(ir.i32, op.shape_of(self.dC)), op.shape_of(self.dA)[1]
        weights = Weights(self.W.buffer, self.scales.buffer, self.group, self.dC.dtype)
        groups = Groups.for_engine(plan.engine, self.offsets.buffer, rows)
        extents = groups.most_tiles(plan.rows), op.ceildiv(k, DEPTH)
        with tt.grid(*extents, engine=plan.engine, warps=plan.warps, name="backward") as (line, part):
            tile, column = groups.tile(line, plan.rows), part * DEPTH
            terms = tirx.Select(tile.count > 0, n, 0)
            total = times_transposed(self.dC.buffer, [tile.first], weights, [tile.group], column, terms, plan)
            total.store(
                tt.Strided(self.dA.buffer, (tile.first, column), total.shape, valid=(tile.count, None))
            )
