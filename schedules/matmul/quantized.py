"""How a kernel loads and unpacks weights of 4 or 8 bits, with a scale for each group.

Weights of shape (K, N) are int32 words of shape (K / 128, N, 4 * bits), so the words that a block needs for
one step are contiguous. `tile/packed_weights.py` has the order within them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import arguments, call, op_attr
from tvm_tile.tile.packed_weights import DEPTH, DEQUANTIZE, locate, unpack

from .kernel import Corner, Shape


def check_group(group: Any) -> None:
    is_count = type(group) is int and group > 0
    if group is not None and not (is_count and (group in (16, 32, 64) or group % DEPTH == 0)):
        raise ValueError(f"group must be 16, 32, 64, a multiple of {DEPTH} or None, not {group!r}")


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


def _unpack_in_pairs(value: Expr) -> Expr:
    args, dtype = arguments(value), ir.dtype_of(value)
    if dtype not in _HALVES:
        return unpack(value)
    (name, mantissa, one, large), middle = _HALVES[dtype], 2 ** (args.bits - 1)
    if args.bits <= mantissa:
        biased, bias = _masked(args.word, 2 * middle - 1, large), _twice(_NEGATIVE | large | middle)
    else:
        # The top bit of 8 does not fit a bfloat16's mantissa. It chooses between a bias of -128 and of -256.
        biased = _masked(args.word, middle - 1, large)
        bias = _masked(args.word, middle, _NEGATIVE | large | middle)
    weights = _fma(name, biased, _twice(one), bias)
    scaled = _fma(name, weights, _twice(tirx.reinterpret("uint16", args.scale)), _twice(_NEGATIVE))
    # ptxas sees that halves which were split this way are joined again, and does neither.
    half = ir.builder.cuda.func_call(
        "tt_half_of", scaled, args.half, source_code=_HALF_OF, return_type="uint16"
    )
    return tirx.reinterpret(dtype, half)


op_attr.FLowerIntrinsic("cuda").set(DEQUANTIZE, _unpack_in_pairs)


@dataclass(frozen=True)
class Weights:
    """The transpose of quantised weights, as a product's left operand, which can stay in registers."""

    packed: Buffer
    scales: Buffer
    group: int | None

    def query(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Query:
        (row, start), rows, bits = corner, shape[0], int(self.packed.shape[-1]) // 4
        group = min(self.group or DEPTH, DEPTH)
        first = ir.simplify(start // self.group) if self.group else 0
        block = ir.simplify(start // DEPTH)
        own = outer if len(self.packed.shape) > 3 else ()  # A stack has a matrix for each of the batch.
        words = tt.Staged(tt.Strided(self.packed, (*own, block, row, 0), (rows, 4 * bits)), name="words")
        scales = tt.Staged(tt.Strided(self.scales, (*own, first, row), (DEPTH // group, rows)), name="scales")

        def weight(i: Expr, k: Expr) -> Expr:
            word, shift, half = locate(k, bits)
            return call(
                DEQUANTIZE, scales[k // group, i], ir.u32(words[i, word]) >> ir.u32(shift), half, bits
            )

        return tt.Query(shape, weight, name="weights")
