"""Small arrays of symbolic sizes. Exporters compute shapes with tensor ops, and Relax needs expressions."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from ..sizes import proves, quotient, simplify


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
        return [self.elements[place] for place in np.broadcast_to(places, shape).ravel().tolist()]


def array(elements: Iterable[Expr], shape: tuple[int, ...], dtype: str) -> Sizes | np.ndarray:
    """A NumPy array, if all of the elements are known."""
    elements = [simplify(ir.cast(dtype, each)) for each in elements]
    if all(isinstance(each, tirx.IntImm | tirx.FloatImm) for each in elements):
        return np.array([each.value for each in elements], dtype).reshape(shape)
    return Sizes(elements, shape, dtype)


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
