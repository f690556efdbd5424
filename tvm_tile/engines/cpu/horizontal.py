"""Reductions on vectors."""

from collections.abc import Sequence
from functools import partial

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    ReduceStep,
)

from .llvm import rolled
from .memory import Memory
from .vector.narrow_floats import held_dtype
from .vector.operators import convert, select, whole
from .vector.vectorizer import Vectorizer
from .vector.vectors import broadcast, element_type, halves, lanes_of, ramp, variable

_SHORT_MERGE = 40
"""A band's merges are unrolled if each has at most this many nodes."""


class Reduction:
    """One reduction's step. Vectors that run across its axis are merged straight into its results.

    Along it, each of `width` lanes keeps a state. The lanes are merged for a band of `height` lines at
    once, so that every merge fills its vectors.
    """

    def __init__(self, memory: Memory, step: ReduceStep, height: int, width: int) -> None:
        self.memory, self.step, self.height, self.width = memory, step, height, width
        self.is_along = memory.arrangement.axis == step.axis
        self.results = [part.result for part in step.parts]
        self.names = [each.name for each in self.results]
        self.dtypes = [held_dtype(ir.dtype_of(each)) for each in self.results]
        cell_types = [memory.arrangement.tiles[name].dtype for name in self.names]
        self.line = [ir.buffer("line", (width,), dtype)[ramp(0, width)] for dtype in cell_types]
        self.wide: list[Expr] = []
        self.held: list[Expr] = []
        """The results of one vector, if they are kept in registers while it meets every line."""
        self.band = [ir.buffer("band", (2 * height * width,), dtype) for dtype in cell_types]

    def _merge(self, out: Vectorizer, a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        a, b = ([out.let(convert(*pair)) for pair in zip(self.dtypes, x, strict=True)] for x in (a, b))
        inner = Vectorizer(self.memory, count=lanes_of(a[0]))
        inner.code, inner.held = out.code, dict(zip(self.names, a, strict=True))
        inner.known = {part.element: x for part, x in zip(self.step.parts, b, strict=True)}
        inner.sources = [*inner.known, *self.results] if inner.count > 1 else []
        return [out.let(inner.vector(part.merged)) for part in self.step.parts]

    def _cells(self, first: Expr, count: int) -> list[Expr]:
        return [self.memory.cells(name, [first], count) for name in self.names]

    def take(self, out: Vectorizer, position: Sequence[Expr], is_first: bool | None) -> None:
        """Merge one vector of elements. A wide one must say whether it `is_first` in its line."""
        elements = [out.let(out.vector(part.tile[tuple(position)])) for part in self.step.parts]
        if not self.is_along:
            results = self.held or self._cells(position[1 - self.step.axis], out.count)
            out.code.append(_assign(results, [whole(each) for each in self._merge(out, results, elements)]))
        elif is_first is not None:
            # A reduction names no identity, so a line's first vector is its first state.
            out.code.append(
                _assign(self.wide, elements if is_first else self._merge(out, self.wide, elements))
            )
        else:
            pairs = zip(elements, self._merge(out, self.line, elements), strict=True)
            at_start = tirx.EQ(position[self.step.axis], ir.i32(0))
            out.code.append(_assign(self.line, [select(at_start, *pair) for pair in pairs]))

    def hold(self, code: list[Code], start: Expr, lanes: int) -> Code:
        """Add the code that loads a vector's results into registers, and return that which stores them."""
        cells = self._cells(start, lanes)
        self.held = [variable(code, element_type(each), lanes) for each in cells]
        code.append(_assign(self.held, cells))
        return _assign(cells, [whole(each) for each in self.held])

    def start_wide(self, lanes: int) -> Code:
        """Declare the states of a loop that takes several vectors at a time."""
        code: list[Code] = []
        self.wide = [variable(code, element_type(cell), lanes) for cell in self.line]
        return code

    def end_wide(self) -> Code:
        """Merge those into the line's."""
        out, states = Vectorizer(self.memory), self.wide
        while lanes_of(states[0]) > self.width:
            low, high = zip(*map(halves, states), strict=True)
            states = self._merge(out, low, high)
        return out.code, _assign(self.line, states)

    def start_band(self, first: Expr) -> Code:
        """Merges whose results are dropped still get real states, since a merge may divide by one."""
        buffers = [tirx.AllocBuffer(each) for each in (*self.band, *(cell.source for cell in self.line))]
        return buffers, _assign(self.line, [broadcast(each, self.width) for each in self._cells(first, 1)])

    def _states(self, start: Expr, count: int) -> list[Expr]:
        return [each[ramp(start, count)] for each in self.band]

    def end_line(self, n: Expr) -> Code:
        return _assign(self._states(n * self.width, self.width), self.line)

    def end_band(self, first: Expr, lines: Expr) -> Code:
        """Each round merges neighbouring states, and puts the results after all those before."""
        out, start, count = Vectorizer(self.memory), 0, self.height * self.width

        def halve(source: Expr, target: Expr, lanes: int) -> Code:
            inner = Vectorizer(self.memory)
            # Each is loaded as it was stored, so that LLVM can keep it in a register.
            low, high = (map(inner.let, self._states(source + n, lanes)) for n in (0, lanes))
            both = [list(pair) for pair in zip(low, high, strict=True)]
            even, odd = ([tirx.Shuffle(x, [*range(n, 2 * lanes, 2)]) for x in both] for n in range(2))
            return inner.code, _assign(self._states(target, lanes), self._merge(inner, even, odd))

        out.code.append(rolled(self.height - lines, lambda n: self.end_line(lines + n), "spare"))
        if self.height > 1 and self.width > 1:
            lanes = max(self.height, self.width)
            merges = count // lanes - 1
            is_short = len(ir.collect([part.merged for part in self.step.parts], tvm.ir.Expr)) <= _SHORT_MERGE
            loop = ir.unrolled if is_short else partial(rolled, name="merge")
            out.code.append(loop(merges, lambda n: halve(n * 2 * lanes, n * lanes + count, lanes)))
            start, count = 2 * merges * lanes, lanes
        while count > self.height:
            out.code.append(halve(ir.i32(start), ir.i32(start + count), count // 2))
            start, count = start + count, count // 2
        results = self._cells(first, self.height)
        merged = self._merge(out, results, self._states(ir.i32(start), self.height))
        is_live = tirx.LT(ramp(0, self.height), broadcast(lines, self.height))
        kept = [
            select(is_live, convert(element_type(old), new), old)
            for new, old in zip(merged, results, strict=True)
        ]
        return out.code, _assign(results, kept)


def _assign(cells: Sequence[Expr], values: Sequence[Expr]) -> Code:
    return [ir.assign(cell, convert(element_type(cell), x)) for cell, x in zip(cells, values, strict=True)]
