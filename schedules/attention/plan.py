"""Tile sizes for attention."""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

from tvm_tile import display, ir
from tvm_tile.engines import Unsupported, engine_for
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import cpu_plans
from tvm_tile.schedules.common.devices import shared_bytes, shared_room
from tvm_tile.schedules.common.operands import Rule
from tvm_tile.schedules.common.search import (
    Change,
    Search,
    changed,
    has_usable_warps,
    launch_changes,
    pipeline_changes,
    size_changes,
    split_changes,
)
from tvm_tile.toolchain.archs import capability

MAX_DIMS = 576, 512
"""Of a head of K and of V."""
USUAL_DIM = 256
"""Heads up to this wide fit every GPU. A dim that is not known at build time is taken to be so wide."""


def dim_rule(name: str, dim: Expr, most: int) -> Rule:
    if ir.constant(dim) is None:
        return ir.i32(dim) <= USUAL_DIM, f"a symbolic head dim is at most {USUAL_DIM}"
    return ir.i32(dim) <= most, f"the head dim of {name} is at most {most}"


class CacheForm(NamedTuple):
    """What decides the shared memory that K and V take, beside their dims."""

    shared: bool = False
    """Whether V is some of K's columns."""
    float8: bool = False


PLAIN_CACHE = CacheForm()


class AttentionPlan(NamedTuple):
    """All that changes attention's generated code, beside its dtype, its head dims and its options."""

    engine: str
    rows: int
    keys: int
    warps: tuple[int, int] = (1, 1)
    stages: int = 1
    packed: bool = False
    """Whether a tile's rows hold all the query heads that share a key head."""
    fill: int = 0
    """If not 0, the keys are split at run time so that about this many blocks work."""
    blocks: int | None = None
    """On wgmma, how many persistent blocks share the tiles."""
    cluster: int = 1
    """On wgmma, 2 gives neighbouring rows to a pair of blocks, which load K and V once for both."""
    staged: bool = False
    """Whether blocks of a mask array are loaded ahead, as K and V are. Packed rows read it directly."""
    stmatrix: bool = True
    """On wgmma, whether 16-bit results pass through shared memory by that instruction."""
    run_ahead: bool = True
    """On wgmma, whether threads that copy small pages go on to the next block before their copies land."""
    launch_dependents: bool = True
    """From sm_90 on, whether the next kernel, such as a split's merge, may start while this one runs."""

    @property
    def tile_rows(self) -> int:
        """How many rows visit the same keys."""
        return self.rows * self.cluster

    @property
    def trims(self) -> bool:
        """Whether a tile's last block ends with its keys. A GPU would compute all of it even so."""
        return self.engine == "cpu"

    def candidates(self, search: Search) -> list["AttentionPlan"]:
        problem = search.problem
        rows = problem["group"] * problem["queries"]
        dtype, engine, dims = problem["dtype"], problem["engine"], problem["dims"]
        others = attention_plans(search.target, dtype, engine, dims, rows, _cache_of(search))
        return [search.rescaled(plan) for plan in (self, *others)]

    def neighbours(self, search: Search) -> list["AttentionPlan"]:
        plans = changed(self, _changes(self, search))
        if search.multiprocessors is None:
            return plans
        dtype, dims = search.problem["dtype"], search.problem["dims"]
        return [
            plan
            for plan in plans
            if has_usable_warps(plan)
            and attention_fits(search.target, dtype, dims, plan, cache=_cache_of(search))
        ]

    def _repr_html_(self) -> str:
        return display.fields(self)


def _cache_of(search: Search) -> CacheForm:
    return CacheForm(search.problem["shared"], search.problem["float8"])


def _changes(plan: AttentionPlan, search: Search) -> Iterator[Change]:
    yield from size_changes(plan, "rows", "keys")
    if search.multiprocessors is None:
        return
    if search.problem["group"] > 1:
        yield {"packed": not plan.packed}
    if search.problem["indexed"]:
        yield {"staged": not plan.staged}
    if plan.engine == "wgmma":
        yield {"cluster": 2 if plan.cluster == 1 else 1}
        yield from ({"keys": plan.keys + more} for more in (16, 32, 48, -16) if plan.keys + more > 0)
        if search.problem["page"] % plan.keys:  # TMA loads a block that lies within one page.
            yield {"run_ahead": not plan.run_ahead}
        if not plan.fill:  # A split's partial results have 32 bits.
            yield {"stmatrix": not plan.stmatrix}
    yield from pipeline_changes(plan, "keys", search.multiprocessors)
    yield from split_changes(plan, search.multiprocessors)
    yield from launch_changes(plan, search)


def padded(dim: int, warps: int = 1) -> int:
    """The width of the tile that holds a head."""
    return max(1, ceil(dim / (16 * warps))) * 16 * warps


# (rows, keys, warps, stages), the best first.
_LONG = {
    "wgmma": [
        (128, 128, (8, 1), 2),
        (192, 128, (12, 1), 3),
        (128, 96, (8, 1), 2),
        (128, 64, (8, 1), 2),
        (128, 32, (8, 1), 3),
    ],
    "mma": [
        (128, 64, (4, 1), 2),
        (128, 64, (8, 1), 2),
        (128, 32, (8, 1), 2),
        (64, 64, (4, 1), 2),
        (64, 32, (4, 1), 2),
        (64, 16, (4, 1), 2),
    ],
    "wmma": [
        (128, 64, (4, 1), 2),
        (128, 32, (4, 1), 2),
        (128, 64, (8, 1), 2),
        (64, 32, (4, 1), 2),
        (64, 16, (4, 1), 2),
        (32, 16, (2, 1), 2),
        (32, 16, (2, 1), 1),
    ],
    "simt": [(64, 32, (8, 1), 2), (32, 16, (4, 1), 2), (16, 16, (2, 1), 1), (8, 16, (1, 1), 1)],
}
_FEW_ROWS = [
    (16, 64, (1, 4), 3),
    (16, 64, (1, 4), 2),
    (32, 64, (2, 2), 2),
    (64, 64, (4, 1), 2),
    (64, 32, (4, 1), 2),
    (16, 32, (1, 2), 2),
    (32, 16, (2, 1), 2),
    (64, 16, (4, 1), 2),
]
_SHORT = {
    "wgmma": [(64, 64, (4, 1), 2)],
    "mma": _FEW_ROWS,
    "wmma": _FEW_ROWS,
    "simt": [(8, 64, (1, 4), 2), (8, 32, (1, 2), 2), (8, 32, (1, 2), 1)],
}
# Warps share a wide result's columns. These also serve when float8 leaves no room for the usual tiles.
_WIDE_ON_WARPS = [
    (64, 32, (4, 2), 2),
    (32, 64, (2, 4), 2),
    (32, 32, (2, 2), 2),
    (64, 32, (4, 2), 1),
    (16, 32, (1, 2), 2),
    (32, 32, (2, 2), 1),
    (16, 32, (1, 2), 1),
]
_WIDE = {
    "wgmma": [(64, 64, (4, 2), 2), (64, 32, (4, 2), 3), (64, 32, (4, 2), 2), (64, 32, (4, 2), 1)],
    "mma": _WIDE_ON_WARPS,
    "wmma": _WIDE_ON_WARPS,
    "simt": [(8, 32, (1, 2), 1)],
}
_REGISTERS = {"wgmma": 200, "mma": 176, "wmma": 168, "simt": 160}
"""How many a thread's scores and output may take before the compiler spills."""


def _loaded_widths(dims: tuple[int, int], plan: AttentionPlan, cache: CacheForm) -> list[int]:
    depth, width = padded(dims[0]), padded(dims[1], plan.warps[1])
    return [max(depth, width)] if cache.shared else [depth, width]


def attention_shared_bytes(
    dtype: str,
    dims: tuple[int, int],
    plan: AttentionPlan,
    mask_bytes: int = 0,
    cache: CacheForm = PLAIN_CACHE,
) -> int:
    depth, width = padded(dims[0]), padded(dims[1], plan.warps[1])
    loaded = _loaded_widths(dims, plan, cache)
    operands = [(plan.rows, depth)]
    if cache.float8:  # Its stages hold bytes, and one step at a time is widened.
        operands += [(plan.keys, padded(each, 2) // ir.itemsize(dtype)) for each in loaded] * plan.stages
        operands += [(plan.keys, depth), (plan.keys, width)]
    else:
        operands += [(plan.keys, each) for each in loaded] * plan.stages
    if plan.engine in ("wmma", "simt") or plan.warps[1] > 1:
        operands.append((plan.rows, plan.keys))
    staging = (0, 0) if plan.engine == "wgmma" else plan.warps  # Its stores make do with what is left.
    masks = plan.stages * plan.rows * plan.keys * mask_bytes if plan.staged and not plan.packed else 0
    return shared_bytes(plan.engine, dtype, staging, operands) + masks


def attention_fits(
    target: Any,
    dtype: str,
    dims: tuple[int, int],
    plan: AttentionPlan,
    mask_bytes: int = 0,
    cache: CacheForm = PLAIN_CACHE,
) -> bool:
    words = plan.rows * (padded(dims[1], plan.warps[1]) + 1.5 * plan.keys) * max(4, ir.itemsize(dtype)) / 4
    if plan.stages > 1 and capability(str(target.arch)) < 80:  # The next stage waits in registers.
        itemsize = 1 if cache.float8 else ir.itemsize(dtype)
        words += plan.keys * sum(_loaded_widths(dims, plan, cache)) * itemsize / 4
    return (
        attention_shared_bytes(dtype, dims, plan, mask_bytes, cache) <= shared_room(target)
        and words / (32 * plan.warps[0] * plan.warps[1]) <= _REGISTERS[plan.engine]
    )


def attention_plans(
    target: Any,
    dtype: str,
    engine: str | None,
    dims: tuple[int, int],
    rows: int,
    cache: CacheForm = PLAIN_CACHE,
) -> list[AttentionPlan]:
    """The plans that fit the target, the best first. `rows` counts the queries of all heads in a group."""
    chosen = engine_for(engine, target, dtype)
    if chosen == "cpu":
        return [
            AttentionPlan("cpu", *tile, packed=packed) for tile, packed in cpu_plans.attention_tiles(rows)
        ]
    # A few queries cannot fill wgmma's 64 rows, and are bound by memory on any engine.
    short = "mma" if engine is None and chosen == "wgmma" and rows <= 32 else chosen
    plans = [AttentionPlan(short, *each, packed=True) for each in _SHORT[short] if rows <= each[0]]
    plans += [AttentionPlan(chosen, *each) for each in _LONG[chosen]]
    if max(dims) <= USUAL_DIM and not cache.float8:
        return [plan for plan in plans if attention_fits(target, dtype, dims, plan, cache=cache)] or plans[
            -1:
        ]
    plans += [AttentionPlan(chosen, *each) for each in _WIDE[chosen]]
    fitting = [plan for plan in plans if attention_fits(target, dtype, dims, plan, cache=cache)]
    if not fitting:
        raise Unsupported(
            f"on {chosen}, {dtype} attention with head dims of {dims[0]} and {dims[1]} needs more than the "
            f"{shared_room(target)} bytes of shared memory that a block may count on with {target.arch}"
        )
    return sorted(fitting, key=lambda plan: plan.rows >= 2 * max(rows, 16))  # Half-empty tiles come last.
