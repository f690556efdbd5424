"""`tt.conv` as a custom op, with its gradients."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tvm_tile import schedules

from .autograd import Call
from .custom_ops import CustomOp
from .matmul_gradients import before_epilogue
from .schemas import Encoding

_OPTIONS = "stride", "padding", "dilation", "groups", "precision", "engine"


def _encode_steps(steps: Any) -> tuple[list[int]]:
    return (list(steps) if isinstance(steps, Sequence) else [steps],)


def _encode_padding(padding: Any) -> tuple[list[int], str | None]:
    return ([0], padding) if isinstance(padding, str) else (*_encode_steps(padding), None)


class _Conv(CustomOp):
    encodings: ClassVar[dict[str, Encoding]] = {
        "stride": Encoding({"stride": "int[] stride=[1]"}, _encode_steps, tuple),
        "padding": Encoding(
            {"padding": "int[] padding=[0]", "padding_name": "str? padding_name=None"},
            _encode_padding,
            lambda padding, name: tuple(padding) if name is None else name,
        ),
        "dilation": Encoding({"dilation": "int[] dilation=[1]"}, _encode_steps, tuple),
        "shape": Encoding({"shape": "SymInt[] shape=[]"}, _encode_steps, tuple),
    }


_input_gradient = _Conv(schedules.ConvInputGradient, "conv_input_gradient").function()
_weight_gradient = _Conv(schedules.ConvWeightGradient, "conv_weight_gradient").function()


def _saves(call: Call) -> list[str]:
    if call.epilogue not in (None, "relu"):
        return ["x", "weight", "bias"]
    others = [other for name, other in (("x", "weight"), ("weight", "x")) if name in call.needs]
    return [*others, "y"] if call.epilogue == "relu" else others


def _backward(call: Call) -> dict[str, Tensor]:
    options = {name: getattr(call, name) for name in _OPTIONS}
    as_product = Call(epilogue=call.epilogue, c=call.y, d_c=call.d_y)
    dz = before_epilogue(as_product, lambda out_dtype: conv(call.x, call.weight, call.bias, **options))
    # A gradient may repeat one element, as a sum's does, and each layout would be another kernel.
    is_last = dz.ndim == 4 and dz.is_contiguous(memory_format=torch.channels_last)
    dz, gradients = dz if is_last else dz.contiguous(), {}
    if "x" in call.needs:
        gradients["x"] = _input_gradient(dz, call.weight, shape=call.x.shape, **options)
    if "weight" in call.needs:
        gradients["weight"] = _weight_gradient(dz, call.x, shape=call.weight.shape, **options)
    if "bias" in call.needs:
        others = [axis for axis in range(-dz.ndim, 0) if axis != 1 - call.weight.ndim]
        gradients["bias"] = dz.sum(others, dtype=call.bias.dtype)
    return gradients


conv = _Conv(schedules.Conv, "conv", ("x", "weight"), _backward, _saves).function()
