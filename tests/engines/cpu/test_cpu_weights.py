"""Quantised and prepacked weights on the CPU."""

import pickle

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul, check_quantized
from tvm_tile.schedules import MatmulPlan, PrepackedPlan

from .test_cpu import call, fenced
from .test_cpu_numbers import HAS_AVX2, HOST

K, N = 300, 83
AVX2 = {"kind": "llvm", "mcpu": "haswell"}
needs_avx2 = pytest.mark.skipif(not HAS_AVX2, reason="this CPU has no AVX2")


def quantized(target, dtype, bits, group, rows, in_panels, precision="full"):
    """Random weights, and what multiplies by them with `rows` rows of A in each block."""
    rng = np.random.default_rng(bits + group)
    values = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (K, N))
    values[:, 0], values[:, 1] = values.min(), values.max()
    scales = normal(1, -(-K // group), N, dtype=dtype)
    weights, plan = tt.pack_weights(values, scales, bits, group), MatmulPlan("cpu", 64, rows, 128)
    weights = tt.prepack(weights) if in_panels else weights
    packed_shape, scales_shape = weights.packed.shape, scales.shape

    @T.prim_func(s_tir=True)
    def layer(a: T.handle, W: T.Buffer(packed_shape, "int32"), S: T.Buffer(scales_shape, dtype), c: T.handle):
        m = T.int32()
        A, C = T.match_buffer(a, (m, K), dtype), T.match_buffer(c, (m, N), dtype)
        T.tt.quantized_matmul(A, W, S, C, group=group, plan=plan, precision=precision)

    module = tvm.build(layer, target=target)
    return (
        values,
        scales,
        lambda a: call(module, a, fenced(weights.packed), scales, np.full((len(a), N), 7, dtype)),
    )


@pytest.mark.parametrize(
    ("target", "dtype", "bits", "group", "rows", "in_panels"),
    [
        (HOST, "float32", 4, 32, 1, False),
        (HOST, "float32", 4, 16, 8, True),
        (HOST, "bfloat16", 4, 64, 48, False),
        pytest.param(AVX2, "float16", 8, 256, 4, False, marks=needs_avx2),
        ("llvm", "float32", 8, 64, 48, True),
    ],
)
def test_each_form_of_quantised_product(target, dtype, bits, group, rows, in_panels):
    values, scales, multiply = quantized(target, dtype, bits, group, rows, in_panels)
    a = normal(2, 15, K, dtype=dtype)
    check_quantized(multiply(a), a, values, scales, group)


@needs_avx2
@pytest.mark.parametrize(
    ("target", "bits", "group", "rows", "in_panels"),
    [(HOST, 4, 32, 6, True), (HOST, 8, 128, 1, False), (AVX2, 4, 64, 1, False), (AVX2, 8, 16, 2, True)],
)
def test_int8_precision_rounds_each_group_of_activations(target, bits, group, rows, in_panels):
    values, scales, multiply = quantized(target, "float32", bits, group, rows, in_panels, "int8")
    a = normal(2, 7, K, dtype="float32")
    a[0], a[1], a[2, :group], a[3] = 1, -1, 0, a[3] * 1e-30
    rounded = np.zeros(a.shape)
    for start in range(0, K, group):
        part = a[:, start : start + group].astype(float)
        unit = np.maximum(abs(part).max(axis=1, keepdims=True), 1e-300) / 127
        rounded[:, start : start + group] = np.rint(part / unit) * unit
    weights = values * np.repeat(scales.astype(float), group, axis=0)[:K]
    assert (abs(multiply(a) - rounded @ weights) <= 1e-6 * (abs(rounded) @ abs(weights))).all()

    a[4, 5], a[5, 200] = np.nan, np.inf
    assert list(np.isfinite(multiply(a)).any(axis=1)) == [True, True, True, True, False, False, True]


@pytest.mark.parametrize(
    ("a_shape", "n"), [((600,), 130), ((2, 4, 1024), 64), ((300, 70), 1), ((3, 0), 5), ((3, 9), 0)]
)
def test_prepacked_weights(a_shape, n):
    a, w, bias = (normal(0, *shape, dtype="float32") for shape in (a_shape, (n, a_shape[-1]), (n,)))
    weights = pickle.loads(pickle.dumps(tt.prepack(w.T)))
    assert weights.shape == w.T.shape
    weights = weights._replace(panels=fenced(weights.panels)) if w.size else weights
    check_matmul(tt.matmul(a, weights, bias, "relu"), a, w.T, bias, "relu")


@needs_avx2
def test_prepacked_weights_meet_every_count_of_few_rows():
    """With 16 registers, a strip of two or three rows has more sums than those."""
    rng = np.random.default_rng(0)
    a, w = (rng.integers(-4, 5, shape).astype("float32") for shape in ((13, K), (K, N)))

    @T.prim_func(s_tir=True)
    def layer(a: T.handle, W: T.Buffer((2, K, 64), "float32"), c: T.handle):
        m = T.int32()
        A, C = T.match_buffer(a, (m, K), "float32"), T.match_buffer(c, (m, N), "float32")
        T.tt.prepacked_matmul(A, W, C, plan=PrepackedPlan("cpu", 32, 512))

    module = tvm.build(layer, target=AVX2)
    for m in range(1, 14):
        c = call(module, a[:m], tt.prepack(w).panels, np.full((m, N), np.nan, "float32"))
        np.testing.assert_array_equal(c, a[:m] @ w)


@pytest.mark.parametrize(
    ("m", "k", "dtype"),
    [
        (3, 77, "float32"),
        (1, 17000, "float32"),
        *(
            pytest.param(m, 77, dtype, marks=pytest.mark.long)
            for m in (2, 3, 7)
            for dtype in ("float64", "int8")
        ),
    ],
)
def test_a_few_rows_by_weights_that_are_read_in_place(m, k, dtype):
    """The sums of dot products are folded four at a time, and 1031 columns leave some over."""
    rng = np.random.default_rng(m)
    a, w = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((m, k), (1031, k)))
    np.testing.assert_array_equal(tt.matmul(a, w.T), a.astype("float64") @ w.T.astype("float64"))


def test_prepacked_panels_may_be_a_view():
    a, w = normal(0, 5, 600, dtype="float32"), normal(1, 600, 100, dtype="float32")
    weights = tt.prepack(w)
    apart = np.repeat(weights.panels, 2, axis=1)[:, ::2]
    check_matmul(tt.matmul(a, weights._replace(panels=apart)), a, w)


def test_prepacked_quantised_weights_are_the_same_matrix():
    rng, a = np.random.default_rng(0), normal(0, 3, K, dtype="float32")
    values, zeros = rng.integers(0, 16, (K, N)), rng.integers(0, 16, (5, N))
    plain = tt.pack_weights(values, normal(1, 5, N, dtype="float32"), 4, 64, zeros)
    weights = pickle.loads(pickle.dumps(tt.prepack(tt.prepack(plain))))
    assert (weights.shape, weights.bits) == ((K, N), 4)
    np.testing.assert_array_equal(weights.dequantize(), plain.dequantize())
    apart = np.repeat(weights.packed, 2, axis=2)[..., ::2]
    check_matmul(tt.matmul(a, weights._replace(packed=apart)), a, plain.dequantize())
    with pytest.raises(ValueError, match="a panel for each"):
        tt.matmul(a, weights._replace(scales=weights.scales[..., :50]))
    with tt.simulate("sm_80"), pytest.raises(ValueError, match="for the CPU"):
        tt.matmul(a, weights)


def test_prepacked_weights_refuse_what_does_not_suit():
    a, weights = np.ones((2, 8), "float32"), tt.prepack(np.ones((8, 70), "float32"))
    with pytest.raises(TypeError, match="float32 or float64"):
        tt.prepack(np.ones((8, 8), "float16"))
    with pytest.raises(ValueError, match="inner size"):
        tt.matmul(a[:, :7], weights)
    with pytest.raises(ValueError, match="a panel for each"):
        tt.matmul(a, weights._replace(columns=200))
    with pytest.raises(TypeError, match="one dtype"):
        tt.matmul(a.astype("float64"), weights)
    with tt.simulate("sm_80"), pytest.raises(ValueError, match="for the CPU"):
        tt.matmul(a, weights)
