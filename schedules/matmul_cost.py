"""How long a matmul's plan takes on a GPU, by a model whose rates were fitted to timings of an H100."""

from math import ceil, hypot
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .matmul_plan import MatmulPlan

LEAST_STEPS = 4
"""A part of a split K takes at least this many steps."""


class Problem(NamedTuple):
    """A product as a kernel sees it: its rows are those of the left operand, which may be B's transpose."""

    batch: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    weight_bits: int = 0
    """If not 0, the left operand is quantised."""
    finishing: float = 0
    """What a result costs beyond a plain store, in units of a bias and GELU."""

    @property
    def left_itemsize(self) -> float:
        return self.weight_bits / 8 or self.itemsize


class Card(NamedTuple):
    multiprocessors: int
    resident: int
    """How many of the plan's blocks one of them holds."""
    slowness: float = 1
    """The time that its tensor cores take, over that of an H100's on the same engine."""


class EngineRates(NamedTuple):
    """Microseconds. Work counts millions of 16-bit multiply-adds, and data counts megabytes."""

    work: float
    loading: float
    """For data that is written to shared memory."""
    reading: float
    """For data that products read from there."""
    unpacking: float
    """For each million quantised weights."""
    few_warps: float
    """With this many warps on a multiprocessor, unpacking runs at half its speed."""
    step: float
    """What a block adds to each step, in barriers and waits."""
    latency: float
    launch: float
    tile: float
    storing: float
    """For each million results."""


class Rates(NamedTuple):
    """Microseconds. Data counts megabytes for each multiprocessor."""

    engines: dict[str, EngineRates]
    power: float
    """For work on all multiprocessors, whose clocks then fall."""
    l2: float
    dram: float
    merge: float
    partial_sums: float
    finishing: float
    """For each million results with a scale, a bias or an epilogue."""
    pingpong: float
    """How many times as long an epilogue takes in ping-pong."""
    unshared: float
    zeros: float
    cluster: float
    sharpness: float
    """Limits that are nearly equal add a little to each other. The higher this is, the less."""


_WGMMA = EngineRates(
    work=0.256,
    loading=7.6,
    reading=5.79,
    unpacking=22.9,
    few_warps=0.155,
    step=0.00171,
    latency=1.22,
    launch=1.92,
    tile=0.343,
    storing=21.9,
)
_MMA = EngineRates(
    work=0.768,
    loading=11.4,
    reading=1.77,
    unpacking=12.9,
    few_warps=0.437,
    step=0.0471,
    latency=0.704,
    launch=1.52,
    tile=1.03,
    storing=1.68,
)
RATES = Rates(
    {
        "wgmma": _WGMMA,
        "mma": _MMA,
        "wmma": _MMA._replace(work=1.1 * _MMA.work),
        "simt": _MMA._replace(work=5 * _MMA.work),
    },
    power=0.231,
    l2=8.64,
    dram=42.6,
    merge=1.3,
    partial_sums=92.0,
    finishing=53.0,
    pingpong=2.34,
    unshared=0.0283,
    zeros=163.0,
    cluster=0.139,
    sharpness=3.01,
)


class Division(NamedTuple):
    """How a plan deals out a problem. A job is a tile, or a part of one."""

    tiles: int
    steps: int
    """Those of one whole tile."""
    rounds: int
    """The jobs of the busiest multiprocessor."""
    longest: int
    """Its steps."""
    partial_sums: int


def divide(plan: "MatmulPlan", problem: Problem, multiprocessors: int) -> Division:
    rows, columns = plan.cluster_shape
    tiles = problem.batch * ceil(problem.rows / rows) * ceil(problem.columns / columns) * plan.cluster
    tiles, steps = max(tiles, 1), max(ceil(problem.depth / plan.depth), 1)
    if not (plan.fill and plan.stream):
        parts = max(1, min(plan.fill // tiles, steps // LEAST_STEPS))
        rounds = ceil(tiles * parts / multiprocessors)
        partial_sums = parts * problem.batch * problem.rows * problem.columns if plan.fill else 0
        return Division(tiles, steps, rounds, rounds * ceil(steps / parts), partial_sums)
    left_over = tiles % plan.fill
    run = max(ceil(left_over * steps / plan.fill), min(LEAST_STEPS, steps))
    workers = ceil(left_over * steps / run)
    whole, last = ceil((tiles - left_over) / multiprocessors), ceil(workers / multiprocessors)
    partial_sums = (workers + left_over) * plan.rows * plan.columns
    return Division(tiles, steps, whole + last, whole * steps + last * run, partial_sums)


def microseconds(plan: "MatmulPlan", problem: Problem, card: Card, rates: Rates = RATES) -> float:
    """The time of a call among others on one stream."""
    own, sms, size = rates.engines[plan.engine], card.multiprocessors, problem.itemsize
    tiles, steps, rounds, longest, partial_sums = divide(plan, problem, sms)
    in_turn = ceil(rounds / card.resident)
    step = _step(plan, problem, card, rounds / in_turn, rates)

    finishing = own.storing + rates.finishing * (0 if plan.fill else problem.finishing)
    epilogue = own.tile + plan.rows * plan.columns / 1e6 * finishing
    if plan.pingpong:  # One consumer has the whole tile to store, but the other's main loop hides that.
        epilogue *= rates.pingpong
        busiest = _slowest(rates.sharpness, longest * step, (rounds - 1) * epilogue / 2)
    else:
        busiest = longest * step + (in_turn - 1) * epilogue

    rows, columns = min(plan.cluster_shape[0], problem.rows), min(plan.cluster_shape[1], problem.columns)
    loaded = tiles / plan.cluster * steps * plan.depth * (rows * problem.left_itemsize + columns * size)
    results = problem.batch * problem.rows * problem.columns
    operands = problem.batch * problem.depth * (problem.rows * problem.left_itemsize + problem.columns * size)
    power = results * problem.depth * size / 2 * card.slowness * rates.power
    # The workers of stream-K are at different depths, so they find little of each other's data in L2.
    unshared = loaded * (longest % steps if plan.stream else 0) / longest * rates.unshared
    dram = (operands + results * size + unshared) * rates.dram
    whole_card = power, loaded * rates.l2, dram, _zeros(plan, problem, rounds) * rates.zeros
    main = _slowest(rates.sharpness, busiest, *(each / 1e6 / sms for each in whole_card))

    merging = rates.merge + 4 * partial_sums / 1e6 * rates.partial_sums / sms if partial_sums else 0
    return own.launch + rates.cluster * (plan.cluster > 1) + main + epilogue + merging


def _step(plan: "MatmulPlan", problem: Problem, card: Card, together: float, rates: Rates) -> float:
    """A multiprocessor's time for one step of one block, while it runs `together` blocks."""
    own, depth, size = rates.engines[plan.engine], plan.depth / 1e6, problem.itemsize
    multiplying = plan.rows * plan.columns * depth * size / 2 * card.slowness * own.work
    unpacking = plan.rows * depth * own.unpacking * bool(problem.weight_bits)
    warps = plan.warps[0] * plan.warps[1] * together
    computing = hypot(multiplying, unpacking * (1 + own.few_warps / warps)) + own.step / together

    left, right = plan.rows * depth * problem.left_itemsize, plan.columns * depth * size
    readers = plan.rows / 64 if plan.engine == "wgmma" else plan.warps[0]
    reading = (left * plan.warps[1] + right * readers) * own.reading
    waiting = own.latency / max(plan.stages - 1, 1) / together
    return max(computing, reading, (left + right) * own.loading, waiting)


def _zeros(plan: "MatmulPlan", problem: Problem, rounds: int) -> float:
    """The bytes that TMA fills in for rows outside an operand, which it is slow to do."""
    if plan.engine != "wgmma":
        return 0
    height, width = plan.cluster_shape
    left = -problem.rows % height * ceil(problem.columns / width) * problem.left_itemsize
    right = -problem.columns % width * ceil(problem.rows / height) * problem.itemsize
    # A slot keeps its zeros from one step to the next, except in the operand that a pair shares.
    shared = 0 if plan.cluster == 1 else left if plan.across else right
    first_steps = min(problem.depth, plan.stages * plan.depth) if rounds > 1 else 0
    return problem.batch * (shared * problem.depth + (left + right - shared) * first_steps)


def _slowest(sharpness: float, *limits: float) -> float:
    return float(sum(each**sharpness for each in limits) ** (1 / sharpness))
