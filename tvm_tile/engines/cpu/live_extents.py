"""How much of each tile can change a kernel's results. A block at an array's edge computes only that."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import Arranged
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import Work, works
from tvm_tile.kernel.tree import Loop, Node, resolve, walk
from tvm_tile.ops import arguments
from tvm_tile.tile.primitives import INSIDE, MATRICES, PRODUCT

from .interior import units_in
from .memory import Memory
from .operand_layouts import FEW_LINES
from .tile_layout import CpuArrangement, window_of
from .vector.vectorizer import Vectorizer, can_fault

SHORT = 4
"""A line of so few vectors is computed whole, since loops of a known length are unrolled."""


@dataclass(eq=False)
class _Axis:
    """Axes of tiles and of steps that are all as long as each other, because elements pass between them."""

    members: list[Hashable] = field(default_factory=list)
    limits: list[Expr] = field(default_factory=list)
    """How far each store or row reduction along it reaches."""
    is_whole: bool = False
    is_depth: bool = False
    count: Expr | None = None


class LiveExtents:
    def __init__(self, arranged: Arranged, memory: Memory) -> None:
        self.kernel, self.memory = arranged.kernel, memory
        self._axes: dict[Hashable, _Axis] = {}
        self._works = works(self.kernel.body)
        self._definitions = self.kernel.definitions()
        for work in self._works:
            for axis in range(len(work.shape)):
                tiles = [name for name in (*work.reads, *work.writes) if axis < len(self._shape(name))]
                self._join((id(work), axis), *((name, axis) for name in tiles))
            if work.kind == "tensorized":
                for name in (*work.reads, *work.writes):
                    self._join((name, 0)).is_whole = self._join((name, 1)).is_whole = True
        for args in (arguments(call) for call in arranged.calls.values() if ir.is_call(call, PRODUCT)):
            a, b, c = args.a.name, args.b.name, args.c.name
            self._join((c, 0), (a, int(args.transpose_a)))
            self._join((c, 1), (b, int(not args.transpose_b)))
            self._join((a, int(not args.transpose_a)), (b, int(args.transpose_b))).is_depth = True
        for work in self._works:
            if work.kind == "reduce":
                # A row's first vector starts its state, so there must be one.
                valid = tirx.max(work.stmt.condition.b, 1) if isinstance(work.stmt, tirx.IfThenElse) else None
                self._add_limit(work, 1, valid)
            elif work.kind == "store":
                self._add_store(work)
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

    def _add_store(self, work: Work) -> None:
        inside = work.stmt.condition
        for n in range(len(work.shape)):
            self._add_limit(work, n, inside.args[2 * n + 1] if ir.is_call(inside, INSIDE) else None)

    def _add_limit(self, work: Work, n: int, limit: Expr | None) -> None:
        axis = self._join((id(work), n))
        limit = None if limit is None else resolve(limit, self._definitions)
        if limit is not None and self._is_known_at_start(limit, work):
            axis.limits.append(tirx.min(limit, work.shape[n]))
        else:
            axis.is_whole = True

    def _is_known_at_start(self, limit: Expr, step: Work) -> bool:
        loops = [node.var for node in walk(self.kernel.body) if isinstance(node, Loop)]
        written = [each.buffer for work in self._works for each in ir.collect(work.stmt, tirx.BufferStore)]
        # Under a loop or a branch, a load or a division may be safe only there.
        always_runs = any(node is step for node in self.kernel.body)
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
        copies = [node for node in nodes if isinstance(node, Work) and node.kind == "copy"]
        for axis in dict.fromkeys(self._axes.values()):
            if not axis.is_depth or axis.is_whole or axis.limits:
                continue
            limits = [
                tirx.min(window.args[1].args[2 * n + 1], work.shape[n])
                for work in copies
                for n in range(2)
                if (id(work), n) in axis.members and (window := _zero_filled(work)) is not None
            ]
            if 2 * len(limits) == len(axis.members):  # Each is there twice: as a step and as a tile.
                code.append(self._set(axis, limits))
        return code

    def count(self, of: Work | str, axis: int) -> Expr:
        """How many elements matter along an axis of a step or of a tile."""
        key, whole = (id(of), of.shape) if isinstance(of, Work) else (of, self._shape(of))
        count = self._join((key, axis)).count
        return ir.i32(whole[axis]) if count is None else count

    def cells(self, name: str, axis: int) -> Expr:
        return units_in(self.count(name, axis), self.memory.arrangement.tiles[name].per_cell[axis])


def _zero_filled(copy: Work) -> Expr | None:
    window = window_of(copy.stmt.value)
    if window is None or not ir.is_call(window.args[1], INSIDE):
        return None
    fill = window.args[2]
    return window if isinstance(fill, tirx.IntImm | tirx.FloatImm) and fill.value == 0 else None
