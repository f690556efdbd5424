"""GELU, in both its forms, and SiLU, however their sums and products are ordered.

Each is a polynomial in x and in one curve, such as erf, whose own argument is a polynomial in x.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product
from typing import NamedTuple

import ml_dtypes
from tvm import relax

from tvm_tile.ir import Expr
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .dataflow import Graph
from .tensors import dtype_of, is_known, number_of

Polynomial = dict[tuple[int, int], float]
"""Coefficients, by the powers of x and of the curve."""
_X: Polynomial = {(1, 0): 1}
_CURVE: Polynomial = {(0, 1): 1}
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "power", "square")
_DEEPEST = 6
"""The most ops in a row on either side of the curve."""
_SLOPE = math.sqrt(2 / math.pi)


class _Form(NamedTuple):
    op: Callable[[Expr], Expr]
    argument: Polynomial
    result: Polynomial


_HALF_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_FORMS: dict[str | None, _Form] = {
    "erf": _Form(relax.op.nn.gelu, {(1, 0): math.sqrt(0.5)}, _HALF_GATED),
    "tanh": _Form(relax.op.nn.gelu_tanh, {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE}, _HALF_GATED),
    "sigmoid": _Form(relax.op.nn.silu, _X, {(1, 1): 1}),
}


def spelled_activations(graph: Graph) -> dict[Expr, Expr]:
    """Relax's own op, for each result that spells it out."""
    calls, normalize = {}, relax.BlockBuilder().normalize
    for curve, call in graph.values.items():
        form = _FORMS.get(graph.op_of(curve))
        if form is None or not is_known(curve) or dtype_of(curve) not in FLOATS:
            continue
        for x in _sources(graph, call.args[0], _DEEPEST):
            if not _is_close(_polynomial(graph, call.args[0], {x: _X}), form.argument, dtype_of(x)):
                continue
            for result in _consumers(graph, curve, _DEEPEST):
                found = _polynomial(graph, result, {x: _X, curve: _CURVE})
                if result.ty.ndim == x.ty.ndim and _is_close(found, form.result, dtype_of(x)):
                    calls[result] = normalize(form.op(x))
    return calls


def _sources(graph: Graph, var: Expr, depth: int) -> Iterator[Expr]:
    if is_known(var) and number_of(var) is None:
        yield var
    if depth and graph.op_of(var) in _ARITHMETIC:
        for each in graph.values[var].args:
            yield from _sources(graph, each, depth - 1)


def _consumers(graph: Graph, var: Expr, depth: int) -> Iterator[Expr]:
    for each in graph.all_users(var):
        if depth and graph.op_of(each) in _ARITHMETIC and is_known(each):
            yield each
            yield from _consumers(graph, each, depth - 1)


def _polynomial(graph: Graph, var: Expr, known: dict[Expr, Polynomial], depth: int = 0) -> Polynomial | None:
    if var in known:
        return known[var]
    if (number := number_of(var)) is not None:
        return {(0, 0): number}
    name = graph.op_of(var)
    if name not in _ARITHMETIC or depth > _DEEPEST:
        return None
    args = graph.values[var].args
    a, b = (_polynomial(graph, each, known, depth + 1) for each in (args[0], args[-1]))
    if a is None or b is None:
        return None
    if name in ("add", "subtract"):
        sign = 1 if name == "add" else -1
        return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in a | b}
    if name in ("multiply", "square"):
        return _times(a, b)
    number = number_of(args[1])
    if name == "divide":
        return _times(a, {(0, 0): 1 / number}) if number else None
    return reduce(_times, [a] * int(number)) if number is not None and number in (1, 2, 3) else None


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (i, j), (m, n) in product(a, b):
        result[i + m, j + n] += a[i, j] * b[m, n]
    return result


def _is_close(found: Polynomial | None, wanted: Polynomial, dtype: str) -> bool:
    """Up to the rounding of a few constants."""
    if found is None or found.keys() != wanted.keys():
        return False
    tolerance = 2 * float(ml_dtypes.finfo(dtype).eps)
    return all(math.isclose(found[each], wanted[each], rel_tol=tolerance) for each in wanted)
