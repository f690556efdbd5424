"""The workloads, each with every library's way to compute it. A case is made from its name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

import tvm_tile as tt
import tvm_tile.torch as ttt

from . import onnx_peer

NUMPY, PYTORCH, ONNX = PEERS = ("NumPy", "PyTorch", "ONNX Runtime")
Call = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    ours: Call
    peers: dict[str, Call]
    flops: float
    """Operations to hold against the float32 peak, or 0 if memory is the only limit to compare with."""
    size: int
    """The bytes that must be read or written."""
    tolerance: float = 1e-4
    """Between ours and each peer, as a share of the largest result."""


def _random(dtype: str, *shapes: tuple[int, ...]) -> list[NDArray[Any]]:
    rng = np.random.default_rng(0)
    return [(rng.random(shape, np.float32) * 2 - 1).astype(dtype, copy=False) for shape in shapes]


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _parse(name: str) -> tuple[list[int], dict[str, str]]:
    """The sizes and the options of a name such as "8x3072x768 bt lda=1024"."""
    sizes, *options = name.split()
    pairs = [option.partition("=") for option in options]
    return [int(each) for each in sizes.split("x")], {key: value for key, _, value in pairs}


def _matrix(dtype: str, shape: tuple[int, ...], transposed: bool, pitch: str | None) -> NDArray[Any]:
    *batch, rows, columns = shape
    lines, length = (columns, rows) if transposed else (rows, columns)
    (whole,) = _random(dtype, (*batch, lines, int(pitch or length)))
    return whole[..., :length].mT if transposed else whole[..., :length]


def matmul(dtype: str, name: str) -> Case:
    """`name` is "[batch x] M x N x K", "at" or "bt" to transpose an operand, "lda=" or "ldb=" for a pitch."""
    (*batch, m, n, k), options = _parse(name)
    a = _matrix(dtype, (*batch, m, k), "at" in options, options.get("lda"))
    b = _matrix(dtype, (*batch, k, n), "bt" in options, options.get("ldb"))
    peers: dict[str, Call] = {PYTORCH: partial(torch.matmul, _tensor(a), _tensor(b))}
    if dtype == "float32":  # The other two have no fast 16-bit product.
        peers[NUMPY] = partial(np.matmul, a, b)
        # ONNX Runtime takes only dense arrays, so it gets dense copies, made beforehand.
        stored = {"a": a.mT if "at" in options else a, "b": b.mT if "bt" in options else b}
        orders = {"transA": int("at" in options), "transB": int("bt" in options)}
        peers[ONNX] = onnx_peer.one_node("FusedMatMul", stored, domain="com.microsoft", **orders)
    size = a.nbytes + b.nbytes + a.nbytes // k * n
    return Case(partial(tt.matmul, a, b), peers, 2 * a.size * n, size, 1e-4 if dtype == "float32" else 2e-2)


def packed_matmul(name: str) -> Case:
    """`name` is "M x N x K". The weights are constant, and each library that can pack them once does."""
    (m, n, k), _ = _parse(name)
    x, w = _random("float32", (m, k), (n, k))
    peers = {
        NUMPY: partial(np.matmul, x, w.T),
        PYTORCH: partial(functional.linear, _tensor(x), _tensor(w)),
        ONNX: onnx_peer.one_node("MatMul", {"x": x}, {"w": w.T.copy()}),
    }
    size = x.nbytes + w.nbytes + 4 * m * n
    return Case(partial(tt.matmul, x, tt.prepack(w.T)), peers, 2 * m * n * k, size)


def quantized_matmul(precision: str, name: str) -> Case:
    """`name` is "M x N x K bits= group=". With "plain", our weights are not prepacked."""
    (m, n, k), options = _parse(name)
    bits, group = int(options["bits"]), int(options["group"])
    x, scales = _random("float32", (m, k), (k // group, n))
    values = np.random.default_rng(1).integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (k, n), np.int8)
    weights = tt.pack_weights(values, scales, bits, group)
    weights = weights if "plain" in options else tt.prepack(weights)
    peers = {ONNX: onnx_peer.quantized_matmul(x, values, scales, bits, group, precision)}
    if bits == 4 and precision == "full":
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(_tensor(values.T.copy()).int() + 8, 1)
        scales_and_zeros = torch.stack([_tensor(scales), torch.zeros(scales.shape)], -1)
        product = torch.ops.aten._weight_int4pack_mm_for_cpu
        peers[PYTORCH] = partial(product, _tensor(x), packed, group, scales_and_zeros)
    ours = partial(tt.matmul, x, weights, precision=precision)
    size = x.nbytes + weights.packed.nbytes + scales.nbytes + 4 * m * n
    return Case(ours, peers, 2 * m * n * k, size) if precision == "full" else Case(ours, peers, 0, size, 2e-2)


def experts(name: str) -> Case:
    """`name` is "experts x rows x N x K". Rows are routed at random, and each peer loops over the experts."""
    (count, m, n, k), _ = _parse(name)
    x, w = _random("float32", (m, k), (count, n, k))
    offsets = np.cumsum([0, *np.random.default_rng(1).multinomial(m, np.ones(count) / count)])
    spans = [slice(start, stop) for start, stop in pairwise(offsets.tolist())]

    def loop(library: Any, x: Any, w: Any) -> Any:
        out = library.empty((m, n), dtype=x.dtype)
        for expert, span in zip(w, spans, strict=True):
            library.matmul(x[span], expert, out=out[span])
        return out

    peers: dict[str, Call] = {
        NUMPY: partial(loop, np, x, list(w.mT)),
        PYTORCH: partial(loop, torch, _tensor(x), list(_tensor(w).mT)),
    }
    size = x.nbytes + w.nbytes + 4 * m * n
    return Case(partial(tt.grouped_matmul, x, w.mT, offsets), peers, 2 * m * n * k, size)


def conv(name: str) -> Case:
    """`name` is "batch x channels x [height x] width filters=", and any of "window=", "stride=", "dilation=",
    "groups=" and "last", which puts the channels of the input, the weights and the result last.
    """
    shape, options = _parse(name)
    filters, window, stride, dilation, groups = (
        int(options.get(key, 1)) for key in ("filters", "window", "stride", "dilation", "groups")
    )
    spatial, padding = len(shape) - 2, window // 2 * dilation
    taps = [window for _ in range(spatial)]
    x, w, bias = _random("float32", tuple(shape), (filters, shape[1] // groups, *taps), (filters,))
    steps = {"strides": stride, "dilations": dilation}
    attributes: dict[str, Any] = {key: [each] * spatial for key, each in steps.items()}
    attributes |= {"pads": [padding] * 2 * spatial, "group": groups}
    # ONNX Runtime has only one layout, so it gets a dense copy, made beforehand.
    peers = {ONNX: onnx_peer.one_node("Conv", {"x": x}, {"w": w, "bias": bias}, **attributes)}
    if "last" in options:
        x, w = (np.moveaxis(np.moveaxis(each, 1, -1).copy(), -1, 1) for each in (x, w))
    arguments = stride, padding, dilation, groups
    convolve = torch.conv1d if spatial == 1 else torch.conv2d
    peers[PYTORCH] = partial(convolve, *map(_tensor, (x, w, bias)), *arguments)
    out = peers[ONNX]()
    size = x.nbytes + w.nbytes + out.nbytes
    return Case(partial(tt.conv, x, w, bias, *arguments), peers, 2 * out.size * w[0].size, size)


def attention(kind: str, name: str) -> Case:
    """`name` is "batch x heads x queries x keys x dim", with "window=" for that kind."""
    (batch, heads, queries, keys, dim), options = _parse(name)
    q, k, v = _random("float32", *((batch, heads, length, dim) for length in (queries, keys, keys)))
    kept = np.ones((queries, keys), bool)
    ours: dict[str, Any] = {}
    if kind == "causal":
        ours, kept = {"causal": True}, np.tril(kept)
    elif kind == "window":
        before = int(options["window"]) - 1
        ours, kept = {"window": (before, 0)}, np.triu(np.tril(kept), -before)
    elif kind == "mask":
        kept = _random("float32", kept.shape)[0] > -0.7
        ours = {"mask": kept}
    masks = {"attn_mask": kept} if kind in ("window", "mask") else {}
    in_torch = {key: _tensor(each) for key, each in masks.items()} | {"is_causal": kind == "causal"}
    peers = {PYTORCH: partial(functional.scaled_dot_product_attention, *map(_tensor, (q, k, v)), **in_torch)}
    if kind == "dense":  # Its flash kernel, which takes the heads side by side.
        merged = [each.swapaxes(1, 2).reshape(batch, -1, heads * dim) for each in (q, k, v)]
        inputs = dict(zip("qkv", merged, strict=True))
        flash = onnx_peer.one_node("MultiHeadAttention", inputs, domain="com.microsoft", num_heads=heads)
        peers[ONNX] = lambda: flash().reshape(batch, queries, heads, dim).swapaxes(1, 2)
    else:
        inputs = {"q": q, "k": k, "v": v, **masks}
        peers[ONNX] = onnx_peer.one_node("Attention", inputs, is_causal=int(kind == "causal"))
    flops = 4 * batch * heads * dim * int(kept.sum())
    return Case(partial(tt.attention, q, k, v, **ours), peers, flops, 2 * q.nbytes + k.nbytes + v.nbytes)


def packed_attention(name: str) -> Case:
    """`name` is "sequences x heads x longest x dim". The lengths are random, and PyTorch gets them padded."""
    (batch, heads, longest, dim), _ = _parse(name)
    lengths = np.random.default_rng(1).integers(1, longest + 1, batch)
    offsets, is_token = np.cumsum([0, *lengths]), np.arange(longest) < lengths[:, None]
    padded = _random("float32", *[(batch, longest, heads, dim)] * 3)
    q, k, v = (each[is_token][None].swapaxes(1, 2) for each in padded)
    tensors = [_tensor(each).transpose(1, 2) for each in padded]
    mask, tokens = _tensor(is_token)[:, None, None], _tensor(np.flatnonzero(is_token))

    def in_torch() -> Any:
        out = functional.scaled_dot_product_attention(*tensors, mask)
        return out.transpose(1, 2).flatten(0, 1)[tokens][None].transpose(1, 2)

    ours = partial(tt.attention, q, k, v, q_offsets=offsets, kv_offsets=offsets)
    return Case(ours, {PYTORCH: in_torch}, 4 * heads * dim * int((lengths**2).sum()), 4 * q.nbytes)


def attention_training(name: str) -> Case:
    """Both passes, under autograd. `name` is "batch x heads x length x dim", and "causal" or "window="."""
    shape, options = _parse(name)
    *leaves, dout = map(_tensor, _random("float32", *[tuple(shape)] * 4))
    is_causal, kept = "causal" in options, torch.ones(shape[2], shape[2], dtype=torch.bool)
    ours: dict[str, Any] = {"causal": is_causal}
    theirs: dict[str, Any] = {"is_causal": is_causal}
    if is_causal:
        kept = kept.tril()
    elif "window" in options:
        before = int(options["window"]) - 1
        kept = kept.tril().triu(-before)
        ours, theirs = {"window": (before, 0)}, {"attn_mask": kept}
    for each in leaves:
        each.requires_grad_()

    def step(attend: Callable[..., Any], settings: dict[str, Any]) -> Any:
        return torch.autograd.grad(attend(*leaves, **settings), leaves, dout)

    peers: dict[str, Call] = {PYTORCH: partial(step, functional.scaled_dot_product_attention, theirs)}
    flops = 14 * shape[0] * shape[1] * shape[3] * int(kept.sum())
    return Case(partial(step, ttt.attention, ours), peers, flops, 12 * dout.nbytes)


def reduce(name: str) -> Case:
    """`name` is "op shape axis=n"."""
    op, _, rest = name.partition(" ")
    shape, options = _parse(rest)
    (x,), axis = _random("float32", tuple(shape)), int(options["axis"])
    peers: dict[str, Call] = {
        NUMPY: partial(getattr(np, op), x, axis),
        PYTORCH: partial(getattr(torch, f"a{op}" if op in ("max", "min") else op), _tensor(x), axis),
    }
    if op != "argmax":
        axes = {"axes": np.array([axis])}
        peers[ONNX] = onnx_peer.one_node(f"Reduce{op.title()}", {"x": x}, axes, keepdims=0)
    return Case(partial(tt.reduce, x, op, axis), peers, 0, x.nbytes, 1e-3)


def rows(name: str) -> Case:
    """`name` is "op shape"."""
    op, _, rest = name.partition(" ")
    (count, length), _ = _parse(rest)
    x, weight, bias = _random("float32", (count, length), (length,), (length,))
    if op == "softmax":
        ours, in_torch = partial(tt.softmax, x), partial(torch.softmax, _tensor(x), -1)
        in_onnx = onnx_peer.one_node("Softmax", {"x": x})
    elif op == "rms_norm":
        ours = partial(tt.rms_norm, x, weight)
        in_torch = partial(functional.rms_norm, _tensor(x), [length], _tensor(weight), 1e-6)
        in_onnx = onnx_peer.one_node("RMSNormalization", {"x": x}, {"weight": weight}, epsilon=1e-6)
    else:
        ours = partial(tt.layer_norm, x, weight, bias)
        in_torch = partial(functional.layer_norm, _tensor(x), [length], _tensor(weight), _tensor(bias))
        in_onnx = onnx_peer.one_node("LayerNormalization", {"x": x}, {"weight": weight, "bias": bias})
    return Case(ours, {PYTORCH: in_torch, ONNX: in_onnx}, 0, 2 * x.nbytes)


def rows_backward(name: str) -> Case:
    """The backward pass alone, under autograd. `name` is "op shape"."""
    op, _, rest = name.partition(" ")
    (count, length), _ = _parse(rest)
    x, dy, weight, bias = map(_tensor, _random("float32", *[(count, length)] * 2, *[(length,)] * 2))
    vectors = {"softmax": [], "rms_norm": [weight], "layer_norm": [weight, bias]}[op]
    leaves = [each.requires_grad_() for each in (x, *vectors)]
    if op == "softmax":
        outputs = ttt.softmax(x), x.softmax(-1)
    else:
        outputs = getattr(ttt, op)(*leaves, eps=1e-5), getattr(functional, op)(x, [length], *vectors, 1e-5)

    def gradient(output: torch.Tensor) -> Any:
        return torch.autograd.grad(output, leaves, dy, retain_graph=True)[0]

    ours, theirs = (partial(gradient, each) for each in outputs)
    return Case(ours, {PYTORCH: theirs}, 0, 3 * x.nbytes)
