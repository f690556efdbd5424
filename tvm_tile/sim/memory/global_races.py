"""Races in global memory, within blocks and between them.

A record of an access is one number: its block, then its agent, then its time. Blocks are numbered in the
order in which they run. Within a cluster, the clocks say what is ordered. Beyond it, only flags can.

Plain writes follow one another, so a location keeps the last. Reads and atomics need not, so it keeps the
lowest and the highest record that no later one follows. Barriers join neighbouring threads, and so a thread
that has heard from those two has heard from all between them.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tvm_tile.sim.clocks import AGENT_MASK, TIME_SHIFT, Clocks
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.launch import Launch
from tvm_tile.sim.scalar_types import Array
from tvm_tile.sim.threads import unravel

from .access_table import AccessTable
from .arrays import Region

Access = Literal["read", "write", "atomic", "atomic read"]
_CONFLICTS: dict[Access, tuple[Access, ...]] = {
    "read": ("write", "atomic"),
    "write": ("write", "atomic", "read", "atomic read"),
    "atomic": ("write", "read"),
    "atomic read": ("write",),
}
# Both ends are kept by a maximum: the lowest record is the highest once its bits are flipped.
_ENDS = {"highest": 0, "lowest": np.iinfo(np.int64).max}
_AGENT_BITS = AGENT_MASK.bit_length()


@dataclass(frozen=True)
class Actor:
    """Who makes an instruction's accesses."""

    agents: Callable[[Array], Array]  # of the threads
    alone: bool = True  # as opposed to a whole warp at once
    atomic: bool = False  # volatile, relaxed, acquiring and releasing accesses count as well


class GlobalRaces:
    def __init__(self, launch: Launch, blocks: int, written: Set[Region]) -> None:
        """For a run of `blocks` blocks. Reads are remembered only in the regions that may be `written`."""
        self._launch = launch
        self._written = written
        self._tables: dict[Region, AccessTable] = {}
        self._time_bits = 63 - _AGENT_BITS - blocks.bit_length()
        self._grid_blocks = np.zeros(blocks, np.int64)
        # When each block last changed an atomic or a flag, and when it last looked at one.
        self._signalled, self._observed = np.zeros((2, blocks), np.int64)
        self._first = self._next = 0  # the blocks of the running batch

    def begin(self, clocks: Clocks) -> None:
        """Go on to another batch."""
        self._clocks, self._batch = clocks, clocks.batch
        self._first, self._next = self._next, self._next + self._batch.blocks
        self._grid_blocks[self._first : self._next] = self._batch.grid_block[:: self._batch.threads]

    def note_observation(self, threads: Array) -> None:
        self._observed[self._blocks(threads)] = self._clocks.now

    def check(
        self,
        access: Access,
        region: Region,
        addresses: Array,
        size: int,
        threads: Array,
        actor: Actor,
        unchanged: Array | None = None,
    ) -> None:
        """Refuse accesses that race, and remember them. `unchanged` marks writes of what is already there."""
        if "read" in access and region not in self._written:
            return
        if region not in self._tables:
            self._tables[region] = AccessTable(region.base, len(region.data))
        table = self._tables[region]
        cells = table.cells(addresses, size)
        count = len(cells) // len(addresses)
        blocks = self._blocks(threads)
        records = (blocks << _AGENT_BITS | actor.agents(threads)) << self._time_bits | self._clocks.now
        records, threads, blocks = (each.repeat(count) for each in (records, threads, blocks))

        def refuse(old: Access, found: Array, which: Array) -> None:
            for i in which[:1]:
                location = region.describe(addresses[i // count])
                raise self._fault(access, old, location, int(found[i]), int(threads[i]))

        for old in _CONFLICTS[access]:
            for end, flip in _ENDS.items():
                if (column := table.columns.get(f"{end} {old}")) is None:
                    continue
                found, late = self._unordered(column.take(cells), flip, threads, actor)
                late = late[~self._took_turns(found[late], blocks[late])]
                if old == "write" and unchanged is not None:
                    # Compilers let several threads of a block store a value that they share.
                    late = late[~unchanged[late // count] | (self._block_of(found[late]) != blocks[late])]
                refuse(old, found, late)
        if access == "write":
            column = table.column("highest write")
            column[cells] = records
            found = column.take(cells)
            refuse("write", found, np.flatnonzero(self._block_of(found) != blocks))
            return
        for end, flip in _ENDS.items():
            column = table.column(f"{end} {access}")
            kept = column.take(cells)
            superseded = kept != 0
            superseded[self._unordered(kept, flip, threads, actor)[1]] = False
            column[cells[superseded]] = 0
            np.maximum.at(column, cells, records ^ flip)
        if access == "atomic":
            self._signalled[blocks] = self._clocks.now

    def _blocks(self, threads: Array) -> Array:
        return self._first + self._batch.block.take(threads)

    def _block_of(self, records: Array) -> Array:
        return records >> self._time_bits + _AGENT_BITS

    def _time_of(self, records: Array) -> Array:
        return records & (1 << self._time_bits) - 1

    def _stamps(self, records: Array) -> Array:
        return self._time_of(records) << TIME_SHIFT | records >> self._time_bits & AGENT_MASK

    def _in_cluster(self, records: Array, threads: Array) -> Array:
        size = self._batch.cluster_size
        return np.asarray(self._block_of(records) // size == self._blocks(threads) // size)

    def _unordered(self, entries: Array, flip: int, threads: Array, actor: Actor) -> tuple[Array, Array]:
        """The records in a column's entries, and the positions of those not ordered before their threads."""
        records, used = entries ^ flip, np.flatnonzero(entries)
        if not len(used):
            return records, used
        near = self._in_cluster(records[used], threads[used])
        inside = used[near]
        late = self._clocks.unordered(self._stamps(records[inside]), threads[inside], alone=actor.alone)
        return records, np.concatenate([inside[late], used[~near]])

    def _took_turns(self, records: Array, blocks: Array) -> Array:
        """Whether, since each access, its block has signalled and the new one has looked at a signal."""
        others, times = self._block_of(records), self._time_of(records)
        since = np.where(others < self._first, 1, times)  # each batch has its own clock
        return np.asarray((self._signalled[others] >= times) & (self._observed[blocks] >= since))

    def _fault(self, new: Access, old: Access, location: str, record: int, thread: int) -> Fault:
        records = np.array([record])
        head = f"this {new} of {location} is not ordered after the {old} by "
        if self._in_cluster(records, np.array([thread]))[0]:
            stamp = int(self._stamps(records)[0])
            kind = self._clocks.kind_of_race(stamp, thread)
            return Fault(kind, head + self._clocks.describe(stamp, thread), thread)
        other = unravel(self._grid_blocks[self._block_of(records)[0]], self._launch.grid)
        return Fault("race", f"{head}block {tuple(int(axis) for axis in other)}", thread)
