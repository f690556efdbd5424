"""PyTorch's `scaled_dot_product_attention`, on the attention kernels."""

from collections.abc import Callable
from math import lcm, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .custom_ops import autocast
from .ops import attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    engine: str | None = None,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""
    least = 3 if enable_gqa else 2
    for name, each in ("query", query), ("key", key), ("value", value):
        if not isinstance(each, Tensor) or each.is_nested:
            raise TypeError(f"{name} must be a dense tensor. For packed sequences, attention takes q_offsets")
        if each.ndim < least:
            raise ValueError(f"{name} must have at least {least} axes, not the shape {tuple(each.shape)}")
    causal, mask = _masks(query, key, attn_mask, is_causal)

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return attention(q, k, v, scale, causal, mask=mask, engine=engine, dropout=dropout_p)

    if is_plain(query, key, value, enable_gqa):
        return attend(query, key, value, mask)
    return on_four_axes(attend, query, key, value, mask, enable_gqa)


def is_plain(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether the three are [batch, heads, length, dim], with nothing to broadcast."""
    return bool(
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and key.shape[1] == value.shape[1]
        and (enable_gqa or query.shape[1] == key.shape[1])
    )


def on_four_axes(
    attend: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    enable_gqa: bool,
) -> Tensor:
    """`attend(q, k, v, mask)` on tensors that have been made plain. Its heads may be grouped."""
    rank = max(query.ndim, key.ndim, value.ndim)
    if mask is not None and mask.ndim > rank:
        raise ValueError(f"attn_mask must have at most {rank} axes, not the shape {tuple(mask.shape)}")
    query, key, value = _with_heads(query, key, value, enable_gqa)
    batch = _broadcast("batches", *(each.shape[:-3] for each in (query, key, value)))
    if mask is not None and mask.ndim > 3:
        mask = _with_one_batch(mask, batch)
    query, key, value = (_with_one_batch(each, batch) for each in (query, key, value))
    out = attend(query, key, value, mask)
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def _masks(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> tuple[Any, Tensor | None]:
    """`causal` and `mask`, as `attention` takes them."""
    if isinstance(mask, CausalBias):  # It is a tensor in name only, and holds no mask.
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
        lengths = query.shape[-2], key.shape[-2]
        if (mask.seq_len_q, mask.seq_len_kv) != lengths:
            raise ValueError(f"attn_mask is a CausalBias for other lengths than {lengths}")
        return mask.variant == CausalVariant.LOWER_RIGHT or "top_left", None
    if mask is not None:
        mask, query = autocast(mask, query)
        if mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise TypeError(f"attn_mask must be bool, float32 or of the query's dtype, not {mask.dtype}")
    return "top_left" if is_causal else False, mask


def _broadcast(what: str, *shapes: Any) -> Any:
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        listed = ", ".join(str(tuple(each)) for each in shapes)
        raise ValueError(f"the {what} of query, key and value do not broadcast: {listed}") from None


def _with_heads(query: Tensor, key: Tensor, value: Tensor, is_grouped: bool) -> list[Tensor]:
    """The three with an axis of heads, of which key and value have the same number."""
    tensors = [each if each.ndim > 2 else each[None] for each in (query, key, value)]
    heads, key_heads, value_heads = (each.shape[-3] for each in tensors)
    if not is_grouped:
        (heads,) = _broadcast("heads (without enable_gqa)", (heads,), (key_heads,), (value_heads,))
    shared = key_heads if key_heads == value_heads else lcm(int(key_heads), int(value_heads))
    return [_repeated(each, count) for each, count in zip(tensors, (heads, shared, shared), strict=True)]


def _repeated(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] in (1, heads):
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _with_one_batch(x: Tensor, batch: Any) -> Tensor:
    """`x` with four axes. It is a view, unless several axes of its batch are unevenly spaced."""
    return x.expand(*batch, -1, -1, -1).reshape(prod(batch), *x.shape[-3:])
