"""A convolution and its two gradients, as sums over named axes. Arrays have two spatial axes here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.views import View, equal, product, simplified
from tvm_tile.schedules.compute.elementwise import elementwise
from tvm_tile.schedules.compute.formula import Axis, Formula
from tvm_tile.schedules.compute.indices import analyzer_for
from tvm_tile.tile.primitives import accumulator_dtype

Epilogue = Callable[[Expr, Sequence[Expr]], Expr]
"""An output, from its sum and its position: the image, the filter, the row and the column."""
_LONG_RUN = 32
"""So many channels are worth a step of the product by themselves."""


class Slide(NamedTuple):
    """How the window moves along one spatial axis."""

    stride: int = 1
    before: int = 0
    after: int = 0
    """The padding at each end."""
    dilation: int = 1

    def reach(self, taps: Expr) -> Expr:
        return (taps - 1) * self.dilation + 1

    def places(self, length: Expr, taps: Expr) -> Expr:
        """How many places the window takes."""
        return (length + self.before + self.after - self.reach(taps)) // self.stride + 1


class _Axes:
    """Makes a formula's axes. One of length 1 is the number 0."""

    def __init__(self) -> None:
        self.extents: dict[Axis, Expr] = {}

    def new(self, name: str, extent: Expr) -> Expr:
        extent = ir.simplify(ir.i64(extent))
        if ir.constant(extent) == 1:
            return ir.i64(0)
        axis = ir.Var(name, "int64")
        self.extents[axis] = extent
        return axis

    def spatial(self, name: str, extents: Sequence[Expr]) -> list[Expr]:
        return [self.new(name, extent) for extent in extents]

    def where(self, tests: Sequence[Expr], element: Expr) -> Expr:
        """The element, or 0 unless the tests hold. Those that always do are left out."""
        analyzer = analyzer_for(self.extents)
        tests = [test for test in tests if not analyzer.can_prove(test)]
        zero = ir.cast(ir.dtype_of(element), 0)
        return tirx.if_then_else(ir.all_of(tests), element, zero) if tests else element

    def formula(self, out: Expr, left: Expr, right: Expr, epilogue: Callable[[Expr], Expr]) -> Formula:
        """`out = epilogue(sum of left * right)`, over the axes that `out` lacks."""
        dtype = accumulator_dtype(ir.dtype_of(left))
        total, position = ir.Var("total", dtype), tuple(out.indices)
        value = ir.cast(ir.dtype_of(out), epilogue(total))
        term = ir.cast(dtype, left) * ir.cast(dtype, right)
        reduced = tuple(axis for axis in self.extents if not ir.mentions(list(position), axis))
        return Formula(out.source, position, self.extents, value, total, term, "sum", reduced)


def in_groups(images: View, groups: int) -> View:
    """With the axes (image, group, channel in that group, row, column)."""
    (count, channels, *pixels), (pitch, step, *steps) = images.shape, images.strides
    members = simplified(channels // groups)
    shape, strides = (count, groups, members, *pixels), (pitch, product([members, step]), step, *steps)
    return images._replace(shape=shape, strides=strides)


def _with_channels_last(array: View, target: Any) -> View:
    """A copy of an array whose last axes are (channel, row, column), in which the channels are innermost."""
    order = [*range(array.ndim - 3), array.ndim - 2, array.ndim - 1, array.ndim - 3]
    source, axes = array.take(order), _Axes()
    position = tuple(axes.new("axis", extent) for extent in source.shape)
    copy = op.workspace("channels_last", source.shape, array.dtype)
    elementwise(Formula(copy, position, axes.extents, source.buffer[position]), target)
    return View.of(copy).take([order.index(axis) for axis in range(array.ndim)])


@dataclass(frozen=True)
class Convolution:
    """The input, the filters and the output. For a gradient, one of the first two is what is written."""

    x: View
    """`in_groups`."""
    w: View
    """With a fifth axis, it holds the filters in panels."""
    y: View
    slides: Sequence[Slide]

    def with_long_runs(self, target: Any) -> "Convolution":
        """The same after a copy of x or w, where that makes a row of a window one run of memory.

        It matters on the CPU if the result has its channels last, as a first layer's may when x has not.
        """
        channels, *taps = self.w.shape[1:4]
        is_product = size_or(self.y.shape[1] // self.x.shape[1], 0) > 1 and size_or(channels, 0) > 0
        if target.kind.name != "llvm" or not equal(self.y.strides[1], 1) or not is_product or prod(taps) == 1:
            return self

        def is_run(array: View, channel: int) -> bool:
            step, _, pitch = array.strides[channel : channel + 3]
            is_enough = channels >= _LONG_RUN or taps[1] == 1 or self.slides[1].dilation > 1
            return (channels == 1 or equal(step, 1)) and (is_enough or equal(pitch, channels))

        x = self.x if is_run(self.x, 2) else _with_channels_last(self.x, target)
        w = self.w if self.w.ndim == 5 or is_run(self.w, 1) else _with_channels_last(self.w, target)
        return replace(self, x=x, w=w)

    def output(self, epilogue: Epilogue) -> Formula:
        axes = _Axes()
        x, w, y = self._term(axes)
        return axes.formula(y, x, w, lambda total: epilogue(total, list(y.indices)))

    def weight_gradient(self) -> Formula:
        axes = _Axes()
        x, w, y = self._term(axes)
        return axes.formula(w, x, y, lambda total: total)

    def input_gradient(self) -> Formula:
        """Each input gathers from the outputs whose windows have a tap on it."""
        axes = _Axes()
        image, group, filter_, channel = self._channels(axes)
        pixel, taps = axes.spatial("pixel", self.x.shape[3:]), axes.spatial("tap", self.w.shape[2:4])
        tests, places = [], []
        for slide, at, tap, count in zip(self.slides, pixel, taps, self.y.shape[2:], strict=True):
            start = at + slide.before - tap * slide.dilation
            tests += [start >= 0, start < ir.i64(count) * slide.stride, start % slide.stride == 0]
            places.append(start // slide.stride)
        y = axes.where(tests, self._output(image, group, filter_, places))
        x = self.x.buffer[(image, group, channel, *pixel)]
        return axes.formula(x, y, self._weight(group, filter_, channel, taps), lambda total: total)

    @property
    def _filters(self) -> Expr:
        """In a group."""
        return ir.simplify(ir.i64(self.y.shape[1]) // self.x.shape[1])

    def _channels(self, axes: _Axes) -> list[Expr]:
        """An image, a group, and a filter and a channel of that group."""
        images, groups, channels = self.x.shape[:3]
        extents = {"image": images, "group": groups, "filter": self._filters, "channel": channels}
        return [axes.new(name, extent) for name, extent in extents.items()]

    def _output(self, image: Expr, group: Expr, filter_: Expr, pixel: Sequence[Expr]) -> Expr:
        return self.y.buffer[(image, group * self._filters + filter_, *pixel)]

    def _weight(self, group: Expr, filter_: Expr, channel: Expr, taps: Sequence[Expr]) -> Expr:
        if self.w.ndim == 4:
            return self.w.buffer[(group * self._filters + filter_, channel, *taps)]
        panels, width = self.w.shape[0] // self.x.shape[1], self.w.shape[-1]
        return self.w.buffer[(group * panels + filter_ // width, channel, *taps, filter_ % width)]

    def _term(self, axes: _Axes) -> tuple[Expr, Expr, Expr]:
        """An input or its padding, the weight that it meets, and the output that their product joins."""
        image, group, filter_, channel = self._channels(axes)
        pixel, taps = axes.spatial("pixel", self.y.shape[2:]), axes.spatial("tap", self.w.shape[2:4])
        tests, places = [], []
        for slide, at, tap, length in zip(self.slides, pixel, taps, self.x.shape[3:], strict=True):
            place = at * slide.stride + tap * slide.dilation - slide.before
            if slide.before:
                tests.append(place >= 0)
            if slide.after:
                tests.append(place < ir.i64(length))
            places.append(place)
        x = axes.where(tests, self.x.buffer[(image, group, channel, *places)])
        return x, self._weight(group, filter_, channel, taps), self._output(image, group, filter_, pixel)
