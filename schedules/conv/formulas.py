"""A convolution and its two gradients, as sums over named axes. Arrays have two spatial axes here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.compute.formula import Axis, Formula
from tvm_tile.schedules.compute.indices import analyzer_for
from tvm_tile.tile.primitives import accumulator_dtype

Epilogue = Callable[[Expr, Sequence[Expr]], Expr]
"""An output, from its sum and its position: the image, the filter, the row and the column."""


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

    def spatial(self, name: str, array: Buffer) -> list[Expr]:
        return [self.new(name, extent) for extent in list(array.shape)[2:]]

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


@dataclass(frozen=True)
class Convolution:
    """The input, the filters and the output. For a gradient, one of the first two is what is written."""

    x: Buffer
    w: Buffer
    y: Buffer
    slides: Sequence[Slide]
    groups: int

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
        image, channel, filter_, member = self._channels(axes)
        pixel, taps = axes.spatial("pixel", self.x), axes.spatial("tap", self.w)
        tests, places = [], []
        for slide, at, tap, count in zip(self.slides, pixel, taps, list(self.y.shape)[2:], strict=True):
            start = at + slide.before - tap * slide.dilation
            tests += [start >= 0, start < ir.i64(count) * slide.stride, start % slide.stride == 0]
            places.append(start // slide.stride)
        y = axes.where(tests, self.y[(image, filter_, *places)])
        return axes.formula(
            self.x[(image, channel, *pixel)], y, self.w[(filter_, member, *taps)], lambda x: x
        )

    def _channels(self, axes: _Axes) -> tuple[Expr, Expr, Expr, Expr]:
        """An image, a channel, a filter of the same group, and the channel's number in that group."""
        filters, channels = ir.i64(self.w.shape[0]) // self.groups, ir.i64(self.w.shape[1])
        image, group = axes.new("image", self.x.shape[0]), axes.new("group", self.groups)
        filter_, member = axes.new("filter", filters), axes.new("channel", channels)
        return image, group * channels + member, group * filters + filter_, member

    def _term(self, axes: _Axes) -> tuple[Expr, Expr, Expr]:
        """An input or its padding, the weight that it meets, and the output that their product joins."""
        image, channel, filter_, member = self._channels(axes)
        pixel, taps = axes.spatial("pixel", self.y), axes.spatial("tap", self.w)
        tests, places = [], []
        for slide, at, tap, length in zip(self.slides, pixel, taps, list(self.x.shape)[2:], strict=True):
            place = at * slide.stride + tap * slide.dilation - slide.before
            if slide.before:
                tests.append(place >= 0)
            if slide.after:
                tests.append(place < ir.i64(length))
            places.append(place)
        x = axes.where(tests, self.x[(image, channel, *places)])
        return x, self.w[(filter_, member, *taps)], self.y[(image, filter_, *pixel)]
