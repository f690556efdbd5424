"""How much of each tile can change a kernel's results. A block at an array's edge computes only that."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import Arranged
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    ReduceStep,
    ScanStep,
    StoreStep,
    TensorizedStep,
    steps_in,
)
from tvm_tile.kernel.tree import Loop, Node, Step, resolve, walk
from tvm_tile.ops import arguments
from tvm_tile.tile import graph
from tvm_tile.tile.primitives import INSIDE, MATRICES, PRODUCT

from .interior import units_in
from .memory import Memory
from .operand_layouts import FEW_LINES
from .tile_layout import CpuArrangement, limits_of, window_of
from .vector.vectorizer import Vectorizer, can_fault

SHORT = 4
"""A line of so few vectors is computed whole, since loops of a known length are unrolled."""


@dataclass(eq=False)
class _Axis:
    """Axes of tiles and of steps that are all as long as each other, because elements pass between them."""

    members: list[Hashable] = field(default_factory=list)
    limits: list[Expr] = field(default_factory=list)
    """How far each store or reduction along it reaches."""
    is_whole: bool = False
    is_depth: bool = False
    count: Expr | None = None


class LiveExtents:
    def __init__(self, arranged: Arranged, memory: Memory) -> None:
        self.kernel, self.memory = arranged.kernel, memory
        self._axes: dict[Hashable, _Axis] = {}
        self._steps = steps_in(self.kernel.body)
        self._definitions = self.kernel.definitions()
        for step in self._steps:
            for name in (*step.reads, *step.writes) if step.shape else ():
                for own, axis in enumerate(self.kernel.tiles[name].spans(len(step.shape))):
                    self._join((step, axis), (name, own))
            if isinstance(step, TensorizedStep | ScanStep):
                for name in (*step.reads, *step.writes):
                    self._join((name, 0)).is_whole = self._join((name, 1)).is_whole = True
        for args in (arguments(call) for call in arranged.calls.values() if ir.is_call(call, PRODUCT)):
            a, b, c = args.a.name, args.b.name, args.c.name
            self._join((c, 0), (a, int(args.transpose_a)))
            self._join((c, 1), (b, int(not args.transpose_b)))
            self._join((a, int(not args.transpose_a)), (b, int(args.transpose_b))).is_depth = True
        for step in self._steps:
            if isinstance(step, ReduceStep):
                # A line's first vector starts its state, so there must be one.
                valid = None if step.valid is None else tirx.max(step.valid, 1)
                self._add_limit(step, step.axis, valid)
            elif isinstance(step, StoreStep):
                self._add_store(step)
        self._keep_short_axes(memory.arrangement)

    def _shape(self, name: str) -> tuple[int, ...]:
        return self.kernel.tiles[name].shape

    def _join(self, *keys: Hashable) -> _Axis:
        first, *others = dict.fromkeys(self._axes.setdefault(key, _Axis([key])) for key in keys)
        for other in others:
            first.members += other.members
            first.is_whole |= other.is_whole
            first.is_depth |= other.is_depth
            self._axes.update(dict.fromkeys(other.members, first))
        return first

    def _add_store(self, step: StoreStep) -> None:
        limits = limits_of(step.inside) if ir.is_call(step.inside, INSIDE) else (None, None)
        for n in range(len(step.shape)):
            self._add_limit(step, n, limits[n])

    def _add_limit(self, step: Step, n: int, limit: Expr | None) -> None:
        axis = self._join((step, n))
        limit = None if limit is None else resolve(limit, self._definitions)
        if limit is not None and self._is_known_at_start(limit, step):
            axis.limits.append(tirx.min(limit, step.shape[n]))
        else:
            axis.is_whole = True

    def _is_known_at_start(self, limit: Expr, step: Step) -> bool:
        loops = [node.var for node in walk(self.kernel.body) if isinstance(node, Loop)]
        stores = ir.collect([each.stmt for each in self._steps], tirx.BufferStore)
        written = [each.buffer for each in stores]
        # Under a loop or a branch, a load or a division may be safe only there.
        always_runs = step in self.kernel.body
        is_safe = always_runs or not can_fault(limit)
        return is_safe and not ir.mentions(limit, *loops, *written, *self.kernel.scalars)

    def _keep_short_axes(self, arrangement: CpuArrangement) -> None:
        for name, tile in self.kernel.tiles.items():
            for axis, extent in enumerate(tile.shape) if tile.role in MATRICES else ():
                if extent <= (SHORT * arrangement.lanes if axis == arrangement.axis else FEW_LINES):
                    self._join((name, axis)).is_whole = True

    def _set(self, axis: _Axis, limits: Sequence[Expr]) -> Code:
        lanes = Vectorizer(self.memory)
        count = lanes.value(tirx.max(reduce(tirx.max, limits), 0))
        axis.count = lanes.let(count)
        return lanes.code

    def at_start(self) -> Code:
        """Count what the block's stores need."""
        axes = dict.fromkeys(self._axes.values())
        return [self._set(x, x.limits) for x in axes if x.limits and not x.is_whole and not x.is_depth]

    def before(self, nodes: Sequence[Node]) -> Code:
        """Count the depth of products whose operands are all loaded by these steps. It ends where both do."""
        code = []
        copies = [node for node in nodes if isinstance(node, CopyStep)]
        for axis in dict.fromkeys(self._axes.values()):
            if not axis.is_depth or axis.is_whole or axis.limits:
                continue
            limits = [
                tirx.min(limit, step.shape[n])
                for step in copies
                for n, limit in enumerate(_zeros_from(step))
                if (step, n) in axis.members
            ]
            if 2 * len(limits) == len(axis.members):  # Each is there twice: as a step and as a tile.
                code.append(self._set(axis, limits))
        return code

    def count(self, of: Step | str, axis: int) -> Expr:
        """How many elements matter along an axis of a step or of a tile."""
        whole = of.shape if isinstance(of, Step) else self._shape(of)
        count = self._join((of, axis)).count
        return ir.i32(whole[axis]) if count is None else count

    def cells(self, name: str, axis: int) -> Expr:
        return units_in(self.count(name, axis), self.memory.arrangement.tiles[name].per_cell[axis])


def _zeros_from(copy: CopyStep) -> Sequence[Expr]:
    """The row and the column from which a copy gives only zeros, or nothing if it is no such window."""
    window = window_of(copy.value)
    if window is None:
        return _tested_limits(copy)
    args = arguments(window)
    return limits_of(args.inside) if ir.is_call(args.inside, INSIDE) and ir.is_zero(args.fill) else ()


def _tested_limits(load: CopyStep) -> Sequence[Expr]:
    """The same for a function that is `if_then_else(i < rows and j < columns, value, 0)`."""
    if graph.op_name(load.value) != "prim.if_then_else" or len(load.position) != 2:
        return ()
    condition, _, otherwise = load.value.args
    is_zero = isinstance(otherwise, tirx.IntImm | tirx.FloatImm) and otherwise.value == 0
    tests = [condition.a, condition.b] if is_zero and isinstance(condition, tirx.And) else []
    pairs = zip(tests, load.position, strict=False)
    limits = [test.b for test, var in pairs if isinstance(test, tirx.LT) and test.a.same_as(var)]
    is_fixed = not (ir.mentions(limits, *load.position) or can_fault(limits))
    return limits if len(limits) == 2 and is_fixed else ()
