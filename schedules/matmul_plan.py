"""Tile sizes for a matmul, and the cost model that picks among them."""

from math import ceil
from typing import Any, NamedTuple

from tvm_tile import display, ir
from tvm_tile.engines import engine_for
from tvm_tile.engines.cpu import FEW_LINES
from tvm_tile.toolchain.archs import capability, limits

from . import cpu_plans
from .devices import multiprocessors, shared_bytes, shared_room


class MatmulPlan(NamedTuple):
    """All that changes a matmul's generated code, beside its dtypes and its operands' order."""

    engine: str
    rows: int
    columns: int
    depth: int
    warps: tuple[int, int] = (1, 1)
    stages: int = 1
    fill: int = 0
    """If not 0, K is split at run time so that about this many blocks work."""
    blocks: int | None = None
    """On wgmma, how many persistent blocks share the tiles."""
    cluster: int = 1
    """On wgmma, 2 makes pairs of blocks, one above the other, that share their loads of B."""
    across: bool = False
    """Whether a pair's blocks lie side by side instead, and share their loads of A."""
    stream: bool = False
    """With `fill`, whether only the tiles after the last whole wave of that many are split (stream-K)."""
    pingpong: bool = False
    """With `blocks`, whether a block has two sets of `warps` that take tiles in turn."""
    group_rows: int = 1024
    """Blocks sweep the columns of this many rows before moving on, which keeps those rows of A in L2."""

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """The rows and columns of the result that a cluster computes."""
        if self.across:
            return self.rows, self.columns * self.cluster
        return self.rows * self.cluster, self.columns

    def _repr_html_(self) -> str:
        return display.fields(self)


LEAST_STEPS = 4
"""A part of a split K takes at least this many steps."""
WEIGHT_DEPTH = 128
"""Quantised weights along K in one packed block, which is one step of the kernel."""

# (rows, columns, bytes of depth, warps, stages), the largest first.
_FRAGMENT_TILES = [
    (128, 128, 64, (2, 2), 4),
    (64, 64, 128, (2, 2), 4),
    (16, 128, 128, (1, 4), 4),
    (128, 16, 128, (4, 1), 4),
]
_TILES = {
    "wgmma": [(128, 256, 128, (8, 1), 4), (128, 128, 128, (8, 1), 5), (64, 128, 128, (4, 1), 6)],
    "mma": _FRAGMENT_TILES,
    "wmma": _FRAGMENT_TILES,
    "simt": [(128, 128, 64, (4, 2), 3), (64, 64, 64, (2, 2), 3), (8, 128, 128, (1, 4), 3)],
}
# float64 sums take two registers each, and those of fp8 need more for their short sums.
_MOST_SUMS = {"float64": 64 * 64, "float8_e4m3fn": 128 * 128, "float8_e5m2": 128 * 128}
# Rows of weights by columns of activations. The depth is that of a packed block.
_WEIGHT_TILES = {
    "wgmma": [(128, columns, 0, (8, 1), 6) for columns in (256, 128, 64, 32, 16)]
    + [(64, columns, 0, (4, 1), 8) for columns in (32, 16)],
    "mma": [(128, columns, 0, (4, 1), 4) for columns in (64, 32, 16)]
    + [(64, columns, 0, (4, 1), 6) for columns in (32, 16)],
    "wmma": [(64, columns, 0, (4, 1), 4) for columns in (64, 32, 16)],
    "simt": [(64, 64, 0, (4, 1), 3), (32, 32, 0, (4, 1), 3), (32, 16, 0, (4, 1), 3)],
}
# Rough rates of one SM, per clock: multiply-adds (on tensor cores, of 16-bit floats), weights unpacked,
# and bytes from L2 and from DRAM.
_PRODUCTS = {"wgmma": 2048, "mma": 1024, "wmma": 900, "simt": 64}
_UNPACKED, _L2_BYTES, _DRAM_BYTES = 48, 48, 13
_LAUNCH_CLOCKS, _TILE_CLOCKS, _LATENCY = 5000, 1000, 1500
_CLEAR_GAIN = 2
"""A fused product stays one launch unless splitting K is this many times as fast, with launches to spare."""


def few_rows(target: Any) -> tuple[int, ...]:
    """The counts of rows that are worth a plan of their own."""
    return (16, 128) if target.kind.name == "cuda" else (1, FEW_LINES)


def matmul_plans(
    target: Any, dtype: str, engine: str | None, precision: str = "full", weight_bits: int = 0
) -> list[MatmulPlan]:
    """The plans that fit the target. With no engine named, the fastest one's, and mma's for thin shapes."""
    chosen, size = engine_for(engine, target, dtype, precision), ir.itemsize(dtype)
    if chosen == "cpu":
        plans = [MatmulPlan("cpu", *tile) for tile in cpu_plans.MATMUL_TILES]
        return [plan._replace(depth=WEIGHT_DEPTH) for plan in plans] if weight_bits else plans
    limit, most, sms = limits(str(target.arch)), shared_room(target), multiprocessors(target)
    table = _WEIGHT_TILES if weight_bits else _TILES
    tiles = [(chosen, *each) for each in table[chosen]]
    if engine is None and chosen == "wgmma":
        tiles += [("mma", *each) for each in table["mma"][1:]]
    plans = []
    for name, rows, columns, depth_bytes, warps, stages in tiles:
        if rows * columns > _MOST_SUMS.get(dtype, rows * columns):
            continue
        is_alone = name == "wgmma"
        if "float8" in dtype and name == "mma" and rows * columns == _MOST_SUMS[dtype]:
            warps, is_alone = (4, 2), True
        depth = WEIGHT_DEPTH if weight_bits else depth_bytes // size
        plan = MatmulPlan(
            name, rows, columns, depth, warps, stages, blocks=sms // 2 * 2 if name == "wgmma" else None
        )
        # Two blocks on an SM hide each other's barriers. On wgmma, the producer does that.
        room = most if is_alone else min(most, limit.shared_per_sm // 2 - 1024)
        while plan.stages > 2 and matmul_shared_bytes(plan, dtype, weight_bits) > room:
            plan = plan._replace(stages=plan.stages - 1)
        if matmul_shared_bytes(plan, dtype, weight_bits) <= most:
            plans += [plan._replace(cluster=2)] if name == "wgmma" and rows == 128 and not weight_bits else []
            plans += [plan, plan._replace(fill=sms if name == "wgmma" else 2 * sms)]
    return plans


def matmul_shared_bytes(plan: MatmulPlan, dtype: str, weight_bits: int) -> int:
    name, rows, columns, depth, warps, stages = plan[:6]
    if weight_bits:
        words = rows, depth * weight_bits // 8 // ir.itemsize(dtype)
        # wmma and simt read the unpacked weights from shared memory.
        unpacked = [(rows, depth)] * (name in ("wmma", "simt"))
        return shared_bytes(name, dtype, warps, [words, (8, rows), (columns, depth)] * stages + unpacked)
    orders = [[(rows, depth), (columns, depth)], [(depth, max(rows, 16)), (depth, columns)]]
    return max(shared_bytes(name, dtype, warps, each * stages) for each in orders)


def plan_matmul(
    target: Any,
    dtype: str,
    engine: str | None,
    batch: int,
    m: int,
    n: int,
    k: int,
    precision: str = "full",
    fused: bool = False,
    weight_bits: int = 0,
) -> MatmulPlan:
    """The plan with the least estimated time for these sizes.

    `fused` says that there is a scale, a bias or an epilogue. With `weight_bits`, B is quantised, and the
    kernel computes the transpose of the result: the plan's rows run along N, and its columns along M.
    """
    plans, size = matmul_plans(target, dtype, engine, precision, weight_bits), ir.itemsize(dtype)
    m, n, left_size = (n, m, weight_bits / 8) if weight_bits else (m, n, size)
    if plans[0].engine == "cpu":
        rows, columns, depth, fill = cpu_plans.matmul_tile(dtype, batch, m, n, k)
        return MatmulPlan("cpu", rows, columns, WEIGHT_DEPTH if weight_bits else depth, fill=fill)
    sms = multiprocessors(target)

    def clocks(plan: MatmulPlan) -> float:
        tiles = batch * ceil(m / plan.rows / plan.cluster) * plan.cluster * ceil(n / plan.columns)
        steps = ceil(k / plan.depth)
        parts = max(1, min(plan.fill // max(tiles, 1), steps // LEAST_STEPS))
        rate = _PRODUCTS[plan.engine] / (2 if capability(str(target.arch)) in (75, 86, 89) else 1)
        rate *= 1 if plan.engine == "simt" else 2 / size
        loaded = min(m, plan.rows) * left_size + min(n, plan.columns) / plan.cluster * size
        computed = plan.rows * (plan.columns / rate + bool(weight_bits) / _UNPACKED)
        # Loads overlap products, but not perfectly, so of two equal plans the one that loads less wins.
        step = plan.depth * (max(computed, loaded / _L2_BYTES) + loaded / _L2_BYTES / 8)
        working = ceil(tiles * parts / sms) * (ceil(steps / parts) * step + _TILE_CLOCKS)
        # A block has only its other stages in flight, so few blocks of small tiles cannot keep DRAM busy.
        together = sms * (1 if plan.engine == "wgmma" else 2)
        working = max(
            working, ceil(tiles * parts / together) * ceil(steps / parts) * _LATENCY / (plan.stages - 1)
        )
        merging = _LAUNCH_CLOCKS + 8 * parts * batch * m * n / (sms * _L2_BYTES) if plan.fill else 0
        total = (
            max(working, batch * (m * left_size + n * size) * k / (sms * _DRAM_BYTES)) + working / 8 + merging
        )
        return (total + 2 * _LAUNCH_CLOCKS) * _CLEAR_GAIN if fused and plan.fill else total

    # Up to 32 rows of A meet each quantised weight in one pass.
    return min(plans, key=lambda plan: (weight_bits > 0 and plan.columns < min(n, 32), clocks(plan)))
