"""The gradients of Q, K and V, in five products a step: one description for every engine.

A block holds a tile of keys with its dK and dV, and visits the queries of all the heads that see it.
"""

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.attention.block_map import Steps
from tvm_tile.schedules.attention.dropout import Dropout, gain
from tvm_tile.schedules.common.scalars import Divisor

from .query_ranges import each_key_tile, map_cell, sequence_keys
from .score_gradients import ScoreGradients, key_operand


def key_gradients(
    gradients: ScoreGradients,
    dout: Buffer,
    dq_sums: Buffer,
    dk: Buffer,
    dv: Buffer,
    block_map: Buffer | None,
    parts: Expr,
) -> None:
    """`parts` blocks share a head's key tiles.

    `dq_sums` is [copies, slices, batch, heads, queries, columns]. With a plan's `fill`, each part has a copy.
    """
    problem, plan = gradients.problem, gradients.plan
    sizes, dtype, wide = problem.sizes, ir.dtype_of(problem.Q), gradients.scoring.dtype
    depth, width = plan.widths(sizes.dims)
    columns = depth // plan.slices
    group, members = Divisor(sizes.group), tt.scalar(ir.i32(sizes.group), "members")
    stride = parts if plan.fill or problem.kv_offsets is not None else None
    # A map lists whole tiles, and a thread must meet the same entries of its block's copy of dQ each time.
    is_aligned = sizes.span is None or block_map is not None or plan.fill > 0

    with tt.grid(
        sizes.batch,
        sizes.kv_heads,
        parts,
        engine=plan.engine,
        warps=plan.warps,
        lanes="interleaved",
        name="attention_backward",
    ) as (b, kv_head, part):
        keys = sequence_keys(problem, b, plan.keys)
        dropout = Dropout(problem, b) if problem.call.dropout else None
        with each_key_tile(keys, part, stride, plan.rows, is_aligned) as queries:

            def tile_of(array: Buffer, dim: int) -> tt.Strided:
                return keys.window(array, kv_head, queries.first, dim)

            steps = Steps(queries, block_map, map_cell(queries, kv_head))
            k, v = (
                tt.Staged(tile_of(problem.K, depth), name="k"),
                tt.Staged(tile_of(problem.V, width), name="v"),
            )
            held = key_operand(plan, k), key_operand(plan, v)
            k_slices = [tt.Value(k[:, n : n + columns]) for n in range(0, depth, columns)]
            dk_tile = tt.Tile((plan.keys, depth), dtype=wide, name="dk")
            dv_tile = tt.Tile((plan.keys, width), dtype=wide, name="dv")
            with tt.pipeline(*(each * members for each in steps.range), stages=plan.stages) as step:
                turn, member = group.split(step)
                seen = queries.of(kv_head * members + member, steps.block(turn))
                q = tt.Staged(seen.rows.window(problem.Q, depth), name="q")
                do = tt.Staged(seen.rows.window(dout, width), name="dout")
                is_edge = tt.edge(step, *(each * members for each in steps.whole))
                weights, gradient = gradients.compute(
                    (q, *held, do), seen, queries.first, is_edge, dropout, True
                )
                dv_tile.add_product(weights.operand(dtype, "p"), do)
                by_keys, by_rows = gradient.staged(dtype, "ds")
                dk_tile.add_product(by_keys, q)

                dq_tile = None  # The slices take turns in one tile, so that engines count its registers once.
                for n, k_slice in enumerate(k_slices):
                    sums = seen.rows.window(dq_sums, columns, part if plan.fill else 0, n)
                    earlier = sums if plan.reloads else 0
                    if dq_tile is None:
                        dq_tile = tt.Tile((plan.rows, columns), earlier, dtype=wide, name="dq")
                    else:
                        dq_tile.load(earlier)
                    dq_tile.add_product(by_rows, k_slice)
                    dq_tile.store(sums, combine=None if plan.reloads else "add")
            scale, kept = ir.cast(wide, problem.scale), ir.cast(wide, gain(problem.call.dropout))
            dk_tile.store(tile_of(dk, depth), lambda i, j: dk_tile[i, j] * scale)
            dv_tile.store(tile_of(dv, width), lambda i, j: dv_tile[i, j] * kept)
