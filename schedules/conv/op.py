"""The declarations of `tt.conv` and of its gradients."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.fields import option, reads, user_function, writes
from tvm_tile.schedules.common.views import View, equal, product
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.compute.op import describe
from tvm_tile.schedules.matmul.epilogue import activation_of, check_activation
from tvm_tile.schedules.matmul.quantized_op import FLOATS
from tvm_tile.schedules.matmul_plan import MatmulPlan, plan_matmul
from tvm_tile.tile.primitives import accumulator_dtype

from .formulas import Convolution, Slide, in_groups
from .input_gradient import describe_input_gradient

Steps = int | tuple[int, ...]
"""One number for all the spatial axes, or one for each."""
Padding = Steps | Literal["same", "valid"]


def _plain(value: Any) -> Any:
    """With NumPy's integers as Python's, and a list as a tuple."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return int(value) if isinstance(value, np.integer) else value


def _for_each_axis(name: str, value: Any, count: int, least: int) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, count) or any(type(each) is not int or each < least for each in values):
        raise ValueError(f"{name} must be an int of {least} or more, or one for each spatial axis: {value!r}")
    return values if len(values) == count else [values[0] for _ in range(count)]


class ConvOp(WholeOp):
    """What a convolution shares with its gradients, which have the same three arrays and options."""

    @property
    def written(self) -> str:
        return next(name for name in "XWY" if self.fields[name].role == "output")

    @property
    def weight_shape(self) -> Sequence[Expr]:
        return op.shape_of(self["W"])

    def memory_order(self, name: str) -> Sequence[int] | None:
        """A batch of images that has its channels last gives a result that does, as in PyTorch."""
        images = self["Y" if name == "X" else "X"]
        if images.ndim != 4 or equal(images.shape[1], 1) or equal(images.shape[3], 1):
            return None
        return (0, 2, 3, 1) if equal(images.strides[1], 1) else None

    def traced(self) -> Self:
        return self.replace(**{name: _plain(self[name]) for name in ("stride", "padding", "dilation")})

    def slides(self, taps: Sequence[Expr]) -> list[Slide]:
        strides = _for_each_axis("stride", self["stride"], len(taps), 1)
        dilations = _for_each_axis("dilation", self["dilation"], len(taps), 1)
        padding = 0 if self["padding"] == "valid" else self["padding"]
        if padding != "same":
            ends = _for_each_axis("padding", padding, len(taps), 0)
            return list(map(Slide, strides, ends, ends, dilations))
        if max(strides) > 1:
            raise ValueError("padding='same' needs a stride of 1")
        totals = [(size - 1) * dilation for size, dilation in zip(taps, dilations, strict=True)]
        return [Slide(1, x // 2, x - x // 2, step) for x, step in zip(totals, dilations, strict=True)]

    def output_shape(self, x: Sequence[Expr], w: Sequence[Expr]) -> list[Expr]:
        if len(w) not in (3, 4) or len(x) not in (len(w), len(w) - 1):
            raise ValueError(
                "weight must have one or two spatial axes after (filters, channels), and x as many after "
                f"(batch, channels) or (channels): x is {op.show(x)} and weight is {op.show(w)}"
            )
        spatial = len(w) - 2
        axes = zip(self.slides(w[2:]), x[-spatial:], w[2:], strict=True)
        return [*x[: -spatial - 1], w[0], *(slide.places(length, taps) for slide, length, taps in axes)]

    def shape_rules(self, x: Sequence[Expr], w: Sequence[Expr]) -> list[op.Rule]:
        groups, spatial = self["groups"], len(w) - 2
        if groups < 1:
            raise ValueError(f"groups must be 1 or more, not {groups}")
        if any(ir.constant(ir.i32(size)) is None for size in w[2:]):
            raise ValueError("the spatial sizes of weight must be constants")
        counts = self.output_shape(x, w)[-spatial:]
        rules = [
            (ir.all_of(ir.i32(size) > 0 for size in w[2:]), "weight has an empty spatial axis"),
            (op.equal([x[-spatial - 1]], [w[1] * groups]), f"x must have {groups} x the channels of weight"),
            (ir.i32(w[0]) % groups == 0, f"the filters do not divide into {groups} groups"),
            (ir.all_of(ir.i32(count) > 0 for count in counts), "the window is larger than the padded input"),
        ]
        shapes = f"x is {op.show(x)} and weight is {op.show(w)}"
        return [(rule, f"tt.conv: {message}: {shapes}") for rule, message in rules]

    def rules(self) -> list[op.Rule]:
        x, w, y = op.shape_of(self["X"]), self.weight_shape, op.shape_of(self["Y"])
        wanted = self.output_shape(x, w)
        message = f"tt.conv: Y must have the shape {op.show(wanted)}, not {op.show(y)}"
        return [*self.shape_rules(x, w), (op.equal(y, wanted), message)]

    def check(self) -> None:
        dtypes = [self[name].dtype for name in "XWY"]
        if len(set(dtypes)) > 1:
            raise TypeError(f"x, weight and the result must have one dtype, not {', '.join(dtypes)}")
        self.refuse_overlap(*(x for name, x in self.arrays(*"XWY", "bias").items() if name != self.written))

    def refuse_overlap(self, *inputs: View) -> None:
        read = [view.source for view in inputs] + user_functions.arrays_in(getattr(self, "epilogue", None))
        if any(self[self.written].source.same_as(each) for each in read):
            raise ValueError("the result must not be the same buffer as an input")

    def specialised(self, plan: Any) -> Self:
        """To spare divisions, all sizes are compiled in but the batch and the length of a sequence."""
        w = self["W"]
        changes = {"W": w.fixed(*range(w.ndim)).with_fixed_strides(*range(w.ndim))}
        for name in "XY":
            view = self[name]
            if w.ndim == 4:
                single = [0] if view.shape[0] == 1 else []  # Its stride would be unknown.
                changes[name] = view.fixed(*single, -3, -2, -1).with_fixed_strides(*range(view.ndim))
            else:
                inner = [axis for axis in (-2, -1) if abs(view.strides[axis]) <= abs(view.strides[-1])]
                changes[name] = view.fixed(-2).with_fixed_strides(*inner)
        return self.replace(**changes)

    def as_images(self, view: View) -> View:
        """With a batch, and with a height of 1 if there is one spatial axis."""
        rank = len(self.weight_shape)
        return view.with_rank(rank) if rank == 4 else view.with_rank(rank).insert(2)

    def convolution(self) -> Convolution:
        x, w, y = (self.as_images(self[name]) for name in "XWY")
        slides = [Slide(), *self.slides(self.weight_shape[2:])][-2:]
        groups = self["groups"]
        return Convolution(in_groups(x, 1, groups), in_groups(w, 0, groups), in_groups(y, 1, groups), slides)


class Conv(ConvOp, name="tt.conv", trusted=True):
    """Y = epilogue(X convolved with W + bias), with the shapes and the options of PyTorch's conv2d."""

    planner: ClassVar[Any] = plan_matmul

    X: View = reads(FLOATS)
    W: View = reads(FLOATS, array_name="weight")
    Y: View = writes()
    bias: View | None = reads(FLOATS, optional=True)
    stride: Steps = 1
    padding: Padding = 0
    dilation: Steps = 1
    groups: int = 1
    epilogue: str | Callable[..., Expr] | None = user_function()
    precision: Literal["full", "tf32"] = "full"

    def results(self) -> Results:
        x, w = self.X.shape, self.W.shape
        shape = self.output_shape(x, w)
        if all(type(size) is int for size in (*x, *w)) and min(shape[2 - len(w) :]) < 1:
            op.refuse_broken(self.shape_rules(x, w))
        return {"Y": (shape, self.X.dtype)}

    def argument_dtypes(self, name: str) -> Sequence[str]:
        return [accumulator_dtype(self.X.dtype)]

    def rules(self) -> list[op.Rule]:
        rules = super().rules()
        if self.bias is not None:
            bias, filters = op.shape_of(self.bias), op.shape_of(self.W)[:1]
            message = f"tt.conv: bias must have the shape {op.show(filters)}, not {op.show(bias)}"
            rules.append((op.equal(bias, filters), message))
        return rules

    def check(self) -> None:
        super().check()
        check_activation(self.epilogue, self.Y.dtype)

    def problem(self) -> dict[str, Any]:
        """The product whose columns run along the result's contiguous axis."""
        y = self.Y.with_rank(self.W.ndim)
        images, pixels = size_or(y.shape[0], 1), product(y.shape[2:])
        filters, depth = y.shape[1] // max(self.groups, 1), product(self.W.shape[1:])
        if equal(y.strides[1], 1) and not equal(filters, 1):
            sizes = {"batch": self.groups, "m": product([images, pixels]), "n": filters}
        else:
            sizes = {"batch": images * self.groups, "m": filters, "n": pixels}
        fused = self.bias is not None or self.epilogue is not None
        is_pointwise = equal(depth, self.W.shape[1]) and equal(
            pixels, product(self.X.shape[2 - self.W.ndim :])
        )
        options = {"fused": fused, "crowded": fused, "gathered": not is_pointwise}
        return {"dtype": self.X.dtype, **sizes, "k": depth, "precision": self.precision, **options}

    def specialised(self, plan: MatmulPlan) -> Self:
        bias = self.bias and self.bias.unaligned().fixed(0)
        return super().specialised(plan).replace(bias=bias)

    def describe(self, plan: MatmulPlan, target: Any) -> None:
        activation = activation_of(self.epilogue, accumulator_dtype(self.X.dtype), self.Y)
        bias = self.bias and self.bias.buffer

        def epilogue(total: Expr, position: Sequence[Expr]) -> Expr:
            if bias is not None:
                total = total + ir.cast(ir.dtype_of(total), bias[position[1]])
            return activation(total) if activation else total

        formula = self.convolution().with_long_runs(target).output(epilogue)
        describe(formula, target, plan.engine, self.precision, plan)


class _Gradient(ConvOp):
    """Y is the gradient of `tt.conv`'s result. That of X or of W is written in its place."""

    Y: View = reads(FLOATS)
    W: View = reads(FLOATS)
    X: View = reads(FLOATS)
    stride: Steps = 1
    padding: Padding = 0
    dilation: Steps = 1
    groups: int = 1
    precision: Literal["full", "tf32"] = "full"
    shape: tuple[int, ...] = option((), only="arrays")

    def results(self) -> Results:
        return {self.written: (self.shape, self.Y.dtype)}


class ConvInputGradient(_Gradient, name="tt.conv_input_gradient", trusted=True):
    """X is the gradient of `tt.conv`'s input, if Y is that of its result."""

    X: View = writes()

    def describe(self, plan: None, target: Any) -> None:
        describe_input_gradient(self.convolution(), target, self.engine, self.precision)


class ConvWeightGradient(_Gradient, name="tt.conv_weight_gradient", trusted=True):
    """W is the gradient of `tt.conv`'s weights, if Y is that of its result."""

    W: View = writes()

    def describe(self, plan: None, target: Any) -> None:
        describe(self.convolution().weight_gradient(), target, self.engine, self.precision)
