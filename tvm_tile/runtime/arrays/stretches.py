"""Copy NumPy arrays with their strides, their alignment and any overlap, which choose among kernels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tvm_tile.schedules.common.views import View

from .pointers import alias

_KEPT_ALIGNMENT = 64


@dataclass
class Stretch:
    """The addresses from `low` to `high`, and the arrays that lie in them."""

    low: int
    high: int
    arrays: list[NDArray[Any]]

    def copy(self) -> NDArray[np.uint8]:
        """The bytes in aligned memory, after as many as the originals lie past an aligned address."""
        lead, size = self.low % _KEPT_ALIGNMENT, self.high - self.low
        memory = np.zeros(_KEPT_ALIGNMENT + lead + size, np.uint8)
        copy = memory[-memory.ctypes.data % _KEPT_ALIGNMENT :][: lead + size]
        copy[lead:] = alias(View.dense("bytes", "uint8", [size]), self.low)
        return copy

    def offset(self, array: NDArray[Any]) -> int:
        """Where the first element of one of the arrays is in a copy."""
        return int(array.ctypes.data) - self.low + self.low % _KEPT_ALIGNMENT

    def twin(self, array: NDArray[Any], copy: NDArray[np.uint8]) -> NDArray[Any]:
        """One of the arrays, as it lies in a copy."""
        return np.ndarray(array.shape, array.dtype, copy, self.offset(array), array.strides)


def stretches(arrays: Iterable[NDArray[Any]]) -> list[Stretch]:
    """Arrays that overlap share a stretch. Empty ones are in none."""
    found: list[Stretch] = []
    for array in sorted((each for each in arrays if each.size), key=byte_bounds):
        low, high = byte_bounds(array)
        if found and low < found[-1].high:
            found[-1].high = max(high, found[-1].high)
            found[-1].arrays.append(array)
        else:
            found.append(Stretch(low, high, [array]))
    return found
