"""Attention that is spelled out: a product, some changes to its scores, a softmax and another product."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules import Attention
from tvm_tile.schedules.attention.plan import USUAL_DIM
from tvm_tile.schedules.common.views import View, equal, product
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .attention_operands import unscaled, without_repeated_heads
from .dataflow import Graph
from .guarded_softmax import softmax_of
from .kernel_call import Kernel
from .score_changes import Scores, path_from_product
from .tensors import axes_of, dense, dtype_of, is_same_shape, shape_of


def spelled_attention_kernel(graph: Graph, var: Expr, engine: str | None, **_: Any) -> Kernel | None:
    """`var` is the second product."""
    weights, v = graph.values[var].args
    softmax, empty_rows = softmax_of(graph, weights)
    path = None if softmax is None else path_from_product(graph, graph.values[softmax].args[0])
    if path is None:
        return None
    first, changes = path
    q, k = graph.values[first].args
    shape = _shape_with_heads([first, *(each.result for each in changes), weights])
    if shape is None or not _suits(first, var, q, k, weights, v):
        return None

    (*batch, queries, keys), depth, width = shape, shape_of(q)[-1], shape_of(v)[-1]
    query, q_factor = unscaled(graph, q, (*batch, queries, depth))
    key, k_factor = unscaled(graph, k, (*batch, depth, keys))
    value = graph.reshaped(v, (*batch, keys, width)) or dense(v, (*batch, keys, width))
    key, value = without_repeated_heads(graph, key.T, value)
    scores = Scores(graph, shape, q_factor * k_factor)
    if not all(map(scores.take, changes)) or not all(each.has_unit_stride for each in (query, key, value)):
        return None
    options = scores.options() | {"engine": engine, "empty_rows": empty_rows}
    result, out = _output(graph, var, dtype_of(q), (*batch, queries, width))
    if dtype_of(result) != dtype_of(q):
        return None
    views = {"Q": query, "K": key, "V": value, "O": out, **scores.views}

    def write(**arrays: Buffer) -> None:
        operands = {name: arrays[name] for name in ("Q", "K", "V", "O", "mask") if name in arrays}
        ir.builder.evaluate(Attention.call(**operands, score_mod=scores.function(arrays), **options))

    return Kernel("attention", result, views, write)


def _suits(first: Expr, second: Expr, q: Expr, k: Expr, weights: Expr, v: Expr) -> bool:
    if min(each.ty.ndim for each in (q, k, weights, v)) < 2:
        return False
    count = product(shape_of(first)[:-2])
    return (
        all(equal(product(shape_of(each)[:-2]), count) for each in (q, k, weights, v, second))
        and is_same_shape(shape_of(first)[-2:], shape_of(weights)[-2:])
        and dtype_of(q) in FLOATS
        and dtype_of(q) == dtype_of(k) == dtype_of(v)
        and all(ir.proves(shape_of(each)[-1] <= USUAL_DIM) for each in (q, v))
    )


def _shape_with_heads(tensors: Sequence[Expr]) -> tuple[Expr, ...] | None:
    """[batch, heads, queries, keys], from the first of the scores' forms that has the most axes."""
    matrix = shape_of(tensors[0])[-2:]
    shapes = [shape_of(each) for each in tensors if is_same_shape(shape_of(each)[-2:], matrix)]
    batch = max(shapes, key=len)[:-2]
    return (product(batch[:-1]), product(batch[-1:]), *matrix) if len(matrix) == 2 else None


def _output(graph: Graph, var: Expr, dtype: str, shape: Sequence[Expr]) -> tuple[Expr, View]:
    """The tensor to write, and its view in this shape. If the graph next moves the heads, the kernel does."""
    cast = graph.only_user(var, "astype")
    var = cast if cast is not None and dtype_of(cast) == dtype else var
    last = var
    while (reshaped := graph.only_user(last, "reshape")) is not None:
        last = reshaped
    moved = graph.only_user(last, "permute_dims")
    if moved is not None:
        view = dense(moved).take(np.argsort(axes_of(graph.values[moved])).tolist()).reshape(shape)
        if view is not None and view.has_unit_stride:
            return moved, view
    return var, dense(var, shape)
