"""The shared memory of a batch of blocks, and the races on it."""

from collections.abc import Callable

import numpy as np

from tvm_tile.sim.clocks import ATOMIC, UNFENCED, Clocks
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.scalar_types import UNITS, Array
from tvm_tile.sim.threads import WARP, Batch

from .addresses import RANK_SHIFT, check_alignment, differs
from .shadow import LINE, LastReads, LastWrites

_PLAIN = ("thread", "warp")


class SharedMemory:
    """`locate` turns addresses into locations, which the other methods take."""

    def __init__(self, batch: Batch, clocks: Clocks, spans: list[tuple[int, int]]) -> None:
        self._batch = batch
        self._clocks = clocks
        self._spans = spans
        self.stride = -(-max((end for _, end in spans), default=1) // 1024) * 1024
        self._base = batch.block * self.stride
        self._data = np.zeros(batch.blocks * self.stride, np.uint8)
        self._writes = LastWrites(len(self._data))
        self._reads: dict[tuple[str, int], LastReads] = {}
        self._read_time = np.zeros(len(self._data) // LINE, np.int64)  # spares most writes a search
        # When each agent last reached into each block in a way that could outlast the block.
        self.visits = clocks.vectors(batch.blocks)

    def locate(self, addresses: Array, size: int, threads: Array, *, cluster: bool = False) -> Array:
        check_alignment(addresses, size, threads, "shared")
        base = self._base.take(threads)
        if cluster and addresses.max() >> RANK_SHIFT:
            ranks = (addresses >> RANK_SHIFT) - 1
            if ranks.max() >= self._batch.cluster_size:
                detail = f"block rank {ranks.max()} in a cluster of {self._batch.cluster_size}"
                raise Fault("out of bounds", detail, threads[ranks.argmax()])
            base = base + np.where(ranks < 0, 0, ranks - self._batch.rank[threads]) * self.stride
            addresses = addresses & (1 << RANK_SHIFT) - 1
        low, high = addresses.min(), addresses.max() + size
        if not any(start <= low and high <= end for start, end in self._spans):
            inside = np.zeros(len(addresses), np.bool_)
            for start, end in self._spans:
                inside |= (addresses >= start) & (addresses + size <= end)
            if not inside.all():
                i = int(inside.argmin())
                spans = ", ".join(f"{start} to {end}" for start, end in self._spans) or "nothing"
                detail = f"{size} bytes at shared address {int(addresses[i])}; the block has {spans}"
                raise Fault("out of bounds", detail, threads[i])
        return np.asarray(base + addresses)

    def load(
        self, locations: Array, size: int, threads: Array, track: str = "thread", *, data: bool = True
    ) -> Array:
        """A read by the threads' agents on `track`. An mbarrier is not `data`, and needs no proxy fence."""
        self.check_readable(locations, size, threads, track)
        clocks, agents = self._clocks, self._clocks.tracks[track]
        width = max(agents.width, WARP)
        if (track, size) not in self._reads:
            slots = self._batch.threads // width
            self._reads[track, size] = LastReads(len(self._data), size, slots, by_lanes=agents.width == 1)
        flags = UNFENCED if data and track in _PLAIN else 0
        stamps = clocks.stamps(agents.agent.take(threads), flags)
        self._reads[track, size].record(locations, self._batch.tid.take(threads) // width, stamps)
        self._read_time[locations >> 4] = clocks.now
        return self._data.view(UNITS[size]).take(locations // size)

    def store(
        self,
        locations: Array,
        values: Array,
        threads: Array,
        agents: Array | None = None,
        *,
        bulk: bool = False,
    ) -> None:
        """A write by the threads themselves, or an asynchronous one by `agents`, such as `bulk` copies."""
        size = values.itemsize
        memory, indices = self._data.view(values.dtype), locations // size
        flags = UNFENCED if agents is None else 0
        agents = self._clocks.thread.agent.take(threads) if agents is None else agents
        stamps, count = self._writes.lookup(locations, size)
        late = self._clocks.unordered(stamps, _repeat(threads, count))
        if len(late):
            # Writes of one value may meet: compilers let several threads store a value that they share.
            late = late[differs(memory[indices[late // count]], values[late // count])]
            self._refuse(stamps[late], late // count, locations, threads, "write", "write")
        self._check_reads(locations, size, threads, bulk=bulk)
        if bulk:
            self._check_fenced(stamps, locations, threads, "write", "write")
        memory[indices] = values
        lost = differs(memory.take(indices), values)
        if lost.any():
            i = int(lost.argmax())
            detail = f"another thread writes a different value to {self._name(locations[i])} at once"
            raise Fault("race", detail, threads[i])
        self._writes.record(locations, size, self._clocks.stamps(agents, flags))

    def update(
        self, locations: Array, size: int, threads: Array, change: Callable[[Array, Array, Array], None]
    ) -> None:
        """Atomics, which race with other accesses but not with each other."""
        stamps, count = self._written(locations, size, threads)
        late = self._clocks.unordered(stamps, _repeat(threads, count))
        late = late[stamps[late] & ATOMIC == 0]
        self._refuse(stamps[late], late // count, locations, threads, "atomic", "write")
        self._check_reads(locations, size, threads)
        change(self._data.view(UNITS[size]), locations // size, np.arange(len(locations)))
        agents = self._clocks.thread.agent.take(threads)
        self._writes.record(locations, size, self._clocks.stamps(agents, ATOMIC | UNFENCED))

    def check_readable(self, locations: Array, size: int, threads: Array, track: str = "thread") -> None:
        clocks = self._clocks
        stamps, count = self._written(locations, size, threads)
        readers, alone = _repeat(threads, count), clocks.tracks[track].width == 1
        late = clocks.unordered(stamps, readers, alone=alone)
        self._refuse(stamps[late], late // count, locations, threads, "read", "write")
        if track in ("bulk", "wgmma"):
            self._check_fenced(stamps, locations, threads, "read", "write", alone=alone)

    def note_visit(self, locations: Array, agents: Array) -> None:
        self.visits[locations // self.stride, agents] = self._clocks.now

    def note_remote(self, locations: Array, threads: Array, *, signals: bool = False) -> None:
        """Note those of the threads' own accesses that go to another block.

        One that `signals`, as an arrival does, is over for whoever has seen it.
        """
        remote = np.flatnonzero(locations // self.stride != self._batch.block[threads])
        agents = self._clocks.thread.agent[threads[remote]]
        self.visits[locations[remote] // self.stride, agents] = self._clocks.now - signals

    def _written(self, locations: Array, size: int, threads: Array) -> tuple[Array, int]:
        stamps, count = self._writes.lookup(locations, size)
        if not stamps.all():
            i = int(stamps.argmin()) // count
            raise Fault("uninitialised", f"nothing has written {self._name(locations[i])}", threads[i])
        return stamps, count

    def _check_reads(self, locations: Array, size: int, threads: Array, *, bulk: bool = False) -> None:
        clocks = self._clocks
        read_time = self._read_time.take(locations >> 4)
        ever = np.ones(len(locations), np.int64)
        # A block's barrier settles nothing about the other blocks of its cluster.
        settled = (
            clocks.settled.take(self._batch.block.take(threads)) if self._batch.cluster_size == 1 else ever
        )
        for (track, _), reads in self._reads.items():
            since = settled if track in _PLAIN and not bulk else ever  # a barrier is no proxy fence
            open_ = np.flatnonzero(read_time >= since)
            if len(open_):
                for stamps, which in reads.take_since(locations[open_], size, since[open_]):
                    late = clocks.unordered(stamps, threads[open_[which]])
                    self._refuse(stamps[late], open_[which[late]], locations, threads, "write", "read")
                    if bulk:
                        self._check_fenced(
                            stamps, locations[open_[which]], threads[open_[which]], "write", "read"
                        )

    def _check_fenced(
        self, stamps: Array, locations: Array, threads: Array, new: str, old: str, *, alone: bool = True
    ) -> None:
        """TMA and wgmma work in the async proxy, which only a fence orders after plain reads and writes."""
        count = len(stamps) // len(locations)
        for i in self._clocks.unfenced(stamps, _repeat(threads, count), alone=alone)[:1]:
            location, thread = locations[i // count], threads[i // count]
            detail = (
                f"no fence.proxy.async lies between this {new} of {self._name(location)} "
                f"and the {old} by {self._clocks.describe(int(stamps[i]), thread)}"
            )
            raise Fault("missing fence", detail, thread)

    def _refuse(
        self, stamps: Array, which: Array, locations: Array, threads: Array, new: str, old: str
    ) -> None:
        if not len(stamps):
            return
        stamp, location, thread = int(stamps[0]), locations[which[0]], threads[which[0]]
        detail = f"this {new} of {self._name(location)} is not ordered after the {old} by "
        detail += self._clocks.describe(stamp, thread)
        raise Fault(self._clocks.kind_of_race(stamp, thread), detail, thread)

    def _name(self, location: int) -> str:
        return f"shared address {int(location) % self.stride}"


def _repeat(threads: Array, count: int) -> Array:
    return threads if count == 1 else threads.repeat(count)
