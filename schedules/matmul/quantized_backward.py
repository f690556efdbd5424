"""The gradient of a product's input, when its weights are quantised. They are unpacked a tile at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines import engine_for
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.fields import option, reads, writes
from tvm_tile.schedules.common.views import View, runs
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH as DEPTH
from tvm_tile.tile.primitives import accumulator_dtype

from .quantized import Weights
from .quantized_op import FLOATS, QuantizedMatmul


class QuantizedBackwardPlan(NamedTuple):
    """A block computes `rows` rows of dA for one packed block of weights, `depth` columns of dC at a time."""

    engine: str
    rows: int
    depth: int
    warps: tuple[int, int] = (1, 1)
    stages: int = 1


def plan_quantized_backward(target: Any, dtype: str, engine: str | None, m: int) -> QuantizedBackwardPlan:
    """Each weight is unpacked once for each block of rows, so those are as tall as registers allow."""
    engine = engine_for(engine, target, dtype)
    if engine == "cpu":
        return QuantizedBackwardPlan(engine, 256 if m > 64 else 64, 128)
    if engine == "simt":
        return QuantizedBackwardPlan(engine, 32 if dtype == "float64" else 64, 16, (2, 4), 2)
    if engine == "wgmma":
        return QuantizedBackwardPlan(engine, 128, 64, (8, 1), 3)
    return QuantizedBackwardPlan(engine, 128, 32, (2, 4), 2)


def times_transposed(
    dc: Buffer,
    rows: Sequence[Expr],
    weights: Weights,
    matrix: Sequence[Expr],
    column: Expr,
    n: Expr,
    plan: QuantizedBackwardPlan,
) -> tt.Tile:
    """A tile of `dc @ weights.T`, from the index `rows` and from `column` on. A stack takes a `matrix`."""
    total = tt.Tile((plan.rows, DEPTH), dtype=accumulator_dtype(weights.dtype), name="total")
    with tt.pipeline(op.ceildiv(n, plan.depth), stages=plan.stages) as step:
        start = step * plan.depth
        left = tt.Query(tt.Strided(dc, (*rows, start), (plan.rows, plan.depth)))
        total.add_product(left, tt.Value(weights.query(matrix, (start, column), (plan.depth, DEPTH))))
    return total


class QuantizedMatmulBackward(WholeOp, name="tt.quantized_matmul_backward", trusted=True):
    """dA = dC @ weights.T, which is the gradient of the A of `tt.quantized_matmul`."""

    dC: View = reads(FLOATS)
    W: View = reads(QuantizedMatmul.fields["W"].dtypes, array_name="b")
    scales: View = reads(FLOATS)
    dA: View = writes(FLOATS)
    depth: int = option(only="arrays")
    group: int | None = DEPTH

    planner = plan_quantized_backward

    @property
    def _forward(self) -> QuantizedMatmul:
        return QuantizedMatmul(A=self.dA, W=self.W, scales=self.scales, C=self.dC, group=self.group)

    def results(self) -> Results:
        return {"dA": ((*self.dC.shape[:-1], self.depth), self.dC.dtype)}

    def from_arrays(self) -> Self:
        return self.replace(dC=self.dC.with_rank(2), dA=self.dA.with_rank(2))

    def rules(self) -> list[op.Rule]:
        same_rows = op.equal(op.shape_of(self.dA)[:-1], op.shape_of(self.dC)[:-1])
        return [*self._forward.rules(), (same_rows, "dA and dC may differ only in their last axis")]

    def check(self) -> None:
        if self.dA.dtype != self.dC.dtype:
            raise TypeError(f"dA must have dC's dtype, {self.dC.dtype}, not {self.dA.dtype}")
        self._forward.check()

    def canonical(self) -> Self:
        last = self.dC.ndim - 1
        axes = [*(runs(range(last), self.dC, self.dA) or [[]]), [last]]
        return self.replace(dC=self.dC.merge(axes), dA=self.dA.merge(axes))

    def problem(self) -> dict[str, Any]:
        return {"dtype": self.dC.dtype, "m": self.dC.shape[-2]}

    def specialised(self, plan: QuantizedBackwardPlan) -> Self:
        return self.replace(W=self.W.fixed(-1))

    def describe(self, plan: QuantizedBackwardPlan, target: Any) -> None:
        (*batch, m, n), k = op.shape_of(self.dC), op.shape_of(self.dA)[-1]
        weights = Weights(self.W.buffer, self.scales.buffer, self.group, self.dC.dtype)
        extents = *batch, op.ceildiv(m, plan.rows), op.ceildiv(k, DEPTH)
        with tt.grid(*extents, engine=plan.engine, warps=plan.warps, name="quantized_backward") as index:
            outer, row, column = index[:-2], index[-2] * plan.rows, index[-1] * DEPTH
            total = times_transposed(self.dC.buffer, (*outer, row), weights, (), column, ir.i32(n), plan)
            total.store(tt.Strided(self.dA.buffer, (*outer, row, column), total.shape))
