"""The consumers' side of the Hopper pipeline. Products run in the background until they are needed."""

from dataclasses import dataclass, field

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cuda.allocation import Memory
from tvm_tile.engines.cuda.emitters import Context, emit
from tvm_tile.engines.cuda.loops import iterate
from tvm_tile.engines.cuda.scalar_sums import control_in_warps
from tvm_tile.engines.cuda.tma import TensorMaps, fence
from tvm_tile.engines.engine import CudaEngine
from tvm_tile.engines.instructions import ptx, sync_warp
from tvm_tile.engines.storage import Registers
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    MapStep,
    ProductStep,
    is_zero_fill,
    steps_in,
    touched,
)
from tvm_tile.kernel.tree import Loop, Node, Step

from .lifetimes import Lifetime
from .ordering import Idle, need_scalars, wait_for_products
from .pingpong import PingPong
from .rings import Ring
from .rotation import Rotation
from .unpacking import Unpacking

# TVM's own helper for this, T.cuda.wgmma.noop_barrier, crashes its code generator.
PIN = '__forceinline__ __device__ void tt_pin_{0}({0}& r) {{ asm volatile("" : "+{1}"(r) :: "memory"); }}\n'
LAG_BARRIER = 8
"""The named barriers from 1 pass turns, those from 4 join a warpgroup, and the last two join a team."""


@dataclass
class Group:
    """A product that has been started."""

    step: ProductStep
    releases: list[Code] = field(default_factory=list)
    """What frees its operands' slots when it is done."""


class Consumer:
    def __init__(
        self, memory: Memory, engine: CudaEngine, maps: TensorMaps, lifetimes: list[Lifetime], idle: Idle
    ) -> None:
        self.memory, self.lifetimes = memory, lifetimes
        self.context = Context(memory, engine, maps=maps)
        self.overwriting: set[Node] = set()
        self.groups = memory.arrangement.threads // 128
        self.takes_turns = False
        self.idle = idle

    def turn(self, action: str, ahead: int = 0) -> Expr:
        """Wait for a warpgroup's turn at the tensor cores ("sync"), or give it its turn ("arrive")."""
        barrier = 1 + (self.memory.warp // 4 + ahead) % self.groups
        return ptx(f"bar.{action}", ir.u32(barrier), ir.u32(256))

    def in_turn(self, products: Code) -> Code:
        """Start products when the warpgroup before has started its own."""
        if self.groups == 1:
            return products
        self.takes_turns = True
        return self.turn("sync"), products, self.turn("arrive", 1)

    def around(self, code: Code) -> Code:
        """All the consumers' code, with the first turn given out before it and the last taken after."""
        if not self.takes_turns:
            return code
        group = self.memory.warp // 4
        return (
            ir.when(group == self.groups - 1, self.turn("arrive", 1)),
            code,
            ir.when(group == 0, self.turn("sync")),
        )

    def tile(self, pingpong: PingPong | None) -> Code:
        """The code for one iteration of the grid."""
        nodes = self.prune(self.memory.kernel.body)
        loaded = {step.writes[0] for each in self.lifetimes for step in each.ring.loads}
        busy = [n for n, node in enumerate(nodes) if _has_products(node) or touched(node) & loaded]
        start, stop = (busy[0], busy[-1] + 1) if busy else (0, 0)
        running: list[Group] = []
        before, main = self.sequence(nodes[:start], running), self.sequence(nodes[start:stop], running)
        # The compiler would work out where the tile lies, with its divisions, only after the last product.
        needed = need_scalars(self.memory, nodes[:stop], nodes[stop:])
        if pingpong:
            main = [
                need_scalars(self.memory, nodes[:start], nodes[start:]),
                pingpong.take_turn(),
                main,
                pingpong.pass_turn(),
            ]
        after = self.sequence(nodes[stop:], running, overlapped=bool(running))
        return before, main, needed, after, self.wait_for(running, len(running))

    def code(self, nodes: list[Node]) -> Code:
        return self.run(self.prune(nodes))

    def run(self, nodes: list[Node]) -> Code:
        """The code for nodes that have been pruned, with all their products finished."""
        running: list[Group] = []
        return self.sequence(nodes, running), self.wait_for(running, len(running))

    def prune(self, nodes: list[Node]) -> list[Node]:
        """The consumers' nodes, less any zeroing that the next product can do for free."""
        kept = []
        for n, node in enumerate(nodes):
            if isinstance(node, Step) and is_zero_fill(node):
                user = next((later for later in nodes[n + 1 :] if node.writes[0] in touched(later)), None)
                if isinstance(user, ProductStep):
                    self.overwriting.add(user)
                    continue
            kept.append(node)
        return [node for node in kept if not isinstance(node, CopyStep)]

    def sequence(self, nodes: list[Node], running: list[Group], overlapped: bool = False) -> Code:
        """The code for `nodes`. `running` lists the unfinished products, oldest first, and is kept true."""
        code: list[Code] = []
        for node in nodes:
            is_product = isinstance(node, ProductStep)
            needed = [n + 1 for n, group in enumerate(running) if self.must_wait(node, group)]
            acquired = [each.ring for each in self.lifetimes if each.first is node]
            done = [each.ring for each in self.lifetimes if each.last is node]
            code += [
                self.idle.hold_back() if needed and overlapped else None,
                self.wait_for(running, max(needed, default=0)),
            ]
            overlapped = bool(running) and not is_product
            code.append([ring.acquire() for ring in acquired])
            if isinstance(node, ProductStep):
                code.append(self.start(node))
                running.append(Group(node))
            elif isinstance(node, Step):
                code.append(emit(self.context, node))
            elif isinstance(node, Loop):
                code.append(self.loop(node, running, done))
            else:
                code.append(control_in_warps(node, self.code))
            if any(self.is_read_by_threads(ring) for ring in done):
                # Only a proxy fence keeps TMA's refill behind plain loads. Then one lane frees the slot.
                code += [fence(), sync_warp()]
            code += [[ring.advance(), self.release(ring, running)] for ring in done]
        return code

    def release(self, ring: Ring, running: list[Group]) -> Code:
        """Free a ring's slot now, or leave that to the last running product that reads it."""
        readers = [group for group in running if ring.holds(group.step.reads)]
        if not readers:
            return ring.release()
        readers[-1].releases.append(ring.release())
        return None

    def is_read_by_threads(self, ring: Ring) -> bool:
        read = {
            name
            for step in steps_in(self.memory.kernel.body)
            if not isinstance(step, ProductStep)
            for name in step.reads
        }
        return ring.holds(read)

    def must_wait(self, node: Node, group: Group) -> bool:
        if isinstance(node, ProductStep):
            return False  # Products are ordered among themselves, and write nothing but accumulators.
        written = {step.writes[0] for step in steps_in([node]) if isinstance(step, MapStep)}
        shares_registers = not touched(node).isdisjoint(self.in_registers(group.step))
        return _has_products(node) or shares_registers or not written.isdisjoint(group.step.reads)

    def in_registers(self, step: Step) -> list[str]:
        return [name for name in step.reads if isinstance(self.memory.arrangement.storage[name], Registers)]

    def pin(self, step: Step) -> Code:
        """Keep the compiler from moving any use of a product's registers across this point."""
        code = []
        for name in self.in_registers(step):
            own = self.memory.registers(name, self.memory.kernel.tiles[name].dtype)
            code.append(_pin(own if ir.dtype_of(own) == "float32" else self.memory.words(own)))
        return code

    def start(self, step: ProductStep) -> Code:
        instructions = self.memory.lower(step.code, overwrite=step in self.overwriting)
        return (
            self.pin(step),
            ptx("wgmma.fence.sync.aligned"),
            instructions,
            ptx("wgmma.commit_group.sync.aligned"),
        )

    def wait_for(self, running: list[Group], count: int) -> Code:
        """Wait for the oldest `count` products."""
        done, running[:] = running[:count], running[count:]
        if not done:
            return None
        busy = {name for group in running for name in group.step.writes}
        pins = [self.pin(group.step) for group in done if group.step.accumulator not in busy]
        return wait_for_products(len(running)), pins, [group.releases for group in done]

    def loop(self, loop: Loop, running: list[Group], done: list[Ring]) -> Code:
        """A loop's code. Products that it leaves unfinished join `running`.

        `done` has the rings that nothing reads after the loop. Those that it frees itself are taken out.
        """
        nodes = self.prune(loop.body)
        products = [node for node in nodes if isinstance(node, ProductStep)]
        if loop.stages > 1 and products and len(steps_in(nodes)) == len(products):
            return self.chain(loop, nodes, running)
        if unpacking := Unpacking.of(self, loop, nodes):
            last = Group(unpacking.product, [unpacking.ring.release()])
            return self.run_on(loop, unpacking.iteration(), [last], running)
        if rotation := Rotation.of(self, loop):
            done[:] = [ring for ring in done if ring not in rotation.outer_rings]
            return rotation.code()
        return control_in_warps(loop, self.code)

    def chain(self, loop: Loop, nodes: list[Node], left: list[Group]) -> Code:
        """A loop of products alone. Each iteration's run on while the next iteration's start."""
        running: list[Group] = []
        body = self.sequence(nodes, running)
        earlier = [group.releases for group in running]
        iteration = [body, wait_for_products(len(running)), ir.when(loop.var > loop.start, earlier)]
        behind, ahead = self.stagger(loop, running)
        return self.run_on(loop, [behind, iteration], running, left), ahead

    def run_on(self, loop: Loop, iteration: Code, last: list[Group], left: list[Group]) -> Code:
        """A loop whose `last` products, if it has any iteration, are `left` running."""
        set_ran, ran = ir.variable("ran", loop.count > 0)
        left += [Group(group.step, [ir.when(ran, group.releases)]) for group in last]
        # Unless pinned first, the sums may be zeroed amid the products, which ptxas then runs one by one.
        pins = [self.pin(group.step) for group in last]
        return pins, set_ran, iterate(loop, [], 0, lambda *_: iteration)

    def stagger(self, loop: Loop, products: list[Group]) -> tuple[Code, Code]:
        """Have the second warpgroup's last iterations wait for the first's: (code for each, for the end).

        They then fill the first's epilogue. Only a large tile's is worth the slots that this holds up.
        """
        lag = min(2, loop.stages - 2)
        sums = sum(self.memory.arrangement.layout(group.step.accumulator).registers for group in products)
        if self.groups != 2 or lag < 1 or sums < 128 or not any(group.releases for group in products):
            return None, None
        # In a shorter loop, the first could arrive twice before the second has waited.
        is_long, is_second = loop.count > loop.stages, self.memory.warp >= 4
        waits = tirx.all(is_long, is_second, loop.var == loop.start + loop.count - lag)
        barrier = ir.u32(LAG_BARRIER), ir.u32(256)
        return (
            ir.when(waits, ptx("bar.sync", *barrier)),
            ir.when(tirx.all(is_long, tirx.Not(is_second)), ptx("bar.arrive", *barrier)),
        )


def _pin(registers: ir.Buffer) -> Code:
    c_type, constraint = ("float", "f") if ir.dtype_of(registers) == "float32" else ("unsigned", "r")

    def one(n: Expr) -> Code:
        source = PIN.format(c_type, constraint)
        return ir.builder.cuda.func_call(f"tt_pin_{c_type}", registers[n], source_code=source)

    return ir.unrolled(int(registers.shape[0]), one)


def _has_products(node: Node) -> bool:
    return any(isinstance(step, ProductStep) for step in steps_in([node]))
