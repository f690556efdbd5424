"""The declarations of `tt.grouped_matmul`, for plain and for quantised experts, and of its gradient."""

from typing import Any, ClassVar, Literal, Self

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import Unsupported, engine_for
from tvm_tile.engines.cpu.operand_layouts import FEW_LINES
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import cpu_plans
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.fields import option, reads, writes
from tvm_tile.schedules.common.plans import MANY
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.matmul.kernel import Matrices, Product
from tvm_tile.schedules.matmul.quantized import WORDS, Weights, check_format, check_group, scales_rule
from tvm_tile.schedules.matmul.quantized_op import FLOATS
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH, MatmulPlan, plan_matmul, ranked_plans

from .kernel import grouped_depth, grouped_rows

_INDICES = "int32", "int64"
_LIKELY_GROUPS = 8
"""The count to plan for when the real one is unknown."""


def plan_grouped(
    target: Any,
    dtype: str,
    engine: str | None,
    batch: int,
    m: int,
    n: int,
    k: int,
    precision: str = "full",
    weight_bits: int = 0,
) -> MatmulPlan:
    """The matmul's best plan for `batch` groups of these sizes, among those whose blocks work alone."""
    problem: dict[str, Any] = {"batch": batch, "m": m, "n": n, "k": k}
    problem |= {"precision": precision, "fused": False, "weight_bits": weight_bits}
    if engine_for(engine, target, dtype, precision) == "cpu":
        # Groups are uneven, and only the tiles of more than a few rows leave out those that a group lacks.
        if m <= FEW_LINES and not weight_bits and cpu_plans.is_streamed(dtype, FEW_LINES + 1, n, k):
            problem["m"] = FEW_LINES + 1
        return plan_matmul(target, dtype, engine, **problem)._replace(fill=0)
    plans = ranked_plans(target, dtype, engine, **problem, crowded=weight_bits == 8)
    alone = (plan for plan in plans if not plan.fill)
    return next(alone, plans[0])._replace(fill=0, stream=False, cluster=1, across=False)


class _Grouped(WholeOp):
    planner: ClassVar[Any] = plan_grouped
    ranks: ClassVar[dict[str, int]]

    def _require_ranks(self) -> None:
        for name, view in self.arrays(*self.ranks).items():
            if view.ndim != self.ranks[name]:
                wanted = "one axis" if self.ranks[name] == 1 else f"{self.ranks[name]} axes"
                raise ValueError(f"{name} must have {wanted}, not the shape {op.show(view.shape)}")

    def _named(self, rules: list[op.Rule]) -> list[op.Rule]:
        shapes = ", ".join(f"{name} is {op.show(op.shape_of(self[name]))}" for name in self.ranks)
        return [(rule, f"{self.name}: {message}: {shapes}") for rule, message in rules]

    def _row_rules(self, groups: Expr, columns: Expr) -> list[op.Rule]:
        rows = op.shape_of(self["A"])[0]
        return [
            (op.equal(op.shape_of(self["offsets"]), [groups + 1]), "offsets must have groups + 1 entries"),
            (op.equal(op.shape_of(self["C"]), [rows, columns]), "C must have A's rows and B's columns"),
            (tirx.any(ir.i32(groups) > 0, ir.i32(rows) == 0), "A has rows, but there is no group"),
        ]

    def _check_arrays(self, other: str) -> None:
        a, b = self["A"].dtype, self[other].dtype
        if a != b:
            raise TypeError(f"A and {other} must have one dtype, not {a} and {b}")
        self._check_result(other)

    def _check_result(self, other: str) -> None:
        a, c = self["A"].dtype, self["C"].dtype
        if ("float" in a) != ("float" in c) or c == "bool":
            raise TypeError(f"C cannot be {c} when A is {a}")
        if any(self["C"].source.same_as(self[name].source) for name in (*self.ranks, other) if name != "C"):
            raise ValueError("C must not be the same buffer as an input")

    def _problem(self, rows: Expr) -> tuple[dict[str, Any], int]:
        """What the ops' problems share, and the rows of a group to plan for: a few more than the mean."""
        groups = max(size_or(self["offsets"].shape[0], _LIKELY_GROUPS + 1) - 1, 1)
        rows = size_or(rows, MANY)
        likely = min(rows, op.ceildiv(rows * 5, groups * 4))
        return {"dtype": self["A"].dtype, "batch": groups, "precision": self["precision"]}, likely


class GroupedMatmul(_Grouped, name="tt.grouped_matmul", trusted=True):
    """C[rows] = A[rows] @ B[g], for each group g and its rows from offsets[g] to offsets[g + 1]."""

    ranks: ClassVar[dict[str, int]] = {"A": 2, "B": 3, "offsets": 1, "C": 2}

    A: View = reads()
    B: View = reads()
    offsets: View = reads(_INDICES)
    C: View = writes()
    transpose_b: bool = option(False, only="script")
    precision: Literal["full", "tf32"] = "full"
    out_dtype: str | None = option(None, only="arrays", is_dtype=True)

    @property
    def experts(self) -> View:
        """With the axes (groups, K, N)."""
        return self.B.T if self.transpose_b else self.B

    def results(self) -> Results:
        self._require_ranks()
        dtype = self.A.dtype if "float" in self.A.dtype else "int32"
        return {"C": ((self.A.shape[0], self.experts.shape[2]), self.out_dtype or dtype)}

    def rules(self) -> list[op.Rule]:
        self._require_ranks()
        groups, k, n = op.shape_of(self.experts)
        inner = op.equal(op.shape_of(self.A)[1:], [k]), "A and B differ in their inner size"
        return self._named([inner, *self._row_rules(groups, n)])

    def check(self) -> None:
        self._check_arrays("B")

    def canonical(self) -> Self:
        """With B's contiguous axis last."""
        if self.B.has_unit_stride or not self.B.T.has_unit_stride:
            return self
        return self.replace(B=self.B.T, transpose_b=not self.transpose_b)

    def problem(self) -> dict[str, Any]:
        shared, rows = self._problem(self.A.shape[0])
        return shared | {"m": rows, "n": self.C.shape[1], "k": self.A.shape[1]}

    def specialised(self, plan: MatmulPlan) -> Self:
        return self.replace(offsets=self.offsets.unaligned())

    def describe(self, plan: MatmulPlan, target: Any) -> None:
        a, c = (Matrices(each.buffer, False, ()) for each in (self.A, self.C))
        b = Matrices(self.B.buffer, self.transpose_b, op.shape_of(self.B)[:1])
        operands = (b.T, a.T, c.T) if plan.transposed else (a, b, c)
        grouped_rows(Product(*operands, a.shape[1], plan, self.precision), self.offsets.buffer)


class QuantizedGroupedMatmul(_Grouped, name="tt.quantized_grouped_matmul", trusted=True):
    """`tt.grouped_matmul` by weights that `tt.quantize` made of a stack of matrices."""

    ranks: ClassVar[dict[str, int]] = {"A": 2, "W": 4, "offsets": 1, "C": 2}

    A: View = reads(FLOATS)
    W: View = reads(WORDS, array_name="b")
    scales: View = reads(FLOATS)
    offsets: View = reads(_INDICES)
    C: View = writes()
    group: int | None = WEIGHT_DEPTH
    precision: Literal["full", "int8"] = "full"
    out_dtype: str | None = option(None, only="arrays", is_dtype=True)
    depth: int | None = option(None, only="arrays")

    def results(self) -> Results:
        if self.W.ndim == 3:
            raise ValueError("b is one quantised matrix: quantise a stack of the shape (groups, K, N)")
        self._require_ranks()
        return {"C": ((self.A.shape[0], self.W.shape[2]), self.out_dtype or self.A.dtype)}

    def from_arrays(self) -> Self:
        if self.A.shape[1] != self.depth:
            raise ValueError(f"a and b differ in their inner size: {self.A.shape[1]} and {self.depth}")
        return self

    def rules(self) -> list[op.Rule]:
        self._require_ranks()
        check_group(self.group)
        (groups, blocks, n, words), k = op.shape_of(self.W), op.shape_of(self.A)[1]
        if ir.constant(words) not in (16, 32):
            raise ValueError("the last axis of W must have the length 16 (4 bits) or 32 (8 bits)")
        rules = [
            (op.equal([blocks], [op.ceildiv(k, WEIGHT_DEPTH)]), "A and W differ in their inner size"),
            scales_rule(self.W, self.scales, k, self.group),
        ]
        return self._named([*rules, *self._row_rules(groups, n)])

    def check(self) -> None:
        check_format(self.A.dtype, self.W, self.scales, self.precision)
        self._check_result("scales")

    def problem(self) -> dict[str, Any]:
        shared, rows = self._problem(self.A.shape[0])
        bits = self.W.shape[-1] // 4
        return shared | {"m": rows, "n": self.C.shape[1], "k": self.A.shape[1], "weight_bits": bits}

    def specialised(self, plan: MatmulPlan) -> Self:
        return self.replace(W=self.W.fixed(-1), offsets=self.offsets.unaligned())

    def describe(self, plan: MatmulPlan, target: Any) -> None:
        if plan.depth != WEIGHT_DEPTH:
            raise Unsupported(
                f"a plan for quantised weights needs the depth {WEIGHT_DEPTH}, not {plan.depth}"
            )
        weights = Weights(self.W.buffer, self.scales.buffer, self.group, self.A.dtype)
        a, c = (Matrices(each.buffer, True, ()) for each in (self.A, self.C))
        grouped_rows(Product(weights, a, c, a.shape[0], plan, self.precision), self.offsets.buffer)


class GroupedWeightGradient(_Grouped, name="tt.grouped_weight_gradient", trusted=True):
    """C[g] = A[rows].T @ B[rows], for each group g and its rows. An empty group gives zeros."""

    ranks: ClassVar[dict[str, int]] = {"A": 2, "B": 2, "offsets": 1, "C": 3}

    A: View = reads(FLOATS)
    B: View = reads(FLOATS)
    offsets: View = reads(_INDICES)
    C: View = writes()
    precision: Literal["full", "tf32"] = "full"

    def results(self) -> Results:
        self._require_ranks()
        return {"C": ((self.offsets.shape[0] - 1, self.A.shape[1], self.B.shape[1]), self.A.dtype)}

    def rules(self) -> list[op.Rule]:
        rules = super().rules()
        rows = op.equal(op.shape_of(self.A)[:1], op.shape_of(self.B)[:1])
        return rules + self._named([(rows, "A and B must have the same rows")])

    def check(self) -> None:
        self._check_arrays("B")

    def problem(self) -> dict[str, Any]:
        shared, rows = self._problem(self.A.shape[0])
        return shared | {"m": self.A.shape[1], "n": self.B.shape[1], "k": rows}

    def specialised(self, plan: MatmulPlan) -> Self:
        return self.replace(offsets=self.offsets.unaligned())

    def describe(self, plan: MatmulPlan, target: Any) -> None:
        a, b = Matrices(self.A.buffer, True, ()), Matrices(self.B.buffer, False, ())
        c = Matrices(self.C.buffer, False, op.shape_of(self.C)[:1])
        operands = (b.T, a.T, c.T) if plan.transposed else (a, b, c)
        grouped_depth(Product(*operands, b.shape[0], plan, self.precision), self.offsets.buffer)
