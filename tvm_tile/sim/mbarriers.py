"""mbarrier objects: arrival counts, transaction counts and phases."""

import numpy as np

from .clocks import MBARRIERS, TIME_SHIFT, Clocks
from .errors import Fault
from .memory.shared_memory import SharedMemory
from .scalar_types import Array
from .threads import WARP, WARPGROUP, Batch

_MOST = (1 << 20) - 1  # of arrivals, and of bytes in flight


class MBarriers:
    """`find` turns shared locations into keys, which the other methods take."""

    def __init__(self, batch: Batch, clocks: Clocks, shared: SharedMemory) -> None:
        self._batch = batch
        self._clocks = clocks
        self._shared = shared
        self._slots = np.full(shared.stride // 8, -1)  # by address
        self._slots_used = 0
        count = batch.blocks * MBARRIERS
        self._expected = np.zeros(count, np.int64)  # 0 where there is no barrier
        self._pending = np.zeros(count, np.int64)
        self._bytes = np.zeros(count, np.int64)
        self.phase = np.zeros(count, np.int64)
        self.completions = 0
        # When each warpgroup last passed a parity wait for the phase before the current one.
        self._waited = np.zeros((count, -(-batch.threads // WARPGROUP)), np.int64)
        self._ended = np.zeros((count, 2), np.int64)  # when the last two phases ended, latest first
        self.gathered = clocks.vectors(count)
        self._released = clocks.vectors(count)

    def _keys(self, locations: Array) -> Array:
        blocks, addresses = np.divmod(locations, self._shared.stride)
        return np.asarray(self._slots[addresses // 8] * self._batch.blocks + blocks)

    def agents(self, keys: Array) -> Array:
        """The agent of the bulk copies that complete on each barrier."""
        slots, blocks = np.divmod(keys, self._batch.blocks)
        ranks = blocks % self._batch.cluster_size
        return np.asarray(self._clocks.first_mbarrier + ranks * MBARRIERS + slots)

    def initialise(self, locations: Array, counts: Array, threads: Array) -> None:
        wrong = (counts < 1) | (counts > _MOST)
        if wrong.any():
            raise Fault("misuse", f"an mbarrier's count must be from 1 to {_MOST}", threads[wrong.argmax()])
        for word in np.unique(locations % self._shared.stride // 8):
            if self._slots[word] < 0:
                if self._slots_used == MBARRIERS:
                    raise Fault("unsupported", f"more than {MBARRIERS} mbarriers in a block")
                self._slots[word] = self._slots_used
                self._slots_used += 1
        self._write(locations, counts.astype(np.uint64), threads)
        keys = self._keys(locations)
        self._expected[keys] = self._pending[keys] = counts
        self._bytes[keys] = self.phase[keys] = self._ended[keys] = self._waited[keys] = 0
        self.gathered[keys] = self._released[keys] = 0

    def invalidate(self, locations: Array, threads: Array) -> None:
        self._expected[self.find(locations, threads)] = 0
        self._write(locations, np.zeros(len(locations), np.uint64), threads)

    def _write(self, locations: Array, values: Array, threads: Array) -> None:
        """With its agents named, a write needs no proxy fence. Bulk copies use mbarriers without one."""
        self._shared.store(locations, values, threads, self._clocks.thread.agent.take(threads))

    def find(self, locations: Array, threads: Array, *, checked: bool = True) -> Array:
        """With `checked`, each thread must also be ordered after the barrier's initialisation."""
        keys = self._keys(locations)
        absent = (keys < 0) | (self._expected[keys] == 0)
        if absent.any():
            i = int(absent.argmax())
            detail = f"no mbarrier is initialised at shared address {locations[i] % self._shared.stride}"
            raise Fault("uninitialised", detail, threads[i])
        if checked:
            self._shared.check_readable(locations, 8, threads)
        return keys

    def expect(self, keys: Array, sizes: Array | int, threads: Array) -> None:
        """Change the bytes that the current phase waits for. Copies that land count as negative."""
        np.add.at(self._bytes, keys, sizes)
        wrong = np.abs(self._bytes[keys]) > _MOST
        if wrong.any():
            raise Fault("misuse", f"an mbarrier's transaction count exceeds {_MOST}", threads[wrong.argmax()])

    def arrive(self, keys: Array, counts: Array | int, threads: Array, *, drop: bool = False) -> None:
        np.subtract.at(self._pending, keys, counts)
        wrong = self._pending[keys] < 0
        if wrong.any():
            i = int(wrong.argmax())
            detail = (
                f"more arrivals in one phase than the {self._expected[keys[i]]} that the mbarrier expects"
            )
            raise Fault("misuse", detail, threads[i])
        if drop:
            np.subtract.at(self._expected, keys, counts)

    def advance(self, keys: Array) -> None:
        """Begin the next phase of each barrier that waits for nothing more."""
        done = np.unique(keys[(self._pending[keys] == 0) & (self._bytes[keys] == 0)])
        self._check_waiters(done)
        self.phase[done] += 1
        self.completions += len(done)
        self._ended[done, 1], self._ended[done, 0] = self._ended[done, 0], self._clocks.now
        self._pending[done] = self._expected[done]
        self.gathered[done, self.agents(done)] = self._clocks.now + 1
        self._released[done] = self.gathered[done]

    def _check_waiters(self, keys: Array) -> None:
        """A phase must not end while a thread may have yet to wait for the one before: it would hang.

        One thread often answers for its warpgroup, so to have heard from any of its warps is enough.
        """
        waited, batch = self._waited[keys], self._batch
        if not waited.any():
            return
        blocks = keys % batch.blocks
        warps = self._clocks.warp.agent.reshape(batch.blocks, -1)[blocks, ::WARP]
        firsts = np.arange(0, warps.shape[1], WARPGROUP // WARP)
        heard = np.maximum.reduceat(self.gathered[keys[:, None], warps], firsts, axis=1)
        for i, group in np.argwhere((waited > 0) & (waited >= heard))[:1]:
            waiter = batch.describe(blocks[i] * batch.threads + group * WARPGROUP)
            detail = (
                f"this ends phase {self.phase[keys[i]]} of an mbarrier, and is not ordered after the wait "
                f"for the one before, {self._clocks.history[waited[i, group]]} by the warpgroup of {waiter}"
            )
            raise Fault("race", detail)
        self._waited[keys] = 0

    def note_issue(self, keys: Array, threads: Array) -> None:
        """Whoever sees a copy complete knows how far the warp that issued it had come."""
        self.gathered[keys, self._clocks.warp.agent[threads]] = self._clocks.now

    def note_progress(self, keys: Array, threads: Array) -> None:
        """The same for every warp that the threads have heard from. It orders none of their stores."""
        barriers, positions = np.unique(keys, return_inverse=True)
        known = self._clocks.vectors(len(barriers))
        self._clocks.release(threads, known, positions)
        warps = slice(self._clocks.warp.first, int(self._clocks.warp.agent.max()) + 1)
        self.gathered[barriers, warps] = np.maximum(self.gathered[barriers, warps], known[:, warps])

    def pass_parity_wait(self, keys: Array, threads: Array) -> None:
        """A parity names every other phase, so a thread must know that the one in between has ended."""
        self._waited[keys, self._batch.tid[threads] // WARPGROUP] = self._clocks.now
        stamps = self._ended[keys, 1] << TIME_SHIFT | self.agents(keys)
        for i in self._clocks.unordered(stamps, threads, alone=False)[:1]:
            phase = self.phase[keys[i]] - 1
            detail = (
                f"this wait is for phase {phase} of the mbarrier, but nothing orders it after phase "
                f"{phase - 1}, during which it would pass at once"
            )
            raise Fault("race", detail, threads[i])

    def observe(self, keys: Array, threads: Array) -> None:
        self._clocks.acquire(threads, self._released, keys)

    def describe(self, key: int) -> str:
        return (
            f"the mbarrier is in phase {self.phase[key]}, and lacks {self._pending[key]} "
            f"of {self._expected[key]} arrivals and {self._bytes[key]} bytes"
        )
