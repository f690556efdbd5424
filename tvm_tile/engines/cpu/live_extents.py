"""How much of each tile can change a kernel's results. A block at an array's edge computes only that."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import Arranged
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    LoadStep,
    ReduceStep,
    ScanStep,
    StoreStep,
    TensorizedStep,
    is_zero_fill,
    split_leading_scalars,
    steps_in,
)
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node, Step, resolve, walk
from tvm_tile.ops import Arguments, arguments
from tvm_tile.tile import graph
from tvm_tile.tile.primitives import INSIDE, MATRICES, PRODUCT

from .interior import units_in
from .memory import Memory
from .operand_layouts import FEW_LINES, operands_of
from .tile_layout import CpuArrangement, limits_of, window_of
from .vector.vectorizer import Vectorizer, can_fault

SHORT = 4
"""A line of so few vectors is computed whole, since loops of a known length are unrolled."""


@dataclass(eq=False)
class _Axis:
    """Axes of tiles and of steps that are all as long as each other, because elements pass between them."""

    members: list[Hashable] = field(default_factory=list)
    limits: list[tuple[Step, Expr]] = field(default_factory=list)
    """How far each store or reduction along it reaches, and where each operand of that depth turns to 0."""
    is_whole: bool = False
    count: Expr | None = None


class LiveExtents:
    def __init__(self, arranged: Arranged, memory: Memory) -> None:
        self.kernel, self.memory = arranged.kernel, memory
        self._axes: dict[Hashable, _Axis] = {}
        self._steps = steps_in(self.kernel.body)
        self._definitions = self.kernel.definitions()
        stores = ir.collect([step.stmt for step in self._steps], tirx.BufferStore)
        self._written = [each.buffer for each in stores]
        products = [arguments(call) for call in arranged.calls.values() if ir.is_call(call, PRODUCT)]
        self._join_axes(products)
        self._find_limits(products)
        self._keep_short_axes(memory.arrangement, products)
        self._counted_before: dict[Step | None, list[tuple[_Axis, list[Expr]]]] = {}
        """The axes to count before a step, or with None at the block's start, each with its limits."""
        for axis in dict.fromkeys(self._axes.values()):
            if axis.limits and not axis.is_whole:
                self._place(axis)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.kernel.tiles[name].shape

    def _join(self, *keys: Hashable) -> _Axis:
        first, *others = dict.fromkeys(self._axes.setdefault(key, _Axis([key])) for key in keys)
        for other in others:
            first.members += other.members
            first.is_whole |= other.is_whole
            self._axes.update(dict.fromkeys(other.members, first))
        return first

    def _join_axes(self, products: Sequence[Arguments]) -> None:
        for step in self._steps:
            for name in (*step.reads, *step.writes) if step.shape else ():
                for own, axis in enumerate(self.kernel.tiles[name].spans(len(step.shape))):
                    self._join((step, axis), (name, own))
            if isinstance(step, TensorizedStep | ScanStep):
                for name in (*step.reads, *step.writes):
                    self._join((name, 0)).is_whole = self._join((name, 1)).is_whole = True
        for args in products:
            a, b, c = args.a.name, args.b.name, args.c.name
            self._join((c, 0), (a, int(args.transpose_a)))
            self._join((c, 1), (b, int(not args.transpose_b)))
            self._join((a, int(not args.transpose_a)), (b, int(args.transpose_b)))

    def _find_limits(self, products: Sequence[Arguments]) -> None:
        loads = {step.writes[0]: step for step in self._steps if isinstance(step, LoadStep)}
        # Zero times NaN is not zero, so a product ends only where both of its operands do.
        for operand, depth_axis in (pair for args in products for pair in operands_of(args)):
            if operand.name in loads:
                load = loads[operand.name]
                self._add_limit(load, depth_axis, _zeros_from(load, depth_axis))
            else:
                self._join((operand.name, depth_axis)).is_whole = True
        for step in self._steps:
            if isinstance(step, ReduceStep):
                # A line's first vector starts its state, so there must be one.
                valid = None if step.valid is None else tirx.max(step.valid, 1)
                self._add_limit(step, step.axis, valid)
            elif isinstance(step, StoreStep):
                limits = limits_of(step.inside) if ir.is_call(step.inside, INSIDE) else (None, None)
                for n in range(len(step.shape)):
                    self._add_limit(step, n, limits[n])

    def _add_limit(self, step: Step, n: int, limit: Expr | None) -> None:
        axis = self._join((step, n))
        if limit is None:
            axis.is_whole = True
        else:
            axis.limits.append((step, tirx.min(limit, step.shape[n])))

    def _keep_short_axes(self, arrangement: CpuArrangement, products: Sequence[Arguments]) -> None:
        # Where rows lie along vectors, each that is idle would cost a product's whole depth.
        vectors = 1 if products and arrangement.axis == 0 else SHORT
        for name, tile in self.kernel.tiles.items():
            for axis, extent in enumerate(tile.shape) if tile.role in MATRICES else ():
                if extent <= (vectors * arrangement.lanes if axis == arrangement.axis else FEW_LINES):
                    self._join((name, axis)).is_whole = True

    def _place(self, axis: _Axis) -> None:
        """Count an axis at the block's start, or else just before its steps, if it can be known there."""
        _, body = split_leading_scalars(self.kernel.body)
        places: list[tuple[Step | None, Sequence[Node]]] = [(None, body)]
        steps = {step for step in self._steps if self._runs_along(step, axis)}
        stretch = _stretch_of(steps, self.kernel.body)
        if stretch and isinstance(stretch[0], Step):
            places.append((stretch[0], stretch))
        for place, nodes in places:
            limits = self._limits_before(nodes, axis)
            if limits is not None:
                self._counted_before.setdefault(place, []).append((axis, limits))
                return

    def _runs_along(self, step: Step, axis: _Axis) -> bool:
        own = [(step, n) for n in range(len(step.shape))]
        of_tiles = [(name, n) for name in (*step.reads, *step.writes) for n in range(2)]
        return any(self._axes.get(key) is axis for key in (*own, *of_tiles))

    def _limits_before(self, nodes: Sequence[Node], axis: _Axis) -> list[Expr] | None:
        """An axis's limits, in terms that mean the same before these nodes as among them."""
        loops = [node.var for node in walk(nodes) if isinstance(node, Loop)]
        assigned = [node.stmt.buffer for node in walk(nodes) if isinstance(node, Assign)]
        definitions = {each: self._definitions[each] for each in assigned if each in self._definitions}
        limits = []
        for step, limit in axis.limits:
            limit = resolve(limit, definitions)
            # Under a loop or a branch, a load or a division may be safe only there.
            is_safe = step in nodes or not can_fault(limit)
            if not is_safe or ir.mentions(limit, *loops, *assigned, *self._written):
                return None
            limits.append(limit)
        return limits

    def _count(self, place: Step | None) -> Code:
        lanes = Vectorizer(self.memory)
        for axis, limits in self._counted_before.get(place, []):
            axis.count = lanes.let(lanes.value(tirx.max(reduce(tirx.max, limits), 0)))
        return lanes.code

    def at_start(self) -> Code:
        """Count the axes that end in one place throughout a block. Its leading scalars come first."""
        return self._count(None)

    def before(self, nodes: Sequence[Node]) -> Code:
        """Count the others that begin with these neighbouring steps."""
        return [self._count(step) for step in steps_in(nodes)]

    def count(self, of: Step | str, axis: int) -> Expr:
        """How many elements matter along an axis of a step or of a tile."""
        whole = of.shape if isinstance(of, Step) else self._shape(of)
        count = self._join((of, axis)).count
        return ir.i32(whole[axis]) if count is None else count

    def cells(self, name: str, axis: int) -> Expr:
        return units_in(self.count(name, axis), self.memory.arrangement.tiles[name].per_cell[axis])


def _stretch_of(steps: set[Step], body: Sequence[Node]) -> Sequence[Node]:
    """The nodes from the first of some steps to the last, in the innermost body that holds them all."""
    inner = [node.body for node in body if isinstance(node, Loop | Branch)]
    inner += [node.otherwise for node in body if isinstance(node, Branch)]
    for each in inner:
        if steps <= set(steps_in(each)):
            return _stretch_of(steps, each)
    # A fill with zeros starts nothing, since it may be left to a product.
    holders = [n for n, node in enumerate(body) if steps & set(steps_in([node])) and not is_zero_fill(node)]
    return body[holders[0] : holders[-1] + 1] if holders else []


def _zeros_from(load: LoadStep, axis: int) -> Expr | None:
    """The row or the column from which a load gives only zeros, if it says so."""
    window = window_of(load.value)
    if window is None:
        return _tested_limit(load, axis)
    args = arguments(window)
    return limits_of(args.inside)[axis] if ir.is_call(args.inside, INSIDE) and ir.is_zero(args.fill) else None


def _tested_limit(load: LoadStep, axis: int) -> Expr | None:
    """The same for a function such as `where(i < rows and j < columns, value, 0)`."""
    if not graph.is_choice(load.value):
        return None
    condition, _, otherwise = graph.operands(load.value)
    if not (isinstance(otherwise, tirx.IntImm | tirx.FloatImm) and otherwise.value == 0):
        return None
    for test in (condition.a, condition.b) if isinstance(condition, tirx.And) else (condition,):
        is_edge = isinstance(test, tirx.LT) and test.a.same_as(load.position[axis])
        if is_edge and not ir.mentions(test.b, *load.position):
            return test.b
    return None
