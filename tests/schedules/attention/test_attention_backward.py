"""Attention's backward pass and dropout."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import inputs, packed
from tests.schedules.marks import slow
from tvm_tile.runtime import Runner, trace
from tvm_tile.schedules import AttentionBackwardPlan

torch = pytest.importorskip("torch")
from tests.references.attention_gradients import assert_gradient, check_gradients, gradients  # noqa: E402

long = pytest.mark.long
on_cpu = pytest.mark.parametrize("engine", ["cpu"])
GPUS = ("wgmma", "mma", "wmma", "simt")
DOCUMENTS = np.arange(2048) // 300


def cpu_and(*engines):
    """The other engines are `long`."""
    rest = [pytest.param(each, marks=slow if each in engines else long) for each in GPUS]
    return pytest.mark.parametrize("engine", [pytest.param("cpu", marks=[] if engines else slow), *rest])


def backward(run, dout, q, k, v, dlse=None, deterministic=False, plan=None, **options):
    """The forward pass runs on the CPU, which is quicker than the simulator."""
    out, lse = tt.attention(q, k, v, return_lse=True, engine="cpu", **options)
    options["return_dmask"] = "mask" in options and options["mask"].dtype != bool
    options["return_dsinks"] = "sinks" in options
    arrays = dout, q, k, v, out, lse
    return run(tt.attention_backward, *arrays, dlse=dlse, deterministic=deterministic, plan=plan, **options)


def dout_for(q, v):
    return normal(7, *q.shape[:3], v.shape[3], dtype=q.dtype)


def check(run, q, k, v, deterministic=False, plan=None, reference=(), **options):
    """`reference` has the options that the reference takes in another form."""
    results = backward(run, dout_for(q, v), q, k, v, deterministic=deterministic, plan=plan, **options)
    options = {name: x for name, x in options.items() if name not in ("dropout", "seed")}
    check_gradients(results, dout_for(q, v), q, k, v, **options | dict(reference))
    return results


@cpu_and("wgmma")
def test_causal_with_grouped_heads(run):
    check(run, *inputs(150, 200, 32, heads=2, kv_heads=1), causal=True)


@cpu_and()
def test_window_softcap_sinks_lengths_and_lse_together(run):
    q, k, v = inputs(90, 140, 24, batch=3, heads=2, kv_heads=1, value_dim=16, dtype="bfloat16")
    lengths = np.array([140, 37, 0])
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    options = {"window": (40, 5), "softcap": 2, "sinks": np.float32([3, -1]), "kv_lengths": lengths}
    dq, dk, dv, _ = check(run, q, k, v, True, dlse=normal(8, 3, 2, 90, dtype="float32"), **options)
    assert not dq[1, :, :48].any() and not dq[2].any(), "rows with no key"
    assert not dk[1, :, 37:].any() and not dv[2].any(), "keys past the end"


@long
@pytest.mark.parametrize("engine", GPUS)
def test_tiles_of_queries_start_where_the_window_does(run):
    q, k, v = inputs(170, 300, 32, batch=2, heads=4, kv_heads=1)
    check(run, q, k, v, window=(37, 21))
    check(run, q, k, v, window=(150, 3), causal="top_left", kv_lengths=np.array([300, 77]))


@long
def test_a_float_mask_has_a_gradient_however_it_is_broadcast(run):
    arrays = inputs(70, 75, 16, batch=2, heads=2, kv_heads=1)
    for shape in (2, 2, 70, 75), (70, 75), (2, 1, 1, 75), (2, 70, 1):
        mask = normal(5, *shape)
        mask.reshape(-1)[::7] = -np.inf
        # Without the LSE's gradient, that of a mask which moves a whole row would be 0.
        check(run, *arrays, mask=mask, causal="top_left", dlse=normal(8, 2, 2, 70, dtype="float32"))


@long
def test_a_row_under_a_vast_bias_still_averages_its_keys(run):
    mask = np.zeros((70, 75), "float32")
    mask[3], mask[:, 60:] = np.finfo("float32").min, np.finfo("float32").min
    check(run, *inputs(70, 75, 16, dtype="bfloat16"), mask=mask, reference={"mask": mask / 2})


@cpu_and()
def test_functions(run):
    slopes, documents = np.float32([0.5, 0.25]), np.arange(200) // 70
    reference = {
        "score_mod": lambda s, b, h, i, j: s * s.sigmoid() - torch.tensor(slopes)[h] * (i - j).abs() / 8,
        "mask_mod": lambda b, h, i, j: (torch.tensor(documents)[i] == torch.tensor(documents)[j]) | (j < h),
    }
    check(
        run,
        *inputs(200, 200, 16, heads=2, kv_heads=1),
        score_mod=lambda s, b, h, i, j: s * T.sigmoid(s) - slopes[h] * T.abs(i - j) / 8,
        mask_mod=lambda b, h, i, j: (documents[i] == documents[j]) | (j < h),
        reference=reference,
    )


def every_function(m, s):
    """`m` is T or torch."""
    unit, large = m.tanh(s) / 2, s * s + 2
    total = m.exp(unit) + m.exp2(unit) + m.log(large) + m.log2(large) + m.log10(large) + m.log1p(large)
    total += m.sqrt(large) + m.rsqrt(large) + m.sigmoid(s) + m.erf(s) + m.sin(s) + m.cos(s) + m.tan(unit)
    total += m.asin(unit) - m.acos(unit) + m.atan(s) + m.sinh(unit) + m.cosh(unit) + m.asinh(s)
    total += m.acosh(large) + m.atanh(unit) + m.abs(s) + m.floor(s) + m.pow(large, unit) + m.hypot(s, large)
    return (total + m.atan2(s, large) + m.max(s, unit) + m.min(s, unit) * 3 + s / large) / 8


@long
@on_cpu
def test_the_derivative_of_each_function_in_float64(run):
    check(
        run,
        *inputs(9, 20, 8, dtype="float64"),
        score_mod=lambda s, b, h, i, j: T.Select(j % 5 > 0, every_function(T, s), T.float64(1)),
        reference={"score_mod": lambda s, b, h, i, j: torch.where(j % 5 > 0, every_function(torch, s), 1)},
    )


@cpu_and()
def test_packed_batches(run):
    q_lengths, kv_lengths = [70, 0, 5, 130], [150, 9, 0, 66]
    q, k, v = inputs(130, 150, 16, batch=4, heads=2, kv_heads=1)
    dout = dout_for(q, v)
    sides = (dout, q_lengths), (q, q_lengths), (k, kv_lengths), (v, kv_lengths)
    arrays, offsets = zip(*(packed(*each) for each in sides), strict=True)
    arrays = [np.pad(x, [(0, 0), (0, 0), (0, 3), (0, 0)], constant_values=np.nan) for x in arrays]
    options = {"causal": True, "mask_mod": lambda b, h, i, j: (j < 3) | (j >= 128)}
    results = backward(run, *arrays, q_offsets=offsets[1], kv_offsets=offsets[2], **options)

    def whole(dtype):
        parts = [
            gradients(dtype, *(x[b : b + 1, :, : lengths[b]] for x, lengths in sides), **options)
            for b in range(4)
        ]
        return [np.concatenate(each, axis=2) for each in zip(*parts, strict=True)]

    for result, exact, plain in zip(results, whole("float64"), whole("float16"), strict=True):
        assert_gradient(result[:, :, :-3], exact, plain)
        assert not result[:, :, -3:].any(), "rows in no sequence"


@long
@on_cpu
def test_views_empty_arrays_and_copies_of_dq(run):
    q, k, v = inputs(150, 200, 32, heads=2, kv_heads=1)
    for plan in AttentionBackwardPlan("cpu", 32, 16, fill=3), AttentionBackwardPlan("cpu", 16, 32):
        check(run, q[:, :, ::-2], k[:, :, 1:], v[:, :, 1:], causal=True, plan=plan)
    for arrays in (q[:, :, :0], k, v), (q, k[:, :, :0], v[:, :, :0]), (q[:0], k[:0], v[:0]):
        results = backward(run, dout_for(arrays[0], v), *arrays, causal=True)
        assert [x.shape for x in results] == [x.shape for x in arrays] and not any(x.any() for x in results)


@long
@pytest.mark.parametrize(
    "engine, options, share",
    [
        ("mma", {"causal": True}, 0.65),
        ("wgmma", {"causal": True}, 0.65),
        ("wgmma", {}, 1),
        ("wmma", {"window": (64, 0)}, 0.4),
        ("wgmma", {"window": (64, 0), "deterministic": True}, 0.4),
        ("mma", {"mask_mod": lambda b, h, i, j: i // 128 == j // 128}, 0.25),
    ],
)
def test_tensor_work_is_within_the_forwards_and_skips_dead_blocks(engine, options, share):
    run, (q, k, v) = Runner(engine, simulate=True), inputs(512, 512, 32, heads=1, kv_heads=1)
    check(run, q, k, v, **options)
    work = sum(each.tensor_core_flops for each in run.launches)
    assert work <= share * 10 * 512 * 512 * 32
    run(tt.attention, q, k, v, **{name: x for name, x in options.items() if name != "deterministic"})
    assert work <= 2.6 * sum(each.tensor_core_flops for each in run.launches)


@long
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"deterministic": True},
        {"softcap": 30, "dropout": 0.1, "seed": 0},
        {"q_offsets": [0, 9, 2048], "kv_offsets": [0, 9, 2048], "window": (1023, 0)},
        {"mask_mod": lambda b, h, i, j: DOCUMENTS[i] == DOCUMENTS[j]},
    ],
    ids="-".join,
)
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80", "sm_75"])
def test_no_default_plan_spills(arch, dim, options):
    target = {"kind": "cuda", "arch": arch}
    q, k = (np.empty((1, heads, 2048, dim), "float16") for heads in (32, 8))
    arrays = q, q, k, k, q, np.empty(q.shape[:3], "float32")
    (function,) = trace(target, tt.attention_backward, *arrays, causal=True, **options)
    kernels = tt.report(tvm.build(function, target=target)).kernels
    assert not any(kernel.spill_bytes or kernel.warnings for kernel in kernels)


@long
@pytest.mark.parametrize(
    "arch, dtype", [("sm_90a", "float16"), ("sm_80", "bfloat16"), ("sm_75", "float16"), ("sm_86", "float32")]
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_smallest_tiles_for_the_widest_heads(arch, dtype, deterministic):
    arrays = inputs(70, 90, 256, heads=2, kv_heads=1, dtype=dtype)
    check(Runner(arch=arch, simulate=True), *arrays, deterministic, causal=True, softcap=20)


@long
@pytest.mark.parametrize("engine", GPUS)
def test_a_block_adds_several_key_tiles_to_its_copy_of_dq(run):
    plan = AttentionBackwardPlan(run.engine, 64, 64, (4, 2), 2, fill=2, slices=2)
    check(run, *inputs(150, 300, 64, heads=2, kv_heads=1), True, plan, causal=True)


def kept_by_dropout(run, shape, **options):
    """Read from the forward pass, with even weights and the identity for V."""
    *batch, _, keys = shape
    v = np.broadcast_to(np.eye(keys, dtype="float16"), (*batch, keys, keys))
    return run(tt.attention, np.zeros((*shape[:3], 16), "float16"), v[..., :16], v, **options) != 0


@long
def test_both_passes_drop_the_same_weights_on_every_engine(run):
    options = {"dropout": 0.3, "seed": np.array([2**40 + 5])}
    kept = kept_by_dropout(run, (2, 2, 70, 80), **options)
    check(run, *inputs(70, 80, 16, batch=2, kv_heads=1), reference={"factors": kept / 0.7}, **options)


@on_cpu
def test_dropout_is_even_and_independent(run):
    kept = np.stack([kept_by_dropout(run, (4, 4, 256, 80), dropout=0.3, seed=x) for x in (0, 1, 2**32, -1)])
    noise = (kept - 0.7) / np.sqrt(0.21)
    pairs = [noise * np.roll(noise, step, axis) for axis in range(5) for step in (1, 2)]
    corners = pairs[-2] * np.roll(pairs[-2], 1, 3)
    for each in noise, corners, *pairs:
        assert abs(each.mean()) * np.sqrt(each.size) < 5
    assert not kept_by_dropout(run, (1, 1, 8, 80), dropout=1, seed=0).any()


@pytest.mark.parametrize(
    "error, message, changes",
    [
        (ValueError, "dO must have the shape of O", {"dout": np.zeros((1, 2, 9, 16), "float16")}),
        (TypeError, "dO must have the dtype of Q", {"dout": np.zeros((1, 2, 8, 16), "float32")}),
        (ValueError, "lse must have", {"lse": np.zeros((1, 2, 7), "float32")}),
        (ValueError, "needs sinks to be given", {"return_dsinks": True}),
        (ValueError, "array of floats", {"return_dmask": True, "mask": np.ones(8, bool)}),
        (ValueError, "dropout needs a seed", {"dropout": 0.5}),
        (ValueError, "from 0 to 1", {"dropout": 2, "seed": 0}),
        (ValueError, "deterministic", {"deterministic": True, "plan": AttentionBackwardPlan("cpu", 16, 16)}),
        (NotImplementedError, "applies fmod", {"score_mod": lambda s, b, h, i, j: T.fmod(s, s * s)}),
    ],
)
def test_bad_arguments(error, message, changes):
    arguments = dict.fromkeys(("dout", "q", "k", "v", "out"), np.zeros((1, 2, 8, 16), "float16"))
    with pytest.raises(error, match=message):
        tt.attention_backward(**arguments | {"lse": np.zeros((1, 2, 8), "float32")} | changes)


def test_a_captured_parameter_is_refused():
    x, bias = torch.zeros(1, 2, 8, 16), torch.zeros(2, requires_grad=True)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="bias, which score_mod captures"):
        tt.attention_backward(x, x, x, x, x, x[..., 0], score_mod=lambda s, b, h, i, j: s + bias[h])
