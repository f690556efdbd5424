"""What graphs do to attention's operands that its kernel need not: repeat heads, scale, spell out a mask."""

from collections.abc import Sequence

import numpy as np
import tvm

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.views import View, equal

from .dataflow import Graph
from .tensors import dense, elements_of, is_known, is_same_shape

_SWALLOWS = -1e30
"""A score is lost beside a mask of this or less."""


def unscaled(graph: Graph, tensor: Expr, shape: Sequence[Expr]) -> tuple[View, float]:
    """`tensor` in this shape, as a view times a number."""
    view = graph.reshaped(tensor, shape) or dense(tensor, shape)
    scaling = graph.scaling(view.source)
    if scaling is None:
        return view, 1.0
    x, factor = scaling
    earlier, more = unscaled(graph.with_values({view.source: x}), tensor, shape)
    # A reshape after the product may not suit the strides of x. It would then be a copy of the product.
    is_reached = not _is_made_from(graph, earlier.source, view.source)
    return (earlier, factor * more) if is_reached else (view._replace(source=x), factor)


def _is_made_from(graph: Graph, tensor: Expr, first: Expr) -> bool:
    order = {var: n for n, var in enumerate(graph.values)}
    return order.get(tensor, -1) >= order[first]


def without_repeated_heads(graph: Graph, k: View, v: View) -> tuple[View, View]:
    """K and V, [batch, heads, length, dim], with each head once if the graph repeats those of both."""
    keys, values = _distinct_heads(graph, k), _distinct_heads(graph, v)
    if keys is None or values is None or not equal(keys.shape[1], values.shape[1]):
        return k, v
    return keys, values


def _distinct_heads(graph: Graph, view: View) -> View | None:
    if equal(view.strides[1], 0) and not equal(view.shape[1], 0):
        return view.without_repeats(slice(1, 2))
    copy = view.source
    if graph.op_of(copy) not in ("reshape", "repeat") or not is_known(graph.values[copy].args[0]):
        return None
    call = graph.values[copy]
    distinct = graph.view(call.args[0])
    if graph.op_of(copy) == "repeat":
        axis, group = call.attrs.axis, call.attrs.repeats
        if distinct.ndim != 4 or axis is None:
            return None
        axis %= 4
    else:
        repeating = [n for n in (2, 3) if distinct.ndim == 5 and _repeats(distinct, n)]
        if len(repeating) != 1:
            return None
        axis, group = repeating[0] - 1, distinct.shape[repeating[0]]
        distinct = distinct.take([n for n in range(5) if n != axis + 1])
    order = {1: (0, 1, 2, 3), 2: (0, 2, 1, 3)}.get(axis)
    if order is None or not distinct.has_unit_stride:
        return None
    shape = [size * group if n == axis else size for n, size in enumerate(distinct.shape)]
    is_whole = equal(dense(copy).size, view.size) and equal(view.offset, 0)
    return distinct.take(order) if is_whole and _lie_alike(view, dense(copy, shape).take(order)) else None


def _repeats(view: View, axis: int) -> bool:
    return equal(view.strides[axis], 0) and (ir.constant(view.shape[axis]) or 0) > 1


def _lie_alike(a: View, b: View) -> bool:
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    return is_same_shape(a.shape, b.shape) and all(equal(size, 1) or equal(s, t) for size, s, t in axes)


def is_causal_mask(mask: View, queries: Expr, keys: Expr) -> bool:
    """Whether a mask to add is a constant that drops just each query's later keys, and leaves it some."""
    rows, columns = ir.constant(queries), ir.constant(keys)
    if not isinstance(mask.source, tvm.ir.Constant) or rows is None or columns is None or rows > columns:
        return False
    entries = elements_of(mask)
    if entries is None:
        return False
    entries = entries.astype("float64")
    return bool(
        np.where(np.tri(rows, columns, columns - rows, bool), entries == 0, entries <= _SWALLOWS).all()
    )
