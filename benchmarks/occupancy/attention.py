"""The models' causal attention in bfloat16: prompts, chunks of them, and steps of decoding."""

from collections.abc import Iterator
from heapq import heapreplace
from itertools import product
from math import ceil

from tvm_tile.schedules.attention import AttentionPlan, plan_attention
from tvm_tile.schedules.attention.cost import Workload

from .models import MODELS, SEQUENCES, TOKENS, Model
from .usage import H100, SMS, Usage, is_worth_sharing

CACHES = (512, 2000, 8192)
_SMALLEST_TILE = {"wgmma": (64, 64), "mma": (16, 64)}
"""Rows and keys."""


def usages() -> Iterator[Usage]:
    prompts = [(batch, length, length) for batch, length in product((1, 4), TOKENS)]
    chunks = [(1, length, CACHES[-1]) for length in TOKENS[:-1]]
    steps = list(product(SEQUENCES, (1, 4), CACHES))
    for name, model in MODELS.items():
        for batch, queries, keys in dict.fromkeys(prompts + chunks + steps):
            yield usage(f"{name} b{batch} {queries}x{keys}", model, batch, queries, keys)


def _steps(rows: int, size: int, pack: int, queries: int, keys: int) -> list[int]:
    """The blocks of `size` keys that each tile of `rows` visits, if its rows are queries of `pack` heads."""
    ends = (min(ceil((first + rows) / pack), queries) for first in range(0, queries * pack, rows))
    return [ceil((end + keys - queries) / size) for end in ends]


def _longest(lengths: list[int]) -> int:
    """The most work on one multiprocessor, if each takes the longest block that is left when it is free."""
    loads = [0] * SMS
    for length in sorted(lengths, reverse=True):
        heapreplace(loads, loads[0] + length)
    return max(loads)


def usage(name: str, model: Model, batch: int, queries: int, keys: int) -> Usage:
    group, kv_heads, dims = model.heads // model.kv_heads, batch * model.kv_heads, (model.dim, model.dim)
    plan: AttentionPlan = plan_attention(H100, "bfloat16", None, dims, kv_heads, group, queries, keys, True)
    parts = Workload(2, dims, kv_heads, group, queries, keys, True, None).parts(plan)
    pack = group if plan.packed else 1
    tiles = _steps(plan.tile_rows, plan.keys, pack, queries, keys) * (group // pack * plan.cluster)
    shares = [
        min(ceil(steps / parts), steps - first)
        for steps in tiles
        for first in range(0, steps, ceil(steps / parts))
    ]

    least_rows, least_keys = _SMALLEST_TILE[plan.engine]
    forced = sum(_steps(least_rows, least_keys, group, queries, keys)) * least_rows * least_keys
    outputs = kv_heads * group * queries * model.dim
    moved = 4 * (outputs + kv_heads * keys * model.dim)
    flops = 4 * outputs * (keys - queries / 2)
    is_shared = is_worth_sharing(flops, moved)
    busy = kv_heads * sum(shares) / (SMS * _longest(shares * kv_heads)) if is_shared else None
    workspace = 8 * parts * outputs if plan.fill else 0
    return Usage(name, plan, busy, sum(tiles) * plan.rows * plan.keys / forced, 1 + workspace / moved)
