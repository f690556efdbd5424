"""The kernels of one backward pass, once its plan is chosen."""

from typing import TYPE_CHECKING

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.attention.index_checks import check_entries, check_positions
from tvm_tile.schedules.attention.plan import padded
from tvm_tile.schedules.attention.problem import Problem
from tvm_tile.schedules.attention.scores import Scores
from tvm_tile.schedules.common import operands as op

from .kernel import key_gradients
from .mask_gradient import mask_gradient
from .plan import AttentionBackwardPlan
from .query_ranges import find_rows_kept, key_parts
from .row_terms import ROWS, WARPS, find_row_terms, sinks_gradient
from .score_gradients import ScoreGradients

if TYPE_CHECKING:
    from .op import AttentionBackward


def attend_backward(call: "AttentionBackward", problem: Problem, plan: AttentionBackwardPlan) -> None:
    sizes, dout, by_rows = problem.sizes, call.dO.buffer, plan.by_rows
    check_entries(problem)
    check_positions(problem, by_rows, is_mask_checked=False)
    block_map = None if problem.mask_mod is None else find_rows_kept(problem, plan)
    scoring = Scores(problem, by_rows, block_map is not None)
    terms = find_row_terms(problem, scoring, by_rows, dout, None if call.dlse is None else call.dlse.buffer)
    gradients = ScoreGradients(scoring, terms, plan)

    parts = op.bound(key_parts(sizes, plan), "parts")
    if plan.fill:
        parts = op.parts_to_fill(plan.fill, sizes.batch * sizes.kv_heads, parts, 1)
    copies, columns = parts if plan.fill else 1, plan.widths(sizes.dims)[0] // plan.slices
    sums = op.workspace("dq_sums", (copies, plan.slices, *sizes.shapes["Q"][:3], columns), scoring.dtype)
    _clear(sums, columns)
    if problem.kv_lengths is not None or problem.kv_offsets is not None:  # Some keys are in no sequence.
        _clear(call.dK.buffer, padded(sizes.dims[0]))
        _clear(call.dV.buffer, padded(sizes.dims[1]))
    key_gradients(gradients, dout, sums, call.dK.buffer, call.dV.buffer, block_map, parts)
    _sum_copies(sums, columns, problem.scale, call.dQ.buffer)

    if call.dmask is not None:
        mask_gradient(gradients, dout, call.dmask.with_rank(4).buffer)
    if call.dsinks is not None:
        sinks_gradient(problem, scoring, terms, call.dsinks.buffer)


def _clear(array: Buffer, width: int) -> None:
    *outer, rows, _ = map(ir.i32, array.shape)
    with tt.grid(*outer, op.ceildiv(rows, ROWS), warps=WARPS, name="clear") as (*cell, tile):
        zeros = tt.Tile((ROWS, width), dtype=ir.dtype_of(array))
        zeros.store(tt.Strided(array, (*cell, tile * ROWS, 0), (ROWS, width)))


def _sum_copies(sums: Buffer, width: int, scale: Expr, dq: Buffer) -> None:
    (copies, slices, entries, heads, rows, _), wide = map(ir.i32, sums.shape), ir.dtype_of(sums)
    with tt.grid(slices, entries, heads, op.ceildiv(rows, ROWS), warps=WARPS, name="dq") as (n, b, h, tile):
        first, shape = (b, h, tile * ROWS), (ROWS, width)
        total = tt.Tile(tt.Strided(sums, (0, n, *first, 0), shape), name="total")
        with ir.builder.serial(copies - 1) as copy:
            total += tt.Strided(sums, (copy + 1, n, *first, 0), shape)
        total.store(
            tt.Strided(dq, (*first, n * width), shape), lambda i, j: total[i, j] * ir.cast(wide, scale)
        )
