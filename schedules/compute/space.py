"""A formula's expressions as functions of a kernel's coordinates, one for each group of axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.scalars import quotient, remainder
from tvm_tile.tile import graph
from tvm_tile.tile.integers import ARITHMETIC, DIVISIONS, SHIFTS, define_integers
from tvm_tile.tile.reduce_range import strides_of

from .formula import Axis, Extents
from .indices import LONGEST, Group, access_of, accesses_in, is_linear, length, narrowed

Function = Callable[[Sequence[Expr]], Expr]
"""From an int32 coordinate for each group of a space."""
_ORDERINGS = tirx.LT, tirx.LE, tirx.GT, tirx.GE
_INTEGER_OPERATIONS = *ARITHMETIC, *DIVISIONS, *SHIFTS, tirx.Cast, tirx.BitwiseNot, ir.Call


def _computes_on_integers(value: Expr, axes: Sequence[Expr]) -> bool:
    """Whether there is integer arithmetic beside that of positions, which is best left for the engine to see.

    It may meet the zeros of a tile's padding, as a divisor for one.
    """
    positions = {
        *axes,
        *(
            size
            for load in ir.collect(value, ir.Load)
            for size in ir.collect(list(load.source.shape), ir.Var)
        ),
    }
    for node in graph.nodes(value):
        if "int" not in ir.dtype_of(node):
            continue
        if isinstance(node, _INTEGER_OPERATIONS) and not positions.issuperset(ir.collect(node, ir.Var)):
            return True
        if isinstance(node, DIVISIONS) and ir.mentions(node.b, *axes):
            return True
    return False


@dataclass(frozen=True)
class Space:
    """Make it and its functions outside `tt.grid`."""

    groups: Sequence[Group]
    extents: Extents

    def __post_init__(self) -> None:
        for group in self.groups:
            op.require(
                length(group, self.extents) <= LONGEST, f"tt.compute: an axis is longer than {LONGEST}"
            )

    @property
    def shape(self) -> list[Expr]:
        return [ir.simplify(ir.i32(length(group, self.extents))) for group in self.groups]

    def clamped(self, index: Sequence[Expr], tile: Sequence[int] = ()) -> list[Expr]:
        """The nearest coordinates inside. Given the shape of a `tile`, only where such tiles overhang."""
        sizes = [*(1 if tile else None for _ in index[len(tile) :]), *tile]
        return [
            ir.i32(each) if size and ir.proves(extent % size == 0) else tirx.min(ir.i32(each), extent - 1)
            for each, extent, size in zip(index, self.shape, sizes, strict=True)
        ]

    def function(self, value: Expr) -> Function:
        """`value` at coordinates that lie inside. A read that follows the groups needs no division."""
        own = [ir.Var("coordinate", "int32") for _ in self.groups]
        axes = {axis: ir.Var(axis.name, "int32") for group in self.groups for axis in group}
        reads = {}
        for load, access in accesses_in(value, self.extents).items():
            if access is not None and all(map(access.follows, self.groups)):
                moving = [n for n, group in enumerate(self.groups) if access.moves(group)]
                view = access.view([self.groups[n] for n in moving] or [()])
                reads[load] = view[tuple(own[n] for n in moving) or (0,)]
            elif (flat := self._by_address(load, own)) is not None:
                reads[load] = flat
        value = ir.rewrite(value, ir.Load, lambda load: reads.get(load, load))
        value = ir.rewrite(value, ir.Load, self._flattened)
        for kind in _ORDERINGS:
            value = ir.rewrite(value, kind, lambda test: self._by_coordinate(test, own))
        value = ir.substitute(value, {axis: ir.i64(var) for axis, var in axes.items()})
        extents = {var: self.extents[axis] for axis, var in axes.items()}
        extents |= {var: length(group, self.extents) for var, group in zip(own, self.groups, strict=True)}
        value = narrowed(value, extents)
        if _computes_on_integers(value, list(extents)):
            value = define_integers(value)

        def at(index: Sequence[Expr]) -> Expr:
            values = dict(zip(own, map(ir.i32, index), strict=True))
            for group, coordinate in zip(self.groups, index, strict=True):
                values |= {
                    axes[axis]: each for axis, each in self._unravel(group, ir.i32(coordinate)).items()
                }
            return ir.substitute(value, values)

        return at

    def _unravel(self, group: Group, coordinate: Expr) -> dict[Axis, Expr]:
        found = {}
        for axis in group[:0:-1]:
            extent = ir.constant(self.extents[axis]) or tirx.max(ir.i32(self.extents[axis]), 1)
            found[axis], coordinate = remainder(coordinate, extent), quotient(coordinate, extent)
        return {**found, group[0]: coordinate} if group else {}

    def _by_address(self, load: Expr, own: Sequence[Expr]) -> Expr | None:
        """A read with fixed strides, by its address, which needs no division for the groups that it follows.

        So a padded image is one run of memory across the ends of its rows.
        """
        access = access_of(load, self.extents)
        if access is None:
            return None
        parts = []
        for group, coordinate in zip(self.groups, own, strict=True):
            if group and access.follows(group):
                parts.append((length(group, self.extents), ir.i64(coordinate), access.strides[group[-1]]))
            else:
                parts += [(self.extents[axis], axis, access.strides[axis]) for axis in group]
        if any(size_or(each, -1) < 0 for each in access.strides.values()):
            return None
        # Unknown extents come last, so that the sum of the others may fit int32.
        parts.sort(key=lambda part: ir.constant(part[0]) is None)
        address = sum((index * stride for _, index, stride in parts), access.offset)
        array = load.source
        axes = zip(array.shape, strides_of(array), strict=True)
        span = sum(((ir.i64(extent) - 1) * stride for extent, stride in axes), ir.i64(1))
        return op.view(array, [ir.simplify(span)], [1])[address]

    def _by_coordinate(self, test: Expr, own: Sequence[Expr]) -> Expr:
        """A test of a group's first axis as one of its coordinate, which needs no division."""
        if ir.dtype_of(test.a) != "int64" or ir.collect(test, ir.Load):
            return test
        # The test holds if this is not negative.
        margin = test.a - test.b if isinstance(test, tirx.GE | tirx.GT) else test.b - test.a
        margin = margin - 1 if isinstance(test, tirx.GT | tirx.LT) else margin
        for group, coordinate in zip(self.groups, own, strict=True):
            if len(group) < 2 or ir.mentions(margin, *group[1:]) or not is_linear(margin, group[:1]):
                continue
            rest, at_one = (ir.simplify(ir.substitute(margin, {group[0]: ir.i64(n)})) for n in (0, 1))
            slope, size = ir.constant(at_one - rest), ir.constant(length(group[1:], self.extents))
            if slope and size and slope > 0:
                return ir.i64(coordinate) + rest // slope * size >= 0
            if slope and size:
                return ir.i64(coordinate) < (rest // -slope + 1) * size
        return test

    def _flattened(self, load: Expr) -> Expr:
        """One index for an array's last axes, if groups cross them. Neighbours are then mostly a run."""
        array, indices = load.source, list(load.indices)
        sizes = [size_or(extent, LONGEST + 1) for extent in array.shape]
        first = next((n for n in range(len(sizes)) if prod(sizes[n:]) <= LONGEST), len(sizes))
        grouped = [axis for group in self.groups if len(group) > 1 for axis in group]
        if len(array.strides) or sum(ir.mentions(index, *grouped) for index in indices[first:]) < 2:
            return load
        flat = sum(ir.i64(indices[n]) * prod(sizes[n + 1 :]) for n in range(first, len(sizes)))
        shape = [*map(ir.i64, list(array.shape)[:first]), ir.i64(prod(sizes[first:]))]
        strides = [prod(shape[n + 1 :], start=ir.i64(1)) for n in range(len(shape))]
        return op.view(array, shape, strides)[(*indices[:first], flat)]
