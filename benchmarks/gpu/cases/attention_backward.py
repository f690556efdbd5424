"""The backward pass of attention. Each contender's forward pass runs once, outside the timed call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import tvm_tile as tt

from ..goals import OURS
from ..peers import pytorch
from ..peers.pytorch import Variant
from .attention import Describe, Shape, causal, reference, unmasked
from .case import Case, Contender, Scale

_LARGEST = tt.schedules.AttentionBackwardPlan("wgmma", 128, 64, (8, 1), 2)


def _gradients(variant: Variant, q: Tensor, k: Tensor, v: Tensor, dout: Tensor, *_: Tensor) -> Any:
    """One head at a time, so that its scores fit in memory. Here only dropout depends on the head."""
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for b, h in product(range(q.shape[0]), range(q.shape[1])):
        own, shared = (b, h), (b, h // (q.shape[1] // k.shape[1]))
        leaves = [x[None, None].detach().requires_grad_() for x in (q[own], k[shared], v[shared])]
        factor = variant.factor and (lambda _b, _h, i, j, own=own: variant.factor(*own, i, j))
        with torch.enable_grad():
            out = reference(variant._replace(factor=factor), *leaves)[0]
            found = torch.autograd.grad(out, leaves, dout[own][None, None])
        for total, index, each in zip((dq, dk, dv), (own, shared, shared), found, strict=True):
            total[index] += each[0, 0]
    return dq, dk, dv


def _peer(name: str, variant: Variant, q: Tensor, k: Tensor, v: Tensor, dout: Tensor, *_: Tensor) -> Any:
    leaves = [each.detach().requires_grad_() for each in (q, k, v)]
    with torch.enable_grad():
        out = pytorch.ATTENTION[name](variant, *leaves)()
    return partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)


def _ours(options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Callable[[], Any]:
    dout, out, lse = rest
    return partial(tt.attention_backward, dout, q, k, v, out, lse, **options)


def backward(scale: Scale, suite: str, label: str, full: Shape, describe: Describe, *peers: str) -> Case:
    shape = full.at(scale)
    variant = describe(shape, scale)

    def inputs() -> list[Tensor]:
        heads = shape.heads, shape.kv_heads, shape.kv_heads, shape.heads
        q, k, v, dout = (scale.normal(shape.batch, n, shape.keys, shape.dim) for n in heads)
        out, lse = reference(variant, q.float(), k.float(), v.float())
        return [q, k, v, dout, out.to(q.dtype), lse]

    contenders: dict[str, Contender] = {
        OURS: partial(_ours, variant.options),
        f"{OURS} deterministic": partial(_ours, {**variant.options, "deterministic": True}),
        **{name: partial(_peer, name, variant) for name in peers},
    }
    if scale.is_tiny:
        contenders.pop(pytorch.FLASH_DIRECT, None)
    flops = (
        10 * shape.batch * shape.heads * shape.queries * shape.keys * shape.dim // (2 if variant.keep else 1)
    )
    return Case(suite, f"{label} {full}", inputs, partial(_gradients, variant), contenders, flops)


def cases(scale: Scale) -> Iterator[Case]:
    kinds = ("dense", unmasked), ("causal", causal)
    for length, dim, (label, describe) in product((4096, 1024), (128, 64), kinds):
        shape = Shape(16384 // length, 2048 // dim, 512 // dim, length, length, dim)
        yield backward(scale, "attention backward", label, shape, describe, *pytorch.FUSED)


def features(scale: Scale) -> Iterator[Case]:
    """Under a window the default plan has small tiles, to save tensor work. The largest runs beside it."""
    shape, peers = Shape(2, 32, 8, 8192, 8192), (pytorch.CUDNN, pytorch.FLASH_DIRECT)
    for span in 1024, 128:
        describe = partial(_window, scale.count(span, span // 32))
        case = backward(scale, "features", f"window of {span}, backward", shape, describe, *peers)
        options = describe(shape, scale).options | {"plan": _LARGEST}
        yield replace(case, flops=0).beside({f"{OURS} 128 keys": partial(_ours, options)})


def _window(span: int, shape: Shape, scale: Scale) -> Variant:
    return Variant({"window": (span - 1, 0)}, keep=lambda b, h, i, j: (j <= i) & (i - j < span))
