"""Weights of 4 or 8 bits in 32-bit words, and the op that gives one of them as a float.

A column's weights are packed in blocks of `DEPTH`. Each word holds only weights that one GPU thread
multiplies, in pairs that lie 16 bits apart, so one instruction moves a pair into the halves of a register.
An integer is stored plus half of its range, and a float8, which is never NaN, as it is.
"""

from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import arguments, op_attr

from .primitives import accumulator_dtype, pure

DEPTH = 128
PANEL = 32
"""For the CPU, `tt.prepack` interleaves the words of this many columns, so that a vector shares its depth."""
FLOAT8 = "float8_e4m3fn"


def locate(k: Any, bits: int) -> tuple[Any, Any, Any]:
    """Where the `k`th weight of a block's column is: its word, its shift, and its half of that word."""
    pairs = 16 // bits
    return k // (8 * pairs) * 4 + k // 2 % 4, k // 8 % pairs * bits, k % 2


def in_panels(length: int) -> bool:
    """Whether words whose last axis is so long have a row for each panel, and not for each column."""
    return length >= PANEL * 16


def bits_of(length: int) -> int:
    """Of the weights in words whose last axis is so long."""
    return length // 4 // (PANEL if in_panels(length) else 1)


def unpack(value: Expr) -> Expr:
    args = arguments(value)
    field = args.word >> ir.u32(args.half * 16) & ir.u32(2**args.bits - 1)
    wide = accumulator_dtype(args.dtype)
    if args.float8:
        weight = ir.cast(wide, tirx.reinterpret(FLOAT8, ir.cast("uint8", field)))
    else:
        # As the low bits of 2 ** 23, an integer becomes a float without the slow conversion unit.
        biased = tirx.reinterpret("float32", field | ir.u32(0x4B000000))
        weight = ir.cast(wide, biased - ir.cast("float32", 2**23 + 2 ** (args.bits - 1)))
    if not ir.is_zero(args.zero):
        weight -= ir.cast(wide, args.zero)
    return ir.cast(args.dtype, weight * ir.cast(wide, args.scale))


DEQUANTIZE = (
    pure(
        "tt.dequantize", "The weight in the lowest bits of a word's half, less its zero point, times a scale."
    )
    .arg("scale")
    .arg("zero")
    .arg("word", dtype="uint32")
    .arg("half", dtype="int32")
    .option("bits", int)
    .option("float8", bool)
    .option("dtype", str)
    .returns(lambda args: args.dtype)
    .set_attr(op_attr.FLowerIntrinsic("default"), unpack)
    .op()
)
