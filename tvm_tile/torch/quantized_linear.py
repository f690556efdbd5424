"""Linear layers with quantised weights."""

from collections.abc import Collection
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tvm_tile.runtime.quantize import QuantizedWeights, quantize

from .lazy import LazyTensor
from .ops import matmul


def _unpacked(weights: QuantizedWeights) -> Tensor:
    """(N, K). Unlike `dequantize`, this stays on the device and can be traced."""
    dtype = weights.scales.dtype
    identity = torch.eye(weights.depth, dtype=dtype, device=weights.scales.device)
    return matmul(identity, weights).to(dtype).t()


class _LazyWeight(LazyTensor):
    weights: QuantizedWeights

    def compute(self) -> Tensor:
        return _unpacked(self.weights)


class QuantizedLinear(nn.Module):  # type: ignore[misc]
    """An `nn.Linear` whose weight is the buffers `packed` and `scales`. Its bias stays a parameter."""

    def __init__(
        self,
        weights: QuantizedWeights,
        bias: nn.Parameter | None = None,
        precision: Literal["full", "int8"] = "full",
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = weights.shape
        self.group, self.precision = weights.group, precision
        self.register_buffer("packed", weights.packed)
        self.register_buffer("scales", weights.scales)
        self.register_parameter("bias", bias)

    @property
    def weights(self) -> QuantizedWeights:
        return QuantizedWeights(self.packed, self.scales, self.in_features, self.group)

    @property
    def weight(self) -> Tensor:
        """A copy of what the buffers stand for. Models often read only its dtype, which costs nothing."""
        if torch.compiler.is_compiling():
            return _unpacked(self.weights)
        shape, scales = (self.out_features, self.in_features), self.scales
        weight = LazyTensor.placeholder(shape, scales.dtype, scales.device).as_subclass(_LazyWeight)
        weight.dense, weight.weights = None, self.weights
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError("a quantised layer's weight cannot be set: load or tie it before quantising")
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Any:
        return matmul(input, self.weights, self.bias, precision=self.precision)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, bits={self.weights.bits}, group={self.group}"


def quantize_linears(
    model: nn.Module,
    bits: int = 4,
    group: int | None = 128,
    *,
    precision: Literal["full", "int8"] = "full",
    skip: Collection[str] = (),
) -> nn.Module:
    """Replace the model's `nn.Linear` layers with `QuantizedLinear`s, in place, and return the model.

    `bits` and `group` are those of `tt.quantize`, and `precision` is that of `tt.matmul`. `skip` names
    submodules to leave, with all that they hold. Subclasses of `nn.Linear` and layers with hooks are left
    too, since they may compute something else. After an error, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise TypeError("a lone nn.Linear cannot be replaced in place: wrap it in an nn.Sequential")
    if precision not in ("full", "int8"):
        raise ValueError(f"precision must be 'full' or 'int8', not {precision!r}")
    names = [skip] if isinstance(skip, str) else skip
    skipped = {each for name in names for each in model.get_submodule(name).modules()}
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: each for name, each in modules if _is_plain_linear(each) and each not in skipped}

    packed: dict[Tensor, QuantizedWeights] = {}  # Tied layers share their buffers.
    replacements: dict[nn.Module, QuantizedLinear] = {}
    for name, layer in layers.items():
        if layer.weight not in packed:
            try:
                packed[layer.weight] = quantize(layer.weight.detach().T, bits, group)
            except (TypeError, ValueError) as error:
                error.add_note(f"The layer is {name}.")
                raise
        replacements[layer] = QuantizedLinear(packed[layer.weight], layer.bias, precision).train(
            layer.training
        )
    for name, layer in layers.items():
        model.set_submodule(name, replacements[layer])
    return model


def _is_plain_linear(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return type(module) is nn.Linear and not any(hooks) and "forward" not in vars(module)
