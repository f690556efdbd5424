"""Many lines: a strip of the narrow operand stays in L1, while the wide one's panels go past."""

from functools import partial
from math import ceil

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Code, Expr

from . import packing
from .fused_loops import ordered
from .llvm import opaque, prefetch, rolled
from .lookahead import Lookahead
from .microkernel import OFFSETS, Sums, halving, pieces, strip_height, strips
from .products import PART, Factor, Prefetches, Product
from .tile_layout import CACHE_LINE
from .vector import accesses
from .vector.vectorizer import Vectorizer
from .vector.vectors import bind, broadcast, vector_type

_LARGE = 2**15
"""A tile of so many cells does not stay close at hand from one product to the next."""


def panel_product(product: Product, is_first: Expr, is_last: Expr, lookahead: Lookahead) -> Code:
    """If it `is_first`, the sums are taken to be zeros. If it `is_last`, their store is about to follow."""
    return _Panels(product, is_first, is_last, lookahead).code()


class _Panels:
    def __init__(self, product: Product, is_first: Expr, is_last: Expr, lookahead: Lookahead) -> None:
        self.product, self.is_first, self.is_last, self.lookahead = product, is_first, is_last, lookahead
        self.narrow, self.wide, self.lanes = product.narrow, product.wide, product.lanes
        self.heights = halving(min(product.lines, strip_height(product.isa, product.widths[0])))
        self.excess: Buffer | None = None

    def code(self) -> Code:
        product = self.product
        before = self._find_excess() if product.per_cell == 4 else None
        declare_line, line = ir.variable("line", 0)
        height = ir.Var("height", "int32")
        strip: list[Code] = [tirx.Bind(height, self._height_for(product.live_lines - line))]
        if self.narrow.layout.strip:
            strip.append(packing.pack_strip(product.memory, product.live, self.narrow.load, line, height))
        for each in self.heights:
            tiles = strips(
                product.live_vectors, self._widths_for(each), lambda *at: self._tile(line, each, *at)
            )
            strip.append(ir.when(height == each, tiles))
        strip.append(ir.assign(line, line + height))
        return before, declare_line, tirx.While(line < product.live_lines, ir.seq(strip))

    def _widths_for(self, height: int) -> list[int]:
        """Fewer than eight sums leave the multipliers idle, so a low tile is wider if the layout allows."""
        product = self.product
        if not self.wide.layout.in_place:
            return product.widths
        return halving(max(product.widths[0], min(product.length // self.lanes, 8 // height)))

    def _height_for(self, lines_left: Expr) -> Expr:
        chosen = ir.i32(1)
        for height in reversed(self.heights[:-1]):
            fits = lines_left >= height
            if height == 6:  # Two strips of 4 keep the multipliers busier than one of 6 and one of 2.
                fits = tirx.all(fits, lines_left != 8)
            chosen = tirx.Select(fits, height, chosen)
        return chosen

    def _wide_cells(self, vector: Expr, k: Expr) -> tuple[Code, Expr]:
        return None, self.wide.cells(vector * self.lanes, k, self.lanes)

    def _find_excess(self) -> Code:
        """What the narrow operand's offsets add to each sum, which is the product of a line of zeros."""
        product, zeros = self.product, broadcast(ir.u32(OFFSETS), self.lanes)
        excess = ir.buffer("excess", (product.length // self.lanes,), vector_type(product.dtype, self.lanes))
        self.excess = excess

        def find(first: Expr, width: int) -> Code:
            return product.register_tile(
                (1, width),
                product.depth,
                lambda i, k: zeros,
                lambda j, k: self._wide_cells(first + j, k),
                lambda sums: sums.each(lambda i, j, total: ir.assign(excess[first + j], total)),
            )

        return tirx.AllocBuffer(excess), strips(product.live_vectors, product.widths, find)

    def _tile(self, line: Expr, height: int, first: Expr, width: int) -> Code:
        """One register tile: `height` lines from `line` on, by `width` vectors from the `first` on."""
        product, code = self.product, list[Code]()
        unroll = product.isa.unroll if width == product.widths[0] and height >= 4 else 1
        narrow = self._narrow_cells(code, line, height)
        next_strip = self._next_strip(code, line + height, first, unroll)
        next_tile = self._next_tile(code, line, height, first, width, unroll)

        def keep(start: Expr, sums: Sums) -> Code:
            def write(is_added: bool) -> Code:
                def one(i: Expr, j: Expr, total: Expr) -> Code:
                    value = total if self.excess is None else total - self.excess[first + j]
                    cells = product.result_cells(line + i, (first + j) * self.lanes, self.lanes)
                    return ir.assign(cells, cells + value if is_added else value)

                return sums.each(one)

            return ir.when(tirx.all(self.is_first, start == 0), write(False), write(True))

        def part(start: Expr, steps: Expr) -> Code:
            return product.register_tile(
                (height, width),
                steps,
                lambda i, k: narrow(i, start + k),
                lambda j, k: self._wide_cells(first + j, start + k),
                partial(keep, start),
                lambda k: [next_strip(start + k), next_tile(start + k)],
                unroll,
            )

        code.append(self._fetch_results(line, height, first, width))
        if self.excess is None and product.narrow.layout.shape[self.narrow.depth_axis] > PART:
            return code, pieces(ir.i32(0), product.depth, PART, part)
        return code, part(ir.i32(0), product.depth)

    def _fetch_results(self, line: Expr, height: int, first: Expr, width: int) -> Code:
        """Prefetch a register tile's sums if they are far away, and at the last step where they go."""
        product, out = self.product, Vectorizer(self.product.memory, count=width * self.lanes)

        def sums(i: Expr, j: Expr) -> Code:
            return prefetch(product.result_cells(line + i, (first + j) * self.lanes, 1), level=1)

        def stored(i: Expr) -> Code:
            inner, shape = out.branch(), ordered(product.axis, product.length, product.lines)
            elements = self.lookahead.results(shape, ordered(product.axis, first * self.lanes, line + i))
            return inner.code, [
                accesses.prefetch_lanes(inner, x, accesses.offset(inner, x)) for x in elements
            ]

        is_far = product.lines * product.length >= _LARGE
        of_sums = ir.unrolled(height, lambda i: ir.unrolled(width, lambda j: sums(i, j))) if is_far else None
        return of_sums, ir.when(self.is_last, rolled(height, stored, "line"))

    def _narrow_cells(self, code: list[Code], line: Expr, height: int) -> Factor:
        """The strip's elements, each in every lane."""
        narrow, first = self.narrow, 0 if self.narrow.layout.strip else line
        if not narrow.layout.in_place:
            return lambda i, k: broadcast(narrow.cells(first + i, k, 1), self.lanes)
        # Each line gets a register. LLVM would work its address out from the last line's, at every step.
        starts = ir.buffer("starts", (height,), "int64")

        def start(i: Expr) -> Code:
            return ir.assign(starts[i], opaque(narrow.cells(first + i, 0, 1).indices[0]))

        code += [tirx.AllocBuffer(starts), ir.unrolled(height, start)]
        cells = narrow.cells(0, 0, 1).source
        return lambda i, k: broadcast(cells[starts[i] + ir.i64(k)], self.lanes)

    def _next_strip(self, code: list[Code], line: Expr, first: Expr, unroll: int) -> Prefetches:
        """Of the strip at `line`, whose lines the hardware would not foresee. Each panel takes its share."""
        product, narrow, height, width = self.product, self.narrow, self.heights[0], self.product.widths[0]
        panels, panel = product.length // self.lanes // width, tirx.truncdiv(first, width)
        if not narrow.layout.strip:
            return self._next_lines(code, line, panels, panel, unroll)
        source = packing.source_elements(product.memory, narrow.load, code)
        if source is None:
            return lambda k: None
        share = ceil(height / panels)
        mine = bind(code, line + tirx.min(panel * share, height - share))
        return lambda k: [
            prefetch(source(*narrow.position(mine + n, k * product.per_cell))) for n in range(share)
        ]

    def _next_lines(self, code: list[Code], line: Expr, panels: int, panel: Expr, unroll: int) -> Prefetches:
        """For a narrow operand that is held whole, and whose lines run across the depth."""
        memory, narrow, layout = self.product.memory, self.narrow, self.narrow.layout
        if layout.axis == narrow.depth_axis or layout.shares_cells or not narrow.is_copied:
            return lambda k: None
        source, beyond = packing.source_elements(memory, narrow.load, code), layout.shape[narrow.depth_axis]
        if layout.size >= _LARGE:  # Its own next strip is far away. Otherwise, the array's next tile is.
            source, beyond = (lambda *position: memory.cells(narrow.name, position, 1)), 0
        if source is None:
            return lambda k: None
        share = ceil(unroll / panels)
        mine = bind(code, beyond + tirx.truncmod(panel * share, unroll))
        return lambda k: [prefetch(source(*narrow.position(line, k + mine + n))) for n in range(share)]

    def _next_tile(
        self, code: list[Code], line: Expr, height: int, first: Expr, width: int, unroll: int
    ) -> Prefetches:
        """Of what follows a wide operand that is read in place.

        Each register tile takes its share, so that memory is busy all the while.
        """
        product, layout = self.product, self.wide.layout
        if not layout.in_place:
            return lambda k: None
        depth, lines, per_step = product.depth, product.live_lines, height * width * self.lanes
        done = (line * product.length + height * first * self.lanes) * depth
        start = bind(code, ir.i64(depth * product.length + tirx.truncdiv(done, lines)))
        stride = bind(code, ir.i64(tirx.truncdiv(per_step + lines - 1, lines)))
        # Enough to cover it all, unless far fewer lines are live than the tile has.
        fewest_lines = max(height, product.lines // 8)
        count = ceil(unroll * per_step * ir.itemsize(layout.dtype) / CACHE_LINE / fewest_lines)
        gap = bind(code, tirx.truncdiv(stride * unroll, count))
        return lambda k: [
            prefetch(self.wide.cells(start + ir.i64(k) * stride + n * gap, 0, 1)) for n in range(count)
        ]
