"""Products of a few lines, which read the wide operand once, in the order in which it lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Literal

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import LoadStep

from . import packing
from .fused_loops import ordered
from .interior import interior_of, units_in
from .llvm import prefetch, rolled
from .microkernel import Sums, halving, pieces, strip_height, strips
from .products import PART, Prefetches, Product
from .tile_layout import CACHE_LINE
from .vector import accesses
from .vector.transposition import lane_sums
from .vector.vectors import bind, broadcast, vector_type

_LINES_AT_ONCE = 8
"""How many wide lines are read side by side. More would not fit a set of L1, if they shared one."""
_RUNS = 4
"""So many runs of memory are read fastest, if there is next to nothing to compute."""
_HEIGHT = 4
"""How many narrow lines a register tile of dot products takes."""
_LONG = 3072
"""The bytes of a line that the hardware has time to follow."""


@dataclass(frozen=True)
class _Source:
    """Where the wide operand comes from. Without loads, that is its tile."""

    vectors: Expr
    """How many of each line matter."""
    inner_vectors: Expr
    """So many of those reach past no edge."""
    inner: LoadStep | None = None
    """For those."""
    edge: LoadStep | None = None
    """For the rest."""
    element: Callable[[Expr, Expr], Expr] | None = None
    """What to prefetch for a row and a column, if anything."""


def streamed_product(product: Product) -> Code:
    wide, axis = product.wide, product.wide.layout.axis
    is_along_depth = axis == wide.depth_axis
    vectors = units_in(product.depth, product.lanes) if is_along_depth else product.live_vectors
    if not wide.layout.is_streamed:
        return _dots(product, _Source(vectors, vectors))
    reach = packing.reach_of(product.memory, product.live, wide.name)
    interior = interior_of(product.memory, [wide.load], ordered(axis, None, reach[1 - axis]))
    code, per_vector = interior.code, product.lanes * wide.layout.per_cell[axis]
    limits = [tirx.truncdiv(tirx.max(limit, 0), per_vector) for limit in interior.limits]
    inner_vectors = tirx.Select(ir.all_of(interior.conditions), reduce(tirx.min, limits, vectors), 0)
    element = packing.source_elements(product.memory, wide.load, code)
    source = _Source(vectors, bind(code, ir.simplify(inner_vectors)), interior.steps[0], wide.load, element)
    if is_along_depth:
        return code, _dots(product, source)
    is_followed = _is_followed(product, reach[axis])
    if is_followed is None:
        return code, _bands(product, source)
    return code, ir.when(is_followed, _bands(product, replace(source, element=None)), _bands(product, source))


def _is_followed(product: Product, length: Expr) -> Expr | None:
    """Whether the hardware follows the wide lines of one narrow line best alone, or None if it never does."""
    load = product.wide.load
    elements = ir.array_reads(load.value)
    if product.lines > 1 or len(elements) != 1:
        return None
    least = _LONG // ir.itemsize(ir.dtype_of(elements[0]))
    return None if load.shape[product.wide.layout.axis] < least else ir.i32(length) >= least


def _per_cache_line(source: _Source) -> int:
    """How many elements of the array share one."""
    return 1 if source.element is None else CACHE_LINE // ir.itemsize(ir.dtype_of(source.element(0, 0)))


def _wide_cells(product: Product, load: LoadStep | None, line: Expr, k: Expr) -> tuple[Code, Expr]:
    """A vector of the wide operand, from the array that `load` reads, or else from its tile."""
    if load is None:
        return None, product.wide.cells(line, k, product.lanes)
    start, across, axis = ir.Var("start", "int32"), ir.Var("line", "int32"), product.wide.layout.axis
    pairs = zip(ordered(axis, start, across), product.wide.position(line, k), strict=True)
    code, cells = packing.cells_of(product.memory, load, axis, product.lanes, start, across, 0)
    return [[tirx.Bind(var, ir.i32(value)) for var, value in pairs], code], cells


def _bands(product: Product, source: _Source) -> Code:
    """Outer products, over a band of the wide operand's lines at a time, each from start to end."""
    lanes, at_once = product.lanes, _LINES_AT_ONCE
    pitch = product.length // lanes + 1
    held = ir.buffer("partial", (product.lines * pitch,), vector_type(product.dtype, lanes))
    heights = halving(min(product.lines, strip_height(product.isa, product.widths[0])))

    def each(body: Callable[[Expr, Expr, Expr], Code]) -> Code:
        def line(i: Expr) -> Code:
            return rolled(source.vectors, lambda v: body(i, v, held[i * pitch + v]), "vector")

        return rolled(product.live_lines, line, "line")

    def band(inner: Expr, start: Expr, steps: Expr) -> Code:
        def next_band(first: Expr, width: int, unroll: int, k: Expr) -> Code:
            if source.element is None:
                return None
            later = (start + k + steps) * product.per_cell
            level: Literal[1, 2] = 1 if product.lines == 1 else 2  # One line is soon there.
            return [
                prefetch(source.element(*product.wide.position(first * lanes + along, later + n)), level)
                for n in range(unroll * product.per_cell)
                for along in range(0, width * lanes, _per_cache_line(source))
            ]

        def tile(load: LoadStep | None, first: Expr, width: int, line: Expr, height: int) -> Code:
            def keep(i: Expr, j: Expr, total: Expr) -> Code:
                cell = held[(line + i) * pitch + first + j]
                return ir.assign(cell, cell + total)

            unroll = steps if isinstance(steps, int) and width > 1 else 1
            return product.register_tile(
                (height, width),
                steps,
                lambda i, k: broadcast(product.narrow.cells(line + i, start + k, 1), lanes),
                lambda j, k: _wide_cells(product, load, (first + j) * lanes, start + k),
                lambda sums: sums.each(keep),
                partial(next_band, first, width, unroll),
                unroll,
            )

        def panel(load: LoadStep | None, first: Expr, width: int) -> Code:
            return strips(product.live_lines, heights, partial(tile, load, first, width))

        return (
            strips(inner, product.widths[:1], partial(panel, source.inner)),
            strips(source.vectors - inner, (1,), lambda n, _: panel(source.edge, inner + n, 1)),
        )

    def bands(start: Expr, steps: Expr) -> Code:
        inner = source.inner_vectors & -product.widths[0]
        if product.lines > _HEIGHT:
            return pieces(start, steps, _band_depth(product), partial(band, inner))
        # So few factors stay in registers for a whole band, if its length is known.
        whole = tirx.truncdiv(steps, at_once)
        left = steps - whole * at_once
        return (
            rolled(whole, lambda n: band(inner, start + n * at_once, at_once), "band"),
            ir.when(left > 0, band(ir.i32(0), start + steps - left, left)),
        )

    def part(start: Expr, steps: Expr) -> Code:
        return (
            each(lambda i, v, cell: ir.assign(cell, broadcast(ir.cast(product.dtype, 0), lanes))),
            bands(start, steps),
            each(lambda i, v, cell: product.add(i, v * lanes, cell)),
        )

    return tirx.AllocBuffer(held), pieces(ir.i32(0), product.depth, PART, part)


def _band_depth(product: Product) -> Expr:
    """A deeper band adds to the sums less often, but its lines must lie in different sets of L1."""
    load = product.wide.load
    elements = ir.array_reads(load.value)
    pitch = accesses.step(elements[0], load.position[product.wide.depth_axis]) if elements else None
    if pitch is None:
        return _LINES_AT_ONCE
    aliases = packing.lines_alias(pitch * ir.itemsize(ir.dtype_of(elements[0])))
    return tirx.Select(aliases, _LINES_AT_ONCE, 2 * _LINES_AT_ONCE)


def _dots(product: Product, source: _Source) -> Code:
    """Dot products, with vectors along the depth: a few wide lines at a time meet every narrow one.

    Those lines lie far apart, and each is followed by its neighbour. So memory is read in a few long runs.
    """
    lanes, heights = product.lanes, range(min(product.lines, _HEIGHT), 0, -1)
    fitting = (product.isa.registers - 1) // (heights[0] + 1)
    at_once = min(product.length, fitting, _RUNS if product.lines == 1 else _LINES_AT_ONCE)

    def tile(first: Expr, width: int, line: Expr, height: int) -> Code:
        def keep(sums: Sums) -> Code:
            code: list[Code] = []
            places = [(i, j) for i in range(height) for j in range(width)]
            totals = lane_sums(code, [sums.at(i, j) for i, j in places])
            pairs = zip(places, totals, strict=True)
            return code, [product.add(line + i, first + j * run, total) for (i, j), total in pairs]

        def wide(load: LoadStep | None, j: Expr, n: Expr) -> tuple[Code, Expr]:
            return _wide_cells(product, load, first + j * run, n * lanes)

        code: list[Code] = []
        return code, product.register_tile(
            (height, width),
            source.inner_vectors,
            lambda i, n: product.narrow.cells(line + i, n * lanes, lanes),
            partial(wide, source.inner),
            keep,
            _next_lines(product, code, source, line, height, [first + j * run for j in range(width)]),
            rest=None if source.edge is None else (source.vectors, partial(wide, source.edge)),
        )

    def some_lines(width: int, first: Expr) -> Code:
        return strips(product.live_lines, heights, partial(tile, first, width))

    code: list[Code] = []
    run = bind(code, tirx.truncdiv(product.live_length, at_once))
    done = run * at_once
    return (
        code,
        rolled(run, partial(some_lines, at_once), "line"),
        rolled(product.live_length - done, lambda n: some_lines(1, done + n), "line"),
    )


def _next_lines(
    product: Product, code: list[Code], source: _Source, line: Expr, height: int, wide_lines: Sequence[Expr]
) -> Prefetches:
    """Of the lines that follow these. Each strip of narrow lines takes its share of their depth."""
    # One narrow line reads without a pause, and then the hardware follows the runs best alone.
    if (element := source.element) is None or product.lines == 1:
        return lambda n: None
    lines, per_step = product.live_lines, height * product.lanes * product.per_cell
    start = bind(code, ir.i64(tirx.truncdiv(line * product.depth * product.per_cell, lines)))
    stride = bind(code, ir.i64(tirx.truncdiv(per_step + lines - 1, lines)))
    return lambda n: [
        prefetch(element(*product.wide.position(each + 1, start + ir.i64(n) * stride)), level=1)
        for each in wide_lines
    ]
