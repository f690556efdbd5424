"""Floats of 16 and 8 bits. They are stored as bits, and computed with as float32."""

import math
from dataclasses import dataclass

from tvm import tirx

from tvm_tile.ir import Expr

from .operators import CodeWriter, as_type, clamp, constant_like, convert, is_nan, llvm, select


@dataclass(frozen=True)
class Format:
    exponent: int
    mantissa: int
    has_infinity: bool = True

    @property
    def bits(self) -> int:
        return 1 + self.exponent + self.mantissa

    @property
    def bias(self) -> int:
        return (1 << self.exponent - 1) - 1

    @property
    def nan(self) -> int:
        return (1 << self.bits - 1) - 1

    @property
    def overflow(self) -> int:
        """The least magnitude that is not finite."""
        return self.nan >> self.mantissa << self.mantissa if self.has_infinity else self.nan

    @property
    def largest(self) -> float:
        exponent, fraction = divmod(self.overflow - 1, 1 << self.mantissa)
        return math.ldexp(1 + fraction / (1 << self.mantissa), exponent - self.bias)


FORMATS = {
    "bfloat16": Format(8, 7),
    "float16": Format(5, 10),
    "float8_e5m2": Format(5, 2),
    "float8_e4m3fn": Format(4, 3, has_infinity=False),
}


def held_dtype(dtype: str) -> str:
    """The type in which the CPU keeps and computes values of `dtype`."""
    return "float32" if dtype in FORMATS else dtype


def stored_dtype(dtype: str) -> str:
    """The type as which an array of `dtype` is read and written."""
    if dtype in FORMATS:
        return f"uint{FORMATS[dtype].bits}"
    return "int8" if dtype == "bool" else dtype


def decode(out: CodeWriter, dtype: str, stored: Expr) -> Expr:
    """The value of an array's element."""
    if dtype not in FORMATS:
        return convert(dtype, stored)
    if dtype == "float16" and out.isa.converts_halves:
        return convert("float32", as_type("float16", stored))
    form, word = FORMATS[dtype], out.let(convert("int32", stored))
    if dtype == "bfloat16":
        return as_type("float32", word << 16)
    magnitude = out.let(word & form.nan)
    normal = as_type("float32", (magnitude << 23 - form.mantissa) + (127 - form.bias << 23))
    subnormal = convert("float32", magnitude) * constant_like(normal, 2.0 ** (1 - form.bias - form.mantissa))
    value = select(magnitude < 1 << form.mantissa, subnormal, normal)
    if form.has_infinity:
        value = select(magnitude >= form.overflow, constant_like(normal, math.inf), value)
    value = select(magnitude >= form.overflow + form.has_infinity, constant_like(normal, math.nan), value)
    return as_type("float32", as_type("int32", value) | word >> form.bits - 1 << 31)


def encode(out: CodeWriter, dtype: str, value: Expr) -> Expr:
    """What an array holds for a value. Floats round to the nearest, and ties to even."""
    if dtype not in FORMATS:
        return convert(stored_dtype(dtype), value)
    if dtype == "float16" and out.isa.converts_halves:
        return as_type("uint16", convert("float16", value))
    form, value = FORMATS[dtype], out.let(value)
    dropped = 23 - form.mantissa

    def nearest(word: Expr) -> Expr:
        word = out.let(word)
        return word + ((1 << dropped - 1) - 1) + (word >> dropped & 1) >> dropped

    word = as_type("uint32", value)
    if dtype == "bfloat16":
        return convert("uint16", select(is_nan(value), constant_like(word, 0x7FC0), nearest(word)))
    size = out.let(llvm("fabs", value))
    normal = nearest(as_type("uint32", size) - constant_like(word, 127 - form.bias << 23))
    # Adding this leaves a subnormal's bits, rounded, at the bottom of the sum.
    large = constant_like(size, 2.0 ** (24 - form.bias - form.mantissa))
    subnormal = as_type("uint32", size + large) - as_type("uint32", large)
    magnitude = select(size < constant_like(size, 2.0 ** (1 - form.bias)), subnormal, normal)
    magnitude = select(
        is_nan(value), constant_like(word, form.nan), tirx.Min(magnitude, constant_like(word, form.overflow))
    )
    return convert(stored_dtype(dtype), magnitude | word >> 31 << form.bits - 1)


def saturated(out: CodeWriter, dtype: str, value: Expr) -> Expr:
    """A result that is about to be rounded to `dtype`. 8-bit floats stop at their largest finite value."""
    if dtype not in FORMATS or FORMATS[dtype].bits > 8:
        return value
    return clamp(out, value, FORMATS[dtype].largest)


def rounded(out: CodeWriter, dtype: str, value: Expr) -> Expr:
    """The nearest value that `dtype` has."""
    return decode(out, dtype, encode(out, dtype, saturated(out, dtype, value))) if dtype in FORMATS else value
