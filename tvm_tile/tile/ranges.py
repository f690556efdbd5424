"""The range of an integer expression, and 64-bit arithmetic on positions wherever 32 bits could wrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import call

from . import graph
from .integers import ARITHMETIC, COMPARISONS, INTEGER, WRAP

MAX_EXTENT = 2**31 - 2**16
"""Coordinates are 32-bit, with room for a tile to reach past the end."""
_REAL = *ARITHMETIC, tirx.Min, tirx.Max, tirx.Select
"""What means the same for floats as for integers."""
Range = tuple[int, int]
"""The least and the greatest value."""


@dataclass(frozen=True)
class Known:
    """What is known of a value."""

    value: Expr
    range: Range | None = None
    """None if it is no integer."""
    is_position: bool = False
    """Whether it is computed from a position."""
    is_data: bool = False
    """Whether it is computed from something whose arithmetic wraps."""
    real: Expr | None = None
    """The value in float64, if it comes from a position and even int64 could wrap."""

    def as_real(self) -> Expr:
        return ir.cast("float64", self.value) if self.real is None else self.real


def limits(dtype: str) -> Range | None:
    if dtype == "bool":
        return 0, 1
    is_integer = "int" in dtype and "x" not in dtype
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if is_integer else None


def is_within(inner: Range | None, outer: Range | None) -> bool:
    return inner is not None and outer is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


def widen(value: Expr, leaf: Callable[[Expr, Sequence[Known]], Known | None]) -> Expr:
    """`value` with int64 for each int32 result that comes from a position, and not from data, and could wrap.

    Where even int64 could, comparisons and casts to floats take the result from float64.
    `leaf(node, operands)` says what is known of a variable, a load or a call, or gives None.
    """

    def visit(node: Expr, parts: list[Known]) -> Known:
        if not tvm.ir.is_prim_expr(node):
            return Known(node)
        dtype = ir.dtype_of(node)
        if isinstance(node, tirx.IntImm):
            return Known(node, (int(node.value), int(node.value)))
        is_defined = ir.is_call(node, INTEGER) or ir.is_call(node, WRAP)
        if is_defined:
            node = _plain(node)
            parts = parts[: len(graph.operands(node))]
        if isinstance(node, ir.Var | ir.Load | ir.Call) and not graph.is_choice(node):
            # An index may be wide, but a function gets the dtypes that it was given.
            pairs = zip(graph.operands(node), parts, strict=True)
            new = [x.value if isinstance(node, ir.Load) else like(old, x.value) for old, x in pairs]
            node = graph.rebuild(node, new)
            return leaf(node, parts) or Known(node, limits(dtype), is_data=dtype.endswith("int64"))

        head, terms = (parts[:1], parts[1:]) if graph.is_choice(node) else ([], parts)
        is_vast = any(each.real is not None for each in terms)
        if is_vast and isinstance(node, COMPARISONS):
            return Known(type(node)(*(each.as_real() for each in terms)), (0, 1), is_position=True)
        if is_vast and isinstance(node, tirx.Cast) and "float" in dtype:
            return Known(ir.cast(dtype, terms[0].as_real()))
        span = _range(node, [each.range for each in terms]) if limits(dtype) else None
        is_integer = limits(dtype) is not None and dtype != "bool"
        is_position = span is not None and any(each.is_position for each in parts)
        is_data = is_integer and any(each.is_data for each in terms)
        values = [each.value for each in terms]
        could_wrap = dtype == "int32" and is_position and not is_data and not is_within(span, limits(dtype))
        is_mixed = any(ir.dtype_of(each) == "int64" for each in values)
        if (could_wrap or is_mixed) and not isinstance(node, tirx.Cast):
            values = [ir.i64(each) for each in values]
        node = graph.rebuild(node, [*(each.value for each in head), *values])
        whole = limits(ir.dtype_of(node))
        fits = span is None or is_within(span, whole)
        is_real = isinstance(node, _REAL) and is_position and not is_data and ir.dtype_of(node) == "int64"
        real = None
        if is_real and (is_vast or (isinstance(node, tirx.Mul) and not fits)):
            real = type(node)(*(each.value for each in head), *(each.as_real() for each in terms))
        # Even in an index, what may wrap must: compilers would test one value and use another.
        if (not fits) if isinstance(node, ARITHMETIC) else is_defined:
            node = _defined(node)
        return Known(node, span if fits else whole, is_position, is_data, real)

    return graph.fold(value, visit).value


def _plain(defined: Expr) -> Expr:
    if ir.is_call(defined, WRAP):
        return tirx.Cast(ir.dtype_of(defined), defined.args[0])
    a, b, operation = defined.args
    return getattr(tirx, operation.value)(a, b)


def _defined(node: Expr) -> Expr:
    if isinstance(node, tirx.Cast):
        return call(WRAP, node.value, ir.dtype_of(node))
    return call(INTEGER, node.a, node.b, type(node).__name__)


def like(old: Expr, new: Expr) -> Expr:
    """An operand's replacement, with the dtype that the operand had."""
    return new if new.same_as(old) else ir.cast(ir.dtype_of(old), new)


def _range(node: Expr, parts: Sequence[Range | None]) -> Range | None:
    """The range of a node's true value, before any wrapping."""
    spans = [each for each in parts if each is not None]
    if ir.dtype_of(node) == "bool" or len(spans) < len(parts) or not spans:
        return limits(ir.dtype_of(node))
    (a, b), (c, d) = spans[0], spans[-1]

    def corners(operation: Callable[[int, int], int]) -> Range:
        values = [operation(x, y) for x, y in product((a, b), (c, d))]
        return min(values), max(values)

    if graph.is_choice(node):
        return (0, max(b, d)) if _is_magnitude(node) else (min(a, c), max(b, d))
    most = max(abs(a), abs(b))
    match node:
        case tirx.Cast():
            return a, b
        case tirx.Add():
            return a + c, b + d
        case tirx.Sub():
            return a - d, b - c
        case tirx.Mul():
            return corners(int.__mul__)
        case tirx.Min():
            return min(a, c), min(b, d)
        case tirx.Max():
            return max(a, c), max(b, d)
        case tirx.FloorDiv() if c > 0:
            return corners(int.__floordiv__)
        case tirx.FloorDiv() | tirx.Div():
            return 0 if a >= 0 and c >= 0 else -most, most
        case tirx.FloorMod():
            return min(c + 1, 0), max(d - 1, 0)
        case tirx.Mod():
            return min(a, 0), max(b, 0)
        case tirx.LShift():  # A shift by a negative count gives 0, or -1.
            low, high = corners(lambda x, y: x << min(max(y, 0), 64))
            return min(low, 0), max(high, 0)
        case tirx.RShift():
            low, high = corners(lambda x, y: x >> min(max(y, 0), 64))
            return min(low, 0), max(high, 0)
        case tirx.BitwiseNot():
            return ~b, ~a
        case tirx.BitwiseAnd() if a >= 0 or c >= 0:
            return 0, min(high for low, high in spans if low >= 0)
    top = 2 ** max(each.bit_length() if each >= 0 else (~each).bit_length() for each in (a, b, c, d))
    return 0 if a >= 0 and c >= 0 else -top, top - 1


def _is_magnitude(choice: Expr) -> bool:
    """Whether a choice is what `T.abs` makes of an integer."""
    test, value, negative = graph.operands(choice)
    is_test = isinstance(test, tirx.GE) and test.a.same_as(value) and ir.is_zero(test.b)
    return is_test and isinstance(negative, tirx.Sub) and ir.is_zero(negative.a) and negative.b.same_as(value)
