"""Operators on tiles. `s - m` is shorthand for `lambda i, j: s[i, j] - m[i]`, with a shape."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from . import numbers, primitives
from .promotion import in_one_dtype
from .sharing import compact
from .staleness import Reading
from .tracing import is_users, refuse, trace
from .values import ScriptValue, as_now

Operation = Callable[..., Expr]
"""A function of one element of each operand: an expression or a Python number."""


def arithmetic(name: str, function: Operation, as_float: bool = False) -> Operation:
    """`function`, of operands that have been brought to one dtype."""
    return lambda *values: function(*in_one_dtype(name, values, as_float))


def _sum_like(name: str, function: Operation) -> Operation:
    """Bools count as 0 and 1."""

    def operation(*values: Expr) -> Expr:
        values = tuple(in_one_dtype(name, values))
        return function(*(map(ir.i32, values) if ir.dtype_of(values[0]) == "bool" else values))

    return operation


def _logical(name: str, on_bools: Operation, on_integers: Operation) -> Operation:
    def operation(*values: Expr) -> Expr:
        values = tuple(in_one_dtype(name, values))
        return on_bools(*values) if ir.dtype_of(values[0]) == "bool" else on_integers(*values)

    return operation


def _power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, int) and 1 <= exponent <= 4:
        result = base
        for _ in range(exponent - 1):
            result = BINARY["mul"](result, base)
        return result
    return real_function("**", tirx.pow)(base, exponent)


def real_function(name: str, function: Operation) -> Operation:
    """A function of floats. That of a 16-bit float is computed in float32, and rounded once."""

    def operation(*values: Expr) -> Expr:
        values = tuple(in_one_dtype(name, values, as_float=True))
        dtype = ir.dtype_of(values[0])
        wide = "float64" if dtype == "float64" else "float32"
        return ir.cast(dtype, function(*(ir.cast(wide, value) for value in values)))

    return operation


BINARY: dict[str, Operation] = {
    "add": _sum_like("+", operator.add),
    "sub": _sum_like("-", operator.sub),
    "mul": _sum_like("*", operator.mul),
    "truediv": arithmetic("/", operator.truediv, as_float=True),
    "floordiv": _sum_like("//", operator.floordiv),
    "mod": _sum_like("%", operator.mod),
    "pow": _power,
    "lshift": _sum_like("<<", operator.lshift),
    "rshift": _sum_like(">>", operator.rshift),
    "and": _logical("&", tirx.And, operator.and_),
    "or": _logical("|", tirx.Or, operator.or_),
    "xor": _logical("^", tirx.NE, operator.xor),
}
"""By the name of Python's method."""
ABS = arithmetic("abs", tirx.abs)


def _method(operation: Operation, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Elementwise", *others: Any) -> Any:
        if not all(map(_is_operand, others)):
            return NotImplemented
        return combine(operation, [*others, self] if reflected else [self, *others])

    return method


def _equality(kind: Operation, if_same: bool) -> Callable[..., Any]:
    def method(self: "Elementwise", other: Any) -> Any:
        caller = sys._getframe(1)
        is_tvm = not is_users(caller) and not caller.f_globals["__name__"].startswith("tvm_tile")
        if is_tvm or not _is_operand(other):  # TVMScript compares the values that it binds to names.
            return (self is other) == if_same
        return combine(arithmetic("==", kind), [self, other])

    return method


def not_an_element(kind: str) -> TypeError:
    return TypeError(
        f"TVM's functions take one element, not a {kind}: write tt.exp(x), "
        "tt.where(c, x, y), x.astype(dtype) and the like, or lambda i, j: T.exp(x[i, j])"
    )


class Elementwise(ScriptValue):
    """Whatever has a shape and elements: a tile, a view, a window or a formula."""

    shape: tuple[int, ...]
    dtype: str
    __array_ufunc__ = None  # A NumPy number on the left then leaves the operator to this class.

    @property
    def spans(self) -> tuple[int, ...] | None:
        """The axes of a matrix that its own axes run along. None is a vector that takes its partner's."""
        return (0, 1) if len(self.shape) == 2 else None

    def element(self, *position: Expr) -> Expr:
        raise NotImplementedError

    def __tvm_ffi_value__(self) -> NoReturn:
        """Called when one of TVM's functions is given this, as in `T.exp(tile)`."""
        raise not_an_element(type(self).__name__)

    def astype(self, dtype: str) -> "Formula":
        numbers.check_dtype("astype", dtype)
        result: Formula = combine(lambda value: ir.cast(dtype, value), [self])
        return result

    __add__, __radd__ = _method(BINARY["add"]), _method(BINARY["add"], reflected=True)
    __sub__, __rsub__ = _method(BINARY["sub"]), _method(BINARY["sub"], reflected=True)
    __mul__, __rmul__ = _method(BINARY["mul"]), _method(BINARY["mul"], reflected=True)
    __truediv__, __rtruediv__ = _method(BINARY["truediv"]), _method(BINARY["truediv"], reflected=True)
    __floordiv__, __rfloordiv__ = _method(BINARY["floordiv"]), _method(BINARY["floordiv"], reflected=True)
    __mod__, __rmod__ = _method(BINARY["mod"]), _method(BINARY["mod"], reflected=True)
    __pow__, __rpow__ = _method(BINARY["pow"]), _method(BINARY["pow"], reflected=True)
    __lshift__, __rlshift__ = _method(BINARY["lshift"]), _method(BINARY["lshift"], reflected=True)
    __rshift__, __rrshift__ = _method(BINARY["rshift"]), _method(BINARY["rshift"], reflected=True)
    __and__ = __rand__ = _method(BINARY["and"])
    __or__ = __ror__ = _method(BINARY["or"])
    __xor__ = __rxor__ = _method(BINARY["xor"])
    __lt__, __le__ = _method(arithmetic("<", tirx.LT)), _method(arithmetic("<=", tirx.LE))
    __gt__, __ge__ = _method(arithmetic(">", tirx.GT)), _method(arithmetic(">=", tirx.GE))
    __eq__, __ne__ = _equality(tirx.EQ, if_same=True), _equality(tirx.NE, if_same=False)
    __neg__ = _method(_sum_like("-", operator.neg))
    __invert__ = _method(_logical("~", tirx.Not, operator.invert))
    __abs__ = _method(ABS)
    __hash__ = object.__hash__

    def __matmul__(self, other: Any) -> NoReturn:
        raise TypeError("a product adds to a tile: write c.add_product(a, b)")


def _of_its_tile(name: str) -> Callable[..., Any]:
    """A tile's method, for a formula. It puts the formula in a new tile first."""

    def method(formula: "Formula", *args: Any, **options: Any) -> Any:
        from .tiles import ColumnWise, RowWise, Tile  # Tiles are built on this module.

        vector = ColumnWise if formula.spans == (1,) else RowWise
        tile = Tile(formula) if len(formula.shape) == 2 else vector(formula)
        return getattr(tile, name)(*args, **options)

    return method


class Formula(Elementwise):
    """A source that is computed from others, wherever it is used. It takes no memory."""

    def __init__(
        self, value: Expr, shape: tuple[int, ...], spans: tuple[int, ...] | None, readings: list[Reading]
    ) -> None:
        """`value` is the element at `primitives.coordinates(len(shape))`."""
        self.value, self.shape, self._spans, self.readings = value, shape, spans, readings
        self.dtype = ir.dtype_of(value)

    @property
    def spans(self) -> tuple[int, ...] | None:
        return self._spans

    def element(self, *position: Expr) -> Expr:
        for reading in self.readings:
            reading.check()
        return primitives.moved_to(self.value, *position)

    def __getitem__(self, position: Any) -> Expr:
        position = position if isinstance(position, tuple) else (position,)
        if len(position) != len(self.shape) or any(isinstance(index, slice) for index in position):
            raise IndexError("a formula is read at one position; put it in a tile to take a view")
        return self.element(*position)

    row_max, row_sum = _of_its_tile("row_max"), _of_its_tile("row_sum")
    column_max, column_sum = _of_its_tile("column_max"), _of_its_tile("column_sum")
    cumsum, store, print = _of_its_tile("cumsum"), _of_its_tile("store"), _of_its_tile("print")

    def __bool__(self) -> bool:
        raise refuse("a formula is neither true nor false; use tt.where, &, | and ~")


def _plain(operand: Any) -> Any:
    if isinstance(operand, np.generic):
        return operand.item()
    return operand.asobject() if isinstance(operand, tvm.runtime.ObjectConvertible) else operand


def _is_operand(operand: Any) -> bool:
    operand = _plain(operand)
    is_scalar = isinstance(operand, int | float) or tvm.ir.is_prim_expr(operand)
    is_function = callable(operand) and not isinstance(operand, tvm.ir.Expr)
    return isinstance(operand, Elementwise) or is_scalar or is_function


def broadcast(source: Elementwise, shape: tuple[int, ...], spans: tuple[int, ...] | None) -> Expr:
    """The element of `source` that lies at the coordinates of something with that shape and those axes."""
    position = primitives.coordinates(len(shape))
    own = tuple(range(len(shape)))
    if len(source.shape) < len(shape):
        own = source.spans or (1,)  # As in NumPy, a plain vector has one value for each column.
    is_across = len(shape) == 1 and None not in (spans, source.spans) and spans != source.spans
    if is_across or source.shape != tuple(shape[axis] for axis in own):
        raise ValueError(f"{_describe(source.shape, source.spans)} does not match {_describe(shape, spans)}")
    return source.element(*(position[axis] for axis in own))


def _describe(shape: tuple[int, ...], spans: tuple[int, ...] | None) -> str:
    if len(shape) == 2 or spans is None:
        return f"the shape {shape}"
    return f"a value for each of {shape[0]} {'rows' if spans == (0,) else 'columns'}"


def _common_shape(sources: Sequence[Elementwise]) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    extents: dict[int, int] = {}
    for source in sources:
        extents = dict(zip(source.spans or (), source.shape, strict=False)) | extents
    spans = tuple(sorted(extents))
    return (tuple(extents[axis] for axis in spans), spans) if spans else (sources[0].shape, None)


def combine(operation: Operation, operands: Sequence[Any]) -> Any:
    """The formula that applies `operation` at each position. Of scalars alone, it is an expression."""
    for operand in operands:
        if not _is_operand(operand):
            raise TypeError(
                f"a formula takes tiles, windows, numbers and functions, not {type(operand).__name__}"
            )
    operands = [_plain(operand) for operand in operands]
    sources = [operand for operand in operands if isinstance(operand, Elementwise)]
    if not sources:
        if not all(isinstance(each, int | float | tvm.ir.Expr) for each in operands):
            raise TypeError("a function has no shape; put a tile beside it")
        return numbers.trace(operation, *operands)
    shape, spans = _common_shape(sources)
    values, read, readings = [], [], list[Reading]()
    for operand in operands:
        if isinstance(operand, Formula):
            values.append(broadcast(operand, shape, spans))
            readings += [each for each in operand.readings if each not in readings]
            continue
        if isinstance(operand, Elementwise):
            value = broadcast(operand, shape, spans)
        elif isinstance(operand, int | float | tvm.ir.Expr):
            (value,) = as_now([operand])
        else:
            value = trace("a formula's function", operand, *primitives.coordinates(len(shape)))
        values.append(value)
        read += [load.source for load in ir.collect([value], ir.Load)]
    value = compact(numbers.trace(operation, *values))
    numbers.check_functions(value)
    return Formula(value, shape, spans, [*readings, Reading.now(read)])
