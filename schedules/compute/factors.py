"""Read a sum's term as the product of two operands, in the narrowest type that an engine multiplies."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import Unsupported, engine_for
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.tile.primitives import accumulator_dtype

from .formula import Formula
from .indices import LONGEST, length

_MOST_INT8_TERMS = 2**17 - 1
"""So many products of int8 cannot overflow an int32."""


class Factors(NamedTuple):
    """A term is `left * right * scale`."""

    left: Expr
    right: Expr
    scale: Expr | None
    """What is the same in all the terms of a sum."""


def factors_of(formula: Formula, target: Any, precision: str) -> Factors | None:
    """None unless the term is a product that the target can take as a matmul."""
    if formula.merge != "sum" or formula.term is None:
        return None
    term = formula.term
    if "float" in ir.dtype_of(term) and "float" in ir.dtype_of(_uncast(term)):
        term = _uncast(term)  # A product that is rounded before it is summed may as well be exact.
    parts = _split(term, formula)
    scales = [each for each in parts if not ir.mentions(each, *formula.reduced)]
    moving = [each for each in parts if ir.mentions(each, *formula.reduced)]
    if len(moving) < 2:
        return None
    left, right = (reduce(operator.mul, side) for side in _two_sides(moving, formula))
    scale = ir.cast(ir.dtype_of(formula.term), reduce(operator.mul, scales)) if scales else None
    narrow = _uncast(left), _uncast(right)
    dtypes = sorted(dict.fromkeys(map(ir.dtype_of, (*narrow, term))), key=ir.itemsize)
    for dtype in [*dtypes, "float32"] if "float" in ir.dtype_of(term) else dtypes:
        is_exact = all(_holds(dtype, ir.dtype_of(each)) for each in narrow)
        if is_exact and _sums_suffice(dtype, formula) and _is_multiplied(target, dtype, precision):
            return Factors(ir.cast(dtype, narrow[0]), ir.cast(dtype, narrow[1]), scale)
    return None


def _axes_of(factor: Expr, formula: Formula) -> set[Expr]:
    return set(ir.collect(factor, ir.Var)).intersection(formula.spatial)


def _split(term: Expr, formula: Formula) -> list[Expr]:
    """A product's factors. One that could be an operand, such as weights times their scales, stays whole."""
    if not isinstance(term, tirx.Mul):
        return [term]
    if not all(ir.mentions(side, *formula.reduced) for side in (term.a, term.b)):
        return [*_split(term.a, formula), *_split(term.b, formula)]
    left, right = _axes_of(term.a, formula), _axes_of(term.b, formula)
    if left - right and right - left:
        return [term.a, term.b]
    return [*_split(term.a, formula), *_split(term.b, formula)]


def _two_sides(factors: list[Expr], formula: Formula) -> tuple[list[Expr], list[Expr]]:
    """The factor with the most axes takes those that add none to it, as long as one is left."""
    first, *others = sorted(factors, key=lambda each: -len(_axes_of(each, formula)))
    within = [each for each in others if _axes_of(each, formula) <= _axes_of(first, formula)]
    beyond = [each for each in others if not _axes_of(each, formula) <= _axes_of(first, formula)]
    return ([first, *within], beyond) if beyond else ([first, *within[:-1]], within[-1:])


def _holds(wide: str, narrow: str) -> bool:
    """Whether every value of one type is a value of the other."""
    if wide == narrow:
        return True
    if "float" not in wide:
        return "float" not in narrow and bool(np.can_cast(narrow, wide))
    return "float8" not in wide and tvm.DataType(narrow).bits < tvm.DataType(wide).bits


def _uncast(value: Expr) -> Expr:
    """`value` without the casts that change no number."""
    while isinstance(value, tirx.Cast) and _holds(ir.dtype_of(value), ir.dtype_of(value.value)):
        value = value.value
    return value


def _sums_suffice(dtype: str, formula: Formula) -> bool:
    """Whether products of `dtype` are summed in as many bits as the formula's are, or in enough."""
    wanted = ir.dtype_of(formula.term)
    if "float" in dtype:
        return "float" in wanted and ir.itemsize(accumulator_dtype(dtype)) >= ir.itemsize(wanted)
    cannot_overflow = size_or(length(formula.reduced, formula.extents), LONGEST) <= _MOST_INT8_TERMS
    return cannot_overflow or ("float" not in wanted and ir.itemsize(wanted) <= 4)


def _is_multiplied(target: Any, dtype: str, precision: str) -> bool:
    try:
        engine_for(None, target, dtype, precision if dtype == "float32" else "full")
    except Unsupported:
        return False
    return True
