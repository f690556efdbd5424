"""Attention with dropout, in both directions. Each peer drops weights of its own choice."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..peers.pytorch import FUSED, Variant
from .attention import Shape, attention, causal, with_flops
from .attention_backward import backward
from .case import Case, Scale

_PROBABILITY, _SEED = 0.1, 2**40 + 7
_WORD, _GOLDEN = 2**32 - 1, 0x9E3779B9


def features(scale: Scale) -> Iterator[Case]:
    for shape in Shape(4, 16, 4, 4096, 4096, 128), Shape(16, 32, 32, 1024, 1024, 64):
        forward = attention(scale, "features", "dropout", shape, _dropout, *FUSED)
        mean = attention(scale, "features", "", shape, causal).reference
        yield replace(with_flops(forward, shape, is_causal=True), mean=mean)
        mean = backward(scale, "features", "", shape, causal).reference
        yield replace(backward(scale, "features", "dropout, backward", shape, _dropout, *FUSED), mean=mean)


def _dropout(shape: Shape, scale: Scale) -> Variant:
    seed = torch.tensor([_SEED], device=scale.device)
    options = {"causal": True, "dropout": _PROBABILITY, "seed": seed}
    return causal(shape, scale)._replace(options=options, factor=_factor)


def _factor(b: int, h: int, i: Tensor, j: Tensor) -> Tensor:
    """What our dropout multiplies each weight by. The words of its hash are the low halves of int64s."""
    low = _mixed(i.new_tensor(_SEED) + _GOLDEN)
    of_rows = _mixed(_mixed((_SEED >> 32) ^ low) + b)
    step = h * _GOLDEN
    rows, columns = _mixed(of_rows + step + i), _mixed((_mixed(low + of_rows) ^ step) + j * _GOLDEN)
    return (_spread(rows ^ columns) >= round(_PROBABILITY * 2**32)).double() / (1 - _PROBABILITY)


def _spread(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _WORD
    return (x ^ (x >> 13)) * 0xC2B2AE35 & _WORD


def _mixed(x: Tensor) -> Tensor:
    x = _spread(x)
    return x ^ (x >> 16)
