"""Products of a few lines, which read the wide operand once, in the order in which it lies."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import LoadStep

from . import packing
from .fused_loops import ordered
from .interior import interior_of, units_in
from .llvm import prefetch, rolled
from .microkernel import halving, pieces, strip_height, strips
from .products import PART, Prefetches, Product
from .tile_layout import CACHE_LINE
from .vector import accesses
from .vector.vectors import bind, broadcast, halves, lanes_of, vector_type

_LINES_AT_ONCE = 8
"""How many wide lines are read side by side. More would not fit a set of L1, if they shared one."""
_HEIGHT = 4
"""How many narrow lines a register tile of dot products takes."""
_LONG = 3072
"""The bytes of a line that the hardware has time to follow."""
_IN_L3 = 20 * 2**20
"""An array of so many bytes may still be there from the last call."""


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
    form = _dots if is_along_depth else _bands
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
    is_near = _is_near(product, reach[axis])
    if is_near is None:
        return code, form(product, source)
    return code, ir.when(is_near, form(product, replace(source, element=None)), form(product, source))


def _is_near(product: Product, length: Expr) -> Expr | None:
    """Whether prefetches would only slow one narrow line down, or None if that is never so.

    The hardware follows long wide lines, and keeps up if their array is in L3.
    """
    load = product.wide.load
    elements = ir.array_reads(load.value)
    if product.lines > 1 or len(elements) != 1:
        return None
    array = elements[0].source
    size = ir.itemsize(ir.dtype_of(array))
    if load.shape[product.wide.layout.axis] * size < _LONG:
        return None
    return tirx.all(length >= _LONG // size, prod(map(ir.i64, array.shape)) <= _IN_L3 // size)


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
            return [
                prefetch(source.element(*product.wide.position(first * lanes + along, later + n)))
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
    """Dot products, with vectors along the depth: a few wide lines at a time meet every narrow one."""
    lanes, heights = product.lanes, halving(min(product.lines, _HEIGHT))
    fitting = (product.isa.registers - 1) // (heights[0] + 1)
    at_once = min(product.length, fitting, _LINES_AT_ONCE)
    # One line leaves no slots idle, so it prefetches each cache line only once.
    unroll = max(_per_cache_line(source) // (lanes * product.per_cell), 1) if product.lines == 1 else 1

    def tile(first: Expr, width: int, line: Expr, height: int) -> Code:
        def keep(i: Expr, j: Expr, total: Expr) -> Code:
            code: list[Code] = []
            while lanes_of(total) > 1:
                low, high = halves(total)
                total = bind(code, low + high)
            return code, product.add(line + i, first + j, total)

        def wide(load: LoadStep | None, j: Expr, n: Expr) -> tuple[Code, Expr]:
            return _wide_cells(product, load, first + j, n * lanes)

        code: list[Code] = []
        return code, product.register_tile(
            (height, width),
            source.inner_vectors,
            lambda i, n: product.narrow.cells(line + i, n * lanes, lanes),
            partial(wide, source.inner),
            lambda sums: sums.each(keep),
            _next_lines(product, code, source, line, height, first + width, width),
            unroll,
            None if source.edge is None else (source.vectors, partial(wide, source.edge)),
        )

    def some_lines(first: Expr, width: int) -> Code:
        return strips(product.live_lines, heights, partial(tile, first, width))

    return strips(product.live_length, (at_once, 1), some_lines)


def _next_lines(
    product: Product, code: list[Code], source: _Source, line: Expr, height: int, first: Expr, width: int
) -> Prefetches:
    """Of the wide lines from the `first` on. Each strip of narrow lines takes its share of their depth."""
    if (element := source.element) is None:
        return lambda n: None
    lines, per_step = product.live_lines, height * product.lanes * product.per_cell
    start = bind(code, ir.i64(tirx.truncdiv(line * product.depth * product.per_cell, lines)))
    stride = bind(code, ir.i64(tirx.truncdiv(per_step + lines - 1, lines)))
    return lambda n: [
        prefetch(element(*product.wide.position(first + j, start + ir.i64(n) * stride))) for j in range(width)
    ]
