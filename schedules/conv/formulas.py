"""A convolution and its two gradients, as sums over named axes. Arrays have two spatial axes here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.views import View, equal, product, simplified
from tvm_tile.schedules.compute.contraction import FEW_COLUMNS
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
    after: Expr = 0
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

    def each(self, name: str, extents: Sequence[Expr]) -> list[Expr]:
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


def in_groups(array: View, axis: int, groups: int) -> View:
    """With two axes in the place of one: the group, and the place in that group."""
    shape, strides = list(array.shape), list(array.strides)
    members = simplified(shape[axis] // groups)
    shape[axis : axis + 1] = groups, members
    strides.insert(axis, product([members, strides[axis]]))
    return array._replace(shape=tuple(shape), strides=tuple(strides))


def copy(source: View | None, destination: View, target: Any) -> None:
    """A source of None is zeros."""
    axes = _Axes()
    position = tuple(axes.each("axis", destination.shape))
    value = ir.cast(destination.dtype, 0) if source is None else source.buffer[position]
    elementwise(Formula(destination.buffer, position, axes.extents, value), target)


def workspace_like(array: View, order: Sequence[int]) -> View:
    """Room for a copy whose axes lie in memory in this order."""
    room = op.workspace("rearranged", array.take(order).shape, array.dtype)
    return View.of(room).take([order.index(axis) for axis in range(array.ndim)])


def rearranged(array: View, order: Sequence[int], target: Any) -> View:
    room = workspace_like(array, order)
    copy(array, room, target)
    return room


@dataclass(frozen=True)
class Convolution:
    """The input, the filters and the output. For a gradient, one of the first two is what is written."""

    x: View
    """(image, group, channel, row, column)."""
    w: View
    """(group, filter, channel, row, column). In panels, the second is the panel, and a sixth its filter."""
    y: View
    """(image, group, filter, row, column)."""
    slides: Sequence[Slide]

    @property
    def has_channels_last(self) -> bool:
        """Whether the result has, and there is more than one filter in a group."""
        return equal(self.y.strides[2], 1) and not equal(self.y.shape[2], 1)

    def with_long_runs(self, target: Any) -> "Convolution":
        """The same after a copy of x or w, where that gives the CPU longer runs of memory to read.

        It matters if the result has its channels last, as a first layer's may when x has not.
        """
        channels, rows, columns = size_or(self.w.shape[2], 0), *self.w.shape[3:5]
        if target.kind.name != "llvm" or not self.has_channels_last or not channels:
            return self
        if max(channels, size_or(self.y.shape[2], FEW_COLUMNS + 1)) <= FEW_COLUMNS:
            # Such groups would fill few lanes, so the vectors run along the pixels.
            is_first = equal(self.x.strides[4], 1)
            return self if is_first else replace(self, x=rearranged(self.x, range(5), target))
        if rows * columns == 1:
            return self
        # Then the channels of one tap are a run by themselves.
        is_enough = channels >= _LONG_RUN or columns == 1 or self.slides[1].dilation > 1

        def in_runs(array: View) -> View:
            step, _, pitch = array.strides[2:]
            is_run = (channels == 1 or equal(step, 1)) and (is_enough or equal(pitch, channels))
            return array if is_run else rearranged(array, (0, 1, 3, 4, 2), target)

        is_ready = self.w.ndim == 6 or (is_enough and equal(self.w.strides[1], 1))
        return replace(self, x=in_runs(self.x), w=self.w if is_ready else in_runs(self.w))

    def output(self, epilogue: Epilogue = lambda total, _: total) -> Formula:
        axes = _Axes()
        x, w, y = self._term(axes)
        image, group, filter_, *pixel = y.indices
        position = image, group * self.y.shape[2] + filter_, *pixel
        return axes.formula(y, x, w, lambda total: epilogue(total, position))

    def weight_gradient(self) -> Formula:
        axes = _Axes()
        x, w, y = self._term(axes)
        return axes.formula(w, x, y, lambda total: total)

    def input_gradient(self) -> Formula:
        """Each input gathers from the outputs whose windows have a tap on it, and a zero for the others."""
        axes = _Axes()
        image, group, filter_, channel = self._channels(axes)
        pixel, taps = axes.each("pixel", self.x.shape[3:]), axes.each("tap", self.w.shape[3:5])
        tests, places = [], []
        for slide, at, tap, count in zip(self.slides, pixel, taps, self.y.shape[3:], strict=True):
            start = at + slide.before - tap * slide.dilation
            tests += [start >= 0, start < ir.i64(count) * slide.stride, start % slide.stride == 0]
            places.append(start // slide.stride)
        y = axes.where(tests, self.y.buffer[(image, group, filter_, *places)])
        x, w = self.x.buffer[(image, group, channel, *pixel)], self.w.buffer[(group, filter_, channel, *taps)]
        return axes.formula(x, y, w, lambda total: total)

    def _channels(self, axes: _Axes) -> list[Expr]:
        """An image, a group, and a filter and a channel of that group."""
        images, groups, channels = self.x.shape[:3]
        extents = {"image": images, "group": groups, "filter": self.y.shape[2], "channel": channels}
        return [axes.new(name, extent) for name, extent in extents.items()]

    def _term(self, axes: _Axes) -> tuple[Expr, Expr, Expr]:
        """An input or its padding, the weight that it meets, and the output that their product joins."""
        image, group, filter_, channel = self._channels(axes)
        pixel, taps = axes.each("pixel", self.y.shape[3:]), axes.each("tap", self.w.shape[3:5])
        tests, places = [], []
        for slide, at, tap, length in zip(self.slides, pixel, taps, self.x.shape[3:], strict=True):
            place = at * slide.stride + tap * slide.dilation - slide.before
            if slide.before > 0:
                tests.append(place >= 0)
            if not ir.proves(ir.i64(slide.after) <= 0):
                tests.append(place < ir.i64(ir.i32(length)))  # It may then be made in 32 bits.
            places.append(place)
        x = axes.where(tests, self.x.buffer[(image, group, channel, *places)])
        if self.w.ndim == 6:
            width = self.w.shape[5]
            w = self.w.buffer[(group, filter_ // width, channel, *taps, filter_ % width)]
        else:
            w = self.w.buffer[(group, filter_, channel, *taps)]
        return x, w, self.y.buffer[(image, group, filter_, *pixel)]
