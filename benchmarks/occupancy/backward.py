"""The tensor work of attention's backward pass, over the forward's. Five products against two give 2.5."""

from collections.abc import Iterator
from itertools import product
from math import ceil

from tvm_tile.schedules.attention.backward.plan import plan_attention_backward
from tvm_tile.schedules.attention.cost import Workload

from .attention import Call, workload
from .models import MODELS
from .usage import H100

LENGTHS = (512, 1024, 2048, 4096, 8192)
SPANS = (None, 128, 256, 512, 1024, 2048, 4096)
"""Causal attention, and the windows of open models."""


def forward_flops(work: Workload) -> int:
    plan, span = Call("", work).default(), work.span or work.keys
    pack, steps = work.group if plan.packed else 1, 0
    for first in range(0, work.queries * pack, plan.tile_rows):
        stop = min(ceil((first + plan.tile_rows) / pack), work.queries)
        steps += ceil((stop - max(first // pack + 1 - span, 0)) / plan.keys)
    return 2 * work.kv_heads * work.group // pack * steps * plan.tile_rows * plan.keys * work.columns


def backward_flops(work: Workload) -> int:
    sizes, span = (work.dims, work.kv_heads, work.queries, work.keys, work.span), work.span or work.keys
    options = {"plain": True, "deterministic": False, "group": work.group, "causal": True}
    plan, steps = plan_attention_backward(H100, "bfloat16", None, *sizes, **options), 0
    for first in range(0, work.keys, plan.keys):
        steps += ceil((min(first + plan.keys - 1 + span, work.queries) - first) / plan.rows)
    depth, width = plan.widths(work.dims)
    return 2 * work.kv_heads * work.group * steps * plan.rows * plan.keys * (3 * depth + 2 * width)


def ratios(span: int | None) -> Iterator[float]:
    """For each model, on one and on four sequences of each length that the window is shorter than."""
    for model in MODELS.values():
        for batch, length in product((1, 4), LENGTHS):
            if (span or 0) < length:
                work = workload(model, batch, length, length, span)
                yield backward_flops(work) / forward_flops(work)
