"""The backward functions of products, which are products too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tvm_tile import schedules
from tvm_tile.runtime.quantize import QuantizedWeights

from . import splits
from .autograd import Call
from .custom_ops import CustomOp, autocast
from .gradients import widened
from .schemas import Encoding
from .summed_matmul import summed_matmul

_SCALES = ("scale_a", "scale_b")
_SLOPES = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}
"""Each takes the gradient of an activation's result, and its argument."""


class QuantizedOp(CustomOp):
    encodings: ClassVar[dict[str, Encoding]] = {"group": Encoding({"group": "int? group=128"})}


def autocast_scales(weights: QuantizedWeights) -> Tensor:
    """Integers' scales must have the other operand's dtype. Those of float8 keep their own."""
    return weights.scales if weights.packed.dtype == torch.uint32 else autocast(weights.scales)[0]


_times_transposed_weights = QuantizedOp(
    schedules.QuantizedMatmulBackward, "quantized_matmul_backward", splits=splits.quantized_matmul_backward
).function()


def epilogue_saves(call: Call, linear: Sequence[str]) -> Sequence[str]:
    """What `before_epilogue` reads, beside what the gradients of a `linear` op do."""
    if call.epilogue in _SLOPES:
        return list(vars(call))
    return [*linear, "c"] if call.epilogue == "relu" else linear


def before_epilogue(call: Call, product: Callable[..., Tensor]) -> Tensor:
    """The gradient of the epilogue's argument, which `product(out_dtype=...)` computes again if need be."""
    dc = call.d_c if call.d_c.dtype.itemsize > 1 else call.d_c.float()
    if call.epilogue is None:
        return dc
    if call.epilogue == "relu":
        return torch.ops.aten.threshold_backward(dc, call.c.to(dc.dtype), 0)
    return _SLOPES[call.epilogue](dc, product(out_dtype=dc.dtype))


def bias_gradient(call: Call, dz: Tensor) -> dict[str, Tensor]:
    if "bias" not in call.needs:
        return {}
    return {"bias": _summed_to(dz.to(torch.promote_types(dz.dtype, call.bias.dtype)), call.bias.shape)}


def matmul_saves(call: Call) -> Sequence[str]:
    if not call.needs.isdisjoint(_SCALES):
        return epilogue_saves(call, ["a", "b", *_SCALES])
    others = [other for name, other in ("ab", "ba") if name in call.needs]
    return epilogue_saves(call, [*others, *_SCALES])


def matmul(call: Call) -> dict[str, Tensor]:
    product = partial(torch.ops.tvm_tile.matmul.default, precision=call.precision, engine=call.engine)
    scales = {name: getattr(call, name) for name in _SCALES if getattr(call, name) is not None}
    dz = before_epilogue(call, partial(product, call.a, call.b, call.bias, **scales))
    gradients = bias_gradient(call, dz)

    # From here on, a vector is a row on the left and a column on the right.
    a_is_vector, b_is_vector = call.a.ndim == 1, call.b.ndim == 1

    def as_matrices(c: Tensor) -> Tensor:
        c = c.unsqueeze(-1) if b_is_vector else c
        return c.unsqueeze(-2) if a_is_vector else c

    def scaled(x: Tensor, but: str | None = None) -> Tensor:
        for name, scale in scales.items():
            x = x if name == but else widened(x) * scale
        return x

    dz = as_matrices(dz)
    if not call.needs.isdisjoint(_SCALES):
        sums = product(call.a, call.b, out_dtype=_sum_dtype(call.a.dtype, dz.dtype))
        terms = widened(dz) * as_matrices(sums)
        for name in sorted(call.needs.intersection(_SCALES)):
            gradients[name] = _summed_to(scaled(terms, but=name), scales[name].shape)
    if call.needs.isdisjoint(("a", "b")):
        return gradients

    # A gradient has too wide a range for float8.
    dtype = call.a.dtype if call.a.dtype.itemsize > 1 else torch.bfloat16
    dp = scaled(dz).to(dtype)
    if "a" in call.needs:
        b = call.b.unsqueeze(-1) if b_is_vector else call.b
        da = _operand_gradient(call, dp, b.to(dtype).mT, call.a)
        gradients["a"] = da.squeeze(-2) if a_is_vector else da
    if "b" in call.needs:
        a = call.a.unsqueeze(-2) if a_is_vector else call.a
        db = _operand_gradient(call, a.to(dtype).mT, dp, call.b)
        gradients["b"] = db.squeeze(-1) if b_is_vector else db
    return gradients


def quantized_matmul_saves(call: Call) -> Sequence[str]:
    return epilogue_saves(call, ["b", "scales"])


def quantized_matmul(call: Call) -> dict[str, Tensor]:
    """The weights and their scales are constants."""
    options = {"depth": call.depth, "group": call.group, "engine": call.engine}
    product = partial(torch.ops.tvm_tile.quantized_matmul.default, call.a, call.b, call.scales, **options)
    dz = before_epilogue(call, partial(product, bias=call.bias, precision=call.precision))
    gradients = bias_gradient(call, dz)
    if "a" in call.needs:
        gradients["a"] = _times_transposed_weights(dz.to(call.a.dtype), call.b, call.scales, **options)
    return gradients


def _sum_dtype(operand: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not operand.is_floating_point:
        return torch.int32
    return torch.float64 if torch.float64 in (operand, result) else torch.float32


def _operand_gradient(call: Call, left: Tensor, right: Tensor, operand: Any) -> Tensor:
    """`left @ right`, summed over the batch axes along which `operand` was broadcast, and in its layout."""
    # As for `weight.T`: the weight's gradient then needs no copy.
    is_transposed = operand.ndim > 1 and operand.stride(-2) == 1 and operand.stride(-1) != 1
    if is_transposed:
        left, right = right.mT, left.mT
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    axes = [axis - 2 for axis in _broadcast_axes(batch, operand.shape[:-2])]
    if axes:
        result = _with_rank(
            summed_matmul(left, right, axes, call.precision, call.engine), max(operand.ndim, 2)
        )
    else:
        result = torch.ops.tvm_tile.matmul.default(left, right, precision=call.precision, engine=call.engine)
    return result.mT if is_transposed else result


def _with_rank(x: Tensor, ndim: int) -> Tensor:
    while x.ndim > ndim:
        x = x.squeeze(0)
    return x


def _broadcast_axes(full: Sequence[int], own: Sequence[int]) -> list[int]:
    """The axes, counted from the end, along which the shape `own` repeats to fill `full`."""
    return [n for n in range(-len(full), 0) if -n > len(own) or (own[n] == 1 and full[n] != 1)]


def _summed_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    axes = _broadcast_axes(x.shape, shape)
    return _with_rank(x.sum(axes, keepdim=True), len(shape)) if axes else x
