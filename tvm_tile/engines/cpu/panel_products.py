"""Many lines: a strip of the narrow operand stays in L1, while the wide one's panels go past."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.tree import Step

from . import packing
from .llvm import opaque, prefetch, rolled
from .microkernel import OFFSETS, Sums, halving, pieces, strip_height, strips
from .operand_layouts import SOME_LINES
from .product_epilogue import Cells, Epilogue, Patch, PatchEpilogue
from .products import PART, Factor, Prefetches, Product
from .tile_layout import CACHE_LINE
from .vector.vectorizer import Vectorizer
from .vector.vectors import bind, broadcast, ramp, vector_type

_PLACES = 24
"""The binary places of a reciprocal, which saves each register tile a division."""
_LOW = 3
"""The lines of a low strip. One of fewer is the only strip."""
_LARGE = 2**15
"""A tile of so many cells does not stay close at hand from one product to the next."""
_STEPS_AHEAD = 8
"""A panel that is not one run of memory is brought into L1 so many steps before its use."""


@dataclass(frozen=True)
class _Results:
    """Where a register tile's sums go: to `cells`, or if it `is_direct` through the epilogue."""

    cells: Cells
    epilogue: PatchEpilogue | None
    is_direct: Expr


def panel_product(product: Product, is_first: Expr, epilogue: Epilogue | None) -> Code:
    """If it `is_first`, the sums are taken to be zeros."""
    out = Vectorizer(product.memory)
    is_last = tirx.const(False) if epilogue is None else out.value(epilogue.is_due)
    return out.code, _Panels(product, out.value(is_first), is_last, epilogue.steps if epilogue else ()).code()


def _largest(sizes: Sequence[int], most: Expr) -> Expr:
    """The first of some falling sizes that is at most `most`, or else the last."""
    chosen = ir.i32(sizes[-1])
    for size in reversed(sizes[:-1]):
        chosen = tirx.Select(most >= size, size, chosen)
    return chosen


def _cases(chosen: Expr, sizes: Sequence[int], body: Callable[[int], Code]) -> Code:
    """`body(size)` for the one of `sizes` that is chosen."""
    size, *others = sizes
    return ir.when(chosen == size, body(size), _cases(chosen, others, body)) if others else body(size)


class _Panels:
    def __init__(self, product: Product, is_first: Expr, is_last: Expr, epilogue: Sequence[Step]) -> None:
        self.product, self.is_first, self.is_last, self.epilogue = product, is_first, is_last, epilogue
        self.usual_length = product.widths[0] * product.lanes
        self.narrow, self.wide, self.lanes = product.narrow, product.wide, product.lanes
        tallest = min(product.lines, strip_height(product.isa, product.widths[0]))
        # Each strip is another pass over a panel that is read in place, so there are as few as can be.
        self.heights = [*range(tallest, 0, -1)] if self.wide.layout.in_place else halving(tallest)
        self.excess: Buffer | None = None
        reciprocal = tirx.truncdiv(2**_PLACES - 1, tirx.max(product.live_lines, 1)) + 1
        self.declare_reciprocal, self.reciprocal = ir.variable("reciprocal", ir.i64(reciprocal))

    def code(self) -> Code:
        product = self.product
        before = self._find_excess() if product.per_cell == 4 else None
        declare_line, line = ir.variable("line", 0)
        strip: list[Code] = []
        # Two strips of 4 keep the multipliers busier than one of 6 and one of 2.
        left = bind(strip, product.live_lines - line)
        to_come = bind(strip, tirx.truncdiv(left + (self.heights[0] - 1), self.heights[0]))
        even = tirx.truncdiv(left - 1, to_come) + 1
        declare_height, height = ir.variable("height", _largest(self.heights, even))
        strip.append(declare_height)
        if self.narrow.layout.strip:
            strip.append(packing.pack_strip(product.memory, product.live, self.narrow.load, line, height))
        strip += [self._strip(line, height), ir.assign(line, line + height)]
        each_strip = tirx.While(line < product.live_lines, ir.seq(strip))
        return before, self.declare_reciprocal, declare_line, each_strip

    def _strip(self, line: Expr, height: Expr) -> Code:
        """A strip's register tiles. Those of all sizes share the code that comes before and after them."""
        product = self.product
        (declare_first, first), (declare_width, width) = ir.variable("first", 0), ir.variable("width", 0)

        def choose(height: int) -> Code:
            widths, most = self._widths_for(height), product.live_vectors - first
            if widths[0] > product.widths[0]:  # Beside other strips, it has its share to prefetch.
                most = tirx.min(most, tirx.Select(product.live_lines == height, widths[0], product.widths[0]))
            return ir.assign(width, _largest(widths, most))

        code: list[Code] = [_cases(height, self.heights, choose)]
        # If LLVM knew `start` and `corner` to be round, it would work out an address for each sum.
        start = bind(code, ir.i32(opaque(first * self.lanes)))
        # Sums that are stored as soon as they are made all take the tile's corner, which stays in L1.
        is_brief = tirx.all(self.is_first, self.is_last)
        home = product.result_cells(tirx.Select(is_brief, 0, line), tirx.Select(is_brief, 0, start), 1)
        corner = bind(code, opaque(home.indices[0]))
        pitch = product.memory.arrangement.tiles[product.result].pitch

        def sums(i: Expr, along: Expr, lanes: int) -> Expr:
            return home.source[ramp(corner + (ir.i64(i) * pitch + ir.i64(along)), lanes)]

        code.append(ir.when(tirx.Not(is_brief), self._fetch_sums(sums, height)))
        results, stores = _Results(sums, None, tirx.const(False)), None
        if self.epilogue:
            patch = Patch(line, height, start, width * self.lanes)
            epilogue = PatchEpilogue(product.memory, self.epilogue, product.result, patch)
            code += [epilogue.code, ir.when(self.is_last, epilogue.prefetches(self.usual_length))]
            if epilogue.is_short:
                is_usual = tirx.all(height == self.heights[0], width == product.widths[0])
                results = _Results(
                    sums, epilogue, bind(code, tirx.all(self.is_last, is_usual, epilogue.is_inside))
                )
            is_left = tirx.all(self.is_last, tirx.Not(results.is_direct))
            stores = ir.when(is_left, epilogue.loops(sums, self.usual_length))

        def tile(height: int) -> Code:
            return _cases(width, self._widths_for(height), partial(self._tile, results, line, height, first))

        code += [_cases(height, self.heights, tile), stores, ir.assign(first, first + width)]
        return declare_first, declare_width, tirx.While(first < product.live_vectors, ir.seq(code))

    def _widths_for(self, height: int) -> list[int]:
        """Memory limits a low tile, so it takes a panel that is read in place in one pass, if it can."""
        product, widest = self.product, self.product.widths[0]
        vectors = product.length // self.lanes
        if self.wide.layout.in_place and height <= _LOW:
            widest = max(widest, vectors if vectors <= 8 else 1 << (8 // height).bit_length() - 1)
        known = ir.constant(product.live_vectors)
        return [widest] if known is not None and known % widest == 0 else halving(widest)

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

    def _tile(self, results: _Results, line: Expr, height: int, first: Expr, width: int) -> Code:
        """One register tile: `height` lines from `line` on, by `width` vectors from the `first` on."""
        product, code = self.product, list[Code]()
        unroll = product.isa.unroll if width == product.widths[0] and height >= 3 else 1
        narrow = self._narrow_cells(code, line, height)
        next_strip = self._next_strip(code, line + height, first, unroll)
        next_tile = self._next_tile(code, line, height, first, width, unroll)

        def wide(j: Expr, k: Expr) -> tuple[Code, Expr]:
            _, cells = self._wide_cells(first + j, k)
            if width * self.lanes >= self.wide.layout.panel or unroll == 1:
                return None, cells
            # The hardware does not keep up with the jumps from line to line.
            later = self.wide.cells((first + j) * self.lanes, k + _STEPS_AHEAD, 1)
            starts_line = tirx.truncmod(j * product.isa.vector_bytes, CACHE_LINE) == 0
            return ir.when(starts_line, prefetch(later, level=1)), cells

        def keep(start: Expr, steps: Expr, sums: Sums) -> Code:
            def cells(i: Expr, j: Expr) -> Expr:
                return results.cells(i, j * self.lanes, self.lanes)

            code: list[Code] = []
            if (excess := self.excess) is not None:
                code.append(sums.each(lambda i, j, total: ir.assign(total, total - excess[first + j])))
            is_new = tirx.all(self.is_first, start == 0)
            added = sums.each(lambda i, j, total: ir.assign(total, cells(i, j) + total))
            code.append(ir.when(tirx.Not(is_new), added))
            kept = sums.each(lambda i, j, total: ir.assign(cells(i, j), total))
            if (epilogue := results.epilogue) is None or (height, width) != (
                self.heights[0],
                product.widths[0],
            ):
                return code, kept
            stored = sums.each(lambda i, j, total: epilogue.inner_vector(i, j * self.lanes, total))
            is_final = tirx.all(results.is_direct, start + steps == ir.i64(product.depth))
            return code, ir.when(is_final, stored, kept)

        def part(start: Expr, steps: Expr) -> Code:
            start = ir.i64(start)
            return product.register_tile(
                (height, width),
                ir.i64(steps),
                lambda i, k: narrow(i, start + k),
                lambda j, k: wide(j, start + k),
                partial(keep, start, steps),
                lambda k: [next_strip(start + k), next_tile(start + k)],
                unroll,
            )

        if self.excess is None and product.narrow.layout.shape[self.narrow.depth_axis] > PART:
            return code, pieces(ir.i32(0), product.depth, PART, part)
        return code, part(ir.i32(0), product.depth)

    def _fetch_sums(self, sums: Cells, height: Expr) -> Code:
        """Prefetch a register tile's sums, if they are far away."""
        product = self.product
        if product.lines * product.length < _LARGE:
            return None
        starts = range(0, self.usual_length, CACHE_LINE // ir.itemsize(product.dtype))
        return rolled(height, lambda i: [prefetch(sums(i, n, 1), level=1) for n in starts], "line")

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
        return lambda i, k: broadcast(cells[starts[i] + k], self.lanes)

    def _next_strip(self, code: list[Code], line: Expr, first: Expr, unroll: int) -> Prefetches:
        """Of the strip at `line`, whose lines the hardware would not foresee. Each panel takes its share."""
        product, narrow, height, width = self.product, self.narrow, self.heights[0], self.product.widths[0]
        panels, panel = product.length // self.lanes // width, tirx.truncdiv(first, width)
        if not narrow.layout.strip:
            return self._next_lines(code, line, panels, panel, unroll)
        source = packing.source_elements(product.memory, narrow.load, code)
        if source is None or product.lines <= SOME_LINES:  # So few stay in the cache.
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
        lines, per_step = product.live_lines, height * width * self.lanes
        # One pass reads a single run of memory, which the hardware follows best if it is left alone.
        is_whole = width * self.lanes == product.length
        if not layout.in_place or (is_whole and height < _LOW):
            return lambda k: None

        def share(count: Expr) -> Expr:
            return ir.i64(count) * self.reciprocal >> ir.i64(_PLACES)

        done = (line * product.length + height * first * self.lanes) * product.depth
        is_one_pass = lines == height if is_whole else tirx.const(False)
        start = tirx.Select(is_one_pass, ir.i64(0), ir.i64(layout.lines * product.length) + share(done))
        stride = tirx.Select(is_one_pass, ir.i64(0), share(per_step + lines - 1))
        # No line may be left out: the hardware loses a run that has gaps. A second strip is as high as this
        # one, or 1 lower. A tall tile with few live lines follows one that has fetched the same panel.
        fewest_lines = 2 * height - 1 if is_whole else height
        if product.lines > SOME_LINES:
            fewest_lines = max(fewest_lines, min(product.lines // 2, SOME_LINES))
        count = ceil(unroll * per_step * ir.itemsize(layout.dtype) / CACHE_LINE / fewest_lines)
        start, stride = (bind(code, opaque(each)) for each in (start, stride))
        gap = bind(code, opaque(tirx.truncdiv(stride * unroll + (count - 1), count)))
        return lambda k: [prefetch(self.wide.cells(start + k * stride + n * gap, 0, 1)) for n in range(count)]
