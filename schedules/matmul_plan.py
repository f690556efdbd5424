"""The plans that a matmul may take, and the choice among them."""

from collections import defaultdict
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

from tvm_tile import display, ir
from tvm_tile.engines import engine_for
from tvm_tile.engines.cpu.operand_layouts import FEW_LINES, SOME_LINES
from tvm_tile.toolchain.archs import capability, limits

from .common import cpu_plans
from .common.devices import multiprocessors, shared_bytes, shared_room
from .common.search import Added, Search, changed, has_usable_warps
from .matmul.cost import Card, Problem, rank
from .matmul.neighbours import changes
from .matmul.tile_shapes import HOPPER_THIN_TILES, MOST_SUMS, TILES, WEIGHT_TILES, Tile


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
    transposed: bool = False
    """Whether it computes the transpose of the result, with its rows along N and its columns along M."""
    stmatrix: bool = True
    """On wgmma, whether 16-bit results pass through shared memory by that instruction."""
    unpack_ahead: bool = False
    """On wgmma, whether half of a step's quantised weights are unpacked while the others are multiplied."""
    launch_dependents: bool = True
    """From sm_90 on, whether the next kernel, such as a split's merge, may start while this one runs."""

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """The rows and columns of the result that a cluster computes."""
        if self.across:
            return self.rows, self.columns * self.cluster
        return self.rows * self.cluster, self.columns

    @property
    def sums_per_thread(self) -> int:
        return self.rows * self.columns // (32 * self.warps[0] * self.warps[1])

    def candidates(self, search: Search) -> list["MatmulPlan"]:
        problem = search.problem
        if search.multiprocessors is None:
            others = matmul_plans(
                search.target, problem["dtype"], self.engine, weight_bits=problem["weight_bits"]
            )
        else:
            others = ranked_plans(search.target, **problem)[:_FIRST_TRIED]
        return [search.rescaled(plan) for plan in (self, *others)]

    def neighbours(self, search: Search) -> list["MatmulPlan"]:
        plans = changed(self, changes(self, search))
        return plans if search.multiprocessors is None else [plan for plan in plans if _fits(plan, search)]

    def _repr_html_(self) -> str:
        return display.fields(self)


WEIGHT_DEPTH = 128
"""Quantised weights along K in one packed block, which is one step of the kernel."""
_MOST_RESIDENT = 4
"""More blocks than this on a multiprocessor hide nothing further."""
_OTHER_REGISTERS = 64
"""About how many a thread needs beside its sums."""
_MOST_SUMS_PER_THREAD = 192
_MOST_COLUMNS_OF_TWO_VECTORS = 224
_MOST_JOINED_SUMS = 112
"""In a transposed tile, whose every column has addresses of its own in the result and in a residual."""
_FIRST_TRIED = 12
"""How many plans the tuner takes from the cost model, before it looks at neighbours."""


def _fits(plan: MatmulPlan, search: Search) -> bool:
    """A winner serves operands in any order and with any option, so it must fit the worst of them."""
    if not has_usable_warps(plan):
        return False
    if plan.pingpong and not (plan.blocks and plan.warps == (4, 1)):
        return False
    needed = matmul_shared_bytes(plan, search.problem["dtype"], search.problem["weight_bits"])
    return needed <= shared_room(search.target) and plan.sums_per_thread <= _MOST_SUMS_PER_THREAD


def few_rows(target: Any) -> tuple[int, ...]:
    """The counts of rows that are worth a plan of their own."""
    return (16, 128) if target.kind.name == "cuda" else (1, FEW_LINES, SOME_LINES)


def matmul_plans(
    target: Any, dtype: str, engine: str | None, precision: str = "full", weight_bits: int = 0
) -> list[MatmulPlan]:
    """The plans that fit the target. With no engine named, the fastest one's, and mma's for thin shapes."""
    chosen = engine_for(engine, target, dtype, precision)
    if chosen == "cpu":
        plans = [MatmulPlan("cpu", *tile) for tile in cpu_plans.matmul_tiles(dtype)]
        return [plan._replace(depth=WEIGHT_DEPTH) for plan in plans] if weight_bits else plans
    table = WEIGHT_TILES if weight_bits else TILES
    tiles = [(chosen, each) for each in table[chosen]]
    if engine is None and chosen == "wgmma" and not weight_bits:
        tiles += [("mma", each) for each in HOPPER_THIN_TILES]
    arch, room, sms = str(target.arch), shared_room(target), multiprocessors(target)
    return [
        plan for name, tile in tiles for plan in _plans_of(name, tile, dtype, weight_bits, arch, room, sms)
    ]


@lru_cache(maxsize=4096)
def _plans_of(
    engine: str, tile: Tile, dtype: str, weight_bits: int, arch: str, most: int, sms: int
) -> list[MatmulPlan]:
    """A tile's plans, with as many stages as fit `most` bytes of shared memory."""
    rows, columns, depth_bytes, warps, stages, ways = tile
    sums = rows * columns * (2 if "pingpong" in ways else 1)
    if sums > MOST_SUMS.get(dtype, inf):
        return []
    if weight_bits == 8 and (rows, columns) == (256, 128):  # So many words would spill.
        return []
    # Two blocks on an SM hide each other's barriers. On wgmma, the producer does that.
    is_alone = engine == "wgmma" and not (weight_bits and rows * columns <= 64 * 32)
    if "float8" in dtype and engine == "mma" and rows * columns == 128 * 128:
        warps, is_alone = (4, 2), True
    depth = WEIGHT_DEPTH if weight_bits else depth_bytes // ir.itemsize(dtype)
    blocks = sms // 2 * 2 if engine == "wgmma" and is_alone else None
    plan = MatmulPlan(engine, rows, columns, depth, warps, stages, blocks=blocks, pingpong="pingpong" in ways)
    room = most if is_alone else min(most, limits(arch).shared_per_sm // 2 - 1024)
    while plan.stages > 2 and matmul_shared_bytes(plan, dtype, weight_bits) > room:
        plan = plan._replace(stages=plan.stages - 1)
    if matmul_shared_bytes(plan, dtype, weight_bits) > most:
        return []
    resident = card_for(plan, dtype, weight_bits, arch, sms).resident

    def fill_of(way: str) -> int:
        if "stream" in way:  # Fewer workers leave fewer partial sums.
            return blocks or sms
        return (blocks or sms * resident) if "split" in way else 0

    return [
        plan._replace(
            cluster=2 if "pairs" in way else 1,
            fill=fill_of(way),
            stream="stream" in way,
            transposed="transposed" in way,
        )
        for way in ways.split()
        # Other types are fast only along K, and B is then the operand that would have to be turned.
        if "transposed" not in way or ir.itemsize(dtype) == 2
    ]


def matmul_shared_bytes(plan: MatmulPlan, dtype: str, weight_bits: int) -> int:
    rows, columns, depth = plan.rows, plan.columns, plan.depth
    if weight_bits:
        words, scales = (rows, depth * weight_bits // 8 // ir.itemsize(dtype)), (8, rows)
        tiles = [words, scales, (columns, depth)] * plan.stages
        if plan.engine in ("wmma", "simt"):  # They read the unpacked weights from shared memory.
            tiles.append((rows, depth))
        return shared_bytes(plan.engine, dtype, plan.warps, tiles)
    depth_last = [(rows, depth), (columns, depth)]
    depth_first = [(depth, max(rows, 16)), (depth, columns)]
    warps = plan.warps[0] * (2 if plan.pingpong else 1), plan.warps[1]
    return max(
        shared_bytes(plan.engine, dtype, warps, each * plan.stages) for each in (depth_last, depth_first)
    )


@lru_cache(maxsize=4096)
def card_for(plan: MatmulPlan, dtype: str, weight_bits: int, arch: str, sms: int) -> Card:
    """What the cost model needs to know of a card that runs this plan."""
    threads, limit = 32 * plan.warps[0] * plan.warps[1], limits(arch)
    registers = min(plan.sums_per_thread + _OTHER_REGISTERS, limit.registers_per_thread)
    if plan.engine == "wgmma":
        threads += 32  # The producer's warp.
    fitting = limit.resident_blocks(threads, registers, matmul_shared_bytes(plan, dtype, weight_bits))
    resident = 1 if plan.blocks else max(1, min(fitting, _MOST_RESIDENT))
    return Card(sms, resident, slowness=2 if capability(arch) in (75, 86, 89) else 1)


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
    crowded: Added[bool] = False,
    two_vectors: Added[bool] = False,
    gathered: Added[bool] = False,
    joined_bytes: Added[int] = 0,
    depth_last: Added[bool] = False,
) -> MatmulPlan:
    """The plan with the least estimated time for these sizes.

    `fused` says that there is a scale, a bias or an epilogue. With `weight_bits`, B is quantised, and the
    kernel computes the transpose of the result: the plan's rows run along N, and its columns along M.
    `crowded` says that the epilogue, or the weights' scales, need more registers than large tiles leave.
    `two_vectors` says that it reads two values for each column, such as a scale and a bias, and `gathered`
    that threads work out where each element of an operand lies. If the epilogue reads a matrix, such as a
    residual, `joined_bytes` is the size of an element of the result. `depth_last` says that B is contiguous
    along K, as a linear layer's weight is.
    """
    if engine_for(engine, target, dtype, precision) != "cpu":
        options = precision, fused, weight_bits, crowded, two_vectors, gathered, joined_bytes, depth_last
        return ranked_plans(target, dtype, engine, batch, m, n, k, *options)[0]
    if weight_bits:
        rows, columns, fill = cpu_plans.quantized_tile(batch, m, n, k, precision)
        return MatmulPlan("cpu", rows, columns, WEIGHT_DEPTH, fill=fill)
    transposed = cpu_plans.is_streamed(dtype, n, m, k)  # Then A is the operand to read only once.
    if transposed:
        m, n = n, m
    rows, columns, depth, fill = cpu_plans.matmul_tile(dtype, batch, m, n, k)
    return MatmulPlan("cpu", rows, columns, depth, fill=fill, transposed=transposed)


def ranked_plans(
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
    crowded: Added[bool] = False,
    two_vectors: Added[bool] = False,
    gathered: Added[bool] = False,
    joined_bytes: Added[int] = 0,
    depth_last: Added[bool] = False,
) -> list[MatmulPlan]:
    """A GPU's plans for `plan_matmul`'s arguments, the fastest first by the cost model."""
    problem = Problem(batch, m, n, k, ir.itemsize(dtype), weight_bits, fused)
    arch, sms = str(target.arch), multiprocessors(target)
    plans = matmul_plans(target, dtype, engine, precision, weight_bits)
    if crowded or gathered:  # A producer that gathers takes its registers from the consumers.
        plans = [plan for plan in plans if _leaves_registers(plan, weight_bits)]
    if two_vectors:
        plans = [plan for plan in plans if plan.columns <= _MOST_COLUMNS_OF_TWO_VECTORS]
    if joined_bytes:
        most = _MOST_JOINED_SUMS if joined_bytes <= 2 else _MOST_JOINED_SUMS // 2
        plans = [plan for plan in plans if plan.sums_per_thread <= most or not problem.is_transposed(plan)]
    plans = [_with_more_warps(plan) if _is_full(plan, crowded, gathered) else plan for plan in plans]
    if not (depth_last or weight_bits):
        plans = [plan for plan in plans if not _has_narrow_panels(plan)]
    cards = {plan: card_for(plan, dtype, weight_bits, arch, sms) for plan in _suited_to_m(plans, problem)}
    return rank(cards, problem)


def _has_narrow_panels(plan: MatmulPlan) -> bool:
    """Whether TMA would load a B that is contiguous along N in runs of only 16 columns."""
    return plan.engine == "wgmma" and not plan.transposed and plan.columns % 32 != 0


def _leaves_registers(plan: MatmulPlan, weight_bits: int) -> bool:
    if plan.warps[0] * plan.warps[1] > 8:  # Each thread then has fewer.
        return plan.sums_per_thread <= 64
    return plan.sums_per_thread <= (96 if weight_bits == 8 else 128)


def _is_full(plan: MatmulPlan, crowded: bool, gathered: bool) -> bool:
    """Without a producer, addresses share a thread's registers with its sums. wmma's fragments take more."""
    if plan.sums_per_thread < 128:
        return False
    if plan.engine == "wmma":
        return crowded or gathered
    return plan.engine == "mma" and gathered and plan.fill > 0


def _with_more_warps(plan: MatmulPlan) -> MatmulPlan:
    return plan._replace(warps=(2 * plan.warps[0], plan.warps[1]))


def _suited_to_m(plans: list[MatmulPlan], problem: Problem) -> list[MatmulPlan]:
    """Without tiles twice as long along M as one of their engine's that holds all of it."""
    lengths = {plan: plan.columns if problem.is_transposed(plan) else plan.rows for plan in plans}
    enough: dict[str, float] = defaultdict(lambda: inf)
    for plan, length in lengths.items():
        if length >= problem.m:
            enough[plan.engine] = min(enough[plan.engine], length)
    # Up to 32 rows of A meet each quantised weight in one pass, if shared memory holds such a tile.
    least = min(problem.m, 32, max(lengths.values(), default=0)) if problem.weight_bits else 0
    return [plan for plan, length in lengths.items() if least <= length < 2 * enough[plan.engine]]
