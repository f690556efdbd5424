"""Vector forms of exp, log, tanh and erf, for which LLVM would call the C library lane by lane."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .operators import CodeWriter, as_type, clamp, constant_like, convert, llvm, polynomial, select
from .vectors import element_type, halves, lanes_of

LN2 = math.log(2)
# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
_LN2_PARTS = {
    "float32": (0.693359375, LN2 - 0.693359375),
    "float64": (0.6931471803691238, 1.9082149292705877e-10),
}
_FIELDS = {"float32": ("uint32", 23, 127), "float64": ("uint64", 52, 1023)}
"""The integer of the same size, the bits of the mantissa and the exponent's bias."""


@cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through a function's Chebyshev points, which is close to the best of its degree."""
    fitted = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(each) for each in fitted.convert(kind=np.polynomial.Polynomial).coef]


def _exp_tail(x: float) -> float:
    return (math.expm1(x) - x) / x**2 if abs(x) > 1e-6 else 0.5


def _near_one(x: Expr, unit: float) -> Expr:
    """exp(unit * x), where that product is within ln(2) / 2 of zero."""
    if element_type(x) == "float32":
        series = [1, 1, *_fit(_exp_tail, -LN2 / 2, LN2 / 2, 4)]
    else:
        series = [1 / math.factorial(n) for n in range(14)]
    return polynomial(x, [term * unit**n for n, term in enumerate(series)])


def _has_scale(out: CodeWriter, x: Expr) -> bool:
    """Whether AVX-512's vscalef takes this vector, whole or in pieces."""
    return out.isa.name.startswith("avx512") and lanes_of(x) * ir.itemsize(element_type(x)) % 64 == 0


def _scaled(y: Expr, power: Expr) -> Expr:
    """y * 2 ** power, by vscalef."""
    dtype, lanes = element_type(y), lanes_of(y)
    if lanes * ir.itemsize(dtype) > 64:
        return tirx.Shuffle(list(map(_scaled, halves(y), halves(power))), [*range(lanes)])
    name = f"x86.avx512.mask.scalef.{'ps' if dtype == 'float32' else 'pd'}.512"
    every_lane, current_rounding = ir.cast(f"int{lanes}", -1), ir.i32(4)
    return llvm(name, y, power, power, every_lane, current_rounding)


def _nearest(out: CodeWriter, x: Expr, factor: float = 1) -> tuple[Expr, Callable[[Expr], Expr]]:
    """The integer nearest to `x * factor`, and what multiplies by 2 to that power, to 0 or infinity."""
    dtype = element_type(x)
    scaled = x if factor == 1 else x * constant_like(x, factor)
    if _has_scale(out, x):
        whole = out.let(llvm("roundeven", scaled))
        return whole, lambda y: _scaled(out.let(y), whole)
    # One power of 2 could reach neither the subnormal numbers nor infinity, so there are two. Adding `large`
    # leaves the sum of their biased exponents at the bottom of the mantissa.
    integer, mantissa, bias = _FIELDS[dtype]
    large = constant_like(x, 1.5 * 2.0**mantissa + 2 * bias)
    shifted = out.let(scaled + large)
    bits = as_type(integer, shifted)
    first = out.let(bits << constant_like(bits, mantissa - 1) & constant_like(bits, 2 * bias + 1 << mantissa))
    second = (bits << constant_like(bits, mantissa)) - first
    whole = out.let(shifted - large)
    return whole, lambda y: y * as_type(dtype, first) * as_type(dtype, second)


def exp2(out: CodeWriter, x: Expr) -> Expr:
    # vscalef gives 0 and infinity for infinite powers, even of NaN.
    x = x if _has_scale(out, x) else clamp(out, x, 2 * _FIELDS[element_type(x)][2])
    whole, scale = _nearest(out, x)
    return scale(_near_one(out.let(x - whole), LN2))


def exp(out: CodeWriter, x: Expr) -> Expr:
    x = clamp(out, x, 2 * _FIELDS[element_type(x)][2] * LN2)
    whole, scale = _nearest(out, x, 1 / LN2)
    high, low = _LN2_PARTS[element_type(x)]
    return scale(
        _near_one(out.let(whole * constant_like(x, -low) + (whole * constant_like(x, -high) + x)), 1)
    )


@cache
def _exp2_of_fraction() -> list[float]:
    """A polynomial for 2 ** x from 0 to 1, by least squares at Chebyshev points. It is exact at 0."""
    points = (np.polynomial.chebyshev.chebpts1(64) + 1) / 2
    powers = points[:, None] ** np.arange(1, 6)
    return [1, *map(float, np.linalg.lstsq(powers, 2**points - 1)[0])]


def _fast_exp2(out: CodeWriter, x: Expr) -> Expr:
    """As accurate as a GPU's, and like it free to give 0 for a subnormal result."""
    if out.isa.name == "baseline":  # It has no instruction that rounds down.
        return exp2(out, x)
    _, mantissa, bias = _FIELDS["float32"]
    if not _has_scale(out, x):
        x = out.let(tirx.Min(constant_like(x, bias + 1), out.let(tirx.Max(constant_like(x, -bias), x))))
    whole = out.let(llvm("floor", x))
    rest = out.let(polynomial(out.let(x - whole), _exp2_of_fraction()))
    if _has_scale(out, x):
        return _scaled(rest, whole)
    bits = as_type("uint32", whole + constant_like(x, 2.0**mantissa + bias))
    return rest * as_type("float32", bits << constant_like(bits, mantissa))


def _fast_exp(out: CodeWriter, x: Expr) -> Expr:
    return _fast_exp2(out, out.let(x * constant_like(x, 1 / LN2)))


def sigmoid(out: CodeWriter, x: Expr) -> Expr:
    decay = out.let(exp(out, llvm("fabs", x) * constant_like(x, -1)))
    return select(x < constant_like(x, 0), decay, constant_like(x, 1)) / (constant_like(x, 1) + decay)


def _log(base_two: bool, out: CodeWriter, x: Expr) -> Expr:
    is_subnormal = out.let(x < constant_like(x, 2.0**-126))
    word = out.let(as_type("int32", select(is_subnormal, x * constant_like(x, 2.0**23), x)))
    # x = 2**power * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    power = out.let(word - int(np.float32(0.5**0.5).view(np.int32)) >> 23)
    f = out.let(as_type("float32", word - (power << 23)) - constant_like(x, 1))
    power = out.let(
        convert("float32", power) - select(is_subnormal, constant_like(x, 23), constant_like(x, 0))
    )
    # log(1 + f) = 2 atanh(s), and 2 s = f - s f.
    s = out.let(f / (f + constant_like(x, 2)))
    near = f - s * (f - polynomial(out.let(s * s), [0, 2 / 3, 2 / 5, 2 / 7, 2 / 9]))
    high, low = _LN2_PARTS["float32"]
    if base_two:
        result = near * constant_like(x, 1 / LN2) + power
    else:
        result = power * constant_like(x, high) + (power * constant_like(x, low) + near)
    result = select(x < constant_like(x, math.inf), result, x)
    edge = select(tirx.EQ(x, constant_like(x, 0)), constant_like(x, -math.inf), constant_like(x, math.nan))
    return select(x > constant_like(x, 0), result, edge)


def _odd_near_zero(
    out: CodeWriter, x: Expr, tail: Callable[[float], float], limit: float, degree: int
) -> Expr:
    """x + x * tail(x * x)"""
    return x * polynomial(out.let(x * x), _fit(tail, 0, limit**2, degree)) + x


def _tanh_tail(square: float) -> float:
    return math.tanh(math.sqrt(square)) / math.sqrt(square) - 1


def _lambert(out: CodeWriter, x: Expr) -> Expr:
    """tanh near 0 in float64: the continued fraction x / (1 + x² / (3 + x² / ...)) as one ratio."""
    above, below = np.polynomial.Polynomial([0]), np.polynomial.Polynomial([1])
    for odd in range(17, 1, -2):
        above, below = below * [0, 1], odd * below + above
    square = out.let(x * x)
    top, bottom = (polynomial(square, list(each.coef / below.coef[0])) for each in (above, below + above))
    return x - x * (top / bottom)


def tanh(out: CodeWriter, x: Expr) -> Expr:
    size = out.let(llvm("fabs", x))
    far = constant_like(x, 1) - constant_like(x, 2) / (
        exp2(out, out.let(size * constant_like(x, 2 / LN2))) + constant_like(x, 1)
    )
    is_double = element_type(x) == "float64"
    near = _lambert(out, size) if is_double else _odd_near_zero(out, size, _tanh_tail, 0.75, 6)
    return llvm("copysign", select(size < constant_like(x, 0.75), near, far), x)


def _erf_tail(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _log2_erfc(beyond_one: float) -> float:
    return math.log2(math.erfc(1 + beyond_one))


def erf(out: CodeWriter, x: Expr) -> Expr:
    size = out.let(tirx.Min(constant_like(x, 4), out.let(llvm("fabs", x))))  # erf(4) rounds to 1.
    far = constant_like(x, 1) - exp2(
        out, out.let(polynomial(out.let(size - constant_like(x, 1)), _fit(_log2_erfc, 0, 3, 8)))
    )
    near = _odd_near_zero(out, size, _erf_tail, 1, 6)
    return llvm("copysign", select(size < constant_like(x, 1), near, far), x)


Function = Callable[[CodeWriter, Expr], Expr]
_ANY_FLOAT: dict[str, Function] = {"exp": exp, "exp2": exp2, "sigmoid": sigmoid, "tanh": tanh}
_FLOAT32: dict[str, Function] = {
    "log": partial(_log, False),
    "log2": partial(_log, True),
    "erf": erf,
}
FUNCTIONS = {"float32": _ANY_FLOAT | _FLOAT32, "float64": _ANY_FLOAT}
"""By dtype, and by the last part of the op's name."""
APPROXIMATIONS: dict[str, Function] = {"tt.fast_exp": _fast_exp, "tt.fast_exp2": _fast_exp2}
"""For float32, by the op's name."""
