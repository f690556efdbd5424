"""Choose attention's plan: the tile, the packing and the split for which a model gives the least time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from math import gcd
from typing import Any

from tvm_tile import ir
from tvm_tile.engines.addressing import INTERLEAVED
from tvm_tile.schedules.common import cpu_plans
from tvm_tile.schedules.common.devices import multiprocessors
from tvm_tile.schedules.common.search import Added
from tvm_tile.schedules.common.waste import settle_tie
from tvm_tile.toolchain.archs import capability, limits

from .cost import Workload
from .plan import USUAL_DIM, AttentionPlan, CacheForm, attention_fits, attention_plans, attention_shared_bytes

NARROW = 384
"""If a row keeps up to this many keys, a large tile's corners beyond them can cost more than it saves."""
WORTH_SPLITTING = 384
"""Fewer keys take less time than a merge."""


def _smaller(plans: list[AttentionPlan], rows: int, keys: int) -> AttentionPlan:
    """The best plan with at most these rows and keys, or else the best."""
    return next((plan for plan in plans if plan.rows <= rows and plan.keys <= keys), plans[0])


def _for_warps(
    plans: list[AttentionPlan], target: Any, dtype: str, dims: tuple[int, int], is_crowded: bool
) -> list[AttentionPlan]:
    """The plans of mma or wmma, the best first. If `is_crowded`, options leave a warp room for 16 rows."""
    if is_crowded:
        plans = [plan for plan in plans if plan.rows <= 16 * plan.warps[0]] or plans
    half = limits(str(target.arch)).shared_per_sm // 2 - 1024

    def runs_beside_another(plan: AttentionPlan) -> bool:
        """Another block's products then fill the waits of wmma's bounces."""
        is_large = plan.rows >= 64 and plan.keys >= 32
        return plan.engine == "wmma" and is_large and attention_shared_bytes(dtype, dims, plan) <= half

    return sorted(plans, key=runs_beside_another, reverse=True)


def _wgmma_plans(
    work: Workload,
    fits: Callable[[AttentionPlan], bool],
    indexed: bool,
    looks_up: bool,
    page: int,
    plain: bool,
    staged: bool,
    capped: bool,
) -> Iterator[AttentionPlan]:
    """The plans worth weighing. They are few, since each is a kernel to compile as the lengths change."""
    most_keys = 128
    is_fitted = work.span is not None and not (page or indexed)
    if work.dims[1] > 192 and not plain and (work.ragged or not is_fitted):
        most_keys = 32  # With 64 keys, the tiles leave registers for no more than a window.
    elif looks_up or (indexed and not (staged or work.ragged)) or page % 128 == 64:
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
    widths = (128, 112, 96, 80, 64, 32) if is_fitted else (128, 64, 32) if page else (128, 96, 64, 32)
    # Three warpgroups have no register to spare for a function or a cap, or for threads that copy.
    is_light = plain and not capped and all(dim <= 64 and dim % 8 == 0 for dim in work.dims)
    plans = tiles(128, widths) + (tiles(192, widths) if is_light else [])
    if not is_fitted:
        is_short = work.causal and work.keys <= NARROW
        plans = [plan for plan in plans if plan.keys == plans[0].keys or (is_short and plan.keys == 64)]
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
    mask_bytes: Added[int] = 0,
    capped: Added[bool] = False,
    shared: Added[bool] = False,
    float8: Added[bool] = False,
    looks_up: Added[bool] = False,
) -> AttentionPlan:
    """The plan for these sizes. `kv_heads` counts those of the whole batch.

    `span` is the most keys that a window keeps. `ragged` says that tiles' work depends on data, and `indexed`
    that each score reads an array, which takes registers. `page` is the page size of a paged cache.
    `plain` says that only `causal` drops keys, and that no function changes the scores. `mask_bytes` is the
    size of a mask's entries, if its rows are whole vectors. `capped` says that there is a softcap.
    `shared` says that V is some of K's columns, and `float8` that both are of such a dtype. `looks_up` says
    that score_mod or dropout makes a call `indexed`, and so in every block.
    """
    cache = CacheForm(shared, float8)
    plans = attention_plans(target, dtype, engine, dims, group * queries, cache)
    first = plans[0]
    if first.engine == "cpu":
        if not (causal or span or ragged) and cpu_plans.suits_large_tiles(kv_heads * group, queries):
            first = first._replace(rows=2 * first.rows, keys=2 * first.keys)
        if page and page % 64 == 0:  # A block within one page is found once, and not for each key.
            first = first._replace(keys=gcd(first.keys, page))
        # Packed rows are gathered, which slows short sequences for nothing if no heads share keys.
        fill = cpu_plans.attention_fill(kv_heads, group * queries, span or keys)
        return first._replace(packed=first.packed and group > 1, fill=fill)
    sms, is_decoding = multiprocessors(target), first.packed and first.engine != "wgmma"
    is_uneven = ragged or (is_decoding and page > 0)
    itemsize = 1 if float8 else ir.itemsize(dtype)
    work = Workload(itemsize, dims, kv_heads, max(group, 1), queries, keys, causal, span, is_uneven)

    def fits(plan: AttentionPlan) -> bool:
        return attention_fits(target, dtype, dims, plan, mask_bytes, cache)

    if first.engine == "wgmma" and max(dims) > USUAL_DIM:
        options, fill = [first._replace(packed=first.packed or work.gains_by_packing(first))], sms
    elif first.engine == "wgmma":
        options = list(_wgmma_plans(work, fits, indexed, looks_up, page, plain, mask_bytes > 0, capped)) or [
            first
        ]
        if dims[1] <= 192:  # Wider results leave no registers for the next tile.
            options = [plan._replace(blocks=sms) for plan in options]
        fill = sms
    else:
        if not first.packed:
            is_crowded = ragged if first.engine == "wmma" else capped and dims[1] > 64
            plans = _for_warps(plans, target, dtype, dims, indexed or is_crowded)
            first = plans[0]
        if span is not None and span <= NARROW:
            first = _smaller(plans, 64, 64)
        options = [first._replace(packed=first.packed or work.gains_by_packing(first))]
        # On Hopper one block with wide heads has enough loads in flight to use its SM's share of DRAM.
        is_one_enough = is_decoding and capability(str(target.arch)) >= 90 and work.columns >= 256
        fill = sms if is_one_enough else 2 * sms
    if is_decoding and ragged and sms / 4 <= kv_heads <= 4 * sms and work.steps(first)[1] >= 32:
        return first._replace(fill=8 * sms)  # Small parts even out sequences of any lengths.
    splittable = [plan for plan in options if plan.cluster == 1] if keys >= WORTH_SPLITTING else []
    time = partial(work.time, sms)
    options = sorted([*options, *(plan._replace(fill=fill) for plan in splittable)], key=time)
    # Parts that are cut for waves of another size may come out more even.
    recut = (plan._replace(fill=each) for plan in splittable for each in (sms, 2 * sms) if each != fill)
    return settle_tie(options[0], chain(options, recut), time, partial(work.wastes, sms))
