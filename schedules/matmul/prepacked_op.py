"""The declaration of `T.tt.prepacked_matmul`: a product on the CPU whose weights were packed beforehand.

Weights of shape (K, N) are stored as (N / 64, K, 64), in the order that the microkernel reads them. So no
call packs them, and they come from memory as one run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines import Unsupported, engine_for
from tvm_tile.engines.cpu.operand_layouts import SOME_LINES
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import cpu_plans
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.common.fields import option, reads, user_function, writes
from tvm_tile.schedules.common.plans import by_rows
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results
from tvm_tile.schedules.matmul_plan import MatmulPlan

from .canonical import as_matrices, fold_batch, result_shape
from .epilogue import ELEMENTWISE, check_epilogue, epilogue_of, epilogue_rules
from .kernel import Corner, Matrices, Shape
from .multiply import multiply
from .op import ProductOp

DTYPES = ("float32", "float64")
"""The microkernel reads these as they are stored."""


class PrepackedPlan(NamedTuple):
    """A `MatmulPlan` whose tile is one panel wide."""

    engine: str
    rows: int
    depth: int
    fill: int = 0


def plan_prepacked(
    target: Any, dtype: str, engine: str | None, batch: int, m: int, n: int, k: int, fused: bool = False
) -> PrepackedPlan:
    if engine_for(engine, target, dtype) != "cpu":
        raise Unsupported("weights from tt.prepack are for the CPU; on a GPU, pass the matrix itself")
    return PrepackedPlan("cpu", *cpu_plans.prepacked_tile(dtype, batch, m, n, k))


@dataclass(frozen=True)
class Panels(Matrices):
    """A right operand that is stored as (..., panel, depth, column). A tile is one panel wide."""

    @property
    def width(self) -> int:
        return int(self.buffer.shape[-1])

    def window(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Strided:
        leading = op.broadcast_index(list(self.buffer.shape)[:-3], outer, self.batch)
        return tt.Strided(self.buffer, (*leading, corner[1] // self.width, corner[0], 0), shape)


class PrepackedMatmul(ProductOp, name="tt.prepacked_matmul", trusted=True):
    """C = epilogue(A @ weights + bias) * gate + residual. W is the panels that `tt.prepack` makes."""

    planner = plan_prepacked

    A: View = reads(DTYPES)
    W: View = reads(DTYPES, array_name="b")
    C: View = writes()
    engine: str | None = None
    plan: PrepackedPlan | None = None
    bias: View | None = reads(optional=True)
    epilogue: str | Callable[..., Expr] | None = user_function()
    gate: View | None = reads(optional=True)
    residual: View | None = reads(optional=True)
    out_dtype: str | None = option(None, only="arrays", is_dtype=True)
    columns: int | None = option(None, only="arrays")

    @property
    def unpacked(self) -> View:
        """The matrix that the panels stand for."""
        return View.dense("b", self.W.dtype, (self.W.shape[1], self.columns))

    def results(self) -> Results:
        if self.W.ndim != 3 or self.W.shape[-1] != PANEL:
            raise ValueError(f"b.panels must be as tt.prepack made it, not of the shape {self.W.shape}")
        return {"C": (result_shape(self.A, self.unpacked), self.out_dtype or self.A.dtype)}

    def from_arrays(self) -> Self:
        a, b, outputs = as_matrices(self.A, self.unpacked, self.C, self.arrays(*ELEMENTWISE))
        if a.shape[-1] != b.shape[0]:
            raise ValueError(f"a and b differ in their inner size: a is {self.A.shape} and b is {b.shape}")
        return self.replace(A=a, **outputs)

    def rules(self) -> list[op.Rule]:
        a, w, c = map(op.shape_of, (self.A, self.W, self.C))
        shapes = f"A is {op.show(a)}, W is {op.show(w)} and C is {op.show(c)}"
        if min(len(a), len(c)) < 2:
            raise ValueError(f"A and C must have at least two axes: {shapes}")
        if len(w) != 3 or ir.constant(w[-1]) != PANEL:
            raise ValueError(f"W must have three axes, and the last of length {PANEL}: {shapes}")
        rules = [
            (op.equal(w[1:2], a[-1:]), "each panel of W must have a row for each column of A"),
            (
                op.equal(w[:1], [op.ceildiv(c[-1], PANEL)]),
                f"W must have a panel for each {PANEL} columns of C",
            ),
            (op.equal(a[-2:-1], c[-2:-1]), "C must have A's rows"),
            (op.broadcasts(a[:-2], c[:-2]), "the batch of A does not broadcast to C's"),
        ]
        return [(rule, f"{self.name}: {message}: {shapes}") for rule, message in rules] + epilogue_rules(self)

    def check(self) -> None:
        if self.A.dtype != self.W.dtype:
            raise TypeError(f"A and the weights must have one dtype, not {self.A.dtype} and {self.W.dtype}")
        check_epilogue(self)
        if any(self.C.source.same_as(each.source) for each in (self.A, self.W)):
            raise ValueError("C must not be the same buffer as A or W")

    def canonical(self) -> Self:
        b = self.replace(columns=self.C.shape[-1]).unpacked
        a, _, outputs = fold_batch(self.A, b, {"C": self.C, **self.addends})
        return self.replace(A=a, **outputs)

    def problem(self) -> dict[str, Any]:
        return self.problem_of(self.A)

    def specialised(self, plan: Any) -> Self:
        return super().specialised(plan).replace(W=self.W.fixed(-1))

    def dispatch(self, target: Any) -> None:
        (*_, m, n), k = op.shape_of(self.C), op.shape_of(self.A)[-1]
        describe = partial(self.describe, target=target)
        by_rows(m, (n, k), [SOME_LINES], lambda rows: self.choose_plan(target, m=rows), describe)

    def describe(self, plan: PrepackedPlan, target: Any) -> None:
        batch, k = op.shape_of(self.C)[:-2], op.shape_of(self.A)[-1]
        a, c = (Matrices(each.buffer, False, batch) for each in (self.A, self.C))
        tile = MatmulPlan(plan.engine, plan.rows, PANEL, plan.depth, fill=plan.fill)
        multiply(a, Panels(self.W.buffer, False, batch), c, ir.i32(k), tile, epilogue_of(self), target)
