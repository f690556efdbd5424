"""Operators on tiles, and slices of buffers as windows."""

import math

import ml_dtypes
import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.tile.test_misuse import build
from tvm_tile.lowering.launcher import UNALIGNED


@pytest.mark.parametrize("engine", ["wgmma", "wmma", "cpu"])
def test_online_softmax_reads_like_its_formula(run):
    @T.prim_func(s_tir=True)
    def attend(
        Q: T.Buffer((2, 100, 64), "float16"),
        K: T.Buffer((2, 100, 64), "float16"),
        Y: T.Buffer((2, 100, 64), "float32"),
        scale: T.float32,
    ):
        for h, x in tt.grid(2, 2, engine=run.engine):
            rows = slice(x * 64, x * 64 + 64)
            q, y = tt.Query(Q[h, rows, :]), tt.Tile((64, 64))
            top, total = tt.RowWise(64, -math.inf), tt.RowWise(64)
            for z in tt.pipeline(x + 1):
                keys = K[h, z * 64 : z * 64 + 64]
                s = tt.BounceTile((64, 64))
                s.add_product(q, tt.Key(keys))
                s.load(tt.where(lambda i, j: z * 64 + j <= x * 64 + i, scale * s, -math.inf))
                new_top = tt.RowWise(tt.maximum(top, s.row_max()))
                fade = tt.exp(top - new_top)
                s.load(tt.exp(s - new_top))
                total.load(total * fade + s.row_sum())
                y *= fade
                y.add_product(tt.Query(s, dtype="float16"), tt.Value(keys))
                top.load(new_top)
            y.store(Y[h, rows], y / total)

    q, k, y = normal(0, 2, 100, 64), normal(1, 2, 100, 64), np.zeros((2, 100, 64), "float32")
    run.build(attend.with_attr(UNALIGNED, []))(q, k, y, 0.125)
    weights = np.tril(np.exp(q.astype(float) @ k.transpose(0, 2, 1) / 8))
    np.testing.assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ k, atol=2e-3)


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_operators_mean_what_numpy_s_do(run):
    formulas = [
        lambda a, b, c, m: (3 - a) // b + a % 5 - (-a) ** 2,
        lambda a, b, c, m: a / 4 + 2 / (abs(b) + 1).astype("float32"),
        lambda a, b, c, m: (a << 2 ^ b >> 1 | 8) & ~c,
        lambda a, b, c, m: (a == b) + (a != 3) * 2 + ((a < c) & ~(b >= 0) | (a < 2) ^ (b <= c)),
        lambda a, b, c, m: m.where(a > 0, m.minimum(a, 2.5), m.floor(c * 0.5)),
    ]

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((2, 8, 16), "int32"), bias: T.Buffer((16,), "int32"), Y: T.Buffer((5, 8, 16))):
        for _ in tt.grid(1, engine=run.engine):
            a = tt.Tile(X[0])
            for n, formula in enumerate(formulas):
                a.store(Y[n], formula(a, tt.Strided(X[1]), bias[:], tt))

    x, y = np.random.default_rng(0).integers(-9, 10, (2, 8, 16), "int32"), np.zeros((5, 8, 16), "float32")
    bias = np.arange(-8, 8, dtype="int32")
    run.build(kernel)(x, bias, y)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(y, [each(*x, bias, np) for each in formulas], rtol=1e-6)


def test_a_number_takes_the_dtype_beside_it():
    def dtypes(x, y):
        half, byte = tt.Tile((8, 16), dtype="float16"), tt.Tile((8, 16), dtype="int8")
        results = (
            half * 0.5,
            tt.where(byte > 0, half, 0),
            byte + 1,
            byte * 0.5,
            half + half.astype("bfloat16"),
        )
        found.extend(each.dtype for each in results)
        found.append(str(tt.maximum(half[0, 0], 0).ty))

    found = []
    build(dtypes)
    assert found == ["float16", "float16", "int8", "float32", "float32", "float16"]


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_formula_and_a_slice_keep_their_scalars(run):
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((16, 16), "bfloat16"), Y: T.Buffer((16, 16), "float32")):
        for _ in tt.grid(1, engine=run.engine):
            n = 1
            rows, window = slice(n, n + 8), X[:, n : n + 8]
            formula = (n < X[rows] * n) + window.T * (n == X[rows])
            n = 5
            (formula - (formula * 2).row_max()).store(Y[n : n + 8])

    x, y = (np.arange(256).reshape(16, 16) % 7).astype(ml_dtypes.bfloat16), np.zeros((16, 16), "float32")
    run.build(kernel)(x, y)
    value = (x[1:9] > 1) + x[:, 1:9].T.astype("float32") * (x[1:9] == 1)
    assert_array_equal(y[5:13], value - 2 * value.max(1, keepdims=True))


def stale(x, y):
    a = tt.Tile((8, 16))
    twice = a * 2
    a.load(1)
    tt.Tile(twice + 1)


def stale_in_the_next_iteration(x, y):
    a = tt.Tile((8, 16))
    twice = a * 2
    with T.serial(3):
        a.load(twice)


MISTAKES = {
    r"not a Formula: write tt.exp\(x\)": lambda x, y: T.exp(tt.Tile((8, 16)) - 1),
    "changes between a formula": stale,
    "keep the formula's value in a tile": stale_in_the_next_iteration,
    r"\(8, 32\) does not match the shape \(8, 16\)": lambda x, y: tt.Tile((8, 16)) + tt.Tile((8, 32)),
    "each of 16 rows does not match": lambda x, y: tt.Tile((8, 16)) - tt.RowWise(16),
    "int8 cannot hold 300": lambda x, y: tt.Tile((8, 16), dtype="int8") + 300,
    "neither true nor false": lambda x, y: 0 < tt.Tile((8, 16)) < 1,
    "add_product": lambda x, y: tt.Tile((16, 16)) @ tt.Tile((16, 16)),
    "constant length on axis 0": lambda x, y: tt.Tile(x[: tvm.ir.Var("n", "int32")]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(MISTAKES[message])


def test_assignments_get_advice():
    with pytest.raises(tvm.error.DiagnosticError, match=r"change it with s.load\("):

        @T.prim_func(s_tir=True)
        def rebinds(X: T.Buffer((8, 16), "float32")):
            for _ in tt.grid(1):
                s = tt.Tile(X[:, :])
                s = s * 2

    with pytest.raises(tvm.error.DiagnosticError, match=r"write it with s.store\(X\[:, :\]\)"):

        @T.prim_func(s_tir=True)
        def assigns_to_a_slice(X: T.Buffer((8, 16), "float32")):
            for _ in tt.grid(1):
                s = tt.Tile((8, 16))
                X[:, :] = s


def test_tvms_function_of_a_slice_gets_advice():
    with pytest.raises(tvm.error.DiagnosticError, match=r"one element, not a slice: write tt\.exp"):

        @T.prim_func(s_tir=True)
        def kernel(X: T.Buffer((8, 16), "float32")):
            for _ in tt.grid(1):
                tt.Tile(T.sqrt(X[:, :]))


@pytest.mark.parametrize(
    "line", ["s.load(not s)", "s.load(s and 1)", "s.load(x > 0 or s)", "if s: s *= 2", "while s > 0: s *= 2"]
)
def test_a_tile_has_no_truth(line):
    source = f"""
@T.prim_func(s_tir=True)
def kernel():
    for x in tt.grid(2):
        s = tt.Tile((8, 16))
        {line}
"""
    with pytest.raises(tvm.error.DiagnosticError, match=r"neither true nor false: use tt\.where"):
        tvm.script.from_source(source, {"T": T, "tt": tt})
