"""Element types, by the names that NumPy, torch and TVM share."""

from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the 8-bit floats.)
import numpy as np

_NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"),
)
ITEMSIZES = {name: np.dtype(name).itemsize for name in _NAMES}


def dtype_name(argument: str, dtype: Any) -> str:
    """The name of a dtype of NumPy, torch or TVM. `argument` is what to blame if there is none."""
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    if name not in ITEMSIZES:
        raise TypeError(f"{argument}: the dtype must be one of {', '.join(ITEMSIZES)}, not {name}")
    return name
