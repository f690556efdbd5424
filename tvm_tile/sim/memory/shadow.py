"""The stamps of past accesses to shared memory. Locations are byte positions in a whole batch's memory."""

from collections.abc import Iterator

import numpy as np

from tvm_tile.sim.clocks import AGENT_MASK, TIME_SHIFT
from tvm_tile.sim.scalar_types import Array

LINE = 16
_MIXED = -1


class LastWrites:
    """The stamp of the last write to each byte, or 0. Lines written whole need only one entry."""

    def __init__(self, size: int) -> None:
        self._lines = np.zeros(size // LINE, np.int64)
        self._grain = LINE
        self._fine = np.zeros(0, np.int64)  # by grain, for lines marked as mixed

    def lookup(self, locations: Array, size: int) -> tuple[Array, int]:
        """The stamps under these accesses, and how many there are to each."""
        stamps = self._lines.take(locations >> 4)
        if self._grain == LINE or stamps.min() != _MIXED:
            return stamps, 1
        span = max(size, self._grain)
        fine = self._fine.reshape(-1, span // self._grain).take(locations // span, axis=0)
        whole = np.flatnonzero(stamps != _MIXED)
        fine[whole] = stamps[whole, None]
        return fine.reshape(-1), span // self._grain

    def record(self, locations: Array, size: int, stamps: Array) -> None:
        lines = locations >> 4
        if size == LINE:
            self._lines[lines] = stamps
            return
        if self._grain == LINE:
            self._fine, self._grain = np.zeros(len(self._lines) * LINE // size, np.int64), size
        elif size < self._grain:
            self._fine, self._grain = self._fine.repeat(self._grain // size), size
        whole = lines[self._lines.take(lines) != _MIXED]
        self._fine.reshape(len(self._lines), -1)[whole] = self._lines[whole, None]
        self._lines[whole] = _MIXED
        self._fine.reshape(-1, size // self._grain)[locations // size] = stamps[:, None]


class LastReads:
    """The latest reads of one size by one kind of agent: a slot for each warp or warpgroup of a block."""

    def __init__(self, memory_size: int, size: int, slots: int, *, by_lanes: bool) -> None:
        self._size = size
        self._cells = memory_size // size
        # Of a warp's lanes, two different readers are kept: at least one is not the next writer.
        self._stamps = np.zeros((1 + by_lanes, slots * self._cells), np.int64)

    def record(self, locations: Array, slots: Array, stamps: Array) -> None:
        entries = slots * self._cells + locations // self._size
        newest = self._stamps[0]
        if len(self._stamps) == 1:
            newest[entries] = stamps
            return
        before = newest.take(entries)
        newest[entries] = stamps
        after = newest.take(entries)
        other = np.where(after == stamps, before, stamps)
        distinct = np.flatnonzero(((other ^ after) & AGENT_MASK != 0) & (other != 0))
        self._stamps[1][entries[distinct]] = other[distinct]

    def take_since(self, locations: Array, size: int, times: Array) -> Iterator[tuple[Array, Array]]:
        """Stamps of reads under writes, from `times` on, each with the position of its write."""
        count = max(size // self._size, 1)
        cells = ((locations // self._size)[:, None] + np.arange(count)).reshape(-1)
        floor = times.repeat(count) << TIME_SHIFT
        for slot in self._stamps.reshape(-1, self._cells):
            stamps = slot.take(cells)
            recent = np.flatnonzero(stamps >= floor)
            if len(recent):
                yield stamps[recent], recent // count
                if size >= self._size:  # what follows this write follows those reads
                    slot[cells[recent]] = 0
