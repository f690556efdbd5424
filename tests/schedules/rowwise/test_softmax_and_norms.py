"""softmax, rms_norm and layer_norm, from arrays and from TVMScript."""

from __future__ import annotations

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.reductions import check, layer_norm, rms_norm, softmax
from tvm_tile.runtime import Runner
from tvm_tile.runtime.cache import kernels
from tvm_tile.schedules import RowPlan

both = pytest.mark.parametrize("engine", ["simt", "cpu"])
slow_on_simt = pytest.mark.parametrize("engine", [pytest.param("simt", marks=pytest.mark.slow), "cpu"])
whole_or_split = pytest.mark.parametrize("split", [False, True])


def plan_for_1001(engine, split):
    return RowPlan(engine, 2, 64, 1, 2 if split else 16, split)


@slow_on_simt
@whole_or_split
def test_softmax_of_any_length_and_extreme_values(run, engine, split):
    plan = plan_for_1001(engine, split)
    for length in (1, 17, 200, 1001):
        x = 4 * normal(length, 3, length, dtype="float32")
        check(run(tt.softmax, x, plan=plan), softmax, x)
    x = normal(0, 7, 1001, dtype="float32")
    x[0] -= 1e4
    x[1] += 1e4
    x[2, :900] = x[3] = -np.inf
    x[4, 500], x[5, 1000], x[6] = np.nan, np.inf, np.finfo("float32").min
    for row in x:
        check(run(tt.softmax, row, plan=plan), softmax, row)


@slow_on_simt
@pytest.mark.parametrize(("dtype", "shape"), [("bfloat16", (2, 100, 24)), ("float64", (1, 600, 5))])
def test_softmax_along_a_strided_axis(run, dtype, shape):
    x = normal(0, *shape, dtype=dtype)
    check(run(tt.softmax, x, 1), softmax, x, 1)


def test_a_row_of_4096_is_read_once():
    run, x = Runner("simt", simulate=True), normal(0, 4, 4096)
    check(run(tt.softmax, x), softmax, x)
    (launch,) = run.launches
    assert launch.global_bytes <= 1.05 * 2 * x.nbytes
    # NumPy aligns to 16 bytes, so a warp's 512 may touch 17 sectors.
    assert launch.sectors * 32 <= 17 / 16 * launch.global_bytes
    assert launch.bank_conflicts == 0
    compiled = kernels.counts.total()
    for rows, length in [(1, 1032), (7, 3000)]:
        x = normal(1, rows, length)
        check(run(tt.softmax, x), softmax, x)
    assert kernels.counts.total() == compiled


@pytest.mark.slow
def test_a_cluster_reads_a_long_row_once():
    run, x = Runner("simt", "sm_90", simulate=True), normal(0, 2, 50_257)
    x[1, 300:] = -np.inf
    check(run(tt.softmax, x), softmax, x)
    (launch,) = run.launches
    assert launch.global_bytes == 2 * x.nbytes and launch.bank_conflicts == 0


@slow_on_simt
@whole_or_split
def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(run, engine, split):
    plan = plan_for_1001(engine, split)
    for length in (1, 17, 1001):
        x, weight, bias = normal(0, 3, length, dtype="float32"), *normal(1, 2, length, dtype="float32")
        for each in (x, x + 1e5, x / 1e4, x * 1e-39, x + np.arange(length, dtype="float32")):
            check(run(tt.layer_norm, each, weight, bias, plan=plan), layer_norm, each, weight, bias)
        constant = run(tt.layer_norm, np.full_like(x, 1234.567), weight, bias, plan=plan)
        np.testing.assert_array_equal(constant, [bias] * 3)


@both
def test_rms_norm_of_values_whose_squares_overflow_float16(run):
    x, weight = 1000 * normal(0, 2, 3, 200), normal(1, 200)
    x[0, 0] = 0
    check(run(tt.rms_norm, x, weight), rms_norm, x, weight)


@slow_on_simt
def test_rms_norm_of_a_row_too_long_to_hold(run):
    x = normal(0, 2, 40_000, dtype="float32")
    check(run(tt.rms_norm, x, eps=0.5), rms_norm, x, eps=0.5)


@pytest.mark.parametrize("engine", ["cpu"])
def test_views_outs_and_empty_arrays(run):
    x, out = normal(0, 40, 9, dtype="float32").T[::-1, 1::2], np.zeros((20, 9), "float32").T
    weight = normal(1, 40, dtype="float32")[::2]
    assert run(tt.layer_norm, x, weight, out=out) is out
    check(out, layer_norm, x, weight)
    for shape in [(0, 5), (5, 0)]:
        assert run(tt.softmax, np.ones(shape)).shape == run(tt.layer_norm, np.ones(shape)).shape == shape


@slow_on_simt
def test_tvmscript_norms(run):
    @T.prim_func(s_tir=True)
    def f(
        X: T.Buffer((3, 17), "float32"),
        W: T.Buffer((2, 17), "float32"),
        Y: T.Buffer((3, 17), "float32"),
        V: T.Buffer((17,), "float32"),
    ):
        T.tt.rms_norm(X[0:2, 0:17], W, V, eps=1e-12)
        T.tt.layer_norm(X, Y, bias=V)

    parsed = tvm.script.from_source(f.script())
    tvm.ir.assert_structural_equal(f, parsed)
    x, v = normal(0, 3, 17, dtype="float32"), normal(1, 17, dtype="float32")
    w, y = np.zeros_like(x[:2]), np.zeros_like(x)
    run.build(parsed)(x, w, y, v)
    check(w, rms_norm, x[:2], v, eps=1e-12)
    check(y, layer_norm, x, None, v)


@slow_on_simt
def test_tvmscript_softmax_picks_its_kernel_at_run_time(run):
    @T.prim_func(s_tir=True)
    def f(X: T.Buffer(("m", "n"), "float16"), Y: T.Buffer(("m", "n"), "float16")):
        T.tt.softmax(X, Y)

    kernel = run.build(f)
    for length in (0, 17, 4096, 20_001):
        x = normal(length, 2, length)
        y = np.full_like(x, np.nan)
        kernel(x, y)
        check(y, softmax, x)


X = np.ones((3, 4), "float32")


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: tt.softmax(X.astype("int32")), TypeError, "x must be .* or float64, not int32"),
        (lambda: tt.softmax(X, 2), ValueError, "axis 2 is out of bounds"),
        (lambda: tt.softmax(X, None), TypeError, "axis must be an int"),
        (lambda: tt.softmax(np.float32(1)), ValueError, "x must have at least one axis"),
        (lambda: tt.softmax(X, out=X), ValueError, "out overlaps x"),
        (lambda: tt.softmax(X, plan=RowPlan("cpu", 1, 1, 2, 1)), ValueError, "the plan holds rows of 2"),
        (lambda: tt.softmax(X, plan=RowPlan("cpu", 1, 1, 2, 0, True)), ValueError, "steps"),
        (lambda: tt.softmax(np.broadcast_to(np.float16(1), 2**31)), ValueError, "only an axis that"),
        (lambda: tt.rms_norm(X, X[0, :3]), ValueError, r"weight must have the shape \(4\), not \(3\)"),
        (lambda: tt.layer_norm(X, bias=np.ones(4)), TypeError, "bias must have X's dtype"),
        (lambda: tt.layer_norm(X, eps=-1), ValueError, "eps must be finite and not negative"),
        (lambda: tt.layer_norm(X, eps="1"), TypeError, "eps must be a number"),
    ],
)
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()
