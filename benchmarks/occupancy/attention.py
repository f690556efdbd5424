"""The models' causal attention in bfloat16: prompts, chunks of them, and steps of decoding."""

from collections.abc import Iterator
from heapq import heapreplace
from itertools import product
from math import ceil
from typing import NamedTuple

from tvm_tile.schedules.attention import AttentionPlan, plan_attention
from tvm_tile.schedules.attention.cost import Workload

from .models import MODELS, SEQUENCES, TOKENS, Model
from .usage import H100, SMS, Usage, is_worth_sharing

CACHES = (512, 2000, 8192)
_SMALLEST_TILE = {"wgmma": (64, 64), "mma": (16, 64)}
"""Rows and keys."""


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


class Call(NamedTuple):
    name: str
    work: Workload

    def default(self) -> AttentionPlan:
        work = self.work
        sizes = work.dims, work.kv_heads, work.group, work.queries, work.keys
        return plan_attention(
            H100, "bfloat16", None, *sizes, causal=True, span=work.span, plain=not work.span
        )

    def alternatives(self) -> Iterator[AttentionPlan]:
        """The default's tile and, on wgmma, the smaller ones: whole, and split more or less finely."""
        default = self.default()
        tiles = [default]
        if default.engine == "wgmma":
            sizes = product(range(64, default.rows + 1, 64), {64, default.keys})
            tiles = [default._replace(rows=rows, keys=keys, warps=(rows // 16, 1)) for rows, keys in sizes]
        return (tile._replace(fill=waves * SMS, cluster=1) for tile in tiles for waves in range(4))

    def microseconds(self, plan: AttentionPlan) -> float:
        return self.work.time(SMS, plan)

    def usage(self, plan: AttentionPlan) -> Usage:
        work, parts = self.work, self.work.parts(plan)
        group, kv_heads, queries, keys, dim = work.group, work.kv_heads, work.queries, work.keys, work.dims[0]
        pack = group if plan.packed else 1
        tiles = _steps(plan.tile_rows, plan.keys, pack, queries, keys) * (group // pack * plan.cluster)
        shares = [
            min(ceil(steps / parts), steps - first)
            for steps in tiles
            for first in range(0, steps, ceil(steps / parts))
        ]

        least_rows, least_keys = _SMALLEST_TILE[plan.engine]
        forced = sum(_steps(least_rows, least_keys, group, queries, keys)) * least_rows * least_keys
        outputs = kv_heads * group * queries * dim
        moved = 4 * (outputs + kv_heads * keys * dim)
        is_shared = is_worth_sharing(4 * outputs * (keys - queries / 2), moved)
        busy = kv_heads * sum(shares) / (SMS * _longest(shares * kv_heads)) if is_shared else None
        workspace = 8 * parts * outputs if plan.fill else 0
        return Usage(busy, sum(tiles) * plan.rows * plan.keys / forced, 1 + workspace / moved)


def workload(model: Model, batch: int, queries: int, keys: int, span: int | None = None) -> Workload:
    heads = batch * model.kv_heads, model.heads // model.kv_heads
    return Workload(2, (model.dim, model.dim), *heads, queries, keys, True, span)


def shapes() -> Iterator[Call]:
    prompts = [(batch, length, length) for batch, length in product((1, 4), TOKENS)]
    chunks = [(1, length, CACHES[-1]) for length in TOKENS[:-1]]
    steps = list(product(SEQUENCES, (1, 4), CACHES))
    for name, model in MODELS.items():
        for batch, queries, keys in dict.fromkeys(prompts + chunks + steps):
            yield Call(f"{name} b{batch} {queries}x{keys}", workload(model, batch, queries, keys))
