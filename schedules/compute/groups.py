"""Split an axis that one operand takes in groups, as a grouped convolution does its output channels."""

from dataclasses import replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .formula import Axis, Formula
from .indices import analyzer_for


def with_groups_split(formula: Formula, left: Expr, right: Expr) -> Formula | None:
    """If both operands move with an axis, and one only with its quotient, the quotient becomes an axis.

    That is a batch, and the remainder is the other operand's own.
    """
    for axis in formula.spatial:
        if not (ir.mentions(left, axis) and ir.mentions(right, axis)):
            continue
        for division in ir.collect([left, right], tirx.FloorDiv):
            size = ir.constant(division.b)
            if (
                division.a.same_as(axis)
                and size
                and size > 1
                and ir.proves(formula.extents[axis] % size == 0)
            ):
                return _split(formula, axis, size)
    return None


def _split(formula: Formula, axis: Axis, size: int) -> Formula:
    group, member = ir.Var("group", "int64"), ir.Var("member", "int64")
    extents = {each: extent for each, extent in formula.extents.items() if each is not axis}
    count = ir.simplify(formula.extents[axis] // size)
    if ir.constant(count) == 1:
        group = ir.i64(0)
    else:
        extents[group] = count
    extents[member] = ir.i64(size)
    analyzer = analyzer_for(extents)

    def simplified(load: Expr) -> Expr:
        indices = [x if ir.collect(x, ir.Load) else analyzer.simplify(x) for x in load.indices]
        return load.source[tuple(indices)]

    def split(value: Expr) -> Expr:
        return ir.substitute(value, {axis: group * size + member})

    term = ir.rewrite(split(formula.term), ir.Load, simplified)
    position = tuple(map(split, formula.position))
    return replace(formula, position=position, extents=extents, value=split(formula.value), term=term)
