"""A tile of sums in vector registers, and the loops that cover a product with such tiles."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr

from .isa import Isa
from .llvm import rolled
from .vector.vectors import broadcast, vector_type

OFFSETS = 0x80808080
"""Flipping these bits adds 128 to each of four signed bytes, which makes them unsigned."""

EachSum = Callable[[Expr, Expr, Expr], Code]
"""Code for one sum of a register tile, from its row, its column and the sum itself."""


def panel_vectors(isa: Isa, vectors: int) -> int:
    """How many vectors wide a register tile is, in a product that is `vectors` wide."""
    return min(isa.registers // 8, 1 << vectors.bit_length() - 1)


def strip_height(isa: Isa, width: int) -> int:
    """How many lines high a register tile of `width` vectors is. The other registers hold its factors."""
    return min(8, isa.registers * 3 // 4 // width)


class Sums:
    """A register tile. Its loops are unrolled, so that LLVM keeps each sum in a register."""

    def __init__(self, height: int, width: int, dtype: str, lanes: int) -> None:
        self.height, self.width = height, width
        self._zero = broadcast(ir.cast(dtype, 0), lanes)
        self._buffer = ir.buffer("sums", (height * width,), vector_type(dtype, lanes))

    def at(self, i: Expr, j: Expr) -> Expr:
        return self._buffer[i * self.width + j]

    def each(self, body: EachSum) -> Code:
        return ir.unrolled(
            self.height, lambda i: ir.unrolled(self.width, lambda j: body(i, j, self.at(i, j)))
        )

    def declare(self) -> Code:
        """The sums start from zero."""
        return tirx.AllocBuffer(self._buffer), self.each(lambda i, j, total: ir.assign(total, self._zero))


def strips(count: Expr, sizes: Sequence[int], body: Callable[[Expr, int], Code]) -> Code:
    """Cover `count` with strips of each size in turn, by `body(start, size)`. The last size is 1."""
    code: list[Code] = []
    done = ir.i32(0)
    for size in dict.fromkeys(sizes):
        number = tirx.truncdiv(count - done, size)
        if not ir.is_zero(number):
            code.append(rolled(number, lambda n: body(done + n * size, size), "strip"))
        done = done + number * size
    return code


def halving(largest: int) -> list[int]:
    """`largest`, and the powers of two below it."""
    return [largest, *(size for size in (4, 2, 1) if size < largest)]


def pieces(start: Expr, count: Expr, most: Expr, body: Callable[[Expr, Expr], Code]) -> Code:
    """`body(start, count)` for the pieces of a range, each `most` long but for the last. Never none."""
    number = tirx.max(tirx.truncdiv(count + (most - 1), most), 1)
    return rolled(number, lambda n: body(start + n * most, tirx.min(count - n * most, most)), "piece")
