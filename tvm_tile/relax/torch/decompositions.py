"""PyTorch calls that TVM's importer would misread, spelled in calls that it reads. This imports torch.

Each function is a decomposition: it takes its op's arguments, and gives NotImplemented for a call that stays.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tvm_tile.torch.sdpa import is_plain, on_four_axes

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def _refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(f"TVM cannot import {what}")


def _with_alpha(op: Any, x: Any, y: Any, alpha: Any = 1) -> Any:
    if alpha == 1:
        return NotImplemented
    return op(x, (y.to(torch.result_type(x, y)) if isinstance(y, Tensor) else y) * alpha)


def _with_wide_scalar(op: Any, x: Any, y: Any) -> Any:
    """PyTorch keeps a factor in float32, so it may lie outside the range of float16."""
    half = torch.finfo(torch.float16)
    is_scaled = isinstance(x, Tensor) and x.dtype == torch.float16 and type(y) in (int, float)
    if not is_scaled or y == 0 or half.tiny <= abs(y) <= half.max:
        return NotImplemented
    return op(x.float(), y).half()


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if scale == input_scale == 1:
        return NotImplemented
    return torch.where(x > 0, x, alpha * (x * input_scale).expm1()) * scale


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """TVM fills a missing bound with infinity, which no integer holds."""
    bounds = [each for each in (min, max) if each is not None]
    if len(bounds) != 1 or isinstance(bounds[0], float) or x.is_floating_point():
        return NotImplemented
    limits = torch.iinfo(x.dtype)
    return x.clamp(limits.min if min is None else min, limits.max if max is None else max)


def _accumulated(op: Any, x: Tensor, *args: Any, dtype: Any = None, **options: Any) -> Any:
    """The input is cast to `dtype` first, and integers count in 64 bits."""
    wanted = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return NotImplemented if wanted == x.dtype else op(x.to(wanted), *args, dtype=wanted, **options)


def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if ord == 0:
        return (x != 0).sum(dim, keepdim, dtype=dtype or x.dtype)
    return _accumulated(aten.linalg_vector_norm, x, ord, dim, keepdim, dtype=dtype)


def _any(op: Any, x: Tensor, *args: Any) -> Any:
    if x.dtype == torch.bool:
        return NotImplemented
    return op(x != 0, *args).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)


def _select(x: Tensor, dim: int, index: Any) -> Any:
    if type(index) is not int or index >= 0:
        return NotImplemented
    whole_axes = [None] * (dim % x.ndim)
    return _index(x, [*whole_axes, torch.full((), index, device=x.device)])


def _pool(op: Any, x: Tensor, window: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> Any:
    """TVM does not read an empty stride as the window. Only an average has a fourth option, its divisor."""
    if len(rest) > 3 and rest[3] is not None:
        _refuse("average pooling with a divisor_override")
    return NotImplemented if stride else op(x, window, window, *rest)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """TVM sums in float32, and cannot add a bias of another dtype to that."""
    if bias is None or x.dtype == torch.float32:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *(1 for _ in weight.shape[2:]))


def _nearest(x: Tensor, size: Sequence[int] | None, factors: Sequence[float] | None) -> Any:
    """TVM rounds to the nearest centre where PyTorch rounds down. They agree for whole factors."""
    size = decompositions.upsample_compute_output_size(x.shape, size, factors)
    is_whole = all(statically_known_true(new % old == 0) for new, old in zip(size, x.shape[2:], strict=True))
    if is_whole and all(each % 1 == 0 for each in factors or ()):
        return NotImplemented
    return decompositions.upsample_nearest2d(x, size, *factors or ())


def _bilinear(x: Tensor, size: Any, align_corners: bool, factors: Sequence[float] | None) -> Any:
    """TVM steps by the ratio of the sizes, which are rounded, and PyTorch by the factor as it was given."""
    if align_corners or not factors or all(each % 1 == 0 for each in factors):
        return NotImplemented
    size = decompositions.upsample_compute_output_size(x.shape, size, factors)
    return decompositions.upsample_bilinear2d(x, size, False, *factors)


def _as_strided(x: Tensor, *_: Any) -> Any:
    return NotImplemented if x.is_contiguous() else _refuse("as_strided on a tensor that is not contiguous")


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """TVM reads outside the tensor for a negative index, and crosses indices that should be paired."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    position: Any = 0  # Among the indexed axes, once they are flattened.
    for axis, index in used.items():
        if index.dtype in _MASKS:
            _refuse("indexing with a mask. Use torch.where")
        wrapped = torch.where(index < 0, index.long() + x.shape[axis], index.long())
        position = position * x.shape[axis] + wrapped
    # The indices' own axes take the place of neighbouring axes, and else come first.
    first = min(used) if max(used) - min(used) == len(used) - 1 else 0
    others = [axis for axis in range(x.ndim) if axis not in used]
    order = [*others[:first], *used, *others[first:]]
    flat = (x if order == sorted(order) else x.permute(order)).flatten(first, first + len(used) - 1)
    taken = flat.index_select(first, position.flatten())
    return taken.reshape((*flat.shape[:first], *position.shape, *flat.shape[first + 1 :]))


def _index_copy(x: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    shape = (*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :])
    values = values.reshape(values.shape[max(0, values.ndim - x.ndim) :]).expand(shape)
    return x.index_copy(axis, torch.where(index < 0, index.long() + x.shape[axis], index.long()), values)


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """An empty vector joins tensors of any shape. Transformers starts its caches as one."""
    kept = [each for each in tensors if each.ndim != 1 or not statically_known_true(each.shape[0] == 0)]
    dtype = reduce(torch.promote_types, (each.dtype for each in tensors))
    if not kept or (len(kept) == len(tensors) and all(each.dtype == dtype for each in kept)):
        return NotImplemented
    return torch.cat([each.to(dtype) for each in kept], dim)


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """It does not read `x`, which may then be written over."""
    return source.to(x.dtype).expand(x.shape).clone(memory_format=torch.contiguous_format)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    """TVM broadcasts no values and misplaces whole axes, so it is given positions in a flat tensor."""
    if accumulate:
        _refuse("index_put with accumulate=True, since its threads would race")
    *whole_axes, index = indices
    if all(each is None for each in whole_axes) and index.ndim == 1 and index.dtype not in _MASKS:
        return _index_copy(x, len(whole_axes), index, values)
    positions = _index(torch.arange(x.numel(), device=x.device).view(x.shape), indices)
    values = values.reshape(values.shape[max(0, values.ndim - positions.ndim) :]).expand(positions.shape)
    return x.flatten().index_copy(0, positions.flatten(), values.flatten()).view(x.shape)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if is_plain(query, key, value, enable_gqa):
        return NotImplemented

    def attend(*tensors: Tensor | None) -> Any:
        return aten.scaled_dot_product_attention(*tensors, dropout_p, is_causal, scale=scale, enable_gqa=True)

    return on_four_axes(attend, query, key, value, attn_mask, enable_gqa)


def _each(rewrite: Callable[..., Any], *ops: Any) -> dict[Any, Callable[..., Any]]:
    return {op: partial(rewrite, op) for op in ops}


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **_each(_with_alpha, aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar),
    **_each(_with_wide_scalar, aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar),
    **_each(_accumulated, aten.prod.default, aten.cumsum.default, aten.cumprod.default),
    **_each(_any, aten.any.dim, aten.any.dims),
    aten._native_batch_norm_legit_functional.default: partial(
        _refuse, "batch norm that updates its statistics. Export the model in eval mode"
    ),
    aten.cat.default: _cat,
    aten.copy.default: _copy,
    aten.elu.default: _elu,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.select.int: _select,
    **_each(_pool, aten.avg_pool2d.default, aten.avg_pool3d.default),
    **_each(_pool, aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default),
    aten.convolution.default: _convolution,
    aten.as_strided.default: _as_strided,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.upsample_nearest2d.vec: _nearest,
    aten.upsample_bilinear2d.vec: _bilinear,
    aten.clamp.default: _clamp,
    aten._upsample_bilinear2d_aa.default: partial(_refuse, "interpolation with antialias=True"),
    aten.scaled_dot_product_attention.default: _attention,
}
