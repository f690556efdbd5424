"""Mixtures of experts and convolutions, and their gradients."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

import tvm_tile as tt
from tvm_tile import schedules

from ..goals import OURS
from .case import Case, Scale, plain


def cases(scale: Scale) -> Iterator[Case]:
    for count, sizes in ((8, (8192, 14336, 4096)), (128, (16384, 1536, 2048)), (128, (256, 1536, 2048))):
        yield _experts(scale, count, sizes)
    yield _int4_experts(_experts(scale, 32, (64, 1536, 2048)))
    yield _int4_input_gradient(_int4_experts(_experts(scale, 8, (8192, 1536, 2048))))
    yield _expert_gradients(scale, _experts(scale, 8, (8192, 14336, 4096)))
    yield _conv(scale, "dense", (32, 3, 224), filters=64, window=7, stride=2)
    yield _conv(scale, "dense", (32, 64, 56), filters=256, window=1)
    yield _conv(scale, "dense", (32, 256, 14), filters=256, window=3)
    yield _conv(scale, "channels last", (32, 256, 14), filters=256, window=3)
    yield _conv(scale, "depthwise", (32, 144, 56), filters=144, window=3)
    yield from _conv_gradients(scale)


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


def _int4_experts(case: Case) -> Case:
    """The weights are small integers and their scales 1, so the peers multiply by just the same."""

    def inputs() -> tuple[Tensor, ...]:
        a, b, offsets = case.inputs()
        return a, b.mul(3).round().clamp(-8, 7), offsets

    def ours(a: Tensor, b: Tensor, offsets: Tensor) -> Any:
        return partial(tt.grouped_matmul, a, _packed(b), offsets)

    peers = {f"{name}, unpacked": each for name, each in case.contenders.items() if name != OURS}
    return replace(case, name=f"int4 {case.name}", inputs=inputs, contenders={OURS: ours, **peers})


def _packed(b: Tensor) -> Any:
    return tt.pack_weights(b.to(torch.int8), b.new_ones(b.shape[0], -(-b.shape[1] // 128), b.shape[2]))


def _int4_input_gradient(case: Case) -> Case:
    """To the peers it is the same product. We are given the weights packed along its columns."""

    def ours(dc: Tensor, b: Tensor, offsets: Tensor) -> Any:
        weights, call = _packed(b.mT), tt.array_call(schedules.QuantizedGroupedBackward)
        return partial(call, dc, weights.packed, weights.scales, offsets, weights.depth)

    return replace(case, name=f"input gradient of {case.name}").beside({OURS: ours})


def _expert_gradients(scale: Scale, case: Case) -> Case:
    """Those of the weights. That of the input is a grouped product."""

    def inputs() -> tuple[Tensor, ...]:
        a, b, offsets = case.inputs()
        return a, scale.normal(a.shape[0], b.shape[2]), offsets

    def in_a_loop(a: Tensor, dc: Tensor, offsets: Tensor) -> Any:
        spans = [slice(*each) for each in pairwise(offsets.tolist())]
        out = a.new_empty(len(spans), a.shape[1], dc.shape[1])

        def loop() -> Tensor:
            for gradient, span in zip(out, spans, strict=True):
                torch.mm(a[span].T, dc[span], out=gradient)
            return out

        return loop

    ours = plain(tt.array_call(schedules.GroupedWeightGradient))
    contenders = {OURS: ours, "cuBLAS, in a loop": in_a_loop}
    name = f"weight gradient of {case.name}"
    return Case(case.suite, name, inputs, lambda *arrays: in_a_loop(*arrays)(), contenders, case.flops)


def _conv_gradients(scale: Scale) -> Iterator[Case]:
    channels, side = scale.count(256, 8), scale.count(14, 9)
    image, weight = (scale.count(32), channels, side, side), (channels, channels, 3, 3)
    flops = 2 * int(np.prod(image)) * channels * 9
    kinds = {
        "input": (schedules.ConvInputGradient, weight, image, partial(_input_gradient, image)),
        "weight": (schedules.ConvWeightGradient, image, weight, partial(_weight_gradient, weight)),
    }
    for name, (op, operand, result, theirs) in kinds.items():
        reference = partial(theirs, padding=1)
        contenders = {OURS: plain(tt.array_call(op), shape=result, padding=1), "cuDNN": plain(reference)}
        inputs = partial(_normals, scale, image, operand)
        title = f"{name} gradient 32x256x14 256x3/1 bf16"
        yield Case("convolutions", title, inputs, reference, contenders, flops)


def _normals(scale: Scale, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [scale.normal(*shape) for shape in shapes]


def _input_gradient(shape: tuple[int, ...], dy: Tensor, weight: Tensor, padding: int) -> Any:
    return conv2d_input(shape, weight, dy, padding=padding)


def _weight_gradient(shape: tuple[int, ...], dy: Tensor, x: Tensor, padding: int) -> Any:
    return conv2d_weight(x, shape, dy, padding=padding)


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
