"""The Hopper skeleton: a producer warpgroup loads operands while consumer warpgroups multiply them."""

from dataclasses import replace

from tvm import tirx

from .. import ir
from ..engines.engine import CudaEngine
from ..engines.instructions import elect, ptx, sync_block, thread
from ..engines.storage import Registers
from ..ir import Code, Expr
from ..tile.kernel import Assign, Branch, Kernel, Loop, Node, resolve, scalar_code, walk
from . import dependent_launch, tma
from .arrays import Arrays
from .consumer import Consumer, Lifetime
from .memory import Memory
from .pingpong import TEAMS, PingPong
from .rings import PRODUCERS, Ring, by_one_producer
from .schedule import Planned
from .skeleton import Launch, at_block, block_count, control, cuda_kernel
from .stores import finish_tma_stores, staging_bytes
from .work import Work, is_kind, touched, works

REGISTERS = {256: (40, 232), 384: (32, 160)}
"""For a number of consumer threads, how the register file is shared: (each producer, each consumer)."""
COPYING_REGISTERS = {256: (56, 224), 384: (56, 152)}
FEW_REGISTERS = {256: 96, 384: 56}
"""Tiles of up to this many registers fit an even share, and the rest of a consumer's values with them."""
WARM = 1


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
        memory, maps, kernel.body, 1, kernel.options.cluster == 2 and _in_lockstep(memory)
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

    def produce(nodes: list[Node]) -> Code:
        starts = {id(ring.loads[-1]): ring for ring in rings}
        return [
            starts[id(node)].fill(block % 2, not copying)
            if isinstance(node, Work)
            else control(node, produce)
            for node in nodes
            if not isinstance(node, Work) or id(node) in starts
        ]

    filled, drained = each_tile(produce(kernel.body)), [ring.drain() for ring in rings if ring.multicast]
    if copying:
        landed = ptx("cp.async.wait_all") if any(ring.runs_ahead for ring in rings) else None
        producer = [filled, landed, by_one_producer(memory, drained) if drained else None]
    else:
        producer = [by_one_producer(memory, [filled, drained])]
    pingpong = PingPong(memory, rings) if kernel.options.pingpong else None
    reader = Consumer(memory, planned.engine, maps, lifetimes)
    consumer = [reader.around(each_tile(reader.tile(pingpong), pingpong)), finish_tma_stores()]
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
        dependent_launch.wait_for_earlier_kernels(),
        ir.when(memory.warp >= memory.warps, producer, consumer),
    ]
    # One warp can drive TMA, which leaves registers for more blocks. setmaxnreg takes whole warpgroups.
    producers = PRODUCERS if copying or shares else 32
    code = cuda_kernel(memory, block, blocks, 32 * memory.warps + producers, body)
    return Launch(code, maps.host, memory.shared_bytes)


def _warm_cache(kernel: Kernel, rings: list[Ring], rank: Expr) -> Code:
    """Prefetch a tile's first operands while the kernel before still runs. L2 sees its writes."""
    windows = [box.window for ring in rings for box, _ in ring.boxes if box]
    if (
        not WARM
        or not windows
        or ir.array_reads([scalar_code(kernel.body), [each.origin() for each in windows]])
    ):
        return None  # The kernel before may not have written what says where they are.
    starts = {id(ring.loads[-1]): ring for ring in rings}

    def first_steps(nodes: list[Node]) -> Code:
        code = []
        for node in nodes:
            if isinstance(node, Loop):
                steps = node.stages * WARM if node.stages > 1 else 1
                node = replace(node, count=tirx.min(node.count, steps), annotations={"disable_unroll": True})
            if not isinstance(node, Work):
                code.append(control(node, first_steps))
            elif id(node) in starts:
                code.append(starts[id(node)].prefetch(rank))
        return code

    return first_steps(kernel.body)


def _register_shares(memory: Memory, copying: bool) -> tuple[int, int] | None:
    """The registers of each producer and each consumer, if the consumers need more than an even share."""
    held = sum(
        storage.layout.registers * ir.itemsize(memory.kernel.tiles[name].dtype) // 4
        for name, storage in memory.arrangement.storage.items()
        if isinstance(storage, Registers)
    )
    consumers = 32 * memory.warps
    if consumers not in REGISTERS or held <= FEW_REGISTERS[consumers]:
        return None
    return (COPYING_REGISTERS if copying else REGISTERS)[consumers]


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
            spans[first, after, updates] = [node for node in nodes if any(node is each for each in loads)]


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
