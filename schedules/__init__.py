"""The built-in ops, written from the public tile primitives."""

from .attention import Attention, AttentionBackward, AttentionBackwardPlan, AttentionPlan, MergeAttention
from .conv.op import Conv, ConvInputGradient, ConvWeightGradient
from .grouped.op import GroupedMatmul, GroupedWeightGradient, QuantizedGroupedMatmul
from .grouped.quantized_backward import QuantizedGroupedBackward
from .matmul.op import Matmul
from .matmul.prepacked_op import PrepackedMatmul, PrepackedPlan
from .matmul.quantized_backward import QuantizedBackwardPlan, QuantizedMatmulBackward
from .matmul.quantized_op import QuantizedMatmul
from .matmul_plan import MatmulPlan
from .reduce.op import Reduce
from .reduce.plan import ReducePlan, RowPlan
from .rowwise.backward_op import LayerNormBackward, RmsNormBackward, SoftmaxBackward
from .rowwise.op import LayerNorm, RmsNorm, Softmax, TopK

__all__ = [
    "Attention",
    "AttentionBackward",
    "AttentionBackwardPlan",
    "AttentionPlan",
    "Conv",
    "ConvInputGradient",
    "ConvWeightGradient",
    "GroupedMatmul",
    "GroupedWeightGradient",
    "LayerNorm",
    "LayerNormBackward",
    "Matmul",
    "MatmulPlan",
    "MergeAttention",
    "PrepackedMatmul",
    "PrepackedPlan",
    "QuantizedBackwardPlan",
    "QuantizedGroupedBackward",
    "QuantizedGroupedMatmul",
    "QuantizedMatmul",
    "QuantizedMatmulBackward",
    "Reduce",
    "ReducePlan",
    "RmsNorm",
    "RmsNormBackward",
    "RowPlan",
    "Softmax",
    "SoftmaxBackward",
    "TopK",
]
