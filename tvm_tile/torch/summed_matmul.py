"""A product that is summed over some of its batch, as the gradient of a broadcast operand is.

It is an op, and not a reshape before `matmul`, because DTensor cannot join every pair of sharded axes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvm_tile.runtime.matmul import matmul

from . import dtensor, splits


def _shape(a: Tensor, b: Tensor, axes: Sequence[int]) -> list[int]:
    shape = [*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]]
    for axis in axes:
        shape[axis] = 1
    return shape


def _kernel(a: Tensor, b: Tensor, axes: Sequence[int], precision: str, engine: str | None) -> Tensor:
    """`(a @ b).sum(axes, keepdim=True)`. The axes count from the end, and both operands have them whole.

    They join the inner axis, so the sum takes no memory and is rounded once.
    """
    inner = list(range(-2 - len(axes), -2))
    columns, rows = (each.movedim(list(axes), inner).flatten(inner[0], -2) for each in (a.mT, b))
    options: dict[str, Any] = {"precision": precision, "engine": engine}
    result: Tensor = matmul(columns.mT.detach(), rows.detach(), **options)
    return result.view(_shape(a, b, axes)).detach()


def _fake(a: Tensor, b: Tensor, axes: Sequence[int], precision: str, engine: str | None) -> Tensor:
    return a.new_empty(_shape(a, b, axes))


def _keep(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, _, ctx.precision, ctx.engine = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, dc: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd sums each gradient to its operand's shape."""
    (a, b), options = ctx.saved_tensors, {"precision": ctx.precision, "engine": ctx.engine}
    product = torch.ops.tvm_tile.matmul.default
    return product(dc, b.mT, **options), product(a.mT, dc, **options), None, None, None


summed_matmul = torch.library.custom_op("tvm_tile::summed_matmul", _kernel, mutates_args=())
summed_matmul.register_fake(_fake)
summed_matmul.register_autograd(_backward, setup_context=_keep)
_NAMES = ("a", "b", "axes")
dtensor.register(
    torch.ops.tvm_tile.summed_matmul.default,
    _NAMES,
    ["c"],
    lambda args: dict(zip(_NAMES, args, strict=False)),
    splits.summed_matmul,
)
