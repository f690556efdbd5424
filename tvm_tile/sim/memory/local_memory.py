"""Each thread's own memory."""

import numpy as np

from tvm_tile.sim.errors import Fault
from tvm_tile.sim.scalar_types import UNITS, Array

from .addresses import check_alignment
from .arrays import POISON


class LocalMemory:
    def __init__(self, threads: int, size: int) -> None:
        self._size = size
        self._stride = -(-size // 16) * 16
        # Compilers copy unwritten locals freely, so reading one gives NaN and is not an error.
        self._data = np.full(threads * self._stride, POISON, np.uint8)

    def load(self, addresses: Array, size: int, threads: Array) -> Array:
        return self._data.view(UNITS[size]).take(self._indices(addresses, size, threads))

    def store(self, addresses: Array, values: Array, threads: Array) -> None:
        self._data.view(values.dtype)[self._indices(addresses, values.itemsize, threads)] = values

    def _indices(self, addresses: Array, size: int, threads: Array) -> Array:
        check_alignment(addresses, size, threads, "local")
        outside = (addresses < 0) | (addresses > self._size - size)
        if outside.any():
            i = int(outside.argmax())
            detail = f"{size} bytes at byte {int(addresses[i])} of {self._size} bytes of local memory"
            raise Fault("out of bounds", detail, threads[i])
        return np.asarray((threads * self._stride + addresses) // size)
