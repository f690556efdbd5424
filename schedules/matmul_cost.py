"""How long a matmul's plan takes on a GPU, by a model whose rates were fitted to timings of an H100."""

from math import ceil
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
    fused: bool = False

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
    filling: float
    """For data that is written to shared memory."""
    reading: float
    """For data that products read from there."""
    unpacking: float
    """For each million quantised weights."""
    warp_share: float
    """How much of a multiprocessor's speed one warp reaches alone."""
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
    sharpness: float
    """Limits that are nearly equal add a little to each other. The higher this is, the less."""


_WGMMA = EngineRates(
    work=0.232,
    filling=3.98,
    reading=2.23,
    unpacking=20.1,
    warp_share=0.366,
    step=0.0344,
    latency=0.926,
    launch=1.92,
    tile=0.298,
    storing=30.5,
)
_MMA = EngineRates(
    work=0.553,
    filling=1.48,
    reading=5.17,
    unpacking=18.5,
    warp_share=0.31,
    step=0.0465,
    latency=0.709,
    launch=1.76,
    tile=0.179,
    storing=19.2,
)
RATES = Rates(
    {
        "wgmma": _WGMMA,
        "mma": _MMA,
        "wmma": _MMA._replace(work=1.15 * _MMA.work),
        "simt": _MMA._replace(work=10 * _MMA.work),
    },
    power=0.247,
    l2=9.1,
    dram=45.0,
    merge=1.63,
    partial_sums=90.9,
    finishing=170.0,
    sharpness=3.57,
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
    own, sms = rates.engines[plan.engine], card.multiprocessors
    tiles, steps, rounds, longest, partial_sums = divide(plan, problem, sms)

    def slowest(*limits: float) -> float:
        return float(sum(each**rates.sharpness for each in limits) ** (1 / rates.sharpness))

    # One step of one block.
    depth, size, warps = plan.depth / 1e6, problem.itemsize, plan.warps[0] * plan.warps[1]
    work = plan.rows * plan.columns * depth * size / 2 * card.slowness
    left, right = plan.rows * depth * problem.left_itemsize, plan.columns * depth * size
    readers = plan.rows / 64 if plan.engine == "wgmma" else plan.warps[0]
    shared = (left + right) * own.filling + (left * plan.warps[1] + right * readers) * own.reading
    unpacking = plan.rows * depth * own.unpacking * bool(problem.weight_bits)
    step = slowest(work * own.work, shared, unpacking)
    # Alone on its multiprocessor, a block of few warps or few stages leaves it partly idle.
    alone = (max(work * own.work, shared) + unpacking) / max(1, warps * own.warp_share)
    alone = slowest(alone / min(1, warps * own.warp_share) + own.step, own.latency / max(plan.stages - 1, 1))
    in_turn = longest * ceil(rounds / card.resident) / rounds

    left *= min(1, problem.rows / plan.rows) / (plan.cluster if plan.across else 1)
    right *= min(1, problem.columns / plan.columns) / (1 if plan.across else plan.cluster)
    results = problem.batch * problem.rows * problem.columns / 1e6
    operands = problem.rows * problem.left_itemsize + problem.columns * size
    arrays = problem.batch * operands * problem.depth / 1e6 + results * size
    finishing = own.storing + rates.finishing * (problem.fused and not plan.fill)
    epilogue = own.tile + plan.rows * plan.columns / 1e6 * finishing
    # Another block's main loop hides an epilogue, and so does the other consumer's in ping-pong.
    exposed = 1 if plan.pingpong else ceil(rounds / card.resident)
    main = slowest(
        slowest(longest * step, in_turn * alone) + (exposed - 1) * epilogue,
        rounds * epilogue * plan.pingpong / 2,
        results * problem.depth * size / 2 * card.slowness * rates.power / sms,
        tiles * steps * (left + right) * rates.l2 / sms,
        arrays * rates.dram / sms,
    )
    merging = rates.merge + 4 * partial_sums / 1e6 * rates.partial_sums / sms if partial_sums else 0
    return own.launch + main + epilogue + merging
