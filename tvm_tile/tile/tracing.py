"""Call a user's function on symbolic values. Tile sources, origins, epilogues and merges all come here."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm import tirx
from tvm.script.parser.core import evaluator

from tvm_tile import ir
from tvm_tile.ir import Expr, Stmt

from . import graph, numbers
from .effects import refuse_effects
from .primitives import LAUNCH
from .sharing import compact

_ADVICE = (
    "Use T.if_then_else, &, | and ~ in place of if, and, or and not, == in place of in, an array in place of "
    "a list or a dict, and T.abs, T.max, T.exp and the like in place of the functions of Python, NumPy and "
    "torch."
)
_POSITIONS = "tt.row", "tt.column", "tt.argument"
_OWN = "tvm", "tvm_ffi", "tvm_tile"
"""The packages that mean identity when they compare or hash expressions."""

_refusals: ContextVar[list[Exception] | None] = ContextVar("tvm_tile.refusals", default=None)
"""What has been refused in the function that is being traced, if one is."""


def trace(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """The one value that `function(*args)` gives: an expression or a Python number."""
    return _value(name, _run(name, function, args))


def trace_several(name: str, function: Callable[..., Any], *args: Any) -> list[Any]:
    """The values of a function that gives a list or a tuple of them, or just one."""
    result = _run(name, function, args)
    return [_value(name, each) for each in (result if isinstance(result, list | tuple) else [result])]


def is_tracing() -> bool:
    return _refusals.get() is not None


def in_kernel() -> bool:
    """Whether the body of a `tt.grid` is being written."""
    return any(ir.is_call_of(stmts[-1], LAUNCH) for stmts in _open_statements() if stmts)


def refuse(message: str) -> Exception:
    """An error for what Python cannot be told. The function fails even if it catches this."""
    error = TypeError(message)
    if (refusals := _refusals.get()) is not None:
        refusals.append(error)
    return error


def _run(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    guard_python()
    try:
        with _refusing(), _without_statements(args):
            return numbers.trace(function, *args)
    except Exception as error:
        raise TypeError(
            f"{name} failed: {type(error).__name__}: {error}. {_advice(function, args)}"
        ) from error


def _advice(function: Callable[..., Any], args: tuple[Any, ...]) -> str:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return f"It must take {len(args)} positional {'argument' if len(args) == 1 else 'arguments'}."
    except ValueError:  # A built-in function has no signature.
        pass
    return f"It is called once, on TIR expressions. {_ADVICE}"


@contextmanager
def _refusing() -> Iterator[None]:
    refusals: list[Exception] = []
    token = _refusals.set(refusals)
    try:
        yield
    finally:
        _refusals.reset(token)
    if refusals:
        raise refusals[0]


def _open_statements() -> list[Any]:
    """The statements so far in each scope that is being written, outermost first."""
    frames = ir.IRBuilder.current().frames if ir.IRBuilder.is_in_scope() else ()
    return [getattr(frame, "stmts", ()) for frame in frames]


@contextmanager
def _without_statements(args: tuple[Any, ...]) -> Iterator[None]:
    """A statement would run once, ahead of all the elements. Only a new scalar that they share may."""
    before = [len(each) for each in _open_statements()]
    yield
    added: list[Stmt] = list(_open_statements()[-1])[before[-1] :] if before else []
    fresh = {stmt.buffer for stmt in added if isinstance(stmt, tirx.AllocBuffer)}
    for stmt in added:
        is_scalar = isinstance(stmt, tirx.AllocBuffer | tirx.BufferStore) and stmt.buffer in fresh
        if not is_scalar or not _symbols(stmt).isdisjoint(_symbols(list(args))):
            raise TypeError("a function only gives a value: it cannot load, store or assign")


def _symbols(node: Any) -> set[Any]:
    calls = (call.op for call in ir.collect(node, ir.Call) if graph.op_name(call) in _POSITIONS)
    return {*ir.collect(node, ir.Var), *calls}


def _value(name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    value = value.asobject() if isinstance(value, tvm.runtime.ObjectConvertible) else value  # `a == b`.
    if isinstance(value, int | float):
        return value
    if not tvm.ir.is_prim_expr(value):
        raise TypeError(f"{name} must return one number or scalar expression, not {type(value).__name__}")
    value = compact(value)
    _check_indices(value)
    numbers.check_functions(value)
    refuse_effects(value)
    return value


def _check_indices(value: Expr) -> None:
    for load in ir.collect(value, ir.Load):
        if not all("int" in ir.dtype_of(index) for index in load.indices):
            raise TypeError(f"{load.source.name!r} takes one integer for each axis; cast, as in T.int32(x)")


@cache
def guard_python() -> None:
    """Make errors of the questions that TVM answers by identity, where a user's code asks them in a kernel.

    `if i == j` would drop a branch, and `i in {0, 1}` would be false, with no sign of it.
    """

    def comparison(self: Any) -> str | None:
        is_same = self.a.same_as(self.b) if isinstance(self.a, tvm.ir.Expr) else False
        is_known = is_same and "int" in ir.dtype_of(self.a)
        return None if is_known else "a comparison of TIR expressions is neither true nor false yet"

    def key(self: Any) -> str | None:
        return "a TIR expression has no value yet to look up" if tvm.ir.is_prim_expr(self) else None

    def text(self: Any, *_: Any) -> str | None:
        is_unknown = is_tracing() and tvm.ir.is_prim_expr(self) and not isinstance(self, tvm.ir.Constant)
        return "a TIR expression has no value yet to write as text; print its repr()" if is_unknown else None

    def part(self: Any, *_: Any) -> str:
        return f"{self.source.name!r} takes one integer for each axis"

    def whole(self: Any, other: Any) -> str | None:
        is_number = isinstance(other, int | float) or tvm.ir.is_prim_expr(other)
        return f"{self.name!r} is an array: index it" if is_number and tirx.is_buffer_var(self) else None

    index = ir.Var("index", "int32")
    for kind in type(index == 0), type(index != 0):
        _guard(kind, "__bool__", comparison)
    _guard(tvm.ir.ExprWithOp, "__hash__", key)
    for method in "__str__", "__format__":
        _guard(tvm.ir.ExprWithOp, method, text)
    for method in "__lt__", "__le__", "__gt__", "__ge__":
        _compare_signs(method)
    _guard(tvm.ir.TensorRegion, "__bool__", part)
    for method in "__eq__", "__ne__":
        _guard(tvm.ir.TensorRegion, method, part)
        _guard(ir.Var, method, whole)


def _guard(kind: type, method: str, objection: Callable[..., str | None]) -> None:
    stock = getattr(kind, method, lambda _: True)

    def guarded(*args: Any) -> Any:
        applies = is_users(sys._getframe(1)) and (is_tracing() or in_kernel())
        message = objection(*args) if applies else None
        if message:
            raise refuse(message if is_tracing() else f"{message}. {_ADVICE}")
        return stock(*args)

    setattr(kind, method, guarded)


def _compare_signs(method: str) -> None:
    """TVM compares a signed integer with an unsigned one as unsigned, so that -1 is the larger."""
    stock = getattr(tvm.ir.ExprWithOp, method)

    def compare(a: Any, b: Any) -> Any:
        result = stock(a, b)
        is_asked = is_tracing() and is_users(sys._getframe(1))
        if not (is_asked and tvm.ir.is_prim_expr(a) and tvm.ir.is_prim_expr(b)):
            return result
        # Each side in turn as the signed one, with the numbers that show what a negative one gives.
        for signed, other, negative in (a, b, (-1, 0)), (b, a, (0, -1)):
            if ir.dtype_of(signed).startswith("int") and ir.dtype_of(other).startswith("uint"):
                is_true = getattr(operator, method)(*negative)
                return tirx.any(signed < 0, result) if is_true else tirx.all(signed >= 0, result)
        return result

    setattr(tvm.ir.ExprWithOp, method, compare)


def is_users(frame: Any) -> bool:
    """Whether a Python frame runs the text of a kernel, and not TVM or this package."""
    module = frame.f_globals.get("__name__", "")
    # TVMScript applies the operators of a function's text, such as `in`, through lambdas of its own.
    is_script = module == evaluator.__name__ and frame.f_code.co_name == "<lambda>"
    return is_script or module.partition(".")[0] not in _OWN
