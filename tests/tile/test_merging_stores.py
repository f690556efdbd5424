"""`tile.store(window, combine=...)`."""

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tests.tile.kernels import function_of, ones_product
from tvm_tile import sim
from tvm_tile.runtime import Runner
from tvm_tile.tile.merging import DTYPES

MERGES = {"add": np.add, "max": np.maximum, "min": np.minimum}
BLOCKS = 3


def values(shape, dtype, seed=0):
    """Whole numbers, whose sums are the same in any order."""
    return np.random.default_rng(seed).integers(0 if dtype[0] == "u" else -20, 20, shape).astype(dtype)


def merge_blocks(run, dtype, combine, shape):
    """Every block merges a matrix of its own into one array. Gives the function."""
    x, y = values((BLOCKS, *shape), dtype), values(shape, dtype, seed=1)
    if "float" in dtype:
        x[1, 3, 2], y[5, 1] = np.nan, -np.nan

    def body(block, x, y):
        ones_product()
        tile = tt.Tile(tt.Strided(x, (block, 0, 0), (64, 32)))
        tile.store(tt.Strided(y, (0, 0), (64, 32)), combine=combine)

    with np.errstate(invalid="ignore"):
        expected = MERGES[combine].reduce([y, *x], dtype=dtype)
    function = function_of(body, [x, y], BLOCKS, engine=run.engine)
    return function, x, y, expected


@pytest.mark.parametrize(
    "engine, arch, dtype, combine, shape, instruction",
    [
        ("wgmma", "sm_90a", "float32", "add", (50, 24), "cp.reduce.async.bulk.tensor.2d"),
        ("wgmma", "sm_90a", "float16", "max", (50, 24), "cas.b16"),
        ("mma", "sm_80", "float16", "add", (50, 24), "add.noftz.f16x2"),
        ("wmma", "sm_75", "int64", "min", (50, 23), "min.s64"),
        ("simt", "sm_90a", "float32", "add", (50, 24), "add.v4.f32"),
        ("simt", "sm_80", "bfloat16", "add", (50, 23), "cas.b16"),
        ("cpu", None, "bfloat16", "max", (50, 23), None),
    ],
)
def test_blocks_merge_into_one_array(engine, arch, dtype, combine, shape, instruction):
    run = Runner(engine, arch)
    function, x, y, expected = merge_blocks(run, dtype, combine, shape)
    module = tvm.tirx.build(tvm.script.from_source(function.script()), target=run.target)
    run.module(module, x, y)
    np.testing.assert_array_equal(y.astype(float), expected.astype(float))
    assert engine == "cpu" or instruction in sim.load(module).ptx


@pytest.mark.long
@pytest.mark.parametrize("combine", MERGES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype(run, dtype, combine):
    function, x, y, expected = merge_blocks(run, dtype, combine, (50, 24))
    run.build(function)(x, y)
    np.testing.assert_array_equal(y.astype(float), expected.astype(float))


@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_scatters_that_collide_and_merges_of_two_kinds_in_order(run):
    x, rows = values((64, 16), "float32"), np.arange(64, dtype="int32") % 7 - 1
    y, counts = np.zeros((5, 16), "float32"), np.zeros(5, "int32")

    def body(_, x, rows, y, counts):
        ones_product()
        tile = tt.Tile(tt.Strided(x, (0, 0), (64, 16)))
        tile.store(tt.Strided(y, lambda i: (rows[i], 0), (64, 16), valid=(64, None)), combine="add")
        tile.store(tt.Strided(y, (0, 0), (64, 16)), combine="max")
        tt.RowWise(64, tt.Filled(1)).store(
            tt.Strided(counts, lambda i: (rows[i],), 64, valid=(64,)), combine="add"
        )

    run.build(function_of(body, [x, rows, y, counts], engine=run.engine))(x, rows, y, counts)
    np.testing.assert_array_equal(y, np.maximum([x[rows == n].sum(0) for n in range(5)], x[:5]))
    assert counts.tolist() == [(rows == n).sum() for n in range(5)]


def test_the_cpus_threads_lose_no_update():
    blocks, y = 200_000, np.zeros((1, 16), "float32")

    def body(_, y):
        tt.Tile((1, 16), tt.Filled(1)).store(tt.Strided(y, (0, 0), (1, 16)), combine="add")

    Runner("cpu").build(function_of(body, [y], blocks))(y)
    assert (y == blocks).all()


@pytest.mark.parametrize(
    "dtype, combine, reads, error, message",
    [
        ("float32", "sum", False, ValueError, "combine must be 'add', 'max', 'min' or None, not 'sum'"),
        ("int8", "add", False, TypeError, "needs an array of float16, .* not int8"),
        ("float32", "add", True, ValueError, "cannot read the array that it merges into"),
    ],
)
def test_misuse(dtype, combine, reads, error, message):
    def body(_, y):
        value = (lambda i, j: y[i, j]) if reads else None
        tt.Tile((8, 16)).store(tt.Strided(y, (0, 0), (8, 16)), value, combine)

    with pytest.raises(error, match=message):
        function_of(body, [np.zeros((8, 16), dtype)])
