"""Which accesses are ordered before which threads, by vector clocks.

Every access has a stamp: the time at which the simulator ran it, and its agent. An agent is a thread,
or something that acts for threads: a warp's matrix loads, a thread's asynchronous copies, a warpgroup's
wgmmas, the bulk copies that complete on one mbarrier. Each thread has a vector with a time for every
agent of its cluster, and is ordered after the accesses that the agent made before that time. Only
synchronisation raises a vector, so the order in which the simulator runs threads proves nothing.

Threads that synchronised together hold equal vectors, and share one row of a table.
"""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np

from .errors import KernelError, Kind
from .scalar_types import Array
from .syntax import Instruction
from .threads import WARP, WARPGROUP, Batch

TIME_SHIFT = 20
AGENT_MASK = 0xFFFF
ATOMIC = 1 << 16
UNFENCED = 1 << 17  # an access that the async proxy follows only after a proxy fence
MBARRIERS = 128  # for each block

_ALWAYS = np.iinfo(np.int32).max


@dataclass
class Track:
    """One kind of agent: each thread's own agent, and how much of its work the thread knows is done."""

    first: int
    width: int  # threads that share an agent
    agent: Array
    done: Array


class Queue:
    """The commit groups of one track."""

    def __init__(self, track: Track) -> None:
        self.track = track
        self._count = np.zeros(len(track.done), np.int64)
        self._times = np.zeros((8, len(track.done)), np.int32)  # row i: when group i was committed

    def commit(self, threads: Array, now: int) -> None:
        count = self._count[threads] + 1
        if count.max() == len(self._times):
            self._times = np.concatenate([self._times, np.zeros_like(self._times)])
        self._count[threads] = count
        self._times[count, threads] = now

    def wait(self, threads: Array, pending: int) -> None:
        newest = self._times[np.maximum(self._count[threads] - pending, 0), threads]
        self.track.done[threads] = np.maximum(self.track.done[threads], newest)


class Clocks:
    def __init__(self, batch: Batch, features: Set[str]) -> None:
        self.batch = batch
        self.now = 0
        self.history: list[Instruction | None] = [None]  # by time
        self.width = 0
        self.tracks: dict[str, Track] = {}
        self.thread = self._add_track("thread", 1, _ALWAYS)
        self.warp = self._add_track("warp", WARP, _ALWAYS)
        self.queues = {
            name: Queue(self._add_track(name, width, 0))
            for name, width in (("cp.async", 1), ("bulk", 1), ("wgmma", WARPGROUP))
            if name in features
        }
        # A second time for each thread and warp: its accesses before that have passed a proxy fence.
        self._fenced = [
            self._add_track(f"fenced {name}", self.tracks[name].width, 0)
            for name in ("thread", "warp")
            if features & {"bulk", "wgmma"}
        ]
        self.first_mbarrier = self.width
        if "mbarrier" in features:
            self.width += MBARRIERS * batch.cluster_size
        if self.width > AGENT_MASK:
            raise KernelError("unsupported", f"a cluster of {batch.cluster_size * batch.threads} threads")
        self._table = np.empty((8 * batch.size // WARP, self.width), np.int32)
        self._table[0] = 1  # time 0 means no access, and is before everything
        self._rows_used = 1
        self._row = np.zeros(batch.size, np.int64)
        # For each block: a time before which all its threads know of all its synchronous accesses.
        self.settled = np.ones(batch.blocks, np.int64)

    def _add_track(self, name: str, width: int, done: int) -> Track:
        batch = self.batch
        agent = self.width + (batch.rank * batch.threads + batch.tid) // width
        self.tracks[name] = Track(self.width, width, agent, np.full(batch.size, done, np.int32))
        self.width += batch.cluster_size * batch.threads // width
        return self.tracks[name]

    def tick(self, instruction: Instruction) -> None:
        self.now += 1
        self.history.append(instruction)

    def vectors(self, count: int) -> Array:
        return np.zeros((count, self.width), np.int32)

    def stamps(self, agents: Array, flags: int = 0) -> Array:
        return agents + (self.now << TIME_SHIFT | flags)

    def unordered(self, stamps: Array, threads: Array, *, alone: bool = True) -> Array:
        """The positions of the stamps that are not ordered before their threads.

        A thread knows of its own work, but that counts only if it makes the new access `alone`.
        """
        agents, times = stamps & AGENT_MASK, stamps >> TIME_SHIFT
        known = self._table.reshape(-1).take(self._row.take(threads) * self.width + agents)
        late = np.flatnonzero(times >= known)
        for track in self.tracks.values():
            if not (alone and len(late)):
                break
            own = threads[late]
            late = late[(agents[late] != track.agent[own]) | (times[late] >= track.done[own])]
        return late

    def release(self, threads: Array, vectors: Array, keys: Array) -> None:
        """Add all that `threads[i]` knows to `vectors[keys[i]]`."""
        rows = self._row.take(threads)
        starts = np.flatnonzero(_run_starts(rows, keys))
        pairs = np.unique(keys[starts] << 32 | rows[starts])
        targets, rows = pairs >> 32, pairs & 0xFFFFFFFF
        while len(targets):
            first = _run_starts(targets, targets)
            vectors[targets[first]] = np.maximum(vectors[targets[first]], self._table[rows[first]])
            targets, rows = targets[~first], rows[~first]
        flat, base = vectors.reshape(-1), keys * self.width
        for track in self.tracks.values():
            locations = base + track.agent.take(threads)
            if track is self.thread or track is self.warp:
                flat[locations] = self.now
            else:
                np.maximum.at(flat, locations, track.done.take(threads))

    def acquire(self, threads: Array, vectors: Array, keys: Array) -> None:
        """Let `threads[i]` know all that is in `vectors[keys[i]]`."""
        rows = self._row.take(threads)
        starts = _run_starts(rows, keys)
        raised = np.maximum(self._table[rows[starts]], vectors[keys[starts]])
        self._assign(threads, raised, starts.cumsum() - 1)

    def meet(self, threads: Array, keys: Array) -> None:
        """Synchronise the threads that have equal keys. The keys are small."""
        vectors = self.vectors(int(keys.max()) + 1)
        self.release(threads, vectors, keys)
        self._assign(threads, vectors, keys)

    def fence_proxy(self, threads: Array) -> None:
        if not self._fenced:
            return
        rows = self._row.take(threads)
        starts = _run_starts(rows, rows)
        vectors = self._table[rows[starts]]
        first, count = self._fenced[0].first, int(self.warp.agent[-1]) + 1
        vectors[:, first : first + count] = vectors[:, :count]
        self._assign(threads, vectors, starts.cumsum() - 1)
        for track in self._fenced:
            track.done[threads] = self.now

    def unfenced(self, stamps: Array, threads: Array, *, alone: bool = True) -> Array:
        """The positions of the stamps that need a proxy fence before their threads, and have none."""
        plain = np.flatnonzero(stamps & UNFENCED)
        moved = stamps[plain] + self._fenced[0].first
        return plain[self.unordered(moved, threads[plain], alone=alone)]

    def same_knowledge(self, threads: Array, others: Array) -> bool:
        return bool((self._row[threads] == self._row[others]).all())

    def _assign(self, threads: Array, vectors: Array, keys: Array) -> None:
        if self._rows_used + len(vectors) > len(self._table):
            live, self._row = np.unique(self._row, return_inverse=True)
            kept = self._table[live]
            if 2 * (len(live) + len(vectors)) > len(self._table):
                self._table = np.empty((4 * (len(live) + len(vectors)), self.width), np.int32)
            self._table[: len(live)] = kept
            self._rows_used = len(live)
        self._table[self._rows_used : self._rows_used + len(vectors)] = vectors
        self._row[threads] = self._rows_used + keys
        self._rows_used += len(vectors)

    def describe(self, stamp: int, thread: int) -> str:
        """Who made an access in the cluster of `thread`, and where."""
        agent, instruction = stamp & AGENT_MASK, self.history[stamp >> TIME_SHIFT]
        if agent >= self.first_mbarrier:
            return str(instruction)
        track = [track for track in self.tracks.values() if track.first <= agent][-1]
        cluster_threads = self.batch.cluster_size * self.batch.threads
        other = thread - thread % cluster_threads + (agent - track.first) * track.width
        who = {1: "", WARP: "the warp of ", WARPGROUP: "the warpgroup of "}[track.width]
        return f"{instruction} by {who}{self.batch.describe(other)}"

    def kind_of_race(self, stamp: int, thread: int) -> Kind:
        """Once any thread of the cluster has waited for an access, only a barrier is missing."""
        if stamp & AGENT_MASK <= int(self.warp.agent[-1]):
            return "race"
        size = self.batch.cluster_size * self.batch.threads
        cluster = thread - thread % size + np.arange(size)
        return "race" if len(self.unordered(np.full(size, stamp), cluster)) < size else "missing wait"


def _run_starts(a: Array, b: Array) -> Array:
    starts = np.ones(len(a), np.bool_)
    starts[1:] = (a[1:] != a[:-1]) | (b[1:] != b[:-1])
    return starts
