"""How many threads share each result of a reduction, and how much of a row a block holds."""

from math import ceil
from typing import Any, NamedTuple, TypeVar

from tvm_tile import display, ir
from tvm_tile.engines import engine_for
from tvm_tile.ops import Arguments
from tvm_tile.toolchain.archs import has_clusters

from . import cpu_plans
from .devices import multiprocessors
from .plans import given_plan


class ReducePlan(NamedTuple):
    """The arguments of a reduction's ReduceRange, and how its axis is cut."""

    engine: str
    outputs: int
    threads: int
    vector: int
    fill: int = 0
    """If not 0, the axis is split at run time so that about this many blocks work."""
    segment: int = 0
    """If not 0, the axis is walked in segments of this length, so it may be too long for 32 bits."""
    steps: int = 1
    """How many steps are loaded before the first of them is used."""
    cluster: int = 1
    """How many blocks a result's threads are dealt out to. More than one needs sm_90 or later."""

    def _repr_html_(self) -> str:
        return display.fields(self)


class RowPlan(NamedTuple):
    """The arguments of a ReduceRange whose blocks each hold `steps` of its steps in registers."""

    engine: str
    outputs: int
    threads: int
    vector: int
    steps: int
    split: bool = False
    """Whether a row may be longer than a block holds. It then takes several blocks, and is read twice."""
    cluster: int = 1
    """How many blocks a row's threads are dealt out to. More than one needs sm_90 or later."""

    def _repr_html_(self) -> str:
        return display.fields(self)

    def width(self, perpendicular: bool) -> int:
        """How many elements of each row a block holds."""
        return self.steps * step_length(self, perpendicular)


P = TypeVar("P", ReducePlan, RowPlan)
BLOCK = 256
LEAST_STEPS = 8
"""A part of a split axis takes at least this many steps."""
MOST_STEPS = 2048
"""And about this many at most, since a running sum drifts by a rounding error at each."""
SEGMENT = 2**30


def checked_plan(kind: type[P], args: Arguments) -> P | None:
    """The plan that a call names, if any."""
    plan = given_plan(kind, args)
    for name, value in list(plan._asdict().items())[1:] if plan else ():
        least = int(kind._field_defaults.get(name, 1))
        if not isinstance(value, int) or not least <= value <= SEGMENT:
            raise ValueError(f"the plan's {name} must be an int from {least} to {SEGMENT}, not {value!r}")
    return plan


def step_length(plan: ReducePlan | RowPlan, perpendicular: bool) -> int:
    """How far along the axis one step goes."""
    return plan.threads * (1 if perpendicular else plan.vector)


def plan_reduce(
    target: Any,
    dtype: str,
    engine: str | None,
    outer: int,
    length: int,
    across: int,
    perpendicular: bool,
    aligned: bool = True,
) -> ReducePlan:
    """A plan for `outer * across` results of `length` elements. Neighbouring results lie along `across`."""
    if engine_for(engine, target, None) == "cpu":
        plan = ReducePlan("cpu", *cpu_plans.reduce_walk(outer, length, across, perpendicular))
        wanted, is_long = 64, False  # Its own fill knows when the threads are short of work.
    else:
        # Without vector loads, a shorter run keeps a warp's loads within two cache lines.
        vector = (16 if aligned else 8) // ir.itemsize(dtype)
        if perpendicular:
            vector = vector if across > 8 else 1
            lanes = 32 if across > 8 * vector else 8
            threads = BLOCK // lanes
            if length <= 32:
                lanes, threads = (BLOCK, 1) if lanes == 32 else (lanes, 4)
            # The compiler groups the loads of a parallel walk by itself, but not these.
            plan = ReducePlan("simt", lanes * vector, threads, vector, steps=4)
        else:
            classes = ((1, 2), (8, 32), (32, 512))
            threads = next((n for n, vectors in classes if length <= vectors * vector), BLOCK)
            plan = ReducePlan("simt", BLOCK // threads, threads, vector)
        wanted = 8 * multiprocessors(target)
        is_long = length // step_length(plan, perpendicular) >= 4 * LEAST_STEPS
    is_starved = is_long and outer * ceil(across / plan.outputs) <= wanted // 4
    is_huge = length > SEGMENT
    return plan._replace(fill=wanted if is_starved or is_huge else plan.fill, segment=SEGMENT * is_huge)


def plan_merge(engine: str, is_long: bool) -> ReducePlan:
    """A plan for merging partial states, which lie along a leading axis."""
    if engine == "cpu":
        return ReducePlan("cpu", 16, 1, 16, 64 * is_long)
    return ReducePlan(engine, 32, 8, 1, 256) if is_long else ReducePlan(engine, 8, 32, 1)


# Threads for each row, and the elements that each of them holds.
_ROWS = ((2, 8), (8, 8), (16, 16), (32, 32), (128, 32), (256, 32), (512, 32), (512, 64))
# The same, and the blocks that those threads lie in. They take the place of the blocks of 512.
_CLUSTERS = ((512, 32, 2), (1024, 32, 4), (2048, 32, 8), (4096, 32, 8), (4096, 64, 8))
# Threads across neighbouring rows, threads for each row, and steps.
_COLUMNS = ((32, 4, 4), (8, 32, 4), (4, 128, 4))


def plan_rows(
    target: Any,
    dtype: str,
    engine: str | None,
    length: int,
    perpendicular: bool,
    aligned: bool = True,
    tiles: int = 1,
) -> RowPlan:
    """The smallest plan that holds rows of `length`, or else one that splits them.

    `tiles` is how many tiles of a row's size the kernel needs at once.
    """
    plans, spare = _row_plans(target, dtype, engine, perpendicular, aligned, tiles, may_cluster=True)
    return _first_to_hold(plans, spare, length, perpendicular)


def _first_to_hold(plans: list[RowPlan], spare: RowPlan, length: int, perpendicular: bool) -> RowPlan:
    return next((each for each in plans if length <= each.width(perpendicular)), spare._replace(split=True))


def _row_plans(
    target: Any,
    dtype: str,
    engine: str | None,
    perpendicular: bool,
    aligned: bool,
    tiles: int,
    may_cluster: bool,
) -> tuple[list[RowPlan], RowPlan]:
    """The plans that hold whole rows, the narrowest first, and the one for the chunks of longer rows."""
    vector = min(8, 16 // ir.itemsize(dtype)) if aligned else 1
    if engine_for(engine, target, None) == "cpu":
        plans = [RowPlan("cpu", *tile) for tile in cpu_plans.row_tiles(perpendicular)]
        spare = plans[-1]
    elif perpendicular:
        plans = [
            RowPlan("simt", lanes * vector, threads, vector, steps) for lanes, threads, steps in _COLUMNS
        ]
        spare = plans[1]
    else:
        # A thread of a block of 512 has 128 registers, and one without vector loads spends more on addresses.
        most = 64 // min(2, tiles) // (2 if ir.itemsize(dtype) == 8 or not aligned else 1)
        shapes = [(threads, held, 1) for threads, held in _ROWS]
        if may_cluster and has_clusters(str(target.arch)):
            shapes = [*(each for each in shapes if each[0] < 512), *_CLUSTERS]
        plans = [
            RowPlan("simt", max(1, 128 // threads), threads, vector, held // vector, cluster=cluster)
            for threads, held, cluster in shapes
            if held <= most or threads // cluster < 512
        ]
        spare = plans[4]
    return plans, spare


def plan_topk(
    target: Any, dtype: str, engine: str | None, length: int, perpendicular: bool, aligned: bool = True
) -> RowPlan:
    """A plan that holds a key and a place for each element, or if it splits, for each chunk."""
    plans, spare = _row_plans(target, dtype, engine, perpendicular, aligned, tiles=2, may_cluster=False)
    plan = _first_to_hold(plans, spare, length, perpendicular)
    if plan.engine == "cpu":
        tile = cpu_plans.topk_tile(length, perpendicular)
        return plan if tile is None else RowPlan("cpu", *tile, split=True)
    # Each rank goes through all that is held, so few chunks are the fastest.
    return plan._replace(steps=max(1, 4 // plan.vector)) if plan.split and not perpendicular else plan
