"""One launch's accesses to global memory."""

from collections.abc import Callable, Iterator

import numpy as np

from tvm_tile.sim.errors import Fault
from tvm_tile.sim.launch import Launch
from tvm_tile.sim.scalar_types import UNITS, Array

from .addresses import WINDOW_SHIFT, check_alignment, differs
from .arrays import Arrays, Region
from .global_races import Actor, GlobalRaces

_SECTOR_SHIFT = 5
Part = Array | slice


class GlobalMemory:
    """Accesses come as aligned addresses of one size, with the thread that makes each."""

    def __init__(self, arrays: Arrays, launch: Launch, races: GlobalRaces) -> None:
        self._arrays = arrays
        self._launch = launch
        self.races = races
        self.early: Array | None = None
        """In a dependent launch, the batch's threads that have not yet waited for earlier kernels."""

    def load(
        self, addresses: Array, size: int, threads: Array, actor: Actor, lengths: Array | None = None
    ) -> Array:
        """With `lengths`, only that many bytes of each access are read, and the rest are zero."""
        if lengths is None or lengths.min() == size:
            self._count_sectors(addresses, threads)
            return self._load(addresses, size, threads, actor)
        values = np.zeros(len(addresses), UNITS[size])
        whole, part, byte = self._split(addresses, size, threads, lengths)
        values[whole] = self._load(addresses[whole], size, threads[whole], actor)
        values.view(np.uint8)[part * size + byte] = self._load(
            addresses[part] + byte, 1, threads[part], actor
        )
        return values

    def store(
        self, addresses: Array, values: Array, threads: Array, actor: Actor, lengths: Array | None = None
    ) -> None:
        """With `lengths`, only that many bytes of each value are written."""
        size = values.itemsize
        if lengths is None or lengths.min() == size:
            self._count_sectors(addresses, threads)
            self._store(addresses, values, threads, actor)
            return
        whole, part, byte = self._split(addresses, size, threads, lengths)
        self._store(addresses[whole], values[whole], threads[whole], actor)
        self._store(addresses[part] + byte, values.view(np.uint8)[part * size + byte], threads[part], actor)

    def update(
        self,
        addresses: Array,
        size: int,
        threads: Array,
        actor: Actor,
        change: Callable[[Array, Array, Array], None],
    ) -> None:
        """Atomics: call `change(memory, indices, positions of those accesses)` for each array."""
        self._count_sectors(addresses, threads)
        for region, part in self._regions(addresses, size, threads):
            self._check_writable(region, threads[part])
            self._check_initialised(region, addresses[part], size, threads[part])
            self.races.check("atomic", region, addresses[part], size, threads[part], actor)
            change(*region.units(addresses[part], size), np.arange(len(addresses))[part])
            for counts in (self._launch.bytes_read, self._launch.bytes_written):
                _count(counts, region, size * len(threads[part]))

    def peek(self, address: int, size: int, thread: int) -> bytes:
        """Bytes that the hardware fetches for itself."""
        region = self._region(np.array([address]), address, address, size, np.array([thread]))
        return region.data[address - region.base :][:size].tobytes()

    def text(self, address: int, thread: int) -> str:
        """A C string."""
        region = self._region(np.array([address]), address, address, 1, np.array([thread]))
        return region.data[address - region.base :].tobytes().partition(b"\0")[0].decode(errors="replace")

    def _split(self, addresses: Array, size: int, threads: Array, lengths: Array) -> tuple[Array, ...]:
        """The whole accesses, then the access and the byte within it for each byte of the partial ones."""
        used = lengths > 0
        if used.any():
            check_alignment(addresses[used], size, threads[used], "global")
            self._count_sectors(addresses[used], threads[used])
        partial = np.flatnonzero(used & (lengths < size))
        which, byte = np.nonzero(np.arange(size) < lengths[partial, None])
        return np.flatnonzero(lengths == size), partial[which], byte

    def _load(self, addresses: Array, size: int, threads: Array, actor: Actor) -> Array:
        values = np.empty(len(addresses), UNITS[size])
        for region, part in self._regions(addresses, size, threads):
            locations, readers = addresses[part], threads[part]
            self._check_initialised(region, locations, size, readers)
            self.races.check(
                "atomic read" if actor.atomic else "read", region, locations, size, readers, actor
            )
            memory, indices = region.units(locations, size)
            values[part] = memory.take(indices)
            _count(self._launch.bytes_read, region, size * len(locations))
        return values

    def _store(self, addresses: Array, values: Array, threads: Array, actor: Actor) -> None:
        size = values.itemsize
        for region, part in self._regions(addresses, size, threads):
            locations, writers = addresses[part], threads[part]
            self._check_writable(region, writers)
            memory, indices = region.units(locations, size)
            if actor.atomic:
                self.races.check("atomic", region, locations, size, writers, actor)
            else:
                unchanged = ~differs(memory.take(indices), values[part])
                self.races.check("write", region, locations, size, writers, actor, unchanged)
            memory[indices] = values[part]
            lost = differs(memory[indices], values[part])
            if lost.any() and not actor.atomic:
                i = int(lost.argmax())
                detail = f"another thread writes a different value to {region.describe(locations[i])} at once"
                raise Fault("race", detail, writers[i])
            if region.written is not None:
                region.written[(locations - region.base)[:, None] + np.arange(size)] = True
            _count(self._launch.bytes_written, region, size * len(locations))

    def _regions(self, addresses: Array, size: int, threads: Array) -> Iterator[tuple[Region, Part]]:
        if not len(addresses):
            return
        check_alignment(addresses, size, threads, "global")
        low, high = int(addresses.min()), int(addresses.max())
        if low >> WINDOW_SHIFT == high >> WINDOW_SHIFT:
            yield self._region(addresses, low, high, size, threads), slice(None)
            return
        windows = addresses >> WINDOW_SHIFT
        for window in np.unique(windows):
            part = np.flatnonzero(windows == window)
            locations = addresses[part]
            yield (
                self._region(locations, int(locations.min()), int(locations.max()), size, threads[part]),
                part,
            )

    def _region(self, addresses: Array, low: int, high: int, size: int, threads: Array) -> Region:
        region = self._arrays.regions.get(low >> WINDOW_SHIFT)
        if region is None:
            raise Fault("out of bounds", f"global address {int(addresses[0]):#x} is in no array", threads[0])
        if region.counted and self.early is not None and (early := self.early[threads]).any():
            detail = f"{region.name} is used before `griddepcontrol.wait`, while an earlier kernel may run"
            raise Fault("missing wait", detail, threads[early.argmax()])
        last = region.base + len(region.data) - size
        if low < region.base or high > last:
            i = int(np.argmax((addresses < region.base) | (addresses > last)))
            detail = f"{size} bytes at {region.describe(addresses[i])}, which has {len(region.data)} bytes"
            raise Fault("out of bounds", detail, threads[i])
        return region

    def _check_writable(self, region: Region, threads: Array) -> None:
        if not region.data.flags.writeable:
            raise Fault("misuse", f"a write to {region.name}, which is read-only", threads[0])

    def _check_initialised(self, region: Region, addresses: Array, size: int, threads: Array) -> None:
        if region.written is not None:
            known = region.written[(addresses - region.base)[:, None] + np.arange(size)]
            if not known.all():
                i = int(known.all(axis=1).argmin())
                raise Fault(
                    "uninitialised", f"nothing has written {region.describe(addresses[i])}", threads[i]
                )

    def _count_sectors(self, addresses: Array, threads: Array) -> None:
        keys = (addresses >> _SECTOR_SHIFT) + (threads >> 5 << 50)
        keys.sort()
        self._launch.sectors += 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))


def _count(counts: dict[str, int], region: Region, size: int) -> None:
    if region.counted:
        counts[region.name] = counts.get(region.name, 0) + size
