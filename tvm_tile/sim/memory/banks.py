"""Shared-memory bank conflicts."""

import numpy as np

from tvm_tile.sim.scalar_types import Array


def count_conflicts(addresses: Array, size: int, lanes: Array) -> int:
    """The extra passes that these accesses take.

    One pass serves 128 bytes: a warp of 4-byte accesses, half a warp of 8-byte ones or a quarter of 16-byte
    ones. It is repeated for each further word that is wanted from one bank.
    """
    word_shift = max(size, 4).bit_length() - 1
    banks = 128 >> word_shift
    words = addresses >> word_shift
    slots = (lanes & -banks) | (words & banks - 1)  # the pass and the bank
    if np.bincount(slots).max() == 1:
        return 0
    keys = slots << 32 | words
    keys.sort()
    distinct = keys[np.concatenate([[True], keys[1:] != keys[:-1]])] >> 32
    depth = np.bincount(distinct, minlength=(int(distinct[-1]) | banks - 1) + 1)
    if depth.max() == 1:
        return 0
    passes = depth.reshape(-1, banks).max(axis=1)
    return int(passes.sum() - np.count_nonzero(passes))
