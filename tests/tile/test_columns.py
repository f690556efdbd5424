"""`ColumnWise`, and reductions of any tile along either axis."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm.script import tirx as T

import tvm_tile as tt
from tests.tile.kernels import function_of, launch, ones_product


def whole_numbers(*shape, dtype="float32"):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(dtype)


def test_a_product_is_reduced_along_both_axes(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((3, 64, 16), "float16"),
        B: T.Buffer((27, 16), "float16"),
        Bias: T.Buffer((27,), "float32"),
        C: T.Buffer((64, 27), "float32"),
        Sums: T.Buffer((27,), "float32"),
    ):
        for _ in tt.grid(1, engine=run.engine):
            bias = tt.ColumnWise(tt.Strided(Bias, (0,), 32))
            sums = tt.ColumnWise(32)
            b = tt.Key(tt.Strided(B, (0, 0), (32, 16)))
            for k in tt.pipeline(3):
                c = tt.Tile((64, 32), bias)
                c.add_product(tt.Query(tt.Strided(A, (k, 0, 0), (64, 16))), b)
                c.column_sum(into=sums)
                tops, rows = c.column_max(), c.row_sum()
                c.store(tt.Strided(C, (0, 0), (64, 32)), lambda i, j: c[i, j] - tops[j] + rows[i])
            sums.store(tt.Strided(Sums, (0,), 32), combine="add")

    a, b = whole_numbers(3, 64, 16, dtype="float16"), whole_numbers(27, 16, dtype="float16")
    bias, out, sums = whole_numbers(27), np.zeros((64, 27), "float32"), np.ones(27, "float32")
    run.build(tvm.script.from_source(kernel.script()))(a, b, bias, out, sums)
    c = a.astype(int) @ b.T.astype(int) + bias
    assert_array_equal(out, c[-1] - c[-1].max(0) + c[-1].sum(1, keepdims=True))
    assert_array_equal(sums, 1 + c.sum((0, 1)))


@pytest.mark.parametrize("engine, transposed", [("simt", False), ("cpu", False), ("cpu", True)])
def test_an_argmax_down_the_columns_of_a_tile_that_reaches_past_its_array(run, transposed):
    x, rows = whole_numbers(70, 100), np.zeros(100, "int32")

    def first_largest(a, b):
        is_first = (a[0] > b[0]) | ((a[0] >= b[0]) & (a[1] < b[1]))
        return [T.Select(is_first, *pair) for pair in zip(a, b, strict=True)]

    def body(_, x, rows):
        values = tt.Tile(tt.Strided(x, (0, 0), (96, 128), axes=(1, 0) if transposed else (0, 1), fill=-99))
        tops, found = tt.ColumnWise(128, tt.Filled(-99)), tt.ColumnWise(128, dtype="int32")
        tt.reduce_columns(
            [tops, found], [values, tt.Tile((96, 128), lambda i, j: i)], first_largest, valid=70
        )
        found.store(tt.Strided(rows, (0,), 128))

    launch(run, body, x.T.copy() if transposed else x, rows)
    assert_array_equal(rows, x.argmax(0))


@pytest.mark.parametrize("engine", ["mma"])
def test_an_operand_that_the_engine_turns_reads_a_column_wise(run):
    def body(_, a, scales, out):
        c, x = tt.Tile((64, 64), dtype="int32"), tt.Tile(a[0:64, 0:64])
        c.add_product(a[0:64, 0:64], tt.Value(x * tt.ColumnWise(scales[0:64])))
        c.store(out[0:64, 0:64])

    a, scales, out = (
        whole_numbers(64, 64, dtype="int8"),
        whole_numbers(64, dtype="int8"),
        np.zeros((64, 64), "int32"),
    )
    run.build(function_of(body, [a, scales, out], engine=run.engine))(a, scales, out)
    assert_array_equal(out, a.astype(int) @ (a * scales))


@pytest.mark.parametrize("engine", ["wgmma"])
def test_two_teams_reduce_and_scan_apart(run):
    x, sums, scanned = (
        whole_numbers(5, 64, 16),
        np.zeros((5, 16), "float32"),
        np.zeros((5, 64, 16), "float32"),
    )

    @T.prim_func(s_tir=True)
    def kernel(
        X: T.Buffer(x.shape, "float32"), Sums: T.Buffer((5, 16), "float32"), Y: T.Buffer(x.shape, "float32")
    ):
        for n in tt.grid(5, engine="wgmma", blocks=1, pingpong=True):
            _ones = ones_product()
            tile = tt.Tile(tt.Strided(X, (n, 0, 0), (64, 16)))
            tile.column_sum().store(tt.Strided(Sums, (n, 0), 16))
            tile.cumsum(0).store(tt.Strided(Y, (n, 0, 0), (64, 16)))

    run.build(kernel)(x, sums, scanned)
    assert_array_equal(sums, x.sum(1))
    assert_array_equal(scanned, x.cumsum(1))


@pytest.mark.parametrize(
    "misuse, error, message",
    [
        (lambda t, r, c: t.load(lambda i, j: c[i]), ValueError, r"a ColumnWise can be read only at \[j\]"),
        (lambda t, r, c: r.load(lambda i: c[i]), TypeError, "a RowWise cannot read a ColumnWise"),
        (lambda t, r, c: t.column_sum(into=r), TypeError, "the result must be a ColumnWise, not a RowWise"),
        (lambda t, r, c: t.column_sum(into=tt.ColumnWise(32)), ValueError, r"shape \(32,\) does not match"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        function_of(lambda _: misuse(tt.Tile((16, 16)), tt.RowWise(16), tt.ColumnWise(16)), [])
