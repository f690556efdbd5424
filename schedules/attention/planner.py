"""Choose attention's plan: the tile, the packing and the split for which a model gives the least time."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from math import ceil
from typing import Any, NamedTuple

from tvm_tile import ir
from tvm_tile.lowering.arrays import INTERLEAVED
from tvm_tile.toolchain.archs import capability

from .. import cpu_plans
from ..devices import multiprocessors
from ..operands import ceildiv
from .plan import AttentionPlan, attention_fits, attention_plans, padded

NARROW = 384
"""Under a window of up to this many keys, a large tile's corners outside it cost more than the tile saves."""
OVERHEAD = 2
"""A block's start and end take about as long as this many steps."""
WORTH_PACKING = 1.3
WORTH_SPLITTING = 384
"""Fewer keys take less time than a merge."""
WAVES = (1, 2, 3, 4, 6, 8)
"""The counts of waves that a split aims at."""

# The model is fitted to an H100 SXM, in microseconds.
_STEP, _STEP_PER_COLUMN = 0.68, 0.0033
"""A step of wgmma's 128x128 tile: its softmax, and each column of K and V."""
_IDLE_KEYS = 28
"""A step's waits take as long as this many more keys."""
_WARPGROUPS = {1: 0.72, 2: 1.0, 3: 1.26}
"""A step's time by its count of warpgroups, which work during each other's softmax."""
_PER_ROW = {"mma": 0.009, "wmma": 0.018, "simt": 0.2}
_NO_ROWS = 0.55
"""The same for the other engines: what each row adds, and to what."""
_DRAM_BYTES, _WORKSPACE_BYTES = 23e3, 10e3
"""For one SM, in a microsecond. Workspace is counted once, though it is written and read."""
_MERGE, _CLUSTER_START, _LEAST_OVERHEAD = 2.0, 0.5, 1.2
_IN_A_CLUSTER, _GATHERED = 0.975, 1.08
"""A step's time if K and V are multicast, and if threads gather the packed heads."""


def best_parts(fill: int, blocks: Any, steps: Any, least: Any = min, most: Any = max) -> Any:
    """Into how many parts to cut each block's steps, if `fill` blocks run at once. Whole waves are quickest.

    The sizes may be int64 expressions, given the `least` and the `most` of two of those.
    """
    limit = WAVES[-1] * fill + 1

    def rank(parts: Any) -> Any:
        """The time, and in the lowest digit the parts."""
        waves = ceildiv(blocks * parts, fill)
        return waves * (ceildiv(steps, parts) + OVERHEAD) * limit + parts

    counts = (most(least(waves * fill // most(blocks, 1), steps), 1) for waves in WAVES)
    return reduce(least, map(rank, counts)) % limit


def _together(computing: float, reading: float) -> float:
    """They overlap, but not perfectly."""
    return max(computing, reading) + min(computing, reading) / 16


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
    ragged: bool = False

    def blocks(self, plan: AttentionPlan) -> int:
        """How many there are before any split."""
        lines, rows = (1, self.group * self.queries) if plan.packed else (self.group, self.queries)
        return self.kv_heads * lines * ceil(rows / plan.tile_rows) * plan.cluster

    def gains_by_packing(self, plan: AttentionPlan) -> bool:
        """Whether fuller tiles repay the gathering of their rows."""
        apart, together = (self.blocks(plan._replace(packed=each)) for each in (False, True))
        return apart > WORTH_PACKING * together

    def steps(self, plan: AttentionPlan) -> tuple[int, int]:
        """Those of the shortest tile, and those of the longest."""
        queries = min(ceil(plan.tile_rows / self.group) if plan.packed else plan.tile_rows, self.queries)
        most = self.keys if self.span is None else min(self.keys, self.span + queries - 1)
        fewest = max(self.keys - self.queries + queries, 0) if self.causal and most == self.keys else most
        return ceil(fewest / plan.keys), ceil(most / plan.keys)

    def parts(self, plan: AttentionPlan) -> int:
        return int(best_parts(plan.fill, self.blocks(plan), self.steps(plan)[1])) if plan.fill else 1

    @property
    def columns(self) -> int:
        return padded(self.dims[0]) + padded(self.dims[1])

    def _step_time(self, plan: AttentionPlan) -> float:
        time = (_STEP + _STEP_PER_COLUMN * self.columns) * (plan.keys + _IDLE_KEYS) / (128 + _IDLE_KEYS)
        if plan.engine == "wgmma":
            time *= _WARPGROUPS[plan.warps[0] // 4] * (_IN_A_CLUSTER if plan.cluster > 1 else 1)
        else:
            time *= _NO_ROWS + _PER_ROW[plan.engine] * plan.rows
        is_by_tma = plan.engine == "wgmma" and self.group in INTERLEAVED and not self.ragged
        return time * _GATHERED if plan.packed and not is_by_tma else time

    def time(self, sms: int, plan: AttentionPlan) -> float:
        """The estimated microseconds, less what every plan takes to launch."""
        parts, step = self.parts(plan), self._step_time(plan)
        shortest, longest = (ceil(each / parts) for each in self.steps(plan))
        waves = self.blocks(plan) * parts / sms
        # Sequences of unknown lengths are taken to fill half of their room.
        read = self.kv_heads * min(self.keys, self.queries + (self.span or self.keys)) / (1 + self.ragged)
        block_reading = read * self.columns * self.itemsize / (max(waves, 1 / sms) * sms * _DRAM_BYTES)

        # Every wave takes the shortest block's time. What longer blocks add is shared out evenly.
        block = step * shortest + max(step, _LEAST_OVERHEAD)
        whole, rest = divmod(waves, 1)
        total = whole * _together(block, block_reading) + ceil(rest) * _together(block, rest * block_reading)
        total += step * max(waves / 2, 1) * (longest - shortest)
        if plan.fill:
            workspace = 4 * parts * self.kv_heads * self.group * self.queries * self.dims[1]
            total += _MERGE + workspace / (sms * _WORKSPACE_BYTES)
        return total + _CLUSTER_START * (plan.cluster - 1)


def _smaller(plans: list[AttentionPlan], rows: int, keys: int) -> AttentionPlan:
    """The best plan with at most these rows and keys, or else the best."""
    return next((plan for plan in plans if plan.rows <= rows and plan.keys <= keys), plans[0])


def _wgmma_plans(
    work: Workload, fits: Callable[[AttentionPlan], bool], indexed: bool, page: int, plain: bool, staged: bool
) -> Iterator[AttentionPlan]:
    """The plans worth weighing. They are few, since each is a kernel to compile as the lengths change."""
    most_keys = 128
    has_function = not (plain or work.span or work.ragged)
    if work.dims[1] > 192 and (indexed or page or has_function):
        most_keys = 32  # With 64 keys, the tiles leave no register for those.
    elif (indexed and not (staged or work.ragged)) or page % 128 == 64:
        most_keys = 64  # Only a block that lies within one page can be loaded by TMA.

    def tiles(rows: int, widths: tuple[int, ...]) -> list[AttentionPlan]:
        # A third stage must not take the room of the next tile's Q.
        stages = {keys: 3 if keys * work.columns <= 96 * 256 and not staged else 2 for keys in widths}
        plans = (
            AttentionPlan("wgmma", rows, keys, (rows // 16, 1), stages[keys], staged=staged)
            for keys in widths
        )
        return [plan for plan in plans if plan.keys <= most_keys and fits(plan)]

    # A window is compiled in, so a tile that it just fills makes no more kernels.
    is_fitted = work.span is not None and not (page or indexed)
    widths = (128, 112, 96, 80, 64, 32) if is_fitted else (128, 64, 32) if page else (128, 96, 64, 32)
    # Three warpgroups have no register to spare for a function, or for threads that copy.
    is_light = plain and all(dim <= 64 and dim % 8 == 0 for dim in work.dims)
    plans = tiles(128, widths) + (tiles(192, widths) if is_light else [])
    if not is_fitted:
        plans = [plan for plan in plans if plan.keys == plans[0].keys]
    is_by_tma = work.group in INTERLEAVED
    for plan in plans + tiles(64, (128, 64, 32))[:2]:
        # Packing by TMA costs nothing, and a window's tiles then need fewer keys.
        if (is_by_tma and not (work.ragged or staged)) or work.gains_by_packing(plan):
            if plan.rows == 192 and not is_by_tma:
                continue
            plan = plan._replace(packed=True)
            if staged:
                plan = plan._replace(keys=min(plan.keys, 64), staged=False)
        yield plan
        if plain and (plan.rows, plan.keys) == (128, 128) and work.columns >= 256:
            yield plan._replace(cluster=2)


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
    mask_bytes: int = 0,
) -> AttentionPlan:
    """The plan for these sizes. `kv_heads` counts those of the whole batch.

    `span` is the most keys that a window keeps. `ragged` says that tiles' work depends on data, and `indexed`
    that each score reads an array, which takes registers. `page` is the page size of a paged cache.
    `plain` says that only `causal` drops keys, and that no function changes the scores. `mask_bytes` is the
    size of a mask's entries, if its rows are whole vectors.
    """
    plans = attention_plans(target, dtype, engine, dims, group * queries)
    first = plans[0]
    if first.engine == "cpu":
        return first._replace(fill=cpu_plans.attention_fill(kv_heads, group * queries, span or keys))
    sms, is_decoding = multiprocessors(target), first.packed and first.engine != "wgmma"
    is_uneven = ragged or (is_decoding and page > 0)
    work = Workload(ir.itemsize(dtype), dims, kv_heads, max(group, 1), queries, keys, causal, span, is_uneven)

    def fits(plan: AttentionPlan) -> bool:
        return attention_fits(target, dtype, dims, plan, mask_bytes)

    if first.engine == "wgmma":
        options = list(_wgmma_plans(work, fits, indexed, page, plain, mask_bytes > 0)) or [first]
        if dims[1] <= 192 or plain:  # Beside wider results, options and the next tile do not both fit.
            options = [plan._replace(blocks=sms) for plan in options]
        fill = sms
    else:
        if span is not None and span <= NARROW:
            first = _smaller(plans, 64, 64)
        options = [first._replace(packed=first.packed or work.gains_by_packing(first))]
        # On Hopper one block with wide heads has enough loads in flight to use its SM's share of DRAM.
        is_one_enough = is_decoding and capability(str(target.arch)) >= 90 and work.columns >= 256
        fill = sms if is_one_enough else 2 * sms
    if is_decoding and ragged and sms / 4 <= kv_heads <= 4 * sms and work.steps(first)[1] >= 32:
        return first._replace(fill=8 * sms)  # Small parts even out sequences of any lengths.
    if keys >= WORTH_SPLITTING:
        options += [plan._replace(fill=fill) for plan in options if plan.cluster == 1]
    return min(options, key=partial(work.time, sms))
