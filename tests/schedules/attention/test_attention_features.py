"""Windows, softcap, sinks and lengths, and the work and memory that attention takes."""

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention, inputs
from tests.schedules.marks import every_engine, slow
from tvm_tile.runtime import Runner, trace
from tvm_tile.runtime.call.workspaces import Workspaces
from tvm_tile.schedules.common.views import View

pytestmark = pytest.mark.rotate_engines

on_tensor_cores = pytest.mark.parametrize(
    "engine", [pytest.param("wmma", marks=slow), "mma", pytest.param("wgmma", marks=slow)]
)
DOCUMENTS = np.arange(2048) // 256


def check(run, q, k, v, **options):
    result = run(tt.attention, q, k, v, return_lse=True, **options)
    check_attention(result, q, k, v, **options)
    return result


def with_junk(q, k, v, lengths):
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    return q, k, v


@every_engine
def test_window_softcap_sinks_and_lengths_together(run):
    sinks = np.array([3, -np.inf, 200, -1], "float32")
    for queries, keys, lengths in (150, 400, [400, 131, 0]), (200, 90, [1, 64, 90]):
        arrays = with_junk(*inputs(queries, keys, 32, batch=3, heads=4, value_dim=16), lengths)
        check(run, *arrays, window=(140, 5), softcap=2, sinks=sinks, kv_lengths=np.array(lengths))


@pytest.mark.parametrize("engine", ["cpu", "mma"])
@pytest.mark.parametrize("fill", [8, pytest.param(70, marks=pytest.mark.long)])
def test_wholly_masked_rows_can_follow_a_plain_softmax(run, fill):
    q, k, v = inputs(2, 1000, 16, batch=1, heads=1, kv_heads=1)
    mask = np.float32([[np.finfo("float32").min], [-np.inf]])
    plan = tt.schedules.AttentionPlan(run.engine, 16, 16, (1, 1), 2, fill=fill)
    out = run(tt.attention, q, k, v, mask=mask, empty_rows="nan", plan=plan)
    # The lowest float swallows every score, so that all keys weigh the same.
    np.testing.assert_allclose(out[0, 0, 0], v[0, 0].mean(0, "float64"), atol=1e-4)
    assert np.isnan(out[0, 0, 1]).all()


@every_engine
def test_junk_past_the_end_of_a_cache(run):
    arrays = with_junk(*inputs(3, 3, batch=2, heads=1, kv_heads=1), [1, 3])
    out, _ = check(run, *arrays, kv_lengths=[1, 3])
    np.testing.assert_array_equal(out[0, 0], arrays[2][0, 0, [0, 0, 0]])


@slow
@pytest.mark.parametrize("engine", ["mma", "wgmma", "cpu"])
def test_a_split_cache_counts_its_sink_once(run):
    lengths = np.array([2100, 700], "int32")
    arrays = with_junk(*inputs(2, 2200, batch=2, heads=2, kv_heads=1), lengths)
    check(run, *arrays, causal=True, kv_lengths=lengths, sinks=np.array([7, 8], "float16"))


@slow
@pytest.mark.parametrize(
    "window, causal",
    [
        ([0, np.int64(0)], False),
        ((None, 9), False),
        ((70, None), False),
        ((70, 9), "top_left"),
        ((2**31 - 2**17, 2**40), False),
    ],
)
@pytest.mark.parametrize("engine", ["cpu"])
def test_each_side_of_a_window(run, window, causal):
    for queries, keys in (200, 330), (330, 100):
        check(run, *inputs(queries, keys, 16), window=window, causal=causal)


@slow
@pytest.mark.parametrize(
    "engine, dtype, cap",
    [("mma", "float16", 50), ("mma", "float16", 1e5), ("simt", "float32", 50), ("cpu", "float64", 30)],
)
def test_softcap_is_accurate(run, dtype, cap):
    q, k, v = inputs(70, 90, dtype=dtype)
    # Scores near 0, where tanh cancels, and near the cap, where a GPU's own tanh is coarse.
    for size in 0.01, 1, 30:
        out = run(tt.attention, q * size, k, v, softcap=cap)
        check_attention(out, q * size, k, v, softcap=cap)


@on_tensor_cores
@pytest.mark.parametrize(
    "options, share",
    [
        pytest.param({"window": (128, 128)}, 0.20, id="window"),
        pytest.param({"causal": True}, 0.56, id="causal", marks=slow),
        pytest.param(
            {"mask_mod": lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j]}, 0.16, id="documents", marks=slow
        ),
        pytest.param({"kv_lengths": np.array([256])}, 0.125, id="lengths", marks=slow),
    ],
)
def test_dead_blocks_cost_nothing(engine, options, share):
    run, (q, k, v) = Runner(engine, simulate=True), inputs(2048, 2048, 32, heads=1, kv_heads=1)
    check(run, q, k, v, **options)
    (launch,) = (each for each in run.launches if each.tensor_core_flops)
    assert launch.tensor_core_flops <= share * 4 * 2048 * 2048 * 32
    # Each byte of K and V that is loaded makes one operation for each row of a tile.
    assert launch.tensor_core_flops / (launch.bytes_read["arg1"] + launch.bytes_read["arg2"]) in (64, 128)


def workspace_bytes(run, queries, keys, **options):
    """The size of each array that the call allocates."""
    q, k = (np.broadcast_to(np.zeros(64, "float16"), (1, 2, length, 64)) for length in (queries, keys))
    (function,) = trace(run.target, tt.attention, q, k, k, engine=run.engine, **options)
    views = Workspaces(function).views([View.dense("x", "float16", each.shape) for each in (q, k, k, q)])
    return {view.source: view.size * view.itemsize for view in views}


@slow
@pytest.mark.parametrize("queries", [1, None])
def test_extra_memory_grows_linearly(run, queries):
    usual, tenfold = (
        workspace_bytes(run, queries or n, n, mask_mod=lambda b, h, i, j: i >= j) for n in (4096, 40960)
    )
    # The block map takes 5 bytes for each pair of tiles.
    assert tenfold.pop("lists") + tenfold.pop("states") <= 6 * -(-(queries or 40960) // 64) * (40960 // 32)
    del usual["lists"], usual["states"]
    assert sum(tenfold.values()) <= 10 * sum(usual.values())


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"window": 5}, TypeError, "window"),
        ({"window": (-1, 0)}, ValueError, "None for no limit"),
        ({"window": (1, 2, 3)}, ValueError, r"window must be \(left, right\)"),
        ({"softcap": 0}, ValueError, "softcap must be a positive"),
        ({"softcap": float("nan")}, ValueError, "softcap must be a positive"),
        ({"sinks": normal(0, 3)}, ValueError, "sinks must have an entry for each of Q's heads"),
        ({"kv_lengths": [1, 2]}, ValueError, "kv_lengths must have an entry for each sequence"),
        ({"kv_lengths": 3}, ValueError, r"kv_lengths must be \[batch\]"),
        ({"kv_lengths": [1.0]}, TypeError, "kv_lengths.* must be int32 or int64"),
        ({"q_offsets": [0, 2, 4]}, ValueError, "K must have Q's batch"),
        ({"kv_offsets": [0, 2, 4]}, ValueError, "kv_offsets must have an entry for each sequence"),
        (
            {"kv_offsets": [0, 4], "page_table": [[0]]},
            ValueError,
            "kv_offsets cannot be used with page_table",
        ),
        ({"q_offsets": [0, 4], "mask": np.ones((4, 4), bool)}, ValueError, "use mask_mod"),
        ({"page_table": [[0], [0]]}, ValueError, "page_table must have a row for each sequence"),
        ({"blocks": np.zeros((1, 1, 9, 9), "int32")}, ValueError, "blocks must have the shape"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        tt.attention(*inputs(4, 4), **options)


@slow
@pytest.mark.parametrize("dim, paged", [(128, False), (128, True), (256, False)])
def test_wgmma_has_registers_for_the_options(dim, paged):
    target, q = Runner("wgmma").target, np.empty((2, 16, 4096, dim), "float16")
    k = np.empty((512, 4, 16, dim) if paged else (2, 4, 4096, dim), "float16")
    layout = {"page_table": np.empty((2, 256), "int32")} if paged else {"window": (1024, 0)}
    (function,) = trace(target, tt.attention, q, k, k, softcap=50, kv_lengths=np.int32([1, 1]), **layout)
    check, attention = tt.report(tvm.build(function, target=target)).kernels  # The first checks the lengths.
    assert "HGMMA" in attention.loop
    assert not any(kernel.spill_bytes or kernel.warnings for kernel in (check, attention))


@slow
@pytest.mark.parametrize("dim, options", [(64, {"softcap": 30}), (256, {"return_lse": True})], ids=str)
def test_wgmma_has_registers_for_one_option_at_the_narrowest_and_widest_heads(dim, options):
    target, q = Runner("wgmma").target, np.empty((4, 16, 4096, dim), "float16")
    (function,) = trace(target, tt.attention, q, q[:, :8], q[:, :8], causal=True, **options)
    (kernel,) = tt.report(tvm.build(function, target=target)).kernels
    assert not (kernel.spill_bytes or kernel.warnings)
