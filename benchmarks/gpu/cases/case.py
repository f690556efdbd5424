"""One row of a speed table, and the sizes and device that it is made for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..search import Contender


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    inputs: Callable[[], Sequence[Tensor]]
    """Fresh random ones each time."""
    reference: Callable[..., Any]
    """The plain computation, in the inputs' dtype. It is also given them in float64."""
    contenders: dict[str, Contender]
    flops: int = 0
    moved: int = 0
    """The bytes that must be read and written."""
    on_host: bool = False
    """Whether the time is the caller's, and not the device's."""
    sizes: Callable[[Tensor], Tensor] | None = None
    """For a first result with a wide range: from its exact value, what each element's error is held to."""
    mean: Callable[..., Any] | None = None
    """If peers draw random numbers of their own, the mean result, which they are compared with instead."""

    @property
    def title(self) -> str:
        return f"{self.suite}: {self.name}"

    def beside(self, more: dict[str, Contender]) -> "Case":
        return replace(self, contenders={**self.contenders, **more})


@dataclass(frozen=True)
class Scale:
    """Full sizes on a GPU, or tiny ones on the host."""

    device: str

    @property
    def is_tiny(self) -> bool:
        return self.device == "cpu"

    def length(self, size: int, tiny: int = 64) -> int:
        """An odd size stays odd."""
        return tiny + size % 8 if self.is_tiny and size > tiny else size

    def count(self, size: int, tiny: int = 2) -> int:
        return min(size, tiny) if self.is_tiny else size

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def gpu_only(self, peers: dict[str, Contender]) -> dict[str, Contender]:
        return {} if self.is_tiny else peers


def plain(function: Callable[..., Any], **options: Any) -> Contender:
    """A contender with nothing to prepare."""
    return lambda *inputs: partial(function, *inputs, **options)


def short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.").replace("float", "f")
