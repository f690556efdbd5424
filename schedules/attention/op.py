"""`T.tt.attention`: its arguments, what it refuses, and the kernels that it becomes."""

import math
from functools import partial
from typing import Any, Literal

from tvm import tirx

from tvm_tile import ir, ops
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import Arguments, OpDef
from tvm_tile.ops.signature import SIGNATURE
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.plans import ENGINE, MOST, by_length, by_rows, given_plan
from tvm_tile.tile.primitives import accumulator_dtype

from .block_map import find_blocks
from .cost import best_parts
from .index_checks import check_entries, check_positions
from .kernel import flash_attention
from .merge import FEW_PARTS, FLOATS, merge_many_parts, merge_parts
from .plan import AttentionPlan
from .planner import plan_attention
from .problem import Problem
from .sizes import Sizes

INTEGERS = ("int32", "int64")
INPUTS = ("Q", "K", "V", "mask", "sinks", "kv_lengths", "q_offsets", "kv_offsets", "page_table")
FEW_QUERIES = (1, 8)
"""A decode step, and a speculative one."""
POSITION = ("int32",) * 4
"""The dtypes of b, h, i and j."""


def _front_end(*args: Any, **kwargs: Any) -> Expr:
    """O = softmax(scale Q Kt) V, on arrays shaped [batch, heads, length, dim]."""
    signature = SIGNATURE.get(ATTENTION)
    assert signature is not None
    try:
        given = signature.python.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"tt.attention: {error}; it takes {signature.python}") from None
    is_double = str(getattr(getattr(given["Q"], "source", given["Q"]), "dtype", "")) == "float64"
    score = "float64" if is_double else "float32"
    given["score_mod"] = user_functions.trace("score_mod", given.get("score_mod"), score, *POSITION)
    given["mask_mod"] = user_functions.trace("mask_mod", given.get("mask_mod"), *POSITION)
    return ops.call(ATTENTION, **given)


def _sizes(args: Arguments) -> Sizes:
    shapes = {name: op.shape_of(args[name]) for name in (*INPUTS, "O", "lse") if args[name] is not None}
    return Sizes(shapes, args.causal, args.window)


def _rules(args: Arguments) -> list[op.Rule]:
    sizes, plan = _sizes(args), given_plan(AttentionPlan, args)
    if args.blocks is None:
        return sizes.rules()
    if plan is None:
        raise ValueError("blocks needs a plan, since a block map serves one size of tile")
    shape, wanted = op.shape_of(args.blocks), sizes.map_shape(plan, args.mask_mod)
    message = f"tt.attention: blocks must have the shape {op.show(wanted)}, not {op.show(shape)}"
    return [*sizes.rules(), (op.equal(shape, wanted), message)]


def _validate(args: Arguments) -> None:
    op.refuse_broken(_rules(args))
    dtypes = [op.dtype_of(args[name]) for name in "QKV"]
    if len(set(dtypes)) > 1:
        raise TypeError(f"Q, K and V must have one dtype, not {', '.join(dtypes)}")
    if args.softcap is not None and not 2.0**-64 <= args.softcap <= 2.0**64:
        raise ValueError(f"softcap must be a positive, finite number, or None for no cap, not {args.softcap}")
    if args.scale is not None and not math.isfinite(args.scale):
        raise ValueError(f"scale must be finite, not {args.scale}")
    if args.mask_mod is not None and (found := _dtype(args.mask_mod)) != "bool":
        raise TypeError(f"mask_mod must be a function that returns a bool, not {found}")
    if args.score_mod is not None and _dtype(args.score_mod) == "bool":
        raise TypeError("score_mod must be a function that returns a score, not a bool: is it a mask_mod?")
    if args.reuse_blocks and args.blocks is None:
        raise ValueError("reuse_blocks needs blocks")
    used = {args[name].source for name in INPUTS if args[name] is not None}
    used.update(user_functions.arrays_in(args.score_mod), user_functions.arrays_in(args.mask_mod))
    for name in ("O", "lse", "blocks"):
        if args[name] is not None and args[name].source in used:
            raise ValueError(f"{name} must not be the same buffer as an input")


def _dtype(value: Any) -> str:
    return type(value).__name__ if isinstance(value, int | float | str | tuple) else ir.dtype_of(value)


def _problem(args: Arguments, sizes: Sizes) -> Problem:
    dim, wide = sizes.shapes["Q"][3], accumulator_dtype(op.dtype_of(args.Q))
    if args.scale is not None:
        scale = float(args.scale)
    elif isinstance(dim, int):
        scale = max(dim, 1) ** -0.5
    else:
        scale = tt.scalar(tirx.rsqrt(ir.cast(wide, tirx.max(dim, 1))), "scale")
    is_idle = tirx.any(*(ir.i32(size) == 0 for size in sizes.extents))
    score_mod, mask_mod = (
        None
        if args[name] is None
        else user_functions.read(name, args[name], dtype, is_idle, count, sizes.extents)
        for name, dtype, count in (("score_mod", wide, 5), ("mask_mod", "bool", 4))
    )
    arrays = {name: op.as_buffer(args[name]) for name in INPUTS if args[name] is not None}
    return Problem(sizes, scale, args.softcap, score_mod, mask_mod, **arrays)


def _block_map(args: Arguments, problem: Problem, plan: AttentionPlan) -> Buffer | None:
    if args.blocks is not None:
        lists = op.as_buffer(args.blocks)
    elif args.mask_mod is not None:
        lists = op.workspace("lists", problem.sizes.map_shape(plan, args.mask_mod), "int32")
    else:
        return None
    if not args.reuse_blocks:
        find_blocks(problem, lists, plan)
    return lists


def _describe(args: Arguments, target: Any) -> None:
    for rule in _rules(args):
        op.require(*rule)
    sizes, dtype = _sizes(args), op.dtype_of(args.Q)
    mask_dtype = None if args.mask is None else op.dtype_of(args.mask)

    def choose(queries: int) -> AttentionPlan:
        problem = sizes.problem(args.score_mod, args.mask_mod, mask_dtype, queries)
        return given_plan(AttentionPlan, args) or tuned.choose(
            plan_attention, target, dtype, args.engine, *problem, args.softcap is not None
        )

    queries = sizes.mean(sizes.queries, "q_offsets")
    by_rows(queries, [sizes.keys], FEW_QUERIES, choose, partial(_launch, args, sizes))


def _launch(args: Arguments, sizes: Sizes, plan: AttentionPlan) -> None:
    dtype = op.dtype_of(args.Q)
    problem = _problem(args, sizes)
    out, lse = op.as_buffer(args.O), None if args.lse is None else op.as_buffer(args.lse)
    check_entries(problem)
    check_positions(problem, plan, is_mask_checked=bool(args.reuse_blocks))
    block_map = _block_map(args, problem, plan)
    if not plan.fill:
        flash_attention(problem, out, lse, plan, block_map, None)
        return
    steps = sizes.steps(plan, sizes.mean(sizes.keys, "kv_offsets"))
    parts = _parts(plan, math.prod(sizes.grid(plan)) * plan.cluster, steps)
    outputs = op.workspace("outputs", (parts, *sizes.shapes["O"]), accumulator_dtype(dtype))
    lses = op.workspace("lses", (parts, *sizes.shapes["O"][:3]), accumulator_dtype(dtype))
    flash_attention(problem, outputs, lses, plan, block_map, parts)
    few, many = (partial(merge, outputs, lses, out, lse) for merge in (merge_parts, merge_many_parts))
    if plan.engine == "cpu" or ir.proves(parts <= FEW_PARTS):
        few()
    else:
        by_length(parts, [(FEW_PARTS, few), (MOST, many)])


def _parts(plan: AttentionPlan, blocks: Expr, steps: Expr) -> Expr:
    parts = ir.simplify(best_parts(plan.fill, ir.i64(blocks), ir.i64(steps), tirx.min, tirx.max))
    # A binding, since a buffer's shape cannot hold a scalar.
    return (
        ir.i32(parts)
        if isinstance(parts, tirx.IntImm)
        else ir.builder.Bind(ir.i32(parts), var=ir.Var("parts", "int32"))
    )


ATTENTION = (
    OpDef("tt.attention", _front_end.__doc__ or "")
    .arg("Q", "region", dtype=FLOATS)
    .arg("K", "region", dtype=FLOATS)
    .arg("V", "region", dtype=FLOATS)
    .arg("O", "region", dtype=FLOATS)
    .option("scale", float | None, default=None)
    .option("causal", Literal[True, False, "top_left"], default=False)
    .arg("mask", "region", dtype=("bool", *FLOATS), default=None)
    .arg("lse", "region", dtype=("float32", "float64"), default=None)
    .option("engine", ENGINE, default=None)
    .option("plan", tuple | None, default=None)
    .option("window", tuple | None, default=None)
    .option("softcap", float | None, default=None)
    .arg("sinks", "region", dtype=FLOATS, default=None)
    .arg("kv_lengths", "region", dtype=INTEGERS, default=None)
    .arg("score_mod", "any", default=None)
    .arg("mask_mod", "any", default=None)
    .arg("q_offsets", "region", dtype=INTEGERS, default=None)
    .arg("kv_offsets", "region", dtype=INTEGERS, default=None)
    .arg("page_table", "region", dtype=INTEGERS, default=None)
    .arg("blocks", "region", dtype="int32", default=None)
    .option("reuse_blocks", bool | None, default=None)
    .validate(_validate)
    .front_end(_front_end)
    .set_attr(tt.DESCRIBE, _describe)
    .set_attr(tt.TRUSTED, True)
    .op()
)
