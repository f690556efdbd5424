"""Lay a convolution's constant weights out as its kernel reads them, once, while the pass runs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.compute.contraction import FEW_COLUMNS
from tvm_tile.schedules.matmul.prepacked_op import DTYPES

from .tensors import dense, elements_of

_COSTS = {PANEL: 1.0, 32: 1.15, 16: 1.6}
"""Of a multiply-add, by a panel's width. The input is loaded again for each panel."""


def laid_out(weights: View, groups: int, is_for_cpu: bool) -> View:
    """`weights`, which are (filters, channels, *taps), for an input whose channels are last.

    For the CPU they may come back in panels, as `FusedConv` takes them.
    """
    array = elements_of(weights)
    if array is None or array.size == 0:
        return weights
    filters, taps = len(array) // groups, range(2, array.ndim)
    if array.shape[1] == filters == 1:
        return _stored(array, [1, *taps, 0])
    if is_for_cpu and max(array.shape[1], filters) <= FEW_COLUMNS:
        return weights
    if not is_for_cpu or weights.dtype not in DTYPES or filters <= FEW_COLUMNS:
        return _stored(array, [0, *taps, 1])
    width = min(_COSTS, key=lambda each: (filters + -filters % each) * _COSTS[each])
    padded = np.zeros((groups, filters + -filters % width, *array.shape[1:]), array.dtype)
    padded[:, :filters] = array.reshape(groups, filters, *array.shape[1:])
    panels = np.moveaxis(padded.reshape(-1, width, *array.shape[1:]), 1, -1)
    return _stored(panels, [0, *taps, 1, array.ndim])


def _stored(array: NDArray[Any], order: list[int]) -> View:
    """A view of a new constant, whose axes lie in memory in this order."""
    constant = relax.const(np.ascontiguousarray(array.transpose(order)), array.dtype.name)
    return dense(constant).take(np.argsort(order).tolist())
