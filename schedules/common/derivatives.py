"""The derivative of a traced function by its first argument, worked out from its expression."""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.tile import graph
from tvm_tile.tile.sharing import inline, share

from .user_functions import ARGUMENT, Function


def _like(x: Expr, number: float) -> Expr:
    """TVM would round a Python float to float32."""
    return ir.cast(ir.dtype_of(x), number)


def _sign(x: Expr) -> Expr:
    return tirx.Select(x > 0, _like(x, 1), tirx.Select(x < 0, _like(x, -1), _like(x, 0)))


def _unless_zero(x: Expr, value: Expr) -> Expr:
    return tirx.Select(x == 0, _like(x, 0), value)


# For each function, its slope by each argument in turn, from its value `y` and its arguments.
_SLOPES: dict[str, Sequence[Callable[..., Expr]]] = {
    "exp": [lambda y, x: y],
    "exp2": [lambda y, x: y * _like(x, math.log(2))],
    "exp10": [lambda y, x: y * _like(x, math.log(10))],
    "log": [lambda y, x: 1 / x],
    "log2": [lambda y, x: _like(x, 1 / math.log(2)) / x],
    "log10": [lambda y, x: _like(x, 1 / math.log(10)) / x],
    "log1p": [lambda y, x: 1 / (1 + x)],
    "sqrt": [lambda y, x: 1 / (2 * y)],
    "rsqrt": [lambda y, x: y / (-2 * x)],
    "reciprocal": [lambda y, x: -y * y],
    "sigmoid": [lambda y, x: y * (1 - y)],
    "erf": [lambda y, x: _like(x, 2 / math.sqrt(math.pi)) * tirx.exp(-x * x)],
    "sin": [lambda y, x: tirx.cos(x)],
    "cos": [lambda y, x: -tirx.sin(x)],
    "tan": [lambda y, x: 1 + y * y],
    "asin": [lambda y, x: tirx.rsqrt(1 - x * x)],
    "acos": [lambda y, x: -tirx.rsqrt(1 - x * x)],
    "atan": [lambda y, x: 1 / (1 + x * x)],
    "sinh": [lambda y, x: tirx.cosh(x)],
    "cosh": [lambda y, x: tirx.sinh(x)],
    "tanh": [lambda y, x: 1 - y * y],
    "asinh": [lambda y, x: tirx.rsqrt(x * x + 1)],
    "acosh": [lambda y, x: tirx.rsqrt(x * x - 1)],
    "atanh": [lambda y, x: 1 / (1 - x * x)],
    "fabs": [lambda y, x: _sign(x)],
    "divide": [lambda y, a, b: 1 / b, lambda y, a, b: -y / b],
    "pow": [
        lambda y, a, b: _unless_zero(b, b * tirx.pow(a, b - 1)),
        lambda y, a, b: _unless_zero(a, y * tirx.log(a)),
    ],
    "hypot": [lambda y, a, b: a / y, lambda y, a, b: b / y],
    "atan2": [lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)],
    "fma": [lambda y, a, b, c: b, lambda y, a, b, c: a, lambda y, a, b, c: _like(c, 1)],
}
_STEPS = ("floor", "ceil", "round", "nearbyint", "trunc")
"""Functions that are flat wherever they have a slope."""
_TESTS = ("isnan", "isinf", "isfinite")


def derivative(function: Function) -> Function | None:
    """None where it is 1 everywhere, as for a bias. A step that has no known derivative is an error."""
    value = inline(function.value)
    slope = graph.fold(value, lambda node, slopes: _slope(function.name, node, slopes))
    if isinstance(slope, tirx.FloatImm) and slope.value == 1:
        return None
    return Function(function.name, _like(value, 0) if slope is None else share(slope))


def _slope(name: str, node: Expr, slopes: list[Expr | None]) -> Expr | None:
    """A node's slope from those of its operands. None stands for 0."""
    if ir.is_call(node, ARGUMENT):
        return _like(node, 1) if int(node.args[0]) == 0 else None
    if all(each is None for each in slopes):
        return None
    parts = graph.operands(node)
    called = (graph.op_name(node) or "").rpartition(".")[2].removeprefix("fast_")
    is_real = "float" in ir.dtype_of(node)
    if called in (*_STEPS, *_TESTS) or not (is_real or called):  # A comparison, or a cast to an integer.
        return None
    if isinstance(node, tirx.Cast):
        return ir.cast(ir.dtype_of(node), slopes[0])
    filled = [_like(node, 0) if each is None else each for each in slopes]
    if graph.is_choice(node):
        return graph.rebuild(node, [parts[0], *filled[1:]])
    if isinstance(node, tirx.Max) or called == "max":
        return _of_larger(parts[0], parts[1], *filled)
    if isinstance(node, tirx.Min):
        return _of_larger(parts[1], parts[0], *filled)
    if isinstance(node, tirx.Add):
        return filled[0] + filled[1]
    if isinstance(node, tirx.Sub):
        return filled[0] - filled[1]
    if isinstance(node, tirx.Mul):
        factors = parts[::-1]
    elif (rules := _SLOPES.get("divide" if isinstance(node, tirx.Div) else called)) is not None:
        factors = [rule(node, *parts) for rule in rules]
    else:
        raise NotImplementedError(
            f"{name} has no gradient, since it applies {called or type(node).__name__} to the score"
        )
    terms = [factor * slope for factor, slope in zip(factors, slopes, strict=True) if slope is not None]
    return sum(terms[1:], terms[0])


def _of_larger(a: Expr, b: Expr, if_a: Expr, if_b: Expr) -> Expr:
    """Ties share the slope, as in PyTorch."""
    return tirx.Select(a > b, if_a, tirx.Select(a < b, if_b, (if_a + if_b) / 2))
