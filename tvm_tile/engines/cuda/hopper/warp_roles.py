"""The Hopper pipeline: a producer warpgroup loads operands while consumer warpgroups multiply them."""

from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.control_flow import at_block, block_count
from tvm_tile.engines.cuda import dependent_launch, tma
from tvm_tile.engines.cuda.allocation import Memory, round_up
from tvm_tile.engines.cuda.kernel_body import cuda_kernel
from tvm_tile.engines.cuda.stores import drain_tma_stores, staging_bytes
from tvm_tile.engines.engine import Arranged, CudaEngine, Variant
from tvm_tile.engines.instructions import ptx, sync_block, thread
from tvm_tile.engines.storage import Registers
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    MapStep,
    ProductStep,
    steps_in,
)

from .consumer import Consumer
from .lifetimes import find_lifetimes
from .ordering import Idle
from .pingpong import TEAMS, PingPong
from .producer import Producer
from .rings import PRODUCERS
from .rotation import Carry


class Shares(NamedTuple):
    """The registers of each thread in either role."""

    producer: int
    consumer: int


REGISTERS = {256: Shares(40, 232), 384: Shares(32, 160)}
"""For a number of consumer threads, how the register file is shared."""
COPYING_REGISTERS = {256: Shares(56, 224), 384: Shares(56, 152)}
COMPUTING_REGISTERS = Shares(120, 192), Shares(104, 200)
"""For two warpgroups with some to spare, beside a producer that computes its operands."""
MOST_REGISTERS = Shares(24, 240)
"""For two warpgroups that need all that they can get, beside a producer that only drives TMA."""
FEW_REGISTERS = {256: 96, 384: 56}
"""Tiles of up to this many registers fit an even share, and the rest of a consumer's values with them."""
OTHER_REGISTERS = 28
"""What a consumer needs beside the operands and sums of its products."""
EPILOGUE_REGISTERS = 72
"""What it needs beside them in a long epilogue."""


def lower(arranged: Arranged, arrays: Arrays) -> Variant:
    assert isinstance(arranged.engine, CudaEngine)
    kernel = arranged.kernel
    memory, maps = Memory(kernel, arranged.arrangement, arrays, "sm_90a"), tma.TensorMaps(arrays)
    memory.has_producers = True
    memory.teams = TEAMS if kernel.options.pingpong else 1
    # The shuffle tells the compiler that the value is the same across a warp.
    memory.warp = memory.variable(
        "warp", tirx.op.tvm_warp_shuffle(ir.u32(0xFFFFFFFF), thread() // 32, 0, 32, 32)
    )
    for step in steps_in(kernel.body):
        if isinstance(step, MapStep) and memory.is_in_shared(step.writes[0]):
            memory.region(step.writes[0], memory.teams)  # Each team computes its own.
            memory.slots[step.writes[0]] = memory.team
    lifetimes = find_lifetimes(memory, maps)
    rings = [each.ring for each in lifetimes]
    memory.clustered = any(ring.multicast for ring in rings)
    memory.staging_bytes = staging_bytes(memory)

    block, total = ir.Var("block", "int32"), block_count(kernel)
    most = round_up(kernel.options.blocks, kernel.options.cluster) if kernel.options.blocks else None
    blocks = tirx.min(total, most) if most else total

    def each_tile(body: Code, pingpong: PingPong | None = None) -> Code:
        if not most:
            return at_block(kernel, block, body)

        def tile(n: Expr) -> Code:
            return at_block(kernel, block + n * most, body)

        count = tirx.ceildiv(total - block, most)
        return pingpong.each_tile(count, tile) if pingpong else ir.rolled(count, tile, "turn")

    idle = Idle(memory)
    producer = Producer(memory, rings, block % 2, idle)
    consumer = Consumer(memory, arranged.engine, maps, lifetimes, idle)
    pingpong = PingPong(memory, rings) if kernel.options.pingpong else None
    carry = Carry.of(consumer)
    tile, last = carry.code() if carry else (consumer.tile(pingpong), None)
    loading = [producer.around(each_tile(producer.tile()))]
    computing = [
        dependent_launch.wait_for_earlier_kernels(kernel),
        consumer.around([each_tile(tile, pingpong), last]),
        drain_tma_stores(),
    ]
    shares = _register_shares(memory, producer)
    if shares:
        loading.insert(0, ptx("setmaxnreg.dec.sync.aligned.u32", shares.producer))
        computing.insert(0, ptx("setmaxnreg.inc.sync.aligned.u32", shares.consumer))

    setup = [
        [ptx("prefetch.tensormap", tirx.address_of(each)) for each in maps.maps.values()],
        idle.initialise(),
        [ring.initialise() for ring in rings],
        ptx("fence.mbarrier_init.release.cluster"),
    ]
    # No block of a cluster may start before the other's barriers exist. The fence has released them.
    cluster_sync = (
        [ptx("barrier.cluster.arrive.relaxed"), ptx("barrier.cluster.wait")] if memory.clustered else None
    )
    zeros = [
        ir.when(short.remainder > 0, at_block(kernel, block, short.zero_ahead()))
        for ring in rings
        for short in ring.short.values()
    ]
    body = [
        [ir.when(thread() == 0, setup), zeros, cluster_sync or sync_block()],
        ir.when(memory.warp >= memory.warps, loading, computing),
    ]
    # One warp can drive TMA, which leaves registers for more blocks. setmaxnreg takes whole warpgroups.
    producers = PRODUCERS if producer.is_copying or shares else 32
    code = cuda_kernel(memory, block, blocks, 32 * memory.warps + producers, body)
    return Variant(code, maps.host, memory.shared_bytes, memory.slot_counts)


def _register_shares(memory: Memory, producer: Producer) -> Shares | None:
    """The registers of each producer and each consumer, if the consumers need more than an even share."""
    held = {
        name: storage.layout.registers * ir.itemsize(memory.kernel.tiles[name].dtype) // 4
        for name, storage in memory.arrangement.storage.items()
        if isinstance(storage, Registers)
    }
    consumers = 32 * memory.warps
    if consumers not in REGISTERS or sum(held.values()) <= FEW_REGISTERS[consumers]:
        return None
    multiplied = {
        name for step in steps_in(memory.kernel.body) if isinstance(step, ProductStep) for name in step.reads
    }
    # Short of registers, ptxas would run the products one by one, which is far worse than a producer's spill.
    in_products = sum(held.get(name, 0) for name in multiplied)
    needed = in_products + OTHER_REGISTERS
    if producer.is_copying and needed <= COPYING_REGISTERS[consumers].consumer:
        offers = COMPUTING_REGISTERS if producer.is_computing and consumers == 256 else ()
        enough = (each for each in offers if each.consumer >= in_products + EPILOGUE_REGISTERS)
        return next(enough, COPYING_REGISTERS[consumers])
    if not producer.is_copying and consumers == 256 and needed > REGISTERS[consumers].consumer:
        return MOST_REGISTERS
    return REGISTERS[consumers]
