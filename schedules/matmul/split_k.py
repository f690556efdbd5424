"""Split-K and stream-K: several blocks share a tile's depth, and a second kernel adds their sums.

It adds them in a fixed order, so results are the same from run to run.
"""

from collections.abc import Sequence
from functools import partial
from math import gcd, prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines.addressing import may_be_aligned
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.plans import MOST, by_length
from tvm_tile.schedules.common.scalars import quotient, unravel
from tvm_tile.schedules.reduce.axes import reduce_axis
from tvm_tile.schedules.reduce.plan import ReducePlan
from tvm_tile.schedules.reduce.reductions import REDUCTIONS

from .cost import LEAST_STEPS
from .epilogue import Epilogue
from .kernel import Corner, Matrices, Product, store

_FEW_PARTS = 8
"""One thread adds up to this many parts. More are shared among the threads of a block."""
_BAND = 16, 64
"""The piece of a tile that one block of stream-K's merge adds up."""


def split_k(product: Product, epilogue: Epilogue, target: Any) -> None:
    """`c = epilogue(a @ b)`, with every tile's depth cut into equal parts."""
    plan, c, steps, clusters = product.plan, product.c, product.steps, prod(product.clusters)
    parts = op.parts_to_fill(plan.fill, prod(c.batch) * clusters * plan.cluster, steps, LEAST_STEPS)
    workspace = op.workspace("partial", (parts, *c.buffer.shape), product.sum_dtype)
    each_part = Matrices(workspace, c.transposed, (parts, *c.batch))
    share = tt.scalar(op.ceildiv(steps, parts), "share")
    with product.grid(*c.batch, parts, clusters) as (*outer, part, index, rank):
        corner = product.corner(index, rank)
        total = product.sums(outer, corner, part * share, tirx.min(part * share + share, steps))
        store(total, each_part, [part, *outer], corner, Epilogue(product.sum_dtype))

    merge = partial(
        reduce_axis, workspace, c.buffer, REDUCTIONS["sum"], 0, target, length=16, epilogue=epilogue.apply
    )
    if target.kind.name != "cuda":
        merge()
        return
    vector = 16 // ir.itemsize(product.sum_dtype) if may_be_aligned(workspace) else 1
    alone = ReducePlan("simt", 128 * vector, 1, vector, steps=_FEW_PARTS)
    together = ReducePlan("simt", 16 * vector, 16, vector, steps=4)
    if (known := ir.constant(parts)) is not None:
        merge(plan=alone if known <= _FEW_PARTS else together)
    else:
        by_length(parts, [(_FEW_PARTS, partial(merge, plan=alone)), (MOST, partial(merge, plan=together))])


def stream_k(product: Product, epilogue: Epilogue) -> None:
    """`c = epilogue(a @ b)`. Whole waves take whole tiles, and the steps of the rest are dealt out evenly.

    Each worker of the last wave, a block or a cluster, takes one run of those steps. A run is no longer than
    a tile, so it lies in one tile or two. Worker w keeps its sums for the last wave's tile t in slot w + t.
    """
    plan, c, per_matrix = product.plan, product.c, prod(product.clusters)
    steps = tirx.max(ir.i32(product.steps), 1)  # An empty K still has a result to store.
    tiles, wave = ir.i32(prod(c.batch) * per_matrix), max(1, plan.fill // plan.cluster)
    op.require(steps <= MOST // 2 // wave, "tt.matmul: K is too long for a plan with stream=True")
    left_over = op.bound(tiles % wave, "left_over")
    whole = tt.scalar(tiles - left_over, "whole")
    run = op.bound(tirx.max(op.ceildiv(left_over * steps, wave), tirx.min(LEAST_STEPS, steps)), "run")
    workers = op.bound(op.ceildiv(left_over * steps, run), "workers")
    tile_shape = plan.rows, plan.columns
    count = tirx.max(workers + left_over, 1)  # TMA cannot address an empty array.
    slots = op.workspace("partial", (count, plan.cluster, *tile_shape), product.sum_dtype)

    def locate(tile: Expr, rank: Expr) -> tuple[list[Expr], Corner]:
        *outer, index = unravel(tile, [*c.batch, per_matrix])
        return outer, product.corner(index, rank)

    with product.grid(whole + workers) as (job, rank):
        is_whole = job < whole
        worker = tt.scalar(tirx.max(job - whole, 0), "worker")
        first_tile = tt.scalar(quotient(worker * run, steps), "first_tile")
        start = tt.scalar(worker * run - first_tile * steps, "start")
        length = tirx.Select(is_whole, steps, tirx.min(run, left_over * steps - worker * run))
        stop = tt.scalar(start + length, "stop")
        with ir.builder.serial(tirx.Select(stop > steps, 2, 1)) as turn:
            outer, corner = locate(tirx.Select(is_whole, job, whole + first_tile + turn), rank)
            total = product.sums(outer, corner, start * (1 - turn), tirx.min(stop - turn * steps, steps))
            with ir.builder.If(is_whole):
                with ir.builder.Then():
                    store(total, c, outer, corner, epilogue, product.is_roomy)
                with ir.builder.Else():
                    total.store(tt.Strided(slots, (worker + first_tile + turn, rank, 0, 0), tile_shape))

    shape = gcd(plan.rows, _BAND[0]), gcd(plan.columns, _BAND[1])
    pieces = plan.rows // shape[0], plan.columns // shape[1]
    with tt.grid(left_over, plan.cluster, *pieces, name="merge") as (tile, rank, down, right):
        outer, (row, column) = locate(whole + tile, rank)
        within = down * shape[0], right * shape[1]
        first, last = (quotient(step, run) for step in (tile * steps, tile * steps + steps - 1))
        total = _add_slots(slots, first + tile, last + tile + 1, (rank, *within), shape)
        store(total, c, outer, (row + within[0], column + within[1]), epilogue)


def _add_slots(slots: Buffer, first: Expr, stop: Expr, origin: Sequence[Expr], shape: Corner) -> tt.Tile:
    first, stop = tt.scalar(first, "first_slot"), tt.scalar(stop, "stop_slot")
    total = tt.Tile(shape, dtype=ir.dtype_of(slots), name="total")
    with ir.builder.serial(first, stop, annotations={"pragma_unroll": 4}) as slot:
        part = tt.Tile(tt.Strided(slots, (slot, *origin), shape), name="part")
        total += part
    return total
