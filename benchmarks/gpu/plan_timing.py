"""What a worker does to time the plans of one linear layer. The cost model is fitted to these times."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tvm_tile as tt
from tvm_tile.runtime.quantize import QuantizedWeights
from tvm_tile.schedules.matmul_plan import WEIGHT_DEPTH, MatmulPlan

from . import timing
from .goals import Row
from .measure import running

_MOST_SETS = 32
_DIFFERENCE = 2**-7
"""Two results that were summed in float32 and rounded to bfloat16 differ by less, in relative norm."""


class Layer(NamedTuple):
    m: int
    n: int
    k: int
    bits: int = 0
    fused: bool = False
    """Whether a bias and GELU follow."""

    def __str__(self) -> str:
        weights = f" int{self.bits}" if self.bits else ""
        epilogue = " GELU" if self.fused else ""
        return f"{self.m}x{self.n}x{self.k}{weights}{epilogue}"

    def inputs(self, device: str) -> list[Tensor]:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        if not self.bits:
            bias = [normal(self.n)] if self.fused else []
            return [normal(self.m, self.k), normal(self.n, self.k).T, *bias]
        shape = ceil(self.k / WEIGHT_DEPTH), self.n, 4 * self.bits
        words = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)
        return [normal(self.m, self.k), words, normal(shape[:2])]

    def ours(self, plan: MatmulPlan, a: Tensor, *rest: Tensor) -> Callable[[], Any]:
        if self.bits:
            return partial(tt.matmul, a, QuantizedWeights(*rest, self.k, WEIGHT_DEPTH), plan=plan)
        return partial(tt.matmul, a, *rest, epilogue="gelu_tanh" if self.fused else None, plan=plan)

    def cublas(self, a: Tensor, b: Tensor, *bias: Tensor) -> Callable[[], Any]:
        if self.fused:
            return partial(torch._addmm_activation, *bias, a, b, use_gelu=True)
        return partial(torch.matmul, a, b)


def warm(device: str, layer: Layer, plan: MatmulPlan) -> None:
    with running(device):
        layer.ours(plan, *layer.inputs(device))()
    timing.synchronize()


def measure(device: str, layer: Layer, plans: Sequence[MatmulPlan]) -> Row:
    """Each plan's time, once it agrees with cuBLAS or, on quantised weights, with the first plan."""
    on_host = device != "cuda"
    sets = timing.input_sets(partial(layer.inputs, device), on_host, most=_MOST_SETS)
    makers = {} if layer.bits else {"cuBLAS": layer.cublas}
    makers |= {str(plan): partial(layer.ours, plan) for plan in plans}
    calls = {name: [make(*inputs) for inputs in sets] for name, make in makers.items()}
    with running(device):
        expected, *results = (each[0]() for each in calls.values())
        for name, result in zip(list(calls)[1:], results, strict=True):
            difference = float(torch.dist(result.float(), expected.float()) / expected.float().norm())
            assert difference <= _DIFFERENCE, f"{name} differs by {difference:.3g}"
        seconds = timing.medians(calls, on_host, samples=1 if on_host else 3, sample_seconds=0.001)
    return {"cuBLAS": seconds.get("cuBLAS"), "plans": [(plan, seconds[str(plan)]) for plan in plans]}
