"""Attention and its backward pass as custom ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tvm_tile import schedules
from tvm_tile.schedules.common.fields import Field

from . import splits
from .autograd import Call, no_gradient
from .custom_ops import CustomOp
from .schemas import Encoding

_ALIGNMENTS: dict[str | None, Any] = {None: False, "bottom_right": True, "top_left": "top_left"}


def _encode_causal(causal: Any) -> tuple[str | None]:
    if causal not in (False, True, "top_left"):
        raise ValueError(f"causal must be True, False or 'top_left', not {causal!r}")
    if isinstance(causal, str):
        return (causal,)
    return ("bottom_right" if causal else None,)


def _encode_window(window: Any) -> tuple[Any, ...]:
    if window is not None and not (isinstance(window, tuple | list) and len(window) == 2):
        raise ValueError(f"window must be (left, right), not {window!r}")
    return tuple(window or (None, None))


def _decode_window(left: int | None, right: int | None) -> Any:
    return None if left is None and right is None else (left, right)


_ENCODINGS = {
    "causal": Encoding({"causal": "str? causal=None"}, _encode_causal, _ALIGNMENTS.__getitem__),
    "window": Encoding(
        {"left": "int? left=None", "right": "int? right=None"}, _encode_window, _decode_window
    ),
}


def _has_inner_heads(x: Tensor) -> bool:
    """Whether x is a view of [batch, length, heads, dim]."""
    return bool(x.ndim == 4 and x.shape[2] > 1 and x.shape[1] > 1 and x.stride(1) < x.stride(2))


def _with_inner_heads(q: Tensor, v: Tensor) -> Tensor:
    return torch.empty_permuted((*q.shape[:3], *v.shape[-1:]), (0, 2, 1, 3), dtype=q.dtype, device=q.device)


def _seeded(op: Any, *args: Any) -> Any:
    """Dropout's seed comes from the device's generator, so checkpoints and CUDA graphs treat it as theirs."""
    dropout, seed = args[-2:]
    if dropout and seed is None:
        return op(*args[:-1], torch.randint(2**62, (1,), device=args[0].device))
    return op(*args)


class AttentionOp(CustomOp):
    """The output's heads and rows lie in memory in the order of q's, as those of PyTorch's attention do."""

    encodings: ClassVar[dict[str, Encoding]] = _ENCODINGS
    derived: ClassVar[dict[str, Callable[..., Any]]] = {
        "out": lambda q, v: _with_inner_heads(q, v) if _has_inner_heads(q) else None
    }

    def variants(self) -> dict[tuple[bool, ...], Callable[..., Any]]:
        return {choice: partial(_seeded, op) for choice, op in super().variants().items()}

    def empty_results(self, arguments: dict[str, Any], outputs: Sequence[Field]) -> list[Tensor]:
        results = super().empty_results(arguments, outputs)
        if _has_inner_heads(arguments["q"]):
            results[0] = _with_inner_heads(arguments["q"], arguments["v"])
        return results


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    return [_with_inner_heads(x, x) if _has_inner_heads(x) else x.new_empty(x.shape) for x in (q, k, v)]


class _BackwardOp(CustomOp):
    """Each gradient lies in memory as its input does, so that undoing a transpose copies nothing."""

    encodings: ClassVar[dict[str, Encoding]] = _ENCODINGS
    derived: ClassVar[dict[str, Callable[..., Any]]] = {
        "deterministic": lambda deterministic: deterministic or torch.are_deterministic_algorithms_enabled(),
        "grads": _empty_gradients,
    }

    def empty_results(self, arguments: dict[str, Any], outputs: Sequence[Field]) -> list[Tensor]:
        given = _empty_gradients(*(arguments[name] for name in "qkv"))
        return [*given, *super().empty_results(arguments, outputs)[3:]]


attention_backward = _BackwardOp(
    schedules.AttentionBackward, "attention_backward", splits=splits.attention
).function()
_ARRAYS = ("mask", "sinks", "kv_lengths", "q_offsets", "kv_offsets", "seed")
_OPTIONS = (*_ARRAYS, "scale", "causal", "window", "softcap", "dropout", "engine")
SAVES = ("q", "k", "v", "o", "lse", *_ARRAYS)


def gradients(call: Call) -> dict[str, Tensor]:
    if call.page_table is not None:
        no_gradient("attention", " with a page_table")
    if call.k.dtype != call.q.dtype:
        no_gradient("attention", " with a float8 k and v")
    # The gradient of a sum is one number, broadcast, which would take a slow kernel of its own.
    dout = call.d_o if call.d_o.stride(-1) == 1 else call.d_o.contiguous()
    others = [name for name in ("mask", "sinks") if name in call.needs]
    options = {name: getattr(call, name) for name in _OPTIONS} | {f"return_d{name}": True for name in others}
    results = attention_backward(dout, call.q, call.k, call.v, call.o, call.lse, dlse=call.d_lse, **options)
    return dict(zip(["q", "k", "v", *others], results, strict=True))
