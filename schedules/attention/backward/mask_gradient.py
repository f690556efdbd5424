"""A float mask's gradient. A block owns a tile of it, and sums what the mask is broadcast over in order."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.attention.dropout import Dropout
from tvm_tile.schedules.common import operands as op

from .query_ranges import Queries, sequence_keys
from .score_gradients import ScoreGradients, key_operand


def mask_gradient(gradients: ScoreGradients, dout: Buffer, dmask: Buffer) -> None:
    """`dmask` has four axes."""
    problem, plan = gradients.problem, gradients.plan
    sizes, shape = problem.sizes, [ir.i32(each) for each in dmask.shape]
    depth, width = plan.widths(sizes.dims)
    sides = 1, 1, plan.rows, plan.keys
    cells = [op.ceildiv(length, side) for length, side in zip(shape, sides, strict=True)]

    def repeats(axis: int) -> Expr:
        """How many tiles of scores along an axis share one of the mask."""
        tiles = op.ceildiv(ir.i32(sizes.extents[axis]), sides[axis])
        return tt.scalar(tirx.Select(shape[axis] == 1, tiles, 1), "repeats")

    entries, heads, row_tiles, key_tiles = map(repeats, range(4))
    with tt.grid(*cells, engine=plan.engine, warps=plan.warps, name="dmask") as (entry, line, down, across):
        sums = gradients.tile("sums")
        with ir.builder.serial(entries) as m, ir.builder.serial(heads) as n:
            b, head = entry + m, line + n
            kv_head = tt.scalar(head // tirx.max(ir.i32(sizes.group), 1), "kv_head")
            keys = sequence_keys(problem, b, plan.keys)
            dropout = Dropout(problem, b) if problem.call.dropout else None
            with ir.builder.serial(key_tiles) as tile:
                queries = Queries(keys, across + tile, plan.rows)
                k = tt.Staged(keys.window(problem.K, kv_head, queries.first, depth), name="k")
                v = tt.Staged(keys.window(problem.V, kv_head, queries.first, width), name="v")
                held = key_operand(plan, k), key_operand(plan, v)
                start, stop = tirx.max(queries.blocks[0], down), tirx.min(queries.blocks[1], down + row_tiles)
                with tt.pipeline(start, stop, stages=plan.stages) as step:
                    seen = queries.of(head, step)
                    q = tt.Staged(seen.rows.window(problem.Q, depth), name="q")
                    do = tt.Staged(seen.rows.window(dout, width), name="dout")
                    always = ir.cast("bool", True)
                    _, gradient = gradients.compute(
                        (q, *held, do), seen, queries.first, always, dropout, False
                    )
                    sums.load(lambda i, j: sums[i, j] + gradient[i, j])
        of_key = sums.sum_over(0)
        sums.load(lambda i, j: tirx.Select(shape[2] == 1, of_key[j], sums[i, j]))
        of_row = sums.sum_over(1)
        sums.load(lambda i, j: tirx.Select(shape[3] == 1, of_row[i], sums[i, j]))
        sums.store(tt.Strided(dmask, (entry, line, down * plan.rows, across * plan.keys), sides[2:]))
