"""The declarations of the backward passes of softmax and the norms."""

from typing import Any, Self

from tvm_tile.schedules.common.fields import reads, writes
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results
from tvm_tile.schedules.reduce.plan import RowPlan
from tvm_tile.schedules.reduce.reductions import widened

from . import normalise
from .backward import Backward
from .normalise import FLOATS
from .op import Rescaling


class RescalingBackward(Rescaling):
    """dX, from the forward pass's input X and the gradient dY of its output."""

    X: View = reads(FLOATS)
    dY: View = reads(FLOATS)
    dX: View = writes(FLOATS)

    @property
    def views(self) -> dict[str, View]:
        return self.arrays("X", "dY", "dX")

    @property
    def vectors(self) -> dict[str, View]:
        return self.arrays("weight", "dWeight", "dBias")

    def results(self) -> Results:
        vector = self.X.shape[-1:], self.X.dtype
        return {"dX": (self.X.shape, self.X.dtype), "dWeight": vector, "dBias": vector}

    def problem(self) -> dict[str, Any]:
        """X and dY are held together, and so are the weight and the sums of the columns."""
        aligned = self.X.is_aligned and self.dY.is_aligned
        return super().problem() | {"aligned": aligned, "tiles": 2 + len(self.vectors)}

    def specialised(self, plan: RowPlan) -> Self:
        return self.replace(**{name: x.unaligned() for name, x in self.arrays("dWeight", "dBias").items()})

    def describe(self, plan: RowPlan, target: Any) -> None:
        x, dy, dx = (view.buffer for view in self.views.values())
        vectors = {name.lower(): view.buffer for name, view in self.vectors.items()}
        Backward(self.kind(widened(self.X.dtype)), x, dy, dx, self.row_axis, plan, **vectors).describe(target)


class SoftmaxBackward(RescalingBackward, name="tt.softmax_backward", trusted=True):
    """dX is the gradient of `tt.softmax(X, axis)`, given that of its output."""

    axis: int = -1

    def kind(self, dtype: str) -> normalise.Kind:
        return normalise.Softmax(dtype)


class RmsNormBackward(RescalingBackward, name="tt.rms_norm_backward", trusted=True):
    """dX and dWeight are the gradients of `tt.rms_norm(X, weight, eps)`, given that of its output."""

    weight: View | None = reads(optional=True)
    eps: float = 1e-6
    dWeight: View | None = writes(optional=True)

    def kind(self, dtype: str) -> normalise.Kind:
        return normalise.RmsNorm(dtype, self.eps)


class LayerNormBackward(RescalingBackward, name="tt.layer_norm_backward", trusted=True):
    """dX, dWeight and dBias are the gradients of `tt.layer_norm`, given that of its output."""

    weight: View | None = reads(optional=True)
    eps: float = 1e-5
    dWeight: View | None = writes(optional=True)
    dBias: View | None = writes(optional=True)

    def kind(self, dtype: str) -> normalise.Kind:
        return normalise.LayerNorm(dtype, self.eps)
