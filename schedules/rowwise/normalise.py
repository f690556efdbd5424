"""Softmax and the norms: each row is summarised, then rescaled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import ml_dtypes
from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules import ieee
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.reduce.kernel import Block, Fold, reduce_grid, without
from tvm_tile.schedules.reduce.plan import RowPlan
from tvm_tile.schedules.reduce.reductions import State, merge_exponentials
from tvm_tile.tile import fast

FLOATS = ("float16", "bfloat16", "float32", "float64")
Rows = Sequence[tt.RowWise]


@dataclass(frozen=True)
class Softmax:
    """The state is the largest element, and the sum of exp(x - largest)."""

    dtype: str
    fill = -math.inf

    def identity(self) -> State:
        # A finite start makes exp(x - largest) zero, not NaN, in a part of a row that is all -inf.
        return [ir.cast(self.dtype, float(ml_dtypes.finfo(self.dtype).min)), ir.cast(self.dtype, 0)]

    def merge(self, a: State, b: State) -> State:
        return merge_exponentials(a, b)

    def centre(self, x: tt.BounceTile, pivot: tt.RowWise) -> None:
        x.load(lambda i, j: fast.exp(x[i, j] - pivot[i]))

    def summarise(self, x: tt.BounceTile, count: Expr) -> Rows:
        largest = tt.RowWise(x.shape[0], tt.Filled(self.identity()[0]), dtype=self.dtype)
        # A NaN reaches the sum, whatever becomes of the maximum.
        tt.reduce_rows([largest], [x], lambda a, b: [fast.maximum(a[0], b[0])], count)
        self.centre(x, largest)
        return [largest, x.row_sum(valid=count)]

    def rescale(self, x: tt.BounceTile, state: Rows, count: Expr) -> tt.RowWise:
        scale = tt.RowWise(x.shape[0], lambda i: ieee.divide(ir.cast(self.dtype, 1), state[1][i]))
        x *= scale
        return scale


@dataclass(frozen=True)
class RmsNorm:
    """The state is the sum of squares."""

    dtype: str
    eps: float
    fill = 0.0

    def identity(self) -> State:
        return [ir.cast(self.dtype, 0)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]

    def centre(self, x: tt.BounceTile, pivot: tt.RowWise) -> None:
        """It has no centre."""

    def summarise(self, x: tt.BounceTile, count: Expr) -> Rows:
        return [tt.BounceTile(x * x).row_sum(valid=count)]

    def rescale(self, x: tt.BounceTile, state: Rows, count: Expr) -> tt.RowWise:
        scale = tt.RowWise(x.shape[0], lambda i: self.scale(ieee.divide(state[0][i], count)))
        x.load(lambda i, j: ieee.multiply(x[i, j], scale[i]))
        return scale

    def scale(self, mean_square: Expr) -> Expr:
        return ieee.divide(ir.cast(self.dtype, 1), ieee.sqrt(mean_square + ir.cast(self.dtype, self.eps)))


class LayerNorm(RmsNorm):
    """The state is a pivot near the mean, the sums of (x - pivot) and of its square, and the count.

    So the variance is never the difference of two large numbers, and the pivot's own rounding is undone.
    """

    def identity(self) -> State:
        return [ir.cast(self.dtype, 0)] * 4

    def merge(self, a: State, b: State) -> State:
        count = a[3] + b[3]
        pivot = a[0] + ieee.subtract(b[0], a[0]) * fast.divide(b[3], ieee.maximum(count, 1))
        pivot = tirx.Select(a[3] == ir.cast(self.dtype, 0), b[0], pivot)

        def moved(old: Expr, total: Expr, squares: Expr, n: Expr) -> State:
            distance = ieee.subtract(old, pivot)
            return [ieee.add(total, n * distance), squares + distance * (total + total + n * distance)]

        return [pivot, *map(ieee.add, moved(*a), moved(*b)), count]

    def centre(self, x: tt.BounceTile, pivot: tt.RowWise) -> None:
        x.load(lambda i, j: ieee.subtract(x[i, j], pivot[i]))

    def summarise(self, x: tt.BounceTile, count: Expr) -> Rows:
        pivot, number = x.row_sum(valid=count), tt.RowWise(x.shape[0], tt.Filled(count), dtype=self.dtype)
        pivot.load(lambda i: fast.divide(pivot[i], number[i]))
        # Past the end, x keeps its fill of 0.
        x.load(lambda i, j: tirx.Select(j < count, ieee.subtract(x[i, j], pivot[i]), x[i, j]))
        squares = tt.BounceTile(x * x)
        sums = [tt.RowWise(x.shape[0], dtype=self.dtype) for _ in range(2)]
        tt.reduce_rows(sums, [x, squares], lambda a, b: [ieee.add(a[0], b[0]), a[1] + b[1]], count)
        return [pivot, *sums, number]

    def rescale(self, x: tt.BounceTile, state: Rows, count: Expr) -> tt.RowWise:
        mean = tt.RowWise(x.shape[0], lambda i: ieee.divide(state[1][i], count))
        variance = tt.RowWise(x.shape[0], lambda i: ieee.divide(state[2][i], count) - mean[i] * mean[i])
        scale = tt.RowWise(x.shape[0], lambda i: self.scale(ieee.maximum(variance[i], 0)))
        x.load(lambda i, j: ieee.multiply(ieee.subtract(x[i, j], mean[i]), scale[i]))
        return scale


Kind = Softmax | RmsNorm
Affine = Sequence[tuple[Buffer, Callable[[Expr, Expr], Expr]]]
"""Arrays of the input's shape, each with how it joins the result."""


@dataclass(frozen=True)
class RowTiles:
    """The rows of `x` along `axis`, in the tiles of a plan."""

    kind: Kind
    x: Buffer
    axis: int
    plan: RowPlan

    @property
    def name(self) -> str:
        return type(self.kind).__name__.lower()

    @property
    def length(self) -> Expr:
        return ir.i32(self.x.shape[self.axis])

    @property
    def width(self) -> int:
        return self.plan.width(self.axis != len(self.x.shape) - 1)

    @property
    def chunks(self) -> Expr:
        """How many blocks a row takes."""
        return op.ceildiv(self.length, self.width) if self.plan.split else 1

    def held(self, block: Block) -> Expr:
        """How many elements of each row the block's chunk has."""
        return tirx.min(self.length - block.part * self.width, self.width)

    def window(self, block: Block, buffer: Buffer, fill: float = 0) -> tt.Strided:
        return block.range(buffer, block.part * self.width).window(0, fill, self.plan.steps)

    def load(self, block: Block) -> tt.BounceTile:
        return tt.BounceTile(self.window(block, self.x, self.kind.fill), dtype=self.kind.dtype, name="row")

    def summaries(self) -> Sequence[Buffer]:
        """The kernels that find the state of each row from those of its chunks."""
        kind, chunks, kept = self.kind, self.chunks, without(list(self.x.shape), self.axis)
        fold = Fold.of_states(kind.identity(), kind.merge)
        states, totals = fold.workspaces("partial", [chunks, *kept]), fold.workspaces("total", kept)
        with reduce_grid(self.x, self.axis, self.plan, chunks, f"{self.name}_summary") as block:
            state = kind.summarise(self.load(block), self.held(block))
            for rows, buffer in zip(state, states, strict=True):
                rows.store(block.results(buffer, block.part))
        fold.merge_parts(states, totals, self.plan.engine, lambda state, _: state, is_long=False)
        return totals

    def normalise(self, block: Block, row: tt.BounceTile, summaries: Sequence[Buffer] | None) -> tt.RowWise:
        """Normalise a tile in place, and return each row's factor. A chunk needs the rows' `summaries`."""
        if summaries is None:
            state = self.kind.summarise(row, self.length)
        else:
            state = [tt.RowWise(block.results(each)) for each in summaries]
            self.kind.centre(row, state[0])
        return self.kind.rescale(row, state, self.length)


def normalise(kind: Kind, x: Buffer, y: Buffer, affine: Affine, axis: int, plan: RowPlan) -> None:
    """A row that a block holds is read once. A longer one is summarised in chunks, and then read again."""
    tiles = RowTiles(kind, x, axis, plan)
    summaries = tiles.summaries() if plan.split else None
    with reduce_grid(x, axis, plan, tiles.chunks, tiles.name) as block:
        row = tiles.load(block)
        tiles.normalise(block, row, summaries)
        for buffer, join in affine:
            other = tt.Tile(tiles.window(block, buffer), dtype=kind.dtype)
            row.load(partial(lambda join, other, i, j: join(row[i, j], other[i, j]), join, other))
        row.store(tiles.window(block, y))
