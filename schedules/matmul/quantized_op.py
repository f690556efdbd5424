"""The declaration of `T.tt.quantized_matmul`: floats times packed weights, which the kernel dequantises."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self

from tvm_tile import ir
from tvm_tile.engines import Unsupported
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.fields import option, reads, user_function, writes
from tvm_tile.schedules.common.plans import by_rows
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH as DEPTH
from tvm_tile.schedules.matmul_plan import MatmulPlan, few_rows
from tvm_tile.tile.packed_weights import PANEL, bits_of, in_panels

from .canonical import as_matrices, fold_batch, result_shape
from .epilogue import ELEMENTWISE, check_epilogue, epilogue_of, epilogue_rules
from .kernel import Matrices
from .multiply import multiply
from .op import ProductOp
from .quantized import WORDS, Weights, check_format, check_group, scales_rule

FLOATS = ("float16", "bfloat16", "float32", "float64")
_LENGTHS = (16, 32, 16 * PANEL, 32 * PANEL)
"""Those of the last axis of words."""


class QuantizedMatmul(ProductOp, name="tt.quantized_matmul", trusted=True):
    """C = epilogue(A @ weights + bias) * gate + residual. W and scales are from `tt.quantize`."""

    A: View = reads(FLOATS)
    W: View = reads(WORDS, array_name="b")
    scales: View = reads(FLOATS)
    C: View = writes()
    group: int | None = DEPTH
    engine: str | None = None
    plan: MatmulPlan | None = None
    bias: View | None = reads(optional=True)
    epilogue: str | Callable[..., Expr] | None = user_function()
    precision: Literal["full", "int8"] = "full"
    out_dtype: str | None = option(None, only="arrays", is_dtype=True)
    depth: int | None = option(None, only="arrays")
    gate: View | None = reads(optional=True)
    residual: View | None = reads(optional=True)

    @property
    def has_panels(self) -> bool:
        return in_panels(ir.constant(self.W.shape[-1]) or 0)

    @property
    def columns(self) -> Any:
        """N. The last panel may have more."""
        return self.scales.shape[-1] if self.has_panels and self.scales.ndim else self.W.shape[1]

    @property
    def unpacked(self) -> View:
        """The matrix that the weights stand for."""
        return View.dense("b", self.A.dtype, (self.depth, self.columns))

    def results(self) -> Results:
        if self.W.ndim == 4:
            raise ValueError("b is a stack of quantised matrices, which only tt.grouped_matmul takes")
        if self.W.ndim != 3 or self.W.shape[-1] not in _LENGTHS:
            raise ValueError(f"b.packed must be as tt.quantize made it, not of the shape {self.W.shape}")
        return {"C": (result_shape(self.A, self.unpacked), self.out_dtype or self.A.dtype)}

    def from_arrays(self) -> Self:
        a, b, outputs = as_matrices(self.A, self.unpacked, self.C, self.arrays(*ELEMENTWISE))
        if a.shape[-1] != self.depth:
            raise ValueError(f"a and b differ in their inner size: a is {self.A.shape} and b is {b.shape}")
        return self.replace(A=a, **outputs)

    def rules(self) -> list[op.Rule]:
        check_group(self.group)
        a, w, scales, c = map(op.shape_of, (self.A, self.W, self.scales, self.C))
        shapes = f"A is {op.show(a)}, W is {op.show(w)}, scales is {op.show(scales)} and C is {op.show(c)}"
        if min(len(a), len(c)) < 2:
            raise ValueError(f"A and C must have at least two axes: {shapes}")
        if len(w) != 3 or ir.constant(w[-1]) not in _LENGTHS:
            raise ValueError(
                f"W must have three axes, and the last of length 16 (4 bits) or 32 (8 bits): {shapes}"
            )
        (m, k), n = a[-2:], ir.i32(self.columns)
        lines = op.ceildiv(n, PANEL) if self.has_panels else w[1]
        rules = [
            (op.equal(w[:1], [op.ceildiv(k, DEPTH)]), f"W must have a block for each {DEPTH} columns of A"),
            (op.equal(w[1:2], [lines]), f"W must have a panel for each {PANEL} columns of scales"),
            scales_rule(self.W, self.scales, k, self.group),
            (op.equal([m, n], c[-2:]), "C must have A's rows and W's columns"),
            (op.broadcasts(a[:-2], c[:-2]), "the batch of A does not broadcast to C's"),
        ]
        return [(rule, f"{self.name}: {message}: {shapes}") for rule, message in rules] + epilogue_rules(self)

    def check(self) -> None:
        check_format(self.A.dtype, self.W, self.scales, self.precision)
        check_epilogue(self)
        if any(self.C.source.same_as(each.source) for each in (self.A, self.scales)):
            raise ValueError("C must not be the same buffer as A or scales")

    def canonical(self) -> Self:
        b = self.replace(depth=self.A.shape[-1]).unpacked
        a, _, outputs = fold_batch(self.A, b, {"C": self.C, **self.addends})
        return self.replace(A=a, **outputs)

    def problem(self) -> dict[str, Any]:
        bits = bits_of(self.W.shape[-1])
        crowded = self.is_crowded or (bits == 8 and self.group in (16, 32))
        return self.problem_of(self.A) | {
            "precision": self.precision,
            "weight_bits": bits,
            "crowded": crowded,
            "joined_bytes": self.joined_bytes,
        }

    def specialised(self, plan: MatmulPlan) -> Self:
        return super().specialised(plan).replace(W=self.W.fixed(-1))

    def arguments(self) -> dict[str, Any]:
        """The weights follow the other arrays."""
        return self.arrays("A", "C", "bias") | super().arguments()

    def dispatch(self, target: Any) -> None:
        (*_, m, n), k = op.shape_of(self.C), op.shape_of(self.A)[-1]
        describe = partial(self.describe, target=target)
        by_rows(m, (n, k), few_rows(target), lambda rows: self.choose_plan(target, m=rows), describe)

    def describe(self, plan: MatmulPlan, target: Any) -> None:
        if self.has_panels and plan.engine != "cpu":
            raise Unsupported("weights from tt.prepack are for the CPU; on a GPU, pass those of tt.quantize")
        if plan.depth != DEPTH:
            raise Unsupported(f"the depth of a plan for quantised weights must be {DEPTH}, not {plan.depth}")
        batch, k = op.shape_of(self.C)[:-2], op.shape_of(self.A)[-1]
        weights = Weights(self.W.buffer, self.scales.buffer, self.group, self.A.dtype)
        # It computes the transpose of C, so that few rows of A waste little of each instruction.
        a, c = (Matrices(each.buffer, True, batch) for each in (self.A, self.C))
        multiply(weights, a, c, ir.i32(k), plan, epilogue_of(self), target, self.precision)
