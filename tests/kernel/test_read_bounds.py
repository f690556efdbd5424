"""An element outside its array reads as zero, and arithmetic on coordinates does not wrap."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.tile.test_hazards import amid
from tests.tile.test_misuse import build
from tvm_tile.tile.blocks import load_block


def at(array, index):
    """`array[index]`, with zeros outside it."""
    return np.where((index >= 0) & (index < len(array)), array[np.clip(index, 0, len(array) - 1)], 0)


def test_reads_outside_an_array(run):
    n = tvm.ir.Var("n", "int32")

    @T.prim_func(s_tir=True)
    def kernel(
        E: T.Buffer((100,), "float32"), ids: T.Buffer((n,), "int64"), Y: T.Buffer((128, 16), "float32")
    ):
        for x in tt.grid(2, engine=run.engine):
            last = E[x * 200 + 99]
            c = tt.Tile((64, 16), lambda i, j: E[ids[x * 64 + i]] + E[i - j] + last)
            ones = tt.Query((64, 16), tt.Filled(1), dtype="float16")
            c.add_product(ones, tt.Value((16, 16), lambda i, j: E[i * 40 + j], dtype="float16"))
            c.store(tt.Strided(Y, (x * 64, 0), (64, 16)), lambda i, j: c[i, j] + E[ids[j] * 9])

    table, _ = amid(np.arange(1, 101, dtype="float32"))
    ids, _ = amid(np.array([3, 99, 100, -1, 2**32 + 5, -(2**40), 11] * 10), junk=10**9)
    y, (i, j) = np.zeros((128, 16), "float32"), np.ogrid[:128, :16]
    run.build(kernel)(table, ids, y)
    expected = at(table, at(ids, i)) + at(table, i % 64 - j) + 100 * (i < 64) + at(table, ids[j] * 9)
    np.testing.assert_array_equal(y, expected + at(table, i[:16] * 40 + j).sum(0))


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_reads_outside_a_staged_tile_and_a_local_array(run):
    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((16, 16), "float32"), Y: T.Buffer((16, 16), "float32"), place: T.int32):
        for _ in tt.grid(1, engine=run.engine):
            few = T.alloc_buffer((4,), "float32", scope="local")
            for n in range(4):
                few[n] = T.float32(n + 1)
            few[place] = 50.0
            staged = tt.Staged(tt.Strided(A, (0, 0), (16, 16)))
            tt.Tile((16, 16), lambda i, j: staged[i, j * 1000 - i] + few[j]).store(
                tt.Strided(Y, (0, 0), (16, 16))
            )

    a, y = np.arange(1, 257, dtype="float32").reshape(16, 16), np.zeros((16, 16), "float32")
    run.build(kernel)(a, y, 10**6)
    expected = np.tile(at(np.arange(1, 5), np.arange(16)), (16, 1))
    expected[0, 0] += 1
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("index", [64, -1])
def test_a_constant_index_outside_is_refused(index):
    with pytest.raises(ValueError, match=f"index {index} is outside an axis of length 64 of 'x'"):
        build(lambda x, y: tt.Tile((32, 32), lambda i, j: x[i, index]))


def test_what_is_surely_inside_and_cannot_wrap_costs_nothing():
    m, n = tvm.ir.Var("m", "int32"), tvm.ir.Var("n", "int32")

    def source(trusted):
        @T.prim_func(s_tir=True)
        def kernel(bias: T.Buffer((n,), "float32"), few: T.Buffer((64,), "float32"), Y: T.Buffer((m, n))):
            for x, y in tt.grid(T.ceildiv(m, 64), T.ceildiv(n, 64), trusted=trusted):
                c = tt.Tile((64, 64), lambda i, j: bias[T.min(y * 64 + j, n - 1)] + few[i])
                c.load(lambda i, j: T.Select(y * 64 + j <= x * 64 + i, c[i, j], T.float32(i * j)))
                c.store(tt.Strided(Y, (x * 64, y * 64), (64, 64)), lambda i, j: c[i, j] + bias[y * 64 + j])

        return tt.schedule(kernel, {"kind": "cuda", "arch": "sm_80"}).mod.script()

    assert "if_then_else" not in source(False) and "int64" not in source(False)


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_arithmetic_on_coordinates_is_exact(run):
    @T.prim_func(s_tir=True)
    def kernel(Y: T.Buffer((24, 16), "float64"), start: T.int32):
        for x in tt.grid(3, engine=run.engine):
            first = start + x * 8
            c = tt.Tile((8, 16), lambda i, j: (first + i - j) * (first + i - j), dtype="float64")
            c.load(lambda i, j: T.Select((i << 29) > j, c[i, j], T.float64((x * 10**9 + j) * 7 % 1000)))
            c.store(tt.Strided(Y, (x * 8, 0), (8, 16)))

    y, (i, j) = np.zeros((24, 16)), np.ogrid[:24, :16]
    run.build(kernel)(y, 50_000)
    expected = np.where((i % 8 << 29) > j, (50_000 + i - j) ** 2, (i // 8 * 10**9 + j) * 7 % 1000)
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_primitive_s_reads(run):
    def expand(args):
        return load_block(args.tile, lambda i, j: args.table[i * 40 - j])

    tt.OpDef("reads_test.spread").arg("tile", "buffer").arg("table", "buffer").set_attr(
        tt.EXPAND, expand
    ).op()

    @T.prim_func(s_tir=True)
    def kernel(E: T.Buffer((100,), "float32"), Y: T.Buffer((8, 16), "float32")):
        for _ in tt.grid(1, engine=run.engine):
            c = tt.Tile((8, 16))
            T.reads_test.spread(c.tile, E)
            c.store(tt.Strided(Y, (0, 0), (8, 16)))

    (table, _), y, (i, j) = (
        amid(np.arange(100, dtype="float32")),
        np.zeros((8, 16), "float32"),
        np.ogrid[:8, :16],
    )
    run.build(kernel)(table, y)
    np.testing.assert_array_equal(y, at(table, i * 40 - j))


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_indices_that_overflow(run):
    """Compilers would test the value that has wrapped, and read at the one that has not."""

    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((16, 16)), ids: T.Buffer((1,), "int32"), Y: T.Buffer((4, 16, 16)), p: T.int32):
        for x in tt.grid(1, engine=run.engine):
            wrapped = ids[0] * 9
            tt.Tile((16, 16), lambda i, j: A[0, wrapped]).store(tt.Strided(Y, (0, 0, 0), (16, 16)))
            tt.Tile(tt.Strided(A, (p * 1431655766, 0), (16, 16))).store(tt.Strided(Y, (1, 0, 0), (16, 16)))
            far = tt.Strided(A, ((x + p) * 1431655766, 0), (16, 16), fill=-1)
            tt.Tile(far).store(tt.Strided(Y, (2, 0, 0), (16, 16)))
            rows = tt.Strided(A, lambda i: (i * 10**9 % 7, 0), (16, 16), valid=(16, None))
            tt.Tile(rows).store(tt.Strided(Y, (3, 0, 0), (16, 16)))

    a, y = np.arange(256, dtype="float32").reshape(16, 16), np.zeros((4, 16, 16), "float32")
    run.build(kernel)(a, np.int32([477218589]), y, 3)
    assert (y[0] == 5).all() and (y[2] == -1).all()
    np.testing.assert_array_equal(y[1], np.pad(a[2:], ((0, 2), (0, 0))))
    np.testing.assert_array_equal(y[3], a[np.arange(16) * 10**9 % 7])


def test_an_origin_that_may_wrap_still_loads_vectors():
    def body(x, y):
        origin = T.int32(x[0, 0]) * 64, T.int32(x[0, 1]) * 8
        tt.Tile((32, 32)).add_product(
            tt.Query(tt.Strided(x, origin, (32, 32))), tt.Key((32, 32), dtype="float16")
        )

    assert "cp.async.cg" in tt.toolchain.cuda_source(build(body))
