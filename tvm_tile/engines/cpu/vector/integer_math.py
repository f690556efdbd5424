"""Integer arithmetic that wraps and never traps, and floats' casts to integers."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cpu.llvm import wrapping
from tvm_tile.ir import Expr
from tvm_tile.ops import op_attr
from tvm_tile.tile.integers import INTEGER, WRAP

from .operators import constant_like, convert, is_nan, select
from .vectors import element_type

Let = Callable[[Expr], Expr]
"""Computes a value once."""


def integer(let: Let, operation: str, a: Expr, b: Expr) -> Expr:
    if operation in ("Add", "Sub", "Mul"):
        return wrapping(operation.lower(), a, b)
    return _divide_or_shift(let, operation, let(a), let(b))


def _divide_or_shift(let: Let, operation: str, a: Expr, b: Expr) -> Expr:
    """A division or a shift, with a result for every `b`."""
    dtype, zero, one = element_type(a), constant_like(a, 0), constant_like(a, 1)
    is_signed = dtype.startswith("int")
    if operation.endswith("Shift"):
        last = constant_like(a, 8 * ir.itemsize(dtype) - 1)
        fits = tirx.EQ(b & last, b)
        if operation == "RShift" and is_signed:
            return tirx.RShift(a, select(fits, b, last))
        return select(fits, getattr(tirx, operation)(a, b & last), zero)

    # The processor traps on 0, and on the lowest integer by -1, which is that integer by 1.
    traps = tirx.EQ(b, zero)
    if is_signed:
        lowest = constant_like(a, np.iinfo(dtype).min)  # TVM's analyzer overflows on a comparison with it.
        traps = tirx.Or(traps, tirx.And(tirx.EQ(a ^ lowest, zero), tirx.EQ(b, constant_like(b, -1))))
    divisor = let(select(traps, one, b))
    quotient, rest = tirx.Div(a, divisor), tirx.Mod(a, divisor)
    if is_signed and operation.startswith("Floor"):
        rest = let(rest)
        rounds_up = tirx.And(tirx.NE(rest, zero), tirx.LT(rest ^ divisor, zero))
        quotient, rest = quotient - select(rounds_up, one, zero), rest + select(rounds_up, divisor, zero)
    return rest if operation.endswith("Mod") else select(tirx.EQ(b, zero), zero, quotient)


def truncate(let: Let, dtype: str, x: Expr) -> Expr:
    """A float as an integer. It saturates, and NaN gives 0."""
    x, limits = let(x), np.iinfo(dtype)
    low, end = constant_like(x, float(limits.min)), constant_like(x, float(limits.max + 1))
    whole = convert(dtype, select(tirx.Or(is_nan(x), x >= end), constant_like(x, 0), tirx.Max(x, low)))
    return select(x >= end, constant_like(whole, limits.max), whole)


def _on_host(call: Expr) -> Expr:
    """A grid's extents, and a function's scalars, are worked out by TVM's own code."""
    a, b, operation = call.args
    if operation.value in ("Add", "Sub", "Mul"):
        return getattr(tirx, operation.value)(a, b)
    return _divide_or_shift(lambda each: each, operation.value, a, b)


op_attr.FLowerIntrinsic("default").set(INTEGER, _on_host)
op_attr.FLowerIntrinsic("default").set(WRAP, lambda call: tirx.Cast(ir.dtype_of(call), call.args[0]))
