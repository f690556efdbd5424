"""Merge attention over parts of the keys, by each part's log-sum-exp."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.scalars import Divisor
from tvm_tile.tile import fast
from tvm_tile.tile.primitives import accumulator_dtype

from .plan import USUAL_DIM
from .query_rows import Rows

FLOATS = ("float16", "bfloat16", "float32", "float64")
ROWS, COLUMNS = 8, 64
"""A block that takes every part of its rows has this many, and a multiple of this many columns."""
OUTPUTS, THREADS = 32, 16
"""A block that shares out the parts has this many columns of one row, and this many threads for each."""
TOGETHER = 4
"""How many parts a thread loads at once."""
FEW_PARTS = 2 * TOGETHER
_ROLLED = {"pragma_unroll": 1}
Parts: TypeAlias = Any
"""One array with a leading axis of parts, or a tuple with an array for each part."""


class _Part(NamedTuple):
    """One part's outputs. Its LSE is `lse`, plus `rest` if there is one."""

    outputs: tt.Strided
    lse: Callable[..., Expr]
    rest: Callable[..., Expr] | None = None


class _Mean:
    """A running mean of outputs, weighted by the exponentials of their LSEs.

    `weights` is the shape of the LSEs: that of the outputs, or only their rows.
    """

    def __init__(self, shape: tuple[int, ...], weights: tuple[int, ...], dtype: str) -> None:
        self._rank, self._dtype = len(weights), dtype
        self.zero, self.no_key = ir.cast(dtype, 0), ir.cast(dtype, -math.inf)
        self.make = partial(tt.RowWise if self._rank == 1 else tt.BounceTile, weights, dtype=dtype)
        self.top: Any = self.make(tt.Filled(self.no_key))
        self.total: Any = self.make(tt.Filled(0))
        self.sums = tt.BounceTile(shape, dtype=dtype)

    def _weight(self, lse: Expr, top: Expr) -> Expr:
        return fast.exp(lse - tirx.Select(top == self.no_key, self.zero, top))

    def lse_if(self, exists: Expr, lse: Expr) -> Expr:
        """An LSE, or -inf. Under a choice, the compiler would make its load anew for each element."""
        return ir.cast(self._dtype, lse) + tirx.Select(exists, self.zero, self.no_key)

    def raise_top(self, top: Callable[..., Expr]) -> None:
        """Make the sums relative to a new maximum."""
        fade = self.make(lambda *at: self._weight(self.top[at], top(*at)))
        self.top.load(top)
        self.total.load(lambda *at: self.total[at] * fade[at])
        self.sums.load(lambda *at: self.sums[at] * fade[at[: self._rank]])

    def add(self, parts: Sequence[_Part]) -> None:
        """Add some parts' outputs and LSEs. All are loaded before any is used."""
        outputs = [tt.Tile(each.outputs) for each in parts]
        lses = [self.make(each.lse) for each in parts]
        rests = [None if each.rest is None else self.make(each.rest) for each in parts]
        self.raise_top(lambda *at: reduce(fast.maximum, (each[at] for each in lses), self.top[at]))
        for output, lse, rest in zip(outputs, lses, rests, strict=True):
            self._add(output, lse, rest)

    def _add(self, output: tt.Tile, lse: Any, rest: Any) -> None:
        weights = self.make(lambda *at: self._weight(lse[at], self.top[at]))
        if rest is not None:
            weights.load(lambda *at: weights[at] * fast.exp(rest[at]))
        self.total.load(lambda *at: self.total[at] + weights[at])

        def more(*at: Expr) -> Expr:
            weight, value = weights[at[: self._rank]], ir.cast(self._dtype, output[at])
            # Other libraries leave NaN in a row that has no key.
            return self.sums[at] + weight * tirx.Select(weight == self.zero, self.zero, value)

        self.sums.load(more)

    def divided(self, value: Expr, total: Expr, empty: float) -> Expr:
        return tirx.Select(total == self.zero, ir.cast(self._dtype, empty), fast.divide(value, total))


def merge_parts(
    outputs: Parts,
    lses: Parts,
    out: Buffer,
    lse: Buffer | None,
    engine: str | None = None,
    rests: Buffer | None = None,
    empty: float = 0.0,
) -> None:
    """A part of `outputs` is [batch, heads, queries, dim], and one of `lses` the same without dim.

    `rests` add to `lses`, unrounded. `empty` is the output of a row for which no part has a key.
    """
    batch, heads, queries, dim = map(ir.i32, out.shape)
    width = max(1, op.ceildiv(size_or(dim, USUAL_DIM), COLUMNS)) * COLUMNS
    count = op.ceildiv(heads * queries, ROWS)
    pack, blocks = Divisor(heads), Divisor(count)

    with tt.grid(batch * count, engine=engine, warps=(1, 4), name="merge") as index:
        b, block = blocks.split(index)
        rows = Rows(b, 0, block * ROWS, ROWS, pack, queries)
        mean = _Mean((ROWS, width), (ROWS,), accumulator_dtype(ir.dtype_of(out)))

        def stacked(part: Expr) -> _Part:
            last = ir.i32(outputs.shape[0]) - 1
            nearest = tirx.min(part, last)
            own, values = rows.window(lses, None, nearest), rows.window(outputs, width, nearest)
            rest = None if rests is None else rows.window(rests, None, nearest).element
            return _Part(values, lambda i: mean.lse_if(part <= last, own.element(i)), rest)

        if isinstance(outputs, tuple):
            listed = [
                _Part(rows.window(values, width), rows.window(own, None).element)
                for values, own in zip(outputs, lses, strict=True)
            ]
            for first in range(0, len(listed), TOGETHER):
                mean.add(listed[first : first + TOGETHER])
        else:
            with ir.builder.serial(op.ceildiv(ir.i32(outputs.shape[0]), TOGETHER), annotations=_ROLLED) as n:
                mean.add([stacked(n * TOGETHER + each) for each in range(TOGETHER)])
        mean.sums.store(
            rows.window(out, width), lambda i, j: mean.divided(mean.sums[i, j], mean.total[i], empty)
        )
        if lse is not None:
            mean.total.store(rows.window(lse, None), lambda i: mean.top[i] + tirx.log(mean.total[i]))


def merge_many_parts(
    outputs: Buffer, lses: Buffer, out: Buffer, lse: Buffer | None, rests: Buffer | None, empty: float
) -> None:
    """`merge_parts` for a GPU, and for few rows. Threads share out the parts, and blocks the columns."""
    batch, heads, queries, dim = map(ir.i32, out.shape)
    dtype, parts = ir.dtype_of(outputs), ir.i32(outputs.shape[0])
    per_row, per_head, per_entry = Divisor(op.ceildiv(dim, OUTPUTS)), Divisor(queries), Divisor(heads)

    with tt.grid(batch * heads * queries * per_row.value, name="merge_many") as index:
        index, piece = per_row.split(index)
        index, query = per_head.split(index)
        row = (*per_entry.split(index), query)
        corner = (*row, piece * OUTPUTS)
        walk = tt.ReduceRange(
            outputs, (0, *corner), axis=0, across=4, outputs=OUTPUTS, threads=THREADS, vector=4
        )
        mean = _Mean(walk.shape, walk.shape, dtype)

        def entry(array: Buffer, step: Expr, _: Expr, column: Expr) -> Expr:
            part = walk.coordinate(step, column)
            return mean.lse_if(part < parts, array[(tirx.min(part, parts - 1), *row)])

        def part_at(step: Expr) -> _Part:
            rest = None if rests is None else partial(entry, rests, step)
            return _Part(walk.window(step), partial(entry, lses, step), rest)

        with walk.steps(TOGETHER) as n:
            mean.add([part_at(n * TOGETHER + each) for each in range(TOGETHER)])
        top = mean.top.row_max()
        mean.raise_top(lambda i, _: top[i])
        sums, total = (tt.RowWise(OUTPUTS, dtype=dtype) for _ in range(2))
        tt.reduce_rows([sums, total], [mean.sums, mean.total], lambda a, b: [a[0] + b[0], a[1] + b[1]])
        sums.store(tt.Strided(out, corner, OUTPUTS), lambda i: mean.divided(sums[i], total[i], empty))
        if lse is not None:
            window = tt.Strided(lse, row, OUTPUTS, valid=[ir.i32(piece == 0)])
            total.store(window, lambda i: top[i] + tirx.log(total[i]))
