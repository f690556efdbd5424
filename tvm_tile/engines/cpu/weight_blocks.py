"""Unpack a block of quantised weights, with vectors across its rows, so that a vector shares its depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import LoadStep
from tvm_tile.ops import arguments
from tvm_tile.tile.packed_weights import DEPTH, locate

from .interior import units_in, with_interior
from .live_extents import LiveExtents
from .llvm import opaque, rolled
from .memory import Memory
from .quantized_operands import VECTORS
from .vector.narrow_floats import rounded
from .vector.operators import CodeWriter, as_type, constant_like
from .vector.transposition import transposed
from .vector.vectorizer import Vectorizer
from .vector.vectors import broadcast, vector_type

_BYTES_AHEAD = 4096
_EXPONENT = 0x7F800000


@dataclass(frozen=True)
class Field:
    """One weight of a word."""

    shift: int
    k: int
    """Its depth, from that of the word's first weight."""


class WeightBlock:
    """A few vectors' worth of rows at a time: their words, transposed, and their scales."""

    def __init__(self, memory: Memory, step: LoadStep) -> None:
        self.memory, self.step, self.args = memory, step, arguments(step.value)
        self.bits, self.group, self.lanes = self.args.bits, self.args.group, memory.arrangement.lanes
        self.span = 128 // self.bits
        """Four words hold this many neighbouring weights between them."""
        places = [(k, *locate(k, self.bits)) for k in range(self.span)]
        self.fields = [Field(shift + 16 * half, k) for k, word, shift, half in places if word == 0]
        self._words = ir.buffer("words", (4 * self.bits * VECTORS,), vector_type("uint32", self.lanes))
        self._scales = ir.buffer(
            "scales", (DEPTH // self.group * VECTORS,), vector_type("float32", self.lanes)
        )

    def word(self, n: Expr, vector: Expr) -> Expr:
        return self._words[n * VECTORS + vector]

    def scale(self, group: Expr, vector: Expr) -> Expr:
        return self._scales[group * VECTORS + vector]

    def depth_of(self, word: Expr) -> Expr:
        """That of a word's first weight."""
        return (word >> 2) * self.span + (word & 3) * 2

    def each_band(self, rows: Expr, body: Callable[[Expr], Code]) -> Code:
        """`body(first)` for each band of rows, once its words and its scales are at hand."""

        def band(n: Expr) -> Code:
            first = n * (VECTORS * self.lanes)
            buffers = tirx.AllocBuffer(self._words), tirx.AllocBuffer(self._scales)
            words = self._load(self.args.word, 4 * self.bits, first, self._load_words)
            scales = self._load(self.args.scale, DEPTH // self.group, first, self._load_scales)
            return buffers, words, scales, body(first)

        return rolled(units_in(rows, VECTORS * self.lanes), band, "band")

    def _load(self, value: Expr, columns: int, first: Expr, load: Callable[[LoadStep, Expr], Code]) -> Code:
        step = replace(self.step, value=value, shape=(self.step.shape[0], columns))
        reach = [first + VECTORS * self.lanes, ir.i32(columns)]
        return with_interior(self.memory, [step], reach, lambda steps: load(steps[0], first))

    def _load_words(self, step: LoadStep, first: Expr) -> Code:
        lanes, per_row = self.lanes, 4 * self.bits // self.lanes

        def square(vector: Expr, n: Expr) -> Code:
            rows = ir.buffer("rows", (lanes,), vector_type("uint32", lanes))

            def fetch(r: Expr) -> Code:
                row, start = ir.Var("row", "int32"), ir.Var("start", "int32")
                out = Vectorizer(self.memory, start, lanes)
                out.ahead = row, _BYTES_AHEAD // (16 * self.bits)
                words = out.vector(step.at(step.value, row, start))
                bound = tirx.Bind(row, first + vector * lanes + r), tirx.Bind(start, n * lanes)
                return bound, out.code, ir.assign(rows[r], words)

            code: list[Code] = [tirx.AllocBuffer(rows), ir.loop(lanes, fetch)]
            columns = transposed(code, [rows[r] for r in range(lanes)])
            return code, [ir.assign(self.word(n * lanes + c, vector), each) for c, each in enumerate(columns)]

        return rolled(
            VECTORS, lambda vector: rolled(per_row, lambda n: square(vector, n), "square"), "vector"
        )

    def _load_scales(self, step: LoadStep, first: Expr) -> Code:
        def fetch(group: Expr, vector: Expr) -> Code:
            start = ir.Var("start", "int32")
            out = Vectorizer(self.memory, start, self.lanes)
            out.ahead = start, 4 * VECTORS * self.lanes
            scales = out.vector(step.at(step.value, start, group))
            return (
                tirx.Bind(start, first + vector * self.lanes),
                out.code,
                ir.assign(self.scale(group, vector), scales),
            )

        return ir.loop(step.shape[1], lambda group: ir.loop(VECTORS, lambda vector: fetch(group, vector)))

    def each_group(self, body: Callable[[Expr, Expr, int, Sequence[Field]], Code]) -> Code:
        """`body(group, first word, count of words, fields)` for the weights that share each scale."""
        sharing, words = max(self.span // self.group, 1), 4 * max(self.group // self.span, 1)

        def some_words(n: Expr) -> Code:
            return [
                body(
                    n * sharing + part,
                    n * words,
                    words,
                    [f for f in self.fields if f.k // self.group == part],
                )
                for part in range(sharing)
            ]

        return rolled(4 * self.bits // words, some_words, "group")

    def integers(self, out: CodeWriter, word: Expr) -> Callable[[Field], Expr]:
        """What gives a word's signed integers as floats, in two instructions each.

        One mask keeps a field where it lies in the mantissa, and picks the exponent that makes its unit 1.
        """
        ones = broadcast(ir.u32(opaque(_EXPONENT)), self.lanes)
        halves = out.let(word | ones), out.let(word >> constant_like(word, 16) | ones)

        def integer(field: Field) -> Expr:
            half, shift = divmod(field.shift, 16)
            mask = 127 + 23 - shift << 23 | 2**self.bits - 1 << shift
            biased = as_type("float32", halves[half] & constant_like(word, mask))
            return biased - constant_like(biased, 2.0 ** (23 - shift) + 2 ** (self.bits - 1))

        return integer


def unpack(memory: Memory, live: LiveExtents, step: LoadStep) -> Code:
    """Give a tile of weights its elements."""
    block, (name,) = WeightBlock(memory, step), step.writes
    in_pairs = memory.arrangement.tiles[name].shares_cells

    def one_word(first: Expr, vector: Expr, group: Expr, n: Expr, fields: Sequence[Field]) -> Code:
        out, row = CodeWriter(memory.arrangement.isa), first + vector * block.lanes
        integer = block.integers(out, block.word(n, vector))
        scale, dtype = block.scale(group, vector), ir.dtype_of(step.tile)
        weights = {each.k: out.let(rounded(out, dtype, out.let(integer(each) * scale))) for each in fields}
        for k, weight in weights.items():
            if not in_pairs:
                out.code.append(memory.write(name, (row, block.depth_of(n) + k), weight))
            elif k % 2 == 0:
                low, high = as_type("uint32", weight), as_type("uint32", weights[k + 1])
                cells = low >> constant_like(low, 16) | high
                out.code.append(memory.write(name, (row, block.depth_of(n) + k >> 1), cells))
        return out.code

    def band(first: Expr) -> Code:
        def group(index: Expr, start: Expr, count: int, fields: Sequence[Field]) -> Code:
            def word(n: Expr) -> Code:
                return ir.unrolled(VECTORS, lambda vector: one_word(first, vector, index, start + n, fields))

            return rolled(count, word, "word")

        return block.each_group(group)

    return block.each_band(live.count(name, 0), band)
