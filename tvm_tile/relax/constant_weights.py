"""Prepack a matmul's constant weights, once, while the pass runs."""

import numpy as np
import tvm
from tvm import relax

from tvm_tile.ir import Expr
from tvm_tile.runtime.prepack import prepack
from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.common.views import View, is_symbolic
from tvm_tile.schedules.matmul.prepacked_op import DTYPES

from .dataflow import Graph
from .tensors import dense


class ConstantWeights:
    """Products that share a weight share its packed copy."""

    def __init__(self) -> None:
        self._packed: dict[View, Expr] = {}

    def panels(self, graph: Graph, weights: View) -> View | None:
        """None unless `weights` is one constant matrix that is worth packing."""
        constant = graph.values.get(weights.source, weights.source)
        if not isinstance(constant, tvm.ir.Constant) or not weights.is_known or is_symbolic(weights.offset):
            return None
        # Fewer columns would be mostly padding.
        if weights.ndim != 2 or weights.dtype not in DTYPES or weights.shape[1] < PANEL or weights.size == 0:
            return None
        key = weights._replace(source=constant)
        if key not in self._packed:
            elements = constant.value.numpy().reshape(-1)[weights.offset :]
            strides = [stride * weights.itemsize for stride in weights.strides]
            matrix = np.lib.stride_tricks.as_strided(elements, weights.shape, strides, writeable=False)
            self._packed[key] = relax.const(prepack(matrix).panels, weights.dtype)
        return dense(self._packed[key])
