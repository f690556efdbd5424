"""Logic, shifts and bit fields."""

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.scalar_types import Array, bits_of

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
# For each `prmt` mode and each value of the selector's low two bits, the generic selector that does the same.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


def _amount(count: Array, like: Array) -> Array:
    """A shift count in the type of what is shifted. NumPy shifts everything out, as PTX does."""
    return np.minimum(count, 64).astype(like.dtype)


def _low_bits(count: Array, like: Array) -> Array:
    return np.asarray(~(~np.zeros(1, like.dtype) << _amount(count, like)))


def _joined(low: Array, high: Array) -> Array:
    return np.asarray(high.astype(np.uint64) << 32 | low)


def _bit_length(values: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        values = values | values >> shift
    return np.asarray(np.bitwise_count(values), np.uint32)


@handles(*_LOGIC)
def logic(d: Decoder) -> Run:
    return d.compute(_LOGIC[d.name], *[d.type()] * 2)


@handles("not")
def invert(d: Decoder) -> Run:
    return d.compute(np.invert, d.type())


@handles("cnot")
def logical_not(d: Decoder) -> Run:
    return d.compute(lambda a: (a == 0).astype(a.dtype), d.type())


@handles("lop3")
def truth_table(d: Decoder) -> Run:
    table, type_ = d.integer(d.operands[4]), d.type()

    def result(a: Array, b: Array, c: Array) -> Array:
        total = np.zeros(1, np.uint32)
        for row in range(8):
            if table >> row & 1:
                total = total | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return total

    return d.apply(result, [d.reader(x, type_) for x in d.operands[1:4]])


@handles("shl", "shr")
def shift(d: Decoder) -> Run:
    operation = np.left_shift if d.name == "shl" else np.right_shift
    return d.compute(lambda a, count: operation(a, _amount(count, a)), d.type(), "u32")


@handles("shf")
def funnel_shift(d: Decoder) -> Run:
    left, wraps, type_ = d.choice("l", "r") == "l", d.choice("wrap", "clamp") == "wrap", d.type()

    def result(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wraps else np.minimum(count, 32)
        return np.asarray(_joined(low, high) >> (32 - count if left else count)).astype(np.uint32)

    return d.compute(result, type_, type_, "u32")


@handles("bfe")
def extract_field(d: Decoder) -> Run:
    def result(a: Array, start: Array, length: Array) -> Array:
        length = length & 255
        shifted, mask = a >> _amount(start & 255, a), _low_bits(length, a)
        if a.dtype.kind == "u":
            return np.asarray(shifted & mask)
        negative = (shifted >> _amount(length - 1, a) & 1 == 1) & (length > 0)
        return np.where(negative, shifted | ~mask, shifted & mask)

    return d.compute(result, d.type(), "u32", "u32")


@handles("bfi")
def insert_field(d: Decoder) -> Run:
    def result(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = _amount(start & 255, base)
        mask = _low_bits(length & 255, base) << start
        return np.asarray(base & ~mask | field << start & mask)

    return d.compute(result, *[d.type()] * 2, "u32", "u32")


@handles("bmsk", "szext")
def mask_or_extend(d: Decoder) -> Run:
    wraps, type_ = d.choice("wrap", "clamp") == "wrap", d.type()

    def limited(count: Array) -> Array:
        return count & 31 if wraps else np.minimum(count, 32)

    def extended(a: Array, width: Array) -> Array:
        unused = _amount(32 - limited(width), a)
        return np.asarray(a << unused >> unused)

    if d.name == "szext":
        return d.compute(extended, type_, "u32")
    return d.compute(lambda start, width: _low_bits(limited(width), start) << limited(start), type_, type_)


@handles("popc")
def count_ones(d: Decoder) -> Run:
    return d.compute(lambda a: np.bitwise_count(a).astype(np.uint32), d.type())


@handles("clz")
def count_leading_zeros(d: Decoder) -> Run:
    return d.compute(lambda a: 8 * a.itemsize - _bit_length(a), d.type())


@handles("bfind")
def find_top_bit(d: Decoder) -> Run:
    as_shift = d.flag("shiftamt")

    def result(a: Array) -> Array:
        length = _bit_length(bits_of(np.where(a < 0, ~a, a)))
        return np.where(as_shift & (length > 0), 8 * a.itemsize - length, length - 1)

    return d.compute(result, d.type())


@handles("brev")
def reverse(d: Decoder) -> Run:
    return d.compute(lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype), d.type())


@handles("prmt")
def permute(d: Decoder) -> Run:
    mode, type_ = d.option(*_PERMUTE_MODES), d.type()

    def result(low: Array, high: Array, selector: Array) -> Array:
        if mode:
            selector = np.array(_PERMUTE_MODES[mode], np.uint32)[selector & 3]
        source = _joined(low, high)
        total: Array = np.zeros(1, np.uint32)
        for index in range(4):
            nibble = selector >> 4 * index
            byte = (source >> 8 * (nibble & 7)).astype(np.uint32) & 255
            if (nibble & 8).any():
                byte = np.where(nibble & 8, (byte >> 7) * 255, byte)
            total = total | byte << 8 * index
        return total

    return d.compute(result, type_, type_, type_)
