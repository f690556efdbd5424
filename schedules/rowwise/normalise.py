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

    def rescale(self, x: tt.BounceTile, state: Rows, count: Expr) -> None:
        scale = tt.RowWise(x.shape[0], lambda i: ieee.divide(ir.cast(self.dtype, 1), state[1][i]))
        x.load(lambda i, j: x[i, j] * scale[i])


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
        return [tt.BounceTile(x.shape, lambda i, j: x[i, j] * x[i, j]).row_sum(valid=count)]

    def rescale(self, x: tt.BounceTile, state: Rows, count: Expr) -> None:
        scale = tt.RowWise(x.shape[0], lambda i: self.scale(ieee.divide(state[0][i], count)))
        x.load(lambda i, j: ieee.multiply(x[i, j], scale[i]))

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
        squares = tt.BounceTile(x.shape, lambda i, j: x[i, j] * x[i, j])
        sums = [tt.RowWise(x.shape[0], dtype=self.dtype) for _ in range(2)]
        tt.reduce_rows(sums, [x, squares], lambda a, b: [ieee.add(a[0], b[0]), a[1] + b[1]], count)
        return [pivot, *sums, number]

    def rescale(self, x: tt.BounceTile, state: Rows, count: Expr) -> None:
        mean = tt.RowWise(x.shape[0], lambda i: ieee.divide(state[1][i], count))
        variance = tt.RowWise(x.shape[0], lambda i: ieee.divide(state[2][i], count) - mean[i] * mean[i])
        scale = tt.RowWise(x.shape[0], lambda i: self.scale(ieee.maximum(variance[i], 0)))
        x.load(lambda i, j: ieee.multiply(ieee.subtract(x[i, j], mean[i]), scale[i]))


Kind = Softmax | RmsNorm
Affine = Sequence[tuple[Buffer, Callable[[Expr, Expr], Expr]]]
"""Arrays of the input's shape, each with how it joins the result."""


def normalise(kind: Kind, x: Buffer, y: Buffer, affine: Affine, axis: int, plan: RowPlan) -> None:
    """A row that a block holds is read once. A longer one is summarised in chunks, and then read again."""
    length, width = ir.i32(x.shape[axis]), plan.width(axis != len(x.shape) - 1)
    name = type(kind).__name__.lower()

    def window(block: Block, buffer: Buffer, fill: float = 0) -> tt.Strided:
        return block.range(buffer, block.part * width).window(0, fill, plan.steps)

    def load(block: Block) -> tt.BounceTile:
        return tt.BounceTile(window(block, x, kind.fill), dtype=kind.dtype, name="row")

    def store(block: Block, row: tt.BounceTile, state: Rows) -> None:
        kind.rescale(row, state, length)
        for buffer, join in affine:
            other = tt.Tile(window(block, buffer), dtype=kind.dtype)
            row.load(partial(lambda join, other, i, j: join(row[i, j], other[i, j]), join, other))
        row.store(window(block, y))

    if not plan.split:
        with reduce_grid(x, axis, plan, 1, name) as block:
            row = load(block)
            store(block, row, kind.summarise(row, length))
        return

    chunks, kept = op.ceildiv(length, width), without(list(x.shape), axis)
    fold = Fold.of_states(kind.identity(), kind.merge)
    states, totals = fold.workspaces("partial", [chunks, *kept]), fold.workspaces("total", kept)
    with reduce_grid(x, axis, plan, chunks, name + "_summary") as block:
        state = kind.summarise(load(block), tirx.min(length - block.part * width, width))
        for rows, buffer in zip(state, states, strict=True):
            rows.store(block.results(buffer, block.part))
    fold.merge_parts(states, totals, plan.engine, lambda state, _: state, is_long=False)
    with reduce_grid(x, axis, plan, chunks, name) as block:
        row, state = load(block), [tt.RowWise(block.results(each)) for each in totals]
        kind.centre(row, state[0])
        store(block, row, state)
