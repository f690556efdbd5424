"""A formula that each thread works out alone: a map, or a reduction over a window, such as a pooling."""

from collections.abc import Sequence
from contextlib import ExitStack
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
from .space import Space

_ELEMENTS, _WIDEST = 1024, 256
"""Of a block's tile."""


def result_groups(formula: Formula, order: Access | None = None) -> tuple[Access, list[Group]]:
    """How the result is written, and its axes in as few groups as the reads allow, in memory order."""
    out = access_of(formula.element, formula.extents)
    assert out is not None
    reads = accesses_in(formula.value, formula.extents)
    if formula.term is not None:
        reads |= accesses_in(formula.term, formula.extents)
    strided = [out, *(access for access in reads.values() if access is not None)]
    others = [load for load, access in reads.items() if access is None]
    apart = [axis for axis in formula.spatial if ir.mentions(others, axis)]
    return out, runs((order or out).in_memory_order(formula.spatial), strided, apart)


def elementwise(formula: Formula, target: Any) -> None:
    out, groups = result_groups(formula)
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

        def position(i: Expr, j: Expr) -> list[Expr]:
            return [*outer, _inside(corner[0] + i, rows, shape[0]), _inside(corner[1] + j, columns, shape[1])]

        if term is None:
            result = tt.Tile(shape, lambda i, j: value(position(i, j)), name="result")
        else:
            reduction = REDUCTIONS[formula.merge]
            dtype = reduction.widen(ir.dtype_of(formula.term))
            (identity,) = reduction.identity(dtype)
            total = tt.Tile(shape, tt.Filled(identity), dtype=dtype, name="total")
            with ExitStack() as loops:
                window = _enter_loops(loops, terms.shape[len(groups) :])
                total.load(
                    lambda i, j: reduction.step(
                        [total[i, j]], ir.cast(dtype, term([*position(i, j), *window]))
                    )[0]
                )
            result = tt.Tile(
                shape, lambda i, j: formula.value_of(value(position(i, j)), total[i, j]), name="result"
            )
        result.store(tt.Strided(view, (*outer, *corner), shape))


def _enter_loops(stack: ExitStack, extents: Sequence[Expr]) -> list[Expr]:
    return [stack.enter_context(ir.builder.serial(extent)) for extent in extents]


def _power_of_two(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def _inside(index: Expr, extent: Expr, tile: int) -> Expr:
    return index if ir.proves(extent % tile == 0) else tirx.min(index, extent - 1)
