"""How a kernel loads and unpacks weights of 4 or 8 bits, with a scale for each group.

Weights of shape (K, N) are words of shape (K / 128, N, 4 * bits), so the words that a block needs for one
step are contiguous. `tile/packed_weights.py` has the order within them. In panels, for the CPU, they
are (K / 128, N / 32, 4 * bits * 32), with the 32 columns side by side.

The two arrays say their own format, so that no caller can pass on the one without the other: int32 words hold
integers and uint32 words float8, and scales of shape (2, groups, N) end with the zero points.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines import Unsupported
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import Arguments, arguments, call, op_attr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.views import View
from tvm_tile.tile.packed_weights import DEPTH, DEQUANTIZE, PANEL, bits_of, in_panels, locate, unpack
from tvm_tile.tile.primitives import accumulator_dtype

from .kernel import Corner, Shape

FLOAT8_WORDS = "uint32"
WORDS = "int32", FLOAT8_WORDS


def check_group(group: Any) -> None:
    is_count = type(group) is int and group > 0
    if group is not None and not (is_count and (group in (16, 32, 64) or group % DEPTH == 0)):
        raise ValueError(f"group must be 16, 32, 64, a multiple of {DEPTH} or None, not {group!r}")


def scales_rule(packed: View, scales: View, depth: Expr, group: int | None) -> op.Rule:
    *stack, _, lines, length = op.shape_of(packed)
    columns = op.shape_of(scales)[-1] if scales.ndim and in_panels(ir.constant(length) or 0) else lines
    halves = [2] if scales.ndim == packed.ndim else []
    wanted = [*stack, *halves, op.ceildiv(depth, group) if group else 1, columns]
    return op.equal(op.shape_of(scales), wanted), "scales must have a row for each group, and W's columns"


def check_format(dtype: str, packed: View, scales: View, precision: str) -> None:
    """Refuse weights that activations of `dtype` cannot be multiplied by."""
    if packed.dtype != FLOAT8_WORDS:
        if dtype != scales.dtype:
            raise TypeError(f"A and the weights' scales must have one dtype, not {dtype} and {scales.dtype}")
    elif bits_of(ir.constant(packed.shape[-1]) or 0) != 8 or scales.ndim == packed.ndim:
        raise ValueError(f"{FLOAT8_WORDS} words hold float8 weights, which have 8 bits and no zero points")
    elif precision == "int8":
        raise ValueError("precision='int8' needs integer weights, and these are float8")


# For each 16-bit float: its name in PTX, its mantissa's length, and the bits of 1 and of 2 ** that length.
_HALVES = {"float16": ("f16x2", 10, 0x3C00, 0x6400), "bfloat16": ("bf16x2", 7, 0x3F80, 0x4300)}
_NEGATIVE = 0x8000
# TVM's own instructions are statements. These are expressions, so both weights of a pair share them.
_TERNARY = (
    "__forceinline__ __device__ unsigned {0}(unsigned a, unsigned b, unsigned c) "
    '{{ asm("{1};" : "=r"(a) : "r"(a), "r"(b), "r"(c)); return a; }}\n'
)
_HALF_OF = (
    "__forceinline__ __device__ unsigned short tt_half_of(unsigned a, int n) { unsigned short h[2]; "
    'asm("mov.b32 {%0, %1}, %2;" : "=h"(h[0]), "=h"(h[1]) : "r"(a)); return n ? h[1] : h[0]; }\n'
)
# sm_75 has no bfloat16 arithmetic. Our results are exact in float32, so they are still rounded only once.
_BFLOAT16_FMA = """__forceinline__ __device__ unsigned tt_fma_bf16x2(unsigned a, unsigned b, unsigned c) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  return a;
#else
  auto wide = [](unsigned& pair) { return __bfloat1622float2((__nv_bfloat162&)pair); };
  float2 x = wide(a), y = wide(b), z = wide(c);
  __nv_bfloat162 sum = __floats2bfloat162_rn(fmaf(x.x, y.x, z.x), fmaf(x.y, y.y, z.y));
  return (unsigned&)sum;
#endif
}
"""


def _fma(name: str, *operands: Expr) -> Expr:
    if name == "f16x2":
        return _ternary("fma.rn.f16x2", *operands)
    return ir.builder.cuda.func_call(
        "tt_fma_bf16x2", *operands, source_code=_BFLOAT16_FMA, return_type="uint32"
    )


def _ternary(instruction: str, *operands: Expr, more: str = "") -> Expr:
    name = "tt_" + ir.identifier(instruction)
    source = _TERNARY.format(name, f"{instruction} %0, %1, %2, %3{more}")
    return ir.builder.cuda.func_call(name, *operands, source_code=source, return_type="uint32")


def _twice(bits: Expr) -> Expr:
    return ir.u32(bits * 0x10001) if isinstance(bits, int) else ir.u32(bits) * ir.u32(0x10001)


def _masked(word: Expr, mask: int, bits: int) -> Expr:
    """`word & mask ^ bits` in both halves, which takes one instruction."""
    return _ternary("lop3.b32", word, _twice(mask), _twice(bits), more=", 0x6A")


def _half_of(pair: Expr, half: Expr, dtype: str) -> Expr:
    """ptxas sees that halves which were split this way are joined again, and does neither."""
    bits = ir.builder.cuda.func_call("tt_half_of", pair, half, source_code=_HALF_OF, return_type="uint16")
    return tirx.reinterpret(dtype, bits)


def _unpack_float8(args: Arguments) -> Expr:
    """With its bits in a float16's places, a float8 is 256 times too small, subnormal or not."""
    magnitudes = args.word << ir.u32(7) & _twice(0x3F80)
    pair = magnitudes | args.word << ir.u32(8) & _twice(_NEGATIVE)
    wide = accumulator_dtype(args.dtype)
    weight = ir.cast(wide, _half_of(pair, args.half, "float16"))
    return ir.cast(args.dtype, weight * (ir.cast(wide, args.scale) * ir.cast(wide, 256)))


def _unpack_in_pairs(value: Expr) -> Expr:
    args, dtype = arguments(value), ir.dtype_of(value)
    if args.float8:
        return _unpack_float8(args)
    if dtype not in _HALVES:
        return unpack(value)
    (name, mantissa, one, large), middle = _HALVES[dtype], 2 ** (args.bits - 1)
    if args.bits <= mantissa:
        biased, bias = _masked(args.word, 2 * middle - 1, large), _twice(_NEGATIVE | large | middle)
    else:
        # The top bit of 8 does not fit a bfloat16's mantissa. It chooses between a bias of -128 and of -256.
        biased = _masked(args.word, middle - 1, large)
        bias = _masked(args.word, middle, _NEGATIVE | large | middle)

    def less_zero(pair: Expr) -> Expr:
        if ir.is_zero(args.zero):
            return pair
        return _fma(name, _twice(tirx.reinterpret("uint16", args.zero)), _twice(_NEGATIVE | one), pair)

    # All these sums are exact. A constant bias meets the zero point once for a whole group.
    if args.bits <= mantissa:
        weights = _fma(name, biased, _twice(one), less_zero(bias))
    else:
        weights = less_zero(_fma(name, biased, _twice(one), bias))
    scaled = _fma(name, weights, _twice(tirx.reinterpret("uint16", args.scale)), _twice(_NEGATIVE))
    return _half_of(scaled, args.half, dtype)


op_attr.FLowerIntrinsic("cuda").set(DEQUANTIZE, _unpack_in_pairs)


@dataclass(frozen=True)
class Weights:
    """The transpose of quantised weights, as a product's left operand, which can stay in registers."""

    packed: Buffer
    scales: Buffer
    group: int | None
    dtype: str
    """That of the other operand."""

    def query(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Query:
        (row, start), rows, length = corner, shape[0], int(self.packed.shape[-1])
        bits, together = bits_of(length), PANEL if in_panels(length) else 1
        if rows % together:
            raise Unsupported(
                f"a plan for prepacked weights must take a multiple of {PANEL} of their columns"
            )
        group = min(self.group or DEPTH, DEPTH)
        first = ir.simplify(start // self.group) if self.group else 0
        block = ir.simplify(start // DEPTH)
        own = outer if len(self.packed.shape) > 3 else ()  # A stack has a matrix for each of the batch.
        window = tt.Strided(self.packed, (*own, block, row // together, 0), (rows // together, length))
        words = tt.Staged(window, name="words")

        def for_groups(name: str, *half: int) -> tt.Staged:
            window = tt.Strided(self.scales, (*own, *half, first, row), (DEPTH // group, rows))
            return tt.Staged(window, name=name)

        if len(self.scales.shape) == len(self.packed.shape):
            scales, zeros = for_groups("scales", 0), for_groups("zeros", 1)
        else:
            scales, zeros = for_groups("scales"), None
        is_float8 = ir.dtype_of(self.packed) == FLOAT8_WORDS

        def weight(i: Expr, k: Expr) -> Expr:
            word, shift, half = locate(k, bits)
            shifted = ir.u32(words[i // together, word * together + i % together]) >> ir.u32(shift)
            zero = ir.i32(0) if zeros is None else zeros[k // group, i]
            return call(DEQUANTIZE, scales[k // group, i], zero, shifted, half, bits, is_float8, self.dtype)

        return tt.Query(shape, weight, name="weights")
