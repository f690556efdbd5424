"""Pack constant weights once, in the order that the CPU's microkernel reads them."""

from typing import Any, NamedTuple

import numpy as np

from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.matmul.prepacked_op import DTYPES

from .arrays.host_copies import host_matrix, like

_CACHE_LINE = 64


class PrepackedWeights(NamedTuple):
    """A matrix of shape (K, N), as `panels` of shape (N / 64, K, 64). The last one is padded with zeros."""

    panels: Any
    columns: int
    """N."""

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.panels.shape[1]), self.columns


def prepack(weights: Any) -> PrepackedWeights:
    """Copy weights of shape (K, N) into the order in which `tt.matmul` reads them fastest on the CPU."""
    matrix = host_matrix("weights", weights)
    if matrix.dtype.name not in DTYPES:
        raise TypeError(f"weights must be {' or '.join(DTYPES)}, not {matrix.dtype}")
    depth, columns = matrix.shape
    count = -(-columns // PANEL)
    size = count * depth * PANEL * matrix.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE  # A vector that spans two lines takes two loads.
    panels = memory[start : start + size].view(matrix.dtype).reshape(count, depth, PANEL)
    for n, panel in enumerate(panels):
        part = matrix[:, n * PANEL : (n + 1) * PANEL]
        panel[:, : part.shape[1]] = part
    return PrepackedWeights(like(weights, panels), columns)
