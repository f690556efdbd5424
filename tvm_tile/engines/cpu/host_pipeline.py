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
    split_leading_scalars,
    steps_in,
    touched,
)
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node, Step, walk

from . import packing
from .failed_checks import raising
from .fused_loops import Surroundings, fused_loop
from .fusion import fuse
from .live_extents import LiveExtents
from .lookahead import Lookahead
from .memory import Memory
from .panel_products import panel_product
from .parallel import each_block
from .product_epilogue import Epilogue, take_epilogue
from .products import Product
from .quantized_products import quantized_product
from .scalar_steps import element_by_element, unvectorize
from .scans import scan
from .streamed_products import streamed_product
from .tile_layout import CpuArrangement, limits_of
from .vector.vectorizer import Vectorizer
from .view_copies import ViewCopy, copy_view, find_view_copies
from .weight_blocks import unpack
from .zero_fills import drop_zero_fills


def lower(arranged: Arranged, arrays: Arrays) -> Variant:
    kernel, arrangement = arranged.kernel, arranged.arrangement
    assert isinstance(arrangement, CpuArrangement)
    memory = Memory(kernel, arrangement, arrays)
    kernel = replace(kernel, body=unvectorize(memory, kernel, find_view_copies(kernel)))
    live = LiveExtents(replace(arranged, kernel=kernel), memory)
    body = ir.seq(_Block(memory, live, steps_in(kernel.body)).whole())
    return Variant(raising(each_block(block_count(kernel), lambda n: at_block(kernel, n, body), memory)))


def _declared_outside(loop: Loop, every_step: list[Step]) -> set[str]:
    inside = set(steps_in(loop.body))
    return touched(*(step for step in every_step if step not in inside))


class _Block:
    def __init__(self, memory: Memory, live: LiveExtents, every_step: list[Step]) -> None:
        self.memory, self.live, self.every_step = memory, live, every_step
        self.lookahead = Lookahead(live.kernel, memory.arrangement.axis)
        self.is_first: dict[Step, Expr] = {}
        """For a product that takes the place of a fill with zeros, when it runs for the first time."""
        self.waiting = {step for step in every_step if not is_zero_fill(step)}
        """The steps that have no code yet, and may need what earlier ones leave."""
        loops = [node for node in walk(live.kernel.body) if isinstance(node, Loop)]
        self.carried = {loop.var: _declared_outside(loop, every_step) for loop in loops}
        """The tiles that a loop's next turn may need."""
        self.epilogues: dict[Step, Epilogue] = {}
        """For a product that runs the block's last steps."""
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

    def whole(self) -> Code:
        def has_panels(step: ProductStep) -> bool:
            return Product(self.memory, self.live, step, self.every_step).wide.layout.panel > 0

        def can_run(product: ProductStep, steps: list[Step]) -> bool:
            shape = self.memory.arrangement.tiles[product.accumulator].shape
            are_alike = all(step.shape == shape and self._loop_of(step) is not None for step in steps)
            return has_panels(product) and are_alike and product.accumulator in touched(*steps)

        scalars, nodes = split_leading_scalars(self.live.kernel.body)
        start = self.code(scalars), self.live.at_start()
        nodes = take_epilogue(nodes, can_run, self.epilogues)
        return start, self.code(drop_zero_fills(nodes, has_panels, self.is_first))

    def code(self, nodes: list[Node], loop: Expr | None = None) -> Code:
        """`loop` is the variable of the innermost loop around `nodes`."""
        code: list[Code] = []
        for is_step, found in groupby(nodes, lambda node: isinstance(node, Step)):
            neighbours = list(found)
            if not is_step:
                code += [self._control(node, loop) for node in neighbours]
                continue
            code.append(self.live.before(neighbours))
            for group in fuse(steps_in(neighbours), self._loop_of):
                self.waiting -= set(group)
                if self._loop_of(group[0]) is None:
                    code.append(emitter_for(self.emitters, group[0])(group[0]))
                    continue
                needed = touched(*self.waiting) | self.carried.get(loop, set())
                code.append(self._fused(group, needed, loop))
        return code

    def _copy(self, step: CopyStep) -> Code:
        layout = self.memory.arrangement.tiles[step.tile.name]
        if layout.is_streamed or layout.strip:  # Its product loads it.
            return None
        return (unpack if layout.is_quantized else packing.pack)(self.memory, self.live, step)

    def _product(self, step: ProductStep) -> Code:
        product = Product(self.memory, self.live, step, self.every_step)
        layout = product.wide.layout
        if layout.panel:
            return panel_product(
                product, self.is_first.get(step, tirx.const(False)), self.epilogues.get(step)
            )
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
        around = Surroundings(in_registers, loop, self.lookahead.for_steps(group) if loop is None else [])
        return lanes.code, fused_loop(self.memory, group, counts, around)
