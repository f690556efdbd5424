"""The array calls as PyTorch custom ops, a drop-in for its attention, and quantised layers.

This imports torch.
"""

from .convolution import conv
from .custom_ops import custom_op
from .grouped import grouped_matmul
from .ops import attention, layer_norm, matmul, merge_attention, reduce, rms_norm, softmax, topk
from .quantized_linear import QuantizedLinear, quantize_linears
from .sdpa import scaled_dot_product_attention

__all__ = [
    "QuantizedLinear",
    "attention",
    "conv",
    "custom_op",
    "grouped_matmul",
    "layer_norm",
    "matmul",
    "merge_attention",
    "quantize_linears",
    "reduce",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "topk",
]
