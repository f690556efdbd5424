"""Warp, block, named and cluster barriers."""

import numpy as np

from .clocks import Clocks
from .errors import Fault
from .scalar_types import Array
from .threads import WARP, Batch, warp_bits

BARRIERS = 16


class Barrier:
    """One barrier in each block, or in each cluster, of a batch."""

    def __init__(self, batch: Batch, clocks: Clocks, blocks: int) -> None:
        self._batch = batch
        self._clocks = clocks
        self._blocks = blocks
        self._span = blocks * batch.threads
        self._arrived = np.zeros(batch.size, np.bool_)
        self._listening = np.zeros(batch.size, np.bool_)
        self._owes_wait = np.zeros(batch.size, np.bool_)
        self._expected = np.zeros(batch.blocks // blocks, np.int64)  # threads; 0 for all that live
        self._gathered = clocks.vectors(len(self._expected))
        self._released = clocks.vectors(len(self._expected))
        self._votes = np.zeros(batch.size, np.bool_)
        self._voting = False
        self.yes = np.zeros(batch.size, np.int64)  # for `bar.red`: the last result of each thread
        self.voters = np.zeros(batch.size, np.int64)

    def arrive(
        self,
        threads: Array,
        expected: Array | int,
        *,
        listens: bool,
        votes: Array | None = None,
        relaxed: bool = False,
    ) -> None:
        """A `relaxed` arrival orders only what an earlier `fence` has released."""
        again = self._arrived[threads]
        if again.any():
            raise Fault(
                "misuse", "a second arrival at a barrier that has not completed", threads[again.argmax()]
            )
        keys = threads // self._span
        begun = self._arrived.reshape(-1, self._span).any(axis=1)
        before = self._expected.copy()
        self._expected[keys] = expected
        wrong = (self._expected[keys] != expected) | (begun & (before != self._expected))[keys]
        if wrong.any():
            raise Fault("misuse", "threads disagree on the barrier's thread count", threads[wrong.argmax()])
        self._arrived[threads] = True
        self._listening[threads] = listens
        self._owes_wait[threads] = not listens
        if votes is not None:
            self._votes[threads] = votes
            self._voting = True
        if not relaxed:
            self._clocks.release(threads, self._gathered, keys)

    def fence(self, threads: Array) -> None:
        """Let the threads' next arrival order all that they have done so far, even if it is relaxed."""
        threads = threads[~self._arrived[threads]]
        if len(threads):
            self._clocks.release(threads, self._gathered, threads // self._span)

    def complete(self, alive: Array) -> None:
        """Open the barrier wherever enough warps have arrived. Threads that have exited are not awaited."""
        if not self._arrived.any():
            return
        count = len(self._expected)
        missing = warp_bits(alive & ~self._arrived).reshape(count, -1)
        present = WARP * np.count_nonzero(
            (warp_bits(self._arrived).reshape(count, -1) != 0) & (missing == 0), 1
        )
        everyone = ~missing.any(axis=1)
        extra = (self._expected > 0) & (present > self._expected)
        if extra.any():
            i = int(extra.argmax())
            detail = f"{present[i]} threads arrive at a barrier that expects {self._expected[i]}"
            raise Fault("misuse", detail, i * self._span + self._arrived[i * self._span :].argmax())
        done = (present > 0) & np.where(self._expected > 0, present == self._expected, everyone)
        if not done.any():
            return
        passing = self._arrived & done.repeat(self._span)
        if self._voting:
            self._count_votes(passing)
        self._arrived &= ~passing
        self._released[done] = self._gathered[done]
        self._gathered[done] = 0
        self._batch.launch.barriers += self._blocks * int(np.count_nonzero(done))
        if self._blocks == 1:
            all_listen = (self._listening | ~alive).reshape(count, -1).all(axis=1)
            self._settle(np.flatnonzero(done & everyone & all_listen))
        listeners = np.flatnonzero(passing & self._listening)
        if len(listeners):
            self._observe(listeners)

    def _count_votes(self, passing: Array) -> None:
        for result, counted in ((self.yes, self._votes & passing), (self.voters, passing)):
            totals = np.count_nonzero(counted.reshape(-1, self._span), axis=1)
            np.copyto(result, totals.repeat(self._span), where=passing)
        self._votes &= ~passing

    def _settle(self, blocks: Array) -> None:
        """A barrier of the whole block also orders what the threads that have exited did."""
        clocks = self._clocks
        for track in (clocks.thread, clocks.warp):
            agents = track.agent.reshape(self._batch.blocks, -1)[blocks, :: track.width]
            self._released[blocks[:, None], agents] = clocks.now
        clocks.settled[blocks] = clocks.now

    def is_open(self) -> Array:
        """For each thread, whether the barrier that it arrived at has completed."""
        return ~self._arrived

    def pass_through(self, threads: Array) -> None:
        """The wait of a barrier whose arrival is an instruction of its own."""
        idle = ~self._owes_wait[threads]
        if idle.any():
            raise Fault("misuse", "a wait at a barrier with no arrival before it", threads[idle.argmax()])
        self._owes_wait[threads] = False
        self._observe(threads)

    def _observe(self, threads: Array) -> None:
        self._clocks.acquire(threads, self._released, threads // self._span)


class WarpBarrier:
    """`bar.warp.sync`, which lanes may reach by different instructions."""

    def __init__(self, batch: Batch, clocks: Clocks) -> None:
        self._clocks = clocks
        self.waiting = np.zeros(batch.size, np.bool_)
        self._members = np.zeros(batch.size, np.uint32)

    def arrive(self, threads: Array, members: Array) -> None:
        self.waiting[threads] = True
        self._members[threads] = members

    def complete(self, alive: Array) -> None:
        threads = np.flatnonzero(self.waiting)
        if not len(threads):
            return
        missing = warp_bits(alive & ~self.waiting)
        threads = threads[self._members[threads] & missing[threads // WARP] == 0]
        if len(threads):
            self.waiting[threads] = False
            parties = threads // WARP << 32 | self._members[threads]
            if (parties[1:] >= parties[:-1]).all():
                keys = np.concatenate([[0], (parties[1:] != parties[:-1]).cumsum()])
            else:
                keys = np.unique(parties, return_inverse=True)[1]
            self._clocks.meet(threads, keys)
