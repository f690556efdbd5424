"""The results of `.approx` instructions: exact values, moved by as much as the PTX ISA allows.

The error is a fixed function of the input, as on hardware, but it is not hardware's own error.
Results that hardware gets exactly, such as 2**0 and 1/4, stay exact.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .scalar_types import Array, bits_of, flush

_ULP = 2.0**-23  # of f32, relative to the start of a binade


def _noise(x: Array) -> Array:
    """A hash of the input's magnitude, from -1 to 1."""
    mixed = bits_of(np.abs(x).astype(np.float32, copy=False)) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return np.asarray(mixed.view(np.int32) * 2.0**-31)


def _in_ulps(exact: Array, x: Array, ulps: float) -> Array:
    """Within `ulps` once rounded to f32. Powers of two, zeros and infinities are left alone."""
    fraction, exponent = np.frexp(exact)
    moved = np.ldexp(fraction + _noise(x) * ((ulps - 0.5) * _ULP / 2), exponent)
    return np.where(np.abs(fraction) > 0.5, moved, exact)


def _relative(exact: Array, x: Array, bound: float) -> Array:
    """Within `bound` times the result once rounded to f32."""
    moved = exact * (1 + _noise(x) * (bound - _ULP / 2))
    return np.where(np.abs(np.frexp(exact)[0]) > 0.5, moved, exact)


def _absolute(exact: Array, x: Array, bound: Array | float) -> Array:
    return np.where(exact == np.rint(exact), exact, exact + _noise(x) * bound)


def _wide(x: Array) -> Array:
    return x.astype(np.float64)


def _log2(x: Array) -> Array:
    exact = np.log2(_wide(x))
    return _absolute(exact, x, (2.0**-22 - _ULP / 2) * np.maximum(np.abs(exact), 1))


def _wave(function: np.ufunc) -> Callable[[Array], Array]:
    def result(x: Array) -> Array:
        bound = np.where(np.abs(x) <= 2 * np.pi, 2.0**-20.5, 2.0**-14.7)
        return _absolute(function(_wide(x)), x, bound - _ULP / 2)

    return result


def _quotient(a: Array, b: Array) -> Array:
    exact = _wide(a) / b
    return np.where(np.abs(np.frexp(b)[0]) > 0.5, _in_ulps(exact, b, 2), exact)


def _fast_quotient(a: Array, b: Array) -> Array:
    # This is a times 1/b, and past 2**126 that reciprocal is flushed to zero.
    return np.where(np.abs(b) > 2.0**126, a * flush(1 / b), _quotient(a, b))


_F32: dict[str, Callable[..., Array]] = {
    "ex2.approx": lambda x: _in_ulps(np.exp2(_wide(x)), x, 2),
    "lg2.approx": _log2,
    "rcp.approx": lambda x: _in_ulps(1 / _wide(x), x, 1),
    "sqrt.approx": lambda x: _relative(np.sqrt(_wide(x)), x, 2.0**-23),
    "rsqrt.approx": lambda x: _relative(1 / np.sqrt(_wide(x)), x, 2.0**-22.9),
    "sin.approx": _wave(np.sin),
    "cos.approx": _wave(np.cos),
    "tanh.approx": lambda x: _relative(np.tanh(_wide(x)), x, 2.0**-11).clip(-1, 1),
    "div.approx": _fast_quotient,
    "div.full": _quotient,
}


def _upper_word(x: Array) -> Array:
    return np.asarray(bits_of(x) >> 32 << 32).view(np.float64)


# With `.ftz`, the f64 forms only seed Newton's method, and use the upper 32 bits alone.
_F64: dict[str, Callable[..., Array]] = {
    "rcp.approx.ftz": lambda x: _upper_word(1 / _upper_word(x)),
    "rsqrt.approx.ftz": lambda x: _upper_word(1 / np.sqrt(_upper_word(x))),
    "rsqrt.approx": lambda x: 1 / np.sqrt(x),
}


def _half(name: str, is_f16: bool) -> Callable[..., Array] | None:
    """Rounding to 16 bits takes part of the error that the ISA allows, and this takes the rest."""
    rounding = 2.0**-11 if is_f16 else 2.0**-8
    if name == "ex2.approx":
        bound = 2.0**-9.9 if is_f16 else 2.0**-7
        return lambda x: _relative(np.exp2(_wide(x)), x, (1 + bound) / (1 + rounding) - 1)
    if name == "tanh.approx":
        bound = 2.0**-10.987 if is_f16 else 2.0**-8
        return lambda x: _absolute(np.tanh(_wide(x)), x, bound - rounding / 2).clip(-1, 1)
    return None


def approximation(name: str, dtype: np.dtype[Any], *, flushes: bool) -> Callable[..., Array] | None:
    """The function for a name such as "ex2.approx", or None if PTX has no such instruction."""
    if dtype == np.float64:
        return _F64.get(f"{name}.ftz" if flushes else name)
    if dtype == np.float32:
        return _F32.get(name)
    return _half(name, dtype == np.float16)
