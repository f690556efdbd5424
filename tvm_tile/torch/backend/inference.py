"""What a rewritten graph calls where it records no gradient: array calls, which cost less than custom ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tvm_tile as tt

from .rotary_op import Rotary


def attention(q: Tensor, k: Tensor, v: Tensor, order: tuple[int, ...], **options: Any) -> Any:
    """The result's axes lie in memory in this `order`."""
    out = torch.empty_permuted((*q.shape[:3], v.shape[3]), order, dtype=q.dtype, device=q.device)
    return tt.attention(q, k, v, out=out, **options)


KERNELS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "conv": tt.conv,
    "layer_norm": tt.layer_norm,
    "matmul": tt.matmul,
    "quantized_matmul": tt.array_call(tt.schedules.QuantizedMatmul),
    "rms_norm": tt.rms_norm,
    "rotary": tt.array_call(Rotary),
}
