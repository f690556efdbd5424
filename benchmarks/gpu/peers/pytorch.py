"""PyTorch's ways to run attention, torch.compile, a padded product and a device copy."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

Call = Callable[[], Any]
CUDNN, FLASH, FLASH_DIRECT, FLEX = "SDPA cuDNN", "SDPA flash", "ATen flash", "FlexAttention"
FUSED = CUDNN, FLASH


class Variant(NamedTuple):
    """A kind of attention, once as options of `tt.attention` and once as functions of torch tensors."""

    options: dict[str, Any]
    keep: Callable[..., Any] | None = None
    score: Callable[..., Any] | None = None
    sinks: Tensor | None = None
    packing: tuple[Tensor, int] | None = None
    """The offsets of causal documents, and the longest one's length."""
    prepare: Callable[[Any], Call] | None = None
    """What to do once to the call of `tt.attention`."""
    factor: Callable[..., Any] | None = None
    """What our dropout multiplies each weight by."""


def compiled(function: Callable[..., Any], *inputs: Tensor, **options: Any) -> Call:
    """On the host it is only traced, since Inductor's C++ says nothing of its Triton."""
    # Each case is another shape for the same few functions.
    torch._dynamo.config.recompile_limit = 256
    backend = "inductor" if inputs[0].is_cuda else "eager"
    return partial(
        torch.compile(function, fullgraph=True, dynamic=False, backend=backend), *inputs, **options
    )


def copy(moved: int, *inputs: Tensor) -> Call:
    """A copy that reads and writes `moved` bytes in all."""
    source = torch.randn(moved // 8, device=inputs[0].device)
    return partial(torch.empty_like(source).copy_, source)


def padded_product(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS on rows of whole 128-byte lines, for `b` that is stored as [N, K]. The result is a view."""
    columns, depth = (-size % 64 for size in b.T.shape)
    left = pad(a, (0, depth)) if depth else a
    return (left @ pad(b.T, (0, depth, 0, columns)).T)[:, : b.shape[1]]


def _sdpa(backend: SDPBackend, variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """What SDPA cannot be told becomes a whole mask, which is made outside the timed call."""
    options: dict[str, Any] = {"enable_gqa": q.shape[1] != k.shape[1]}
    options["dropout_p"] = variant.options.get("dropout", 0.0)
    is_causal = variant.options.keys() - {"dropout", "seed"} == {"causal"}
    if is_causal and q.shape[2] == k.shape[2]:
        options["is_causal"] = True
    elif is_causal and backend == SDPBackend.FLASH_ATTENTION:
        from torch.nn.attention.bias import causal_lower_right  # It imports Dynamo, which is slow.

        options["attn_mask"] = causal_lower_right(q.shape[2], k.shape[2])
    elif variant.keep or variant.score:
        sizes = *q.shape[:3], k.shape[2]
        index = [torch.arange(n, device=q.device).view(-1, *[1] * (3 - d)) for d, n in enumerate(sizes)]
        mask = q.new_zeros(1, 1, *sizes[2:])
        mask = variant.score(mask, *index).to(q.dtype) if variant.score else mask
        options["attn_mask"] = torch.where(variant.keep(*index), mask, -torch.inf) if variant.keep else mask

    def call() -> Tensor:
        with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
            return scaled_dot_product_attention(q, k, v, **options)

    return call


def _flash(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """The kernel behind SDPA's flash back end, which also takes windows and packed documents."""
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    forward = partial(torch.ops.aten._flash_attention_forward, dropout_p=0.0, return_debug_mask=False)
    if variant.packing:
        offsets, longest = variant.packing
        call = partial(forward, q[0], k[0], v[0], offsets, offsets, longest, longest, is_causal=True)
        return lambda: call()[0][None].transpose(1, 2)
    left, right = variant.options["window"]
    window = {"is_causal": False, "window_size_left": left, "window_size_right": right}
    return lambda: forward(q, k, v, None, None, q.shape[1], k.shape[1], **window)[0].transpose(1, 2)


def _flex(variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> Call:
    """The block mask is made once, outside the timed call."""
    batch = q.shape[0] if "kv_lengths" in variant.options else None
    blocks = variant.keep and create_block_mask(variant.keep, batch, None, q.shape[2], k.shape[2], q.device)
    options = {"score_mod": variant.score, "block_mask": blocks, "enable_gqa": q.shape[1] != k.shape[1]}
    if variant.sinks is None:
        return compiled(flex_attention, q, k, v, **options)
    return compiled(_flex_with_sinks, q, k, v, variant.sinks, **options)


def _flex_with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, **options: Any) -> Any:
    out, aux = flex_attention(q, k, v, return_aux=AuxRequest(lse=True), **options)
    return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)


ATTENTION: dict[str, Callable[..., Call]] = {
    CUDNN: partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    FLASH: partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    FLASH_DIRECT: _flash,
    FLEX: _flex,
}
