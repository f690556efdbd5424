"""How many threads share each result of a reduction, and how much of a row a block holds."""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple, TypeVar

from tvm_tile import display, ir
from tvm_tile.engines import engine_for
from tvm_tile.schedules.common import cpu_plans
from tvm_tile.schedules.common.devices import multiprocessors
from tvm_tile.schedules.common.plans import given_plan
from tvm_tile.schedules.common.search import (
    Added,
    Change,
    Search,
    around,
    changed,
    size_changes,
    split_changes,
)
from tvm_tile.tile.primitives import LARGEST_CLUSTER
from tvm_tile.toolchain.archs import has_clusters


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
    joined: int = 0
    """If not 0, the elements of this many steps become one before a state takes them, where they can."""

    def candidates(self, search: Search) -> list["ReducePlan"]:
        return [search.rescaled(self)]

    def neighbours(self, search: Search) -> list["ReducePlan"]:
        changes: list[Change] = [
            {"outputs": self.outputs * 2, "threads": self.threads // 2},
            {"outputs": self.outputs // 2, "threads": self.threads * 2},
            *size_changes(self, "outputs", "threads", "vector", "steps"),
        ]
        if search.multiprocessors is not None:
            changes += split_changes(self, _BLOCKS_PER_SM * search.multiprocessors)
        for cluster in _other_clusters(self, search):  # Its blocks keep their size.
            changes.append({"cluster": cluster, "threads": self.threads * cluster // self.cluster})
        return _usable(changed(self, changes))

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

    def neighbours(self, search: Search) -> list["RowPlan"]:
        """A block keeps its width unless rows are split, or it might not hold the longest of their class."""
        changes = [*size_changes(self, "outputs"), {"threads": self.threads // 2, "steps": self.steps * 2}]
        if self.steps % 2 == 0:
            changes.append({"threads": self.threads * 2, "steps": self.steps // 2})
        if self.split:
            changes += size_changes(self, "steps")
        changes += [{"cluster": cluster} for cluster in _other_clusters(self, search)]
        return _usable(changed(self, changes))

    def serves(self, measured: Mapping[str, Any], asked: Mapping[str, Any]) -> bool:
        """A winner that held its own rows may be too narrow for the longer ones of its class."""
        return self.split or not measured["length"] <= self.width(asked["perpendicular"]) < asked["length"]


P = TypeVar("P", ReducePlan, RowPlan)
BLOCK = 256
_BLOCKS_PER_SM = 8
LEAST_STEPS = 8
"""A part of a split axis takes at least this many steps."""
MOST_STEPS = 2048
"""And about this many at most, since a running sum drifts by a rounding error at each."""
SEGMENT = 2**30
FEW_ROWS = 128
# Threads for each result, and the most vectors that they take. Merging the threads costs more than a load.
_WALKS = ((1, 4), (4, 16), (8, 128), (32, 512), (64, 2048))


def _other_clusters(plan: ReducePlan | RowPlan, search: Search) -> Iterator[int]:
    if search.multiprocessors is not None and has_clusters(str(search.target.arch)):
        yield from (cluster for cluster in around(plan.cluster) if cluster <= LARGEST_CLUSTER)


def _usable(plans: list[P]) -> list[P]:
    return [plan for plan in plans if plan.outputs >= 1 and plan.threads >= plan.cluster]


def checked_plan(kind: type[P], args: Any) -> P | None:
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
        outputs, threads, vector, steps, joined = cpu_plans.reduce_walk(target, length, across, perpendicular)
        fill = cpu_plans.reduce_fill(outer * ceil(across / outputs), outer * length * across)
        plan = ReducePlan("cpu", outputs, threads, vector, fill, steps=steps, joined=joined)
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
            plan = ReducePlan("simt", lanes * vector, threads, vector, steps=4)
        else:
            plan = _plan_parallel(target, outer * across, ceil(length / vector), vector)
        wanted = blocks_to_fill(target)
        is_long = plan.cluster == 1 and length // step_length(plan, perpendicular) >= 4 * LEAST_STEPS
    is_starved = is_long and outer * ceil(across / plan.outputs) <= wanted // 4
    if length > SEGMENT:
        return plan._replace(fill=wanted, segment=SEGMENT)
    return plan._replace(fill=wanted) if is_starved else plan


def blocks_to_fill(target: Any) -> int:
    return _BLOCKS_PER_SM * multiprocessors(target)


def _plan_parallel(target: Any, results: int, vectors: int, vector: int) -> ReducePlan:
    """Few results get more threads each: a block, and then a cluster, which saves a split's second kernel."""
    sms = multiprocessors(target)
    threads, cluster = next((n for n, most in _WALKS if vectors <= most), BLOCK), 1
    if vectors > 128 and results <= blocks_to_fill(target):
        threads = BLOCK
    if 2048 < vectors <= 65536 and results <= sms and has_clusters(str(target.arch)):
        cluster = 8 if vectors > 8192 and results <= sms // 4 else 4
    return ReducePlan("simt", BLOCK // threads, threads * cluster, vector, steps=4, cluster=cluster)


def plan_merge(engine: str, is_long: bool) -> ReducePlan:
    """A plan for merging partial states, which lie along a leading axis."""
    if engine == "cpu":
        return ReducePlan("cpu", 16, 1, 16, fill=64 if is_long else 0)
    return ReducePlan(engine, 32, 8, 1, fill=256) if is_long else ReducePlan(engine, 8, 32, 1)


# Threads for each row, the elements that each of them holds, and the blocks that they lie in.
# The widths that are no powers of two (6144, 12288, 163840) fit common layers and vocabularies.
_SHORT_ROWS = [(2, 8), (8, 8), (16, 16), (32, 32), (128, 32), (256, 24), (256, 32)]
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
    vector = min(8, 16 // ir.itemsize(dtype)) if aligned else 1
    if engine_for(engine, target, None) == "cpu":
        plans = [RowPlan("cpu", *tile) for tile in cpu_plans.row_tiles(perpendicular)]
        spare = plans[-1]
    elif perpendicular:
        plans = [
            RowPlan("simt", lanes * vector, threads, vector, steps) for lanes, threads, steps in _COLUMNS
        ]
        spare = plans[1]
    elif tiles > 2:
        held = 16 if aligned and ir.itemsize(dtype) < 8 else 8
        plans = [_row_plan(vector, *each) for each in _crowded_rows(target, held)]
        spare = _row_plan(vector, 128, held)
    else:
        shapes = *_SHORT_ROWS, *_long_rows(target, dtype, aligned, tiles)
        plans = [_row_plan(vector, *each) for each in shapes]
        spare = _row_plan(vector, 128, 32)
    return next((each for each in plans if length <= each.width(perpendicular)), spare._replace(split=True))


def _long_rows(target: Any, dtype: str, aligned: bool, tiles: int) -> Sequence[tuple[int, ...]]:
    """What follows `_SHORT_ROWS`, as far as registers allow."""
    # A thread of a block of 512 has 128 registers, and one without vector loads spends more on addresses.
    is_heavy = ir.itemsize(dtype) == 8 or not aligned
    room = 64 // min(2, tiles) // (2 if is_heavy else 1)
    if not has_clusters(str(target.arch)):
        return [(512, held) for held in (32, 64) if held <= room]
    # Several small blocks on an SM keep memory busy: some load while others compute.
    first = [(512, 24, 2), (512, 32, 2), (1024, 32, 8)]
    if tiles > 1 or ir.itemsize(dtype) == 8:
        return [*first, (2048, 32, 8), *([(4096, 32, 8)] if room >= 32 else [])]
    if not aligned:
        return [*first, (1024, 64, 8), (2048, 64, 8), (2048, 80, 8)]
    return [*first, (1024, 64, 8), (1024, 128, 8), (2048, 80, 8), (4096, 64, 8)]


def _crowded_rows(target: Any, held: int) -> Sequence[tuple[int, ...]]:
    """For a kernel with so many tiles that a thread holds at most `held` elements of each."""
    shapes: list[tuple[int, ...]] = [(2, 8), (8, 8), (16, 8)]
    shapes += [(threads, held) for threads in (16, 32, 64, 128, 256, 512)]
    if has_clusters(str(target.arch)):
        shapes += [(1024, held, 4), (2048, held, 8), (4096, held, 8)]
    return shapes


def _row_plan(vector: int, threads: int, held: int, cluster: int = 1) -> RowPlan:
    return RowPlan("simt", max(1, 128 // threads), threads, vector, held // vector, cluster=cluster)


def plan_topk(
    target: Any,
    dtype: str,
    engine: str | None,
    length: int,
    perpendicular: bool,
    aligned: bool = True,
    few: Added[bool] = False,
) -> RowPlan:
    """A plan that holds a key and a position for each element, or if it splits, for each chunk.

    `few` says that there are at most `FEW_ROWS` rows, so that a rank's latency counts, and not its work.
    """
    plan = plan_rows(target, dtype, engine, length, perpendicular, aligned, tiles=2)
    if plan.engine == "cpu":
        tile = cpu_plans.topk_tile(length, perpendicular)
        return plan if tile is None else RowPlan("cpu", *tile, split=True)
    if perpendicular or length <= (8192 if few else 1024):
        return plan
    # Each rank goes through the best of every chunk and then one chunk, so the two are about as long.
    threads = next((n for n, most in ((16, 0 if few else 2**14), (32, 2**18)) if length <= most), 128)
    return _row_plan(plan.vector, threads, 8)._replace(split=True)
