"""The array calls as PyTorch custom ops, and a drop-in for its attention. This imports torch."""

from .convolution import conv
from .custom_ops import custom_op
from .grouped import grouped_matmul
from .ops import attention, layer_norm, matmul, merge_attention, reduce, rms_norm, softmax, topk
from .sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "conv",
    "custom_op",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "merge_attention",
    "reduce",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "topk",
]
