"""Plan and describe the matmul that a contraction has become."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from tvm_tile import ir
from tvm_tile.engines.addressing import may_be_aligned
from tvm_tile.engines.cpu.operand_layouts import FEW_LINES, SOME_LINES
from tvm_tile.ir import Expr
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import cpu_plans
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import MANY, by_rows
from tvm_tile.schedules.matmul.epilogue import Epilogue, is_matrix
from tvm_tile.schedules.matmul.kernel import Implicit, Matrices
from tvm_tile.schedules.matmul.multiply import multiply, multiply_matrices
from tvm_tile.schedules.matmul.prepacked_op import Panels
from tvm_tile.schedules.matmul.repack import Pair, choose_repack
from tvm_tile.schedules.matmul_plan import MatmulPlan, few_rows, plan_matmul

from .formula import Formula, Precision
from .operands import InRuns
from .space import Function, Space


@dataclass(frozen=True, kw_only=True)
class Consumers(Epilogue):
    """The elementwise steps that follow a contraction."""

    formula: Formula
    space: Space
    value: Function
    tile: tuple[int, int] | None = None
    """The rows and columns of the tiles that are stored, if they are known."""

    @property
    def is_affine(self) -> bool:
        return True

    def affine(self, total: Expr, index: Sequence[Expr], bias: Expr | None = None) -> Expr:
        return self.formula.value_of(self.value(self.space.clamped(index, self.tile or ())), total)


def plan_and_multiply(
    a: Matrices | Implicit,
    b: Matrices | Implicit,
    c: Matrices,
    passes: Sequence[Expr],
    epilogue: Epilogue,
    target: Any,
    engine: str | None,
    precision: Precision,
    given: MatmulPlan | None,
) -> None:
    """`passes` are the lengths of the axes that pick a run of the depth."""
    (m, n), run = map(ir.simplify, c.shape), ir.simplify(a.shape[1])
    k = ir.simplify(prod(passes, start=run))
    reads = ir.array_reads(epilogue.formula.value) if isinstance(epilogue, Consumers) else []
    options = {
        "precision": precision,
        "fused": epilogue.is_fused,
        "crowded": epilogue.is_fused,  # Consumers may compute anything.
        "two_vectors": len(reads) > 1,
        "joined_bytes": ir.itemsize(c.dtype) if any(is_matrix(each.source) for each in reads) else 0,
        "gathered": isinstance(a, Implicit) or isinstance(b, Implicit),
    }

    def choose(rows: int) -> tuple[MatmulPlan, Pair]:
        sizes = {"batch": size_or(prod(c.batch), 1), "m": rows, "n": size_or(n, MANY), "k": size_or(k, MANY)}
        plan = given or tuned.choose(plan_matmul, target, a.dtype, engine, **sizes, **options)
        if isinstance(b, Panels):
            height, depth, fill = cpu_plans.prepacked_tile(a.dtype, *sizes.values())
            plan = MatmulPlan("cpu", _even(m, height, 1), b.width, depth, fill=fill)
        if plan.engine == "cpu":
            plan = _fitted(_unstreamed(plan, a, b), n, run, bool(passes))
        unaligned = _is_unaligned(a), _is_unaligned(b)
        return plan, choose_repack(plan, a.dtype, [*sizes.values()], unaligned, (a.transposed, b.transposed))

    def describe(choice: tuple[MatmulPlan, Pair]) -> None:
        plan, repack = choice
        ending = epilogue
        if isinstance(epilogue, Consumers):
            tile = plan.cluster_shape[::-1] if plan.transposed else plan.cluster_shape
            ending = replace(epilogue, tile=None if plan.fill else tile)
        if not passes:
            multiply_matrices(a, b, c, k, plan, repack, ending, target, precision)
            return
        span = op.ceildiv(int(run), plan.depth) * plan.depth
        operands = (b.T, a.T) if plan.transposed else (a, b)
        left, right = (InRuns(each, [*map(int, passes[1:]), span]) for each in operands)
        multiply(
            left, right, c.T if plan.transposed else c, prod(passes) * span, plan, ending, target, precision
        )

    # Rows that are the pixels of some images are never fewer than one image's.
    ones = {var: ir.cast(ir.dtype_of(var), 1) for var in ir.collect(m, ir.Var)}
    fewest = size_or(ir.substitute(m, ones), 0)
    by_rows(m, (n, k), [] if given else [x for x in few_rows(target) if x >= fewest], choose, describe)


def _unstreamed(plan: MatmulPlan, a: Matrices | Implicit, b: Matrices | Implicit) -> MatmulPlan:
    """A CPU's plan that packs a computed operand, if this one would compute it again in each pass."""
    if not (isinstance(a if plan.transposed else b, Implicit) and FEW_LINES < plan.rows <= SOME_LINES):
        return plan
    return MatmulPlan("cpu", 256, 64, 256) if plan.transposed else MatmulPlan("cpu", 64, 256, 256)


def _even(length: Expr, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts a length into as few pieces as `most` does, but equal ones."""
    known = size_or(length, 0)
    return op.ceildiv(op.ceildiv(known, op.ceildiv(known, most)), unit) * unit if known else most


def _fitted(plan: MatmulPlan, n: Expr, run: Expr, has_runs: bool) -> MatmulPlan:
    """A CPU's plan, with a tile that suits the sizes that are compiled in."""
    if size_or(run, MANY) <= 1:
        # A deep tile is meant to be streamed, which takes an operand that moves along K.
        return plan._replace(depth=16)
    if has_runs:
        plan = plan._replace(depth=max(_even(run, plan.depth, 16), min(plan.depth, 256)))
    narrow = [width for width in (16, 32, 48) if FEW_LINES < size_or(n, MANY) <= width < plan.columns]
    return plan._replace(columns=narrow[0]) if narrow and not plan.transposed else plan


def _is_unaligned(operand: Matrices | Implicit) -> bool:
    return isinstance(operand, Matrices) and not may_be_aligned(operand.buffer)
