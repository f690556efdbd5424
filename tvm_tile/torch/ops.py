"""`torch.ops.tvm_tile`: each op's schema, the array call that runs it, and the results that tracing sees."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import tvm_tile as tt
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.schedules.reduce.op import check_op
from tvm_tile.schedules.reduce.reductions import result_dtype

_ALIGNMENTS: dict[str | None, Any] = {None: False, "bottom_right": True, "top_left": "top_left"}
"""A schema has no unions, so `causal` travels as a name."""


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`run` and `fake` take the schema's arguments by name. No argument has a default."""
    names = [each.split()[1] for each in schema[1 : schema.index(")")].split(",")]

    def checked(function: Callable[..., Any], *args: Any) -> Any:
        # PyTorch would drop the tangents without a word.
        if forward_ad._current_level >= 0:
            _no_gradient(name)
        return function(**dict(zip(names, args, strict=True)))

    def traced(*args: Any) -> Any:
        # One meta tensor among real ones brings a call here, and its result would be real and never written.
        devices = {str(each.device) for each in tree_leaves(args) if isinstance(each, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"tvm_tile.{name} needs its tensors on one device, not on {sorted(devices)}")
        return checked(fake, *args)

    # `torch.library.custom_op` does the same, at a higher cost for each call.
    qualified = f"tvm_tile::{name}"
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides])
    torch.library.impl(qualified, "default", torch.compiler.disable(partial(checked, run)))
    torch.library.register_fake(qualified, traced)
    torch.library.register_autograd(qualified, partial(_no_gradient, name))
    return getattr(torch.ops.tvm_tile, name).default


def _no_gradient(name: str, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f"tvm_tile.{name} has no gradient. Run or compile it under torch.no_grad(), or detach its inputs"
    )


def _product(a: Tensor, b: Tensor, out_dtype: Any, scale_a: Any, scale_b: Any, **_: Any) -> Tensor:
    shape = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1] + b.shape[1:][-1:]
    sums = torch.int32 if scale_a is None and scale_b is None else torch.float32
    return a.new_empty(shape, dtype=out_dtype or (a.dtype if a.is_floating_point() else sums))


matmul = _define(
    "matmul",
    "(Tensor a, Tensor b, Tensor? bias, str? epilogue, ScalarType? out_dtype, str precision, "
    "Tensor? scale_a, Tensor? scale_b, str? engine) -> Tensor",
    tt.matmul,
    _product,
)


def _has_inner_heads(q: Tensor) -> bool:
    """Whether q is a view of [batch, length, heads, dim]. If so the result is too, as PyTorch's is."""
    return bool(q.ndim == 4 and q.shape[2] > 1 and q.shape[1] > 1 and q.stride(1) < q.stride(2))


def _attended(q: Tensor, v: Tensor, **_: Any) -> Tensor:
    if not _has_inner_heads(q):
        return q.new_empty((*q.shape[:3], *v.shape[-1:]))
    return torch.empty_permuted((*q.shape[:3], *v.shape[-1:]), (0, 2, 1, 3), dtype=q.dtype, device=q.device)


def _attend(
    q: Tensor, v: Tensor, causal: str | None, left: int | None, right: int | None, **rest: Any
) -> Any:
    out = _attended(q, v) if _has_inner_heads(q) else None
    window = None if left is None and right is None else (left, right)
    return tt.attention(q=q, v=v, causal=_ALIGNMENTS[causal], window=window, out=out, **rest)


def _with_lse(out: Tensor) -> tuple[Tensor, Tensor]:
    return out, out.new_empty(out.shape[:3], dtype=torch.float32)


_ATTENTION = (
    "(Tensor q, Tensor k, Tensor v, float? scale, str? causal, int? left, int? right, Tensor? mask, "
    "float? softcap, Tensor? sinks, Tensor? kv_lengths, Tensor? q_offsets, Tensor? kv_offsets, "
    "Tensor? page_table, str? engine)"
)
attention = _define("attention", _ATTENTION + " -> Tensor", _attend, _attended)
attention_lse = _define(
    "attention_lse",
    _ATTENTION + " -> (Tensor, Tensor)",
    partial(_attend, return_lse=True),
    lambda q, v, **_: _with_lse(_attended(q, v)),
)
merge_attention = _define(
    "merge_attention",
    "(Tensor[] outputs, Tensor[] lses, str? engine) -> (Tensor, Tensor)",
    partial(tt.merge_attention, return_lse=True),
    lambda outputs, **_: _with_lse(_like(outputs[0])),
)


def _reduce(axis: list[int] | None, **rest: Any) -> Any:
    return tt.reduce(axis=axis if axis is None else axis[0] if len(axis) == 1 else tuple(axis), **rest)


def _reduced(x: Tensor, op: str, axis: list[int] | None, keepdims: bool, **_: Any) -> Tensor:
    check_op(op)
    axes = range(x.ndim) if axis is None or x.ndim == 0 else normalize_axis_tuple(axis, x.ndim, "axis")
    shape = [1 if n in axes else size for n, size in enumerate(x.shape) if keepdims or n not in axes]
    return x.new_empty(shape, dtype=getattr(torch, result_dtype(op, dtype_name("x", x.dtype))))


def _like(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _top(x: Tensor, k: int, axis: int, **_: Any) -> tuple[Tensor, Tensor]:
    shape = list(x.shape)
    shape[normalize_axis_index(axis, x.ndim)] = k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


reduce = _define(
    "reduce", "(Tensor x, str op, int[]? axis, bool keepdims, str? engine) -> Tensor", _reduce, _reduced
)
softmax = _define("softmax", "(Tensor x, int axis, str? engine) -> Tensor", tt.softmax, _like)
rms_norm = _define(
    "rms_norm", "(Tensor x, Tensor? weight, float eps, str? engine) -> Tensor", tt.rms_norm, _like
)
layer_norm = _define(
    "layer_norm",
    "(Tensor x, Tensor? weight, Tensor? bias, float eps, str? engine) -> Tensor",
    tt.layer_norm,
    _like,
)
topk = _define("topk", "(Tensor x, SymInt k, int axis, str? engine) -> (Tensor, Tensor)", tt.topk, _top)
