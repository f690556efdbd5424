"""The dtype in which the operands of a formula meet."""

from collections.abc import Sequence

import numpy as np

from tvm_tile import ir
from tvm_tile.ir import Expr

from .numbers import number


def in_one_dtype(name: str, values: Sequence[Expr], as_float: bool = False) -> list[Expr]:
    """`values`, cast to the dtype that holds them all. A Python number takes the dtype beside it.

    With `as_float`, integers and bools become float32.
    """
    numbers = [value for value in values if isinstance(value, int | float)]
    dtypes = {ir.dtype_of(value) for value in values if not isinstance(value, int | float)}
    floats = {dtype for dtype in dtypes if "float" in dtype}
    integers = dtypes - floats - {"bool"}
    if floats:
        dtype = _common_float(floats)
    elif as_float or any(isinstance(value, float) for value in numbers):
        dtype = "float32"
    elif integers:
        dtype = np.result_type(*integers).name
        if "int" not in dtype:
            raise TypeError(f"{name}: no integer holds both uint64 and a signed integer; use .astype(...)")
    else:
        dtype = "bool" if all(isinstance(value, bool) for value in numbers) else "int32"
    return [number(name, value, dtype) for value in values]


def _common_float(dtypes: set[str]) -> str:
    if "float64" in dtypes:
        return "float64"
    halves = dtypes & {"float16", "bfloat16"}
    # 8-bit floats have no arithmetic of their own, and neither 16-bit float holds the other.
    return halves.pop() if len(halves) == 1 and "float32" not in dtypes else "float32"
