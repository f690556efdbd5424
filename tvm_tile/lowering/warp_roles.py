"""The Hopper skeleton: a producer warpgroup loads operands while consumer warpgroups multiply them."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from tvm import tirx

from .. import ir
from ..engines.engine import CudaEngine
from ..engines.instructions import elect, ptx, sync_block, thread
from ..engines.storage import Registers, Shared
from ..ir import Code, Expr
from ..tile.kernel import Assign, Branch, Kernel, Loop, Node, resolve, scalar_code, walk
from . import dependent_launch, tma
from .arrays import Arrays
from .consumer import Consumer, Lifetime, need_scalars
from .memory import Memory
from .pingpong import TEAMS, PingPong
from .rings import PRODUCERS, Ring, by_one_producer
from .rotation import Carry
from .schedule import Planned
from .skeleton import Launch, at_block, block_count, control, cuda_kernel
from .stores import PIECE_BYTES, finish_tma_stores, staging_bytes, staging_room
from .work import Work, is_kind, touched, works

REGISTERS = {256: (40, 232), 384: (32, 160)}
"""For a number of consumer threads, how the register file is shared: (each producer, each consumer)."""
COPYING_REGISTERS = {256: (56, 224), 384: (56, 152)}
FEW_REGISTERS = {256: 96, 384: 56}
"""Tiles of up to this many registers fit an even share, and the rest of a consumer's values with them."""
OTHER_REGISTERS = 28
"""What a consumer needs beside the operands and sums of its products."""
WARM = 1
DOUBLE = True
SPLIT = True
EARLY = True


def lower(planned: Planned, arrays: Arrays) -> Launch:
    assert isinstance(planned.engine, CudaEngine)
    kernel = planned.kernel
    memory, maps = Memory(kernel, planned.arrangement, arrays), tma.TensorMaps(arrays)
    memory.teams = TEAMS if kernel.options.pingpong else 1
    # The shuffle tells the compiler that the value is the same across a warp.
    memory.warp = memory.variable(
        "warp", tirx.op.tvm_warp_shuffle(ir.u32(0xFFFFFFFF), thread() // 32, 0, 32, 32)
    )
    lifetimes = _find_rings(
        memory, maps, kernel.body, _outer_stages(memory), kernel.options.cluster == 2 and _in_lockstep(memory)
    )
    rings = [each.ring for each in lifetimes]
    memory.clustered = any(ring.multicast for ring in rings)
    memory.staging_bytes = staging_bytes(memory)

    block, total = ir.Var("block", "int32"), block_count(kernel)
    most = (
        kernel.options.blocks and -(-kernel.options.blocks // kernel.options.cluster) * kernel.options.cluster
    )
    blocks = tirx.min(total, most) if most else total

    def each_tile(body: Code, pingpong: PingPong | None = None) -> Code:
        if not most:
            return at_block(kernel, block, body)

        def tile(n: Expr) -> Code:
            return at_block(kernel, block + n * most, body)

        count = tirx.ceildiv(total - block, most)
        return pingpong.each_tile(count, tile) if pingpong else ir.rolled(count, tile, "turn")

    copying = any(ring.needs_threads for ring in rings)

    reader = Consumer(memory, planned.engine, maps, lifetimes)
    wait = dependent_launch.wait_for_earlier_kernels()

    def produce(own: list[Ring]) -> Code:
        def fills(nodes: list[Node]) -> Code:
            return _for_rings(nodes, own, lambda ring: ring.fill(block % 2, not copying))

        # Where its first tile lies is worked out while the kernel before still runs.
        scalars = [
            *takewhile(
                _is_arithmetic,
                (node for node in kernel.body if not isinstance(node, Work) or node.kind == "copy"),
            )
        ]
        rest = [node for node in kernel.body if not any(node is each for each in scalars)]
        if not EARLY:
            return wait, each_tile(fills(kernel.body))
        ready = fills(scalars), need_scalars(memory, scalars, rest, copies=True), reader.hold_back()
        return each_tile([ready, wait, fills(rest)])

    def drain(own: list[Ring]) -> Code:
        return [ring.drain() for ring in own if ring.multicast]

    # A lone slot is free late. With a warp of its own, it does not hold up the next tile's other loads.
    lone = [ring for ring in rings if SPLIT and most and ring.stages == 1]
    crews = [crew for crew in ([ring for ring in rings if ring not in lone], lone) if crew] or [[]]
    if copying:
        landed = ptx("cp.async.wait_all") if any(ring.runs_ahead for ring in rings) else None
        producer = [
            produce(rings),
            landed,
            by_one_producer(memory, drain(rings)) if memory.clustered else None,
        ]
    else:
        producer = [by_one_producer(memory, [produce(crew), drain(crew)], n) for n, crew in enumerate(crews)]
    pingpong = PingPong(memory, rings) if kernel.options.pingpong else None
    carry = Carry.of(reader)
    tile, last = carry.code() if carry else (reader.tile(pingpong), None)
    consumer = [wait, reader.around([each_tile(tile, pingpong), last]), finish_tma_stores()]
    shares = _register_shares(memory, copying)
    if shares:
        producer.insert(0, ptx("setmaxnreg.dec.sync.aligned.u32", shares[0]))
        consumer.insert(0, ptx("setmaxnreg.inc.sync.aligned.u32", shares[1]))

    prefetch = [ptx("prefetch.tensormap", tirx.address_of(each)) for each in maps.maps.values()]
    idle = (
        None
        if reader.idle_barrier is None
        else ptx("mbarrier.init.shared.b64", reader.idle_barrier, ir.u32(1))
    )
    setup = [
        prefetch,
        idle,
        [ring.initialise() for ring in rings],
        ptx("fence.mbarrier_init.release.cluster"),
    ]
    # No block of a cluster may start before the other's barriers exist. The fence has released them.
    meet = [ptx("barrier.cluster.arrive.relaxed"), ptx("barrier.cluster.wait")] if memory.clustered else None
    warming = _warm_cache(kernel, rings, block % 2)
    body = [
        [ir.when(thread() == 0, setup), meet or sync_block()],
        ir.when(memory.warp == 0, ir.when(elect(), at_block(kernel, block, warming))) if warming else None,
        ir.when(memory.warp >= memory.warps, producer, consumer),
    ]
    # One warp can drive TMA, which leaves registers for more blocks. setmaxnreg takes whole warpgroups.
    producers = PRODUCERS if copying or shares else 32 * len(crews)
    code = cuda_kernel(memory, block, blocks, 32 * memory.warps + producers, body)
    return Launch(code, maps.host, memory.shared_bytes)


def _is_arithmetic(node: Node) -> bool:
    return isinstance(node, Assign) and not ir.array_reads(node.stmt)


def _warm_cache(kernel: Kernel, rings: list[Ring], rank: Expr) -> Code:
    """Prefetch a tile's first operands while the kernel before still runs. L2 sees its writes."""
    windows = [box.window for ring in rings for box, _ in ring.boxes if box]
    if (
        not WARM
        or not windows
        or ir.array_reads([scalar_code(kernel.body), [each.origin() for each in windows]])
    ):
        return None  # The kernel before may not have written what says where they are.

    def first_steps(loop: Loop) -> Loop:
        steps = loop.stages * WARM if loop.stages > 1 else 1
        return replace(loop, count=tirx.min(loop.count, steps), annotations={"disable_unroll": True})

    return _for_rings(kernel.body, rings, lambda ring: ring.prefetch(rank), first_steps)


def _for_rings(
    nodes: list[Node],
    rings: list[Ring],
    fill: Callable[[Ring], Code],
    change: Callable[[Loop], Loop] = lambda loop: loop,
) -> Code:
    """The scalars, loops and branches of `nodes`, with `fill` in the place of each ring's last load."""
    starts = {id(ring.loads[-1]): ring for ring in rings}

    def code(nodes: list[Node]) -> Code:
        found = []
        for node in nodes:
            if not isinstance(node, Work):
                found.append(control(change(node) if isinstance(node, Loop) else node, code))
            elif id(node) in starts:
                found.append(fill(starts[id(node)]))
        return found

    return code(nodes)


def _outer_stages(memory: Memory) -> int:
    """The slots of what is loaded outside loops. With two, a block's next tile loads during this one."""

    def ring_bytes(nodes: list[Node], stages: int) -> int:
        total = 0
        for node in nodes:
            if isinstance(node, Loop):
                total += ring_bytes(node.body, node.stages)
            elif isinstance(node, Branch):
                total += ring_bytes(node.body + node.otherwise, 1)
            elif isinstance(node, Work) and node.kind == "copy":
                storage = memory.arrangement.storage[node.writes[0]]
                assert isinstance(storage, Shared)
                total += -(-storage.nbytes * stages // 1024) * 1024
        return total

    has_room = staging_room(memory, ring_bytes(memory.kernel.body, 2)) >= PIECE_BYTES
    return 2 if DOUBLE and memory.kernel.options.blocks and has_room else 1


def _register_shares(memory: Memory, copying: bool) -> tuple[int, int] | None:
    """The registers of each producer and each consumer, if the consumers need more than an even share."""
    held = {
        name: storage.layout.registers * ir.itemsize(memory.kernel.tiles[name].dtype) // 4
        for name, storage in memory.arrangement.storage.items()
        if isinstance(storage, Registers)
    }
    consumers = 32 * memory.warps
    if consumers not in REGISTERS or sum(held.values()) <= FEW_REGISTERS[consumers]:
        return None
    multiplied = {name for work in works(memory.kernel.body) if work.kind == "product" for name in work.reads}
    # Short of registers, ptxas would run the products one by one, which is far worse than a producer's spill.
    needed = sum(held.get(name, 0) for name in multiplied) + OTHER_REGISTERS
    return (COPYING_REGISTERS if copying and needed <= COPYING_REGISTERS[consumers][1] else REGISTERS)[
        consumers
    ]


def _in_lockstep(memory: Memory) -> bool:
    """Whether the two blocks of a cluster take the same path through the kernel."""
    kernel = memory.kernel
    choices: list[Expr] = []
    for node in walk(kernel.body):
        if isinstance(node, Loop | Branch) and any(work.kind == "copy" for work in works([node])):
            choices += [node.start, node.count] if isinstance(node, Loop) else [node.condition]
    return not ir.mentions(resolve(choices, memory.definitions), kernel.axes[-1], *kernel.scalars)


def _join_staged(spans: dict[tuple[int, int, int], list[Work]], nodes: list[Node]) -> None:
    """Put what a Query is computed from in one ring with the operand that it then meets."""
    for first, last, updates in list(spans):
        later = (n for n in range(last + 1, len(nodes)) if isinstance(nodes[n], Work | Loop | Branch))
        after = next((n for n in later if not is_kind(nodes[n], "copy")), None)
        if (
            first < last
            or after is None
            or not (is_kind(nodes[last], "map") and is_kind(nodes[after], "product"))
        ):
            continue
        if operands := spans.pop((after, after, updates), None):
            loads = spans.pop((first, last, updates)) + operands
            spans[first, after, updates] = [
                work for work in works(nodes) if any(work is each for each in loads)
            ]


def _find_rings(
    memory: Memory, maps: tma.TensorMaps, nodes: list[Node], stages: int, may_share: bool
) -> list[Lifetime]:
    spans: dict[tuple[int, int, int], list[Work]] = {}
    updates = 0  # A ring is filled all at once, so no scalar may change between its loads.
    for n, node in enumerate(nodes):
        assigned = (each.stmt.buffer for each in walk([node]) if isinstance(each, Assign))
        updates += any(scalar not in memory.definitions for scalar in assigned)
        if isinstance(node, Work) and node.kind == "copy":
            readers = [m for m in range(n + 1, len(nodes)) if node.writes[0] in touched(nodes[m])]
            if readers:
                spans.setdefault((readers[0], readers[-1], updates), []).append(node)
    _join_staged(spans, nodes)
    found = [
        Lifetime(Ring(memory, maps, loads, stages, may_share), nodes[first], nodes[last])
        for (first, last, _), loads in spans.items()
    ]
    for node in nodes:
        if isinstance(node, Loop):
            found += _find_rings(memory, maps, node.body, node.stages, may_share)
        elif isinstance(node, Branch):
            found += [
                each
                for side in (node.body, node.otherwise)
                for each in _find_rings(memory, maps, side, 1, may_share)
            ]
    return found
