"""`relax.nn.softmax`, `relax.nn.rms_norm` and `relax.nn.layer_norm`."""

from collections.abc import Sequence
from typing import Any

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules import LayerNorm, RmsNorm, Softmax
from tvm_tile.schedules.common.views import equal, product
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .dataflow import Graph
from .kernel_call import Kernel
from .tensors import dense, dtype_of, shape_of


def softmax_kernel(graph: Graph, var: Expr, **_: Any) -> Kernel | None:
    call, shape = graph.values[var], shape_of(var)
    if not shape:
        return None
    axis = call.attrs.axis % len(shape)
    inner = product(shape[axis + 1 :])
    merged = product(shape[:axis]), shape[axis], *([] if equal(inner, 1) else [inner])
    return rows_kernel(graph, var, call.args, Softmax, merged, axis=1)


def rms_norm_kernel(graph: Graph, var: Expr, **_: Any) -> Kernel | None:
    return _norm_kernel(graph, var, RmsNorm)


def layer_norm_kernel(graph: Graph, var: Expr, **_: Any) -> Kernel | None:
    attrs = graph.values[var].attrs
    # TVM's own passes disagree on what these two mean when they are off.
    return _norm_kernel(graph, var, LayerNorm) if attrs.center and attrs.scale else None


def _norm_kernel(graph: Graph, var: Expr, op: Any) -> Kernel | None:
    attrs, shape = graph.values[var].attrs, shape_of(var)
    first = len(shape) - len(attrs.axes)
    if [int(axis) % len(shape) for axis in attrs.axes] != list(range(first, len(shape))):
        return None
    merged = product(shape[:first]), product(shape[first:])
    return rows_kernel(graph, var, graph.values[var].args, op, merged, eps=float(attrs.epsilon))


def rows_kernel(
    graph: Graph, var: Expr, args: Sequence[Expr], op: Any, shape: tuple[Expr, ...], **options: Any
) -> Kernel | None:
    """`var = op(*args)`, on the input seen in this shape."""
    x, *vectors = args
    if dtype_of(var) not in FLOATS or any(dtype_of(each) != dtype_of(var) for each in args):
        return None
    view = graph.reshaped(x, shape)
    views = {"X": view if view is not None and view.has_unit_stride else dense(x, shape)}
    views |= {name: dense(each, shape[-1:]) for name, each in zip(("weight", "bias"), vectors, strict=False)}
    views["Y"] = dense(var, shape)
    name = op.name.removeprefix("tt.")
    return Kernel(name, var, views, lambda **arrays: ir.builder.evaluate(op.call(**arrays, **options)))
