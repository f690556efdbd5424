"""Mixtures of experts, and convolutions."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tvm_tile as tt

from ..goals import OURS
from .case import Case, Scale, plain


def cases(scale: Scale) -> Iterator[Case]:
    for count, sizes in ((8, (8192, 14336, 4096)), (128, (16384, 1536, 2048)), (128, (256, 1536, 2048))):
        yield _experts(scale, count, sizes)
    yield _conv(scale, "dense", (32, 3, 224), filters=64, window=7, stride=2)
    yield _conv(scale, "dense", (32, 64, 56), filters=256, window=1)
    yield _conv(scale, "dense", (32, 256, 14), filters=256, window=3)
    yield _conv(scale, "channels last", (32, 256, 14), filters=256, window=3)
    yield _conv(scale, "depthwise", (32, 144, 56), filters=144, window=3)


def _experts(scale: Scale, count: int, sizes: tuple[int, int, int]) -> Case:
    """Rows are routed at random. Only the loop knows the offsets on the host."""
    name = f"experts {count}x{'x'.join(map(str, sizes))} bf16"
    count, (m, n, k) = scale.count(count, 4), map(scale.length, sizes)
    offsets = np.cumsum([0, *np.random.default_rng(0).multinomial(m, np.ones(count) / count)]).tolist()

    def inputs() -> tuple[Tensor, ...]:
        on_device = torch.tensor(offsets, dtype=torch.int32, device=scale.device)
        return scale.normal(m, k), scale.normal(count, n, k).mT, on_device

    def loop(a: Tensor, b: Tensor, _: Tensor) -> Tensor:
        out = a.new_empty(m, n)
        for expert, (start, stop) in zip(b, pairwise(offsets), strict=True):
            torch.mm(a[start:stop], expert, out=out[start:stop])
        return out

    def grouped(a: Tensor, b: Tensor, offsets: Tensor) -> Any:
        return partial(torch._grouped_mm, a, b, offsets[1:].clone())

    contenders = {OURS: plain(tt.grouped_matmul), "cuBLAS, in a loop": plain(loop)}
    contenders |= scale.gpu_only({"PyTorch grouped_mm": grouped})
    return Case("experts", name, inputs, loop, contenders, 2 * m * n * k)


def _conv(
    scale: Scale, kind: str, sizes: tuple[int, int, int], filters: int, window: int, stride: int = 1
) -> Case:
    """`sizes` are the batch, the channels and the image's side. The name goes on with the other three."""
    name = f"{kind} {'x'.join(map(str, sizes))} {filters}x{window}/{stride} bf16"
    batch, channels, side = scale.count(sizes[0]), scale.count(sizes[1], 8), scale.count(sizes[2], 9)
    filters, groups = scale.count(filters, 8), channels if kind == "depthwise" else 1
    layout = torch.channels_last if kind == "channels last" else torch.contiguous_format
    options = {"stride": stride, "padding": window // 2, "groups": groups}
    weight = filters, channels // groups, window, window
    result = batch, filters, (side - 1) // stride + 1, (side - 1) // stride + 1

    def inputs() -> list[Tensor]:
        shapes = (batch, channels, side, side), weight
        return [scale.normal(*shape).contiguous(memory_format=layout) for shape in shapes]

    def ours(x: Tensor, w: Tensor) -> Any:
        out = x.new_empty(result).contiguous(memory_format=layout)
        return partial(tt.conv, x, w, **options, out=out)

    reference = partial(torch.conv2d, **options)
    flops = 2 * int(np.prod(result)) * int(np.prod(weight[1:]))
    return Case("convolutions", name, inputs, reference, {OURS: ours, "cuDNN": plain(reference)}, flops)
