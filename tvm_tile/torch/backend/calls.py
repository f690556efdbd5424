"""The functions that a rewritten graph calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tvm_tile as tt
from tvm_tile.torch import convolution, ops

from .rotary_op import Rotary

Order = tuple[int, ...]
"""A dense tensor's axes as they lie in memory, from the outermost."""


def attention(q: Tensor, k: Tensor, v: Tensor, order: Order, **options: Any) -> Any:
    out = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)
    return tt.attention(q, k, v, out=out, **options)


def differentiable_attention(
    q: Tensor, k: Tensor, v: Tensor, order: Order, empty_rows: str = "zeros", **options: Any
) -> Tensor:
    out, lse = ops.attention(q, k, v, return_lse=True, **options)
    if empty_rows == "nan":  # The copy also lets a model change its product in place: the op keeps `out`.
        out = out + torch.where(lse == -torch.inf, torch.nan, 0.0).to(out.dtype)[..., None]
    return out.permute(order).contiguous().permute(order)  # Either order is its own inverse.


def kept_keys(is_dropped: Tensor) -> tuple[Tensor, Tensor]:
    """A mask in which rows that would keep no key keep them all, and which rows those are."""
    is_dead = is_dropped.all(-1, keepdim=True)
    return ~is_dropped | is_dead, is_dead


def widened_mask(mask: Tensor) -> Tensor:
    """The least float16 swallows a score that is added to it, but would not in the kernel's float32."""
    return torch.where(mask == torch.finfo(mask.dtype).min, torch.finfo(torch.float32).min, mask.float())


ARRAY_CALLS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "conv": tt.conv,
    "layer_norm": tt.layer_norm,
    "matmul": tt.matmul,
    "quantized_matmul": tt.array_call(tt.schedules.QuantizedMatmul),
    "rms_norm": tt.rms_norm,
    "rotary": tt.array_call(Rotary),
}
CUSTOM_OPS: dict[str, Callable[..., Any]] = {
    "attention": differentiable_attention,
    "conv": convolution.conv,
    "layer_norm": ops.layer_norm,
    "matmul": ops.matmul,
    "quantized_matmul": torch.ops.tvm_tile.quantized_matmul.default,
    "rms_norm": ops.rms_norm,
}
"""The same with gradients, for those that have them."""
