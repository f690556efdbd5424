"""Loads and stores in whichever state space an instruction names, or that a generic address lies in."""

from collections.abc import Iterator

import numpy as np

from tvm_tile.sim.decoder import Decoder, Gate
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.addresses import LOCAL_WINDOW, SHARED_WINDOW, WINDOW_SHIFT
from tvm_tile.sim.memory.global_races import Actor
from tvm_tile.sim.scalar_types import UNITS, Array

_NAMES = {"shared": "shared", "shared::cta": "shared", "shared::cluster": "cluster", "local": "local"}
_NAMES |= dict.fromkeys(("global", "const", "param", "param::entry"), "global")
_GENERIC = {SHARED_WINDOW >> WINDOW_SHIFT: "cluster", LOCAL_WINDOW >> WINDOW_SHIFT: "local"}


def let_others_run(d: Decoder) -> None:
    """The instruction may be polling for another block's work, so all else runs first."""
    d.gate = Gate(lambda m: np.zeros(1, np.bool_), lambda m: "what it polls never changes", times_out=True)


class Space:
    def __init__(self, d: Decoder, *, atomic: bool = False) -> None:
        self._atomic = atomic
        self.name = _NAMES.get(d.option(*_NAMES) or "", "generic")
        self._instruction = d.instruction
        d.timed = True

    def split(self, addresses: Array) -> Iterator[tuple[str, Array | slice, Array]]:
        """Each space that the accesses go to, with their positions and their addresses in it."""
        if self.name != "generic":
            yield self.name, slice(None), addresses
            return
        windows = np.minimum(addresses >> WINDOW_SHIFT, max(_GENERIC) + 1)
        mixed = windows.min() != windows.max()
        for window in np.unique(windows).tolist() if mixed else [int(windows[0])]:
            part: Array | slice = np.flatnonzero(windows == window) if mixed else slice(None)
            offset = window << WINDOW_SHIFT if window in _GENERIC else 0
            yield _GENERIC.get(window, "global"), part, addresses[part] - offset

    def locations(self, m: Machine, addresses: Array, size: int, threads: Array) -> Array:
        """For an operand that must be in shared memory."""
        if self.name == "generic":
            outside = addresses >> WINDOW_SHIFT != SHARED_WINDOW >> WINDOW_SHIFT
            if outside.any():
                raise Fault("out of bounds", "the address is not in shared memory", threads[outside.argmax()])
            addresses = addresses - SHARED_WINDOW
        return m.shared.locate(addresses, size, threads, cluster=self.name != "shared")

    def locate(
        self, m: Machine, space: str, addresses: Array, size: int, threads: Array, lanes: Array
    ) -> Array:
        locations = m.shared.locate(addresses, size, threads, cluster=space == "cluster")
        if space == "cluster" and m.batch.cluster_size > 1:
            m.shared.note_remote(locations, threads)
        m.count_bank_conflicts(locations, size, lanes, self._instruction)
        return locations

    def load(
        self, m: Machine, addresses: Array, size: int, threads: Array, lanes: Array | None = None
    ) -> Array:
        """With `lanes`, each warp loads as one, and neighbouring `lanes` share a pass through the banks."""
        values = np.empty(len(addresses), UNITS[size])
        for space, part, inner in self.split(addresses):
            own = threads[part]
            if space in ("shared", "cluster"):
                locations = self.locate(m, space, inner, size, own, own if lanes is None else lanes[part])
                found = m.shared.load(locations, size, own, "thread" if lanes is None else "warp")
            elif space == "local":
                found = m.local.load(inner, size, own)
            else:
                track = m.clocks.thread if lanes is None else m.clocks.warp
                actor = Actor(track.agent.take, alone=lanes is None, atomic=self._atomic)
                found = m.global_memory.load(inner, size, own, actor)
                if self._atomic:
                    m.global_memory.races.note_observation(own)
            if isinstance(part, slice):
                return found
            values[part] = found
        return values

    def store(
        self, m: Machine, addresses: Array, values: Array, threads: Array, lanes: Array | None = None
    ) -> None:
        for space, part, inner in self.split(addresses):
            own = threads[part]
            if space in ("shared", "cluster"):
                locations = self.locate(
                    m, space, inner, values.itemsize, own, own if lanes is None else lanes[part]
                )
                m.shared.store(locations, values[part], own)
            elif space == "local":
                m.local.store(inner, values[part], own)
            else:
                m.global_memory.store(
                    inner, values[part], own, Actor(m.clocks.thread.agent.take, atomic=self._atomic)
                )
                m.events += 1
