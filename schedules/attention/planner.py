"""Choose attention's plan: a tile by the options, and its packing and its split by a model of their time."""

from functools import reduce
from math import ceil
from typing import Any, NamedTuple

from tvm_tile import ir

from .. import cpu_plans
from ..devices import multiprocessors
from ..operands import ceildiv
from .plan import AttentionPlan, attention_fits, attention_plans, padded

NARROW = 384
"""Under a window of up to this many keys, a large tile's corners outside it cost more than the tile saves."""
OVERHEAD = 2
"""A block's start and end take about as long as this many steps."""
MOST_WAVES = 4

# Rough rates of one SM, per clock: multiply-adds, and bytes from L2 and from DRAM.
_PRODUCTS = {"wgmma": 1500, "mma": 750, "wmma": 500, "simt": 50}
_L2_BYTES, _DRAM_BYTES = 28, 13
_LAUNCH_CLOCKS = 3000
_CLEAR_GAIN = 1.05
"""A plan that packs, splits or halves the usual tile must be this many times as fast."""


def best_parts(fill: int, blocks: Any, steps: Any, least: Any = min, most: Any = max) -> Any:
    """Into how many parts to cut each block's steps, if `fill` blocks run at once. Whole waves are quickest.

    The sizes may be int64 expressions, given the `least` and the `most` of two of those.
    """
    limit = MOST_WAVES * fill + 1

    def rank(parts: Any) -> Any:
        """The time, and in the lowest digit the parts."""
        waves = ceildiv(blocks * parts, fill)
        return waves * (ceildiv(steps, parts) + OVERHEAD) * limit + parts

    counts = (most(least(waves * fill // most(blocks, 1), steps), 1) for waves in range(1, MOST_WAVES + 1))
    return reduce(least, map(rank, counts)) % limit


class Workload(NamedTuple):
    """The sizes that decide how long a plan takes."""

    itemsize: int
    dims: tuple[int, int]
    kv_heads: int
    group: int
    queries: int
    keys: int
    causal: bool
    span: int | None

    def blocks(self, plan: AttentionPlan) -> int:
        """How many there are before any split."""
        lines, rows = (1, self.group * self.queries) if plan.packed else (self.group, self.queries)
        return self.kv_heads * lines * ceil(rows / plan.tile_rows) * plan.cluster

    def steps(self, plan: AttentionPlan) -> tuple[int, int]:
        """Those of the shortest tile, and those of the longest."""
        queries = min(ceil(plan.tile_rows / self.group) if plan.packed else plan.tile_rows, self.queries)
        most = self.keys if self.span is None else min(self.keys, self.span + queries - 1)
        fewest = max(self.keys - self.queries + queries, 0) if self.causal and most == self.keys else most
        return ceil(fewest / plan.keys), ceil(most / plan.keys)

    def parts(self, plan: AttentionPlan) -> int:
        return int(best_parts(plan.fill, self.blocks(plan), self.steps(plan)[1])) if plan.fill else 1

    def clocks(self, sms: int, plan: AttentionPlan) -> float:
        columns, parts = padded(self.dims[0]) + padded(self.dims[1]), self.parts(plan)
        product = plan.rows / _PRODUCTS[plan.engine]
        if plan.engine == "wgmma" and plan.rows == 64:
            product *= 1.4  # No other warpgroup multiplies during its softmax.
        step = plan.keys * columns * max(product, self.itemsize / _L2_BYTES)
        # Every wave takes the shortest block's time. What longer blocks add is shared out evenly.
        shortest, longest = (ceil(each / parts) for each in self.steps(plan))
        waves = self.blocks(plan) * parts / sms
        working = step * (ceil(waves) * (shortest + OVERHEAD) + max(waves / 2, 1) * (longest - shortest))
        reading = self.kv_heads * min(self.keys, self.queries + (self.span or self.keys)) * columns
        # Loads overlap the work, but not perfectly.
        total = max(working, reading * self.itemsize / (sms * _DRAM_BYTES)) + working / 4
        if not plan.fill:
            return total
        workspace = 4 * parts * self.kv_heads * self.group * self.queries * self.dims[1]
        return total + _LAUNCH_CLOCKS + 2 * workspace / (sms * _DRAM_BYTES)


def _smaller(plans: list[AttentionPlan], rows: int, keys: int) -> AttentionPlan:
    """The best plan with at most these rows and keys, or else the best."""
    return next((plan for plan in plans if plan.rows <= rows and plan.keys <= keys), plans[0])


def plan_attention(
    target: Any,
    dtype: str,
    engine: str | None,
    dims: tuple[int, int],
    kv_heads: int,
    group: int,
    queries: int,
    keys: int,
    causal: bool,
    span: int | None = None,
    ragged: bool = False,
    indexed: bool = False,
    page: int = 0,
    plain: bool = True,
) -> AttentionPlan:
    """The plan for these sizes. `kv_heads` counts those of the whole batch.

    `span` is the most keys that a window keeps. `ragged` says that tiles' work depends on data, and `indexed`
    that each score reads an array, which takes registers. `page` is the page size of a paged cache.
    `plain` says that only `causal` drops keys, and that no function changes the scores.
    """
    plans = attention_plans(target, dtype, engine, dims, group * queries)
    plan = plans[0]
    if plan.engine == "cpu":
        return plan._replace(fill=cpu_plans.attention_fill(kv_heads, group * queries, span or keys))
    # Only a block that lies within one page can be loaded by TMA.
    fits_page = page % 64 == 0 and page % plan.keys != 0
    if plan.engine == "wgmma" and not plan.packed and dims[1] > 192 and not plain:
        plan = _smaller(plans, plan.rows, 32)  # With 64 keys, the tiles leave no register for anything else.
    elif span is not None and span <= NARROW:
        plan = _smaller(plans, 64 if plan.engine != "wgmma" else plan.rows, 64)
    elif indexed or fits_page:
        plan = _smaller(plans, plan.rows, 64)

    sms = multiprocessors(target)
    work = Workload(ir.itemsize(dtype), dims, kv_heads, max(group, 1), queries, keys, causal, span)
    half = plan._replace(rows=plan.rows // 2, warps=(plan.warps[0] // 2, 1))
    tiles = [plan, half] if plan.warps == (8, 1) and attention_fits(target, dtype, dims, half) else [plan]
    fill = sms if plan.engine == "wgmma" else 2 * sms
    options = [
        tile._replace(packed=tile.packed or packed, fill=each)
        for tile in tiles
        for packed in (False, True)
        for each in (0, fill)
    ]

    def clocks(option: AttentionPlan) -> float:
        changes = (option.rows != plan.rows) + (option.packed != plan.packed) + bool(option.fill)
        return work.clocks(sms, option) * _CLEAR_GAIN**changes

    plan = min(options, key=clocks)
    # The hardware deals out blocks of unknown lengths better than a fixed order does.
    return plan._replace(blocks=sms) if plan.engine == "wgmma" and not ragged else plan
