"""Make CUDA's arithmetic mean what docs/numbers.md says, where C or TVM's simplifier would differ."""

from typing import Any

import numpy as np
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import FLOAT8, HALVES
from tvm_tile.engines.op_lowering import lowering_of
from tvm_tile.ir import Expr
from tvm_tile.tile import fast
from tvm_tile.tile.integers import ARITHMETIC, COMPARISONS, INTEGER, WRAP
from tvm_tile.tile.numbers import is_real_function, nearest

from . import device_functions as cuda

_SHORT = (*HALVES, *FLOAT8)
_FLOATS = {"float32", "float64", *_SHORT}
_OPERATORS = *ARITHMETIC, tirx.Div, tirx.Mod, tirx.Min, tirx.Max, *COMPARISONS
_BRANCHLESS = {tirx.And: tirx.BitwiseAnd, tirx.Or: tirx.BitwiseOr}


def spell_out(code: Any) -> Any:
    """`code` with its arithmetic as calls of CUDA functions. Short floats are computed with in float32."""
    return ir.rewrite(
        code, (ir.Call, tirx.Cast, tirx.FloatImm, tirx.Select, *_BRANCHLESS, *_OPERATORS), _spelled
    )


def _spelled(node: Expr) -> Expr:
    if isinstance(node, tirx.FloatImm):
        return _constant(ir.dtype_of(node), node.value)
    if isinstance(node, tirx.Cast):
        return _cast(ir.dtype_of(node), node.value)
    if isinstance(node, ir.Call):
        return _call(node)
    if isinstance(node, tirx.Select):
        return _select(node)
    if type(node) in _BRANCHLESS:  # C would branch round a call.
        is_cheap = ir.collect(node.b, ir.Call) and not ir.array_reads(node.b)
        return _BRANCHLESS[type(node)](node.a, node.b) if is_cheap else node
    return _operator(type(node), node.a, node.b) if "float" in ir.dtype_of(node.a) else node


def _select(node: Expr) -> Expr:
    """C would branch round the widening of a 16-bit float, which CUDA's headers write in assembly."""
    sides = [node.true_value, node.false_value]
    widens = any(ir.dtype_of(cast.value) in HALVES for cast in ir.collect(sides, tirx.Cast))
    in_registers = all(load.source.scope() == "local" for load in ir.collect(sides, ir.Load))
    return cuda.select(node.condition, *sides) if widens and in_registers else node


def _constant(dtype: str, value: float) -> Expr:
    """TVM leaves a constant unrounded, cuts a float64 to 15 decimals, and misprints a short infinity."""
    rounded = nearest(dtype, value)
    if dtype in ("float16", "float32") or (np.isfinite(rounded) and float(rounded).is_integer()):
        return tirx.const(float(rounded), dtype)
    bits = f"uint{8 * ir.itemsize(dtype)}"
    return cuda.reinterpret(dtype, ir.cast(bits, int(rounded.view(bits))))


def _wide(value: Expr) -> Expr:
    return ir.cast("float32", value) if ir.dtype_of(value) in _SHORT else value


def _is_odd_remainder(node: Expr) -> bool:
    """Whether it is by a constant that is no power of two."""
    return isinstance(node.b, tirx.IntImm) and node.b.value.bit_count() > 1


def _cast(dtype: str, value: Expr) -> Expr:
    if ir.dtype_of(value) == dtype:
        return value
    value = _wide(value)
    if dtype in _SHORT:
        return cuda.convert(dtype, _cast("float32", value))
    if dtype == "int64" and any(map(_is_odd_remainder, ir.collect(value, tirx.FloorMod))):
        # TVM would take the remainder in 64 bits, which is slow, and in a loop can crash NVRTC.
        return cuda.convert(dtype, value)
    if ir.dtype_of(value) == dtype or "float" not in ir.dtype_of(value):
        return value if ir.dtype_of(value) == dtype else tirx.Cast(dtype, value)
    if dtype == "bool":
        return cuda.operator("NE", value, ir.cast(ir.dtype_of(value), 0))
    return cuda.convert(dtype, value)


def _operator(kind: Any, a: Expr, b: Expr) -> Expr:
    dtype = ir.dtype_of(a)
    if dtype == "float16" and kind in ARITHMETIC:
        return cuda.operator(kind.__name__, a, b)
    if dtype == "float8_e5m2" and kind in (tirx.Min, tirx.Max):  # A cast back would saturate an infinity.
        return cuda.choose(kind.__name__, a, b)
    operands = _wide(a), _wide(b)
    result = cuda.real("fmod", operands) if kind is tirx.Mod else cuda.operator(kind.__name__, *operands)
    return result if kind in COMPARISONS else _cast(dtype, result)


def _call(call: Expr) -> Expr:
    dtype, name, args = ir.dtype_of(call), getattr(call.op, "name", "tirx."), list(call.args)
    if ir.is_call(call, INTEGER):
        return cuda.integer(args[2].value, *args[:2])
    if ir.is_call(call, WRAP):
        return cuda.convert(dtype, args[0])
    if name in fast.INSTRUCTIONS and dtype == "float32":
        return cuda.approximate(name.removeprefix("tt."), args, *fast.INSTRUCTIONS[name])
    if name == "tt.fast_max":
        return cuda.real("fmax", args)
    if is_real_function(call):
        return _cast(dtype, cuda.real(name.partition(".")[2], list(map(_wide, args))))
    if name == "tirx.reinterpret" and not _FLOATS.isdisjoint((dtype, ir.dtype_of(args[0]))):
        return cuda.reinterpret(dtype, args[0])
    if name == "tirx.isnan":
        return cuda.is_nan(_wide(args[0]))
    if name == "tirx.tvm_warp_shuffle_xor" and dtype in FLOAT8:
        args[1] = ir.u32(tirx.reinterpret("uint8", args[1]))
        return tirx.reinterpret(dtype, ir.cast("uint8", ir.Call(call.op, args, ret_ty="uint32")))
    lowering = None if name.startswith(("tirx.", "prim.")) else lowering_of(call, "cuda")
    # What another op stands for needs the same care.
    return call if lowering is None else spell_out(lowering)
