"""Loops like attention's, in which each iteration's last product is put off until the next has begun.

The tensor cores then multiply by V while the threads step on the next softmax. Warpgroups start their
products in turn, so that one's softmax also overlaps another's products.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from numpy import ndindex
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cuda.emitters import synchronises
from tvm_tile.engines.cuda.loops import iterate
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    ProductStep,
    StoreStep,
    steps_in,
    touched,
)
from tvm_tile.kernel.tree import Assign, Loop, Node, Step, walk

from .rings import Ring

if TYPE_CHECKING:
    from .consumer import Consumer, Group


@dataclass(frozen=True)
class Rotation:
    """A loop's body, cut after its first product and before its last."""

    consumer: "Consumer"
    loop: Loop
    head: list[Node]
    middle: list[Node]
    tail: Step

    @staticmethod
    def of(consumer: "Consumer", loop: Loop) -> "Rotation | None":
        nodes = consumer.prune(loop.body)
        products = [n for n, node in enumerate(nodes) if isinstance(node, ProductStep)]
        if loop.stages == 1 or len(products) < 2 or products[-1] != len(nodes) - 1:
            return None
        head, middle = nodes[: products[0] + 1], nodes[products[0] + 1 : -1]
        (tail,) = steps_in(nodes[-1:])
        # A warpgroup that has the turn must not wait for another, at a barrier or for a slot.
        inner = steps_in([node for node in head if not isinstance(node, Step)])
        may_wait = any(isinstance(step, CopyStep | ProductStep) for step in inner)
        may_wait = may_wait or any(synchronises(consumer.memory, step) for step in steps_in(head))
        if may_wait or set(tail.reads) & touched(*head):
            return None
        return Rotation(consumer, loop, head, middle, tail)

    @property
    def outer_rings(self) -> list[Ring]:
        """The rings from before the loop whose last reader is its first product, as Q's is."""
        later = touched(*self.middle, self.tail)
        return [
            each.ring
            for each in self.consumer.lifetimes
            if each.last is self.loop
            and not (each.ring.holds(later) or self.consumer.is_read_by_threads(each.ring))
        ]

    def code(self) -> Code:
        """The whole loop. It frees `outer_rings`."""
        run = self.consumer.run
        return self.if_any([self.first(run(self.head)), self.after_first_product(), run([self.tail])])

    def first(self, code: Code) -> Code:
        """`code` for the first iteration."""
        return ir.substitute(ir.seq(code), {self.loop.var: self.loop.start})

    def if_any(self, code: Code) -> Code:
        rings = self.outer_rings
        ran = ir.when(self.loop.count > 0, code, [ring.release() for ring in rings])
        return ran, [ring.advance() for ring in rings]

    def after_first_product(self) -> Code:
        """All from the end of the first product to the start of the very last."""
        consumer, loop, rings = self.consumer, self.loop, self.outer_rings
        # The next tile's Q then loads during the last softmax.
        early = [ring for ring in rings if consumer.memory.kernel.options.blocks and ring.stages == 1]
        is_last = loop.var == loop.start + loop.count - 1
        freed = ir.when(is_last, [ring.release() for ring in early]) if early else None

        def iteration(_: Expr, nodes: list[Node]) -> Code:
            running: list[Group] = []
            products = consumer.in_turn(consumer.sequence([*self.head, self.tail], running))
            running[0].releases.append(freed)
            return products, consumer.sequence(nodes, running), consumer.wait_for(running, len(running))

        return (
            self.first([freed, consumer.run(self.middle)]),
            iterate(loop, self.middle, 1, iteration),
            [ring.release() for ring in rings if ring not in early],
        )


class Carry:
    """Rotates a block's tiles too: one's last product and epilogue meet the next's first product."""

    NOTHING, EPILOGUE, PRODUCT_AND_EPILOGUE = range(3)

    def __init__(self, rotation: Rotation, before: list[Node], after: list[Node]) -> None:
        self.rotation, self.consumer, self.after = rotation, rotation.consumer, after
        needed = touched(*rotation.head)
        self.late = [node for node in before if steps_in([node]) and needed.isdisjoint(touched(node))]
        """What sets up the tiles that the epilogue before may still be reading."""
        self.early = [node for node in before if not any(node is each for each in self.late)]
        self.before = before

    @staticmethod
    def of(consumer: "Consumer") -> "Carry | None":
        options, nodes = consumer.memory.kernel.options, consumer.prune(consumer.memory.kernel.body)
        busy = [
            n
            for n, node in enumerate(nodes)
            if any(isinstance(step, ProductStep) for step in steps_in([node]))
        ]
        if not (options.blocks and len(busy) == 1) or options.pingpong:
            return None
        loop = nodes[busy[0]]
        rotation = Rotation.of(consumer, loop) if isinstance(loop, Loop) else None
        if rotation is None:
            return None
        carry = Carry(rotation, nodes[: busy[0]], nodes[busy[0] + 1 :])
        return carry if carry._is_safe() else None

    def _is_safe(self) -> bool:
        """Whether the two tiles' steps, as they are interleaved, share no tile, slot or changing scalar."""
        rotation, memory = self.rotation, self.consumer.memory
        moved = touched(*self.late, *self.after, rotation.tail)
        changing = [each for each in memory.kernel.scalars if each not in memory.definitions]
        spans_loop = [each.ring for each in self.consumer.lifetimes if each.last is rotation.loop]
        return (
            moved.isdisjoint(touched(*self.early, *rotation.head))
            and not any(each.ring.holds(touched(*self.late, *self.after)) for each in self.consumer.lifetimes)
            and spans_loop == rotation.outer_rings
            and all(isinstance(node, Step) and not ir.mentions(node.stmt, *changing) for node in self.late)
            and all(not isinstance(step, StoreStep) for step in steps_in(self.before))
        )

    def code(self) -> tuple[Code, Code]:
        """The code for a tile, and what ends the block's last."""
        consumer, rotation, memory = self.consumer, self.rotation, self.consumer.memory
        owed = memory.variable("owed", self.NOTHING)
        kept, keep = self._keep_scalars()

        def epilogue(running: list["Group"]) -> Code:
            return ir.substitute(ir.seq(consumer.sequence(self.after, running)), kept)

        settle = [
            ir.when(owed == self.PRODUCT_AND_EPILOGUE, consumer.run([rotation.tail])),
            ir.when(owed != self.NOTHING, epilogue([])),
        ]
        acquire = [each.ring.acquire() for each in consumer.lifetimes if each.first is rotation.loop]
        has_steps, running = rotation.loop.count > 0, list["Group"]()
        products = [
            consumer.sequence([rotation.tail], running),
            acquire,
            rotation.first(consumer.sequence(rotation.head, running)),
        ]
        together = [consumer.in_turn(products), epilogue(running), consumer.sequence(self.late, running)]
        together += [consumer.idle.hold_back(), consumer.wait_for(running, len(running))]
        apart = [settle, consumer.run(self.late), acquire]
        apart.append(ir.when(has_steps, rotation.first(consumer.run(rotation.head))))
        tile = [
            consumer.run(self.early),
            ir.when(tirx.all(owed == self.PRODUCT_AND_EPILOGUE, has_steps), together, apart),
            ir.assign(owed, tirx.Select(has_steps, self.PRODUCT_AND_EPILOGUE, self.EPILOGUE)),
            rotation.if_any(rotation.after_first_product()),
            keep,
        ]
        return tile, settle

    def _keep_scalars(self) -> tuple[dict[Expr, Expr], Code]:
        """Copies of the grid's indices and the scalars, for an epilogue that runs in the next tile."""
        memory = self.consumer.memory
        kept = {axis: memory.variable("kept", 0) for axis in memory.kernel.axes}
        code = [ir.assign(copy, axis) for axis, copy in kept.items()]
        earlier = {
            node.stmt.buffer for node in walk([*self.before, self.rotation.loop]) if isinstance(node, Assign)
        }
        for scalar in memory.kernel.scalars:
            if scalar in earlier:
                kept[scalar] = memory.like(scalar)
                for at in ndindex(*map(int, scalar.shape)):
                    code.append(ir.assign(kept[scalar][at], scalar[at]))
        return kept, code
