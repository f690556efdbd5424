"""The built-in ops, written from the public tile primitives."""

from .attention import ATTENTION, AttentionPlan
from .matmul.op import MATMUL
from .matmul.quantized_op import QUANTIZED_MATMUL
from .matmul_plan import MatmulPlan
from .reduce.op import REDUCE
from .reduce.plan import ReducePlan, RowPlan
from .rowwise.normalise import LAYER_NORM, RMS_NORM, SOFTMAX
from .rowwise.topk import TOPK

__all__ = [
    "ATTENTION",
    "LAYER_NORM",
    "MATMUL",
    "QUANTIZED_MATMUL",
    "REDUCE",
    "RMS_NORM",
    "SOFTMAX",
    "TOPK",
    "AttentionPlan",
    "MatmulPlan",
    "ReducePlan",
    "RowPlan",
]
