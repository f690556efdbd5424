"""Functions of tiles, windows and formulas. Of scalars, as inside a tile's function, they give a scalar."""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .formulas import ABS, Operation, arithmetic, combine, real_function
from .promotion import in_one_dtype
from .sources import as_window


def _apply(operation: Operation, *operands: Any) -> Any:
    return combine(operation, [as_window(operand) for operand in operands])


def _of_floats(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return _apply(real_function(name, getattr(tirx, name)), x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`T.{name}` of each element. Integers become float32."
    return function


exp, exp2 = _of_floats("exp"), _of_floats("exp2")
log, log2 = _of_floats("log"), _of_floats("log2")
sqrt, rsqrt = _of_floats("sqrt"), _of_floats("rsqrt")
sin, cos = _of_floats("sin"), _of_floats("cos")
tanh, sigmoid, erf = _of_floats("tanh"), _of_floats("sigmoid"), _of_floats("erf")
floor, ceil = _of_floats("floor"), _of_floats("ceil")


def abs(x: Any) -> Any:
    """The magnitude of each element."""
    return _apply(ABS, x)


def maximum(a: Any, b: Any) -> Any:
    """The larger of each two elements."""
    return _apply(arithmetic("maximum", tirx.max), a, b)


def minimum(a: Any, b: Any) -> Any:
    """The smaller of each two elements."""
    return _apply(arithmetic("minimum", tirx.min), a, b)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds, and else `b`. A mask may be a function: `lambda i, j: j <= i`."""

    def select(test: Expr, then: Expr, otherwise: Expr) -> Expr:
        return tirx.Select(ir.cast("bool", test), *in_one_dtype("where", [then, otherwise]))

    return _apply(select, condition, a, b)
