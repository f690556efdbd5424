"""Attention: one description in kernel.py, and around it a small object for each thing that can vary."""

from .backward.op import AttentionBackward
from .backward.plan import AttentionBackwardPlan
from .merge_op import MergeAttention
from .op import Attention
from .plan import AttentionPlan, attention_plans
from .planner import plan_attention

__all__ = [
    "Attention",
    "AttentionBackward",
    "AttentionBackwardPlan",
    "AttentionPlan",
    "MergeAttention",
    "attention_plans",
    "plan_attention",
]
