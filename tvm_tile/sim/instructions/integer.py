"""Integer arithmetic."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tvm_tile.sim.decoder import Decoder, Reader, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, Array, bits_of
from tvm_tile.sim.syntax import CARRY

_INT32 = np.iinfo(np.int32)


def _doubled(type_: str) -> str:
    return f"{type_[0]}{2 * int(type_[1:])}"


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        wide = f"{a.dtype.kind}8"
        return np.asarray(a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = bits_of(a), bits_of(b), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    high: Array = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return np.asarray(high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@handles("add", "sub", "addc", "subc", floats=False)
def add(d: Decoder) -> Run:
    type_, operation = d.type(), np.add if d.name.startswith("add") else np.subtract
    if d.flag("sat"):
        return d.compute(
            lambda a, b: operation(a, b, dtype=np.int64).clip(_INT32.min, _INT32.max).astype(np.int32),
            type_,
            type_,
        )
    if "cc" in d.modifiers or d.name.endswith("c"):
        return _with_carry(d, *(d.reader(x, f"u{type_[1:]}") for x in d.operands[1:]))
    return d.compute(operation, type_, type_)


def _with_carry(d: Decoder, first: Reader, second: Reader) -> Run:
    carry_in = d.reader(CARRY, "pred") if d.name.endswith("c") else lambda m: np.zeros(1, np.bool_)
    write, set_carry = d.writer(d.operands[0]), d.writer(CARRY) if d.flag("cc") else None
    subtracts = d.name.startswith("sub")

    def run(m: Machine) -> None:
        a, b, carry = first(m), second(m), carry_in(m)
        total = a - b if subtracts else a + b
        result = total - carry if subtracts else total + carry
        write(m, result)
        if set_carry:
            set_carry(m, (a < b) | (total < result) if subtracts else (total < a) | (result < total))

    return run


@handles("mul", "mad", "madc", "mul24", "mad24", floats=False)
def multiply(d: Decoder) -> Run:
    half, type_ = d.choice("lo", "hi", "wide"), d.type()
    result = _doubled(type_) if half == "wide" else type_
    dtype = DTYPES[result]

    def short(a: Array, b: Array) -> Array:
        full = (a << 8 >> 8).astype(np.int64) * (b << 8 >> 8)
        return np.asarray(full >> (16 if half == "hi" else 0)).astype(dtype)

    product: Callable[[Array, Array], Array]
    if d.name.endswith("24"):
        product = short
    elif half == "wide":
        product = partial(np.multiply, dtype=dtype)
    else:
        product = _high_half if half == "hi" else np.multiply
    if d.name.startswith("mul"):
        return d.compute(product, type_, type_)
    if "cc" in d.modifiers or d.name == "madc":
        a, b = d.reader(d.operands[1], type_), d.reader(d.operands[2], type_)
        return _with_carry(
            d, lambda m: bits_of(product(a(m), b(m))), d.reader(d.operands[3], f"u{type_[1:]}")
        )
    return d.compute(lambda a, b, c: product(a, b) + c, type_, type_, result)


@handles("div", "rem", floats=False)
def divide(d: Decoder) -> Run:
    """Rounds towards zero. The ISA leaves division by zero open, and GPUs give all ones."""
    type_, quotient = d.type(), d.name == "div"

    def result(a: Array, b: Array) -> Array:
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~np.zeros(1, a.dtype), (a - remainder) // b if quotient else remainder)

    return d.compute(result, type_, type_)


@handles("abs", "neg", floats=False)
def sign(d: Decoder) -> Run:
    return d.compute(np.abs if d.name == "abs" else np.negative, d.type())


@handles("min", "max", floats=False)
def extreme(d: Decoder) -> Run:
    type_, operation = d.type(), np.minimum if d.name == "min" else np.maximum
    if d.flag("relu"):
        return d.compute(lambda a, b: np.maximum(operation(a, b), 0), type_, type_)
    return d.compute(operation, type_, type_)


@handles("sad")
def sum_of_difference(d: Decoder) -> Run:
    return d.compute(lambda a, b, c: c + np.where(a < b, b - a, a - b), *[d.type()] * 3)


@handles("dp4a", "dp2a")
def dot(d: Decoder) -> Run:
    count = int(d.name[2])
    first = 2 if count == 2 and d.choice("lo", "hi") == "hi" else 0
    a_part, b_part = DTYPES[f"{d.type()[0]}{32 // count}"], DTYPES[f"{d.type()[0]}8"]

    def result(a: Array, b: Array, c: Array) -> Array:
        left = a.view(a_part).reshape(-1, count).astype(np.int32)
        right = b.view(b_part).reshape(-1, 4)[:, first : first + count]
        return np.asarray(c + (left * right).sum(axis=1, dtype=np.int32))

    return d.compute(result, "b32", "b32", "s32")
