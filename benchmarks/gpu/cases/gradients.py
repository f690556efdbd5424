"""The backward kernels of softmax, the norms and products with quantised weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tvm_tile as tt
from tvm_tile import schedules

from ..goals import COPY, OURS
from ..peers import pytorch
from .bandwidth import on_arrays
from .case import Case, Scale
from .matmul import product

_GROUP = 128


def features(scale: Scale) -> Iterator[Case]:
    for shape in ((65536, 4096), (2048, 131072)):
        ours = tt.array_call(schedules.SoftmaxBackward)
        yield _rows(scale, "softmax", [shape, shape], ours, _softmax).beside({"PyTorch": _torch_softmax})
    for count, width in ((65536, 4096), (16384, 16384)):
        shapes = [(count, width), (count, width), (width,)]
        ours = partial(tt.array_call(schedules.RmsNormBackward), return_dweight=True)
        yield _rows(scale, "rms_norm", shapes, ours, _rms_norm)
        ours = partial(tt.array_call(schedules.LayerNormBackward), return_dweight=True, return_dbias=True)
        yield _rows(scale, "layer_norm", shapes, ours, _layer_norm).beside({"PyTorch": _torch_layer_norm})
    yield _quantized(scale, (4096, 4096, 14336))


def _rows(
    scale: Scale, op: str, shapes: list[tuple[int, ...]], ours: Callable[..., Any], theirs: Callable[..., Any]
) -> Case:
    """Eager `theirs` would run the forward pass too, so only its compiled form is a peer."""
    case = on_arrays(scale, "features", f"{op} backward", shapes, ours, theirs, passes=3)
    contenders = {name: case.contenders[name] for name in (OURS, "torch.compile")}
    return replace(case, contenders=contenders | {COPY: partial(pytorch.copy, case.moved)})


def _softmax(y: Tensor, dy: Tensor) -> Any:
    return torch._softmax_backward_data(dy, y, -1, y.dtype)


def _rms_norm(x: Tensor, dy: Tensor, weight: Tensor) -> Any:
    return torch.func.vjp(lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), x, weight)[1](dy)


def _layer_norm(x: Tensor, dy: Tensor, weight: Tensor) -> Any:
    inputs = x, weight, torch.zeros_like(weight)
    return torch.func.vjp(lambda x, w, bias: functional.layer_norm(x, w.shape, w, bias), *inputs)[1](dy)


def _torch_softmax(y: Tensor, dy: Tensor) -> Any:
    return partial(_softmax, y, dy)


def _torch_layer_norm(x: Tensor, dy: Tensor, weight: Tensor) -> Any:
    _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
    backward = torch.ops.aten.native_layer_norm_backward
    return partial(backward, dy, x, weight.shape, mean, rstd, weight, weight, [True, True, True])


def _quantized(scale: Scale, sizes: tuple[int, int, int]) -> Case:
    """dC is (m, n), and the weights are (k, n)."""
    m, k, n = scale.length(sizes[0]), scale.length(sizes[1], 2 * _GROUP), scale.length(sizes[2])

    def inputs() -> tuple[Tensor, ...]:
        values = torch.randint(-8, 8, (k, n), dtype=torch.int8, device=scale.device)
        return scale.normal(m, n), values, scale.normal(k // _GROUP, n)

    def unpacked(values: Tensor, scales: Tensor) -> Tensor:
        return values * scales.repeat_interleave(_GROUP, 0)

    def reference(dc: Tensor, values: Tensor, scales: Tensor) -> Tensor:
        return dc @ unpacked(values, scales).T

    def ours(dc: Tensor, values: Tensor, scales: Tensor) -> Any:
        weights = tt.pack_weights(values, scales, 4, _GROUP)
        return partial(tt.array_call(schedules.QuantizedMatmulBackward), dc, *weights)

    return replace(
        product(scale, "features", "int4 weights, backward", sizes),
        inputs=inputs,
        reference=reference,
        contenders={
            OURS: ours,
            "cuBLAS, unpacked": lambda dc, *weights: partial(torch.matmul, dc, unpacked(*weights).T),
            "torch.compile": partial(pytorch.compiled, reference),
        },
    )
