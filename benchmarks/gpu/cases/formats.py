"""Wide heads, latent and float8 caches, and weights with zero points or in float8."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import tvm_tile as tt

from ..goals import OURS
from ..peers import pytorch
from ..peers.pytorch import FLEX, FUSED, Variant
from .attention import Shape, attention, causal, unmasked
from .case import Case, Scale, plain
from .matmul import product

_GROUP, _LATENT = 128, 512


def features(scale: Scale) -> Iterator[Case]:
    yield attention(scale, "features", "wide heads", Shape(2, 16, 2, 4096, 4096, 512), causal, FLEX)
    yield _latent(scale, Shape(64, 128, 1, 1, 4096, 576, _LATENT))
    yield _float8_cache(scale, Shape(32, 32, 8, 1, 8192))
    yield _weights(scale, "int4 weights with zero points", has_zeros=True)
    yield _weights(scale, "fp8 weights in blocks", has_zeros=False)


def _unfused(q: Tensor, kv: Tensor) -> Tensor:
    """With one query and one KV head, the query heads are the rows of two batched products."""
    weights = (q.transpose(1, 2) @ kv.mT * q.shape[3] ** -0.5).softmax(-1)
    return (weights @ kv[..., :_LATENT]).transpose(1, 2)


def _latent(scale: Scale, shape: Shape) -> Case:
    case = attention(scale, "features", "latent decode", shape, unmasked)
    return replace(
        case,
        inputs=lambda: case.inputs()[:2],
        reference=lambda q, kv: case.reference(q, kv, kv[..., :_LATENT]),
        contenders={
            OURS: lambda q, kv: partial(tt.attention, q, kv, kv[..., :_LATENT]),
            "cuBLAS, unfused": plain(_unfused),
            "torch.compile": partial(pytorch.compiled, _unfused),
        },
        moved=0,
    )


def _float8_cache(scale: Scale, shape: Shape) -> Case:
    """PyTorch's kernels take no float8, so they are given the cache in 16 bits."""
    case = attention(scale, "features", "fp8 cache", shape, unmasked)

    def inputs() -> list[Tensor]:
        q, k, v = case.inputs()
        return [q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)]

    def widened(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return q, k.to(q.dtype) / 2, v.to(q.dtype) / 2

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        half = torch.tensor(0.5, device=q.device)
        return partial(tt.attention, q, k, v, k_scale=half, v_scale=half)

    def peer(name: str, *arrays: Tensor) -> Any:
        return pytorch.ATTENTION[name](Variant({}), *widened(*arrays))

    return replace(
        case,
        inputs=inputs,
        reference=lambda *arrays: case.reference(*widened(*arrays)),
        contenders={OURS: ours, **{f"{name}, widened": partial(peer, name) for name in FUSED}},
        moved=0,
    )


@cache
def _packed(device: str, has_zeros: bool, k: int, n: int) -> tuple[Tensor, Any]:
    """Random weights in float32, and the same packed. Packing is slow, so all inputs are copies of these."""
    if has_zeros:
        values, zeros = (torch.randint(16, (rows, n), device=device) for rows in (k, k // _GROUP))
        scales = torch.rand(zeros.shape, dtype=torch.bfloat16, device=device)
        matrix = (values - zeros.repeat_interleave(_GROUP, 0)) * scales.float().repeat_interleave(_GROUP, 0)
        return matrix, tt.pack_weights(values, scales, 4, _GROUP, zeros)
    values = torch.randn(k, n, device=device).to(torch.float8_e4m3fn)
    scales = torch.rand(k // _GROUP, n // _GROUP, device=device)
    matrix = values.float() * scales.repeat_interleave(_GROUP, 0).repeat_interleave(_GROUP, 1)
    return matrix, tt.pack_weights(values, scales, 8, (_GROUP, _GROUP))


def _weights(scale: Scale, label: str, has_zeros: bool) -> Case:
    m, n, k = sizes = 8, 28672, 4096
    n, k = scale.length(n, _GROUP), scale.length(k, 2 * _GROUP)
    made = partial(_packed, scale.device, has_zeros, k, n)
    return replace(
        product(scale, "features", label, sizes),
        inputs=lambda: (scale.normal(m, k), made()[1].packed.clone()),
        reference=lambda a, _: a @ made()[0].to(a.dtype),
        contenders={
            OURS: lambda a, packed: partial(tt.matmul, a, made()[1]._replace(packed=packed)),
            "cuBLAS, unpacked": lambda a, _: partial(torch.matmul, a, made()[0].to(a.dtype)),
        },
        flops=0,
    )
