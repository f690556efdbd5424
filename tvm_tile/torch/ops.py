"""The built-in ops as custom ops. Saved programs name them, so a schema may only grow at its end."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from tvm_tile import schedules
from tvm_tile.schedules.common.fields import Field

from . import gradients, matmul_gradients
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


def _has_inner_heads(q: Tensor) -> bool:
    """Whether q is a view of [batch, length, heads, dim]."""
    return bool(q.ndim == 4 and q.shape[2] > 1 and q.shape[1] > 1 and q.stride(1) < q.stride(2))


def _with_inner_heads(q: Tensor, v: Tensor) -> Tensor:
    return torch.empty_permuted((*q.shape[:3], *v.shape[-1:]), (0, 2, 1, 3), dtype=q.dtype, device=q.device)


class _Attention(CustomOp):
    """The output's heads and rows lie in memory in the order of q's, as those of PyTorch's attention do."""

    encodings: ClassVar[dict[str, Encoding]] = {
        "causal": Encoding({"causal": "str? causal=None"}, _encode_causal, _ALIGNMENTS.__getitem__),
        "window": Encoding(
            {"left": "int? left=None", "right": "int? right=None"}, _encode_window, _decode_window
        ),
    }

    def kernel_function(self) -> Callable[..., Any]:
        attend = super().kernel_function()

        def run(q: Tensor, v: Tensor, **rest: Any) -> Any:
            return attend(q, v=v, out=_with_inner_heads(q, v) if _has_inner_heads(q) else None, **rest)

        return run

    def empty_results(self, arguments: dict[str, Any], outputs: Sequence[Field]) -> list[Tensor]:
        results = super().empty_results(arguments, outputs)
        if _has_inner_heads(arguments["q"]):
            results[0] = _with_inner_heads(arguments["q"], arguments["v"])
        return results


class _MergeAttention(CustomOp):
    def variants(self) -> dict[tuple[bool, ...], Callable[..., Any]]:
        """There is one op, which gives the LSE too."""
        op = self.define(self.name, ["return_lse"])
        return {(True,): op, (False,): lambda *args: op(*args)[0]}


matmul = CustomOp(
    schedules.Matmul, "matmul", ("a", "b"), matmul_gradients.matmul, matmul_gradients.matmul_saves
).function()
attention = _Attention(schedules.Attention, "attention", ("q", "k", "v")).function()
merge_attention = _MergeAttention(
    schedules.MergeAttention, "merge_attention", backward=gradients.merge_attention
).function()
reduce = CustomOp(
    schedules.Reduce, "reduce", backward=gradients.reduce, saves=gradients.reduce_saves
).function()
softmax = CustomOp(schedules.Softmax, "softmax", backward=gradients.softmax).function()
rms_norm = CustomOp(schedules.RmsNorm, "rms_norm", backward=gradients.rms_norm).function()
layer_norm = CustomOp(
    schedules.LayerNorm, "layer_norm", backward=gradients.layer_norm, saves=("x", "weight")
).function()
topk = CustomOp(schedules.TopK, "topk", backward=gradients.topk, saves=("indices",)).function()
