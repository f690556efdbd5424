"""The array calls as PyTorch custom ops, and a drop-in for its attention. This imports torch."""

from .custom_ops import custom_op
from .ops import attention, layer_norm, matmul, merge_attention, reduce, rms_norm, softmax, topk
from .sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "custom_op",
    "layer_norm",
    "matmul",
    "merge_attention",
    "reduce",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "topk",
]
