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
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, logging
from transformers.masking_utils import eager_mask, sdpa_mask

from .schedules.attention.plan import MAX_DIMS, USUAL_DIM
from .torch import attention
from .torch.causal_mask import CausalMask

_UNSUPPORTED = {
    "output_attentions": "the weights are never stored",
    "block_indices": "the model's choice of blocks is in no mask",
}
_RESERVED = ("flash", "flex_attention", "paged|")
"""Models prepare other inputs for an implementation that has one of these in its name."""
_names: set[str] = set()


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
    """The additive mask of "eager". One that is only causal stays unmade for as long as nothing reads it."""
    # This is None where a single query sees every key, or where the queries start at the first key.
    if arguments.get("allow_is_causal_skip") and sdpa_mask(**arguments) is None:
        shape = arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]
        return CausalMask.make(shape, arguments["dtype"], arguments["device"])
    return eager_mask(**arguments)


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
    if isinstance(attention_mask, CausalMask):
        if attention_mask.dense is None and attention_mask.shape[2:] == (query.shape[2], key.shape[2]):
            is_causal, attention_mask = query.shape[2] > 1, None
        else:
            attention_mask = attention_mask.materialize()
    if query.shape[0] != key.shape[0]:  # Learned queries serve a whole batch.
        query = query.expand(key.shape[0], -1, -1, -1)

    out = attention(
        query,
        key,
        value,
        scale=options.get("scaling"),
        causal="top_left" if is_causal else False,
        mask=_biased(attention_mask, options.get("position_bias")),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        return_lse=options.get("sinks") is not None,
        engine=engine,
        dropout=options.get("dropout") or 0.0,
    )
    if options.get("sinks") is not None:  # One for each query, where `s_aux` has one for each head.
        out, lse = out
        out = (out * torch.sigmoid(lse[..., None] - options["sinks"])).to(out.dtype)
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
