"""The arithmetic of indices: how a read moves with each axis, and how many bits that takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.tile import graph
from tvm_tile.tile.integers import ARITHMETIC, COMPARISONS
from tvm_tile.tile.reduce_range import strides_of

from .formula import Axis, Extents

Group = tuple[Axis, ...]
"""Axes that a kernel takes as one, the outermost first."""
LONGEST = 2**30
"""The most positions that a group may have."""
_OPERATORS = *ARITHMETIC, tirx.FloorDiv, tirx.FloorMod, tirx.Min, tirx.Max
_INDEX_DTYPES = "int32", "int64"


def length(group: Sequence[Axis], extents: Extents) -> Expr:
    return ir.simplify(prod((extents[axis] for axis in group), start=ir.i64(1)))


def analyzer_for(extents: Extents) -> ir.Analyzer:
    analyzer = ir.Analyzer()
    for axis, extent in extents.items():
        dtype = ir.dtype_of(axis)
        if dtype == "int32":
            extent = size_or(extent, LONGEST)
        analyzer.bind(axis, tvm.ir.Range(ir.cast(dtype, 0), ir.cast(dtype, extent)))
    return analyzer


def widened(index: Expr) -> Expr:
    """An index in int64 throughout. TVM takes it that none overflows."""
    if isinstance(index, tirx.Cast) and ir.dtype_of(index.value) in _INDEX_DTYPES:
        is_index = ir.dtype_of(index) in _INDEX_DTYPES and not ir.collect(index, ir.Load)
        return widened(index.value) if is_index else ir.i64(index)
    if isinstance(index, _OPERATORS) and ir.dtype_of(index) in _INDEX_DTYPES:
        return type(index)(widened(index.a), widened(index.b))
    return ir.i64(index)


def is_linear(index: Expr, axes: Sequence[Axis]) -> bool:
    if isinstance(index, ir.Var) or not ir.mentions(index, *axes):
        return True
    if isinstance(index, tirx.Mul) and ir.mentions(index.a, *axes) and ir.mentions(index.b, *axes):
        return False
    return isinstance(index, ARITHMETIC) and is_linear(index.a, axes) and is_linear(index.b, axes)


@dataclass(frozen=True)
class Access:
    """A read or a write whose address moves by a fixed stride along each axis."""

    buffer: Buffer
    offset: Expr
    strides: dict[Axis, Expr]
    extents: Extents

    def follows(self, group: Sequence[Axis]) -> bool:
        """Whether one stride serves the whole group."""
        return all(
            _equal(self.strides[outer], self.strides[inner] * self.extents[inner])
            for outer, inner in pairwise(group)
        )

    def moves(self, group: Sequence[Axis]) -> bool:
        return not all(ir.is_zero(self.strides[axis]) for axis in group)

    def is_contiguous(self, group: Group) -> bool:
        return bool(group) and ir.constant(self.strides[group[-1]]) == 1

    def in_memory_order(self, axes: Sequence[Axis]) -> Group:
        """The axes, from the longest stride to the shortest. An unknown size counts as 2."""

        def size(axis: Axis) -> int:
            stride = self.strides[axis]
            sizes = {var: ir.cast(ir.dtype_of(var), 2) for var in ir.collect(stride, ir.Var)}
            return abs(size_or(ir.substitute(stride, sizes), 0))

        return tuple(sorted(axes, key=size, reverse=True))

    def view(self, groups: Sequence[Group]) -> Buffer:
        """A buffer with an axis for each group, all of which it `follows`. An empty group has length 1."""
        shape = [length(group, self.extents) for group in groups]
        strides, inside = list[Expr](), ir.i64(1)
        for group, extent in zip(groups[::-1], shape[::-1], strict=True):
            strides.insert(0, self.strides[group[-1]] if group else inside)
            inside = ir.simplify(strides[0] * extent)
        own = [*self.buffer.shape, *strides_of(self.buffer), 0]
        wanted = [*shape, *strides, self.offset]
        if len(own) == len(wanted) and all(map(_equal, own, wanted)):
            return self.buffer
        return op.view(self.buffer, shape, strides, self.offset)


def _equal(a: Expr, b: Expr) -> bool:
    return ir.constant(widened(ir.i64(a)) - widened(ir.i64(b))) == 0


def access_of(element: Expr, extents: Extents, is_guarded: bool = False) -> Access | None:
    """How an element of an array moves, if by fixed strides. One that `is_guarded` must be proved inside."""
    if not isinstance(element, ir.Load) or ir.collect(list(element.indices), ir.Load):
        return None
    analyzer, indices = analyzer_for(extents), [widened(index) for index in element.indices]
    for index, extent in zip(indices, element.source.shape, strict=True):
        if is_guarded and not (analyzer.can_prove(index >= 0) and analyzer.can_prove(index < ir.i64(extent))):
            return None
    terms = (index * stride for index, stride in zip(indices, strides_of(element.source), strict=True))
    address = sum(terms, ir.i64(0))
    if not is_linear(address, list(extents)):
        address = analyzer.simplify(address)  # A reshape's quotients and remainders cancel.
        if not is_linear(address, list(extents)):
            return None

    def at(axis: Axis | None) -> Expr:
        values = {each: ir.i64(1 if each is axis else 0) for each in extents}
        return ir.substitute(address, values)

    offset = ir.simplify(at(None))
    strides = {axis: ir.simplify(at(axis) - offset) for axis in extents}
    return Access(element.source, offset, strides, extents)


def accesses_in(value: Expr, extents: Extents) -> dict[Expr, Access | None]:
    """`access_of` for each read in an expression."""
    is_guarded = any(
        graph.op_name(node) == "prim.if_then_else" or isinstance(node, tirx.And | tirx.Or)
        for node in graph.nodes(value)
    )
    return {load: access_of(load, extents, is_guarded) for load in ir.collect(value, ir.Load)}


def runs(axes: Sequence[Axis], accesses: Sequence[Access], apart: Sequence[Axis] = ()) -> list[Group]:
    """`axes`, with neighbours grouped where all the accesses follow them. Those `apart` stay alone."""
    groups: list[Group] = []
    for axis in axes:
        longer = (*groups[-1], axis) if groups else ()
        is_joined = (
            bool(longer) and set(longer).isdisjoint(apart) and all(x.follows(longer) for x in accesses)
        )
        if is_joined and size_or(length(longer, accesses[0].extents), 0) <= LONGEST:
            groups[-1] = longer
        else:
            groups.append((axis,))
    return groups


def narrowed(value: Expr, extents: Extents) -> Expr:
    """`value`, with int32 for all of its int64 arithmetic that the bounds of these int32 variables allow."""
    analyzer = analyzer_for(extents)

    def fits(low: int, high: int) -> bool:
        return low >= -(2**31) and high < 2**31

    def short(node: Expr) -> Expr | None:
        if ir.dtype_of(node) != "int64":
            return None
        if isinstance(node, tirx.Cast) and ir.dtype_of(node.value) == "int32":
            return node.value
        return ir.i32(node) if isinstance(node, tirx.IntImm) and fits(node.value, node.value) else None

    def visit(old: Expr, parts: list[Expr]) -> Expr:
        node, shorts = graph.rebuild(old, parts), [short(each) for each in parts]
        if isinstance(node, ir.Load):
            return graph.rebuild(node, [a if b is None else b for a, b in zip(parts, shorts, strict=True)])
        if not parts or any(each is None for each in shorts):
            return node
        if isinstance(node, tirx.Cast):
            return ir.cast(ir.dtype_of(node), shorts[0])
        if isinstance(node, COMPARISONS):
            return type(node)(*shorts)
        if isinstance(node, _OPERATORS):
            bound = analyzer.const_int_bound(node)
            if fits(bound.min_value, bound.max_value):
                return ir.i64(type(node)(*shorts))
        return node

    return graph.fold(value, visit)
