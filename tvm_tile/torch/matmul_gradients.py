"""The backward functions of products, which are products too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .autograd import Call
from .gradients import widened

_SCALES = ("scale_a", "scale_b")
_SLOPES = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
}
"""Each takes the gradient of an activation's result, and its argument."""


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
        da = _operand_gradient(product, dp, b.to(dtype).mT, call.a)
        gradients["a"] = da.squeeze(-2) if a_is_vector else da
    if "b" in call.needs:
        a = call.a.unsqueeze(-2) if a_is_vector else call.a
        db = _operand_gradient(product, a.to(dtype).mT, dp, call.b)
        gradients["b"] = db.squeeze(-1) if b_is_vector else db
    return gradients


def _sum_dtype(operand: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not operand.is_floating_point:
        return torch.int32
    return torch.float64 if torch.float64 in (operand, result) else torch.float32


def _operand_gradient(product: Callable[..., Tensor], left: Tensor, right: Tensor, operand: Any) -> Tensor:
    """`left @ right`, summed over the batch axes along which `operand` was broadcast, and in its layout."""
    if operand.ndim > 1 and operand.stride(-2) == 1 and operand.stride(-1) != 1:
        # As for `weight.T`: the weight's gradient then needs no copy.
        return _summed_product(product, right.mT, left.mT, operand.shape[:-2]).mT
    return _summed_product(product, left, right, operand.shape[:-2])


def _summed_product(
    product: Callable[..., Tensor], left: Tensor, right: Tensor, batch: Sequence[int]
) -> Tensor:
    """The batch axes that are summed join the inner one, so the sum takes no memory and is rounded once."""
    full = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    axes = [axis - 2 for axis in _broadcast_axes(full, batch)]
    if not axes:
        return product(left, right)
    inner = list(range(-2 - len(axes), -2))
    columns, rows = (each.movedim(axes, inner).flatten(inner[0], -2) for each in (left.mT, right))
    result = product(columns.mT, rows)
    return result.reshape(*batch, *result.shape[-2:])


def _broadcast_axes(full: Sequence[int], own: Sequence[int]) -> list[int]:
    """The axes, counted from the end, along which the shape `own` repeats to fill `full`."""
    return [n for n in range(-len(full), 0) if -n > len(own) or (own[n] == 1 and full[n] != 1)]


def _summed_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    axes = _broadcast_axes(x.shape, shape)
    return x.sum(axes, keepdim=True).reshape(shape) if axes else x
