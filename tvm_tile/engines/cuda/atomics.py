"""Merge values from registers into global memory atomically, in the widest instructions that there are."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import HALVES
from tvm_tile.engines.instructions import ptx, view
from tvm_tile.engines.swaps import merge_by_swaps
from tvm_tile.ir import Code, Expr
from tvm_tile.tile.merging import MERGES, Combine

_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int32": "s32",
    "uint32": "u32",
    "int64": "s64",
    "uint64": "u64",
}


def has_instruction(combine: Combine, dtype: str, capability: int) -> bool:
    """The few instructions for the maximum or the minimum of floats would drop a NaN."""
    if "int" in dtype:
        return True
    return combine == "add" and (dtype != "bfloat16" or capability >= 90)


def merge_run(
    target: Expr, count: int, value: Callable[[Expr], Expr], combine: Combine, capability: int
) -> Code:
    """Merge `value(0)` to `value(count - 1)` into an aligned run of at most 16 bytes from `target` on."""
    dtype = ir.dtype_of(target)
    values = ir.buffer("values", (count,), dtype, data_alignment=16)
    run = ir.buffer("run", (count,), dtype, "global")
    code = [
        tirx.AllocBuffer(values),
        ir.unrolled(count, lambda e: ir.assign(values[e], value(e))),
        view(run, tirx.address_of(target)),
    ]
    if not has_instruction(combine, dtype, capability):
        return code, ir.unrolled(count, lambda e: _by_swaps(run[e], values[e], combine))

    name, operands, per_operand = _TYPES[dtype], values, 1
    if dtype in HALVES:
        per_operand = min(count, 2)
        name = f"{name}x2" if per_operand == 2 else name
        operands = ir.buffer("words", (count // per_operand,), f"uint{16 * per_operand}")
    elif (combine, dtype) == ("add", "int64"):
        name, operands = "u64", ir.buffer("words", (count,), "uint64")  # There is no add.s64.
    if operands is not values:
        code.append(view(operands, tirx.address_of(values[0])))
    has_vectors = capability >= 90 and dtype in ("float32", *HALVES)
    width = count // per_operand if has_vectors else 1
    subnormals = ".noftz" if dtype in HALVES else ""
    vector = f".v{width}" if width > 1 else ""
    instruction = f"red.relaxed.gpu.global.{combine}{subnormals}{vector}.{name}"
    for first in range(0, count // per_operand, width):
        address = tirx.address_of(run[first * per_operand])
        code.append(ptx(instruction, address, *(operands[first + n] for n in range(width))))
    return code


def _by_swaps(target: Expr, value: Expr, combine: Combine) -> Code:
    dtype, address = ir.dtype_of(target), tirx.address_of(target)
    size = 8 * ir.itemsize(dtype)
    bits = f"uint{size}"

    def merge(new: Expr, old: Expr) -> Code:
        return ir.assign(new, tirx.reinterpret(bits, MERGES[combine](tirx.reinterpret(dtype, old), value)))

    return merge_by_swaps(
        bits,
        read=lambda old: ptx(f"ld.relaxed.gpu.global.b{size}", old, address),
        merge=merge,
        swap=lambda found, old, new: ptx(f"atom.relaxed.gpu.global.cas.b{size}", found, address, old, new),
    )
