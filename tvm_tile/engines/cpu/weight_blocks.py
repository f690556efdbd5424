"""Unpack a block of quantised weights, with vectors across its rows, so that a vector shares its depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import UNBOUNDED
from tvm_tile.engines.instructions import view
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import LoadStep
from tvm_tile.ops import arguments
from tvm_tile.tile.packed_weights import DEPTH, PANEL, locate
from tvm_tile.tile.primitives import STRIDED

from .interior import units_in, with_interior
from .live_extents import LiveExtents
from .llvm import opaque, rolled
from .memory import Memory
from .quantized_operands import VECTORS
from .tile_layout import limits_of
from .vector import accesses
from .vector.narrow_floats import rounded
from .vector.operators import CodeWriter, as_type, constant_like
from .vector.transposition import transposed
from .vector.vectorizer import Vectorizer
from .vector.vectors import broadcast, ramp, vector_type

_BYTES_AHEAD = 4096
_EXPONENT = 0x7F800000

ReadWords = Callable[[list[Code], Expr, Expr], Expr]
"""`read(code, row, n)` gives the nth vector of a row's words."""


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
        self.dtype = ir.dtype_of(step.tile)
        self.span = 128 // self.bits
        """Four words hold this many neighbouring weights between them."""
        places = [(k, *locate(k, self.bits)) for k in range(self.span)]
        self.fields = [Field(shift + 16 * half, k) for k, word, shift, half in places if word == 0]
        self.fields.sort(key=lambda field: field.shift)
        self._words = ir.buffer("words", (4 * self.bits * VECTORS,), vector_type("uint32", self.lanes))
        self._panel = ir.buffer("panel", (UNBOUNDED,), "uint32", "global")
        self.has_zeros = not ir.is_zero(self.args.zero)
        self._for_groups = {
            name: ir.buffer(f"{name}s", (DEPTH // self.group * VECTORS,), vector_type("float32", self.lanes))
            for name in (("scale", "zero") if self.has_zeros else ("scale",))
        }

    def word(self, n: Expr, vector: Expr) -> Expr:
        if self.args.in_panels:
            return self._panel[ramp(ir.i64(n * PANEL + vector * self.lanes), self.lanes)]
        return self._words[n * VECTORS + vector]

    def scale(self, group: Expr, vector: Expr) -> Expr:
        return self._for_groups["scale"][group * VECTORS + vector]

    def zero(self, group: Expr, vector: Expr) -> Expr | None:
        return self._for_groups["zero"][group * VECTORS + vector] if self.has_zeros else None

    def depth_of(self, word: Expr) -> Expr:
        """That of a word's first weight."""
        return (word >> 2) * self.span + (word & 3) * 2

    def each_band(self, rows: Expr, body: Callable[[Expr], Code]) -> Code:
        """`body(first)` for each band of rows, once its scales are at hand."""

        def band(n: Expr) -> Code:
            first, code = n * (VECTORS * self.lanes), list[Code]()
            for name, into in self._for_groups.items():
                load = partial(self._load_scales, into)
                code += [
                    tirx.AllocBuffer(into),
                    self._load(self.args[name], DEPTH // self.group, first, load),
                ]
            return code, body(first)

        return rolled(units_in(rows, VECTORS * self.lanes), band, "band")

    def transpose(self, first: Expr) -> Code:
        """Bring a band's words to hand."""
        if self.args.in_panels:
            return self._point_at_panel(first)
        return tirx.AllocBuffer(self._words), self.with_rows(first, lambda read: self._transpose(read, first))

    def _point_at_panel(self, first: Expr) -> Code:
        """The words are read where they lie, or else from a copy."""
        length, out = 4 * self.bits * PANEL, Vectorizer(self.memory)
        step = replace(self.step, value=self.args.word, shape=(self.step.shape[0] // PANEL, length))
        panel, column = out.let(first // PANEL), out.let(first % PANEL)
        copy = ir.buffer("copy", (length,), "uint32")
        pointer, is_readable = tirx.reinterpret("uint64", tirx.address_of(copy[0])), tirx.const(False)
        if (window := _window_of_words(step)) is not None:
            element, inside, _ = window.args
            panels, places = map(out.value, limits_of(inside))
            is_dense = accesses.step(element, step.position[1]) == 1
            is_readable = out.let(tirx.all(panel < panels, places >= length, is_dense))
            there = self.memory.array(element.source)[accesses.offset(out, step.at(element, panel, column))]
            pointer = tirx.Select(is_readable, tirx.reinterpret("uint64", tirx.address_of(there)), pointer)

        def fetch(n: Expr, vector: Expr) -> Code:
            start = ir.Var("start", "int32")
            lanes = Vectorizer(self.memory, start, self.lanes)
            words = lanes.vector(step.at(step.value, panel, start))
            at = n * PANEL + column + vector * self.lanes
            return tirx.Bind(start, at), lanes.code, ir.assign(self.word(n, vector), words)

        copying = rolled(4 * self.bits, lambda n: rolled(VECTORS, partial(fetch, n), "vector"), "word")
        pointing = view(self._panel, tirx.reinterpret("handle", pointer))
        return tirx.AllocBuffer(copy), out.code, pointing, ir.when(is_readable, None, copying)

    def with_rows(self, first: Expr, body: Callable[[ReadWords], Code]) -> Code:
        """`body(read)` for a band, in a version with tests for the array's edge and in one without."""

        def read(step: LoadStep, code: list[Code], row: Expr, vector: Expr) -> Expr:
            line, start = ir.Var("row", "int32"), ir.Var("start", "int32")
            out = Vectorizer(self.memory, start, self.lanes)
            out.ahead = line, _BYTES_AHEAD // (16 * self.bits)
            code += [tirx.Bind(line, row), tirx.Bind(start, ir.i32(vector * self.lanes)), out.code]
            return out.vector(step.at(step.value, line, start))

        return self._load(self.args.word, 4 * self.bits, first, lambda step, _: body(partial(read, step)))

    def _load(self, value: Expr, columns: int, first: Expr, load: Callable[[LoadStep, Expr], Code]) -> Code:
        step = replace(self.step, value=value, shape=(self.step.shape[0], columns))
        reach = [first + VECTORS * self.lanes, ir.i32(columns)]
        return with_interior(self.memory, [step], reach, lambda steps: load(steps[0], first))

    def _transpose(self, read: ReadWords, first: Expr) -> Code:
        lanes, per_row = self.lanes, 4 * self.bits // self.lanes

        def square(vector: Expr, n: Expr) -> Code:
            rows = ir.buffer("rows", (lanes,), vector_type("uint32", lanes))

            def fetch(r: Expr) -> Code:
                code: list[Code] = []
                return code, ir.assign(rows[r], read(code, first + vector * lanes + r, n))

            code: list[Code] = [tirx.AllocBuffer(rows), ir.loop(lanes, fetch)]
            columns = transposed(code, [rows[r] for r in range(lanes)])
            return code, [ir.assign(self.word(n * lanes + c, vector), each) for c, each in enumerate(columns)]

        return rolled(
            VECTORS, lambda vector: rolled(per_row, lambda n: square(vector, n), "square"), "vector"
        )

    def _load_scales(self, into: ir.Buffer, step: LoadStep, first: Expr) -> Code:
        def fetch(group: Expr, vector: Expr) -> Code:
            start = ir.Var("start", "int32")
            out = Vectorizer(self.memory, start, self.lanes)
            out.ahead = start, 4 * VECTORS * self.lanes
            scales = out.vector(step.at(step.value, start, group))
            return (
                tirx.Bind(start, first + vector * self.lanes),
                out.code,
                ir.assign(into[group * VECTORS + vector], scales),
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

    def unscaled(self, out: CodeWriter, word: Expr, zero: Expr | None) -> Callable[[Field], Expr]:
        """What gives a word's weights as floats, before their scale. An integer takes two instructions.

        One mask keeps a field where it lies in the mantissa, and picks the exponent that makes its unit 1.
        """
        if self.args.float8:
            return partial(_float8, out, word)
        ones = broadcast(ir.u32(opaque(_EXPONENT)), self.lanes)

        @cache
        def half(n: int) -> Expr:
            return out.let(word >> constant_like(word, 16 * n) | ones)

        def integer(field: Field) -> Expr:
            n, shift = divmod(field.shift, 16)
            mask = 127 + 23 - shift << 23 | 2**self.bits - 1 << shift
            biased = as_type("float32", half(n) & constant_like(word, mask))
            bias = constant_like(biased, 2.0 ** (23 - shift) + 2 ** (self.bits - 1))
            return biased - (bias if zero is None else bias + zero)

        return integer

    def weight(self, out: CodeWriter, unscaled: Expr, scale: Expr) -> Expr:
        """Rounded to the weights' dtype."""
        exact = out.let(unscaled * scale)
        if self.dtype != "bfloat16" or ir.dtype_of(self.args.scale) != "bfloat16":
            return out.let(rounded(out, self.dtype, exact))
        # A NaN here has no low bits that could carry into its exponent, so it needs no case of its own.
        bits = as_type("uint32", exact)
        is_odd = bits >> constant_like(bits, 16) & constant_like(bits, 1)
        return out.let(
            as_type("float32", bits + constant_like(bits, 0x7FFF) + is_odd & constant_like(bits, 0xFFFF0000))
        )


def _window_of_words(step: LoadStep) -> Expr | None:
    """The `tt.strided` call that a step's value is, if its lines are evenly spaced words of an array."""
    window = step.value.value if isinstance(step.value, tirx.Cast) else step.value
    if not ir.is_call(window, STRIDED) or ir.dtype_of(window) not in ("int32", "uint32"):
        return None
    element, inside, _ = window.args
    if not ir.is_array_read(element) or accesses.step(element, step.position[1]) is None:
        return None
    return window if ir.same(list(inside.args)[::2], list(step.position)) else None


def _float8(out: CodeWriter, word: Expr, field: Field) -> Expr:
    """No step makes a subnormal float32, on which a CPU would stall."""

    def number(value: int) -> Expr:
        return constant_like(word, value)

    top = out.let(word << number(24 - field.shift))
    normal = out.let(as_type("float32", (top >> number(4) & number(0x07F00000)) + number(127 - 7 << 23)))
    # Without its leading 1, a subnormal's value is this, which for any other is the larger.
    subnormal = normal + normal - constant_like(normal, 2.0**-6)
    magnitude = as_type("uint32", tirx.Min(normal, subnormal))
    return as_type("float32", magnitude | top & number(0x80000000))


def unpack(memory: Memory, live: LiveExtents, step: LoadStep) -> Code:
    """Give a tile of weights its elements."""
    block, (name,) = WeightBlock(memory, step), step.writes
    in_pairs = memory.arrangement.tiles[name].shares_cells

    def one_word(first: Expr, vector: Expr, group: Expr, n: Expr, fields: Sequence[Field]) -> Code:
        out, row = CodeWriter(memory.arrangement.isa), first + vector * block.lanes
        unscaled = block.unscaled(out, block.word(n, vector), block.zero(group, vector))
        weights = {each.k: block.weight(out, unscaled(each), block.scale(group, vector)) for each in fields}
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

        return block.transpose(first), block.each_group(group)

    return block.each_band(live.count(name, 0), band)
