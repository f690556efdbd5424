"""What the backward pass needs to know of each row, and the sinks' gradient, which follows from that."""

import math
from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.attention.key_ranges import Keys
from tvm_tile.schedules.attention.plan import AttentionPlan, padded
from tvm_tile.schedules.attention.problem import Problem
from tvm_tile.schedules.attention.query_rows import find_rows
from tvm_tile.schedules.attention.scores import Scores
from tvm_tile.schedules.attention.softmax import LOG2_E, OnlineSoftmax
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import assign, variable

ROWS, WARPS = 32, (4, 1)
"""Those of a block that only passes over an array."""
COARSE = 2.0**10
"""From here on, rounding an LSE to float32 visibly moves its row's weights."""
SAME = 2.0**-22
"""Two LSEs that differ by this share are one, but for their rounding to float32."""


class RowTerms(NamedTuple):
    """Workspaces with an entry for each row. A weight is `exp(score - shift - rest)`."""

    shifts: Buffer
    """The LSE, or infinity for a row with no key. If the scale is folded, it is in powers of 2."""
    rests: Buffer | None
    """What the shift is too coarse to hold, if a bias may make it large or the inputs are float64."""
    deltas: Buffer
    """The mean of the weights' gradients, `dO . O`, less the LSE's gradient."""


def find_row_terms(
    problem: Problem, scoring: Scores, plan: AttentionPlan, dout: Buffer, dlse: Buffer | None
) -> RowTerms:
    call, wide = problem.call, scoring.dtype
    assert call.lse is not None
    out, lse, width = call.O.buffer, call.lse.buffer, padded(problem.sizes.dims[1])
    entries, heads, queries = shape = problem.sizes.shapes["Q"][:3]
    is_coarse = wide == "float64" or problem.is_additive or problem.score_mod is not None
    shifts, deltas = op.workspace("shifts", shape, wide), op.workspace("deltas", shape, wide)
    terms = RowTerms(shifts, op.workspace("rests", shape, wide) if is_coarse else None, deltas)

    with tt.grid(entries, heads, op.ceildiv(queries, ROWS), warps=WARPS, name="row_terms") as (b, h, tile):

        def rows(array: Buffer) -> tt.Strided:
            return tt.Strided(array, (b, h, tile * ROWS), ROWS)

        o, do = (tt.Tile(tt.Strided(x, (b, h, tile * ROWS, 0), (ROWS, width))) for x in (out, dout))
        products = tt.Tile((ROWS, width), lambda i, j: ir.cast(wide, o[i, j]) * ir.cast(wide, do[i, j]))
        delta, given = products.row_sum(), tt.RowWise(rows(lse), dtype=wide)
        if dlse is not None:
            delta -= tt.RowWise(rows(dlse), dtype=wide)
        is_empty = given == -math.inf
        tt.where(is_empty, 0, delta).store(rows(deltas))
        tt.where(is_empty, math.inf, given * (LOG2_E if scoring.folded else 1)).store(rows(shifts))
    if terms.rests is not None:
        _refine(problem, scoring, plan, lse, terms)
    return terms


def _refine(problem: Problem, scoring: Scores, plan: AttentionPlan, lse: Buffer, terms: RowTerms) -> None:
    """Find a coarse LSE again, in two parts. Under a bias of -1e9, one float has lost the count of keys.

    An LSE that turns out to be of more keys than these, as with a shard of them, stays as it is.
    """
    wide, depth = scoring.dtype, padded(problem.sizes.dims[0])
    assert terms.rests is not None
    cells = problem.sizes.grid(plan)
    with tt.grid(*cells, engine=plan.engine, warps=plan.warps, name="refine") as (b, h, tile):
        rows = find_rows(problem, b, h, tile, plan.rows, None)
        keys = Keys(problem, rows, plan.keys)
        start, stop = keys.blocks
        if wide != "float64":
            coarse = variable("coarse")
            entry, head, first_row = rows.origin(0)
            with ir.builder.serial(tirx.min(rows.left, plan.rows)) as row:
                size = tirx.abs(ir.cast(wide, lse[entry, head, first_row + row]))
                assign(coarse, coarse | ir.i32(tirx.all(size >= COARSE, size < math.inf)))
            stop = tt.scalar(tirx.Select(coarse > 0, stop, start), "stop")

        query = tt.Query(rows.window(problem.Q, depth, clip=False), name="q")
        softmax = OnlineSoftmax(plan.rows, wide, None, lags=False)
        kv_head = tt.scalar(rows.first_head // tirx.max(ir.i32(problem.sizes.group), 1), "kv_head")
        with tt.pipeline(start, stop, stages=plan.stages) as step:
            first = step * plan.keys
            key = tt.Key(keys.window(problem.K, kv_head, first, depth, clip=False), name="k")
            scores = tt.BounceTile((plan.rows, plan.keys), dtype=wide, name="scores")
            scores.add_product(query, key)
            scoring.adjust(scores, keys, first, scoring.mask_block(keys, first), ir.cast("bool", True))
            softmax.update(scores)
        if (sinks := problem.sinks) is not None:
            softmax.add_sink(lambda i: ir.cast(wide, sinks[rows.first_head]))

        given = tt.RowWise(rows.window(lse, None), dtype=wide, name="given")
        found = tt.RowWise(plan.rows, softmax.log_sum_exp, name="found")
        is_near = tt.abs(found - given) <= SAME * tt.minimum(tt.abs(found), tt.abs(given))
        is_same = (found > -math.inf) & (is_near | (found.astype("float32") == given.astype("float32")))
        shift = tt.where(given == -math.inf, math.inf, given)
        tt.where(is_same, lambda i: softmax.log_parts(i)[0], shift).store(rows.window(terms.shifts, None))
        tt.where(is_same, lambda i: softmax.log_parts(i)[1], 0).store(rows.window(terms.rests, None))


def sinks_gradient(problem: Problem, scoring: Scores, terms: RowTerms, dsinks: Buffer) -> None:
    """A sink is a key with no value, so its gradient is its weight times minus delta, over all rows."""
    assert problem.sinks is not None
    (entries, heads, queries), wide, shape = problem.sizes.shapes["Q"][:3], scoring.dtype, (8, 128)
    with tt.grid(heads, warps=(1, 4), name="dsinks") as h:
        sums, sink = (
            tt.Tile(shape, dtype=wide, name="sums"),
            tt.scalar(ir.cast(wide, problem.sinks[h]), "sink"),
        )
        with ir.builder.serial(entries) as b, ir.builder.serial(op.ceildiv(queries, math.prod(shape))) as n:

            def add(i: Expr, j: Expr) -> Expr:
                row = (n * shape[0] + i) * shape[1] + j
                at = b, h, tirx.min(row, ir.i32(queries) - 1)
                exponent = sink - terms.shifts[at] * ir.cast(wide, 1 / LOG2_E if scoring.folded else 1)
                if terms.rests is not None:
                    exponent -= terms.rests[at]
                term = tirx.exp(exponent) * terms.deltas[at]
                return sums[i, j] - tirx.Select(row < queries, term, ir.cast(wide, 0))

            sums.load(add)
        by_row = sums.row_sum()
        total = tt.Tile(shape, by_row).column_sum()
        total.store(tt.Strided(dsinks, (h,), shape[1], valid=[1]))
