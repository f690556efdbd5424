"""The built-in ops as custom ops. Saved programs name them, so a schema may only grow at its end."""

from collections.abc import Callable
from typing import Any

from tvm_tile import schedules

from . import attention_ops, gradients, matmul_gradients
from .custom_ops import CustomOp


class _MergeAttention(CustomOp):
    def variants(self) -> dict[tuple[bool, ...], Callable[..., Any]]:
        """There is one op, which gives the LSE too."""
        op = self.define(self.name, ["return_lse"])
        return {(True,): op, (False,): lambda *args: op(*args)[0]}


matmul = CustomOp(
    schedules.Matmul, "matmul", ("a", "b"), matmul_gradients.matmul, matmul_gradients.matmul_saves
).function()
attention = attention_ops.AttentionOp(
    schedules.Attention, "attention", ("q", "k", "v"), attention_ops.gradients, attention_ops.SAVES
).function()
merge_attention = _MergeAttention(
    schedules.MergeAttention, "merge_attention", backward=gradients.merge_attention
).function()
reduce = CustomOp(
    schedules.Reduce, "reduce", backward=gradients.reduce, saves=gradients.reduce_saves
).function()
softmax = CustomOp(schedules.Softmax, "softmax", backward=gradients.softmax).function()
rms_norm = CustomOp(schedules.RmsNorm, "rms_norm", backward=gradients.rms_norm).function()
layer_norm = CustomOp(
    schedules.LayerNorm, "layer_norm", backward=gradients.layer_norm, saves=("x", "weight")
).function()
topk = CustomOp(schedules.TopK, "topk", backward=gradients.topk, saves=("indices",)).function()
