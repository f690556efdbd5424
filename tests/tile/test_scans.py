"""`tile.cumsum` and `tt.scan`."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm.script import tirx as T

import tvm_tile as tt
from tests.tile.kernels import function_of, launch, ones_product
from tvm_tile import sim


def integers(*shape):
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape).astype("int32")


def compose(earlier, later):
    """Two steps of `state = decay * state + value`, as one. Their order matters."""
    return [earlier[0] * later[0], earlier[1] * later[0] + later[1]]


def recurrence(decays, values):
    """Along the first axis, wrapping as int32 does."""
    states = values.copy()
    for n in range(1, len(states)):
        states[n] += decays[n] * states[n - 1]
    return states


@pytest.mark.parametrize(
    "engine, axis, reverse",
    [
        *[("wgmma", 0, False), ("mma", 1, True), ("wmma", 0, True), ("simt", 1, False)],
        *[("cpu", 0, True), ("cpu", 1, False), ("cpu", 1, True)],
    ],
)
def test_a_recurrence_runs_on_from_chunk_to_chunk(run, axis, reverse):
    chunk, shape = (128, 32), (256, 32) if axis == 0 else (128, 64)
    vector = tt.RowWise if axis else tt.ColumnWise

    def window(array, k):
        start = (1 - k if reverse else k) * chunk[axis]
        return tt.Strided(array, (0, start) if axis else (start, 0), chunk)

    @T.prim_func(s_tir=True)
    def kernel(D: T.Buffer(shape, "int32"), X: T.Buffer(shape, "int32"), Y: T.Buffer(shape, "int32")):
        for _ in tt.grid(1, engine=run.engine, warps=(8, 1) if run.engine == "wgmma" else (4, 2)):
            unread = tt.Tile(chunk)  # Tensor-core engines take no kernel without a product.
            unread.add_product(tt.Query((128, 16), dtype="float16"), tt.Key((32, 16), dtype="float16"))
            decay = vector(chunk[1 - axis], tt.Filled(1), dtype="int32")
            state = vector(chunk[1 - axis], dtype="int32")
            for k in range(2):
                tiles = [tt.Tile(window(D, k)), tt.Tile(window(X, k))]
                _, y = tt.scan(tiles, compose, axis, carry=[decay, state], reverse=reverse)
                y.store(window(Y, k))

    x, y = integers(*shape), np.zeros(shape, "int32")
    decays = x[::-1] | 1  # Odd, so that no product of them forgets what came before.
    module = tvm.tirx.build(tvm.script.from_source(kernel.script()), target=run.target)
    run.module(module, decays, x, y)
    assert (
        run.engine == "cpu" or ".local" not in sim.load(module).ptx
    )  # Every register's index is a constant.
    decays, x, y = (np.moveaxis(each, axis, 0)[:: -1 if reverse else 1] for each in (decays, x, y))
    assert_array_equal(y, recurrence(decays, x))


@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_sums_of_a_matrix_and_of_vectors(run):
    x = (integers(64, 48) % 7).astype("float16")
    y, rows, columns = np.zeros((2, 64, 48), "float32"), np.zeros(64, "float32"), np.zeros(48, "float32")

    def body(_, x, y, rows, columns):
        ones_product()
        tile = tt.Tile(tt.Strided(x, (0, 0), (64, 48)))
        tile.cumsum(0).store(tt.Strided(y, (0, 0, 0), (64, 48)))
        tile.cumsum(-1).store(tt.Strided(y, (1, 0, 0), (64, 48)))
        tile.row_max().cumsum(0).store(tt.Strided(rows, (0,), 64))
        tile.column_max().cumsum(0, reverse=True).store(tt.Strided(columns, (0,), 48))

    launch(run, body, x, y, rows, columns)
    assert_array_equal(y, [x.cumsum(0), x.cumsum(1)])
    assert_array_equal(rows, x.max(1).cumsum())
    assert_array_equal(columns[::-1], x.max(0)[::-1].cumsum())


@pytest.mark.parametrize("engine", ["simt"])
def test_a_long_row_is_scanned_by_all_of_a_walks_threads(run):
    x, y = integers(2, 3000), np.zeros((2, 3000), "int32")

    def body(_, x, y):
        walk = tt.ReduceRange(x, (0, 0), axis=1, across=0, outputs=2, threads=128, vector=4)
        carry = tt.RowWise(2, dtype="int32")
        with walk.steps() as n:
            sums = tt.Tile(walk.window(n, fill=0)).cumsum(1, carry)
            sums.store(tt.Strided(y, (0, walk.coordinate(n, 0)), walk.shape))

    launch(run, body, x, y)
    assert_array_equal(y, x.cumsum(1, "int32"))


@pytest.mark.parametrize(
    "misuse, error, message",
    [
        (lambda t: t.cumsum(2), ValueError, "a Tile has no axis 2"),
        (
            lambda t: t.cumsum(0, tt.RowWise(16)),
            TypeError,
            "along axis 0 must be a ColumnWise, not a RowWise",
        ),
        (lambda t: t.cumsum(1, tt.RowWise(16, dtype="int32")), ValueError, "must have 16 values of float32"),
        (lambda t: tt.Tile(t, dtype="bool").cumsum(0), TypeError, "a bool tile cannot hold a sum"),
        (lambda t: tt.scan([t, t], lambda a, b: [a[0]], 1), TypeError, "merge gives 1 values for 2 tiles"),
        (lambda t: tt.scan(t, lambda a, b: a + t[0, 0], 1), ValueError, "reads no tile but its own"),
    ],
)
def test_misuse(misuse, error, message):
    with pytest.raises(error, match=message):
        function_of(lambda _: misuse(tt.Tile((16, 16))), [])
