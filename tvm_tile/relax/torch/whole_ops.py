"""Converters that keep whole what the pass looks for.

TVM's importer first breaks these ops into pieces. Told not to, it ignores attention's `scale`, knows no
`rms_norm`, and gives every product float32.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tvm
from torch.fx.operator_schemas import normalize_function
from tvm import relax

from tvm_tile.ir import Expr

from ..tensors import dtype_of, shape_of

aten = torch.ops.aten
Emit = Callable[[Expr], Expr]


def _product(emit: Emit, a: Expr, b: Expr, bias: Expr | None = None) -> Expr:
    """Short floats are summed in float32, as PyTorch sums them, even if TVM is left to do it."""
    dtype = dtype_of(a)
    sums = "float32" if dtype in ("float16", "bfloat16") else dtype
    result = emit(relax.op.matmul(a, b, out_dtype=sums))
    result = result if sums == dtype else emit(relax.op.astype(result, dtype))
    return result if bias is None else emit(relax.op.add(result, bias))


def _matmul(emit: Emit, input: Expr, other: Expr | None = None, mat2: Expr | None = None) -> Expr:
    return _product(emit, input, mat2 if other is None else other)


def _linear(emit: Emit, input: Expr, weight: Expr, bias: Expr | None) -> Expr:
    return _product(emit, input, emit(relax.op.permute_dims(weight)), bias)


def _addmm(emit: Emit, input: Expr, mat1: Expr, mat2: Expr, beta: float, alpha: float) -> Expr:
    def times(x: Expr, factor: float) -> Expr:
        return x if factor == 1 else emit(relax.op.multiply(x, _constant(emit, factor, dtype_of(x))))

    result = times(_product(emit, mat1, mat2), alpha)
    return result if beta == 0 else emit(relax.op.add(result, times(input, beta)))


def _constant(emit: Emit, value: float, dtype: str) -> Expr:
    return emit(relax.op.astype(relax.const(value, "float64" if dtype == "float64" else "float32"), dtype))


def _rms_norm(emit: Emit, input: Expr, normalized_shape: Any, weight: Expr | None, eps: float | None) -> Expr:
    dtype, count = dtype_of(input), len(normalized_shape)
    if weight is None:
        weight = emit(relax.op.ones(shape_of(input)[-count:], dtype))
    if eps is None:
        eps = torch.finfo(torch.float64 if dtype == "float64" else torch.float32).eps
    return emit(relax.op.nn.rms_norm(input, weight, list(range(-count, 0)), eps))


def _extreme_index(find: Any, emit: Emit, input: Expr, dim: int | None, keepdim: bool) -> Expr:
    """TVM's argmax is -1 where every element is -inf, as in a row that is all masked."""
    return emit(relax.op.maximum(find(input, dim, keepdim), relax.const(0, "int64")))


def _attention(
    emit: Emit,
    query: Expr,
    key: Expr,
    value: Expr,
    attn_mask: Expr | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Expr:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p must be 0, not {dropout_p}: export the model in eval mode")
    dtype = dtype_of(query)

    def with_four_axes(x: Expr) -> Expr:
        missing = 4 - len(shape_of(x))
        return emit(relax.op.expand_dims(x, list(range(missing)))) if missing else x

    swap = partial(relax.op.permute_dims, axes=[0, 2, 1, 3])
    q, k, v = (emit(swap(each)) for each in (query, key, value))
    bias = None if attn_mask is None else with_four_axes(attn_mask)
    if bias is not None and dtype_of(bias) == "bool":
        bias = emit(relax.op.where(bias, _constant(emit, 0, dtype), _constant(emit, -math.inf, dtype)))
    if bias is not None:
        bias = emit(relax.op.broadcast_to(bias, (*shape_of(bias)[:3], shape_of(k)[1])))
    factor = None if scale is None else tvm.tirx.FloatImm("float64", scale)
    return emit(swap(emit(relax.op.nn.attention(q, k, v, bias, factor, "TopLeft" if is_causal else None))))


CONVERTERS: dict[Any, Callable[..., Expr]] = {
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.bmm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.linear.default: _linear,
    aten.rms_norm.default: _rms_norm,
    aten.argmax.default: partial(_extreme_index, relax.op.argmax),
    aten.argmin.default: partial(_extreme_index, relax.op.argmin),
    aten.scaled_dot_product_attention.default: _attention,
}


def convert(node: Any, importer: Any) -> Expr:
    given = normalize_function(node.target, node.args, node.kwargs, normalize_to_only_use_kwargs=True)
    assert given is not None
    arguments = torch.fx.map_arg(given.kwargs, importer.env.__getitem__)
    return CONVERTERS[node.target](importer.block_builder.emit, **arguments)
