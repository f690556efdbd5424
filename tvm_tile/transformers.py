"""An attention implementation for Hugging Face Transformers. This imports torch and transformers.

A model is given the masks that "eager" would give it, and they alone decide which keys a query keeps.
Many models read or change their masks, and a layer's `is_causal` may contradict them.
"""

import inspect
import math
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, logging, masking_utils
from transformers.utils.import_utils import is_tracing

from .schedules.attention.plan import MAX_DIMS, USUAL_DIM
from .torch import attention
from .torch.masks import LazyMask, Pattern

_UNSUPPORTED = {
    "output_attentions": "the weights are never stored",
    "block_indices": "the model's choice of blocks is in no mask",
}
_RESERVED = ("flash", "flex_attention", "paged|")
"""Models prepare other inputs for an implementation that has one of these in its name."""
_names: set[str] = set()
_BOTH = masking_utils.and_masks().__code__
_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
"""The code of the closures that Transformers makes its windows of."""


def register(name: str = "tvm_tile", *, engine: str | None = None) -> str:
    """Make `attn_implementation=name` run a model's attention on these kernels. Returns the name."""
    for word in _RESERVED:
        if word in name:
            raise ValueError(f"name must not contain {word!r}: models would take {name!r} for another kernel")
    AttentionInterface.register(name, partial(attention_forward, engine=engine))
    AttentionMaskInterface.register(name, make_mask)
    _names.add(name)
    _watch_models()
    return name


def make_mask(**arguments: Any) -> Tensor | None:
    """The additive mask of "eager". One of padding, order and window stays unmade until it is read."""
    pattern = _pattern_of(**arguments)
    mask = None if pattern is None else _lazy_mask(pattern, **arguments)
    return masking_utils.eager_mask(**arguments) if mask is None else mask


def _pattern_of(mask_function: Any = masking_utils.causal_mask_function, **arguments: Any) -> Pattern | None:
    if mask_function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if mask_function is masking_utils.bidirectional_mask_function:
        return Pattern(causal=False)
    if getattr(mask_function, "__code__", None) is not _BOTH:
        return None
    is_compiling = torch.compiler.is_compiling()
    is_causal, size = _declared_window(**arguments) if is_compiling else _captured_window(mask_function)
    if size is None or size < 1:
        return None
    return Pattern(True, (size - 1, None)) if is_causal else Pattern(False, (size, size))


def _captured_window(function: Any) -> tuple[bool, int | None]:
    """Whether a mask function is causal, and its window's size. That is None for any other function."""
    match _captured(function):
        case (overlay, masking_utils.causal_mask_function) if getattr(overlay, "__code__", None) is _BEHIND:
            return True, _captured(overlay)
        case (overlay, masking_utils.bidirectional_mask_function) if (
            getattr(overlay, "__code__", None) is _AROUND
        ):
            return False, _captured(overlay)
    return False, None


def _declared_window(
    config: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> tuple[bool, int | None]:
    """The same for Dynamo, which cannot read a closure. A mask that may be skipped has no other overlay."""
    is_sliding = local_size == getattr(config, "sliding_window", None)
    is_chunked = local_size == getattr(config, "attention_chunk_size", None)
    if is_sliding and not is_chunked and allow_is_causal_skip != allow_is_bidirectional_skip:
        return allow_is_causal_skip, local_size
    return False, None


def _captured(function: Any) -> Any:
    return function.__closure__[0].cell_contents


def _lazy_mask(
    pattern: Pattern,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    allow_is_bidirectional_skip: bool = False,
    **_: Any,
) -> LazyMask | None:
    """None where Transformers' own mask is needed, which may be none at all."""
    can_read = not torch.compiler.is_compiling()
    if can_read and any(is_tracing(x) for x in (attention_mask, q_offset) if isinstance(x, Tensor)):
        return None  # Another tracer, or a CUDA graph, would keep what is read now.
    is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if is_token is not None:
        if is_token.ndim != 2 or is_token.shape[0] != batch_size:
            return None
        is_token = is_token[:, kv_offset : kv_offset + kv_length].to(device, torch.bool, copy=True)
    count = q_offset + q_length - kv_offset
    if pattern == Pattern(causal=False):
        count = kv_length
    elif isinstance(count, Tensor) and (count.ndim > 0 or not pattern.causal):
        return None
    if can_read or not isinstance(count, Tensor):
        least = q_length if pattern.causal else kv_length
        if not (least <= count <= kv_length and q_length > 0):
            return None
    if can_read and is_token is not None and is_token[:, :count].all():
        is_token = None
    is_windowed = pattern.window is not None and kv_length >= pattern.window[0]
    if allow_is_bidirectional_skip and is_token is None and not is_windowed:
        return None
    if not isinstance(count, Tensor) and count == kv_length:
        count = None
    return LazyMask.make((batch_size, 1, q_length, kv_length), dtype, device, pattern, count, is_token)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    engine: str | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A layer's attention, as [batch, length, heads, dim]. Any window or padding is in the mask."""
    for name, reason in _UNSUPPORTED.items():
        if options.get(name) is not None and options[name] is not False:
            raise NotImplementedError(f'{name} needs attn_implementation="eager": {reason}')
    flag = options.get("is_causal")
    if flag is None:
        flag = getattr(module, "is_causal", False)
    # With no mask, only the layer's own function knows whether the flag is meant.
    is_causal = bool(attention_mask is None and flag and query.shape[2] > 1)
    if is_causal or not _has_room(query, key, value):
        eager = _eager_function(type(module))
        if eager is not None:
            return eager(module, query, key, value, attention_mask, **options)[0], None
    if query.shape[0] != key.shape[0]:  # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)
    if isinstance(attention_mask, LazyMask) and not attention_mask.serves(query, key, value):
        attention_mask = attention_mask.materialize()

    # `sinks` has a logit for each query, and `s_aux` one for each head.
    bias, sinks, head_sinks = (options.get(name) for name in ("position_bias", "sinks", "s_aux"))
    settings = {
        "scale": options.get("scaling"),
        "softcap": options.get("softcap"),
        "sinks": head_sinks,
        "return_lse": sinks is not None,
        "engine": engine,
        "dropout": options.get("dropout") or 0.0,
    }
    if isinstance(attention_mask, LazyMask):
        out = attention_mask.attend(query, key, value, bias, **settings)
        if sinks is None and head_sinks is None:  # A sink takes all of a dead row's weight.
            out = attention_mask.with_dead_rows(out, value)
    else:
        causal = "top_left" if is_causal else False
        out = attention(query, key, value, causal=causal, mask=_biased(attention_mask, bias), **settings)
    if sinks is not None:
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def _has_room(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernels are sure to take heads so wide. A GPU has a backward pass only for usual ones."""
    depth, width = key.shape[3], value.shape[3]
    if max(depth, width) <= USUAL_DIM:
        return True
    if query.is_cuda:
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        if needs_gradients or query.itemsize > 2 or torch.cuda.get_device_capability(query.device) < (8, 0):
            return False
    return bool(depth <= MAX_DIMS[0] and width <= MAX_DIMS[1])


def _biased(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


def _eager_function(layer: Any) -> Callable[..., Any] | None:
    """What a class of layer calls for "eager". Its file may have several such functions."""
    forward = inspect.unwrap(getattr(layer, "forward", torch.nn.Module.forward))
    names = [name for name in forward.__code__.co_names if name.endswith("eager_attention_forward")]
    return forward.__globals__.get(names[0]) if names else None


@cache
def _watch_models() -> None:
    """Have `_prepare` see each model that is given one of our names. Transformers has no hook for that."""
    check = PreTrainedModel.get_correct_attn_implementation

    @wraps(check)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        name = check(model, *args, **kwargs)
        if name in _names:
            _prepare(model, name)
        return name

    PreTrainedModel.get_correct_attn_implementation = checked


def _prepare(model: Any, name: str) -> None:
    """Let layers that do not call the attention interface be built, and say if the model has no others."""
    files = [
        vars(sys.modules[cls.__module__]) for cls in type(model).__mro__ if cls.__module__ in sys.modules
    ]
    for variables in files:
        for variable, classes in variables.items():
            if variable.endswith("_ATTENTION_CLASSES") and "eager" in classes:
                classes.setdefault(name, classes["eager"])
    if not model._can_set_attn_implementation() and "ALL_ATTENTION_FUNCTIONS" not in files[0]:
        logging.get_logger("transformers").warning_once(
            f"{model.config.model_type} does not call Transformers' attention interface, "
            f'so with attn_implementation="{name}" it runs its own eager attention'
        )
