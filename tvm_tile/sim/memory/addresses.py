"""The simulated address space: far-apart windows, so that no overrun lands in another array."""

import numpy as np

from tvm_tile.sim.errors import Fault
from tvm_tile.sim.scalar_types import Array

WINDOW_SHIFT = 42
SHARED_WINDOW = 1 << WINDOW_SHIFT
LOCAL_WINDOW = 2 << WINDOW_SHIFT
FIRST_ARRAY_WINDOW = 3
# A shared address with n + 1 in these bits is in the block of rank n. With 0 it is in the thread's own.
RANK_SHIFT = 24


def check_alignment(addresses: Array, size: int, threads: Array, space: str) -> None:
    if int(np.bitwise_or.reduce(addresses)) % size:
        i = int(np.argmax(addresses % size != 0))
        detail = f"{space} address {int(addresses[i]):#x} is not a multiple of {size}"
        raise Fault("misaligned", detail, threads[i])


def differs(a: Array, b: Array) -> Array:
    """Which elements of two arrays of one unit dtype differ."""
    if a.itemsize < 16:
        return np.asarray(a != b)
    halves = a.view(np.uint64) != b.view(np.uint64)
    return np.asarray(halves[::2] | halves[1::2])
