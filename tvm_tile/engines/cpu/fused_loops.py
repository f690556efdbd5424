"""The loops of maps, stores and reductions, a vector at a time."""

from collections.abc import Callable, Sequence
from math import ceil, prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    MapStep,
    ReduceStep,
    StoreStep,
    emitter_for,
)
from tvm_tile.kernel.tree import Step

from .atomics import store_or_merge
from .horizontal import Reduction
from .interior import units_in
from .live_extents import SHORT
from .llvm import rolled
from .memory import Memory
from .microkernel import strips
from .vector.operators import convert
from .vector.vectorizer import Vectorizer, can_fault
from .vector.vectors import broadcast

AHEAD = 2048
"""Elements are prefetched about this many before their use."""


def ordered(axis: int, along: Any, line: Any) -> tuple[Any, Any]:
    """The row and column of the position `along` a `line` that runs in `axis`."""
    return (line, along) if axis else (along, line)


def each_vector(count: Expr, lanes: int, body: Callable[[Expr], Code], unroll: int = 1) -> Code:
    """`body(start)` for the vectors that cover `count` elements. `start` is a variable.

    A long loop takes `unroll` vectors in each turn. With 0, not even a short one is unrolled.
    """
    vectors = units_in(ir.i32(count), lanes)

    def vector(n: Expr) -> Code:
        start = ir.Var("start", "int32")
        return tirx.Bind(start, n * lanes), body(start)

    if unroll and isinstance(vectors, tirx.IntImm) and int(vectors) <= SHORT:
        return ir.loop(vectors, vector, "vector")
    if unroll <= 1:
        return rolled(vectors, vector, "vector")

    def some(first: Expr, size: int) -> Code:
        return ir.loop(size, lambda n: vector(first + n), "vector")

    return strips(vectors, (unroll, 1), some)


def write_out(lanes: Vectorizer, store: StoreStep, position: Sequence[Expr], stored: Expr) -> None:
    target = store.at(store.element, *position)
    inside = store.at(store.inside, *position)
    lanes.where(inside, lambda inner: store_or_merge(inner, target, stored, store.combine))


def value_to_store(lanes: Vectorizer, store: StoreStep, position: Sequence[Expr]) -> Expr:
    """A store's value, in its stored form. It may read arrays that end where its window does."""
    value, inside = store.at(store.value, *position), store.at(store.inside, *position)
    if not can_fault(value):
        return lanes.stored(value)
    cell = lanes.cell(ir.dtype_of(lanes.memory.array(store.array)), lanes.count)
    lanes.where(inside, lambda inner: ir.assign(cell, inner.stored(value)))
    return cell


class FusedLoop:
    """Steps that handle the same elements, in one nest of loops. Tiles `in_registers` never reach memory."""

    def __init__(
        self, memory: Memory, steps: Sequence[Step], in_registers: set[str], loop: Expr | None
    ) -> None:
        """`loop` is the variable of the innermost loop around the steps."""
        self.memory, self.steps, self.in_registers, self.loop = memory, steps, in_registers, loop
        self.shape = steps[0].shape
        self.axis = memory.arrangement.axis % len(self.shape)
        self.lanes = memory.arrangement.lanes_in(self.shape[self.axis])
        self.height = memory.arrangement.lanes_in(self.shape[0] if self.axis else self.shape[-1])
        self.reductions = {
            step: Reduction(memory, step, self.height, self.lanes)
            for step in steps
            if isinstance(step, ReduceStep)
        }

    def code(self, counts: Sequence[Expr]) -> Code:
        if len(self.shape) == 1:
            return each_vector(counts[0], self.lanes, lambda start: self._vector(start, [start]))
        length, lines = counts[self.axis], counts[1 - self.axis]
        reductions = [each for each in self.reductions.values() if each.is_along]
        if not reductions:
            return rolled(lines, lambda line: self._line(line, length), "line")

        def band(first: Expr) -> Code:
            def one(n: Expr) -> Code:
                line = ir.Var("line", "int32")
                return (
                    tirx.Bind(line, first + n),
                    self._line(line, length),
                    [x.end_line(n) for x in reductions],
                )

            count = tirx.min(lines - first, self.height)
            start = [each.start_band(first) for each in reductions]
            end = [each.end_band(first, count) for each in reductions]
            return start, rolled(count, one, "line"), end

        return each_vector(lines, self.height, band, unroll=0)

    def _line(self, line: Expr, count: Expr) -> Code:
        return each_vector(
            count, self.lanes, lambda start: self._vector(start, ordered(self.axis, start, line))
        )

    def _vector(self, start: Expr, position: Sequence[Expr]) -> Code:
        lanes = Vectorizer(self.memory, start, self.lanes)
        if len(position) == 2:
            lanes.ahead = self._ahead(start, position[1 - self.axis])
        emitters: dict[type[Step], Callable[..., None]] = {
            MapStep: self._map,
            StoreStep: self._store,
            ReduceStep: self._reduce,
        }
        for step in self.steps:
            lanes.known = {}
            emitter_for(emitters, step)(lanes, step, position)
        return lanes.code

    def _ahead(self, start: Expr, line: Expr) -> tuple[Expr, int]:
        """Where to prefetch: in a loop's later step, in a later line, or along its one line."""
        lines = self.shape[1 - self.axis]
        if self.loop is not None:
            return self.loop, ceil(AHEAD / prod(self.shape))
        return (line, ceil(AHEAD / self.shape[self.axis])) if lines > 1 else (start, AHEAD)

    def _store(self, lanes: Vectorizer, step: StoreStep, position: Sequence[Expr]) -> None:
        write_out(lanes, step, position, value_to_store(lanes, step, position))

    def _reduce(self, lanes: Vectorizer, step: ReduceStep, position: Sequence[Expr]) -> None:
        self.reductions[step].take(lanes, position)

    def _map(self, lanes: Vectorizer, step: MapStep, position: Sequence[Expr]) -> None:
        (name,) = step.writes
        value = lanes.held[name] = lanes.let(lanes.value(step.at(step.value, *position)))
        if name not in self.in_registers:
            cells = convert(self.memory.arrangement.tiles[name].dtype, broadcast(value, self.lanes))
            lanes.code.append(self.memory.write(name, position, cells))
