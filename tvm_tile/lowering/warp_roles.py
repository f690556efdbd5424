"""The Hopper skeleton: a producer warpgroup loads operands while consumer warpgroups multiply them."""

from tvm import tirx

from .. import ir
from ..engines.engine import CudaEngine
from ..engines.instructions import ptx, sync_block, thread
from ..ir import Code, Expr
from ..tile.kernel import Assign, Branch, Loop, Node, resolve, walk
from . import dependent_launch, tma
from .arrays import Arrays
from .consumer import Consumer, Lifetime
from .memory import Memory
from .rings import PRODUCERS, Ring
from .schedule import Planned
from .skeleton import Launch, at_block, block_count, control, cuda_kernel
from .stores import finish_tma_stores
from .work import Work, touched, works

REGISTERS = {256: (40, 232), 384: (32, 160)}
"""For a number of consumer threads, how the register file is shared: (each producer, each consumer)."""
COPYING_REGISTERS = {256: (56, 224), 384: (56, 152)}


def lower(planned: Planned, arrays: Arrays) -> Launch:
    assert isinstance(planned.engine, CudaEngine)
    kernel, consumers = planned.kernel, planned.arrangement.threads
    memory, maps = Memory(kernel, planned.arrangement, arrays), tma.TensorMaps(arrays)
    # The shuffle tells the compiler that the value is the same across a warp.
    memory.warp = memory.variable(
        "warp", tirx.op.tvm_warp_shuffle(ir.u32(0xFFFFFFFF), thread() // 32, 0, 32, 32)
    )
    lifetimes = _find_rings(
        memory, maps, kernel.body, 1, kernel.options.cluster == 2 and _in_lockstep(memory)
    )
    rings = [each.ring for each in lifetimes]
    memory.clustered = any(ring.multicast for ring in rings)

    block, total = ir.Var("block", "int32"), block_count(kernel)
    most = (
        kernel.options.blocks and -(-kernel.options.blocks // kernel.options.cluster) * kernel.options.cluster
    )
    blocks = tirx.min(total, most) if most else total

    def each_block(body: Code) -> Code:
        if not most:
            return at_block(kernel, block, body)
        return ir.rolled(
            tirx.ceildiv(total - block, most), lambda n: at_block(kernel, block + n * most, body), "turn"
        )

    def produce(nodes: list[Node]) -> Code:
        starts = {id(ring.loads[-1]): ring for ring in rings}
        return [
            control(node, produce) if not isinstance(node, Work) else starts[id(node)].fill(block % 2)
            for node in nodes
            if not isinstance(node, Work) or id(node) in starts
        ]

    copying = any(ring.needs_threads for ring in rings)
    producer = [ir.when(copying or thread() == consumers, each_block(produce(kernel.body)))]
    reader = Consumer(memory, planned.engine, maps, lifetimes)
    consumer = [reader.around(each_block(reader.code(kernel.body))), finish_tma_stores()]
    if shares := (COPYING_REGISTERS if copying else REGISTERS).get(consumers):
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
    # No block of a cluster may start before the other's barriers exist, or leave while they are in use.
    meet = [ptx("barrier.cluster.arrive"), ptx("barrier.cluster.wait")] if memory.clustered else None
    body = [
        [ir.when(thread() == 0, setup), meet or sync_block()],
        dependent_launch.wait_for_earlier_kernels(),
        ir.when(memory.warp >= consumers // 32, [producer, meet], [consumer, meet]),
    ]
    code = cuda_kernel(memory, block, blocks, consumers + PRODUCERS, body)
    return Launch(code, maps.host, memory.shared_bytes)


def _in_lockstep(memory: Memory) -> bool:
    """Whether the two blocks of a cluster take the same path through the kernel."""
    kernel = memory.kernel
    choices: list[Expr] = []
    for node in walk(kernel.body):
        if isinstance(node, Loop | Branch) and any(work.kind == "copy" for work in works([node])):
            choices += [node.start, node.count] if isinstance(node, Loop) else [node.condition]
    return not ir.mentions(resolve(choices, memory.definitions), kernel.axes[-1], *kernel.scalars)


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
