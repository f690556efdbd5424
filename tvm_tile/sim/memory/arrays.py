"""The host arrays that stand for a device's global memory."""

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tvm_tile.sim.scalar_types import UNITS, Array

from .addresses import FIRST_ARRAY_WINDOW, WINDOW_SHIFT

_PAGE = 4096
POISON = 0xFF  # NaN in every float type


class Region:
    """The bytes of one array, at a simulated address."""

    def __init__(self, name: str, data: Array, base: int, *, counted: bool = True) -> None:
        self.name = name
        self.data = data
        self.base = base
        self.counted = counted
        self.written: Array | None = None  # by byte, for workspace that starts with nothing in it
        self._views: dict[int, Array] = {}

    def describe(self, address: int) -> str:
        return f"byte {int(address) - self.base} of {self.name}"

    def units(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """The region as `size`-byte elements, and the indices of aligned addresses in it."""
        skipped = -self.base % size
        if size not in self._views:
            count = (len(self.data) - skipped) // size
            self._views[size] = self.data[skipped : skipped + count * size].view(UNITS[size])
        return self._views[size], (addresses - (self.base + skipped)) >> size.bit_length() - 1


class _Bytes:
    """Every byte between the ends of an array, whatever its strides."""

    def __init__(self, array: Array) -> None:
        low, high = byte_bounds(array)
        self.owner = array
        self.__array_interface__ = {
            "data": (low, not array.flags.writeable),
            "shape": (high - low,),
            "typestr": "|u1",
            "version": 3,
        }


class Arrays:
    """The arrays of one call. They outlive each of its launches."""

    def __init__(self) -> None:
        self.regions: dict[int, Region] = {}  # by window
        self._mapped: dict[tuple[int, int, bool], Region] = {}
        self._workspace_count = 0

    def _add(self, name: str, data: Array, page_offset: int, *, counted: bool = True) -> Region:
        window = FIRST_ARRAY_WINDOW + len(self.regions)
        # From the middle of the window, an access before the array is still known to be meant for it.
        base = (window << WINDOW_SHIFT) + (1 << WINDOW_SHIFT - 1) + page_offset
        region = self.regions[window] = Region(name, data, base, counted=counted)
        return region

    def map(self, name: str, array: Array) -> int:
        """The simulated address of an array's first element, aligned as the real one is."""
        if array.size == 0:
            return self._add(name, np.empty(0, np.uint8), 0).base
        low, high = byte_bounds(array)
        key = (low, high, array.flags.writeable)
        if key not in self._mapped:
            self._mapped[key] = self._add(name, np.asarray(_Bytes(array)), low % _PAGE)
        return self._mapped[key].base + int(array.ctypes.data) - low

    def reached_from(self, address: int) -> set[Region]:
        """The parameter or variable at an address, and the arrays whose addresses it holds."""
        region = self.regions.get(address >> WINDOW_SHIFT)
        if region is None:
            return set()
        windows = region.data[: len(region.data) // 8 * 8].view(np.int64) >> WINDOW_SHIFT
        return {region} | {self.regions[window] for window in windows.tolist() if window in self.regions}

    def workspace(self, size: int, *, checked: bool) -> int:
        region = self._add(f"scratch{self._workspace_count}", np.zeros(size, np.uint8), 0)
        self._workspace_count += 1
        if checked:
            region.data[:] = POISON
            region.written = np.zeros(size, np.bool_)
        return region.base

    def constant(self, name: str, data: bytes, *, writable: bool = False) -> int:
        """The address of a kernel's parameter or of a variable of its module."""
        content = np.frombuffer(bytearray(data) if writable else data, np.uint8)
        return self._add(name, content, 0, counted=False).base
