"""Check the numbers and the arithmetic of a kernel, where TVM would fail late or obscurely."""

import re
from collections.abc import Callable
from math import isfinite, isinf
from typing import Any

import ml_dtypes
import numpy as np
import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

_REAL = (
    "exp exp2 exp10 log log2 log10 log1p sqrt rsqrt sigmoid erf pow hypot fmod "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh "
    "fabs floor ceil round nearbyint trunc copysign fma ldexp nextafter"
)
_CHECKS = {
    "false_ty == true_ty": "both values of a T.Select need one dtype",
    "not supported for": "this function does not take bfloat16 or an 8-bit float",
    "only applies to float": "T.pow takes float16, float32 or float64",
    "MatchesCode(DLDataTypeCode::kDLInt": "//, % and the bitwise operators take integers",
    "Divide by zero": "a divisor cannot be the constant 0",
    "Shift amount must be": "a constant shift must be less than its integer's bits, and not negative",
    "cannot make uint from negative": "an unsigned integer cannot be negated or take a negative number",
}
"""A part of each of TVM's internal checks that a kernel's function can fail, and what it means."""


def is_real_function(call: Expr) -> bool:
    """Whether a call is one of TVM's functions of floats."""
    space, _, name = call.op.name.partition(".") if isinstance(call.op, tvm.ir.Op) else ("", "", "")
    return space in ("tirx", "prim") and name in _REAL.split()


def check_functions(value: Any) -> None:
    if any(ir.dtype_of(each) == "bool" for each in ir.collect(value, (tirx.Add, tirx.Sub, tirx.Mul))):
        raise TypeError("bools have no arithmetic; use & and |, or cast, as in T.int32(x)")
    for call in filter(is_real_function, ir.collect(value, ir.Call)):
        if "float" not in (dtype := ir.dtype_of(call)):
            name = call.op.name.partition(".")[2]
            raise TypeError(f"T.{name} takes a float, not {dtype}; cast it, as in T.float32(x)")
        if call.op.name == "tirx.nextafter" and ir.itemsize(dtype) < 4:
            raise TypeError(f"T.nextafter takes float32 or float64, not {dtype}")


def check_dtype(what: str, dtype: str) -> None:
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)|float8_\w+", str(dtype)):
        raise ValueError(f"{what}: dtype must be a name such as 'float32' or 'int32', not {dtype!r}")


def nearest(dtype: str, value: float) -> Any:
    """A constant of a float type, as a NumPy scalar."""
    with np.errstate(over="ignore"):
        return np.dtype(getattr(ml_dtypes, dtype, dtype)).type(
            value if dtype == "float64" else np.float32(value)
        )


def number(what: str, value: float | Expr, dtype: str) -> Expr:
    """`value` as `dtype`. A Python number must be one that the dtype can hold."""
    if isinstance(value, int | float):
        if "float" in dtype:
            fits = abs(value) <= tirx.max_value(dtype).value or not isfinite(value)
            fits = fits and not (isinf(value) and dtype == "float8_e4m3fn")
        else:
            low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = low <= value <= high and value == int(value)
        if not fits:
            raise ValueError(f"{what}: {dtype} cannot hold {value}")
        value = value if "float" in dtype else int(value)
    return ir.cast(dtype, value)


def trace(function: Callable[..., Any], *args: Any) -> Any:
    """What a kernel's function gives for symbolic arguments."""
    try:
        return function(*args)
    except (tvm.error.InternalError, TypeError) as error:
        for check, meaning in _CHECKS.items():
            if check in str(error):
                raise TypeError(f"{meaning}; cast, as in T.float32(x) or T.int32(x)") from None
        raise
