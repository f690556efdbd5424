"""The loops of maps, stores and reductions, a vector at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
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
from .interior import interior_of, round_up, units_in, with_interior
from .live_extents import SHORT
from .llvm import rolled
from .memory import Memory
from .microkernel import strips
from .vector import accesses
from .vector.operators import convert, whole
from .vector.vectorizer import Vectorizer, can_fault
from .vector.vectors import bind, broadcast
from .wide_vectors import widest_lanes

AHEAD = 2048
"""Elements are prefetched about this many before their use."""
_STREAMS = 16
"""So many lines of an array can be read side by side."""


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


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the kernel means for some fused steps."""

    in_registers: set[str]
    """The tiles that no later step uses, and so never reach memory."""
    loop: Expr | None
    """The variable of the innermost loop around the steps."""
    upcoming: Sequence[Expr]
    """Elements of arrays to prefetch, at the first step's position."""


@dataclass(frozen=True)
class _Wide:
    """The start of each line, which takes several vectors at a time and has no tests for edges."""

    steps: Sequence[Step]
    lanes: int
    turns: Expr


def fused_loop(memory: Memory, steps: Sequence[Step], counts: Sequence[Expr], around: Surroundings) -> Code:
    """Steps that handle the same elements, in one nest of loops."""
    fused, lanes = _FusedLoop(memory, steps, around), widest_lanes(memory, steps)
    reach: list[Expr] = list(counts)
    length = reach[fused.axis] = round_up(counts[fused.axis], fused.lanes)
    if lanes <= fused.lanes:
        return with_interior(memory, steps, reach, lambda each: _FusedLoop(memory, each, around).code(counts))
    reach[fused.axis] = None
    interior = interior_of(memory, steps, reach)
    for limit in interior.limits:
        length = tirx.min(length, tirx.max(limit, 0))
    if interior.conditions:
        length = tirx.Select(ir.all_of(interior.conditions), length, 0)
    turns = bind(interior.code, tirx.truncdiv(length, lanes))
    return interior.code, fused.code(counts, _Wide(interior.steps, lanes, turns))


_InLines = Callable[[Expr, int, Callable[[Expr], Code]], Code]
"""From a vector's start, its lanes and its code in any line, the code for one line or for several."""


def _only_in(line: Expr) -> _InLines:
    return lambda start, lanes, body: body(line)


class _FusedLoop:
    def __init__(self, memory: Memory, steps: Sequence[Step], around: Surroundings) -> None:
        self.memory, self.steps, self.around = memory, steps, around
        self.shape = steps[0].shape
        self.axis = memory.arrangement.axis % len(self.shape)
        self.lanes = memory.arrangement.lanes_in(self.shape[self.axis])
        self.height = memory.arrangement.lanes_in(self.shape[0] if self.axis else self.shape[-1])
        self.reductions = {
            n: Reduction(memory, step, self.height, self.lanes)
            for n, step in enumerate(steps)
            if isinstance(step, ReduceStep)
        }
        self.along = [each for each in self.reductions.values() if each.is_along]

    def code(self, counts: Sequence[Expr], wide: _Wide | None = None) -> Code:
        if len(self.shape) == 1:
            return each_vector(
                counts[0], self.lanes, lambda start: self._vector(self.steps, start, [start], self.lanes)
            )
        length, lines = counts[self.axis], counts[1 - self.axis]
        if self._goes_across():
            return self._line(partial(self._in_every_line, lines), length, wide)
        if not self.along:
            return rolled(lines, lambda line: self._line(_only_in(line), length, wide), "line")

        def band(first: Expr) -> Code:
            def one(n: Expr) -> Code:
                line = ir.Var("line", "int32")
                ends = [each.end_line(n) for each in self.along]
                return tirx.Bind(line, first + n), self._line(_only_in(line), length, wide), ends

            count = tirx.min(lines - first, self.height)
            start = [each.start_band(first) for each in self.along]
            end = [each.end_band(first, count) for each in self.along]
            return start, rolled(count, one, "line"), end

        return each_vector(lines, self.height, band, unroll=0)

    def _goes_across(self) -> bool:
        """Whether each vector should meet every line in turn, so that the results stay in registers."""
        if self.along or not self.reductions or any(isinstance(step, StoreStep) for step in self.steps):
            return False
        walks_an_array = any(ir.mentions(ir.array_reads(x.stmt), x.position[self.axis]) for x in self.steps)
        return not walks_an_array or self.shape[1 - self.axis] <= _STREAMS

    def _in_every_line(self, lines: Expr, start: Expr, lanes: int, body: Callable[[Expr], Code]) -> Code:
        code: list[Code] = []
        results = [each.hold(code, start, lanes) for each in self.reductions.values()]
        return code, rolled(lines, body, "line"), results

    def _line(self, in_lines: _InLines, count: Expr, wide: _Wide | None) -> Code:
        def vector(steps: Sequence[Step], first: Expr, lanes: int, is_first: Expr = None) -> Code:
            def body(line: Expr) -> Code:
                return self._vector(steps, start, ordered(self.axis, start, line), lanes, is_first)

            start = ir.Var("start", "int32")
            return tirx.Bind(start, ir.i32(first)), in_lines(start, lanes, body)

        if wide is None:
            return each_vector(count, self.lanes, lambda start: vector(self.steps, start, self.lanes))

        def turns(first: int) -> Code:
            def turn(n: Expr) -> Code:
                return vector(wide.steps, (first + n) * wide.lanes, wide.lanes, False)

            return None if ir.is_zero(wide.turns - first) else rolled(wide.turns - first, turn, "turn")

        if self.along:
            states = [each.start_wide(wide.lanes) for each in self.along]
            code = [states, vector(wide.steps, 0, wide.lanes, True), turns(1)]
            start = ir.when(wide.turns > 0, [code, [each.end_wide() for each in self.along]])
        else:
            start = turns(0)
        done = wide.turns * wide.lanes
        if ir.is_zero(count - done):
            return start
        left = units_in(count - done, self.lanes)
        return start, rolled(left, lambda n: vector(self.steps, done + n * self.lanes, self.lanes), "vector")

    def _vector(
        self, steps: Sequence[Step], start: Expr, position: Sequence[Expr], count: int, is_first: Expr = None
    ) -> Code:
        """`is_first` says whether the vector starts its line, if that is known at build time."""
        lanes = Vectorizer(self.memory, start, count)
        if len(position) == 2:
            lanes.ahead = self._ahead(start, position[1 - self.axis])
        for element in self.around.upcoming:
            element = steps[0].at(element, *position)
            lanes.code.append(accesses.prefetch_lanes(lanes, element, accesses.offset(lanes, element)))
        for n, step in enumerate(steps):
            emitters: dict[type[Step], Callable[..., None]] = {
                MapStep: self._map,
                StoreStep: self._store,
                ReduceStep: lambda *_: self.reductions[n].take(lanes, position, is_first),
            }
            lanes.known = {}
            emitter_for(emitters, step)(lanes, step, position)
        return lanes.code

    def _ahead(self, start: Expr, line: Expr) -> tuple[Expr, int] | None:
        """Where to prefetch: in a loop's later step, in a later line, or along its one line."""
        lines = self.shape[1 - self.axis]
        if self.around.loop is not None:
            # A loop over one short line walks a single run of memory, which the hardware follows best alone.
            is_one_run = lines == 1 and self.shape[self.axis] < AHEAD
            return None if is_one_run else (self.around.loop, ceil(AHEAD / prod(self.shape)))
        return (line, ceil(AHEAD / self.shape[self.axis])) if lines > 1 else (start, AHEAD)

    def _store(self, lanes: Vectorizer, step: StoreStep, position: Sequence[Expr]) -> None:
        write_out(lanes, step, position, value_to_store(lanes, step, position))

    def _map(self, lanes: Vectorizer, step: MapStep, position: Sequence[Expr]) -> None:
        (name,) = step.writes
        value = lanes.held[name] = lanes.let(lanes.value(step.at(step.value, *position)))
        if name not in self.around.in_registers:
            cells = convert(self.memory.arrangement.tiles[name].dtype, broadcast(value, lanes.count))
            cells = whole(cells) if any(name in each.reads for each in self.steps) else cells
            lanes.code.append(self.memory.write(name, position, cells))
