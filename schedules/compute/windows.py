"""A reduction over a sliding window on the CPU, such as a depthwise convolution or a pooling.

A thread holds one vector of totals for each of several rows. Their windows overlap, so most loads serve more
than one total.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines.cpu.isa import isa_of
from tvm_tile.engines.cpu.vector.runs import WIDEST
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import MANY
from tvm_tile.schedules.reduce.reductions import REDUCTIONS
from tvm_tile.tile import graph

from .elementwise import Source, elementwise, unrolled_taps
from .formula import Axis, Formula
from .indices import Access, Group, access_of, accesses_in, length, runs
from .space import Space

WINDOW = 128
"""Up to this many terms that lie in several runs are better merged by one thread."""
_FEWEST_LANES = 3
_MANY_PLACES = 4
"""With more places than so many for each tap, vectors are better laid along the places."""
_RESULTS, _WIDEST = 8192, 256
"""Of a block."""
_ROW, _LANE = ir.Var("i", "int32"), ir.Var("j", "int32")


@dataclass(frozen=True)
class Window:
    """The read of a term that moves with every result."""

    load: Expr
    access: Access
    along: Axis
    """The axis of the vectors."""

    def tap_of(self, axis: Axis, reduced: Sequence[Axis]) -> Axis | None:
        """The reduced axis that moves the same index as this one."""
        indices = [index for index in self.load.indices if ir.mentions(index, axis)]
        return next((tap for tap in reduced if ir.mentions(indices, tap)), None)


def window_of(formula: Formula) -> Window | None:
    """None unless neighbours along some axis of the results read neighbouring elements."""

    def size(axis: Axis) -> int:
        return size_or(formula.extents[axis], MANY)

    for load in ir.collect(formula.term, ir.Load):
        access = access_of(load, formula.extents)
        if access is not None and all(access.moves([axis]) for axis in formula.spatial):
            near = [axis for axis in formula.spatial if 1 <= size_or(access.strides[axis], 0) <= WIDEST]
            if near and size(along := max(near, key=size)) >= _FEWEST_LANES:
                return Window(load, access, along)
    return None


def is_sliding(formula: Formula) -> bool:
    """Whether neighbouring results share most of what they read."""
    window = window_of(formula)
    return window is not None and any(window.tap_of(x, formula.reduced) is not None for x in formula.spatial)


def stages_of(formula: Formula) -> tuple[Group, Group] | None:
    """For a long reduction whose results are a window's taps, as in the gradient of depthwise weights.

    It gives the axis to merge first, as a window, and the others in the order of their partial results.
    """
    if size_or(length(formula.reduced, formula.extents), MANY) <= WINDOW or len(formula.reduced) < 2:
        return None
    window = window_of(replace(formula, position=tuple(formula.extents)))
    if window is None:
        return None

    def length_of(axes: Sequence[Axis]) -> int:
        return size_or(length(axes, formula.extents), MANY)

    sliding = [axis for axis in formula.reduced if window.tap_of(axis, formula.spatial) is not None]
    taps = [window.tap_of(axis, formula.spatial) for axis in sliding]
    if not sliding or _MANY_PLACES * length_of(taps) >= length_of(sliding):
        return None
    *_, first = (axis for axis in window.access.in_memory_order(formula.reduced) if axis is not window.along)
    others = [
        axis
        for axis in window.access.in_memory_order(list(formula.extents))
        if axis not in {first, window.along}
    ]
    return (first,), (*others, window.along)


def slide(formula: Formula, window: Window, target: Any) -> None:
    formula = _with_near_weights(formula, window, target)
    out, groups = _result_groups(formula, window)
    # A thread's rows are neighbours along the group `held`, and the loads that they share lie along `tap`.
    taps = {n: window.tap_of(group[-1], formula.reduced) for n, group in enumerate(groups[:-1]) if group}
    held, tap = next(((n, tap) for n, tap in taps.items() if tap is not None), (0, None))
    reduced = sorted(window.access.in_memory_order(formula.reduced), key=lambda axis: axis is tap)
    results = Space(groups, formula.extents)
    terms = Space([*groups, *((axis,) for axis in reduced)], formula.extents)
    value, term, view = results.function(formula.value), terms.function(formula.term), out.view(groups)
    reduction, isa = REDUCTIONS[formula.merge], isa_of(target)
    dtype = reduction.widen(ir.dtype_of(formula.term))

    *extents, columns = results.shape
    loop_extents, offsets = unrolled_taps(terms.shape[len(groups) :])
    height = 1 if tap is None else _height(extents[held], isa.registers // 4 if loop_extents else 4)
    width = _width(size_or(columns, MANY), isa.vector_bytes // max(4, ir.itemsize(dtype)), height)
    counts = [ir.simplify(op.ceildiv(x, height)) if n == held else x for n, x in enumerate(extents)]
    counts.append(ir.simplify(op.ceildiv(columns, width)))
    turns = _turns(counts, width, height)

    with tt.grid(*map(op.ceildiv, counts, turns), name="window") as blocks, ExitStack() as loops:
        *outer, vector = map(partial(_enter, loops), blocks, turns, counts)
        start, first = vector * width, outer[held] * height
        # The last rows start early, so that every load stays inside. Those that they repeat are not stored.
        outer[held] = first if height == 1 else tirx.min(first, extents[held] - height)
        repeats = -size_or(extents[held], 0) % height
        rows = [[x + row if n == held else x for n, x in enumerate(outer)] for row in range(height)]
        is_inside = None if ir.proves(columns % width == 0) else tirx.LT(_LANE, columns - start)

        identity = tt.Filled(reduction.identity(dtype)[0])
        totals = [tt.Tile((1, width), identity, dtype=dtype, name="total") for _ in rows]
        with ExitStack() as inner:
            turn = [inner.enter_context(ir.builder.serial(extent)) for extent in loop_extents]
            reads = _Reads(width, is_inside)
            for total, row in zip(totals, rows, strict=True):
                merged = total[_ROW, _LANE]
                for offset in offsets:
                    element = reads.through_tiles(term([*row, start + _LANE, *turn, *offset]))
                    (merged,) = reduction.merge([merged], [ir.cast(dtype, element)])
                total.load(_source(merged))

        reads, tiles = _Reads(width, is_inside), []
        for total, row in zip(totals, rows, strict=True):
            result = formula.value_of(value([*row, start + _LANE]), total[_ROW, _LANE])
            tiles.append(tt.Tile((1, width), _source(reads.through_tiles(result)), name="result"))
        for n, (tile, row) in enumerate(zip(tiles, rows, strict=True)):
            valid = ir.i32(row[held] >= first) if n < repeats else None
            tile.store(tt.Strided(view, (*row, start), (1, width), valid=(valid, None)))


def _result_groups(formula: Formula, window: Window) -> tuple[Access, list[Group]]:
    """How the result is written, and two or more groups of its axes. The vectors run along the last."""
    out = access_of(formula.element, formula.extents)
    assert out is not None
    reads = accesses_in(formula.value, formula.extents) | accesses_in(formula.term, formula.extents)
    others = [axis for axis in window.access.in_memory_order(formula.spatial) if axis is not window.along]
    guarded = [load for load, access in reads.items() if access is None]
    apart = [axis for axis in formula.spatial if ir.mentions(guarded, axis)]
    groups = runs([*others, window.along], [out, *filter(None, reads.values())], apart)
    return out, groups if len(groups) > 1 else [(), *groups]


def _height(rows: Expr, most: int) -> int:
    """How many rows a thread takes together. Each set costs about one row more, for the loads at its ends."""
    known = size_or(rows, 0)
    return min(range(1, min(known, most) + 1), key=lambda n: op.ceildiv(known, n) * (n + 1), default=1)


def _width(columns: int, lanes: int, height: int) -> int:
    if columns <= lanes // 2:
        return lanes // 2
    # One chain of sums would wait for itself.
    return 4 * lanes if height == 1 and columns >= 8 * lanes else lanes


def _turns(counts: Sequence[Expr], width: int, height: int) -> list[int]:
    """How much of each axis one block takes."""
    turns = [min(size_or(counts[-1], MANY), _WIDEST // width)]
    for count in reversed(counts[:-1]):
        room = max(_RESULTS // (width * height * prod(turns)), 1)
        turns.insert(0, min(size_or(count, 1), room))
    return [max(each, 1) for each in turns]


def _enter(loops: ExitStack, block: Expr, turns: int, count: Expr) -> Expr:
    """Open the loop over a block's share of an axis, and give its position."""
    if ir.constant(count) == 1:
        return ir.i32(0)
    if turns == 1:
        return block
    if ir.constant(count) == turns:
        return loops.enter_context(ir.builder.serial(turns))
    return block * turns + loops.enter_context(ir.builder.serial(tirx.min(count - block * turns, turns)))


def _source(value: Expr) -> Source:
    return lambda i, j: ir.substitute(value, {_LANE: j, _ROW: i})


class _Reads:
    """The vectors that one pass loads, each only once, and only in the lanes that are inside."""

    def __init__(self, width: int, is_inside: Expr | None) -> None:
        self.width, self.is_inside = width, is_inside
        self.tiles: list[tuple[Expr, tt.Tile]] = []

    def through_tiles(self, value: Expr) -> Expr:
        """`value`, with an element of a tile in the place of each read and of the test around it."""
        if not ir.array_reads(value):
            return value
        parts = graph.operands(value)
        is_lazy = graph.op_name(value) == "prim.if_then_else" or isinstance(value, tirx.And | tirx.Or)
        if parts and not is_lazy and not isinstance(value, ir.Load):
            return graph.rebuild(value, [self.through_tiles(each) for each in parts])
        read = self._guarded(_with_simple_positions(value))
        tile = next((tile for other, tile in self.tiles if ir.same(other, read)), None)
        if tile is None:
            tile = tt.Tile((1, self.width), _source(read), name="read")
            self.tiles.append((read, tile))
        return tile[_ROW, _LANE]

    def _guarded(self, read: Expr) -> Expr:
        if self.is_inside is None or not ir.mentions(read, _LANE):
            return read
        if graph.op_name(read) == "prim.if_then_else":
            test, element, fill = read.args
            if not ir.array_reads([test, fill]):  # One mask serves both.
                return tirx.if_then_else(tirx.all(self.is_inside, test), element, fill)
        return tirx.if_then_else(self.is_inside, read, ir.cast(ir.dtype_of(read), 0))


def _with_simple_positions(value: Expr) -> Expr:
    """With its indices and tests simplified, so that equal ones look the same. Floats are left as written."""
    if ir.dtype_of(value) in ("bool", "int32", "int64") and not ir.collect(value, ir.Load):
        return ir.simplify(value)
    return graph.rebuild(value, [_with_simple_positions(each) for each in graph.operands(value)])


def _with_near_weights(formula: Formula, window: Window, target: Any) -> Formula:
    """The formula, after a copy of each small operand whose elements lie apart along the vectors."""
    copies = {}
    for load, access in accesses_in(formula.term, formula.extents).items():
        if access is None or ir.constant(access.strides[window.along]) in (0, 1):
            continue
        axes = [axis for axis in formula.extents if access.moves([axis]) and axis is not window.along]
        if set(formula.spatial) <= {*axes, window.along}:
            continue
        extents = {axis: formula.extents[axis] for axis in (*axes, window.along)}
        copy = op.workspace("weights", list(extents.values()), ir.dtype_of(load))
        elementwise(Formula(copy, tuple(extents), extents, load), target)
        copies[load] = copy[tuple(extents)]
    return replace(formula, term=ir.rewrite(formula.term, ir.Load, lambda load: copies.get(load, load)))
