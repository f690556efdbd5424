"""`tt.grouped_matmul` as a custom op, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from tvm_tile import schedules
from tvm_tile.runtime.quantize import QuantizedWeights

from .autograd import Call
from .custom_ops import CustomOp
from .matmul_gradients import QuantizedOp, autocast_scales

_weight_gradient = CustomOp(schedules.GroupedWeightGradient, "grouped_weight_gradient").function()
_input_gradient = QuantizedOp(schedules.QuantizedGroupedBackward, "quantized_grouped_backward").function()


def _saves(call: Call) -> list[str]:
    return ["offsets", *(other for name, other in ("ab", "ba") if name in call.needs)]


def _backward(call: Call) -> dict[str, Tensor]:
    options = {"precision": call.precision, "engine": call.engine}
    dc, gradients = call.d_c.to(call.a.dtype), {}
    if "a" in call.needs:
        gradients["a"] = grouped_matmul(dc, call.b.mT, call.offsets, **options)
    if "b" in call.needs and call.b.stride(-2) == 1:  # As for `weights.mT`, which then need no copy.
        gradients["b"] = _weight_gradient(dc, call.a, call.offsets, **options).mT
    elif "b" in call.needs:
        gradients["b"] = _weight_gradient(call.a, dc, call.offsets, **options)
    return gradients


def _quantized_backward(call: Call) -> dict[str, Tensor]:
    options = {"depth": call.depth, "group": call.group, "engine": call.engine}
    return {"a": _input_gradient(call.d_c.to(call.a.dtype), call.b, call.scales, call.offsets, **options)}


_plain = CustomOp(schedules.GroupedMatmul, "grouped_matmul", ("a", "b"), _backward, _saves).function()
_quantized = QuantizedOp(
    schedules.QuantizedGroupedMatmul,
    "quantized_grouped_matmul",
    ("a",),
    _quantized_backward,
    ("b", "scales", "offsets"),
).function()


def grouped_matmul(
    a: Tensor,
    b: Tensor | QuantizedWeights,
    offsets: Tensor,
    out_dtype: torch.dtype | None = None,
    precision: str = "full",
    *,
    engine: str | None = None,
) -> Any:
    """`tt.grouped_matmul` as a custom op. Quantised experts pass a gradient to `a`."""
    options = {"out_dtype": out_dtype, "precision": precision, "engine": engine}
    if not isinstance(b, QuantizedWeights):
        return _plain(a, b, offsets, **options)
    return _quantized(a, b.packed, autocast_scales(b), offsets, group=b.group, depth=b.depth, **options)
