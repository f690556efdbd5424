from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul
from tvm_tile.runtime import Runner
from tvm_tile.schedules import MatmulPlan
from tvm_tile.schedules.matmul_plan import matmul_plans, plan_matmul

pytestmark = pytest.mark.rotate_engines

TENSOR_CORES = ["wmma", "mma", "wgmma"]
on_tensor_cores = pytest.mark.parametrize("engine", TENSOR_CORES)


def largest_plan(run):
    return matmul_plans(run.target, "float16", run.engine)[0]


def long(run):
    """A depth that wraps a tensor-core pipeline several times. Simulating plain FMAs is slower."""
    return 136 if run.engine == "simt" else 1000


def test_one_kernel_serves_aligned_sizes(run):
    for m, n, k in [(200, 136, long(run)), (1, 8, 8), (17, 264, 24), (257, 16, 72)]:
        a, b = normal(0, m, k), normal(1, k, n)
        check_matmul(run(tt.matmul, a, b, plan=largest_plan(run)), a, b)


def test_one_kernel_serves_odd_sizes(run):
    for m, n, k in [(17, 201, long(run) + 1), (200, 17, 17), (1001, 3, 5)]:
        a, b = normal(0, m, k), normal(1, k, n)
        check_matmul(run(tt.matmul, a, b, plan=largest_plan(run)), a, b)


@pytest.mark.slow
@pytest.mark.parametrize(
    "m, n, k", [(1, 1, 1), (1, 200, 1001), (1001, 1, 200), (200, 1001, 1), (1001, 1001, 200)]
)
@on_tensor_cores
def test_default_plans(run, m, n, k):
    a, b = normal(0, m, k), normal(1, k, n)
    check_matmul(run(tt.matmul, a, b), a, b)


@pytest.mark.slow
@pytest.mark.parametrize("orders", ["CF", "FC", "FF"])
def test_transposed_operands(run, orders):
    a, b = (
        np.asarray(x, order=order)
        for x, order in zip((normal(0, 200, long(run)), normal(1, long(run), 136)), orders, strict=True)
    )
    check_matmul(run(tt.matmul, a, b, plan=largest_plan(run)), a, b)


@pytest.mark.parametrize("engine", [*TENSOR_CORES, "cpu"])
def test_bfloat16_batches(run):
    a, b = (
        normal(0, 2, 3, 40, 72, dtype=ml_dtypes.bfloat16),
        normal(1, 2, 1, 72, 48, dtype=ml_dtypes.bfloat16),
    )
    check_matmul(run(tt.matmul, a, b), a, b)


@pytest.mark.slow
@on_tensor_cores
def test_sums_and_results_in_float32(run):
    a, b = np.full((64, 24), 300, "float16"), np.full((24, 64), 300, "float16")
    np.testing.assert_array_equal(run(tt.matmul, a, b, out_dtype="float32"), np.full((64, 64), 24 * 300**2))


@pytest.mark.parametrize("engine", ["simt", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wide_floats_are_not_rounded(run, dtype):
    b = np.arange(2116, dtype=dtype).reshape(46, 46) + (2.0**-30 if dtype == "float64" else 0)
    np.testing.assert_array_equal(run(tt.matmul, np.eye(46, dtype=dtype), b), b)


@pytest.mark.slow
@on_tensor_cores
def test_views_give_the_result_of_their_copies(run):
    flat, b = normal(0, 40 * 128 + 3), normal(1, 64, 48)
    views = [flat[start : start + 40 * 64].reshape(40, 64) for start in (1, 2, 3)]
    for a in [*views, flat[:-3].reshape(40, 128)[:, ::2], flat[:-3].reshape(40, 128)[::-1, :64]]:
        expected = run(tt.matmul, a.copy(), b, plan=largest_plan(run))
        np.testing.assert_array_equal(run(tt.matmul, a, b, plan=largest_plan(run)), expected)


def test_zero_sizes(run):
    assert run(tt.matmul, normal(0, 0, 4, 8), normal(1, 0, 8, 8)).shape == (0, 4, 8)
    np.testing.assert_array_equal(run(tt.matmul, normal(0, 4, 0), normal(1, 0, 8)), np.zeros((4, 8)))


@on_tensor_cores
def test_a_deep_product_is_split(engine):
    run = Runner(engine, simulate=True)
    a, b = normal(0, 16, 16392), normal(1, 16392, 24)
    check_matmul(run(tt.matmul, a, b), a, b)
    product, _ = run.launches
    assert product.grid[0] >= 32


@pytest.mark.slow
def test_one_row_reads_the_matrix_once_with_every_multiprocessor():
    run = Runner(arch="sm_90a", simulate=True)
    a, b = normal(0, 1, 4096), normal(1, 2048, 4096).T
    check_matmul(run(tt.matmul, a, b), a, b)
    assert run.launches[0].grid[0] >= 128
    assert sum(launch.global_bytes for launch in run.launches) <= 1.05 * b.nbytes


@pytest.mark.parametrize("cluster", [1, 2])
def test_persistent_blocks_take_several_tiles(cluster):
    run = Runner("wgmma", simulate=True)
    a, b = normal(0, 2, 650, 328), normal(1, 2, 328, 264)
    check_matmul(
        run(tt.matmul, a, b, plan=MatmulPlan("wgmma", 128, 256, 64, (8, 1), 4, blocks=4, cluster=cluster)),
        a,
        b,
    )
    (launch,) = run.launches
    assert launch.grid == (4, 1, 1)
    assert launch.cluster[0] == cluster
    assert launch.global_read_bytes == 2 * a.nbytes + 6 // cluster * b.nbytes


def test_a_cluster_across_the_columns_shares_a():
    run = Runner("wgmma", simulate=True)
    a, b = normal(0, 50, 200), normal(1, 200, 328)
    plan = MatmulPlan("wgmma", 64, 96, 64, (4, 1), 3, blocks=2, cluster=2, across=True)
    check_matmul(run(tt.matmul, a, b, plan=plan), a, b)
    assert run.launches[0].global_read_bytes == 2 * a.nbytes + b.nbytes


@pytest.mark.parametrize(
    "engine, plan",
    [
        ("mma", MatmulPlan("mma", 32, 32, 32, (2, 1), 3, fill=5, stream=True)),
        ("wgmma", MatmulPlan("wgmma", 64, 32, 32, (4, 1), 3, fill=10, blocks=10, cluster=2, stream=True)),
        ("cpu", MatmulPlan("cpu", 32, 32, 32, fill=5, stream=True)),
    ],
)
def test_stream_k(run, plan):
    """With whole waves alone, with runs that cross from one tile to the next, and with no depth at all."""
    rows = plan.cluster_shape[0]
    for batch, n, k in [(1, 160, 64), (2, 136, 424), (3, 96, 424), (1, 8, 1000), (2, 40, 0)]:
        a, b, bias = normal(0, batch, rows - 8, k), normal(1, batch, k, n), normal(2, n)
        check_matmul(run(tt.matmul, a, b, bias, "relu", plan=plan), a, b, bias, "relu")


@pytest.mark.slow
@on_tensor_cores
@pytest.mark.parametrize("columns", [48, 80])
def test_unusual_tiles(run, columns):
    a, b = normal(0, 70, 104), normal(1, 104, 200)
    check_matmul(run(tt.matmul, a, b, plan=MatmulPlan(run.engine, 64, columns, 48, (4, 1), 2)), a, b)


@on_tensor_cores
@pytest.mark.parametrize("columns", [24, 40, 56])
def test_impossible_tiles_are_refused(run, columns):
    with pytest.raises(ValueError, match=rf"multiple of .*{columns}"):
        run(
            tt.matmul,
            normal(0, 64, 64),
            normal(1, 64, 64),
            plan=MatmulPlan(run.engine, 64, columns, 32, (4, 1), 2),
        )


@on_tensor_cores
def test_a_plan_beyond_shared_memory_is_refused(run):
    with pytest.raises(ValueError, match="bytes of shared memory"):
        run(
            tt.matmul,
            normal(0, 64, 64),
            normal(1, 64, 64),
            plan=MatmulPlan(run.engine, 128, 128, 128, (8, 1), 5),
        )


@pytest.mark.parametrize("engine", ["wmma", "mma"])
def test_more_than_65535_blocks(engine):
    a, b = normal(0, 70000, 8, 8), normal(1, 70000, 8, 8)
    with tt.simulate("sm_80", blocks=[0, -1]) as simulation:
        c = tt.matmul(a, b, engine=engine)
    assert simulation.launches[0].grid[0] == 70000
    check_matmul(c[::69999], a[::69999], b[::69999])


@pytest.mark.long
@pytest.mark.parametrize("bits", [0, 4])
def test_every_plan_of_an_h100_is_right(bits):
    """The sizes leave ragged tiles on every side, and enough steps to split."""
    run, a, b = Runner(arch="sm_90a", simulate=True), normal(0, 70, 1152), normal(1, 264, 1152).T
    weights = tt.quantize(b, bits) if bits else b
    for plan in matmul_plans(run.target, "float16", None, weight_bits=bits):
        few = plan._replace(fill=plan.fill and 10, blocks=plan.blocks and 4)
        check_matmul(run(tt.matmul, a, weights, plan=few), a, weights.dequantize() if bits else b)


def test_a_square_takes_the_largest_tile_in_pairs_and_one_row_splits():
    target = Runner("wgmma", simulate=True).target
    for depth_last in (False, True):
        plan = partial(plan_matmul, target, "float16", None, batch=1, n=4096, k=4096, depth_last=depth_last)
        square = plan(m=4096)
        assert (square.engine, square.rows, square.columns, square.cluster) == ("wgmma", 128, 256, 2)
        assert plan(m=1).fill > 0


def test_tiles_of_narrow_panels_serve_only_a_b_that_is_contiguous_along_k():
    target, sizes = Runner("wgmma", simulate=True).target, (1, 64, 6144, 4096)
    assert plan_matmul(target, "float16", None, *sizes, depth_last=True).columns == 48
    plan = plan_matmul(target, "float16", None, *sizes)
    assert plan.transposed or plan.columns % 32 == 0
