"""The Hopper skeleton's ways of sharing work and shared memory."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tvm_tile.engines import Unsupported
from tvm_tile.runtime import Runner


def signs(seed, *shape):
    return np.sign(normal(seed, *shape))


def clean_report(function, run):
    (kernel,) = tt.report(tvm.tirx.build(function, run.target)).kernels
    assert (kernel.spill_bytes, kernel.warnings) == (0, ())
    return kernel


def staircase(rows, depth, cluster=1, warps=None):
    """Five tiles for each block, of 0 to 4 steps, which leave the ring at every slot and phase."""

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((200, depth), "float16"),
        B: T.Buffer((312, depth), "float16"),
        C: T.Buffer((200, 312), "float16"),
        S: T.Buffer((5, 200), "float32"),
    ):
        for y, x in tt.grid(5, 2, engine="wgmma", warps=warps, blocks=2, cluster=cluster, pingpong=True):
            c = tt.BounceTile((rows, 64))
            for z in tt.pipeline(y, stages=3):
                a = tt.Query(tt.Strided(A, (x * rows, z * 32), (rows, 32)))
                c.add_product(a, tt.Key(tt.Strided(B, (y * 64, z * 32), (64, 32))))
            c.store(tt.Strided(C, (x * rows, y * 64), (rows, 64)))
            c.row_sum().store(tt.Strided(S, (y, x * rows), rows))

    return kernel


@pytest.mark.parametrize("depth, cluster", [(120, 2), (117, 2)])
def test_pingpong_with_tiles_of_unequal_depth(depth, cluster):
    run, kernel = Runner("wgmma"), staircase(128, depth, cluster=cluster)
    a, b = signs(0, 200, depth), signs(1, 312, depth)
    c, sums = np.full((200, 312), np.nan, "float16"), np.full((5, 200), np.nan, "float32")
    run.build(kernel)(a, b, c, sums)
    tiles = [a[:, : 32 * y].astype(float) @ b[64 * y : 64 * y + 64, : 32 * y].T for y in range(5)]
    np.testing.assert_array_equal(c, np.hstack(tiles))
    np.testing.assert_array_equal(sums, [tile.sum(axis=1) for tile in tiles])


def test_what_pingpong_refuses():
    with pytest.raises(Unsupported, match=r"warps must be \(4, 1\)"):
        tvm.tirx.build(staircase(128, 120, warps=(8, 1)), Runner("wgmma").target)
    with pytest.raises(ValueError, match="pingpong needs `blocks`"):
        tt.grid(2, pingpong=True)


@pytest.mark.parametrize("stages, stmatrix", [(27, True), (28, False)])
def test_stores_make_do_with_the_shared_memory_that_the_rings_leave(stages, stmatrix):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((128, 16), "float16"),
        B: T.Buffer((128, 16), "float16"),
        C: T.Buffer((128, 128), "float16"),
    ):
        for _ in tt.grid(1, engine="wgmma"):
            c = tt.Tile((128, 128))
            for _z in tt.pipeline(1, stages=stages):
                c.add_product(
                    tt.Query(tt.Strided(A, (0, 0), (128, 16))), tt.Key(tt.Strided(B, (0, 0), (128, 16)))
                )
            c.store(tt.Strided(C, (0, 0), (128, 128)))

    run, a, b, c = Runner("wgmma"), signs(0, 128, 16), signs(1, 128, 16), np.zeros((128, 128), "float16")
    run.build(kernel)(a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.T)
    assert ("stmatrix" in tt.toolchain.cuda_source(tvm.tirx.build(kernel, run.target))) == stmatrix


def test_packed_weights_are_read_by_ldmatrix_in_blocks_that_share_an_sm():
    run, weights = Runner("wgmma"), tt.quantize(normal(0, 256, 128))
    plan = tt.schedules.MatmulPlan("wgmma", 128, 16, 128, (8, 1), 4)
    (function,) = tt.runtime.trace(run.target, tt.matmul, normal(1, 8, 256), weights, plan=plan)
    kernel = clean_report(function, run)
    assert kernel.blocks_per_sm >= 3
    assert (kernel.loop["LDSM"], kernel.loop["HGMMA"]) == (2, 8)


@pytest.mark.parametrize("stages", [2, 12])
def test_an_epilogue_that_runs_in_the_next_tile_keeps_its_own_scalars(stages):
    """Tiles of 0 to 2 steps follow one another. With 12 stages, the Query has room for only one slot."""
    steps = np.array([2, 1, 0, 0, 1, 2, 0], "int32")

    @T.prim_func(s_tir=True)
    def kernel(
        Q: T.Buffer((7, 128, 64), "float16"),
        K: T.Buffer((128, 64), "float16"),
        Steps: T.Buffer((7,), "int32"),
        Y: T.Buffer((7, 64, 128), "float16"),
    ):
        for x in tt.grid(7, engine="wgmma", blocks=1):
            count = Steps[x]
            q = tt.Query(tt.Strided(Q, (x, 0, 0), (128, 64)))
            o = tt.Tile((128, 64), lambda i, j: T.float32(x))
            for y in tt.pipeline(count, stages=stages):
                s = tt.Tile((128, 64))
                s.add_product(q, tt.Key(tt.Strided(K, (y * 64, 0), (64, 64))))
                o.add_product(tt.Query(s, dtype="float16"), tt.Value(tt.Strided(K, (y * 64, 0), (64, 64))))
            o.store(tt.Strided(Y, (x, 0, 0), (64, 128)).T, lambda i, j: o[i, j] + count)

    run, q, k = Runner("wgmma"), signs(0, 7, 128, 64), signs(1, 128, 64)
    y = np.full((7, 64, 128), np.nan, "float16")
    run.build(kernel)(q, k, steps, y)
    for x, count in enumerate(steps):
        keys = k[: 64 * count].astype(float)
        np.testing.assert_array_equal(y[x].T, q[x] @ keys.T @ keys + x + count)
    source = tt.toolchain.cuda_source(tvm.tirx.build(kernel, run.target))
    assert "owed" in source and "x4_trans" in source


def test_rows_past_an_arrays_end_stay_zero_when_only_the_others_are_loaded():
    """A block's tiles are ragged, whole, ragged and wholly outside. The sums take in every row of the Key."""
    n = tvm.ir.Var("n", "int32")

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((64, 160), "float16"), B: T.Buffer((n, 160), "float16"), S: T.Buffer((4, 64), "float32")
    ):
        for x in tt.grid(4, engine="wgmma", blocks=1):
            c = tt.BounceTile((64, 32))
            for z in tt.pipeline(5):
                a = tt.Query(tt.Strided(A, (0, z * 32), (64, 32)))
                c.add_product(a, tt.Key(tt.Strided(B, (T.max(x - 1, 1 - x) * 32, z * 32), (32, 32))))
            c.row_sum().store(tt.Strided(S, (x, 0), 64))

    run, a, sums = Runner("wgmma"), signs(0, 64, 160), np.empty((4, 64), "float32")
    call = run.build(kernel)
    for rows in (41, 64):
        b = signs(1, rows, 160)
        call(a, b, sums)
        expected = [(a.astype(float) @ b[first : first + 32].T).sum(axis=1) for first in (32, 0, 32, 64)]
        np.testing.assert_array_equal(sums, expected)
    assert "B_short_map" in tt.toolchain.cuda_source(tvm.tirx.build(kernel, run.target))


def test_sums_stay_in_registers_when_a_guard_leaves_one_column():
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((2, 2000), "float16"), B: T.Buffer((2000, 24), "float16"), C: T.Buffer((2, 24), "float32")
    ):
        T.tt.matmul(A, B, C, engine="wgmma")

    c = np.zeros((2, 24), "float32")
    Runner("wgmma").build(kernel)(np.ones((2, 2000), "float16"), np.ones((2000, 24), "float16"), c)
    np.testing.assert_array_equal(c, 2000)


def scaled_product(rows, **switches):
    """Tiles of 0 to 4 steps. A's rows are gathered, and are scaled on their way to the tensor cores."""

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((rows, 256), "float16"),
        B: T.Buffer((64, 256), "float16"),
        C: T.Buffer((5, rows, 64), "float16"),
    ):
        for x in tt.grid(5, engine="wgmma", blocks=2, **switches):
            c = tt.Tile((rows, 64))
            for z in tt.pipeline(x, stages=2):
                a = tt.Staged(tt.Strided(A, lambda i: (rows - 1 - i, z * 64), (rows, 64), valid=(rows, None)))
                b = tt.Key(tt.Strided(B, lambda i: (63 - i, z * 64), (64, 64), valid=(64, None)))
                c.add_product(tt.Query((rows, 64), lambda i, j: a[i, j] * T.float16(j % 3)), b)
            c.store(tt.Strided(C, (x, 0, 0), (rows, 64)))

    return kernel


SWITCHES = {
    "stmatrix": "stmatrix",
    "run_ahead": "cp.async.mbarrier.arrive",
    "unpack_ahead": "wgmma.wait_group.sync.aligned 1",
    "launch_dependents": "griddepcontrol.launch_dependents",
}


@pytest.mark.long
@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_changes_the_instructions_and_not_the_result(switch, is_on):
    run, kernel = Runner("wgmma"), scaled_product(128, **{switch: is_on})
    a, b, c = signs(0, 128, 256), signs(1, 64, 256), np.full((5, 128, 64), np.nan, "float16")
    run.build(kernel)(a, b, c)
    scaled = a[::-1] * np.tile(np.arange(64) % 3, 4).astype(float)
    np.testing.assert_array_equal(c, [scaled[:, : 64 * x] @ b[::-1, : 64 * x].T for x in range(5)])
    assert (SWITCHES[switch] in tt.toolchain.cuda_source(tvm.tirx.build(kernel, run.target))) == is_on
