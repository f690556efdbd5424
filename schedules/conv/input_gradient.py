"""The gradient of a convolution's input, as convolutions of the result's gradient with the flipped filters.

With a stride, an input meets only some of the taps. Those that meet the same ones form a phase.
"""

from itertools import product
from math import gcd, prod
from typing import Any

from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.views import View, equal, simplified
from tvm_tile.schedules.compute.formula import Precision
from tvm_tile.schedules.compute.op import describe

from .formulas import Convolution, Slide, copy, rearranged, workspace_like

_MOST_PHASES = 4
"""Each is compiled apart. With more, one kernel multiplies the zeros that the strides leave."""


def describe_input_gradient(
    forward: Convolution, target: Any, engine: str | None, precision: Precision
) -> None:
    strides = [slide.stride for slide in forward.slides]
    if prod(strides) > _MOST_PHASES:
        describe(forward.input_gradient(), target, engine, precision)
        return
    for starts in product(*map(range, strides)):
        phase = _phase(forward, starts)
        x, w = phase.y, phase.w
        if equal(x.size, 0):
            continue
        if equal(w.size, 0):
            copy(None, x, target)
            continue
        is_depthwise = equal(x.shape[2], 1)
        if not (is_depthwise or phase.has_channels_last) and prod(w.shape[3:]) > 1:
            w = rearranged(w, range(w.ndim), target)  # The product can then read it as a matrix.
        # A product needs the pixels of its result evenly spaced.
        is_direct = is_depthwise or prod(strides) == 1
        order = (0, 3, 4, 1, 2) if phase.has_channels_last else range(x.ndim)
        result = x if is_direct else workspace_like(x, order)
        convolution = Convolution(phase.x, w, result, phase.slides).with_long_runs(target)
        describe(convolution.output(), target, engine, precision)
        if not is_direct:
            copy(result, x, target)


def _phase(forward: Convolution, starts: tuple[int, ...]) -> Convolution:
    """What gives the gradients of the inputs at these pixels, and at whole strides from them."""
    x, w, slides = forward.x, forward.w.take([0, 2, 1, 3, 4]), []
    for axis, slide, start in zip((3, 4), forward.slides, starts, strict=True):
        stride, dilation = slide.stride, slide.dilation
        x = _every(x, axis, start, stride, op.ceildiv(x.shape[axis] - start, stride))
        # For each tap that meets the first input, how far that lies from the start of the first window.
        reaches = {tap: start + slide.before - tap * dilation for tap in range(w.shape[axis])}
        taps = [tap for tap, reach in reaches.items() if reach % stride == 0]
        last, shared = max(taps, default=0), gcd(stride, dilation)
        w = _every(w, axis, last, -stride // shared, len(taps))
        flipped = Slide(1, -(reaches[last] // stride), 0, dilation // shared)
        after = x.shape[axis] - flipped.places(forward.y.shape[axis], len(taps))
        slides.append(flipped._replace(after=simplified(after)))
    return Convolution(forward.y, w, x, slides)


def _every(array: View, axis: int, start: int, step: int, count: Any) -> View:
    """`count` elements along an axis, `step` apart."""
    strides = list(array.strides)
    strides[axis] = simplified(strides[axis] * step)
    return array.part(axis, start, count)._replace(strides=tuple(strides))
