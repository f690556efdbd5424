"""The declarations of the backward passes of softmax and the norms."""

from typing import Any, Self

from tvm_tile.schedules.common.fields import reads, writes
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results
from tvm_tile.schedules.reduce.plan import RowPlan

from . import normalise
from .backward import Backward
from .normalise import FLOATS
from .op import Rescaling


class RescalingBackward(Rescaling):
    """dX, from the gradient dY of the forward pass's output."""

    @property
    def vectors(self) -> dict[str, View]:
        return self.arrays("weight", "dWeight", "dBias")

    def results(self) -> Results:
        vector = self.rows.shape[-1:], self.rows.dtype
        return {"dX": (self.rows.shape, self.rows.dtype), "dWeight": vector, "dBias": vector}

    def problem(self) -> dict[str, Any]:
        """The two inputs are held together, and so are the weight and the sums of the columns."""
        aligned = self.rows.is_aligned and self["dY"].is_aligned
        return super().problem() | {"aligned": aligned, "tiles": 2 + len(self.vectors)}

    def specialised(self, plan: RowPlan) -> Self:
        return self.replace(**{name: x.unaligned() for name, x in self.arrays("dWeight", "dBias").items()})

    def describe(self, plan: RowPlan, target: Any) -> None:
        x, dy, dx = (view.buffer for view in self.views.values())
        vectors = {name.lower(): view.buffer for name, view in self.vectors.items()}
        Backward(self.mathematics, x, dy, dx, self.row_axis, plan, **vectors).describe(target)


class SoftmaxBackward(RescalingBackward, name="tt.softmax_backward", trusted=True):
    """dX is the gradient of `Y = tt.softmax(X, axis)`, given that of Y."""

    Y: View = reads(FLOATS)
    dY: View = reads(FLOATS)
    dX: View = writes(FLOATS)
    axis: int = -1

    kind = normalise.Softmax


class NormBackward(RescalingBackward):
    """A norm's weight may be 0, so its gradient needs the forward pass's input, and not its output."""

    X: View = reads(FLOATS)
    dY: View = reads(FLOATS)
    dX: View = writes(FLOATS)
    weight: View | None = reads(optional=True)


class RmsNormBackward(NormBackward, name="tt.rms_norm_backward", trusted=True):
    """dX and dWeight are the gradients of `tt.rms_norm(X, weight, eps)`, given that of its output."""

    eps: float = 1e-6
    dWeight: View | None = writes(optional=True)

    kind = normalise.RmsNorm


class LayerNormBackward(NormBackward, name="tt.layer_norm_backward", trusted=True):
    """dX, dWeight and dBias are the gradients of `tt.layer_norm`, given that of its output."""

    eps: float = 1e-5
    dWeight: View | None = writes(optional=True)
    dBias: View | None = writes(optional=True)

    kind = normalise.LayerNorm
