"""Prepack a matmul's constant weights, once, while the pass runs."""

from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from tvm_tile.ir import Expr
from tvm_tile.runtime.prepack import prepack
from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.common.views import View, is_symbolic
from tvm_tile.schedules.matmul.prepacked_op import DTYPES

from .dataflow import Graph
from .tensors import dense


def _is_constant(graph: Graph, view: View) -> bool:
    source = graph.values.get(view.source, view.source)
    return isinstance(source, tvm.ir.Constant) and view.is_known and not is_symbolic(view.offset)


def elements_of(graph: Graph, view: View) -> NDArray[Any] | None:
    """None unless it is a view of a constant."""
    if not _is_constant(graph, view):
        return None
    elements = graph.values.get(view.source, view.source).value.numpy().reshape(-1)[view.offset :]
    strides = [stride * view.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(elements, view.shape, strides, writeable=False)


class ConstantWeights:
    """Products that share a weight share its packed copy."""

    def __init__(self) -> None:
        self._packed: dict[View, Expr] = {}

    def panels(self, graph: Graph, weights: View) -> View | None:
        """None unless `weights` is one constant matrix that is worth packing."""
        if not _is_constant(graph, weights):
            return None
        # Fewer columns would be mostly padding.
        if weights.ndim != 2 or weights.dtype not in DTYPES or weights.shape[1] < PANEL or weights.size == 0:
            return None
        key = weights._replace(source=graph.values.get(weights.source, weights.source))
        if key not in self._packed:
            self._packed[key] = relax.const(prepack(elements_of(graph, weights)).panels, weights.dtype)
        return dense(self._packed[key])
