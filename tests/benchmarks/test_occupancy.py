"""Default plans use an H100 no worse than the manual says."""

from collections import Counter

import pytest

import tvm_tile as tt
from benchmarks.occupancy import attention, backward, matmul
from tests.references import normal
from tvm_tile.runtime import Runner
from tvm_tile.schedules import MatmulPlan
from tvm_tile.schedules.attention.cost import Workload
from tvm_tile.schedules.common.waste import settle_tie
from tvm_tile.schedules.matmul.cost import Problem, divide


@pytest.mark.slow
@pytest.mark.parametrize(
    "sweep, shapes, most_missed, least_busy",
    [
        (matmul, 2725, Counter(busy=241, traffic=31), 0.36),
        (attention, 998, Counter(busy=129, work=1, traffic=80), 0.48),
    ],
    ids=["matmul", "attention"],
)
def test_on_the_shapes_of_open_models(sweep, shapes, most_missed, least_busy):
    """A plan misses a goal where the cost model finds the remedy slower, such as a split of a short cache."""
    usages = [shape.usage(shape.default()) for shape in sweep.shapes()]
    usages = [each for each in usages if each.busy is not None]
    assert len(usages) == shapes
    assert Counter(name for each in usages for name in each.misses) <= most_missed
    assert min(each.busy for each in usages) > least_busy and max(each.work for each in usages) < 1.5


@pytest.mark.parametrize("span", backward.SPANS)
def test_the_backward_pass_does_little_more_than_its_share_of_work(span):
    assert max(backward.ratios(span)) <= (2.6 if span else 2.5)


@pytest.mark.slow
@pytest.mark.parametrize("group", [1, pytest.param(4, marks=pytest.mark.long)])
def test_the_backward_counts_are_those_of_the_kernels(group):
    run, work = Runner(arch="sm_90a", simulate=True), Workload(2, (32, 32), 1, group, 200, 200, True, 65)
    q, k, options = normal(0, 1, group, 200, 32), normal(1, 1, 1, 200, 32), {"window": (64, 0)}
    out, lse = run(tt.attention, q, k, k, return_lse=True, **options)
    assert sum(each.tensor_core_flops for each in run.launches) == backward.forward_flops(work)
    run(tt.attention_backward, q, q, k, k, out, lse, **options)
    assert sum(each.tensor_core_flops for each in run.launches) == backward.backward_flops(work)


def test_a_wasteful_plan_gives_way_only_to_one_as_fast():
    times = {"idle": 100, "also idle": 100.5, "close": 101.5, "slow": 103}

    def settle(best, *others):
        return settle_tie(best, others, times.get, lambda plan: "idle" in plan)

    assert settle("idle", "also idle", "slow", "close") == "close"
    assert settle("idle", "also idle", "slow") == "idle"
    assert settle("slow", "close") == "slow"


@pytest.mark.parametrize("stream", [False, True])
def test_the_counts_are_those_of_the_kernel(stream):
    run, (m, n, k) = Runner("mma", simulate=True), (64, 96, 640)
    plan = MatmulPlan("mma", 32, 32, 32, (2, 1), 2, fill=20, stream=stream)
    run(tt.matmul, normal(0, m, k), normal(1, k, n), plan=plan)
    product, _ = run.launches
    counts = divide(plan, Problem(1, m, n, k, 2), multiprocessors=20)
    assert product.tensor_core_flops == 2 * counts.tiles * counts.steps * 32**3
    assert product.grid[0] == -(-counts.tiles * counts.steps // counts.longest)
    # Stream-K leaves a slot unused wherever a run ends with its tile.
    assert 0.75 * 4 * counts.partial_sums <= product.global_write_bytes <= 4 * counts.partial_sums
