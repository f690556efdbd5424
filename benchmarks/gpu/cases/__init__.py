"""Every case, the most valuable first."""

from functools import cache

from . import (
    attention,
    attention_backward,
    attention_variants,
    bandwidth,
    dropout,
    formats,
    gradients,
    layers,
    matmul,
    matmul_variants,
    small_batches,
    stock,
)
from .case import Case, Scale

__all__ = ["Case", "Scale", "all_cases"]

_SUITES = (
    matmul.dense,
    attention.dense,
    attention_backward.cases,
    stock.cases,
    attention_variants.irregular,
    matmul_variants.irregular,
    bandwidth.cases,
    matmul.overhead,
    small_batches.cases,
    layers.cases,
    attention_variants.features,
    matmul_variants.features,
    bandwidth.features,
    formats.features,
    gradients.features,
    attention_backward.features,
    dropout.features,
)


@cache
def all_cases(device: str) -> dict[str, Case]:
    """By title."""
    return {case.title: case for suite in _SUITES for case in suite(Scale(device))}
