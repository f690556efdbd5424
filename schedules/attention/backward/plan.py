"""Tile sizes for attention's backward pass."""

from functools import partial
from math import ceil, inf
from typing import Any, NamedTuple

from tvm_tile import display, ir, thread_pool
from tvm_tile.engines import engine_for
from tvm_tile.schedules.attention.plan import USUAL_DIM, AttentionPlan, padded
from tvm_tile.schedules.attention.planner import NARROW, plan_attention
from tvm_tile.schedules.common.cpu_plans import BLOCKS_PER_THREAD
from tvm_tile.schedules.common.devices import multiprocessors, shared_bytes, shared_room
from tvm_tile.schedules.common.plans import MANY
from tvm_tile.schedules.common.search import Added
from tvm_tile.toolchain.archs import capability


class AttentionBackwardPlan(NamedTuple):
    """A block holds `keys` keys and their gradients, and visits the queries `rows` at a time."""

    engine: str
    keys: int
    rows: int
    warps: tuple[int, int] = (1, 1)
    stages: int = 1
    fill: int = 0
    """If 0, blocks add to dQ atomically. Otherwise about this many each add to their own copy, in order."""
    transposed: bool = True
    """Whether keys lie down a tile of scores, which then is the left operand for dK and dV as it lies."""
    slices: int = 1
    """dQ's columns are computed in this many turns, which saves registers."""

    @property
    def by_rows(self) -> AttentionPlan:
        """The same tile for a kernel that holds rows and visits keys."""
        return AttentionPlan(self.engine, self.keys, self.rows, self.warps, self.stages)

    @property
    def reloads(self) -> bool:
        """Whether a block loads its copy of dQ to add to it, which takes many registers.

        Otherwise each thread's atomic adds land in order. Those of TMA need not, and the CPU's are slow.
        """
        return self.fill > 0 and self.engine in ("wgmma", "cpu")

    def widths(self, dims: tuple[int, int]) -> tuple[int, int]:
        """Of the tiles that hold a head of K and of V. All the warps may lie across dQ's few rows."""
        down, across = self.warps
        spare = max(1, down * (8 if self.engine == "simt" else 16) // self.rows)
        return padded(dims[0], across * spare * self.slices), padded(dims[1], across)

    def _repr_html_(self) -> str:
        return display.fields(self)


# (keys, rows, warps, stages), the best first.
_TILES = {
    "wgmma": [(128, 64, (8, 1), 2), (64, 64, (4, 2), 2), (64, 64, (4, 2), 1)],
    "mma": [
        (128, 64, (8, 1), 2),
        (128, 32, (8, 1), 2),
        (64, 64, (4, 2), 2),
        (64, 32, (4, 2), 2),
        (32, 64, (2, 4), 2),
        (32, 64, (2, 4), 1),
        (32, 32, (2, 2), 2),
        (32, 32, (2, 2), 1),
        (16, 64, (1, 4), 1),
        (16, 32, (1, 2), 1),
    ],
    "simt": [
        (32, 32, (4, 2), 2),
        (32, 16, (4, 1), 1),
        (16, 32, (2, 2), 1),
        (8, 32, (1, 2), 1),
        (16, 16, (2, 1), 1),
        (8, 16, (1, 1), 1),
    ],
}
_TILES["wmma"] = _TILES["mma"]
_FALLBACKS = {"wgmma": ("mma",), "wmma": ("simt",)}
"""For heads so wide that an engine's smallest tile would spill."""
_NARROW = 129
"""Under a window of up to this many keys, tiles of 64 keys save a quarter or more of the tensor work."""
MOST_WORK = 2.6
"""The tensor work to stay within, over the forward pass's. Five products against two give 2.5."""
_CPU_TILES = [(128, 64), (64, 32)]
_REGISTERS = {"wgmma": 200, "mma": 148, "wmma": 136, "simt": 128}
"""How many a thread's tiles may take before the compiler spills."""
_SPARE = 24
"""What options take beside their tile."""


def _fits_shared(target: Any, dtype: str, dims: tuple[int, int], plan: AttentionBackwardPlan) -> bool:
    depth, width = plan.widths(dims)
    scores = plan.keys, plan.rows
    operands = [(plan.keys, depth), (plan.keys, width), scores]
    operands += [(plan.rows, depth), (plan.rows, width)] * plan.stages
    if plan.engine in ("wmma", "simt") or plan.warps[1] > 1:
        operands.append(scores)
    return shared_bytes(plan.engine, dtype, plan.warps, operands) <= shared_room(target)


def _excess(
    target: Any, dtype: str, dims: tuple[int, int], plain: bool, plan: AttentionBackwardPlan
) -> float:
    """How many registers a thread would be short of."""
    depth, width = plan.widths(dims)
    if plan.reloads and depth + width > 256:  # ptxas then keeps wgmma's descriptors in vector registers.
        return inf
    is_plain = plain and not plan.fill
    # The scores and their gradient are dead by the time of dQ. Options take about one more such tile.
    passing = max((2 if is_plain else 3) * plan.keys * plan.rows, plan.rows * depth // plan.slices)
    words = (plan.keys * (depth + width) + passing) * max(4, ir.itemsize(dtype)) / 4
    if plan.stages > 1 and capability(str(target.arch)) < 80:  # The next stage waits in registers.
        words += plan.rows * (depth + width) * ir.itemsize(dtype) / 4
    needed = words / (32 * plan.warps[0] * plan.warps[1]) + (0 if is_plain else _SPARE)
    return max(needed - _REGISTERS[plan.engine], 0)


def _cpu_plan(kv_heads: int, queries: int, keys: int, span: int | None) -> AttentionBackwardPlan:
    """Atomics are slow here, and a block that has a whole head needs none."""

    def time(tile: tuple[int, int]) -> float:
        size, rows = tile
        steps = ceil(queries / rows) if span is None else min(ceil(queries / rows), (span + size) / rows)
        # Tiles are computed whole, and copying a row of Q, dO and dQ costs as much as 8 more keys.
        return ceil(keys / size) * steps * rows * (size + 8)

    threads = thread_pool.size()
    is_even = kv_heads % threads == 0 or threads % kv_heads == 0
    fill = threads if is_even else BLOCKS_PER_THREAD * threads
    return AttentionBackwardPlan("cpu", *min(_CPU_TILES, key=time), fill=fill, transposed=False)


def _visited(span: int, held: int, step: int) -> int:
    """How many positions a block visits under a window, if it holds `held` of the other side's."""
    return ceil((span + held - 1) / step) * step


def plan_attention_backward(
    target: Any,
    dtype: str,
    engine: str | None,
    dims: tuple[int, int],
    kv_heads: int,
    queries: int,
    keys: int,
    span: int | None,
    plain: bool,
    deterministic: bool,
    group: Added[int] = 1,
    causal: Added[bool] = False,
    ragged: Added[bool] = False,
    indexed: Added[bool] = False,
) -> AttentionBackwardPlan:
    """The plan for these sizes. `kv_heads` counts those of the whole batch.

    `span` is the most keys that a window keeps. `plain` says that there is no mask array, function, softcap,
    dropout or lengths, all of which take registers. The rest are as for `plan_attention`.
    """
    chosen = engine_for(engine, target, dtype)
    if chosen == "cpu":
        return _cpu_plan(kv_heads, queries, keys, span)
    fill = multiprocessors(target) if deterministic else 0
    engines = [chosen, *(_FALLBACKS.get(chosen, ()) if engine is None else ())]
    is_short = keys <= (NARROW if causal else 64) or (span is not None and span <= _NARROW)
    leaves_half_idle = 2 * kv_heads * ceil(keys / 128) <= multiprocessors(target)
    most_keys = 64 if is_short or leaves_half_idle else 128
    plans = [
        AttentionBackwardPlan(name, *tile, fill=fill, slices=slices)
        for name in engines
        for tile in _TILES[name]
        for slices in (1, 2, 4)
        if tile[0] <= most_keys
    ]
    plans = [plan for plan in plans if _fits_shared(target, dtype, dims, plan)] or plans[-1:]
    excess = partial(_excess, target, dtype, dims, plain)
    plans = [plan for plan in plans if not excess(plan)] or [min(plans, key=excess)]
    if span is None or max(dims) > USUAL_DIM:
        return plans[0]

    # A tile's corners lie outside the window. Long sequences stand for all here, which keeps kernels few.
    sizes = dims, MANY, group, MANY, MANY
    forward = plan_attention(target, dtype, engine, *sizes, True, span, ragged, indexed, plain=False)
    held = ceil(forward.tile_rows / group) if forward.packed else forward.tile_rows
    most = _visited(span, held, forward.keys) * MOST_WORK / 2.5
    # Each halving of the keys doubles the adds to dQ, which only a narrow window's saving can pay for.
    plans = [plan for plan in plans if plan.keys >= (32 if span <= NARROW else 64)] or plans[:1]
    return min(plans, key=lambda plan: max(_visited(span, plan.keys, plan.rows), most))
