"""Weights of 4 or 8 bits in int32 words, and the op that gives one of them as a float.

A column's weights are packed in blocks of `DEPTH`. Each word holds only weights that one GPU thread
multiplies, in pairs that lie 16 bits apart, so one instruction moves a pair into the halves of a register.
"""

from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import arguments, op_attr

from .primitives import pure

DEPTH = 128


def locate(k: Any, bits: int) -> tuple[Any, Any, Any]:
    """Where the `k`th weight of a block's column is: its word, its shift, and its half of that word."""
    pairs = 16 // bits
    return k // (8 * pairs) * 4 + k // 2 % 4, k // 8 % pairs * bits, k % 2


def unpack(value: Expr) -> Expr:
    args, dtype = arguments(value), ir.dtype_of(value)
    field = args.word >> ir.u32(args.half * 16) & ir.u32(2**args.bits - 1)
    # As the low bits of 2 ** 23, an integer becomes a float without the slow conversion unit.
    biased = tirx.reinterpret("float32", field | ir.u32(0x4B000000))
    wide = "float64" if dtype == "float64" else "float32"
    weight = ir.cast(wide, biased - ir.cast("float32", 2**23 + 2 ** (args.bits - 1)))
    return ir.cast(dtype, weight * ir.cast(wide, args.scale))


DEQUANTIZE = (
    pure(
        "tt.dequantize", "The weight in the lowest bits of one half of a word, less its bias, times a scale."
    )
    .arg("scale")
    .arg("word", dtype="uint32")
    .arg("half", dtype="int32")
    .option("bits", int)
    .set_attr(op_attr.FLowerIntrinsic("default"), unpack)
    .op()
)
