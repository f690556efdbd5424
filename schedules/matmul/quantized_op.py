"""`T.tt.quantized_matmul`: floats times packed weights, which the kernel dequantises."""

from math import prod
from typing import Any

from tvm_tile import ir, ops
from tvm_tile import tile as tt
from tvm_tile.engines import Unsupported
from tvm_tile.ir import Expr
from tvm_tile.ops import Arguments, OpDef
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import ENGINE, MANY, by_rows, given_plan
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH as DEPTH
from tvm_tile.schedules.matmul_plan import MatmulPlan, few_rows, plan_matmul

from .epilogue import check_epilogue, epilogue_of, epilogue_rules, traced_epilogue
from .kernel import Matrices
from .op import multiply
from .quantized import Weights, check_group

FLOATS = ("float16", "bfloat16", "float32", "float64")


def _rules(args: Arguments) -> list[op.Rule]:
    a, w, scales, c = map(op.shape_of, (args.A, args.W, args.scales, args.C))
    shapes = f"A is {op.show(a)}, W is {op.show(w)}, scales is {op.show(scales)} and C is {op.show(c)}"
    if min(len(a), len(c)) < 2:
        raise ValueError(f"A and C must have at least two axes: {shapes}")
    if len(w) != 3 or ir.constant(w[-1]) not in (16, 32):
        raise ValueError(
            f"W must have three axes, and the last of length 16 (4 bits) or 32 (8 bits): {shapes}"
        )
    (m, k), n = a[-2:], w[1]
    groups = op.ceildiv(k, args.group) if args.group else 1
    rules = [
        (op.equal(w[:1], [op.ceildiv(k, DEPTH)]), f"W must have a block for each {DEPTH} columns of A"),
        (op.equal(scales, [groups, n]), "scales must have a row for each group, and W's columns"),
        (op.equal([m, n], c[-2:]), "C must have A's rows and W's columns"),
        (op.broadcasts(a[:-2], c[:-2]), "the batch of A does not broadcast to C's"),
    ]
    return [(rule, f"tt.quantized_matmul: {message}: {shapes}") for rule, message in rules] + epilogue_rules(
        args
    )


def _validate(args: Arguments) -> None:
    check_group(args.group)
    op.refuse_broken(_rules(args))
    a, scales = map(op.dtype_of, (args.A, args.scales))
    if a != scales:
        raise TypeError(f"A and the weights' scales must have one dtype, not {a} and {scales}")
    check_epilogue(args)
    if any(args.C.source.same_as(each.source) for each in (args.A, args.scales)):
        raise ValueError("C must not be the same buffer as A or scales")


def _describe(args: Arguments, target: Any) -> None:
    for rule in _rules(args):
        op.require(*rule)
    (*batch, m, n), k, epilogue = op.shape_of(args.C), op.shape_of(args.A)[-1], epilogue_of(args)
    problem = {"fused": epilogue.is_fused, "weight_bits": op.shape_of(args.W)[-1] // 4}
    weights = Weights(op.as_buffer(args.W), op.as_buffer(args.scales), args.group)
    # It computes the transpose of C, so that few rows of A waste little of each instruction.
    a, c = (Matrices(op.as_buffer(each), True, batch) for each in (args.A, args.C))

    def choose(rows: int) -> MatmulPlan:
        sizes = size_or(prod(batch), 1), rows, size_or(n, MANY), size_or(k, MANY)
        return given_plan(MatmulPlan, args) or tuned.choose(
            plan_matmul, target, op.dtype_of(args.A), args.engine, *sizes, **problem
        )

    def describe(plan: MatmulPlan) -> None:
        if plan.depth != DEPTH:
            raise Unsupported(f"the depth of a plan for quantised weights must be {DEPTH}, not {plan.depth}")
        multiply(weights, a, c, ir.i32(k), plan, epilogue, target)

    by_rows(m, (n, k), few_rows(target), choose, describe)


def quantized_matmul(
    A: Any,
    W: Any,
    scales: Any,
    C: Any,
    group: int | None = DEPTH,
    engine: str | None = None,
    plan: MatmulPlan | None = None,
    bias: Any = None,
    epilogue: Any = None,
) -> Expr:
    """C = epilogue(A @ weights + bias). W and scales are the arrays that `tt.quantize` makes."""
    return ops.call(QUANTIZED_MATMUL, **{**locals(), "epilogue": traced_epilogue(epilogue, A, C)})


QUANTIZED_MATMUL = (
    OpDef("tt.quantized_matmul", str(quantized_matmul.__doc__))
    .arg("A", "region", dtype=FLOATS)
    .arg("W", "region", dtype="int32")
    .arg("scales", "region", dtype=FLOATS)
    .arg("C", "region")
    .option("group", int | None, default=DEPTH)
    .option("engine", ENGINE, default=None)
    .option("plan", tuple | None, default=None)
    .arg("bias", "region", default=None)
    .arg("epilogue", "any", default=None)
    .validate(_validate)
    .front_end(quantized_matmul)
    .set_attr(tt.DESCRIBE, _describe)
    .set_attr(tt.TRUSTED, True)
    .op()
)
