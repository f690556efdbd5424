"""A tensor that takes no memory until something reads it."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def _accessors(properties: str, methods: str) -> tuple[Any, ...]:
    getters = (getattr(Tensor, name).__get__ for name in properties.split())
    return *getters, *(getattr(Tensor, name) for name in methods.split())


_METADATA = _accessors("shape dtype device ndim requires_grad", "size dim")
_LAYOUT = _accessors(
    "layout grad _base is_leaf is_nested is_quantized is_sparse is_mkldnn",
    "stride storage_offset untyped_storage _is_view is_conj is_neg",
)
"""What `torch.compile` asks of an input. Its guards test the placeholder, so that must answer."""


class LazyTensor(Tensor):  # type: ignore[misc]
    """To PyTorch's ops this is the tensor that `compute` gives, which the first of them makes."""

    dense: Tensor | None
    """While this is None, nothing can have changed the tensor."""

    @staticmethod
    def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        # Whatever gets around `__torch_function__` reads NaN, and so cannot go unnoticed.
        return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)

    def compute(self) -> Tensor:
        raise NotImplementedError

    def materialize(self) -> Tensor:
        if self.dense is None:
            self.dense = self.compute()
        if not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunctionSubclass():
                self.data = self.dense  # For code that goes on to read the memory from C++.
        return self.dense

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA or (func in _LAYOUT and torch.compiler.is_compiling()):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is Tensor.contiguous and not kwargs:  # Generation asks this of every mask.
            return args[0]
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)
