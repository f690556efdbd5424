"""The CPU pipeline: threads take blocks in turn, and each step is a nest of vector loops."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.assertions import raising
from tvm_tile.engines.control_flow import at_block, block_count, control
from tvm_tile.engines.engine import Arranged, Variant
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import Work, works
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node

from . import packing
from .fused_loops import FusedLoop
from .fusion import fuse
from .interior import round_up, with_interior
from .live_extents import LiveExtents
from .memory import Memory
from .parallel import each_block
from .products import emit_product
from .scalar_steps import element_by_element, unvectorize
from .tile_layout import CpuArrangement
from .vector.vectorizer import Vectorizer


def lower(arranged: Arranged, arrays: Arrays) -> Variant:
    kernel, arrangement = arranged.kernel, arranged.arrangement
    assert isinstance(arrangement, CpuArrangement)
    memory = Memory(kernel, arrangement, arrays)
    kernel = replace(kernel, body=unvectorize(memory, kernel, kernel.body))
    live = LiveExtents(replace(arranged, kernel=kernel), memory)
    start = live.at_start()
    body = ir.seq(start, _Block(memory, live, works(kernel.body)).code(kernel.body, runs_once=True))
    return Variant(raising(each_block(block_count(kernel), lambda n: at_block(kernel, n, body), memory)))


def _without(steps: Sequence[Work], others: Sequence[Work]) -> list[Work]:
    return [each for each in steps if not any(each is other for other in others)]


class _Block:
    def __init__(self, memory: Memory, live: LiveExtents, every_work: list[Work]) -> None:
        self.memory, self.live, self.every_work = memory, live, every_work

    def code(self, nodes: list[Node], loop: Expr | None = None, runs_once: bool = False) -> Code:
        """`loop` is the variable of the innermost loop around `nodes`."""
        code: list[Code] = []
        waiting = list(self.every_work)
        for is_work, neighbours in groupby(nodes, lambda node: isinstance(node, Work)):
            steps = list(neighbours)
            if not is_work:
                code += [self._control(node, loop) for node in steps]
                waiting = _without(waiting, works(steps))
                continue
            code.append(self.live.before(steps))
            for group in fuse(works(steps), self._loop_of):
                waiting = _without(waiting, group)
                # In a loop, any other step may come after these.
                others = waiting if runs_once else _without(self.every_work, group)
                needed = {name for each in others for name in (*each.reads, *each.writes)}
                code.append(self._group(group, needed, loop))
        return code

    def _control(self, node: Node, loop: Expr | None) -> Code:
        lanes = Vectorizer(self.memory)
        match node:
            case Assign(stmt):
                cell = self.memory.scalars[stmt.buffer][tuple(map(lanes.value, stmt.indices))]
                node = Assign(ir.assign(cell, lanes.value(stmt.value)))
            case Loop(var=loop):
                node = replace(
                    node, start=lanes.value(node.start), count=lanes.value(node.count), annotations={}
                )
            case Branch():
                node = replace(node, condition=lanes.value(node.condition))
        return lanes.code, control(node, lambda body: self.code(body, loop))

    def _loop_of(self, work: Work) -> Hashable | None:
        """What steps must agree in to share their loops, or None for a step with loops of another kind."""
        if not work.shape or work.kind == "copy" or packing.is_transposed(self.memory, work):
            return None
        if any(self.memory.arrangement.tiles[name].shares_cells for name in work.writes):
            return None
        counts = [self.live.count(work, axis) for axis in range(len(work.shape))]
        return work.shape, *(int(count) if isinstance(count, tirx.IntImm) else id(count) for count in counts)

    def _group(self, group: Sequence[Work], needed: set[str], loop: Expr | None) -> Code:
        """`needed` names the tiles that later steps use."""
        work = group[0]
        if work.kind == "tensorized":
            return element_by_element(self.memory, work.stmt)
        if work.kind == "product":
            return emit_product(self.memory, self.live, work, self.every_work)
        if self._loop_of(work) is None:
            step = packing.store_transposed if work.kind == "store" else packing.pack
            return step(self.memory, self.live, work)
        in_registers = {name for each in group if each.kind == "map" for name in each.writes} - needed
        counts = [self.live.count(work, axis) for axis in range(len(work.shape))]
        lanes, stores = Vectorizer(self.memory), [each for each in group if each.kind == "store"]
        if len(stores) == 1 and all(name in in_registers for each in group for name in each.writes):
            # The store is all that comes of these steps, so they go no further than it does.
            limits = list(stores[0].stmt.condition.args)[1::2]
            counts = [lanes.let(tirx.min(a, lanes.value(b))) for a, b in zip(counts, limits, strict=False)]
        reach, axis = list(counts), self.memory.arrangement.axis % len(counts)
        reach[axis] = round_up(counts[axis], self.memory.arrangement.lanes_in(work.shape[axis]))
        return lanes.code, with_interior(
            self.memory,
            group,
            reach,
            lambda each: FusedLoop(self.memory, each, in_registers, loop).code(counts),
        )
