"""Correctly rounded floating-point arithmetic, on single values and packed pairs."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from tvm_tile.sim.approximations import approximation
from tvm_tile.sim.decoder import Decoder, Reader, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import (
    FLOATS,
    PAIRS,
    Array,
    bits_of,
    flush,
    narrow,
    saturate,
    two_product,
    two_sum,
    widen,
)
from tvm_tile.sim.syntax import Operand, Register

ROUNDINGS = ("rn", "rz", "rm", "rp")


class Format:
    """An instruction's float type and `.ftz`: reads operands as f32 or f64, and rounds results back."""

    def __init__(self, d: Decoder) -> None:
        self._d = d
        self.flushes = d.flag("ftz")
        self.type = d.type()
        self.paired = self.type in PAIRS
        self.dtype = FLOATS[PAIRS.get(self.type, self.type)]

    def reader(self, operand: Operand) -> Reader:
        read, dtype, paired = self._d.reader(operand, self.type), self.dtype, self.paired
        if dtype.itemsize >= 4:
            if not self.flushes or (
                isinstance(operand, Register) and operand.number in self._d.facts.flushed
            ):
                return read
            return lambda m: flush(read(m))

        def read_half(m: Machine) -> Array:
            values = read(m).view(dtype).reshape(-1, 2) if paired else read(m)
            return widen(flush(values) if self.flushes else values)

        return read_half

    def compute(self, function: Callable[..., Array], *, may_underflow: bool = True) -> Run:
        d, dtype, paired = self._d, self.dtype, self.paired
        saturates, rectifies, flushes = d.flag("sat"), d.flag("relu"), self.flushes and may_underflow

        def result(*values: Array) -> Array:
            value = function(*values).astype(dtype, copy=False)
            if saturates or rectifies:
                value = saturate(value) if saturates else np.maximum(value, 0)
                value = value.astype(dtype, copy=False)
            if flushes:
                value = flush(value)
            return value.reshape(-1).view(np.uint32) if paired else value

        return d.apply(result, [self.reader(x) for x in d.operands[1:]])


def _exact_sum(a: Array, b: Array, mode: str) -> tuple[Array, Array]:
    total, error = two_sum(a, b)
    # When rounding down, terms that cancel give -0.
    return -(-a - b) if mode == "rm" else total, error


def _exact_fma(a: Array, b: Array, c: Array, mode: str) -> tuple[Array, Array]:
    product, low = two_product(a, b)
    total, error = _exact_sum(product, c, mode)
    rest, rest_error = two_sum(error, low)
    result, residue = two_sum(total, rest)
    return np.where(rest == 0, total, result), residue + rest_error


def _exact_quotient(a: Array, b: Array, mode: str) -> tuple[Array, Array]:
    quotient = a / b
    product, low = two_product(quotient, b)
    return quotient, np.nan_to_num((a - product - low) / b, posinf=0, neginf=0)


def _exact_root(a: Array, mode: str) -> tuple[Array, Array]:
    root = np.sqrt(a)
    square, low = two_product(root, root)
    return root, np.nan_to_num(a - square - low, posinf=0, neginf=0)


def _short_fma(a: Array, b: Array, c: Array) -> Array:
    return np.asarray(np.multiply(a, b, dtype=np.float64) + c)


# For each operation: NumPy's, which rounds to nearest; and an f64 result with what it leaves out.
_OPERATIONS: dict[str, tuple[Callable[..., Array], Callable[..., tuple[Array, Array]]]] = {
    "add": (np.add, _exact_sum),
    "sub": (np.subtract, lambda a, b, mode: _exact_sum(a, -b, mode)),
    "mul": (np.multiply, lambda a, b, mode: two_product(a, b)),
    "fma": (_short_fma, _exact_fma),
    "mad": (_short_fma, _exact_fma),
    "div": (np.divide, _exact_quotient),
    "rcp": (np.reciprocal, lambda a, mode: _exact_quotient(np.ones(1), a, mode)),
    "sqrt": (np.sqrt, _exact_root),
}


@handles(*_OPERATIONS, floats=True)
def arithmetic(d: Decoder) -> Run:
    if "approx" in d.modifiers or "full" in d.modifiers:
        return approximate(d)
    mode, format_ = d.option(*ROUNDINGS) or "rn", Format(d)
    nearest, exact = _OPERATIONS[d.name]
    if mode == "rn" and not (nearest is _short_fma and format_.type == "f64"):
        return format_.compute(nearest)

    def rounded(*values: Array) -> Array:
        result, residue = exact(*(value.astype(np.float64) for value in values), mode)
        return narrow(result, format_.dtype, mode, residue)

    return format_.compute(rounded)


@handles("ex2", "lg2", "rsqrt", "sin", "cos", "tanh")
def approximate(d: Decoder) -> Run:
    variant, format_ = d.choice("approx", "full"), Format(d)
    function = approximation(f"{d.name}.{variant}", format_.dtype, flushes=format_.flushes)
    if function is None:
        raise d.unknown()
    return format_.compute(function)


@handles("abs", "neg", floats=True)
def sign(d: Decoder) -> Run:
    return Format(d).compute(np.abs if d.name == "abs" else np.negative, may_underflow=False)


@handles("copysign")
def copy_sign(d: Decoder) -> Run:
    return Format(d).compute(lambda sign, size: np.copysign(size, sign))


@handles("min", "max", floats=True)
def extreme(d: Decoder) -> Run:
    least, keeps_nan = d.name == "min", d.flag("NaN")
    keeping_nan, dropping_nan = (np.minimum, np.fmin) if least else (np.maximum, np.fmax)
    operation = keeping_nan if keeps_nan else dropping_nan
    merge_zeros = np.bitwise_or if least else np.bitwise_and

    def result(a: Array, b: Array) -> Array:
        value: Array = operation(a, b)
        if value.all():
            return value
        # NumPy does not order -0 before +0.
        return np.where(a == b, merge_zeros(bits_of(a), bits_of(b)).view(a.dtype), value)

    def of_magnitudes(a: Array, b: Array) -> Array:
        signs = np.copysign(1, a) * np.copysign(1, b)
        return np.asarray(np.copysign(result(np.abs(a), np.abs(b)), signs))

    by_magnitude = d.flag("xorsign") and d.flag("abs")
    function = of_magnitudes if by_magnitude else result
    return Format(d).compute(lambda *values: reduce(function, values), may_underflow=False)
