"""Products of a few lines, which read the wide operand once, in the order in which it lies."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import LoadStep

from . import packing
from .fused_loops import ordered
from .interior import units_in, with_interior
from .llvm import prefetch, rolled
from .microkernel import halving, pieces, strips
from .products import PART, Prefetches, Product
from .vector.vectors import bind, broadcast, halves, lanes_of, vector_type

_LINES_AT_ONCE = 8
"""How many wide lines are read side by side. More would not fit a set of L1, if they shared one."""
_HEIGHT = 4
"""How many narrow lines a register tile takes."""


def streamed_product(product: Product) -> Code:
    wide = product.wide
    if not wide.layout.is_streamed:
        return _dots(product, None)
    form = _dots if wide.layout.axis == wide.depth_axis else _bands
    reach = packing.reach_of(product.memory, product.live, wide.name)
    return with_interior(product.memory, [wide.load], reach, lambda loads: form(product, loads[0]))


def _wide_cells(
    product: Product, load: LoadStep | None, line: Expr, k: Expr, ahead: int
) -> tuple[Code, Expr]:
    """A vector of the wide operand, from the array that `load` reads, or else from its tile."""
    if load is None:
        return None, product.wide.cells(line, k, product.lanes)
    start, across, axis = ir.Var("start", "int32"), ir.Var("line", "int32"), product.wide.layout.axis
    pairs = zip(ordered(axis, start, across), product.wide.position(line, k), strict=True)
    code, cells = packing.cells_of(product.memory, load, axis, product.lanes, start, across, ahead)
    return [[tirx.Bind(var, ir.i32(value)) for var, value in pairs], code], cells


def _bands(product: Product, load: LoadStep) -> Code:
    """Outer products, over a band of the wide operand's lines at a time, each from start to end."""
    lanes, at_once = product.lanes, _LINES_AT_ONCE
    pitch = product.length // lanes + 1
    partial = ir.buffer("partial", (product.lines * pitch,), vector_type(product.dtype, lanes))
    heights = halving(min(product.lines, _HEIGHT))

    def each(body: Callable[[Expr, Expr, Expr], Code]) -> Code:
        def line(i: Expr) -> Code:
            return rolled(product.live_vectors, lambda v: body(i, v, partial[i * pitch + v]), "vector")

        return rolled(product.live_lines, line, "line")

    def band(start: Expr, steps: Expr) -> Code:
        def tile(line: Expr, height: int, first: Expr, width: int) -> Code:
            def keep(i: Expr, j: Expr, total: Expr) -> Code:
                cell = partial[(line + i) * pitch + first + j]
                return ir.assign(cell, cell + total)

            return product.register_tile(
                (height, width),
                steps,
                lambda i, k: broadcast(product.narrow.cells(line + i, start + k, 1), lanes),
                lambda j, k: _wide_cells(product, load, (first + j) * lanes, start + k, at_once),
                lambda sums: sums.each(keep),
            )

        def panel(first: Expr, width: int) -> Code:
            return strips(product.live_lines, heights, lambda line, height: tile(line, height, first, width))

        return strips(product.live_vectors, (product.widths[0], 1), panel)

    def part(start: Expr, steps: Expr) -> Code:
        return (
            each(lambda i, v, cell: ir.assign(cell, broadcast(ir.cast(product.dtype, 0), lanes))),
            pieces(start, steps, at_once, band),
            each(lambda i, v, cell: product.add(i, v * lanes, cell)),
        )

    return tirx.AllocBuffer(partial), pieces(ir.i32(0), product.depth, PART, part)


def _dots(product: Product, load: LoadStep | None) -> Code:
    """Dot products, with vectors along the depth: a few wide lines at a time meet every narrow one."""
    lanes, heights = product.lanes, halving(min(product.lines, _HEIGHT))
    fitting = (product.isa.registers - 1) // (heights[0] + 1)
    at_once = min(product.length, fitting, _LINES_AT_ONCE)
    in_one_pass = product.lines <= _HEIGHT
    ahead = at_once if in_one_pass else 0

    def tile(line: Expr, height: int, first: Expr, width: int) -> Code:
        def keep(i: Expr, j: Expr, total: Expr) -> Code:
            code: list[Code] = []
            while lanes_of(total) > 1:
                low, high = halves(total)
                total = bind(code, low + high)
            return code, product.add(line + i, first + j, total)

        code: list[Code] = []
        return code, product.register_tile(
            (height, width),
            units_in(product.depth, lanes),
            lambda i, n: product.narrow.cells(line + i, n * lanes, lanes),
            lambda j, n: _wide_cells(product, load, first + j, n * lanes, ahead),
            lambda sums: sums.each(keep),
            _next_lines(product, code, None if in_one_pass else load, line, height, first + width, width),
        )

    def some_lines(first: Expr, width: int) -> Code:
        return strips(product.live_lines, heights, lambda line, height: tile(line, height, first, width))

    return strips(product.live_length, (at_once, 1), some_lines)


def _next_lines(
    product: Product,
    code: list[Code],
    load: LoadStep | None,
    line: Expr,
    height: int,
    first: Expr,
    width: int,
) -> Prefetches:
    """Of the wide lines from the `first` on. Each strip of narrow lines takes its share of their depth."""
    source = None if load is None else packing.source_elements(product.memory, load, code)
    if source is None:
        return lambda n: None
    lines, per_step = product.live_lines, height * product.lanes * product.per_cell
    start = bind(code, ir.i64(tirx.truncdiv(line * product.depth * product.per_cell, lines)))
    stride = bind(code, ir.i64(tirx.truncdiv(per_step + lines - 1, lines)))
    return lambda n: [
        prefetch(source(*product.wide.position(first + j, start + ir.i64(n) * stride))) for j in range(width)
    ]
