"""`tt.conv` on arrays."""

from collections.abc import Sequence
from typing import Any, Literal

from tvm_tile.schedules import Conv, MatmulPlan

from .call.array_call import ArrayCall

_conv = ArrayCall(Conv)


@_conv.public
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | Literal["same", "valid"] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    epilogue: Any = None,
    precision: Literal["full", "tf32"] = "full",
    *,
    out: Any = None,
    engine: str | None = None,
    plan: MatmulPlan | None = None,
) -> Any:
    """`epilogue(x convolved with weight + bias)`, as PyTorch's `conv1d` and `conv2d` have it.

    `x` is (batch, channels, [height,] width), or lacks the batch, and `weight` is (filters,
    channels / groups, [height,] width). Both may have any strides. `epilogue` and `precision` are those of
    `tt.matmul`.
    """
    return _conv.run(locals())
