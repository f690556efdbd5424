"""Attention: one description in kernel.py, and around it a small object for each thing that can vary."""

from .merge import MERGE_ATTENTION
from .op import ATTENTION
from .plan import AttentionPlan, attention_plans
from .planner import plan_attention

__all__ = ["ATTENTION", "MERGE_ATTENTION", "AttentionPlan", "attention_plans", "plan_attention"]
