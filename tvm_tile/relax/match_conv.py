"""`relax.nn.conv1d` and `relax.nn.conv2d`, with the padding before them and the elementwise ops after."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.conv.fused_op import FusedConv
from tvm_tile.schedules.matmul.epilogue import EPILOGUES
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .constant_filters import laid_out
from .dataflow import Graph, op_name
from .kernel_call import Kernel
from .tensors import dense, dtype_of, is_known, number_of, shape_of

CONVOLUTIONS = ("nn.conv1d", "nn.conv2d")
_MOST_FUSED = 24
"""Ops in one epilogue."""


def _like(x: Expr, number: Any) -> Expr:
    return tirx.const(float(number), ir.dtype_of(x))


def _clip(call: Expr, x: Expr) -> Expr:
    low, high = (each.value for each in call.args[1:])
    x = x if low == -math.inf else tirx.max(x, _like(x, low))
    return x if high == math.inf else tirx.min(x, _like(x, high))


def _cast(call: Expr, x: Expr) -> Expr:
    """Only a value that is widened again must really be rounded."""
    source = dtype_of(call.args[0])
    is_widened = source != dtype_of(call) and ir.itemsize(source) <= ir.itemsize(dtype_of(call))
    return ir.cast(ir.dtype_of(x), ir.cast(source, x)) if is_widened else x


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda call, *elements: function(*elements)


ELEMENTWISE: dict[str | None, Callable[..., Expr]] = {
    **{f"nn.{name}": _plain(activation) for name, activation in EPILOGUES.items()},
    "add": _plain(operator.add),
    "subtract": _plain(operator.sub),
    "multiply": _plain(operator.mul),
    "divide": _plain(operator.truediv),
    "maximum": _plain(tirx.max),
    "minimum": _plain(tirx.min),
    "negative": _plain(operator.neg),
    "exp": _plain(tirx.exp),
    "tanh": _plain(tirx.tanh),
    "sigmoid": lambda call, x: _like(x, 1) / (_like(x, 1) + tirx.exp(-x)),
    "nn.leakyrelu": lambda call, x: tirx.Select(x > _like(x, 0), x, x * _like(x, call.attrs.alpha)),
    "clip": _clip,
    "astype": _cast,
}
"""An element of each op's result, from its call and the elements of its tensors."""


def is_supported(call: Expr) -> bool:
    """Whether a kernel can compute a convolution."""
    (x, weight), attrs = call.args, call.attrs
    if not (is_known(x) and is_known(weight)) or dtype_of(x) != dtype_of(weight) or dtype_of(x) not in FLOATS:
        return False
    layouts = attrs.data_layout, attrs.kernel_layout, attrs.out_layout
    is_plain = all(layout.isupper() for layout in layouts) and min(attrs.padding) >= 0
    return is_plain and None not in map(ir.constant, shape_of(weight)) and _is_held(call, dtype_of(x))


def _is_held(tensor: Expr, operand: str) -> bool:
    """Whether the kernel's sums are at least as exact as this tensor's dtype."""
    return dtype_of(tensor) in FLOATS and (dtype_of(tensor) != "float64" or operand == "float64")


def conv_kernel(
    graph: Graph, var: Expr, engine: str | None, precision: str, constants: Any, **_: Any
) -> Kernel | None:
    call = graph.values[var]
    if not is_supported(call):
        return None
    (x, weight), attrs = call.args, call.attrs
    spatial = "W" if len(shape_of(x)) == 3 else "HW"
    x, padding = _unpadded(graph, x, attrs.data_layout, spatial, list(attrs.padding))
    chain = _chain(graph, var, dtype_of(x))
    graph.fused.update(chain)
    inputs = (each for link in chain[1:] for each in _tensors(graph.values[link]))
    # Numbers are compiled in, but not 0: TVM would reduce `x * 0` to 0 even where x is NaN.
    others = [each for each in dict.fromkeys(inputs) if each not in set(chain) and not number_of(each)]

    def ordered(view: View, layout: str, channels: str) -> View:
        return view.take([layout.index(axis) for axis in channels + spatial])

    views = {
        "X": ordered(graph.view(x), attrs.data_layout, "NC"),
        "W": ordered(graph.view(weight), attrs.kernel_layout, "OI"),
        "Y": ordered(dense(chain[-1]), attrs.out_layout, "NC"),
    }
    if attrs.out_layout[-1] == "C":
        views["W"] = laid_out(views["W"], int(attrs.groups), is_for_cpu=constants is not None)
    for n, each in enumerate(others):
        view = graph.view(each).broadcast_to(shape_of(var)).without_repeats()
        views[f"other{n}"] = ordered(view, attrs.out_layout, "NC")

    def epilogue(total: Expr, *elements: Expr) -> Expr:
        values = {var: total, **dict(zip(others, elements, strict=True))}
        for link in chain[1:]:
            step = graph.values[link]
            args = [values[x] if x in values else _like(total, number_of(x)) for x in _tensors(step)]
            values[link] = ELEMENTWISE[op_name(step)](step, *args)
        return values[chain[-1]]

    def write(X: Buffer, W: Buffer, Y: Buffer, **rest: Buffer) -> None:
        steps = (tuple(map(int, each)) for each in (attrs.strides, padding, attrs.dilation))
        options = {"engine": engine, "precision": precision if dtype_of(x) == "float32" else "full"}
        fused = tuple(rest.values()) or None, epilogue
        ir.builder.evaluate(FusedConv.call(X, W, Y, *steps, int(attrs.groups), *fused, **options))

    names = (str(op_name(graph.values[link])).removeprefix("nn.") for link in chain)
    return Kernel("_".join(dict.fromkeys(names)), chain[-1], views, write)


def _unpadded(graph: Graph, x: Expr, layout: str, spatial: str, padding: list[int]) -> tuple[Expr, list[int]]:
    """The input from before an `nn.pad` with zeros, and the padding of both ops together."""
    sources = graph.arguments(x, "nn.pad")
    if not sources or not is_known(sources[0]):
        return x, padding
    attrs = graph.values[x].attrs
    before, after = (dict(zip(layout, list(attrs.pad_width)[end::2], strict=True)) for end in (0, 1))
    added = [ends[axis] for ends in (before, after) for axis in spatial]
    is_spatial = min(attrs.pad_width) >= 0 and sum(added) == sum(attrs.pad_width)
    if attrs.pad_mode != "constant" or attrs.pad_value != 0 or not is_spatial:
        return x, padding
    return sources[0], [own + more for own, more in zip(padding, added, strict=True)]


def _tensors(call: Expr) -> Sequence[Expr]:
    return [arg for arg in call.args if isinstance(arg.ty, relax.TensorType)]


def _can_fuse(graph: Graph, link: Expr, var: Expr, operand: str) -> bool:
    """Whether an op takes each element of the convolution `var` once, and only reads its other tensors."""
    call, shape = graph.values[link], shape_of(var)
    if op_name(call) not in ELEMENTWISE or not all(map(is_known, _tensors(call))):
        return False
    if op_name(call) == "clip" and not all(isinstance(x, tirx.IntImm | tirx.FloatImm) for x in call.args[1:]):
        return False
    return all(_is_held(x, operand) and dense(x).broadcasts_to(shape) for x in (link, *_tensors(call)))


def _chain(graph: Graph, var: Expr, operand: str) -> list[Expr]:
    """The convolution and the most elementwise ops after it, of which only the last has another use."""
    order = {each: n for n, each in enumerate(graph.values)}
    chain, best, waiting = [var], [var], set[Expr]()
    while len(chain) <= _MOST_FUSED and (users := graph.users(chain[-1])):
        waiting.update(users.values())
        link = min(waiting, key=order.__getitem__)
        if not _can_fuse(graph, link, var, operand):
            break
        waiting.remove(link)
        chain.append(link)
        best = best if waiting else list(chain)
    return best
