"""PTX's scalar types as NumPy dtypes, and rounding between them."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOATS: dict[str, np.dtype[Any]] = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}
PAIRS = {name + "x2": name for name in ("f16", "bf16", "e4m3", "e5m2")}
DTYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(np.bool_),
    **{f"{p}{8 * n}": np.dtype(f"{k}{n}") for p, k in ("bu", "uu", "si") for n in (1, 2, 4, 8)},
    **FLOATS,
    **{pair: np.dtype(f"u{2 * FLOATS[name].itemsize}") for pair, name in PAIRS.items()},
}
# The dtype that moves this many bytes as one element.
UNITS: dict[int, np.dtype[Any]] = {n: np.dtype(f"u{n}") for n in (1, 2, 4, 8)} | {16: np.dtype("V16")}

_SMALLEST_F32 = np.finfo(np.float32).smallest_normal


def is_float(type_: str) -> bool:
    return type_ in FLOATS or type_ in PAIRS


def select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


def bits_of(values: Array) -> Array:
    return values.view(UNITS[values.itemsize])


@cache
def _as_f32(dtype: np.dtype[Any]) -> Array:
    with np.errstate(invalid="ignore"):
        patterns = np.arange(1 << 8 * dtype.itemsize, dtype=UNITS[dtype.itemsize])
        return patterns.view(dtype).astype(np.float32)


def widen(values: Array) -> Array:
    """Floats narrower than f32, and 8-bit integers, as f32. A table beats NumPy's own cast."""
    if values.itemsize >= 4:
        return values
    return _as_f32(values.dtype).take(bits_of(values))


def flush(values: Array) -> Array:
    """Subnormal values as zeros of the same sign."""
    smallest = _SMALLEST_F32 if values.itemsize == 4 else ml_dtypes.finfo(values.dtype).smallest_normal
    flushed: Array = values * (np.abs(values) >= smallest)
    return flushed


def saturate(values: Array) -> Array:
    """Values clamped to [0, 1], with NaN as zero."""
    clamped: Array = np.fmin(np.fmax(values, 0), 1)
    return clamped


def narrow(values: Array, dtype: np.dtype[Any], mode: str = "rn", residue: Array | None = None) -> Array:
    """`values + residue` rounded to `dtype`. The residue is what `values` was too short to hold."""
    nearest = values.astype(dtype, copy=False)
    if mode == "rn":
        return nearest
    excess = nearest.astype(np.float64) - values
    if residue is not None:
        excess = np.where(excess == 0, -residue, excess)
    negative = np.signbit(nearest)
    too_far = np.where(negative, excess < 0, excess > 0)
    too_near = np.where(negative, excess > 0, excess < 0)
    outwards = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[mode]
    # Floats of one sign are ordered as their bit patterns are.
    stepped: Array = bits_of(nearest) + (too_near & outwards) - (too_far & ~outwards)
    return stepped.view(dtype)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """A rounded sum and its rounding error."""
    total = a + b
    part = total - a
    return total, _finite((a - (total - part)) + (b - part))


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """A rounded f64 product and its rounding error, by Dekker's splitting."""

    def split(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a2), (b1, b2), product = split(a), split(b), a * b
    return product, _finite(a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2)


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
