"""TMA: bulk copies and reductions, of plain ranges and of tensor boxes. Both move 16-byte chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from tvm_tile.sim import tensor_map
from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.layouts import swizzle
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.addresses import RANK_SHIFT, check_alignment
from tvm_tile.sim.memory.global_races import Actor
from tvm_tile.sim.scalar_types import DTYPES, UNITS, Array
from tvm_tile.sim.syntax import Address, Operand

from .atomics import OPERATIONS, Update, in_global_memory

_CHUNK = 16
_SPACES = ("global", "shared::cta", "shared::cluster")


@dataclass
class Chunks:
    """The chunks that some of the running threads copy."""

    issuers: Array  # for each chunk, its thread's position in the group
    shared: Array
    outer: Array  # addresses in global memory, or in the source of a copy between blocks
    lengths: Array  # the bytes of each that lie within the tensor
    descriptor: tensor_map.Descriptor | None = None


Plan = Callable[[Machine], Iterator[Chunks]]


def _range_plan(d: Decoder, shared: Operand, outer: Operand) -> Plan:
    inner_start, outer_start, size = d.address(shared), d.address(outer), d.picker(d.operands[2], "u32")

    def plan(m: Machine) -> Iterator[Chunks]:
        sizes = size(m).astype(np.int64)
        if (wrong := (sizes % _CHUNK != 0) | (sizes >= 1 << 20)).any():
            detail = f"a bulk copy of {sizes[wrong.argmax()]} bytes, which must be a multiple of 16 that fits"
            raise Fault("misuse", detail, m.group.threads[wrong.argmax()])
        issuers = np.arange(len(sizes)).repeat(sizes // _CHUNK)
        offsets = np.arange(len(issuers)) * _CHUNK - (sizes.cumsum() - sizes)[issuers]
        if len(issuers):
            lengths = np.full(len(issuers), _CHUNK)
            yield Chunks(
                issuers, inner_start(m)[issuers] + offsets, outer_start(m)[issuers] + offsets, lengths
            )

    return plan


def _box_plan(d: Decoder, shared: Operand, tensor: Operand, *, stores: bool) -> Plan:
    rank = int(d.choice("1d", "2d", "3d", "4d", "5d")[0])
    d.flag("tile")
    if not isinstance(tensor, Address) or len(tensor.coordinates) != rank:
        raise d.unknown(f"expected a tensor map and {rank} coordinates")
    start, map_address = d.address(shared), d.address(tensor)
    coordinates = [d.picker(x, "s32") for x in tensor.coordinates]

    def plan(m: Machine) -> Iterator[Chunks]:
        threads, maps, starts = m.group.threads, map_address(m), start(m)
        check_alignment(maps, 64, threads, "tensor map")
        check_alignment(starts, 128, threads, "shared")
        corners = np.stack([coordinate(m) for coordinate in coordinates]).astype(np.int64)
        if stores and corners.min() < 0:
            raise Fault(
                "misuse", "a TMA store at a negative coordinate", threads[corners.min(axis=0).argmin()]
            )
        for address in np.unique(maps).tolist():
            issuers = np.flatnonzero(maps == address)
            descriptor = tensor_map.decode(
                m.global_memory.peek(address, tensor_map.SIZE, threads[issuers[0]])
            )
            if len(descriptor.shape) != rank:
                raise Fault("bad tensor map", f"a {rank}-d copy with a map of rank {len(descriptor.shape)}")
            outer, lengths = _box(descriptor, corners[:, issuers], threads[issuers])
            inner = swizzle(
                starts[issuers, None] + np.arange(outer.shape[1]) * _CHUNK, descriptor.swizzle or 16
            )
            yield Chunks(
                issuers.repeat(outer.shape[1]), inner.ravel(), outer.ravel(), lengths.ravel(), descriptor
            )

    return plan


def _box(descriptor: tensor_map.Descriptor, corners: Array, threads: Array) -> tuple[Array, Array]:
    """For each corner, the global address of each chunk of the box and its bytes within the tensor."""
    row = descriptor.box[0] * descriptor.item_size
    if descriptor.swizzle not in (0, row) and prod(descriptor.box[1:]) > 1:
        raise Fault("unsupported", f"a box row of {row} bytes under a {descriptor.swizzle}-byte swizzle")
    first = corners[0] * descriptor.item_size
    if (wrong := first % _CHUNK != 0).any():
        detail = f"the box starts {first[wrong.argmax()]} bytes into a row, which is not a multiple of 16"
        raise Fault("misaligned", detail, threads[wrong.argmax()])
    offsets = first[:, None] + np.arange(0, row, _CHUNK)
    lengths = (descriptor.shape[0] * descriptor.item_size - offsets).clip(0, _CHUNK) * (offsets >= 0)
    for axis, stride in enumerate(descriptor.strides, 1):
        index = (
            corners[axis, :, None, None] + np.arange(0, descriptor.box[axis], descriptor.steps[axis])[:, None]
        )
        inside = (index >= 0) & (index < descriptor.shape[axis])
        offsets = (index * stride + offsets[:, None]).reshape(len(threads), -1)
        lengths = (inside * lengths[:, None]).reshape(len(threads), -1)
    return descriptor.address + offsets, lengths


@handles("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(d: Decoder) -> Run:
    d.ignore("L2::", "noftz", "cta_group::1")
    d.facts.features.add("bulk")
    d.timed = True
    is_box, target, source = d.flag("tensor"), d.choice(*_SPACES), d.choice(*_SPACES)
    stores = target == "global"
    shared, outer = d.operands[1::-1] if stores else d.operands[:2]
    plan = _box_plan(d, shared, outer, stores=stores) if is_box else _range_plan(d, shared, outer)
    if stores:
        return _store(d, plan, is_box)
    if "reduce" in d.name:
        raise d.unknown("a reduction into shared memory")
    return _load(d, plan, d.operands[2 if is_box else 3 :], from_global=source == "global")


def _read_shared(m: Machine, addresses: Array, threads: Array) -> Array:
    locations = m.shared.locate(addresses, _CHUNK, threads)
    m.shared.note_visit(locations, m.clocks.tracks["bulk"].agent[threads])
    return m.shared.load(locations, _CHUNK, threads, "bulk")


def _load(d: Decoder, plan: Plan, rest: list[Operand], *, from_global: bool) -> Run:
    d.choice("mbarrier::complete_tx::bytes")
    d.facts.features.add("mbarrier")
    barrier = d.address(rest[0])
    multicast = d.picker(rest[1], "u16") if d.flag("multicast::cluster") else None

    def deliver(m: Machine, addresses: Array, values: Array, barriers: Array, issuers: Array) -> Array:
        threads = m.group.threads[issuers]
        firsts = np.flatnonzero(np.diff(issuers, prepend=-1))
        counts, leaders = np.diff(firsts, append=len(issuers)), threads[firsts]
        barrier_locations = m.shared.locate(barriers[issuers[firsts]], 8, leaders, cluster=True)
        locations = m.shared.locate(addresses, _CHUNK, threads, cluster=True)
        if (barrier_locations // m.shared.stride != locations[firsts] // m.shared.stride).any():
            raise Fault("misuse", "the mbarrier is not in the block that receives the data")
        keys = m.mbarriers.find(barrier_locations, leaders)
        m.shared.store(locations, values, threads, m.mbarriers.agents(keys).repeat(counts), bulk=True)
        m.shared.note_visit(barrier_locations, m.mbarriers.agents(keys))
        m.mbarriers.note_issue(keys, leaders)
        m.mbarriers.expect(keys, -_CHUNK * counts, leaders)
        if not from_global:
            m.mbarriers.gathered[keys, m.clocks.tracks["bulk"].agent[leaders]] = m.clocks.now + 1
        return keys

    def run(m: Machine) -> None:
        barriers, reached = barrier(m), []

        def agents(threads: Array) -> Array:
            """A read of global memory is over when its mbarrier says so."""
            locations = m.shared.locate(m.spread(barriers)[threads], 8, threads, cluster=True)
            return m.mbarriers.agents(m.mbarriers.find(locations, threads, checked=False))

        for chunks in plan(m):
            threads = m.group.threads[chunks.issuers]
            if from_global:
                values = _fetch(m, chunks, threads, Actor(agents))
            else:
                values = _read_shared(m, chunks.outer, threads)
            if multicast is None:
                reached.append(deliver(m, chunks.shared, values, barriers, chunks.issuers))
                continue
            masks, local = multicast(m)[chunks.issuers], (1 << RANK_SHIFT) - 1
            for rank in range(int(masks.max()).bit_length()):
                part, there = np.flatnonzero(masks >> rank & 1), rank + 1 << RANK_SHIFT
                if len(part):
                    addresses = chunks.shared[part] & local | there
                    reached.append(
                        deliver(m, addresses, values[part], barriers & local | there, chunks.issuers[part])
                    )
        if reached:
            m.mbarriers.advance(np.concatenate(reached))
        m.events += 1

    return run


def _fetch(m: Machine, chunks: Chunks, threads: Array, actor: Actor) -> Array:
    values = m.global_memory.load(chunks.outer, _CHUNK, threads, actor, chunks.lengths)
    if chunks.descriptor and chunks.descriptor.nan_fill:
        elements = values.view(DTYPES[chunks.descriptor.type]).reshape(len(values), -1)
        elements[np.arange(0, _CHUNK, elements.itemsize) >= chunks.lengths[:, None]] = np.nan
    if chunks.descriptor and chunks.descriptor.rounds:
        bits = values.view(np.uint32)
        nearest_even = (bits + 0xFFF + (bits >> 13 & 1)) & 0xFFFFE000
        np.copyto(bits, nearest_even, where=np.isfinite(values.view(np.float32)))
    return values


def _store(d: Decoder, plan: Plan, is_box: bool) -> Run:
    d.choice("bulk_group")
    operation = d.choice(*OPERATIONS) if "reduce" in d.name else None
    range_type = d.type() if operation and not is_box else ""

    def run(m: Machine) -> None:
        actor = Actor(m.clocks.tracks["bulk"].agent.take)
        for chunks in plan(m):
            threads = m.group.threads[chunks.issuers]
            values = _read_shared(m, chunks.shared, threads)
            if operation is None:
                m.global_memory.store(chunks.outer, values, threads, actor, chunks.lengths)
                continue
            type_ = chunks.descriptor.type if chunks.descriptor else range_type
            dtype = DTYPES[type_]
            chunk, element = np.nonzero(np.arange(0, _CHUNK, dtype.itemsize) < chunks.lengths[:, None])
            if len(chunk):
                elements = values.view(UNITS[dtype.itemsize]).reshape(len(values), -1)[chunk, element]
                addresses = chunks.outer[chunk] + element * dtype.itemsize
                update = Update(in_global_memory(operation, type_), dtype, [elements])
                m.global_memory.update(addresses, dtype.itemsize, threads[chunk], actor, update)
        m.events += 1

    return run
