"""Products that unpack quantised weights in registers, for a few lines of activations."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.tile.packed_weights import DEPTH

from .llvm import add_pair_products, add_quad_products, multiply_byte_pairs, rolled
from .microkernel import Sums, halving, strips
from .products import Product
from .quantized_operands import VECTORS
from .vector.operators import CodeWriter, as_type, constant_like, convert, llvm, reduce_lanes, select
from .vector.transposition import quad_sums, transposed_quads
from .vector.vectors import bind, broadcast, ramp, vector_type
from .weight_blocks import Field, ReadWords, WeightBlock

_LARGEST_BYTE = 127

Terms = Callable[[CodeWriter, list[Expr], list[Expr], int], list[Expr]]
"""`terms(out, totals, words, n)` adds the products of the nth vector of some rows' words, lane by lane."""


def quantized_product(product: Product) -> Code:
    block = WeightBlock(product.memory, product.wide.load)
    form = _Bytes if product.wide.layout.rounds_partner else _Floats
    return form(product, block).code()


class _Floats:
    """Each weight becomes a float, and meets the activations as they are."""

    def __init__(self, product: Product, block: WeightBlock) -> None:
        self.product, self.block, self.lanes = product, block, block.lanes
        self.scales_sums = block.dtype == "float32"
        """Whether a scale can wait for its group's sum. A weight of 16 bits is rounded after its scale."""
        self.suits_rows = self.scales_sums and product.isa.registers >= 32 and not block.has_zeros
        """Whether vectors along a row are faster for one line. Its activations then fill eight registers."""

    def code(self) -> Code:
        product = self.product
        has_rows = not self.block.args.in_panels and self.block.group >= self.block.span
        if product.lines == 1 and self.suits_rows and has_rows:
            return self._one_line()
        heights = halving(min(product.lines, product.isa.registers // 4))

        def band(first: Expr) -> Code:
            def tile(line: Expr, height: int) -> Code:
                return self.block.each_group(lambda *group: self.group(first, line, height, *group))

            return self.block.transpose(first), strips(product.live_lines, heights, tile)

        return self.block.each_band(product.live_length, band)

    def add(self, line: Expr, first: Expr, vector: Expr, group: Expr, total: Expr) -> Code:
        """Add a group's sums to the result."""
        cells = self.product.result_cells(line, first + vector * self.lanes, self.lanes)
        return ir.assign(cells, self.scaled(line, vector, group, total) + cells)

    def scaled(self, line: Expr, vector: Expr, group: Expr, total: Expr) -> Expr:
        return total * self.block.scale(group, vector) if self.scales_sums else total

    def _one_line(self) -> Code:
        """Each lane multiplies a word where it lies, since the sums are fewer to transpose than words."""
        block, lanes, code = self.block, self.lanes, list[Code]()
        dtype, terms = self.along_words(code)
        # Vectors of words that share a scale are added up first.
        words = 4 * block.group // block.span
        together, groups = max(words // lanes, 1), max(lanes // words, 1)

        def some_groups(read: ReadWords, first: Expr, vector: Expr, n: int) -> Code:
            quads = ir.buffer("quads", (lanes // 4,), vector_type(dtype, lanes))

            def four_rows(m: Expr) -> Code:
                out, row = CodeWriter(self.product.isa), first + vector * lanes + 4 * m
                totals = [broadcast(ir.cast(dtype, 0), lanes)] * 4
                for each in range(n * together, (n + 1) * together):
                    totals = terms(out, totals, [read(out.code, row + r, each) for r in range(4)], each)
                return out.code, ir.assign(quads[m], quad_sums(out.code, totals))

            code: list[Code] = [tirx.AllocBuffer(quads), rolled(lanes // 4, four_rows, "rows")]
            sums = transposed_quads(code, [quads[m] for m in range(lanes // 4)])
            share = len(sums) // groups
            for m in range(groups):
                total = reduce(operator.add, sums[m * share : (m + 1) * share])
                code.append(self.add(0, first, vector, n * groups + m, total))
            return code

        def band(first: Expr) -> Code:
            def rows(read: ReadWords, vector: Expr) -> Code:
                return [some_groups(read, first, vector, n) for n in range(DEPTH // block.group // groups)]

            return block.with_rows(first, lambda read: rolled(VECTORS, partial(rows, read), "vector"))

        return code, block.each_band(self.product.live_length, band)

    def along_words(self, code: list[Code]) -> tuple[str, Terms]:
        """For one line and vectors along a row's words: the dtype of the sums, and what adds to them."""
        block, lanes, length = self.block, self.lanes, self.lanes * len(self.block.fields)
        activations = {}
        for n in range(DEPTH // length):
            values = bind(code, self.product.narrow.cells(0, n * length, length))
            for field in block.fields:
                order = [block.depth_of(word) + field.k for word in range(lanes)]
                activations[n, field] = bind(code, tirx.Shuffle([values], order))

        def terms(out: CodeWriter, totals: list[Expr], rows: list[Expr], n: int) -> list[Expr]:
            unscaled = [block.unscaled(out, words, None) for words in rows]
            for field in block.fields:
                pairs = zip(unscaled, totals, strict=True)
                totals = [out.let(each(field) * activations[n, field] + total) for each, total in pairs]
            return totals

        return "float32", terms

    def group(
        self,
        first: Expr,
        line: Expr,
        height: int,
        group: Expr,
        start: Expr,
        count: int,
        fields: Sequence[Field],
    ) -> Code:
        block = self.block
        # With few lines, one sum for each would wait on its last multiply-add.
        chains = [Sums(height, VECTORS, "float32", self.lanes) for _ in range(2 if height == 1 else 1)]

        def word(n: Expr) -> Code:
            out = CodeWriter(self.product.isa)
            unscaled = [
                block.unscaled(out, block.word(start + n, j), block.zero(group, j)) for j in range(VECTORS)
            ]
            depth = out.let(block.depth_of(start + n))
            for number, field in enumerate(fields):
                sums = chains[number % len(chains)]
                weights = [out.let(each(field)) for each in unscaled]
                if not self.scales_sums:
                    weights = [
                        block.weight(out, each, block.scale(group, j)) for j, each in enumerate(weights)
                    ]

                def one_line(i: Expr) -> Code:
                    a = broadcast(self.product.narrow.cells(line + i, depth + field.k, 1), self.lanes)
                    return [ir.assign(sums.at(i, j), a * w + sums.at(i, j)) for j, w in enumerate(weights)]

                out.code.append(ir.unrolled(height, one_line))
            return out.code

        def keep(i: Expr, j: Expr, total: Expr) -> Code:
            return self.add(line + i, first, j, group, sum((each.at(i, j) for each in chains[1:]), total))

        return [each.declare() for each in chains], rolled(count, word, "word"), chains[0].each(keep)


class _Bytes(_Floats):
    """Each group of a line's activations is rounded to int8, and meets the weights as unsigned bytes."""

    def __init__(self, product: Product, block: WeightBlock) -> None:
        super().__init__(product, block)
        self.scales_sums = self.suits_rows = True
        self.groups = DEPTH // block.group
        self.bytes = ir.buffer("bytes", (product.lines * DEPTH // 4,), "uint32")
        """For each word, the activations of its low nibbles and then its high ones, or else of its bytes."""
        self.scales = ir.buffer("line_scales", (product.lines * self.groups,), "float32")
        self.excess = ir.buffer("excess", (product.lines * self.groups,), "int32")
        """What undoes the weights' bias in a group's sum."""
        self.parts: dict[int, tuple[int, ...]] = {1: (0, 4)}
        """The shifts that bring each part of a byte to its bottom, by the factor that it counts with."""
        if block.bits == 8:
            # Without VNNI, products are summed in int16. Sixteen with nibbles fit, but not two with bytes.
            self.parts = {1: (0,)} if product.isa.has_vnni else {1: (0,), 16: (4,)}

    def code(self) -> Code:
        def line(i: Expr) -> Code:
            return ir.loop(self.groups, lambda group: self._round(i, group))

        buffers = [tirx.AllocBuffer(each) for each in (self.bytes, self.scales, self.excess)]
        return buffers, rolled(self.product.live_lines, line, "line"), super().code()

    def _round(self, line: Expr, group: Expr) -> Code:
        block, out, size = self.block, CodeWriter(self.product.isa), self.block.group
        values = out.let(self.product.narrow.cells(line, group * size, size))
        # As integers, magnitudes keep their order and NaN is the largest. It then reaches the scale.
        largest = out.let(as_type("float32", reduce_lanes("smax", as_type("int32", llvm("fabs", values)))))
        shares = out.let(values / broadcast(largest, size))
        nearest = llvm("roundeven", shares * constant_like(shares, _LARGEST_BYTE))
        integers = out.let(
            convert("int32", select(tirx.EQ(shares, shares), nearest, constant_like(shares, 0)))
        )
        fields = sorted(block.fields, key=lambda field: (field.shift % 8, field.shift))
        order = [block.depth_of(word) + field.k for word in range(size // len(fields)) for field in fields]
        cells = as_type("uint32", tirx.Shuffle([convert("int8", integers)], order))
        at = line * self.groups + group
        return (
            out.code,
            ir.assign(self.bytes[ramp(at * (size // 4), size // 4)], cells),
            ir.assign(self.scales[at], largest / _LARGEST_BYTE),
            ir.assign(self.excess[at], reduce_lanes("add", integers) * -(2 ** (block.bits - 1))),
        )

    def group(
        self,
        first: Expr,
        line: Expr,
        height: int,
        group: Expr,
        start: Expr,
        count: int,
        fields: Sequence[Field],
    ) -> Code:
        sums = Sums(height, VECTORS, "int32", self.lanes)

        def four_words(n: Expr) -> Code:
            code: list[Code] = []
            for factor, shifts in self.parts.items():
                if self.product.isa.has_vnni:
                    code.append(self._products(sums, line, start + 4 * n, shifts, add_quad_products))
                    continue
                short = Sums(height, VECTORS, "int16", 2 * self.lanes)
                code += [
                    short.declare(),
                    self._products(short, line, start + 4 * n, shifts, _add_byte_pairs),
                    sums.each(
                        lambda i, j, total: ir.assign(total, _add_widened(total, short.at(i, j), factor))
                    ),
                ]
            return code

        return (
            sums.declare(),
            rolled(count // 4, four_words, "words"),
            sums.each(lambda i, j, total: self.add(line + i, first, j, group, total)),
        )

    def scaled(self, line: Expr, vector: Expr, group: Expr, total: Expr) -> Expr:
        at = line * self.groups + group
        excess = broadcast(self.excess[at], self.lanes)
        exact = total + excess
        if (zero := self.block.zero(group, vector)) is not None:
            # The excess is that of a zero point of half the range.
            exact += convert("int32", zero) * (excess >> constant_like(excess, self.block.bits - 1))
        return convert("float32", exact) * (
            self.block.scale(group, vector) * broadcast(self.scales[at], self.lanes)
        )

    def along_words(self, code: list[Code]) -> tuple[str, Terms]:
        block, lanes, per_word = self.block, self.lanes, 8 // self.block.bits
        activations = {}
        for n in range(4 * block.bits // lanes):
            cells = bind(code, self.bytes[ramp(n * lanes * per_word, lanes * per_word)])
            for part in range(per_word):
                activations[n, part] = bind(
                    code, tirx.Shuffle([cells], [*range(part, lanes * per_word, per_word)])
                )

        def one_row(out: CodeWriter, total: Expr, words: Expr, n: int) -> Expr:
            for factor, shifts in self.parts.items():
                pairs = [(self._part(words, shift), activations[n, shift // block.bits]) for shift in shifts]
                if self.product.isa.has_vnni:
                    for pair in pairs:
                        total = out.let(add_quad_products(total, *pair))
                else:
                    short = reduce(operator.add, (multiply_byte_pairs(*pair) for pair in pairs))
                    total = out.let(_add_widened(total, short, factor))
            return total

        return "int32", lambda out, totals, rows, n: [
            one_row(out, *pair, n) for pair in zip(totals, rows, strict=True)
        ]

    def _part(self, words: Expr, shift: int) -> Expr:
        if self.block.bits == 8 and self.product.isa.has_vnni:
            return words
        return words >> constant_like(words, shift) & constant_like(words, 0x0F0F0F0F)

    def _products(
        self, sums: Sums, line: Expr, start: Expr, shifts: Sequence[int], add: Callable[..., Expr]
    ) -> Code:
        """For four words and each of `shifts`: `sum = add(sum, that part of the word, activations)`."""
        block, per_word = self.block, 8 // self.block.bits
        row = ir.buffer("row", (VECTORS,), vector_type("uint32", self.lanes))

        def one(n: Expr, shift: int) -> Code:
            def activations(i: Expr) -> Expr:
                cell = (start + n) * per_word + shift // block.bits
                return broadcast(self.bytes[(line + i) * (DEPTH // 4) + cell], self.lanes)

            return (
                ir.unrolled(
                    VECTORS, lambda j: ir.assign(row[j], self._part(block.word(start + n, j), shift))
                ),
                sums.each(lambda i, j, total: ir.assign(total, add(total, row[j], activations(i)))),
            )

        return tirx.AllocBuffer(row), ir.unrolled(4, lambda n: [one(n, shift) for shift in shifts])


def _add_widened(total: Expr, short: Expr, factor: int) -> Expr:
    """`total` plus `factor` times the two int16 in each lane."""
    return add_pair_products(total, short, constant_like(short, factor))


def _add_byte_pairs(total: Expr, unsigned: Expr, signed: Expr) -> Expr:
    return total + multiply_byte_pairs(unsigned, signed)
