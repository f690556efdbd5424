"""Pack constant weights once, in the order that the CPU's microkernel reads them."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.matmul.prepacked_op import DTYPES
from tvm_tile.tile import packed_weights

from .arrays.host_copies import host_matrix, like, to_host
from .quantize import QuantizedWeights

_CACHE_LINE = 64


class PrepackedWeights(NamedTuple):
    """A matrix of shape (K, N), as `panels` of shape (N / 64, K, 64). The last one is padded with zeros."""

    panels: Any
    columns: int
    """N."""

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.panels.shape[1]), self.columns


def prepack(weights: Any) -> Any:
    """Copy weights of shape (K, N) into the order in which `tt.matmul` reads them fastest on the CPU.

    A matrix gives `PrepackedWeights`. `QuantizedWeights` give others, whose words lie in panels.
    """
    if isinstance(weights, QuantizedWeights):
        return _prepack_words(weights)
    matrix = host_matrix("weights", weights)
    if matrix.dtype.name not in DTYPES:
        raise TypeError(f"weights must be {' or '.join(DTYPES)}, not {matrix.dtype}")
    depth, columns = matrix.shape
    panels = _aligned_zeros((-(-columns // PANEL), depth, PANEL), matrix.dtype)
    for n, panel in enumerate(panels):
        part = matrix[:, n * PANEL : (n + 1) * PANEL]
        panel[:, : part.shape[1]] = part
    return PrepackedWeights(like(weights, panels), columns)


def _prepack_words(weights: QuantizedWeights) -> QuantizedWeights:
    words, width = to_host("packed", weights.packed), packed_weights.PANEL
    if words.ndim != 3:
        raise ValueError(f"weights must be one quantised matrix, not of the shape {weights.shape}")
    blocks, columns, length = words.shape
    if packed_weights.in_panels(length):
        return weights
    count = -(-columns // width)
    padded = np.pad(words, [(0, 0), (0, count * width - columns), (0, 0)])
    panels = _aligned_zeros((blocks, count, length, width), words.dtype)
    panels[...] = padded.reshape(blocks, count, width, length).mT
    return weights._replace(packed=like(weights.packed, panels.reshape(blocks, count, length * width)))


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A vector that spans two cache lines takes two loads."""
    size = prod(shape) * dtype.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)
