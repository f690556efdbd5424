"""Scans on vectors: across a tile's lines a whole vector at a time, and along them by shifting lanes."""

from collections.abc import Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import ScanStep

from .llvm import rolled
from .memory import Memory
from .vector.narrow_floats import held_dtype
from .vector.operators import convert, select
from .vector.vectorizer import Vectorizer
from .vector.vectors import broadcast, element_type, lanes_of, ramp, variable

State = Sequence[Expr]
"""One vector or scalar for each tile that is scanned together."""


def scan(memory: Memory, step: ScanStep) -> Code:
    return _Scan(memory, step).code()


def _assign(cells: State, values: State) -> Code:
    return [ir.assign(cell, convert(element_type(cell), x)) for cell, x in zip(cells, values, strict=True)]


def _permuted(state: State, lanes: Sequence[int]) -> State:
    return [tirx.Shuffle([each], list(lanes)) if lanes_of(each) > 1 else each for each in state]


class _Scan:
    def __init__(self, memory: Memory, step: ScanStep) -> None:
        self.memory, self.step = memory, step
        vector_axis = memory.arrangement.axis % len(step.shape)
        self.lanes = memory.arrangement.lanes_in(step.shape[vector_axis])
        self.along, self.across = (self.lanes, 1) if vector_axis == step.axis else (1, self.lanes)
        """How many elements a vector has along the scan, and of how many scans."""

    def merge(self, out: Vectorizer, earlier: State, later: State) -> State:
        inner = Vectorizer(self.memory, count=self.lanes)
        inner.code = out.code
        for part, *pair in zip(self.step.parts, earlier, later, strict=True):
            for var, value in zip((part.earlier, part.later), pair, strict=True):
                inner.known[var] = out.let(
                    convert(held_dtype(ir.dtype_of(var)), broadcast(value, self.lanes))
                )
        inner.sources = list(inner.known) if self.lanes > 1 else []
        return [out.let(inner.vector(part.merged)) for part in self.step.parts]

    def within_vector(self, out: Vectorizer, state: State) -> State:
        """In each round, a lane takes in what the lane so far before it has gathered."""
        for distance in (2**n for n in range(self.along.bit_length() - 1)):
            before = _permuted(state, [max(n - distance, 0) for n in range(self.along)])
            has_before = tirx.GE(ramp(0, self.along), broadcast(ir.i32(distance), self.along))
            pairs = zip(self.merge(out, before, state), state, strict=True)
            state = [out.let(select(has_before, new, convert(element_type(new), old))) for new, old in pairs]
        return state

    def vector(self, line: Expr, turn: Expr, running: State) -> Code:
        step, out = self.step, Vectorizer(self.memory)
        start = step.shape[step.axis] - (turn + 1) * self.along if step.reverse else turn * self.along
        position = [line] if len(step.shape) == 2 else []
        position.insert(step.axis, start)
        cells = [self.memory.cells(part.tile.name, position, self.lanes) for part in step.parts]

        def in_order(state: State) -> State:
            return _permuted(state, range(self.along)[::-1]) if step.reverse and self.along > 1 else state

        def finish(out: Vectorizer, state: State) -> Code:
            last = _permuted(state, [self.along - 1]) if self.along > 1 else state
            return out.code, _assign(cells, in_order(state)), _assign(running, last)

        own = self.within_vector(out, [out.let(each) for each in in_order(cells)])
        later = Vectorizer(self.memory)
        continued = finish(later, self.merge(later, running, own))
        if step.parts[0].carry is not None:
            return out.code, continued
        return out.code, ir.when(turn == 0, finish(Vectorizer(self.memory), own), continued)

    def code(self) -> Code:
        step, tiles = self.step, self.memory.arrangement.tiles
        count = step.shape[1 - step.axis] if len(step.shape) == 2 else 1

        def lines(n: Expr) -> Code:
            line, code = n * self.across, list[Code]()
            running = [variable(code, tiles[part.tile.name].dtype, self.across) for part in step.parts]
            turns = rolled(
                step.shape[step.axis] // self.along, lambda k: self.vector(line, k, running), "turn"
            )
            names = [part.carry.name for part in step.parts if part.carry is not None]
            if not names:
                return code, turns
            carries = [self.memory.cells(name, [line], self.across) for name in names]
            return code, _assign(running, carries), turns, _assign(carries, running)

        return rolled(count // self.across, lines, "line")
