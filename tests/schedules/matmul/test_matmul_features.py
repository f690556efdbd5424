"""Bias and epilogues."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import EPILOGUES, check_matmul
from tvm_tile.runtime import Runner
from tvm_tile.schedules.matmul_plan import matmul_plans, plan_matmul


def engines(*names):
    return pytest.mark.parametrize("engine", names)


def test_bias_and_gelu_are_one_launch(engine):
    run = Runner(engine, simulate=True)
    for m, n, k in [(200, 136, 96), (137, 264, 8)]:
        a, b, bias = normal(0, m, k), normal(1, k, n), normal(2, n)
        check_matmul(run(tt.matmul, a, b, bias, "gelu"), a, b, bias, "gelu")
        assert len(run.launches) == (engine != "cpu")


@pytest.mark.rotate_engines
@pytest.mark.parametrize(
    "weights", ["plain", *(pytest.param(x, marks=pytest.mark.long) for x in ("split", "packed"))]
)
def test_a_gate_and_a_residual_follow_the_activation(run, weights):
    m, n, k = (3, 72, 4096) if weights == "split" else (37, 72, 48)
    dtype = "float32" if run.engine == "cpu" else "float16"
    a, b, bias, gate, residual = (
        np.round(normal(seed, *shape, dtype=dtype) / 2)
        for seed, shape in enumerate([(2, m, k), (k, n), (n,), (2, m, n), (2, m, n)])
    )
    given = b
    if weights == "packed":
        gate = gate[0, 0]
        given = tt.pack_weights(b.astype("int8"), np.ones((1, n), dtype), bits=4, group=None)
    exact = np.maximum(a.astype("float64") @ b + bias, 0) * gate + residual
    np.testing.assert_array_equal(run(tt.matmul, a, given, bias, "relu", gate=gate, residual=residual), exact)
    if run.engine == "cpu":
        result = tt.matmul(a, tt.prepack(b), bias, "relu", gate=gate, residual=residual)
        np.testing.assert_array_equal(result, exact)


@engines(pytest.param("mma", marks=pytest.mark.slow), "cpu")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh", "silu"])
def test_named_epilogues_keep_the_precision_of_their_result(run, name, dtype):
    # With K = 0 the epilogue sees the bias exactly. Each row is judged alone, so small results count too.
    bias = np.linspace(-5, 12, 32 * 64).reshape(32, 64).astype("float32")
    bias[-1, :5] = np.nan, np.inf, -3e38, -1e4, 0
    a, b = normal(0, 32, 0), normal(1, 0, 64)
    result = run(tt.matmul, a, b, bias, name, dtype)
    for row, own in zip(result, bias, strict=True):
        check_matmul(row, a[0], b, own, name)


@engines("cpu")
def test_gelu_for_short_results_is_right_at_every_float16(run):
    x = np.arange(2**16, dtype="uint16").view("float16")
    x = x[np.isfinite(x)]
    result = run(tt.matmul, np.ones(1, "float16"), x[None], epilogue="gelu").astype("float64")
    exact = EPILOGUES["gelu"](x.astype("float64"))
    last_place = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(exact), 2.0**-14))) - 10)
    assert (np.abs(result - exact) <= 0.52 * last_place).all()


@engines("cpu")
def test_epilogues_in_float64(run):
    a, b, bias = (normal(n, *shape, dtype="float64") for n, shape in enumerate([(9, 3), (3, 20), (20,)]))
    for name in ("gelu", "gelu_tanh", "silu"):
        check_matmul(run(tt.matmul, a, b, bias, name), a, b, bias, name)


@pytest.mark.slow
@engines("wgmma", "cpu")
@pytest.mark.parametrize("shape", [(), (70, 1), (70, 72), (3, 1, 72)])
def test_a_bias_broadcasts(run, shape):
    a, b, bias = normal(0, 3, 70, 40), normal(1, 40, 72), normal(2, *shape)
    check_matmul(run(tt.matmul, a, b, bias), a, b, bias)


@engines("cpu")
def test_a_bias_with_vectors(run):
    for left, right, shape in [
        ((8,), (8, 5), (5,)),
        ((5, 8), (8,), (5,)),
        ((8,), (8,), ()),
        ((2, 5, 8), (8,), (2, 1)),
    ]:
        a, b, bias = normal(0, *left), normal(1, *right), normal(2, *shape)
        check_matmul(run(tt.matmul, a, b, bias, "relu"), a, b, bias, "relu")


@engines("mma", "cpu")
def test_an_epilogue_is_a_function_that_may_read_arrays(run):
    a, b, bias = normal(0, 40, 24), normal(1, 24, 40), normal(2, 40)
    cap = np.array([3], "float32")

    def capped(a, b, bias, cap, engine):
        return tt.matmul(a, b, bias, lambda x: cap[0] * T.tanh(x / cap[0]), "float32", engine=engine)

    for cap[0] in (3, 50):
        result = run(capped, a, b, bias, cap)
        check_matmul(result, a, b, bias, lambda x: cap[0] * np.tanh(x / cap[0]))


def test_two_epilogues_with_one_name_are_two_kernels():
    a = normal(0, 4, 4, dtype="float32")
    for epilogue in (lambda x: x + 1, lambda x: x * 2):
        check_matmul(tt.matmul(a, a, epilogue=epilogue), a, a, epilogue=epilogue)


@engines("mma")
def test_a_split_product_is_finished_once_in_the_merge(engine):
    run = Runner(engine, simulate=True)
    a, b, bias = normal(0, 16, 16392), normal(1, 16392, 24), normal(2, 24) * 100
    check_matmul(run(tt.matmul, a, b, bias, "relu"), a, b, bias, "relu")
    assert len(run.launches) == 2


def test_fused_and_quantised_products_split_as_others_do():
    target, sizes = Runner("mma").target, (1, 16, 256, 8192)
    for options in ({}, {"fused": True}, {"weight_bits": 4}):
        assert plan_matmul(target, "float16", None, *sizes, **options).fill


@engines(pytest.param("wmma", marks=pytest.mark.slow), "cpu")
def test_a_script_with_symbolic_sizes_survives_printing(run):
    engine = run.engine

    @T.prim_func(s_tir=True)
    def layer(a: T.handle, b: T.handle, r: T.handle, c: T.handle):
        m, n, k, rows, columns = T.int32(), T.int32(), T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (m, k), "float16")
        B = T.match_buffer(b, (k, n), "float16")
        R = T.match_buffer(r, (rows, columns), "float16")
        C = T.match_buffer(c, (m, n), "float16")
        T.tt.matmul(A, B, C, bias=R, epilogue=lambda x: T.max(x, x / 8), engine=engine)

    parsed = tvm.script.from_source(layer.script())
    tvm.ir.assert_structural_equal(parsed, layer)
    built = run.build(parsed)
    for m, n, k, shape in [
        (40, 72, 16, (40, 72)),
        (40, 72, 16, (1, 72)),
        (40, 72, 16, (40, 1)),
        (5, 7, 3, (5, 7)),
    ]:
        a, b, bias, c = normal(0, m, k), normal(1, k, n), normal(2, *shape), np.empty((m, n), "float16")
        built(a, b, bias, c)
        check_matmul(c, a, b, bias, lambda x: np.maximum(x, x / 8))
    with pytest.raises(ValueError, match=r"bias of shape .* does not broadcast"):
        built(a, b, normal(2, 2, 7), c)


@pytest.mark.slow
@engines("mma", "wgmma")
def test_finishing_leaves_the_main_loop_alone(engine):
    a, target = normal(0, 256, 256), Runner(engine).target
    plan = matmul_plans(target, "float16", engine)[0]
    plain, fused = (
        tt.report(
            tvm.build(tt.runtime.trace(target, tt.matmul, a, a, *more, plan=plan)[0], target=target)
        ).kernels[0]
        for more in [(), (a[0], "gelu")]
    )
    assert fused.loop_size <= plain.loop_size + 2
    assert not fused.spill_bytes and not fused.warnings


HALF, BYTES = np.ones((4, 4), "float16"), np.ones((4, 4), "int8")


@pytest.mark.parametrize(
    "a, options, error, message",
    [
        (HALF, {"bias": HALF[:3]}, ValueError, r"bias of shape \(3, 4\) does not broadcast to \(4, 4\)"),
        (HALF, {"bias": np.ones((2, 4, 4), "float16")}, ValueError, "bias of shape"),
        (HALF, {"bias": BYTES}, TypeError, "bias must be a float"),
        (HALF, {"bias": HALF.astype(ml_dtypes.float8_e5m2)}, TypeError, "bias must be a float of 16 bits"),
        (BYTES, {"bias": HALF}, TypeError, "bias must be an integer"),
        (HALF, {"epilogue": "swish"}, ValueError, "epilogue must be a function or one of 'relu'"),
        (HALF, {"epilogue": 3}, TypeError, "epilogue must be a name or a function"),
        (HALF, {"epilogue": lambda x, y: x}, TypeError, "must take 1 positional argument"),
        (HALF, {"epilogue": lambda x: x if x > 0 else 0}, TypeError, "T.if_then_else"),
        (BYTES, {"epilogue": "gelu"}, TypeError, "needs a float result"),
        (HALF, {"precision": "fast"}, TypeError, "precision"),
        (HALF, {"scale_a": HALF[0]}, ValueError, r"scale_a of shape \(4,?\) does not broadcast to \(4, 1\)"),
        (
            HALF,
            {"scale_b": HALF[:, :1]},
            ValueError,
            r"scale_b of shape \(4, 1\) does not broadcast to \(1, 4\)",
        ),
        (BYTES, {"scale_a": HALF[:, :1], "out_dtype": "int32"}, TypeError, "there is a scale"),
    ],
)
def test_refusals(a, options, error, message):
    with pytest.raises(error, match=message):
        tt.matmul(a, a, **options)


def test_a_result_cannot_overwrite_its_bias():
    bias = HALF.copy()
    with pytest.raises(ValueError, match="out overlaps bias"):
        tt.matmul(HALF, HALF, bias[0], out=bias)
    assert (bias == 1).all()
