"""Kernels that a careless lowering would let touch other memory, race or hang."""

import re

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.tile.test_kernels import signs
from tests.tile.test_misuse import build, window
from tvm_tile.engines.cuda.allocation import TEAM_BARRIER
from tvm_tile.lowering.describe import SOURCE
from tvm_tile.runtime import Runner

pytestmark = pytest.mark.slow
SKELETONS = pytest.mark.parametrize("engine", ["wgmma", "mma", "cpu"])


def amid(array, junk=77):
    """A copy of `array` with junk before and after it, and all that memory."""
    memory = np.full((9, *array.shape), junk, array.dtype)
    memory[4] = array
    return memory[4], memory


def cut(array, origin, shape):
    """The window of an array, with zeros outside it."""
    out = np.zeros(shape)
    for place in np.ndindex(shape):
        at = [*origin[: -len(shape)], *np.add(origin[-len(shape) :], place).tolist()]
        if all(0 <= index < extent for index, extent in zip(at, array.shape, strict=True)):
            out[place] = array[tuple(at)]
    return out


@SKELETONS
def test_origins_outside_the_array(run):
    places = [(1, 3, 0), (0, -5, -1), (1, -64, 0), (1, 30, 1), (1, 70, 9), (-1, 0, 0), (2, 0, 0)]
    places += [(0, -(2**31), 0), (0, 2**31 - 1, 0), (2**31 - 1, 0, 0)]
    count = len(places)

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((2, 64, 32), "float16"),
        at: T.Buffer((count, 3), "int32"),
        Y: T.Buffer((count, 64, 32), "float32"),
        Z: T.Buffer((2, 64, 32), "float32"),
        chosen: T.int32,
    ):
        for x in tt.grid(count, engine=run.engine):
            same = tt.Value((32, 32), lambda i, j: i == j, dtype="float16")
            c = tt.Tile(tt.Strided(A, (at[x, 0], at[x, 1], at[x, 2]), (64, 32)), dtype="float32")
            for z in tt.pipeline(2):
                origin = T.meta_var((at[x, 0], at[x, 1], (at[x, 2] + z) * 16))
                c.add_product(tt.Query(tt.Strided(A, origin, (64, 32))), same)
            c.store(tt.Strided(Y, (x, 0, 0), (64, 32)))
            if x == chosen:
                c.store(tt.Strided(Z, (at[x, 0], at[x, 1], at[x, 2] * 16), (64, 32)), lambda i, j: 1)

    (a, _), y = amid(signs(0, 2, 64, 32)), np.zeros((count, 64, 32), "float32")
    built = run.build(kernel)
    for chosen, (b, i, j) in enumerate(places):
        z, memory = amid(np.zeros((2, 64, 32), "float32"))
        built(a, np.int32(places), y, z, chosen)
        parts = [cut(a, (b, i, column), (64, 32)) for column in (j, j * 16, j * 16 + 16)]
        np.testing.assert_array_equal(y[chosen], sum(parts))
        window = (b, i, j * 16), (64, 32)
        assert z.sum() == cut(z, *window).sum() == cut(np.ones_like(z), *window).sum()
        assert (np.delete(memory, 4, 0) == 77).all()


@SKELETONS
def test_gathered_rows_outside_the_array(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((40, 64), "float16"), rows: T.Buffer((50,), "int64"), Y: T.Buffer((64, 32), "float32")
    ):
        for _ in tt.grid(1, engine=run.engine):
            same = tt.Value((32, 32), lambda i, j: i == j, dtype="float16")
            c = tt.Tile((64, 32))
            c.add_product(tt.Query(tt.Strided(A, lambda i: (rows[i], 8), (64, 32), valid=(50, None))), same)
            c.add_product(tt.Query(tt.Strided(A, lambda i: (i, 50 - i), (64, 32), valid=(64, None))), same)
            c.store(tt.Strided(Y, lambda i: (60 - i, 0), (64, 32), valid=(64, None)))

    (a, _), rows = amid(signs(0, 40, 64)), np.arange(50) * 7 % 50 - 5
    y, memory = amid(np.zeros((64, 32), "float32"))
    run.build(kernel)(a, rows, y)
    lines = [cut(a, (i, 50 - i), (32,)) + (cut(a, (rows[i], 8), (32,)) if i < 50 else 0) for i in range(61)]
    np.testing.assert_array_equal(y[60::-1], lines)
    assert (np.delete(memory, 4, 0) == 77).all()


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_row_of_values_with_a_halo(run):
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((20,), "float32"), Y: T.Buffer((20,), "float32")):
        for x in tt.grid(3):
            left = tt.RowWise(tt.Strided(X, (x * 8 - 3,), 8, fill=-1))
            left.store(tt.Strided(Y, (x * 8 - 1,), 8))

    (x, _), (y, memory) = amid(np.arange(20, dtype="float32")), amid(np.zeros(20, "float32"))
    run.build(kernel)(x, y)
    assert y.tolist() == [-1, -1, *range(18)] and (np.delete(memory, 4, 0) == 77).all()


def test_an_origin_that_is_surely_inside_costs_nothing():
    rows, depth = tvm.ir.Var("rows", "int64"), tvm.ir.Var("depth", "int64")

    def source(trusted):
        @T.prim_func(s_tir=True)
        def kernel(A: T.Buffer((rows, rows, depth), "float16"), Y: T.Buffer((rows, rows, 64), "float32")):
            for b, x in tt.grid(rows, T.ceildiv(rows, 64), trusted=trusted):
                c, first = tt.Tile((64, 64)), T.meta_var(x * 64)
                for z in tt.pipeline(x, T.ceildiv(depth, 32)):
                    column = z * 32
                    a = tt.Query(tt.Strided(A, (b, first, column), (64, 32), valid=(50, None)))
                    c.add_product(a, tt.Key(tt.Strided(A, (b, 0, column), (64, 32))))
                c.store(tt.Strided(Y, (b, first, 0), (64, 64)))

        return tt.lower(kernel, {"kind": "cuda", "arch": "sm_90a"}, until="schedule").without_attr(SOURCE)

    tvm.ir.assert_structural_equal(source(False), source(True))


@SKELETONS
def test_operands_around_a_scalar_that_changes_and_one_never_used(run):
    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((256, 32), "float16"), Y: T.Buffer((64, 64), "float32"), trips: T.int32):
        for _ in tt.grid(1, engine=run.engine):
            c = tt.Tile((64, 64))
            row = 0
            for _step in range(trips):
                a = tt.Query(tt.Strided(A, (row, 0), (64, 32)))
                row = row + 64
                c.add_product(a, tt.Key(tt.Strided(A, (row, 0), (64, 32))))
            for step in range(trips):
                _unused = tt.Key(tt.Strided(A, (step, 0), (64, 32)))
            c.store(tt.Strided(Y, (0, 0), (64, 64)))

    a, y, built = signs(0, 4, 64, 32), np.ones((64, 64), "float32"), run.build(kernel)
    for trips in (3, 1, 0):
        built(a.reshape(256, 32), y, trips)
        np.testing.assert_array_equal(y, (a[:-1].astype(float) @ a[1:].mT)[:trips].sum(0))


@pytest.mark.parametrize("engine", ["wgmma"])
@pytest.mark.parametrize("first", ["an inner loop", "a store", "nothing"])
def test_two_products_in_a_loop_with_two_warpgroups(run, first):
    """Such a loop is rotated, and its warpgroups take turns. A staged tile is read only on its edges."""
    has_loop, has_store = first == "an inner loop", first == "a store"

    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((128, 192), "float16"), Y: T.Buffer((128, 32), "float32"), trips: T.int32):
        for _ in tt.grid(1, engine="wgmma"):
            out = tt.Tile(tt.Strided(Y, (0, 0), (128, 32)))
            for y in tt.pipeline(trips):
                s = tt.Tile((128, 32))
                if has_store:
                    s.store(tt.Strided(Y, (0, 0), (128, 32)))
                if has_loop:
                    for z in tt.pipeline(1, 6):
                        a = tt.Query(tt.Strided(A, (0, z * 32), (128, 32)))
                        s.add_product(a, tt.Key(tt.Strided(A, (y * 32, z * 32), (32, 32))))
                q = tt.Query(tt.Strided(A, (0, 0), (128, 32)))
                s.add_product(q, tt.Key(tt.Strided(A, (y * 32, 0), (32, 32))))
                mask = tt.Staged(tt.Strided(A, (0, y * 32), (128, 32)))
                if tt.edge(y, 1, 3):
                    s.load(lambda i, j: s[i, j] * mask[i, j])
                out.add_product(tt.Query(s, dtype="float16"), tt.Value(tt.Strided(A, (y * 32, 0), (32, 32))))
            out.store(tt.Strided(Y, (0, 0), (128, 32)))

    a, built = signs(0, 128, 192), run.build(kernel)
    used = a[:, : 192 if has_loop else 32].astype(float)
    scores = used @ used.T
    for edge in (np.s_[:, :32], np.s_[:, 96:128]):
        scores[edge] *= a[edge]
    for trips in (4, 1, 0):
        y = np.ones((128, 32), "float32")
        built(a, y, trips)
        np.testing.assert_array_equal(y, 1 + scores[:, : trips * 32] @ a[: trips * 32, :32])


@pytest.mark.parametrize("engine", ["mma"])
def test_nothing_is_read_for_an_iteration_past_the_last(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((32, 64), "float16"), rows: T.Buffer((2,), "int32"), Y: T.Buffer((32, 32), "float32")
    ):
        for _ in tt.grid(1, engine=run.engine):
            c = tt.Tile((32, 32))
            for z in tt.pipeline(2, stages=3):
                count = rows[z]
                a = tt.Query(tt.Strided(A, (0, z * 32), (32, 32), valid=(count, None)))
                c.add_product(a, tt.Key(tt.Strided(A, (0, z * 32), (32, 32))))
            c.store(tt.Strided(Y, (0, 0), (32, 32)))

    a, y = signs(0, 32, 64), np.zeros((32, 32), "float32")
    run.build(kernel)(a, np.int32([32, 5]), y)
    left = a.astype(float)
    left[5:, 32:] = 0
    np.testing.assert_array_equal(y, left @ a.T)


def barriers(body, **options):
    """How many barriers a wgmma kernel has around its stores, and whether any store is left to TMA."""

    def kernel(x, y):
        c = tt.Tile((64, 64))
        c.add_product(tt.Query(window(x, (64, 32))), tt.Key(window(x, (64, 32))))
        body(c, y)

    source = tt.toolchain.cuda_source(build(kernel, "sm_90a", **options))
    # A transposed store has barriers of its own, for each warpgroup.
    return bool(re.search(rf"bar_sync\w*\(\(uint\){TEAM_BARRIER},", source)), "bulk.commit_group" in source


def test_stores_that_may_overlap_are_ordered():
    def twice(c, y):
        c.store(window(y, (64, 64)))
        c.store(window(y, (64, 64)).T)

    def in_a_loop(c, y):
        with T.serial(2) as step:
            c.store(tt.Strided(y, (step, 0), (64, 64)))

    assert barriers(lambda c, y: c.store(window(y, (64, 64)))) == (False, True)
    assert barriers(twice) == barriers(in_a_loop) == (True, False)
    assert barriers(twice, trusted=True) == (False, True)


def test_a_scalar_is_read_before_its_array_is_stored_to():
    def scale(c, y):
        corner = tt.scalar(y[0, 0])
        c.store(window(y, (64, 64)), lambda i, j: c[i, j] / corner)

    assert barriers(scale, engine="mma") == (True, False)
    with pytest.raises(tt.engines.Unsupported, match="cannot store to 'y' and read a scalar from it"):
        barriers(scale, engine="wgmma")


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_grid_whose_extent_is_a_variable(run):
    @T.prim_func(s_tir=True)
    def kernel(Y: T.Buffer((64, 16), "float32"), rows: T.int32):
        blocks = T.ceildiv(rows, 16)
        for x in tt.grid(blocks):
            tt.Tile((16, 16), tt.Filled(1)).store(tt.Strided(Y, (x * 16, 0), (16, 16)))

    y = np.zeros((64, 16), "float32")
    run.build(kernel)(y, 20)
    assert y[:32].all() and not y[32:].any()


def test_the_host_cannot_read_an_array_of_the_gpu():
    @T.prim_func(s_tir=True)
    def in_the_extent(count: T.Buffer((1,), "int32")):
        for _ in tt.grid(count[0]):
            _tile = tt.Tile((16, 16))

    @T.prim_func(s_tir=True)
    def before(count: T.Buffer((1,), "int32")):
        blocks = count[0]
        for _ in tt.grid(blocks):
            _tile = tt.Tile((16, 16))

    for function, message in [(in_the_extent, "extents cannot read"), (before, "'count' is on the GPU")]:
        with pytest.raises(ValueError, match=message):
            tt.schedule(function, {"kind": "cuda", "arch": "sm_80"})


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_wide_origins_do_not_wrap_round(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((8, 16), "float32"), at: T.Buffer((3,), "int64"), Y: T.Buffer((3, 8, 16), "float32")
    ):
        for n in tt.grid(3):
            y = tt.Tile(tt.Strided(A, (at[n], 0), (8, 16)))
            y.store(tt.Strided(Y, (n, 0, 0), (8, 16)), lambda i, j: Y[n, i, j] + y[i, j])

    y = np.ones((3, 8, 16), "float32")
    run.build(kernel)(np.ones((8, 16), "float32"), np.array([0, 2**32, -(2**32)]), y)
    np.testing.assert_array_equal(y, np.broadcast_to([[[2]], [[1]], [[1]]], y.shape))


def test_an_index_that_falls_as_a_loop_counts_up():
    """TVM's FlattenBuffer would lose the constant of `(2 - k) % 4`, here and in the reversed scan."""

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((8, 16), "float32"), Y: T.Buffer((3, 8, 16), "float32")):
        for _ in tt.grid(1, engine="simt"):
            x = tt.Staged(X[:, :])
            for k in range(3):
                y = tt.Tile((8, 16), lambda i, j: x[(2 - k) % 4, j])
                y.cumsum(1, reverse=True).store(Y[k, :, :])

    x, y = np.arange(128, dtype="float32").reshape(8, 16), np.zeros((3, 8, 16), "float32")
    Runner("simt").build(kernel)(x, y)
    expected = x[2::-1, None, ::-1].cumsum(-1)[..., ::-1]
    np.testing.assert_array_equal(y, np.broadcast_to(expected, y.shape))
