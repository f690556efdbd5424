"""Integers in a kernel that is written in plain Python: variables, division, and the order of blocks."""

from collections.abc import Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.tile.snapshots import new_scalar

from . import operands as op


def variable(name: str) -> Expr:
    """An int32 that starts at 0, and that `assign` may change."""
    return new_scalar(name, ir.i32(0))


def assign(scalar: Expr, value: Expr) -> None:
    ir.builder.buffer_store(scalar.source, ir.i32(value), [0])


def clamp(value: Expr, low: Expr, high: Expr) -> Expr:
    """An entry of a caller's array as an int32 from `low` to `high`. An unused one may be anything."""
    dtype = ir.dtype_of(value)
    return ir.i32(tirx.max(tirx.min(value, ir.cast(dtype, high)), ir.cast(dtype, low)))


def quotient(a: Expr, b: Expr) -> Expr:
    """`a // b` for numbers that are not negative. Unsigned division is the cheaper.

    If the host knows `b`, a `Divisor` is cheaper still, for two more parameters of the kernel.
    """
    return ir.i32(tirx.truncdiv(ir.u32(a), ir.u32(b)))


def remainder(a: Expr, b: Expr) -> Expr:
    return ir.i32(tirx.truncmod(ir.u32(a), ir.u32(b)))


def unravel(index: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The coordinates of the `index`th element of an array of this shape."""
    index, inner = tt.scalar(index, "index"), []
    for extent in shape[:0:-1]:
        outer = tt.scalar(quotient(index, extent), "outer")
        inner.append(tt.scalar(index - outer * extent, "inner"))
        index = outer
    return [index, *inner[::-1]]


def in_groups(index: Expr, outer: Expr, inner: Expr, group: Expr) -> tuple[Expr, Expr]:
    """The `index`th cell of an outer by inner grid, taken `group` outer lines at a time, across them first.

    Blocks that run together then share their inputs in the L2 cache.
    """
    index, size = ir.u32(index), ir.u32(group * inner)
    first = tt.scalar(quotient(index, size) * group, "first")
    lines = tt.scalar(ir.u32(tirx.min(outer - first, group)), "lines")
    within = tt.scalar(tirx.truncmod(index, size), "within")
    line = tt.scalar(first + remainder(within, lines), "line")
    return line, tt.scalar(quotient(within, lines), "within_line")


class Divisor:
    """A count that divides by a multiplication and a shift, where a GPU would take some 25 instructions.

    Make it outside `tt.grid`, so that the host works those out. A count of 0 is taken as 1.
    """

    def __init__(self, value: Expr) -> None:
        known = ir.constant(value)
        self.value = tt.scalar(tirx.max(ir.i32(value), 1), "divisor") if known is None else max(known, 1)
        self._factor: Expr = None
        if known is None:
            # Rounded up to 32 bits, the reciprocal is exact for every dividend under 2^31.
            bits = 63 - ir.i32(tirx.clz(ir.cast("uint64", ir.i64(self.value) * 2 - 1)))  # log2, rounded up.
            self._shift = tt.scalar(31 + bits, "shift")
            reciprocal = op.ceildiv(ir.i64(1) << ir.i64(self._shift), ir.i64(self.value))
            self._factor = tt.scalar(ir.u32(reciprocal), "factor")

    def quotient(self, dividend: Expr) -> Expr:
        """For a dividend that is not negative."""
        if self._factor is None:
            return tirx.truncdiv(ir.i32(dividend), self.value)
        product = ir.cast("uint64", ir.u32(dividend)) * ir.cast("uint64", self._factor)
        return ir.i32(product >> ir.cast("uint64", self._shift))

    def remainder(self, dividend: Expr) -> Expr:
        return dividend - self.quotient(dividend) * self.value

    def split(self, dividend: Expr) -> tuple[Expr, Expr]:
        """The quotient and the remainder, as scalars."""
        if ir.constant(self.value) == 1:
            return dividend, ir.i32(0)
        quotient = tt.scalar(self.quotient(dividend), "quotient")
        return quotient, tt.scalar(dividend - quotient * self.value, "remainder")
