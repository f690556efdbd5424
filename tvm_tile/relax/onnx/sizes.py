"""Small arrays of symbolic sizes. Exporters compute shapes with tensor ops, and Relax needs expressions."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

LARGEST = 2**31 - 1
"""No symbolic size is larger, so a slice up to this end is whole."""


@dataclass(frozen=True)
class Sizes:
    """An array whose elements, listed by rows, are expressions."""

    elements: Sequence[Expr]
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(value: "Sizes | np.ndarray") -> "Sizes":
        if isinstance(value, Sizes):
            return value
        dtype = str(value.dtype)
        return Sizes([tirx.const(each, dtype) for each in value.ravel().tolist()], value.shape, dtype)

    def broadcast_to(self, shape: tuple[int, ...]) -> list[Expr]:
        places = np.arange(len(self.elements)).reshape(self.shape)
        return [self.elements[place] for place in np.broadcast_to(places, shape).flat]


def array(elements: Iterable[Expr], shape: tuple[int, ...], dtype: str) -> Sizes | np.ndarray:
    """A NumPy array, if all of the elements are known."""
    elements = [simplify(ir.cast(dtype, each)) for each in elements]
    if all(isinstance(each, tirx.IntImm | tirx.FloatImm) for each in elements):
        return np.array([each.value for each in elements], dtype).reshape(shape)
    return Sizes(elements, shape, dtype)


def simplify(value: Expr) -> Expr:
    """`value`, given that its variables are sizes."""
    if isinstance(value, tirx.IntImm | ir.Var):
        return value
    analyzer = ir.Analyzer()
    for var in set(ir.collect(value, ir.Var)):
        analyzer.bind(var, tvm.ir.Range(ir.i64(0), ir.i64(LARGEST + 1)))
    return analyzer.simplify(value)


def proves(condition: Expr) -> bool:
    return ir.proves(simplify(ir.cast("bool", condition)))


def equal(a: Expr, b: Expr) -> bool:
    return ir.same(a, b) or proves(ir.i64(a) == ir.i64(b))


def product(sizes: Iterable[Expr]) -> Expr:
    return simplify(math.prod(sizes, start=ir.i64(1)))


def quotient(sizes: Sequence[Expr], divisors: Sequence[Expr]) -> Expr:
    """One product over another."""
    left, right = _cancelled(sizes, divisors)
    return simplify(left // right)


def same_product(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    return equal(*_cancelled(a, b))


def _cancelled(sizes: Sequence[Expr], divisors: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Two products without their common factors. TVM's simplifier cancels none that is symbolic."""
    left, right = _factors(sizes), []
    for divisor in _factors(divisors):
        place = next((place for place, each in enumerate(left) if equal(each, divisor)), None)
        if place is None:
            right.append(divisor)
        else:
            del left[place]
    return product(left), product(right)


def _factors(sizes: Iterable[Expr]) -> list[Expr]:
    return [
        factor
        for size in sizes
        for factor in (_factors((size.a, size.b)) if isinstance(size, tirx.Mul) else [size])
    ]


def _divide(a: Expr, b: Expr) -> Expr:
    if "float" in ir.dtype_of(a):
        return a / b
    return (
        quotient([a], [b])
        if ir.dtype_of(a) == "int64" and proves(tirx.all(a >= 0, b >= 0))
        else tirx.truncdiv(a, b)
    )


ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Neg": operator.neg,
    "Abs": lambda a: tirx.max(a, -a),
    "Min": lambda *values: reduce(tirx.min, values),
    "Max": lambda *values: reduce(tirx.max, values),
    "Floor": tirx.floor,
    "Ceil": tirx.ceil,
    "Equal": tirx.EQ,
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
    "Not": tirx.Not,
    "And": tirx.And,
    "Or": tirx.Or,
    "Where": tirx.Select,
}
"""Elementwise ops, by their ONNX names."""


def elementwise(function: Callable[..., Expr], operands: Sequence[Sizes]) -> Sizes | np.ndarray:
    shape = np.broadcast_shapes(*(each.shape for each in operands))
    elements = list(map(function, *(each.broadcast_to(shape) for each in operands)))
    return array(elements, shape, ir.dtype_of(elements[0]) if elements else operands[-1].dtype)


def moved(move: Callable[[list[Any]], list[np.ndarray]], operands: Sequence[Sizes]) -> list[Any]:
    """The results of an op that only moves elements. `move` runs it on arrays of their places."""
    elements: list[Expr] = []
    places = []
    for each in operands:
        places.append(len(elements) + np.arange(len(each.elements)).reshape(each.shape))
        elements += each.elements
    return [
        array([elements[place] for place in each.flat], each.shape, operands[0].dtype)
        for each in move(places)
    ]
