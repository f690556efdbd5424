"""Products that unpack quantised weights in registers, for a few lines of activations."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.tile.packed_weights import DEPTH

from .llvm import add_pair_products, add_quad_products, multiply_byte_pairs, rolled
from .microkernel import Sums, halving, strips
from .products import Product
from .quantized_operands import VECTORS
from .vector.operators import CodeWriter, as_type, constant_like, convert, llvm, reduce_lanes, select
from .vector.vectors import broadcast, ramp, vector_type
from .weight_blocks import Field, WeightBlock

_LARGEST_BYTE = 127


def quantized_product(product: Product) -> Code:
    block = WeightBlock(product.memory, product.wide.load)
    form = _Bytes if product.wide.layout.rounds_partner else _Floats
    return form(product, block).code()


class _Floats:
    """Each integer becomes a float, and meets the activations as they are. Its scale meets the sum."""

    def __init__(self, product: Product, block: WeightBlock) -> None:
        self.product, self.block, self.lanes = product, block, block.lanes

    def code(self) -> Code:
        product = self.product
        heights = halving(min(product.lines, product.isa.registers // 4))

        def band(first: Expr) -> Code:
            def tile(line: Expr, height: int) -> Code:
                return self.block.each_group(lambda *group: self.group(first, line, height, *group))

            return strips(product.live_lines, heights, tile)

        return self.block.each_band(product.live_length, band)

    def add(self, line: Expr, first: Expr, vector: Expr, total: Expr, scale: Expr) -> Code:
        cells = self.product.result_cells(line, first + vector * self.lanes, self.lanes)
        return ir.assign(cells, total * scale + cells)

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
            integers = [block.integers(out, block.word(start + n, j)) for j in range(VECTORS)]
            depth = out.let(block.depth_of(start + n))
            for number, field in enumerate(fields):
                sums = chains[number % len(chains)]
                weights = [out.let(integer(field)) for integer in integers]

                def one_line(i: Expr) -> Code:
                    a = broadcast(self.product.narrow.cells(line + i, depth + field.k, 1), self.lanes)
                    return [ir.assign(sums.at(i, j), a * w + sums.at(i, j)) for j, w in enumerate(weights)]

                out.code.append(ir.unrolled(height, one_line))
            return out.code

        def keep(i: Expr, j: Expr, total: Expr) -> Code:
            total = sum((each.at(i, j) for each in chains[1:]), total)
            return self.add(line + i, first, j, total, block.scale(group, j))

        return [each.declare() for each in chains], rolled(count, word, "word"), chains[0].each(keep)


class _Bytes(_Floats):
    """Each group of a line's activations is rounded to int8, and meets the weights as unsigned bytes."""

    def __init__(self, product: Product, block: WeightBlock) -> None:
        super().__init__(product, block)
        self.groups = DEPTH // block.group
        self.bytes = ir.buffer("bytes", (product.lines * DEPTH // 4,), "uint32")
        """For each word, the activations of its low nibbles and then its high ones, or else of its bytes."""
        self.scales = ir.buffer("line_scales", (product.lines * self.groups,), "float32")
        self.excess = ir.buffer("excess", (product.lines * self.groups,), "int32")
        """What undoes the weights' bias in a group's sum."""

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
        block, lanes = self.block, self.lanes
        sums = Sums(height, VECTORS, "int32", lanes)

        def of_line(buffer: ir.Buffer, i: Expr) -> Expr:
            return broadcast(buffer[(line + i) * self.groups + group], lanes)

        def four_words(n: Expr) -> Code:
            add = self._add_with_vnni if self.product.isa.has_vnni else self._add_in_halves
            return add(sums, line, start + 4 * n)

        def keep(i: Expr, j: Expr, total: Expr) -> Code:
            scale = block.scale(group, j) * of_line(self.scales, i)
            return self.add(line + i, first, j, convert("float32", total), scale)

        return (
            sums.declare(lambda i, j: of_line(self.excess, i)),
            rolled(count // 4, four_words, "words"),
            sums.each(keep),
        )

    def _products(
        self, sums: Sums, line: Expr, start: Expr, shifts: Sequence[int], mask: int, add: Callable[..., Expr]
    ) -> Code:
        """For four words and each of `shifts`: `sum = add(sum, word >> shift & mask, activations)`."""
        block, per_word = self.block, 8 // self.block.bits
        row = ir.buffer("row", (VECTORS,), vector_type("uint32", self.lanes))

        def one(n: Expr, shift: int) -> Code:
            def weights(j: Expr) -> Expr:
                word = block.word(start + n, j)
                return word >> constant_like(word, shift) & constant_like(word, mask)

            def activations(i: Expr) -> Expr:
                cell = (start + n) * per_word + shift // block.bits
                return broadcast(self.bytes[(line + i) * (DEPTH // 4) + cell], self.lanes)

            return (
                ir.unrolled(VECTORS, lambda j: ir.assign(row[j], weights(j))),
                sums.each(lambda i, j, total: ir.assign(total, add(total, row[j], activations(i)))),
            )

        return tirx.AllocBuffer(row), ir.unrolled(4, lambda n: [one(n, shift) for shift in shifts])

    def _add_with_vnni(self, sums: Sums, line: Expr, start: Expr) -> Code:
        shifts, mask = ((0, 4), 0x0F0F0F0F) if self.block.bits == 4 else ((0,), 0xFFFFFFFF)
        return self._products(sums, line, start, shifts, mask, add_quad_products)

    def _add_in_halves(self, sums: Sums, line: Expr, start: Expr) -> Code:
        """Sixteen products with nibbles fit an int16. A byte's would not, so it counts as two nibbles."""
        factors = {1: (0, 4)} if self.block.bits == 4 else {1: (0,), 16: (4,)}
        code: list[Code] = []
        for factor, shifts in factors.items():
            short = Sums(sums.height, VECTORS, "int16", 2 * self.lanes)
            factor_in_lanes = broadcast(ir.cast("int16", factor), 2 * self.lanes)
            code += [
                short.declare(),
                self._products(short, line, start, shifts, 0x0F0F0F0F, _add_byte_pairs),
                sums.each(
                    lambda i, j, total: ir.assign(
                        total, add_pair_products(total, short.at(i, j), factor_in_lanes)
                    )
                ),
            ]
        return code


def _add_byte_pairs(total: Expr, unsigned: Expr, signed: Expr) -> Expr:
    return total + multiply_byte_pairs(unsigned, signed)
