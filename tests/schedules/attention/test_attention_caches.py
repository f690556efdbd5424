"""Wide heads, V as a view of K, and float8 caches."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention, inputs, paged
from tests.schedules.marks import slow
from tvm_tile.engines import Unsupported
from tvm_tile.runtime import Runner, trace

long = pytest.mark.long
LENGTHS = np.int32([70, 19])


def engines(*quick):
    every = "cpu", "simt", "wmma", "mma", "wgmma"
    return pytest.mark.parametrize(
        "engine", [pytest.param(x, marks=[] if x in quick else long) for x in every]
    )


def check(run, q, k, v, **options):
    check_attention(run(tt.attention, q, k, v, return_lse=True, **options), q, k, v, **options)


def cache_bytes(run):
    (launch,) = run.launches
    return sum(size for name, size in launch.bytes_read.items() if name != "arg0")


@engines("cpu", "wgmma")
def test_the_widest_heads(run):
    check(run, *inputs(70, 40, 576, heads=1, kv_heads=1, value_dim=512), causal=True)


@engines("mma")
def test_a_latent_cache_is_read_once(engine):
    run, (q, k, _) = Runner(engine, simulate=True), inputs(1, 70, 576, heads=8, kv_heads=1)
    check(run, q, k, k[..., :512])
    assert engine == "cpu" or cache_bytes(run) == k.nbytes


def test_calls_with_one_layout_tell_a_view_of_k_from_another_array():
    q, k, other = inputs(5, 33, 48, dtype="float32")
    for v in 2 * [k[..., :20], other[..., :20], k[..., 28:]]:
        check(Runner("cpu"), q, k, v)


@slow
def test_tvmscript_reads_a_region_of_k_once():
    @T.prim_func(s_tir=True)
    def latent(
        Q: T.Buffer((1, 4, 1, 96), "float16"),
        KV: T.Buffer((1, 1, 50, 96), "float16"),
        Out: T.Buffer((1, 4, 1, 64), "float16"),
    ):
        T.tt.attention(Q, KV, KV[:, :, :, 32:96], Out)

    run, (q, k, _) = Runner("mma", simulate=True), inputs(1, 50, 96, heads=4, kv_heads=1)
    out = np.empty((1, 4, 1, 64), "float16")
    run.build(latent)(q, k, out)
    check_attention(out, q, k, k[..., 32:])
    assert cache_bytes(run) == k.nbytes


def scales_of(seed, *shape):
    """With few bits, so that the reference's inputs are exact in 16."""
    return np.random.default_rng(seed).integers(1, 12, shape).astype("float32") / 8


def widened(x, scales, dtype="float16"):
    return (x.astype("float32") * scales[..., None]).astype(dtype)


@engines("cpu", "wgmma")
def test_a_float8_cache_with_a_scale_for_each_head(run):
    q, k, v = inputs(70, 70, 72, heads=4, dtype="bfloat16")
    k, v, k_scale, v_scale = (
        k.astype("float8_e5m2"),
        v.astype("float8_e5m2"),
        -scales_of(0, 2, 1),
        scales_of(1, 1),
    )
    result = run(tt.attention, q, k, v, k_scale=k_scale, v_scale=v_scale, causal=True, return_lse=True)
    check_attention(result, q, widened(k, k_scale, q.dtype), widened(v, v_scale, q.dtype), causal=True)


@engines("mma")
@pytest.mark.parametrize("is_latent", [False, pytest.param(True, marks=long)])
def test_float8_pages_with_a_scale_for_each_key(run, is_latent):
    q, k, v = inputs(2, 70, 80, batch=2, heads=4)
    k, v, scales = k.astype("float8_e4m3fn"), v.astype("float8_e4m3fn"), scales_of(0, 2, 2, 2, 70)
    page = 64 if is_latent else 16
    keys, values, table = paged(k, v, LENGTHS, page)
    k_scale, v_scale, _ = paged(*scales[..., None], LENGTHS, page)
    if is_latent:
        v, values = k[..., :48], keys[..., :48]
    options = {"k_scale": k_scale[..., 0], "v_scale": v_scale[..., 0], "page_table": table}
    result = run(tt.attention, q, keys, values, kv_lengths=LENGTHS, return_lse=True, **options)
    check_attention(result, q, widened(k, scales[0]), widened(v, scales[1]), kv_lengths=LENGTHS)


@pytest.mark.parametrize("engine", ["cpu", pytest.param("simt", marks=long)])
def test_shards_of_wide_heads_merge(run):
    q, k, v = inputs(3, 20, 512)
    parts = [
        tt.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True) for keys in (slice(9), slice(9, 20))
    ]
    check_attention(run(tt.merge_attention, *zip(*parts, strict=True)), q, k, v)


Q, K, V = inputs(4, 4)
K8, WIDE = K.astype("float8_e4m3fn"), inputs(4, 4, 512)
LSE = normal(0, 1, 2, 4, dtype="float32")


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tt.attention(*inputs(4, 4, 584, value_dim=8)), ValueError, "dim of K is at most 576"),
        (lambda: tt.attention(*inputs(4, 4, 576)), ValueError, "dim of V is at most 512"),
        (lambda: tt.attention(Q, K8, V), TypeError, "K and V one float8"),
        (lambda: tt.attention(Q, K, V, k_scale=2.0), TypeError, "for a float8 K and V"),
        (lambda: tt.attention(Q, K8, K8, v_scale=np.ones(2)), ValueError, "v_scale must broadcast"),
        (lambda: Runner("wmma", "sm_75")(tt.attention, *WIDE), Unsupported, "512 and 512 .* shared memory"),
        (lambda: tt.attention_backward(Q, Q, K8, K8, Q, LSE), TypeError, "not float8"),
        (
            lambda: Runner("mma")(tt.attention_backward, WIDE[0], *WIDE, WIDE[0], LSE),
            Unsupported,
            "up to 256",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "arch, queries, dim, dtype",
    [
        pytest.param("sm_90a", 2048, 512, "bfloat16", marks=slow),
        pytest.param("sm_90a", 1, 576, "bfloat16", marks=long),
        pytest.param("sm_90a", 1, 576, "float8_e4m3fn", marks=long),
        pytest.param("sm_90a", 2048, 128, "float8_e4m3fn", marks=long),
        pytest.param("sm_80", 2048, 512, "bfloat16", marks=long),
        pytest.param("sm_80", 1, 576, "bfloat16", marks=long),
        pytest.param("sm_89", 1, 128, "float8_e4m3fn", marks=long),
    ],
)
def test_default_plans_do_not_spill(arch, queries, dim, dtype):
    target = Runner(None, arch).target
    q, k = np.empty((2, 64, queries, dim), "bfloat16"), np.empty((2, 1, 2048, dim), dtype)
    v = k[..., :512] if dim == 576 else np.empty_like(k)
    (function,) = trace(target, tt.attention, q, k, v, causal=True)
    kernels = tt.report(tvm.build(function, target=target)).kernels
    assert not any(kernel.spill_bytes or kernel.warnings for kernel in kernels)
