"""How long a matmul's plan takes on a GPU, by a model whose rates were fitted to timings of an H100."""

from collections.abc import Mapping
from math import ceil, hypot
from typing import TYPE_CHECKING, NamedTuple

from tvm_tile.schedules.common.waste import LEAST_BUSY, is_wasteful, settle_tie

if TYPE_CHECKING:
    from tvm_tile.schedules.matmul_plan import MatmulPlan

LEAST_STEPS = 4
"""A part of a split K takes at least this many steps."""


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    itemsize: int
    weight_bits: int = 0
    """If not 0, B is quantised."""
    fused: bool = False

    @property
    def array_bytes(self) -> float:
        """Those of A, B and the result."""
        b = self.k * self.n * (self.weight_bits / 8 or self.itemsize)
        return self.batch * (self.m * (self.k + self.n) * self.itemsize + b)

    def is_transposed(self, plan: "MatmulPlan") -> bool:
        """Whether the plan's rows run along N, and its columns along M."""
        return plan.transposed or self.weight_bits > 0

    def sides(self, plan: "MatmulPlan") -> tuple[int, int]:
        """The lengths along the plan's rows and along its columns."""
        return (self.n, self.m) if self.is_transposed(plan) else (self.m, self.n)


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
    fused: float
    """For each million results with a scale, a bias or an epilogue."""
    pingpong: float
    """How many times as long an epilogue takes in ping-pong."""
    unshared: float
    """The share of stream-K's loads that miss L2, because its workers are at different depths."""
    zeros: float
    """For data that TMA fills in outside an array."""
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
    reading=4.2,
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
    fused=53.0,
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
    (rows, columns), (height, width) = problem.sides(plan), plan.cluster_shape
    tiles = problem.batch * ceil(rows / height) * ceil(columns / width) * plan.cluster or 1
    steps = ceil(problem.k / plan.depth) or 1
    if not plan.fill:
        rounds = ceil(tiles / multiprocessors)
        return Division(tiles, steps, rounds, rounds * steps, 0)
    if not plan.stream:
        parts = min(plan.fill // tiles, steps // LEAST_STEPS) or 1
        rounds, partial_sums = ceil(tiles * parts / multiprocessors), parts * problem.batch * rows * columns
        return Division(tiles, steps, rounds, rounds * ceil(steps / parts), partial_sums)
    left_over = tiles % plan.fill
    run = max(ceil(left_over * steps / plan.fill), min(LEAST_STEPS, steps))
    workers = ceil(left_over * steps / run)
    whole, last = ceil((tiles - left_over) / multiprocessors), ceil(workers / multiprocessors)
    partial_sums = (workers + left_over) * plan.rows * plan.columns
    return Division(tiles, steps, whole + last, whole * steps + last * run, partial_sums)


def microseconds(plan: "MatmulPlan", problem: Problem, card: Card, rates: Rates = RATES) -> float:
    """The time of a call among others on one stream."""
    return _microseconds(plan, problem, card, divide(plan, problem, card.multiprocessors), rates)


class _Estimate(NamedTuple):
    time: float
    handicap: float
    """A factor near 1, by which the less wasteful of two close plans comes first."""
    wastes: bool


def rank(cards: Mapping["MatmulPlan", Card], problem: Problem) -> list["MatmulPlan"]:
    """The plans, each given with its card, the best first."""
    estimates = {plan: _estimate(plan, problem, card) for plan, card in cards.items()}

    def order(plan: "MatmulPlan") -> tuple[bool, float]:
        """Stream-K is there to remove waste, so it comes last where it only trades one kind for another."""
        time, handicap, wastes = estimates[plan]
        return plan.stream and wastes, time * handicap

    plans = sorted(estimates, key=order)
    best = settle_tie(plans[0], plans, lambda plan: estimates[plan].time, lambda plan: estimates[plan].wastes)
    return sorted(plans, key=lambda plan: plan is not best)


def _microseconds(
    plan: "MatmulPlan", problem: Problem, card: Card, division: Division, rates: Rates
) -> float:
    sharpness = rates.sharpness
    in_turn = ceil(division.rounds / card.resident)
    main_loops = division.longest * _step(plan, problem, card, division.rounds / in_turn, rates)
    epilogue = _epilogue(plan, problem, rates)
    if plan.pingpong:  # Each consumer's epilogues overlap the other's main loops.
        busiest = max(main_loops, (division.rounds - 1) * epilogue / 2)
    else:
        busiest = main_loops + (in_turn - 1) * epilogue
    limits = busiest, *_limits_of_the_card(plan, problem, card, division, rates)
    main = float(sum([each**sharpness for each in limits]) ** (1 / sharpness))

    launch = rates.engines[plan.engine].launch + (rates.cluster if plan.cluster > 1 else 0)
    workspace = 4 * division.partial_sums / 1e6 / card.multiprocessors
    merging = rates.merge + workspace * rates.partial_sums if workspace else 0
    return launch + main + epilogue + merging


def _estimate(plan: "MatmulPlan", problem: Problem, card: Card) -> _Estimate:
    division = divide(plan, problem, card.multiprocessors)
    busy = division.tiles * division.steps / (card.multiprocessors * division.longest)
    rows, columns = problem.sides(plan)
    padding = 1 - problem.batch * rows * columns / (division.tiles * plan.rows * plan.columns)
    # The other engines serve cards whose caches are slower than those that the rates were fitted to.
    loads = 0.0
    if plan.engine != "wgmma" and min(rows, columns) > 16:
        sides = (rows, plan.rows), (columns, plan.columns)
        loads = sum(1 / tile for length, tile in sides if length > tile)
    return _Estimate(
        time=_microseconds(plan, problem, card, division, RATES) * (1 + 6 * loads),
        handicap=1 + 0.2 * max(0, LEAST_BUSY - busy) + 0.05 * padding + (0.05 if plan.stream else 0),
        wastes=is_wasteful(busy, problem.array_bytes, division.partial_sums),
    )


def _step(plan: "MatmulPlan", problem: Problem, card: Card, together: float, rates: Rates) -> float:
    """A multiprocessor's time for one step of one block, while it runs `together` blocks."""
    own, depth, size = rates.engines[plan.engine], plan.depth / 1e6, problem.itemsize
    computing = plan.rows * plan.columns * depth * size / 2 * card.slowness * own.work
    if problem.weight_bits:  # Unpacking partly overlaps the products.
        warps = plan.warps[0] * plan.warps[1] * together
        computing = hypot(computing, plan.rows * depth * own.unpacking * (1 + own.few_warps / warps))

    left, right = plan.rows * depth * (problem.weight_bits / 8 or size), plan.columns * depth * size
    readers = plan.rows / 64 if plan.engine == "wgmma" else plan.warps[0]
    reading = (left * plan.warps[1] + right * readers) * own.reading
    if plan.engine != "wgmma":  # The warps that multiply also read the operands.
        computing = hypot(computing, reading)
    waiting = own.latency / (plan.stages - 1 or 1) / together
    return max(computing + own.step / together, reading, (left + right) * own.loading, waiting)


def _epilogue(plan: "MatmulPlan", problem: Problem, rates: Rates) -> float:
    own = rates.engines[plan.engine]
    passes = 1 if problem.fused else 0  # Over the results, each about as slow as a fused epilogue.
    if problem.n * problem.itemsize % 16:
        # Rows that are not whole vectors are stored a word at a time, and transposed, an element at a time.
        passes += 4 if problem.is_transposed(plan) else 1
    each = own.storing if plan.fill else own.storing + passes * rates.fused
    return (own.tile + plan.rows * plan.columns / 1e6 * each) * (rates.pingpong if plan.pingpong else 1)


def _limits_of_the_card(
    plan: "MatmulPlan", problem: Problem, card: Card, division: Division, rates: Rates
) -> list[float]:
    """The times that the card's power, its L2, its DRAM and TMA's zeros each allow."""
    (rows, columns), (height, width) = problem.sides(plan), plan.cluster_shape
    batch, depth, size = problem.batch, problem.k, problem.itemsize
    down, across = ceil(rows / height), ceil(columns / width)
    left_size = problem.weight_bits / 8 or size
    work = batch * rows * columns * depth * size / 2 * card.slowness
    loaded = batch * depth * (rows * across * left_size + columns * down * size)
    arrays = problem.array_bytes
    if plan.stream:
        arrays += loaded * (division.longest % division.steps) / division.longest * rates.unshared

    zeros = 0.0
    if plan.engine == "wgmma":
        # A slot keeps its zeros from one step to the next, except in the operand that a pair shares.
        left, right = -rows % height * across * left_size, -columns % width * down * size
        shared = 0.0
        if plan.cluster > 1:
            shared = left if plan.across else right
        first_steps = min(depth, plan.stages * plan.depth) if division.rounds > 1 else 0
        zeros = batch * (shared * depth + (left + right - shared) * first_steps)
    times = work * rates.power, loaded * rates.l2, arrays * rates.dram, zeros * rates.zeros
    return [each / 1e6 / card.multiprocessors for each in times]
