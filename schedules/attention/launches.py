"""The kernels of one attention, once its plan is chosen: checks, a block map, attention and a merge."""

from functools import partial
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.plans import MOST, by_length
from tvm_tile.tile.primitives import accumulator_dtype

from .block_map import find_blocks
from .cost import best_parts
from .index_checks import check_entries, check_positions
from .kernel import flash_attention
from .merge import FEW_PARTS, merge_many_parts, merge_parts
from .plan import AttentionPlan
from .problem import Problem


def attend(problem: Problem, plan: AttentionPlan) -> None:
    call, sizes = problem.call, problem.sizes
    out, lse = call.O.buffer, None if call.lse is None else call.lse.buffer
    check_entries(problem)
    check_positions(problem, plan, is_mask_checked=bool(call.reuse_blocks))
    block_map = _block_map(problem, plan)
    if not plan.fill:
        flash_attention(problem, out, lse, plan, block_map, None)
        return
    steps = sizes.steps(plan, sizes.mean(sizes.keys, "kv_offsets"))
    parts = _parts(plan, prod(sizes.grid(plan)) * plan.cluster, steps)
    outputs = op.workspace("outputs", (parts, *sizes.shapes["O"]), accumulator_dtype(call.Q.dtype))
    per_row = partial(op.workspace, shape=(parts, *sizes.shapes["O"][:3]), dtype=ir.dtype_of(outputs))
    lses = per_row("lses")
    # Beside a mask of -1e9 on a whole row, a part's count of keys would round away in its LSE.
    rests = per_row("rests") if problem.is_additive or problem.score_mod is not None else None
    flash_attention(problem, outputs, lses, plan, block_map, parts, rests)
    few, many = (
        partial(merge, outputs, lses, out, lse, rests=rests, empty=problem.empty_value)
        for merge in (merge_parts, merge_many_parts)
    )
    if plan.engine == "cpu" or ir.proves(parts <= FEW_PARTS):
        few()
    else:
        by_length(parts, [(FEW_PARTS, few), (MOST, many)])


def _block_map(problem: Problem, plan: AttentionPlan) -> Buffer | None:
    call = problem.call
    if call.blocks is not None:
        lists = call.blocks.buffer
    elif call.mask_mod is not None:
        lists = op.workspace("lists", problem.sizes.map_shape(plan, call.mask_mod), "int32")
    else:
        return None
    if not call.reuse_blocks:
        find_blocks(problem, lists, plan)
    return lists


def _parts(plan: AttentionPlan, blocks: Expr, steps: Expr) -> Expr:
    parts = ir.simplify(best_parts(plan.fill, ir.i64(blocks), ir.i64(steps), tirx.min, tirx.max))
    if isinstance(parts, tirx.IntImm):
        return ir.i32(parts)
    # A binding, since a buffer's shape cannot hold a scalar.
    return ir.builder.Bind(ir.i32(parts), var=ir.Var("parts", "int32"))
