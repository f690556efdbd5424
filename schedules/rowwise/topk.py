"""Top-k: a block holds a row's candidates, and takes out the largest k times."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules import ieee
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.reduce.kernel import Block, Fold, reduce_grid, steps_in_part, without
from tvm_tile.schedules.reduce.plan import ReducePlan, RowPlan, step_length
from tvm_tile.schedules.reduce.reductions import State, comparable

NOWHERE = 2**31 - 1
"""The index of an element that is past the end, or taken already."""
LEAST_CHUNK = 128
"""Shorter chunks would cost more to start than to read."""

Best = tuple[tt.RowWise, tt.RowWise]
"""A key and a position for each row."""


def _key(x: Expr) -> Expr:
    """An integer that sorts as x does, with every NaN above infinity and the two zeros equal."""
    if "float" not in ir.dtype_of(x):
        return x
    dtype = ir.dtype_of(x).replace("float", "int")
    bits, top = tirx.reinterpret(dtype, x), ieee.highest(dtype)
    sign = bits >> (8 * ir.itemsize(dtype) - 1)  # All ones, or zero. A second Select would be a branch.
    return tirx.Select(tirx.isnan(x), top, ((bits & top) ^ sign) - sign)


def _nothing(key_dtype: str) -> State:
    """The key and the position that lose to every element's."""
    return [ieee.lowest(key_dtype), ir.i32(NOWHERE)]


def _best(keys: tt.BounceTile, positions: tt.BounceTile, count: Expr | None = None) -> Best:
    """Each row's largest key, and the first position that has it."""
    nothing = _nothing(keys.dtype)
    key, position = (tt.RowWise(keys.shape[0], tt.Filled(each), dtype=ir.dtype_of(each)) for each in nothing)
    keys.row_max(into=key, valid=count)
    tied = tt.BounceTile(
        keys.shape, lambda i, j: tirx.Select(keys[i, j] == key[i], positions[i, j], nothing[1])
    )
    tt.reduce_rows([position], [tied], lambda a, b: [tirx.min(a[0], b[0])], count)
    return key, position


def _step(best: State, elements: State, position: Expr, _: Any) -> State:
    """A thread meets its elements in order, so an equal one comes too late."""
    key = _key(elements[0])
    wins = (key > best[0]) | (best[1] == NOWHERE)
    return [tirx.max(key, best[0]), tirx.Select(wins, position, best[1])]


def _merge(a: State, b: State) -> State:
    wins = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
    return [tirx.max(a[0], b[0]), tirx.Select(wins, a[1], b[1])]


def _take_out(
    keys: tt.BounceTile,
    positions: tt.BounceTile,
    count: Expr,
    k: Expr,
    emit: Callable[[Expr, tt.RowWise], AbstractContextManager[None]],
    successor: Callable[[Best], Best] | None = None,
) -> None:
    """Give `emit` each rank's position. A candidate that is taken out makes room for its `successor`."""
    nothing = _nothing(keys.dtype)
    with ir.builder.serial(0, k) as rank:
        _, position = best = _best(keys, positions, count)
        with emit(rank, position):
            following = successor(best) if successor else None
        for n, tile in enumerate((keys, positions)):
            tile.load(
                lambda i, j: tirx.Select(
                    positions[i, j] == position[i], following[n][i] if following else nothing[n], tile[i, j]
                )
            )


def topk(x: Buffer, values: Buffer, indices: Buffer, axis: int, plan: RowPlan) -> None:
    """A row that a block does not hold is cut into chunks, and the block holds the best of each."""
    length, k = ir.i32(x.shape[axis]), ir.i32(values.shape[axis])
    perpendicular, element = axis != len(x.shape) - 1, comparable(ir.dtype_of(x))
    nothing = _nothing(element.replace("float", "int"))
    by_rank = [axis, *without(range(len(x.shape)), axis)]
    values, indices = (View.of(each).take(by_rank).buffer for each in (values, indices))

    def read(buffer: Buffer, block: Block, i: Expr, position: Expr) -> Expr:
        """Past an edge, the nearest element."""
        *outer, across = block.index(i)
        index = [*outer, tirx.min(across, ir.i32(values.shape[-1]) - 1)]
        return buffer[(*index[:axis], tirx.min(position, ir.i32(buffer.shape[axis]) - 1), *index[axis:])]

    @contextmanager
    def emit(block: Block, rank: Expr, position: tt.RowWise) -> Iterator[None]:
        """The value is on its way from memory while the work inside goes on."""
        value = tt.RowWise(plan.outputs, lambda i: read(x, block, i, position[i]))
        yield
        position.store(block.results(indices, rank))
        value.store(block.results(values, rank))

    def held(
        shape: Sequence[int], count: Expr, *sources: Callable[[Expr, Expr], Expr]
    ) -> list[tt.BounceTile]:
        return [
            tt.BounceTile(shape, lambda i, j: tirx.Select(j < count, source(i, j), otherwise))
            for source, otherwise in zip(sources, nothing, strict=True)
        ]

    if not plan.split:
        with reduce_grid(x, axis, plan, 1, "topk") as block:
            row = tt.Tile(block.range(x).window(0, 0, plan.steps), dtype=element)
            keys, positions = held(row.shape, length, lambda i, j: _key(row[i, j]), lambda i, j: j)
            _take_out(keys, positions, length, k, partial(emit, block))
        return

    step, width = step_length(plan, perpendicular), plan.width(perpendicular)
    chunks = op.parts_to_fill(width, 1, op.ceildiv(length, step), max(2, LEAST_CHUNK // step))
    fold = Fold(nothing, _step, _merge, [element], [ieee.lowest(ir.dtype_of(x))])
    bests = fold.workspaces("best", [chunks if n == axis else extent for n, extent in enumerate(x.shape)])
    fold.walk(
        [x],
        [View.of(each).take(by_rank).buffer for each in bests],
        axis,
        ReducePlan(plan.engine, plan.outputs, plan.threads, plan.vector, cluster=plan.cluster),
        parts=chunks,
    )

    def successor(block: Block, taken: Best) -> Best:
        """The best that is left in the chunk of an element that was just taken."""
        size = steps_in_part(length, step, chunks) * step
        start = tt.RowWise(plan.outputs, lambda i: taken[1][i] // size * size)
        shape = plan.outputs, step
        left = [tt.BounceTile(shape, tt.Filled(each), dtype=ir.dtype_of(each)) for each in nothing]
        with ir.builder.serial(0, size // step, annotations={"pragma_unroll": 2}) as n:

            def position(i: Expr, j: Expr) -> Expr:
                return start[i] + n * step + j

            elements = tt.Tile(shape, lambda i, j: read(x, block, i, position(i, j)), dtype=element)
            keys = tt.Tile(shape, lambda i, j: _key(elements[i, j]))

            def wins(i: Expr, j: Expr) -> Expr:
                key, last, here = keys[i, j], taken[0][i], position(i, j)
                is_left = (here < length) & ((key < last) | (key == last) & (here > taken[1][i]))
                return is_left & ((key > left[0][i, j]) | (left[1][i, j] == nothing[1]))

            won = tt.Tile(shape, wins)
            left[0].load(lambda i, j: tirx.Select(won[i, j], keys[i, j], left[0][i, j]))
            left[1].load(lambda i, j: tirx.Select(won[i, j], position(i, j), left[1][i, j]))
        return _best(*left)

    with reduce_grid(x, axis, plan, 1, "topk") as block:
        tt.ReduceRange.lay_out_threads(plan.outputs, plan.threads, plan.vector, perpendicular, plan.cluster)
        keys, positions = held((plan.outputs, width), chunks, *(partial(read, each, block) for each in bests))
        _take_out(keys, positions, chunks, k, partial(emit, block), partial(successor, block))
