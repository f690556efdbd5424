"""The declaration of `tt.matmul`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.fields import option, reads, user_function, writes
from tvm_tile.schedules.common.plans import MANY, by_rows
from tvm_tile.schedules.common.views import View, equal, product
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.matmul_plan import MatmulPlan, few_rows, plan_matmul

from .canonical import as_matrices, fold_batch, result_shape, with_ones_fixed
from .epilogue import ELEMENTWISE, SCALES, check_epilogue, epilogue_of, epilogue_rules, working_dtype
from .kernel import Matrices
from .multiply import multiply_matrices
from .repack import Pair, choose_repack

_SHORT_ACTIVATIONS = "relu", "gelu", "silu"


class ProductOp(WholeOp):
    """What products share, whatever form their weights have: A, C, the epilogue and the planner."""

    planner: ClassVar[Any] = plan_matmul

    def argument_dtypes(self, name: str) -> Sequence[str]:
        return [working_dtype(self["A"].dtype, self["C"].dtype)]

    @property
    def addends(self) -> dict[str, View]:
        """The arrays that the epilogue reads."""
        return self.arrays(*ELEMENTWISE, *SCALES)

    @property
    def is_crowded(self) -> bool:
        """Whether the epilogue is more than a vector of bias and a short activation, into 16 bits."""
        arrays, activation = self.addends, self["epilogue"]
        if not arrays and activation is None:
            return False
        has_more_arrays = any(name != "bias" or view.ndim > 1 for name, view in arrays.items())
        is_short = activation is None or (isinstance(activation, str) and activation in _SHORT_ACTIVATIONS)
        return has_more_arrays or not is_short or self["C"].itemsize > 2

    @property
    def joined_bytes(self) -> int:
        """The size of an element of the result, if the epilogue reads a matrix."""
        shapes = (view.shape[-2:] for view in self.arrays(*ELEMENTWISE).values() if view.ndim > 1)
        has_matrix = any(not (equal(rows, 1) or equal(columns, 1)) for rows, columns in shapes)
        return int(self["C"].itemsize) if has_matrix else 0

    def problem_of(self, a: View) -> dict[str, Any]:
        *batch, m, n = self["C"].shape
        return {
            "dtype": a.dtype,
            "batch": size_or(product(batch), 1),
            "m": m,
            "n": n,
            "k": a.shape[-1],
            "fused": bool(self.addends) or self["epilogue"] is not None,
        }

    def specialised(self, plan: MatmulPlan) -> Self:
        return self.replace(**{name: with_ones_fixed(each) for name, each in self.addends.items()})


class Matmul(ProductOp, name="tt.matmul", trusted=True):
    """C = epilogue(A @ B * scale_a * scale_b + bias) * gate + residual. The batch axes broadcast."""

    A: View = reads()
    B: View = reads()
    C: View = writes()
    transpose_a: bool = option(False, only="script")
    transpose_b: bool = option(False, only="script")
    engine: str | None = None
    plan: MatmulPlan | None = None
    bias: View | None = reads(optional=True)
    epilogue: str | Callable[..., Expr] | None = user_function()
    precision: Literal["full", "tf32"] = "full"
    scale_a: View | None = reads(optional=True)
    scale_b: View | None = reads(optional=True)
    repack: Pair | None = option(None, only="script")
    gate: View | None = reads(optional=True)
    residual: View | None = reads(optional=True)
    out_dtype: str | None = option(None, only="arrays", is_dtype=True)

    @property
    def operands(self) -> tuple[View, View]:
        """With the axes (..., M, K) and (..., K, N)."""
        return self.A.T if self.transpose_a else self.A, self.B.T if self.transpose_b else self.B

    def results(self) -> Results:
        dtype = self.A.dtype
        if "float" not in dtype:
            dtype = "float32" if self.arrays(*SCALES) else "int32"
        return {"C": (result_shape(self.A, self.B), self.out_dtype or dtype)}

    def from_arrays(self) -> Self:
        a, b, outputs = as_matrices(self.A, self.B, self.C, self.arrays(*ELEMENTWISE))
        return self.replace(A=a, B=b, **outputs)

    def rules(self) -> list[op.Rule]:
        for name, view in self.arrays("A", "B", "C").items():
            if view.ndim < 2:
                raise ValueError(f"{name} must have at least two axes, not the shape {op.show(view.shape)}")
        (*a_batch, m, k), (*b_batch, depth, n) = map(op.shape_of, self.operands)
        a, b, c = map(op.shape_of, (self.A, self.B, self.C))
        shapes = f"A is {op.show(a)}, B is {op.show(b)} and C is {op.show(c)}"
        rules = [
            (op.equal([k], [depth]), "A and B differ in their inner size"),
            (op.equal([m, n], c[-2:]), "C must have A's rows and B's columns"),
            (op.broadcasts(a_batch, c[:-2]), "the batch of A does not broadcast to C's"),
            (op.broadcasts(b_batch, c[:-2]), "the batch of B does not broadcast to C's"),
        ]
        return [(rule, f"{self.name}: {message}: {shapes}") for rule, message in rules] + epilogue_rules(self)

    def check(self) -> None:
        if self.A.dtype != self.B.dtype:
            raise TypeError(f"A and B must have one dtype, not {self.A.dtype} and {self.B.dtype}")
        check_epilogue(self)
        if any(self.C.source.same_as(each.source) for each in (self.A, self.B)):
            raise ValueError("C must not be the same buffer as A or B")

    def canonical(self) -> Self:
        """With the batch folded, and each operand's contiguous axis last."""
        a, b, outputs = fold_batch(*self.operands, {"C": self.C, **self.addends})
        transpose_a = not a.has_unit_stride and (self.transpose_a or a.T.has_unit_stride)
        transpose_b = not b.has_unit_stride and (self.transpose_b or b.T.has_unit_stride)
        # A single column is best read as a row.
        transpose_b |= equal(b.shape[-1], 1) and b.T.has_unit_stride
        a, b = a.T if transpose_a else a, b.T if transpose_b else b
        return self.replace(A=a, B=b, transpose_a=transpose_a, transpose_b=transpose_b, **outputs)

    def problem(self) -> dict[str, Any]:
        scales_columns = self.scale_b is not None and not equal(product(self.scale_b.shape), 1)
        return self.problem_of(self.operands[0]) | {
            "precision": self.precision,
            "crowded": self.is_crowded,
            "joined_bytes": self.joined_bytes,
            "depth_last": self.transpose_b,
            "two_vectors": scales_columns and self.bias is not None and self.A.itemsize == 2,
        }

    def specialised(self, plan: MatmulPlan) -> Self:
        return super().specialised(plan).replace(repack=self._repack(plan, self.C.shape[-2]))

    def _repack(self, plan: MatmulPlan, rows: int) -> Pair:
        if self.repack is not None:
            return self.repack
        problem = self.problem()
        sizes = problem["batch"], rows, size_or(problem["n"], MANY), size_or(problem["k"], MANY)
        unaligned = not self.A.is_aligned, not self.B.is_aligned
        return choose_repack(plan, self.A.dtype, sizes, unaligned, (self.transpose_a, self.transpose_b))

    def dispatch(self, target: Any) -> None:
        def choose(rows: int) -> tuple[MatmulPlan, Pair]:
            plan = self.choose_plan(target, m=rows)
            return plan, self._repack(plan, rows)

        def describe(choice: tuple[MatmulPlan, Pair]) -> None:
            plan, repack = choice
            self.replace(repack=repack).describe(plan, target)

        (*_, m, k), (*_, n) = map(op.shape_of, self.operands)
        by_rows(m, (n, k), () if self.plan else few_rows(target), choose, describe)

    def describe(self, plan: MatmulPlan, target: Any) -> None:
        batch, k = op.shape_of(self.C)[:-2], op.shape_of(self.operands[0])[-1]
        a = Matrices(self.A.buffer, self.transpose_a, batch)
        b = Matrices(self.B.buffer, self.transpose_b, batch)
        c = Matrices(self.C.buffer, False, batch)
        assert self.repack is not None
        multiply_matrices(a, b, c, ir.i32(k), plan, self.repack, epilogue_of(self), target, self.precision)
