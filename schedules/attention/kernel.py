"""Flash attention: one description for every engine."""

import math

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.scalars import Divisor

from .block_map import Steps
from .cache import CacheTiles, head_scale, is_one_for_all_keys
from .dropout import Dropout, gain
from .key_ranges import Keys
from .order import Order
from .plan import AttentionPlan, padded
from .problem import Problem
from .query_rows import Rows, find_rows
from .scores import Scores
from .softmax import OnlineSoftmax


def flash_attention(
    problem: Problem,
    out: Buffer,
    lse: Buffer | None,
    plan: AttentionPlan,
    block_map: Buffer | None,
    parts: Expr | None,
    rests: Buffer | None = None,
) -> None:
    """With `parts`, `out` and `lse` have a leading axis, with an entry for each part of the keys.

    With `rests`, `lse` gets only each row's largest score, and `rests` what is left of its LSE.
    """
    sizes, scoring = problem.sizes, Scores(problem, plan, block_map is not None, is_online=True)
    dtype, wide = ir.dtype_of(problem.Q), scoring.dtype
    depth, width = padded(sizes.dims[0]), padded(sizes.dims[1], plan.warps[1])

    group, split = Divisor(sizes.group), Divisor(1 if parts is None else parts)
    order, again = (Order(sizes, plan, (depth + width) * ir.itemsize(dtype), split) for _ in range(2))

    def rows_of(entry: Expr, line: Expr, tile: Expr) -> Rows:
        return find_rows(problem, entry, line, tile, plan.tile_rows, group if plan.packed else None)

    with tt.grid(
        order.count,
        plan.cluster,
        engine=plan.engine,
        warps=plan.warps,
        blocks=plan.blocks,
        cluster=plan.cluster,
        stmatrix=plan.stmatrix,
        run_ahead=plan.run_ahead,
        launch_dependents=plan.launch_dependents,
        lanes="interleaved",
        name="attention",
    ) as (index, rank):
        entry, line, tile, part = order.cell(index)
        kv_head = line if plan.packed else tt.scalar(group.quotient(line), "kv_head")
        shared = rows_of(entry, line, tile)
        rows = shared.share(rank, plan.rows)
        is_aligned = block_map is not None or problem.page_table is not None
        keys = Keys(problem, shared, plan.keys, rows, is_aligned, plan.trims)
        steps = Steps(keys, block_map, [entry, line, tile])

        query = tt.Query(rows.window(problem.Q, depth, clip=False), name="q")
        result = tt.BounceTile((plan.rows, width), dtype=wide, name="result")
        softmax = OnlineSoftmax(plan.rows, wide, scoring.folded, lags=wide != dtype)
        dropout = Dropout(problem, rows.sequence) if problem.call.dropout else None
        with tt.pipeline(*steps.part(part, split), stages=plan.stages) as step:
            first = keys.base + steps.block(step) * plan.keys
            cache = CacheTiles(keys, kv_head, first, depth, width)
            key = cache.key()
            mask = scoring.mask_block(keys, first)
            value = cache.value()
            scores = tt.BounceTile((plan.rows, plan.keys), dtype=wide, name="scores")
            scores.add_product(query, key)
            cache.scale_products(scores)
            scoring.adjust(scores, keys, first, mask, tt.edge(step, *steps.whole))
            kept = keys.end - first if plan.trims else None
            fade = softmax.update(scores, kept)
            if dropout is not None:
                scores.load(
                    lambda i, j: tt.where(dropout.keeps(*keys.position(i, first + j)[1:]), scores[i, j], 0)
                )
            result *= fade
            result.add_product(_weights(scores, dtype, kept), value)

        if problem.q_offsets is None:
            # Worked out again, from values that the compiler cannot tell are the same, the tile's position
            # takes no registers during the loop. The largest tiles would spill it.
            entry, line, tile, part = again.cell(index)
            rows = rows_of(entry, line, tile).share(rank, plan.rows)
        if (sinks := problem.sinks) is not None:
            none = ir.cast(wide, -math.inf)
            softmax.add_sink(lambda i: tirx.Select(part == 0, ir.cast(wide, sinks[rows.head(i)]), none))
        inverse = softmax.inverse_total(problem.empty_value)
        if dropout is not None:
            inverse *= gain(problem.call.dropout)
        if problem.v_scale is not None and is_one_for_all_keys(keys, problem.v_scale):
            inverse *= head_scale(keys, problem.v_scale, kv_head)
        leading = [] if parts is None else [part]
        result.store(rows.window(out, width, *leading), result * inverse)
        if rests is not None:
            inverse.store(rows.window(lse, None, *leading), lambda i: softmax.log_parts(i)[0])
            inverse.store(rows.window(rests, None, *leading), lambda i: softmax.log_parts(i)[1])
        elif lse is not None:
            inverse.store(rows.window(lse, None, *leading), softmax.log_sum_exp)


def _weights(scores: tt.BounceTile, dtype: str, kept: Expr | None) -> tt.Query:
    """Those from `kept` on are 0 anyway. Saying so lets the product end there, as V does."""
    if kept is None:
        return tt.Query(scores, dtype=dtype, name="weights")
    return tt.Query(
        scores.shape, lambda i, j: tt.where(j < kept, ir.cast(dtype, scores[i, j]), 0), name="weights"
    )
