"""A formula that each thread works out alone: a map, or a reduction over a window, such as a pooling."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import product
from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.reduce.reductions import REDUCTIONS

from .formula import Formula
from .indices import Access, Group, access_of, accesses_in, runs
from .space import Function, Space

_ELEMENTS, _WIDEST = 1024, 256
"""Of a block's tile."""
_MOST_UNROLLED = 9
_SHORT_ROW = 12
Source = Callable[[Expr, Expr], Expr]


def result_groups(formula: Formula, order: Access | None = None) -> tuple[Access, list[Group]]:
    """How the result is written, and its axes in as few groups as the reads allow, in memory order."""
    out = access_of(formula.element, formula.extents)
    assert out is not None
    reads = accesses_in(formula.value, formula.extents)
    if formula.term is not None:
        reads |= accesses_in(formula.term, formula.extents)
    axes = (order or out).in_memory_order(formula.spatial)
    if axes and size_or(formula.extents[axes[-1]], _SHORT_ROW) < _SHORT_ROW:
        # Such rows fill few lanes. It pays to join them, even if tests for padding must then divide.
        reads = {load: access_of(load, formula.extents) for load in reads}
    strided = [out, *(access for access in reads.values() if access is not None)]
    others = [load for load, access in reads.items() if access is None]
    apart = [axis for axis in formula.spatial if ir.mentions(others, axis)]
    return out, runs(axes, strided, apart)


def _window_read(formula: Formula) -> Access | None:
    """A term's read that moves with every result. It is made for each term, so its order is the kernel's."""
    loads = [] if formula.term is None else ir.collect(formula.term, ir.Load)
    reads = filter(None, (access_of(load, formula.extents) for load in loads))
    return next((read for read in reads if all(read.moves([axis]) for axis in formula.spatial)), None)


def elementwise(formula: Formula, target: Any) -> None:
    out, groups = result_groups(formula, _window_read(formula))
    groups = [(), (), *groups][-max(2, len(groups)) :]
    results = Space(groups, formula.extents)
    terms = Space([*groups, *((axis,) for axis in formula.reduced)], formula.extents)
    value, view = results.function(formula.value), out.view(groups)
    term = None if formula.term is None else terms.function(formula.term)
    *outer_extents, rows, columns = results.shape
    width = min(_WIDEST, max(16, _power_of_two(size_or(columns, _WIDEST))))
    shape = min(_ELEMENTS // width, _power_of_two(size_or(rows, _ELEMENTS))), width
    if target.kind.name == "cuda":  # Every thread of a block needs some of the tile.
        shape = max(shape[0], 8), width
    counts = op.ceildiv(rows, shape[0]), op.ceildiv(columns, shape[1])

    with tt.grid(*outer_extents, *counts, name="elementwise") as (*outer, down, across):
        corner = down * shape[0], across * shape[1]

        def inside(function: Function, *window: Expr) -> Source:
            """`function` at a position of the tile, or 0 past an edge."""

            def source(i: Expr, j: Expr) -> Expr:
                axes = zip((i, j), (rows, columns), corner, shape, strict=True)
                tests = [
                    x < extent - start for x, extent, start, size in axes if not ir.proves(extent % size == 0)
                ]
                value = function([*outer, corner[0] + i, corner[1] + j, *window])
                return (
                    tirx.if_then_else(tirx.all(*tests), value, ir.cast(ir.dtype_of(value), 0))
                    if tests
                    else value
                )

            return source

        if term is None:
            result = tt.Tile(shape, inside(value), name="result")
        else:
            total = _merge_window(formula, shape, terms.shape[len(groups) :], inside, term)
            result = tt.Tile(
                shape, lambda i, j: formula.value_of(inside(value)(i, j), total[i, j]), name="result"
            )
        result.store(tt.Strided(view, (*outer, *corner), shape))


def unrolled_taps(window: Sequence[Expr]) -> tuple[Sequence[Expr], list[tuple[int, ...]]]:
    """The extents of a window's first axes, which stay loops, and each position along the others."""
    sizes = [size_or(extent, 0) or _MOST_UNROLLED + 1 for extent in window]
    rolled = next(n for n in range(len(sizes) + 1) if prod(sizes[n:]) <= _MOST_UNROLLED)
    return window[:rolled], list(product(*map(range, sizes[rolled:])))


def _merge_window(
    formula: Formula,
    shape: tuple[int, int],
    window: Sequence[Expr],
    inside: Callable[..., Source],
    term: Function,
) -> tt.Tile:
    """A tile of totals. The window's last axes are unrolled, so that a total stays in a register."""
    reduction = REDUCTIONS[formula.merge]
    dtype = reduction.widen(ir.dtype_of(formula.term))
    total = tt.Tile(shape, tt.Filled(reduction.identity(dtype)[0]), dtype=dtype, name="total")
    loop_extents, offsets = unrolled_taps(window)
    with ExitStack() as loops:
        turns = [loops.enter_context(ir.builder.serial(extent)) for extent in loop_extents]

        def merged(index: Sequence[Expr]) -> Expr:
            terms = [ir.cast(dtype, term([*index, *offset])) for offset in offsets]
            return reduce(lambda a, b: reduction.merge([a], [b])[0], terms)

        total.load(lambda i, j: reduction.merge([total[i, j]], [inside(merged, *turns)(i, j)])[0])
    return total


def _power_of_two(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()
