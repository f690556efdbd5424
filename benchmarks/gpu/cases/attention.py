"""Attention's cases. Their names give batch, query heads / key heads, queries x keys, and dim."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tvm_tile as tt

from ..goals import OURS
from ..peers import pytorch, triton_attention
from ..peers.pytorch import Variant
from .case import Case, Contender, Scale, short


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int = 128
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        sizes = f"b{self.batch} h{self.heads}/{self.kv_heads} {self.queries}x{self.keys}"
        dims = f"{self.dim}/{self.value_dim}" if self.value_dim else self.dim
        return f"{sizes} d{dims} {short(self.dtype)}"

    def at(self, scale: Scale) -> "Shape":
        kv_heads = scale.count(self.kv_heads, 1)
        heads = kv_heads * scale.count(self.heads // self.kv_heads)
        lengths = scale.length(self.queries, 128), scale.length(self.keys, 128)
        return Shape(scale.count(self.batch), heads, kv_heads, *lengths, *self[5:])


Describe = Callable[[Shape, Scale], Variant]


def reference(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. One head at a time, so that its scores fit in memory."""
    out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3])
    i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    for b, h in product(range(q.shape[0]), range(q.shape[1])):
        shared = h // (q.shape[1] // k.shape[1])
        scores = q[b, h] @ k[b, shared].T * q.shape[3] ** -0.5
        if variant.score:
            scores = variant.score(scores, b, h, i, j).to(q.dtype)
        if variant.keep:
            scores = scores.masked_fill(~variant.keep(b, h, i, j), -torch.inf)
        if variant.sinks is not None:
            scores = torch.cat([scores, variant.sinks[h].to(q.dtype).expand(len(scores), 1)], 1)
        weights = scores.softmax(1)[:, : len(j)]
        if variant.factor:
            weights = (weights * variant.factor(b, h, i, j)).to(q.dtype)
        out[b, h], lse[b, h] = weights @ v[b, shared], scores.logsumexp(1)
    return out, lse


def attention(scale: Scale, suite: str, label: str, full: Shape, describe: Describe, *peers: str) -> Case:
    """`tt.attention` beside those of PyTorch's ways that `peers` names."""
    shape = full.at(scale)
    batch, heads, kv_heads, queries, keys, dim, value_dim, dtype = shape
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)

    def given(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: function(describe(shape, scale), *inputs)

    chosen = {name: given(pytorch.ATTENTION[name]) for name in peers}
    contenders: dict[str, Contender] = {OURS: given(_ours), **chosen}
    if scale.is_tiny:
        contenders.pop(pytorch.FLASH_DIRECT, None)
    width = dim + (value_dim or dim)
    return Case(
        suite,
        f"{label} {full}",
        lambda: [scale.normal(batch, *each, dtype=dtype) for each in shapes],
        given(reference),
        contenders,
        moved=batch * (heads * queries + kv_heads * keys) * width * dtype.itemsize,
        sizes=lambda exact: exact.abs().amax(-1, keepdim=True),
    )


def _ours(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    call = partial(tt.attention, q=q, k=k, v=v, **variant.options)
    return variant.prepare(call) if variant.prepare else call


def unmasked(shape: Shape, scale: Scale) -> Variant:
    return Variant({})


def causal(shape: Shape, scale: Scale) -> Variant:
    shift = shape.keys - shape.queries
    return Variant({"causal": True}, keep=lambda b, h, i, j: j <= i + shift)


def with_flops(case: Case, shape: Shape, is_causal: bool) -> Case:
    pairs = shape.batch * shape.heads * shape.queries * shape.keys // (2 if is_causal else 1)
    return replace(case, flops=4 * pairs * shape.dim)


def dense(scale: Scale) -> Iterator[Case]:
    for length, dim, is_causal in product((4096, 16384, 1024, 8192, 2048), (128, 64), (False, True)):
        dtype = torch.half if length in (2048, 8192) else torch.bfloat16
        shape = Shape(16384 // length, 2048 // dim, 512 // dim, length, length, dim, dtype=dtype)
        label, describe = ("causal", causal) if is_causal else ("dense", unmasked)
        case = attention(scale, "dense attention", label, shape, describe, *pytorch.FUSED, pytorch.FLEX)
        triton = {"Triton": triton_attention.search(is_causal)}
        yield with_flops(case, shape, is_causal).beside(scale.gpu_only(triton))
