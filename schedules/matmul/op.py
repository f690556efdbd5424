"""`T.tt.matmul`: its arguments, what it refuses, and the kernels that it becomes."""

from math import prod
from typing import Any, Literal

from tvm_tile import ir, ops
from tvm_tile import tile as tt
from tvm_tile.engines.addressing import may_be_aligned
from tvm_tile.ir import Expr
from tvm_tile.ops import Arguments, OpDef
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import ENGINE, MANY, by_rows, given_plan
from tvm_tile.schedules.matmul_plan import MatmulPlan, few_rows, plan_matmul

from .epilogue import Epilogue, check_epilogue, epilogue_of, epilogue_rules, traced_epilogue
from .kernel import Left, Matrices, Product, whole_tiles
from .repack import choose_repack, needs_depth_last, repacked
from .split_k import split_k, stream_k


def multiply(
    a: Left,
    b: Matrices,
    c: Matrices,
    k: Expr,
    plan: MatmulPlan,
    epilogue: Epilogue,
    target: Any,
    precision: Literal["full", "tf32"] = "full",
) -> None:
    """`c = epilogue(a @ b)`, in one kernel, or in two if the plan splits K."""
    product = Product(a, b, c, k, plan, precision)
    if not plan.fill:
        whole_tiles(product, epilogue)
    elif plan.stream:
        stream_k(product, epilogue)
    else:
        split_k(product, epilogue, target)


def _sizes(args: Arguments) -> tuple[list[Expr], Expr, Expr, Expr, list[op.Rule]]:
    """The batch, M, N and K, and the rules that the arguments must keep."""
    a, b, c = map(op.shape_of, (args.A, args.B, args.C))
    for name, shape in zip("ABC", (a, b, c), strict=True):
        if len(shape) < 2:
            raise ValueError(f"{name} must have at least two axes, not the shape {op.show(shape)}")
    m, k = a[-2:][:: -1 if args.transpose_a else 1]
    depth, n = b[-2:][:: -1 if args.transpose_b else 1]
    shapes = f"A is {op.show(a)}, B is {op.show(b)} and C is {op.show(c)}"
    rules = [
        (op.equal([k], [depth]), f"tt.matmul: A and B differ in their inner size: {shapes}"),
        (op.equal([m, n], c[-2:]), f"tt.matmul: C must have A's rows and B's columns: {shapes}"),
        (op.broadcasts(a[:-2], c[:-2]), f"tt.matmul: the batch of A does not broadcast to C's: {shapes}"),
        (op.broadcasts(b[:-2], c[:-2]), f"tt.matmul: the batch of B does not broadcast to C's: {shapes}"),
    ]
    return c[:-2], m, n, k, rules + epilogue_rules(args)


def _validate(args: Arguments) -> None:
    op.refuse_broken(_sizes(args)[-1])
    a, b = map(op.dtype_of, (args.A, args.B))
    if a != b:
        raise TypeError(f"A and B must have one dtype, not {a} and {b}")
    check_epilogue(args)
    if any(args.C.source.same_as(each.source) for each in (args.A, args.B)):
        raise ValueError("C must not be the same buffer as A or B")


def _describe(args: Arguments, target: Any) -> None:
    batch, m, n, k, rules = _sizes(args)
    for rule in rules:
        op.require(*rule)
    epilogue, dtype = epilogue_of(args), op.dtype_of(args.A)
    a, b, c = (
        Matrices(op.as_buffer(region), transposed, batch)
        for region, transposed in ((args.A, args.transpose_a), (args.B, args.transpose_b), (args.C, False))
    )

    def choose(rows: int) -> tuple[MatmulPlan, tuple[bool, bool]]:
        sizes = size_or(prod(batch), 1), rows, size_or(n, MANY), size_or(k, MANY)
        plan = given_plan(MatmulPlan, args) or tuned.choose(
            plan_matmul, target, dtype, args.engine, *sizes, args.precision, epilogue.is_fused
        )
        unaligned = not may_be_aligned(a.buffer), not may_be_aligned(b.buffer)
        return plan, args.repack or choose_repack(plan, dtype, sizes, unaligned, (a.transposed, b.transposed))

    def describe(choice: tuple[MatmulPlan, tuple[bool, bool]]) -> None:
        plan, repack = choice
        turns = needs_depth_last(plan.engine, dtype)
        left = repacked("repacked_a", a, a.transposed and not turns) if repack[0] else a
        right = repacked("repacked_b", b, b.transposed or turns) if repack[1] else b
        operands = (right.T, left.T, c.T) if plan.transposed else (left, right, c)
        multiply(*operands, ir.i32(k), plan, epilogue, target, args.precision)

    by_rows(m, (n, k), () if args.plan else few_rows(target), choose, describe)


def matmul(
    A: Any,
    B: Any,
    C: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    engine: str | None = None,
    plan: MatmulPlan | None = None,
    bias: Any = None,
    epilogue: Any = None,
    precision: str = "full",
    scale_a: Any = None,
    scale_b: Any = None,
    repack: tuple[bool, bool] | None = None,
) -> Expr:
    """C = epilogue(A @ B * scale_a * scale_b + bias), over the last two axes. The others broadcast."""
    return ops.call(MATMUL, **{**locals(), "epilogue": traced_epilogue(epilogue, A, C)})


MATMUL = (
    OpDef("tt.matmul", str(matmul.__doc__))
    .arg("A", "region")
    .arg("B", "region")
    .arg("C", "region")
    .option("transpose_a", bool, default=False)
    .option("transpose_b", bool, default=False)
    .option("engine", ENGINE, default=None)
    .option("plan", tuple | None, default=None)
    .arg("bias", "region", default=None)
    .arg("epilogue", "any", default=None)
    .option("precision", Literal["full", "tf32"], default="full")
    .arg("scale_a", "region", default=None)
    .arg("scale_b", "region", default=None)
    .option("repack", tuple[bool, bool] | None, default=None)
    .validate(_validate)
    .front_end(matmul)
    .set_attr(tt.DESCRIBE, _describe)
    .set_attr(tt.TRUSTED, True)
    .op()
)
