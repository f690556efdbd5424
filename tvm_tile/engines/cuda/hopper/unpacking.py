"""Loops like a quantised product's, in which half of a Query is computed while the other is multiplied."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cuda.maps import map_by_element
from tvm_tile.engines.cuda.staged import map_with_matrices
from tvm_tile.engines.cuda.tma import fence
from tvm_tile.engines.instructions import sync_warp
from tvm_tile.ir import Code, Stmt
from tvm_tile.kernel.steps import MapStep, ProductStep, split_leading_scalars
from tvm_tile.kernel.tree import Loop, Node, to_code

from .ordering import wait_for_products
from .rings import Ring

if TYPE_CHECKING:
    from .consumer import Consumer


@dataclass(frozen=True, eq=False, kw_only=True)
class _Columns(MapStep):
    """A map of the tile's columns from `first` on."""

    first: int

    @cached_property
    def stmt(self) -> Stmt:
        i, j = self.position
        return tirx.BufferStore(self.tile, self.value, [i, j + self.first])


@dataclass(frozen=True)
class Unpacking:
    """A loop that only computes a Query in registers from the tiles of one ring, and multiplies it."""

    consumer: "Consumer"
    loop: Loop
    scalars: list[Node]
    query: MapStep
    product: ProductStep
    ring: Ring

    @staticmethod
    def of(consumer: "Consumer", loop: Loop, nodes: list[Node]) -> "Unpacking | None":
        scalars, steps = split_leading_scalars(nodes)
        if not consumer.memory.kernel.options.unpack_ahead or loop.stages == 1 or len(steps) != 2:
            return None
        query, product = steps
        if not (isinstance(query, MapStep) and isinstance(product, ProductStep)):
            return None
        lifetimes = [each for each in consumer.lifetimes if each.first is query or each.first is product]
        has_one_ring = len(lifetimes) == 1 and lifetimes[0].first is query and lifetimes[0].last is product
        is_operand = query.writes[0] == product.left and product.left in consumer.in_registers(product)
        depth = product.code  # A scheduled product's outermost loop.
        has_halves = isinstance(depth, tirx.For) and int(depth.extent) % 2 == 0 and query.shape[1] % 32 == 0
        # Only a first half could overwrite the sums, and only whole tiles in registers line up.
        is_apart = product not in consumer.overwriting and not consumer.in_registers(query)
        if not (has_one_ring and is_operand and has_halves and is_apart):
            return None
        return Unpacking(consumer, loop, scalars, query, product, lifetimes[0].ring)

    def iteration(self) -> Code:
        """It leaves the second half's product running, and its slot taken."""
        loop, ring = self.loop, self.ring
        return (
            to_code(self.scalars, lambda node: node.stmt),
            ring.acquire(),
            self._half(0),
            ir.when(loop.var > loop.start, ring.release()),
            self._half(1),
            # Only a proxy fence keeps TMA's refill behind plain loads.
            [fence(), sync_warp(), ring.advance()],
        )

    def _half(self, half: int) -> Code:
        depth = self.product.code
        count = int(depth.extent) // 2
        pieces = ir.unrolled(count, lambda k: ir.substitute(depth.body, {depth.loop_var: k + half * count}))
        return (
            self._compute(half),
            self.consumer.start(replace(self.product, code=pieces)),
            # This frees the other half's registers. Anywhere else, it makes ptxas serialise the products.
            wait_for_products(1),
        )

    def _compute(self, half: int) -> Code:
        query, memory = self.query, self.consumer.memory
        (i, j), (rows, columns) = query.position, query.shape
        first = half * columns // 2
        step = _Columns(
            reads=query.reads,
            writes=query.writes,
            position=query.position,
            shape=(rows, columns // 2),
            tile=query.tile,
            value=query.at(query.value, i, j + first),
            first=first,
        )
        layout = self.consumer.context.layout_of(step)
        return memory.lower(map_with_matrices(memory, step, layout) or map_by_element(step, layout))
