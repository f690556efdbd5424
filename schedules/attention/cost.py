"""A model of the time that a plan of attention takes on a GPU."""

from functools import reduce
from math import ceil
from typing import Any, NamedTuple

from tvm_tile.engines.addressing import INTERLEAVED
from tvm_tile.schedules.common.operands import ceildiv
from tvm_tile.schedules.common.waste import is_wasteful

from .plan import AttentionPlan, padded

OVERHEAD = 2
"""A block's start and end take about as long as this many steps."""
WORTH_PACKING = 1.3
"""Threads gather packed heads if that leaves this many times fewer tiles."""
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
"""A merge's launch, a cluster's start, and a tile's start and end."""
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

    def wastes(self, sms: int, plan: AttentionPlan) -> bool:
        blocks, parts, (shortest, longest) = self.blocks(plan), self.parts(plan), self.steps(plan)
        busy = 1.0  # Tiles of very different lengths even each other out.
        if blocks and shortest > longest / 2:
            mean, waves = (shortest + longest) / 2, ceil(blocks * parts / sms)
            last = ceil((shortest if waves > 1 else longest) / parts)  # The longest tiles go first.
            busy = blocks * mean / (sms * ((waves - 1) * ceil(mean / parts) + last))
        rows = self.kv_heads * self.group * self.queries
        array_bytes = (rows + self.kv_heads * self.keys) * sum(self.dims) * self.itemsize
        return is_wasteful(busy, array_bytes, parts * rows * self.dims[1] if plan.fill else 0)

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
