import ml_dtypes
import numpy as np
import pytest

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention, inputs
from tvm_tile.runtime import Runner
from tvm_tile.schedules import AttentionPlan
from tvm_tile.schedules.attention import order
from tvm_tile.schedules.attention.plan import attention_plans

pytestmark = pytest.mark.rotate_engines

TENSOR_CORES = ["wmma", "mma", "wgmma"]
on_tensor_cores = pytest.mark.parametrize("engine", TENSOR_CORES)


def long_plan(run):
    """The plan for long sequences, so that short ones meet its edges."""
    return attention_plans(run.target, "float16", run.engine, (64, 64), 4096)[0]


def check(run, q, k, v, plan=None, **options):
    result = run(tt.attention, q, k, v, return_lse=True, plan=plan, **options)
    check_attention(result, q, k, v, **options)
    return result[0]


@pytest.mark.parametrize("causal", [False, True, pytest.param("top_left", marks=pytest.mark.long)])
def test_one_kernel_serves_any_lengths(run, causal):
    long = [(130, 1001)] if run.engine != "simt" else []  # Simulating plain FMAs is slow.
    for queries, keys in [(1, 1), (17, 200), (200, 17), (2, 5), (5, 2), (3, 0), *long]:
        check(run, *inputs(queries, keys), long_plan(run), causal=causal)
    check(run, *inputs(70, 70, batch=2, heads=6), long_plan(run), causal=causal)


@pytest.mark.long
@on_tensor_cores
def test_length_1001(run):
    check(run, *inputs(1001, 1001), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 17, pytest.param(80, marks=pytest.mark.long), 128, 256])
@on_tensor_cores
def test_head_dims(run, dim):
    check(run, *inputs(140, 270, dim), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [*TENSOR_CORES, "cpu"])
def test_bfloat16(run):
    check(run, *inputs(140, 200, dtype=ml_dtypes.bfloat16), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["simt", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wide_floats(run, dtype):
    q, k, v = inputs(70, 90, 40, dtype=dtype)
    check_attention(run(tt.attention, q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.slow
def test_a_smaller_plan_fits_a_smaller_shared_memory():
    check(Runner("simt", "sm_86"), *inputs(40, 40, 256, heads=1, kv_heads=1, dtype="float32"))


def test_boolean_masks(run):
    q, k, v = inputs(140, 200)
    k[:, :, 7] = np.nan  # A dropped key has no effect.
    for shape in [(140, 200), (1, 2, 1, 200)]:
        mask = normal(3, *shape) > 0
        mask[..., 7] = False
        assert np.isfinite(check(run, q, k, v, long_plan(run), mask=mask)).all()


def test_a_row_with_no_key_is_zero(run):
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    assert not check(run, *inputs(8, 8), long_plan(run), mask=mask)[:, :, 4:].any()


@pytest.mark.slow
def test_additive_masks(run):
    q, k, v = inputs(140, 200)
    mask = normal(3, 140, 200, dtype="float32")
    mask[3], mask[4], mask[5, 100:] = np.finfo("float32").min, -np.inf, -np.inf
    result = run(tt.attention, q, k, v, mask=mask, plan=long_plan(run))
    check_attention(result, q, k, v, mask=mask)
    # A finite stand-in for -inf drops nothing.
    np.testing.assert_allclose(result[:, :, 3], v.astype("float64").mean(2), atol=2**-12)
    assert not result[:, :, 4].any()


def test_extreme_scores(run):
    _, _, v = inputs(16, 16)
    ones, means = np.ones_like(v), v.astype("float64").cumsum(2) / np.arange(1, 17)[:, None]
    for q, k in [(2, -2), (300, 300), (-(2**15), 2**15), (2**15, 2**15)]:
        result, _ = run(
            tt.attention, q * ones, k * ones, v, causal=True, return_lse=True, plan=long_plan(run)
        )
        np.testing.assert_allclose(result, means, atol=2**-8)


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_a_maximum_that_creeps_up_overflows_no_weight(run):
    """Each row's scores rise at a rate of its own, so its top lags for a different count of blocks."""
    q, k, v = inputs(17, 1000)
    q[..., 0], k[..., 0] = np.arange(17) * 2, np.arange(1000) / 64
    check(run, q, k, v, long_plan(run), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [-0.3, 0.0, 2.0])
@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_any_scale(run, scale):
    check(run, *inputs(70, 90), scale=scale, causal=True)


@on_tensor_cores
@pytest.mark.parametrize("queries", [1, 3])
def test_decoding_packs_heads_and_splits_keys(engine, queries):
    run = Runner(engine, simulate=True)
    q, k, v = inputs(queries, 2500, heads=8)
    check(run, q, k, v, causal=True)
    attend, _ = run.launches
    assert attend.grid[0] >= 16
    assert attend.global_read_bytes <= 1.1 * (k.nbytes + v.nbytes)


@on_tensor_cores
def test_causal_skips_dead_blocks(engine):
    run, flops = Runner(engine, simulate=True), []
    for causal in (False, True):
        run(
            tt.attention,
            *inputs(1024, 1024, heads=1, kv_heads=1),
            causal=causal,
            return_lse=True,
            plan=long_plan(run),
        )
        (launch,) = run.launches
        flops.append(launch.tensor_core_flops)
        assert set(launch.bytes_written) == {"arg3", "arg4"}, "there is no scratch"
    assert flops == [4 * 1024 * 1024 * 64, 4 * 1024 * 576 * 64]


def test_persistent_blocks_take_every_tile_of_every_section(monkeypatch):
    monkeypatch.setattr(order, "L2_BYTES", 2 * 200 * 64)  # Two heads' K and V, so five make three sections.
    plan = AttentionPlan("wgmma", 64, 48, (4, 1), 2, blocks=7)
    check(Runner("wgmma"), *inputs(250, 200, 16, heads=5, kv_heads=5), plan, causal=True)


@pytest.mark.parametrize("group", [3, 4])
def test_a_cluster_shares_the_keys_of_packed_heads(group):
    """The heads of a group of 4 go by TMA, and those of 3 by threads."""
    run, plan = Runner("wgmma"), AttentionPlan("wgmma", 192, 64, (12, 1), 2, packed=True, blocks=2, cluster=2)
    check(run, *inputs(150, 230, 16, heads=2 * group), plan, window=(37, 0))


def test_masks_that_are_loaded_ahead_broadcast():
    run, plan = Runner("wgmma"), AttentionPlan("wgmma", 64, 64, (4, 1), 2, staged=True)
    for shape in [(70, 80), (2, 1, 1, 80), (2, 70, 1)]:
        check(run, *inputs(70, 80, 16, batch=2), plan, mask=normal(3, *shape) > 0)


def test_many_parts_merge():
    plan = AttentionPlan("mma", 16, 16, (1, 1), 2, packed=True, fill=70)
    q, k, v = inputs(2, 1100, 40, heads=3, kv_heads=1)
    check(Runner("mma"), q, k, v, plan, kv_lengths=[1100])
    check(Runner("mma"), q, k, v, plan, kv_lengths=[0])


@pytest.mark.slow
@on_tensor_cores
def test_views_give_the_result_of_their_copies(run):
    packed = normal(0, 2 * 70 * 3 * 2 * 64 + 1)
    for start in (0, 1):
        q, k, v = packed[start:][: packed.size - 1].reshape(2, 70, 3, 2, 64).transpose(2, 0, 3, 1, 4)
        expected = check(run, q.copy(), k.copy(), v.copy(), long_plan(run))
        np.testing.assert_array_equal(check(run, q, k, v, long_plan(run)), expected)


@pytest.mark.slow
@on_tensor_cores
def test_more_than_65535_blocks(run):
    q, k, v = (np.broadcast_to(each, (65536, 8, 4, 64)) for each in inputs(4, 4, heads=8, kv_heads=8))
    with tt.simulate(run.arch, blocks=[0, -1]) as simulation:
        result = tt.attention(q, k, v, engine=run.engine, plan=long_plan(run))
    assert simulation.launches[0].grid[0] == 65536 * 8
    for place in (np.s_[:1, :1], np.s_[-1:, -1:]):
        check_attention(result[place], q[place], k[place], v[place])


@pytest.mark.slow
@on_tensor_cores
def test_a_mask_with_offsets_beyond_32_bits(run):
    length = 73728
    mask = np.zeros((length, length), bool)[:, -200:]  # Only the pages that are written take memory.
    mask[-128:] = normal(3, 128, 200) > 0
    q, k, v = inputs(length, 200, heads=1, kv_heads=1)
    with tt.simulate(run.arch, blocks=[0]):
        result, _ = tt.attention(q, k, v, mask=mask, return_lse=True, engine=run.engine, plan=long_plan(run))
    check_attention(result[:, :, -128:], q[:, :, -128:], k, v, mask=mask[-128:])
