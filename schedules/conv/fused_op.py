"""The declaration of `T.tt.fused_conv`: a convolution and the elementwise ops after it, for Relax."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.fields import reads, user_function, writes
from tvm_tile.schedules.common.views import View, equal
from tvm_tile.schedules.common.whole_op import Results
from tvm_tile.schedules.compute.op import describe
from tvm_tile.schedules.matmul.quantized_op import FLOATS
from tvm_tile.tile.primitives import accumulator_dtype

from .formulas import Slide
from .op import ConvOp


def _element(array: Buffer, position: Sequence[Expr]) -> Expr:
    axes = zip(array.shape, position, strict=True)
    return array[tuple(0 if ir.constant(size) == 1 else index for size, index in axes)]


class FusedConv(ConvOp, name="tt.fused_conv", trusted=True):
    """Y = epilogue(X convolved with W, *the elements of `others`), which broadcast to Y.

    `padding` has the start of each spatial axis, and then the end of each. If W has one more axis than X, it
    holds each group's filters in panels: it is (panels, channels, *taps, filters in a panel).
    """

    X: View = reads(FLOATS)
    W: View = reads(FLOATS)
    Y: View = writes(FLOATS)
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    others: tuple[View, ...] | None = reads(FLOATS, optional=True, is_list=True)
    epilogue: Callable[..., Expr] | None = user_function()
    precision: Literal["full", "tf32"] = "full"

    @property
    def weight_shape(self) -> Sequence[Expr]:
        return [op.shape_of(self.Y)[1], *op.shape_of(self.W)[1:-1]] if self.is_packed else op.shape_of(self.W)

    @property
    def is_packed(self) -> bool:
        return self.W.ndim > self.X.ndim

    def slides(self, taps: Sequence[Expr]) -> list[Slide]:
        before, after = self.padding[: len(taps)], self.padding[len(taps) :]
        return [Slide(*each) for each in zip(self.stride, before, after, self.dilation, strict=True)]

    def results(self) -> Results:
        return {"Y": (self.output_shape(self.X.shape, self.weight_shape), self.X.dtype)}

    def argument_dtypes(self, name: str) -> Sequence[str]:
        return [accumulator_dtype(self.X.dtype) for _ in (self.Y, *(self.others or ()))]

    def rules(self) -> list[op.Rule]:
        rules, y = super().rules(), op.shape_of(self.Y)
        for other in map(op.shape_of, self.others or ()):
            wanted = [1 if equal(own, 1) else full for own, full in zip(other, y, strict=True)]
            message = f"{self.name}: the shape {op.show(other)} does not broadcast to Y's, {op.show(y)}"
            rules.append((op.equal(other, wanted), message))
        if self.is_packed:
            panels, *_, width = op.shape_of(self.W)
            is_enough = panels == self.groups * op.ceildiv(y[1] // self.groups, width)
            rules.append((is_enough, f"{self.name}: W must have the panels that hold Y's {y[1]} channels"))
        return rules

    def check(self) -> None:
        if self.X.dtype != self.W.dtype:
            raise TypeError(f"X and W must have one dtype, not {self.X.dtype} and {self.W.dtype}")
        if min(*self.stride, *self.dilation) < 1 or min(self.padding) < 0:
            raise ValueError("strides and dilations must be 1 or more, and the padding 0 or more")
        self.refuse_overlap(self.X, self.W, *(self.others or ()))

    def describe(self, plan: None, target: Any) -> None:
        convolution, dtype = self.convolution(), accumulator_dtype(self.X.dtype)
        others = [self.as_images(each).buffer for each in self.others or ()]
        function = None if self.epilogue is None else user_functions.read("epilogue", self.epilogue, dtype)

        def epilogue(total: Expr, position: Sequence[Expr]) -> Expr:
            return total if function is None else function(total, *(_element(x, position) for x in others))

        describe(convolution.with_long_runs(target).output(epilogue), target, self.engine, self.precision)
