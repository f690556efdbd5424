"""The backward functions of the ops on rows, of the reductions and of `merge_attention`."""

from typing import Any

import torch
from torch import Tensor

from tvm_tile import schedules

from . import splits
from .autograd import Call
from .custom_ops import CustomOp

_softmax = CustomOp(schedules.SoftmaxBackward, "softmax_backward", splits=splits.rows).function()
_rms_norm = CustomOp(schedules.RmsNormBackward, "rms_norm_backward", splits=splits.rows).function()
_layer_norm = CustomOp(schedules.LayerNormBackward, "layer_norm_backward", splits=splits.rows).function()


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def softmax(call: Call) -> dict[str, Tensor]:
    return {"x": _softmax(call.y, call.d_y, call.axis, engine=call.engine)}


def rms_norm(call: Call) -> dict[str, Tensor]:
    return _norm(_rms_norm, call)


def layer_norm(call: Call) -> dict[str, Tensor]:
    return _norm(_layer_norm, call)


def _norm(backward: Any, call: Call) -> dict[str, Tensor]:
    vectors = [name for name in ("weight", "bias") if name in call.needs]
    flags = {f"return_d{name}": True for name in vectors}
    results = backward(call.x, call.d_y, call.weight, call.eps, engine=call.engine, **flags)
    return dict(zip(["x", *vectors], results, strict=True)) if vectors else {"x": results}


def topk(call: Call) -> dict[str, Tensor]:
    zeros = call.d_values.new_zeros(call.x.shape)
    return {"x": zeros.scatter(call.axis, call.indices, call.d_values)}


def reduce_saves(call: Call) -> tuple[str, ...]:
    if call.op in ("sum", "mean"):
        return ()
    return ("x", "y") if call.op in ("max", "min", "maxabs") else ("x",)


def reduce(call: Call) -> dict[str, Tensor]:
    """Ties share the gradient evenly, as in `torch.amax`."""
    x, axes = call.x, splits.reduced_axes(call.axis, call.x.ndim)
    # To PyTorch, no axes are all of them.
    if not axes:
        return {"x": call.d_y * x.sgn() if call.op == "maxabs" else call.d_y}

    def with_axes(y: Tensor) -> Tensor:
        for axis in [] if call.keepdims else axes:
            y = y.unsqueeze(axis)
        return y

    dy = with_axes(call.d_y)
    if call.op == "sum":
        return {"x": dy.expand(x.shape)}
    if call.op == "mean":
        count = 1
        for axis in axes:
            count *= x.shape[axis]
        return {"x": (dy / count).expand(x.shape)}
    if call.op in ("max", "min", "maxabs"):
        is_chosen = (x.abs() if call.op == "maxabs" else x) == with_axes(call.y)
        dx = widened(dy) / is_chosen.sum(axes, keepdim=True) * is_chosen
        return {"x": dx * x.sgn() if call.op == "maxabs" else dx}
    if call.op == "logsumexp":
        wide = widened(x)  # A rounded result would shift every exponent.
        return {"x": dy * (wide - torch.ops.tvm_tile.reduce.default(wide, "logsumexp", axes, True)).exp()}
    if call.op == "prod":
        return {"x": dy * _products_of_others(widened(x), axes)}
    return {}


def _products_of_others(x: Tensor, axes: list[int]) -> Tensor:
    """For each element, the product of those before it and of those after it, so that no zero divides."""
    first = list(range(len(axes)))
    moved = x.movedim(axes, first)
    rows = moved.flatten(0, len(axes) - 1)

    def before(rows: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(rows[:1]), rows[:-1]]).cumprod(0)

    others = before(rows) * before(rows.flip(0)).flip(0)
    # Without a zero PyTorch divides the result by each element, which gives NaN unless that is finite.
    others = torch.where(rows.isfinite() | (rows == 0).any(0, keepdim=True), others, torch.nan)
    return others.reshape(moved.shape).movedim(first, axes)


def merge_attention(call: Call) -> dict[str, Any]:
    """A part that has no keys gets zeros, whatever its output holds."""
    lses = widened(torch.stack(call.lses))
    is_empty = lses == -torch.inf
    finite = lses.masked_fill(is_empty.all(0, keepdim=True), 0)
    weights = finite.softmax(0).masked_fill(is_empty, 0)
    do = widened(call.d_o)
    gradients = {"outputs": [weight.unsqueeze(-1) * do for weight in weights.unbind()]}
    if "lses" in call.needs:
        agreements = torch.stack([(do * part).sum(-1) for part in call.outputs]).masked_fill(is_empty, 0)
        shares = agreements - (weights * agreements).sum(0)
        if call.d_lse is not None:
            shares = shares + call.d_lse
        gradients["lses"] = list((weights * shares).unbind())
    return gradients
