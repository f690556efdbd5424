"""ReduceRange, as a kernel's author uses it."""

import numpy as np
import pytest
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tvm_tile import ir
from tvm_tile.engines.cuda.simt import walk_layout
from tvm_tile.runtime import Runner


def five_values(walk):
    names = "index_start", "index_step", "coordinate_start", "coordinate_end", "coordinate_step"
    return [ir.constant(getattr(walk, name)) for name in names]


def test_the_five_values():
    x = ir.buffer("x", (12, 40), "float32", "global")
    parallel = tt.ReduceRange(x, (3, 0), axis=1, across=0, outputs=1, threads=32, vector=4)
    assert five_values(parallel) == [3 * 40 // 4, 1, 0, 40, 32 * 4]
    perpendicular = tt.ReduceRange(x, (0, 8), axis=0, across=1, outputs=4, threads=32, vector=4)
    assert five_values(perpendicular) == [8 // 4, 40 // 4, 0, 12, 32]


def test_neighbouring_threads_read_neighbouring_vectors():
    assert [walk_layout(2, 32, 4, False).holder(0, j)[0] for j in range(12)] == [0] * 4 + [1] * 4 + [2] * 4
    assert [walk_layout(16, 8, 4, True).holder(i, 0)[0] for i in range(12)] == [0] * 4 + [1] * 4 + [2] * 4


def largest_of_a_part(threads, end):
    @T.prim_func(s_tir=True)
    def f(X: T.Buffer((5, 1000), "float32"), Y: T.Buffer((5,), "float32")):
        for group in tt.grid(3):
            walk = tt.ReduceRange(
                X, (group * 2, 8), axis=1, across=0, outputs=2, threads=threads, vector=4, end=end
            )
            best = tt.BounceTile(walk.shape, tt.Filled(-np.inf))
            for n in walk.steps():
                part = tt.Tile(walk.window(n, -np.inf))
                best.load(lambda i, j: T.max(best[i, j], part[i, j]))
            rows = best.row_max()
            rows.store(tt.Strided(Y, (group * 2,), 2))

    return f


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_walk_stops_at_an_end_inside_a_vector(run):
    x, y = normal(0, 5, 1000, dtype="float32"), np.zeros(5, "float32")
    x[:, 7] = x[:, 601] = 100
    x[0, 8] = x[1, 600] = 50
    run.build(largest_of_a_part(64, 601))(x, y)
    np.testing.assert_array_equal(y, x[:, 8:601].max(1))


def test_impossible_walks_are_refused():
    with pytest.raises(ValueError, match="a block of 8 threads"):
        tt.schedule(largest_of_a_part(4, None), {"kind": "cuda", "arch": "sm_80"})
    with pytest.raises(ValueError, match="threads must be a power of two"):
        tt.ReduceRange(
            ir.buffer("x", (4, 4), "float32", "global"), (0, 0), axis=1, across=0, outputs=1, threads=3
        )


def running_totals(dtype, cluster):
    """Each step adds the row's total so far to its elements, in place."""

    @T.prim_func(s_tir=True)
    def f(X: T.Buffer((3, 600), dtype)):
        for group in tt.grid(2):
            walk = tt.ReduceRange(
                X, (group * 2, 0), axis=1, across=0, outputs=2, threads=64, vector=4, cluster=cluster
            )
            total = tt.RowWise(2, dtype=dtype)
            for n in walk.steps():
                part = tt.BounceTile(walk.window(n))
                part.row_sum(into=total)
                part.store(walk.window(n), lambda i, j: part[i, j] + total[i])

    return f


@pytest.mark.parametrize(("engine", "dtype"), [("simt", "float16"), ("simt", "int64"), ("cpu", "int64")])
def test_a_cluster_holds_a_tile_between_its_blocks(engine, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (3, 600)).astype(dtype)
    totals = np.add.reduceat(x, [0, 256, 512], axis=1).cumsum(1)
    expected = x + totals.repeat(256, axis=1)[:, :600]
    Runner(engine, "sm_90" if engine == "simt" else None).build(running_totals(dtype, 4))(x)
    np.testing.assert_array_equal(x, expected)


def test_impossible_clusters_are_refused():
    with pytest.raises(ValueError, match="a cluster needs sm_90"):
        tt.schedule(running_totals("float32", 4), {"kind": "cuda", "arch": "sm_80"})
    x = ir.buffer("x", (4, 4), "float32", "global")
    with pytest.raises(ValueError, match="cluster must be at most threads and 8"):
        tt.ReduceRange(x, (0, 0), axis=1, across=0, outputs=1, threads=512, cluster=16)
