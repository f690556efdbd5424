"""Arithmetic on symbolic sizes, for the importers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tvm
from tvm import relax, te, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .tensors import shape_of

LARGEST = 2**31 - 1
"""No symbolic size is larger, so a slice up to this end is whole."""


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


def bound(index: Expr, size: Expr, shift: int = 0) -> Expr:
    """A slice's start or end, counted from the front, moved by `shift` and kept within the axis."""
    if proves(index >= LARGEST):
        return size
    if proves(index <= -LARGEST):
        return ir.i64(0)
    index = simplify(tirx.Select(index < 0, index + size, index))
    return simplify(tirx.min(tirx.max(index + shift, 0), size))


def part(builder: Any, x: Expr, axis: int, start: Expr, end: Expr, step: int = 1) -> Expr:
    """A slice whose bounds lie within the axis."""
    if ir.is_zero(start) and step == 1 and equal(end, shape_of(x)[axis]):
        return x
    return builder.emit(relax.op.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True))


def as_tensor(builder: Any, elements: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """A tensor of expressions, which are listed by rows."""

    def symbolic_sizes(elements: list[Expr]) -> Any:
        def element(place: Expr) -> Expr:
            result = elements[0]
            for at, each in enumerate(elements[1:], 1):
                result = tirx.Select(place == at, each, result)
            return result

        return te.compute((ir.i64(len(elements)),), element)

    return builder.emit(relax.op.reshape(builder.emit_te(symbolic_sizes, list(elements)), shape))
