"""What a rewritten graph calls where it records gradients.

These are the custom ops. Eager mode has second derivatives and most backward kernels do not, so a backward
pass with `create_graph=True` differentiates PyTorch's form of the op.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tvm_tile.torch import convolution, ops


class _TwiceDifferentiable(torch.autograd.Function):  # type: ignore[misc]
    """`result`, which equals `formula(*inputs)`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, formula: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[2:]
        if gradient is None or not torch.is_grad_enabled():
            return gradient, None, *(None for _ in needs)
        # A view of each keeps its gradient apart from those of inputs that are the same or follow from it.
        inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors]
        wanted = [x for x, is_needed in zip(inputs, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(ctx.formula(*inputs), wanted, gradient, create_graph=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needs)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, eps: float) -> Any:
    def formula(x: Tensor, weight: Tensor | None) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weight, eps)

    return _TwiceDifferentiable.apply(ops.rms_norm(x, weight, eps), formula, x, weight)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float) -> Any:
    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)

    return _TwiceDifferentiable.apply(ops.layer_norm(x, weight, bias, eps), formula, x, weight, bias)


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, epilogue: str | None = None, **steps: Any
) -> Any:
    """The only `epilogue` that is fused in training is "relu"."""

    def formula(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = (functional.conv1d if weight.ndim == 3 else functional.conv2d)(x, weight, bias, **steps)
        return y.relu() if epilogue else y

    result = convolution.conv(x, weight, bias, epilogue=epilogue, **steps)
    return _TwiceDifferentiable.apply(result, formula, x, weight, bias)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: tuple[int, ...],
    scale: float | None,
    mask: Tensor | None,
    causal: Any = False,
    softcap: float | None = None,
    empty_rows: str = "zeros",
) -> Any:
    def formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if causal:
            scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
        softmax = torch.softmax if empty_rows == "nan" else torch._safe_softmax
        return softmax(scores, -1).to(v.dtype) @ v

    out, lse = ops.attention(q, k, v, scale, causal, mask=mask, softcap=softcap, return_lse=True)
    if empty_rows == "nan":  # The op keeps `out`. This copy is one that the model may change in place.
        out = out + torch.where(lse == -math.inf, math.nan, 0.0).to(out.dtype)[..., None]
    out = out.permute(order).contiguous().permute(order)  # Either order is its own inverse.
    return _TwiceDifferentiable.apply(out, formula, q, k, v, mask)


KERNELS: dict[str, Callable[..., Any]] = {
    "attention": attention,
    "conv": conv,
    "layer_norm": layer_norm,
    "matmul": ops.matmul,
    "quantized_matmul": torch.ops.tvm_tile.quantized_matmul.default,
    "rms_norm": rms_norm,
}
