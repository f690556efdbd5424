"""tt.topk and T.tt.topk."""

from __future__ import annotations

import numpy as np
import pytest
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.reductions import check_topk
from tvm_tile.runtime import Runner
from tvm_tile.schedules import RowPlan

slow_on_simt = pytest.mark.parametrize("engine", [pytest.param("simt", marks=pytest.mark.slow), "cpu"])


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_nan_is_largest_and_ties_go_to_the_first(run):
    x = np.float32([-0.0, 2, -np.nan, -np.inf, 0.0, np.inf, 2, np.nan, 1e-45, -1e-45, -np.inf])
    values, indices = run(tt.topk, x, 11)
    np.testing.assert_array_equal(indices, [2, 7, 5, 1, 6, 8, 0, 4, 9, 3, 10])
    assert values.tobytes() == x[indices].tobytes()


@slow_on_simt
def test_rows_in_chunks_with_any_k(run, engine):
    plan = RowPlan(engine, 2, 16, 1, 2, split=True)
    for length, k in [(1, 1), (17, 0), (200, 5), (40, 35), (1001, 3)]:
        x = normal(k, 3, length).round()
        x[0] = -np.inf
        check_topk(run(tt.topk, x, k, plan=plan), x, k)


@slow_on_simt
@pytest.mark.parametrize(("shape", "axis"), [((3, 20001), 1), ((2, 1100, 5), 1)])
def test_long_rows_whose_largest_are_neighbours(run, shape, axis):
    """One chunk then gives many ranks, with ties inside it and across its ends."""
    x = normal(0, *shape, dtype="float32").round()
    x[0, 1015:1035], x[1, -9:], x[1, 7:700:200] = 9, 9, np.nan
    check_topk(run(tt.topk, x, 25, axis), x, 25, axis)


def test_a_rank_of_a_long_row_reads_one_chunk():
    run, x = Runner("simt", simulate=True), normal(0, 1, 2**16, dtype="float32")
    check_topk(run(tt.topk, x, 8), x, 8)
    assert sum(sum(launch.bytes_read.values()) for launch in run.launches) <= 1.2 * x.nbytes


@slow_on_simt
@pytest.mark.parametrize(
    ("dtype", "shape", "axis"), [("int64", (5, 17), 1), ("uint8", (2, 600, 16), 1), ("uint64", (600, 3), 0)]
)
def test_integers_at_their_limits(run, dtype, shape, axis):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice(np.array([limits.min, 1, limits.max], dtype), shape)
    check_topk(run(tt.topk, x, 17, axis), x, 17, axis)


@slow_on_simt
def test_tvmscript_takes_k_from_the_results(run):
    @T.prim_func(s_tir=True)
    def f(X: T.Buffer((3, 201), "float32"), V: T.Buffer((3, "k"), "float32"), P: T.Buffer((3, "k"), "int64")):
        T.tt.topk(X, V, P)

    kernel, x = run.build(f), normal(0, 3, 201, dtype="float32")
    results = np.zeros((3, 9), "float32"), np.zeros((3, 9), "int64")
    kernel(x, *results)
    check_topk(results, x, 9)
    with pytest.raises(ValueError, match="k is more than the axis holds"):
        kernel(x, np.zeros((3, 202), "float32"), np.zeros((3, 202), "int64"))


def test_out_is_a_pair():
    x, out = normal(0, 11, dtype="float32"), (np.zeros(2, "float32"), np.zeros(2, "int64"))
    tt.topk(x, 2, out=out)
    check_topk(out, x, 2)
    with pytest.raises(TypeError, match="out must be a pair"):
        tt.topk(x, 2, out=out[0])
    with pytest.raises(TypeError, match=r"out\[0\] must have the dtype float32"):
        tt.topk(x, 2, out=out[::-1])


@pytest.mark.parametrize(("k", "error"), [(4, ValueError), (-1, ValueError), (1.0, TypeError)])
def test_a_bad_k_is_refused(k, error):
    with pytest.raises(error, match="k must be"):
        tt.topk(np.ones(3), k)
