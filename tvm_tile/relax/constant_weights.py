"""Prepack a matmul's constant weights, once, while the pass runs."""

from tvm import relax

from tvm_tile.ir import Expr
from tvm_tile.runtime.prepack import prepack
from tvm_tile.schedules.common.cpu_plans import PANEL
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.matmul.prepacked_op import DTYPES

from .tensors import dense, elements_of, is_constant


class ConstantWeights:
    """Products that share a weight share its packed copy."""

    def __init__(self) -> None:
        self._packed: dict[View, Expr] = {}

    def panels(self, weights: View) -> View | None:
        """None unless `weights` is one constant matrix that is worth packing."""
        if not is_constant(weights):
            return None
        # Fewer columns would be mostly padding.
        if weights.ndim != 2 or weights.dtype not in DTYPES or weights.shape[1] < PANEL or weights.size == 0:
            return None
        if weights not in self._packed:
            self._packed[weights] = relax.const(prepack(elements_of(weights)).panels, weights.dtype)
        return dense(self._packed[weights])
