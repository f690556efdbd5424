"""The built-in ops as custom ops. Saved programs name them, so a schema may only grow at its end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvm_tile import schedules
from tvm_tile.runtime.prepack import PrepackedWeights
from tvm_tile.runtime.quantize import QuantizedWeights

from . import attention_ops, gradients, matmul_gradients, splits
from .custom_ops import CustomOp, promote


class _MergeAttention(CustomOp):
    def variants(self) -> dict[tuple[bool, ...], Callable[..., Any]]:
        """There is one op, which gives the LSE too."""
        op = self.define(self.name, ["return_lse"])
        return {(True,): op, (False,): lambda *args: op(*args)[0]}


class _Norm(CustomOp):
    cast = staticmethod(promote)  # Autocast's products give 16 bits, and the parameters stay float32.


_matmul = CustomOp(
    schedules.Matmul,
    "matmul",
    ("a", "b"),
    matmul_gradients.matmul,
    matmul_gradients.matmul_saves,
    splits.matmul,
    omitted=("gate", "residual"),
).function()
_quantized_matmul = matmul_gradients.QuantizedOp(
    schedules.QuantizedMatmul,
    "quantized_matmul",
    ("a",),
    matmul_gradients.quantized_matmul,
    matmul_gradients.quantized_matmul_saves,
    splits.quantized_matmul,
    omitted=("gate", "residual"),
).function()


def matmul(
    a: Tensor,
    b: Tensor | QuantizedWeights,
    bias: Tensor | None = None,
    epilogue: str | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str = "full",
    *,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    engine: str | None = None,
) -> Any:
    """`tt.matmul` as a custom op. `b` may be weights from `tt.quantize`, and `epilogue` is a name."""
    if isinstance(b, PrepackedWeights):
        raise TypeError("a custom op cannot take prepacked weights: call tt.matmul, or pass the matrix")
    if not isinstance(b, QuantizedWeights):
        return _matmul(
            a, b, bias, epilogue, out_dtype, precision, scale_a=scale_a, scale_b=scale_b, engine=engine
        )
    if scale_a is not None or scale_b is not None:
        raise ValueError("scale_a and scale_b do not apply to quantised weights")
    scales = matmul_gradients.autocast_scales(b)
    return _quantized_matmul(
        a, b.packed, scales, b.group, bias, epilogue, precision, out_dtype, b.depth, engine=engine
    )


attention = attention_ops.AttentionOp(
    schedules.Attention,
    "attention",
    ("q", "k", "v"),
    attention_ops.gradients,
    attention_ops.SAVES,
    splits.attention,
    omitted=("empty_rows",),
).function()
merge_attention = _MergeAttention(
    schedules.MergeAttention,
    "merge_attention",
    backward=gradients.merge_attention,
    splits=splits.merge_attention,
).function()
reduce = CustomOp(
    schedules.Reduce, "reduce", backward=gradients.reduce, saves=gradients.reduce_saves, splits=splits.reduce
).function()
softmax = CustomOp(
    schedules.Softmax, "softmax", backward=gradients.softmax, saves=("y",), splits=splits.rows
).function()
rms_norm = _Norm(
    schedules.RmsNorm, "rms_norm", ("x", "weight"), backward=gradients.rms_norm, splits=splits.rows
).function()
layer_norm = _Norm(
    schedules.LayerNorm,
    "layer_norm",
    ("x", "weight", "bias"),
    backward=gradients.layer_norm,
    saves=("x", "weight"),
    splits=splits.rows,
).function()
topk = CustomOp(
    schedules.TopK, "topk", backward=gradients.topk, saves=("indices",), splits=splits.rows
).function()
