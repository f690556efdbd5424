"""Each feature at a small and a large size, with PyTorch's way to compute it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from tvm.script import tirx as T

import tvm_tile as tt

sdpa = F.scaled_dot_product_attention


@dataclass(frozen=True)
class Call:
    """`op(*operands, **options)`, which is `peer` of all the tensors among those, in their order."""

    op: str
    operands: tuple[Any, ...]
    peer: Callable[..., Any]
    options: dict[str, Any] = field(default_factory=dict)
    in_graphs: bool = False
    """Whether the Relax pass and the `torch.compile` backend find this op in `peer`."""


Feature = Callable[[int, int], Call]
"""From a length and a width. The length is the size that varies from call to call in a model."""
FEATURES: dict[str, tuple[Feature, tuple[int, int], tuple[int, int]]] = {}


def _add(name: str, make: Feature, small: tuple[int, int], large: tuple[int, int]) -> None:
    FEATURES[name] = make, small, large


def _linear(dtype: torch.dtype, fused: bool = False) -> Feature:
    def make(length: int, width: int) -> Call:
        x, w, bias = (
            torch.randn(shape).to(dtype) for shape in [(length, width), (width, 2 * width), 2 * width]
        )
        if not fused:
            return Call("matmul", (x, w), torch.matmul, in_graphs=True)
        options = {"bias": bias, "epilogue": "gelu"}
        return Call("matmul", (x, w), lambda x, w, bias: F.gelu(torch.addmm(bias, x, w)), options, True)

    return make


def _gated(length: int, width: int) -> Call:
    x, w = _linear(torch.float32)(length, width).operands
    options = {"epilogue": "silu"} | {name: torch.randn(length, 2 * width) for name in ("gate", "residual")}
    return Call("matmul", (x, w), lambda x, w, gate, residual: F.silu(x @ w) * gate + residual, options, True)


def _experts(length: int, width: int) -> Call:
    cuts = [0, *sorted(torch.randint(length, (11,)).tolist()), length]

    def peer(x: Tensor, experts: Tensor, _: Tensor) -> Tensor:
        return torch.cat([rows @ w for rows, w in zip(x.tensor_split(cuts[1:-1]), experts, strict=True)])

    operands = torch.randn(length, width), torch.randn(12, width, 176), torch.tensor(cuts, dtype=torch.int32)
    return Call("grouped_matmul", operands, peer)


def _int8(length: int, width: int) -> Call:
    x, w = (
        torch.randint(-128, 128, each, dtype=torch.int8) for each in [(length, width), (width, 2 * width)]
    )
    return Call("matmul", (x, w), torch._int_mm)


def _fp8(length: int, width: int) -> Call:
    x, w = (each.to(torch.float8_e4m3fn) for each in _linear(torch.float32)(length, width).operands)
    return Call("matmul", (x, w), lambda x, w: x.float() @ w.float(), {"out_dtype": "float32"})


def _quantised(bits: int) -> Feature:
    def make(length: int, width: int) -> Call:
        x, w = _linear(torch.float32)(length, width).operands
        weights = tt.quantize(w, bits)
        dense = weights.dequantize()
        return Call("matmul", (x, weights), lambda x: x @ dense)

    return make


for _name, _make in {
    "matmul": _linear(torch.float32),
    "matmul, bias and GELU": _linear(torch.float32, fused=True),
    "matmul, gate and residual": _gated,
    "grouped_matmul": _experts,
    "matmul, bfloat16": _linear(torch.bfloat16),
    "matmul, int8": _int8,
    "matmul, fp8": _fp8,
    "matmul, int4 weights": _quantised(4),
    "matmul, int8 weights": _quantised(8),
}.items():
    _add(_name, _make, (3, 1408), (602, 1408))


def _convolution(is_depthwise: bool) -> Feature:
    def make(length: int, width: int) -> Call:
        groups = width if is_depthwise else 1
        operands = torch.randn(length, width, 26, 26), torch.randn(width, width // groups, 3, 3)
        options = {"padding": 1, "groups": groups}
        return Call("conv", operands, lambda x, w: F.conv2d(x, w, **options), options, True)

    return make


_add("conv, 3x3", _convolution(False), (2, 24), (5, 168))
_add("conv, depthwise", _convolution(True), (2, 24), (5, 168))


def _qkv(queries: int, keys: int, dim: int, batch: int = 1) -> tuple[Tensor, ...]:
    return torch.randn(batch, 6, queries, dim), *(torch.randn(batch, 2, keys, dim) for _ in "kv")


def _by_mask(mask: Tensor) -> Callable[..., Tensor]:
    return lambda q, k, v, *_: sdpa(q, k, v, mask, enable_gqa=True)


def _causal(length: int, dim: int) -> Call:
    def peer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return sdpa(q, k, v, is_causal=True, enable_gqa=True)

    return Call("attention", _qkv(length, length, dim), peer, {"causal": True}, True)


def _decode(length: int, dim: int) -> Call:
    return Call("attention", _qkv(2, length, dim, 5), lambda *qkv: sdpa(*qkv, enable_gqa=True), {}, True)


def _window(length: int, dim: int) -> Call:
    mask = torch.ones(length, length).tril().triu(-100).bool()
    return Call("attention", _qkv(length, length, dim), _by_mask(mask), {"window": (100, 0)})


def _masked(length: int, dim: int) -> Call:
    def peer(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return sdpa(q, k, v, mask, enable_gqa=True)

    return Call("attention", _qkv(length, length, dim), peer, {"mask": torch.randn(length, length)}, True)


def _capped(length: int, dim: int) -> Call:
    def peer(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        scores = 30 * torch.tanh(q @ k.repeat_interleave(3, 1).mT / (30 * dim**0.5))
        weights = torch.cat([scores, sinks[:, None, None].expand(1, -1, length, 1)], -1).softmax(-1)
        return weights[..., :-1] @ v.repeat_interleave(3, 1)

    return Call("attention", _qkv(length, length, dim), peer, {"softcap": 30.0, "sinks": torch.randn(6)})


def _alibi(length: int, dim: int) -> Call:
    places = torch.arange(length)
    bias = -0.05 * (places[:, None] - places).abs()
    options = {"score_mod": lambda s, b, h, i, j: s - 0.05 * T.abs(i - j)}
    return Call("attention", _qkv(length, length, dim), _by_mask(bias), options)


def _documents(length: int, dim: int) -> Call:
    ids = torch.arange(length) // 230
    options = {"mask_mod": lambda b, h, i, j: i // 230 == j // 230}
    return Call("attention", _qkv(length, length, dim), _by_mask(ids[:, None] == ids), options)


def _packed(length: int, dim: int) -> Call:
    cuts = [0, length // 7, length // 2, length]

    def peer(*tensors: Tensor) -> Tensor:
        pieces = zip(*(each.tensor_split(cuts[1:-1], 2) for each in tensors[:3]), strict=True)
        return torch.cat([sdpa(*each, enable_gqa=True) for each in pieces], 2)

    options = {name: torch.tensor(cuts, dtype=torch.int32) for name in ("q_offsets", "kv_offsets")}
    return Call("attention", _qkv(length, length, dim), peer, options)


def _paged(length: int, dim: int) -> Call:
    pages = -(-length // 16)
    table, lengths = torch.randperm(5 * pages).view(5, -1).int(), length * torch.arange(4, 9).int() // 8
    mask = (torch.arange(16 * pages) < lengths[:, None])[:, None, None]

    def peer(q: Tensor, k: Tensor, v: Tensor, table: Tensor, _: Tensor) -> Tensor:
        return sdpa(q, *(each[table].transpose(1, 2).flatten(2, 3) for each in (k, v)), mask, enable_gqa=True)

    operands = torch.randn(5, 6, 1, dim), *_qkv(1, 16, dim, 5 * pages)[1:]
    return Call("attention", operands, peer, {"page_table": table, "kv_lengths": lengths})


def _merge(length: int, dim: int) -> Call:
    operands = torch.randn(3, 1, 6, length, dim), torch.randn(3, 1, 6, length)
    return Call("merge_attention", operands, lambda parts, lses: (parts * lses.softmax(0)[..., None]).sum(0))


for _name, _make in {
    "attention, causal": _causal,
    "attention, two queries": _decode,
    "attention, window": _window,
    "attention, additive mask": _masked,
    "attention, softcap and sinks": _capped,
    "attention, score_mod": _alibi,
    "attention, mask_mod": _documents,
    "attention, packed": _packed,
    "attention, paged": _paged,
    "merge_attention": _merge,
}.items():
    _add(_name, _make, (23, 48), (1390, 112))


def _reduce(op: str, axis: int) -> Feature:
    def make(length: int, width: int) -> Call:
        x, peer = 1 + torch.randn(length, width) / 99, getattr(torch, "amax" if op == "max" else op)
        return Call(
            "reduce", (x > 1.03 if op == "any" else x,), lambda x: peer(x, axis), {"op": op, "axis": axis}
        )

    return make


def _softmax(axis: int) -> Feature:
    return lambda *shape: Call(
        "softmax", (torch.randn(shape),), lambda x: x.softmax(axis), {"axis": axis}, True
    )


def _norm(op: str, dtype: torch.dtype, *vectors: str) -> Feature:
    def make(length: int, width: int) -> Call:
        def peer(x: Tensor, *others: Tensor) -> Tensor:
            return getattr(F, op)(x, [width], *others, eps=1e-5)

        options = {name: torch.randn(width).to(dtype) for name in vectors} | {"eps": 1e-5}
        return Call(op, (torch.randn(length, width).to(dtype),), peer, options, True)

    return make


def _topk(k: int) -> Feature:
    return lambda *shape: Call("topk", (torch.randn(shape),), lambda x: x.topk(k), {"k": k})


for _name, _make in {
    **{f"{op}, last axis": _reduce(op, 1) for op in ("mean", "prod", "max", "argmin", "any", "logsumexp")},
    **{f"{op}, first axis": _reduce(op, 0) for op in ("sum", "argmax", "any")},
    "softmax, last axis": _softmax(1),
    "softmax, first axis": _softmax(0),
    "rms_norm": _norm("rms_norm", torch.float32, "weight"),
    "layer_norm": _norm("layer_norm", torch.float32, "weight", "bias"),
    "layer_norm, bfloat16": _norm("layer_norm", torch.bfloat16, "weight", "bias"),
}.items():
    _add(_name, _make, (11, 328), (2900, 1160))
_add("topk, 6 of a router's experts", _topk(6), (11, 160), (9000, 160))
_add("topk, 40 of a vocabulary", _topk(40), (2, 49280), (30, 100352))
_add("topk, 900 of a vocabulary", _topk(900), (2, 49280), (30, 100352))
