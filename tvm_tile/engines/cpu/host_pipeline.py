"""The CPU pipeline: threads take blocks in turn, and each step is a nest of vector loops."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.control_flow import at_block, block_count, control
from tvm_tile.engines.engine import Arranged, Variant
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    MapStep,
    ProductStep,
    ScanStep,
    StoreStep,
    TensorizedStep,
    emitter_for,
    is_zero_fill,
    steps_in,
    touched,
)
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node, Step, resolve

from . import packing
from .failed_checks import raising
from .fused_loops import Surroundings, fused_loop, ordered
from .fusion import fuse
from .live_extents import LiveExtents
from .memory import Memory
from .panel_products import panel_product
from .parallel import each_block
from .products import Product
from .quantized_products import quantized_product
from .scalar_steps import element_by_element, unvectorize
from .scans import scan
from .streamed_products import streamed_product
from .tile_layout import CpuArrangement, limits_of
from .vector import accesses
from .vector.vectorizer import Vectorizer, can_fault
from .view_copies import ViewCopy, copy_view, find_view_copies
from .weight_blocks import unpack


def lower(arranged: Arranged, arrays: Arrays) -> Variant:
    kernel, arrangement = arranged.kernel, arranged.arrangement
    assert isinstance(arrangement, CpuArrangement)
    memory = Memory(kernel, arrangement, arrays)
    kernel = replace(kernel, body=unvectorize(memory, kernel, find_view_copies(kernel)))
    live = LiveExtents(replace(arranged, kernel=kernel), memory)
    start = live.at_start()
    body = ir.seq(start, _Block(memory, live, steps_in(kernel.body)).code(kernel.body, runs_once=True))
    return Variant(raising(each_block(block_count(kernel), lambda n: at_block(kernel, n, body), memory)))


class _Block:
    def __init__(self, memory: Memory, live: LiveExtents, every_step: list[Step]) -> None:
        self.memory, self.live, self.every_step = memory, live, every_step
        self.overwriting: set[Step] = set()
        """The products that write their results in place of a fill with zeros."""
        self.definitions = live.kernel.definitions()
        self.emitters: dict[type[Step], Callable[[Any], Code]] = {
            CopyStep: self._copy,
            MapStep: partial(packing.pack, memory, live),
            StoreStep: partial(packing.store_transposed, memory, live),
            ProductStep: self._product,
            ScanStep: partial(scan, memory),
            TensorizedStep: lambda step: element_by_element(memory, step.code),
            ViewCopy: partial(copy_view, memory),
        }
        """For steps with loops of their own. `fused_loops.py` has the emitters of those that share theirs."""

    def code(self, nodes: list[Node], loop: Expr | None = None, runs_once: bool = False) -> Code:
        """`loop` is the variable of the innermost loop around `nodes`."""
        code: list[Code] = []
        waiting = set(self.every_step)
        for is_step, found in groupby(nodes, lambda node: isinstance(node, Step)):
            neighbours = list(found)
            if not is_step:
                code += [self._control(node, loop) for node in neighbours]
                waiting -= set(steps_in(neighbours))
                continue
            code.append(self.live.before(neighbours))
            for group in fuse(self._without_zero_fills(steps_in(neighbours)), self._loop_of):
                waiting -= set(group)
                if self._loop_of(group[0]) is None:
                    code.append(emitter_for(self.emitters, group[0])(group[0]))
                    continue
                # In a loop, any other step may come after these.
                others = waiting if runs_once else set(self.every_step) - set(group)
                code.append(self._fused(group, touched(*others), loop))
        return code

    def _without_zero_fills(self, steps: list[Step]) -> list[Step]:
        """Leave a tile's first value to the product that comes next, if that can write it."""
        kept = []
        for n, step in enumerate(steps):
            user = next((each for each in steps[n + 1 :] if set(step.writes) & touched(each)), None)
            if is_zero_fill(step) and isinstance(user, ProductStep):
                product = Product(self.memory, self.live, user, self.every_step)
                if product.wide.layout.panel and product.is_one_part:
                    self.overwriting.add(user)
                    continue
            kept.append(step)
        return kept

    def _copy(self, step: CopyStep) -> Code:
        layout = self.memory.arrangement.tiles[step.tile.name]
        if layout.is_streamed or layout.strip:  # Its product loads it.
            return None
        return (unpack if layout.is_quantized else packing.pack)(self.memory, self.live, step)

    def _product(self, step: ProductStep) -> Code:
        product = Product(self.memory, self.live, step, self.every_step)
        layout = product.wide.layout
        if layout.panel:
            return panel_product(product, overwrites=step in self.overwriting)
        return quantized_product(product) if layout.is_quantized else streamed_product(product)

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

    def _loop_of(self, step: Step) -> Hashable | None:
        """What steps must agree in to share their loops, or None for a step with loops of another kind."""
        if (
            not step.shape
            or isinstance(step, CopyStep | ScanStep)
            or packing.is_transposed(self.memory, step)
        ):
            return None
        if any(self.memory.arrangement.tiles[name].shares_cells for name in step.writes):
            return None
        counts = [self.live.count(step, axis) for axis in range(len(step.shape))]
        return step.shape, *(int(count) if isinstance(count, tirx.IntImm) else id(count) for count in counts)

    def _fused(self, group: Sequence[Step], needed: set[str], loop: Expr | None) -> Code:
        """`needed` names the tiles that later steps use."""
        step = group[0]
        in_registers = {name for each in group if isinstance(each, MapStep) for name in each.writes} - needed
        counts = [self.live.count(step, axis) for axis in range(len(step.shape))]
        lanes, stores = Vectorizer(self.memory), [each for each in group if isinstance(each, StoreStep)]
        if len(stores) == 1 and all(name in in_registers for each in group for name in each.writes):
            # The store is all that comes of these steps, so they go no further than it does.
            limits = limits_of(stores[0].inside)
            counts = [lanes.let(tirx.min(a, lanes.value(b))) for a, b in zip(counts, limits, strict=False)]
        around = Surroundings(in_registers, loop, self._upcoming(group) if loop is None else [])
        return lanes.code, fused_loop(self.memory, group, counts, around)

    def _upcoming(self, group: Sequence[Step]) -> list[Expr]:
        """What steps that only compute should prefetch: the block's results, and the next block's rows.

        Memory would otherwise be idle until the steps that need it have to wait for it.
        """
        step, axis = group[0], self.memory.arrangement.axis
        if len(step.shape) != 2 or any(_array_elements(each) for each in group):
            return []
        found = []
        for other in steps_in([node for node in self.live.kernel.body if isinstance(node, Step)]):
            if other.shape != step.shape:
                continue
            for element in _array_elements(other):
                element = resolve(element, self.definitions)
                along, across = (accesses.step(element, other.position[n]) for n in (axis, 1 - axis))
                is_known = not ir.collect(list(element.indices), ir.Load) and not can_fault(
                    list(element.indices)
                )
                if (
                    not is_known
                    or along is None
                    or across is None
                    or ir.constant(along) != 1
                    or ir.constant(across) == 0
                ):
                    continue
                lines = 0 if isinstance(other, StoreStep) else step.shape[1 - axis]
                found.append(
                    other.at(element, *ordered(axis, step.position[axis], step.position[1 - axis] + lines))
                )
        return found


def _array_elements(step: Step) -> list[Expr]:
    """Those that a step reads, or the one that it stores."""
    return [step.element] if isinstance(step, StoreStep) else ir.array_reads(step.stmt)
