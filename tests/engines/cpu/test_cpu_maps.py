"""Users' own tile kernels on the CPU: any expression becomes vector code that means the same."""

import numpy as np
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.tolerance import assert_close
from tvm_tile.tile.blocks import load_block
from tvm_tile.tile.primitives import emit

from .test_cpu import fenced
from .test_cpu_numbers import HOST, apply, targets


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype("float32")


@targets
def test_reads_at_computed_places(target):
    @T.prim_func(s_tir=True)
    def kernel(
        X: T.Buffer((5, 50), "float32"), places: T.Buffer((50,), "int32"), Y: T.Buffer((5, 50), "float32")
    ):
        for block in tt.grid(2):
            first = block * 32
            total = tt.Tile((5, 32), lambda i, j: X[i, (first + j) // 2] + X[i, T.min(first + j, 49)])
            total.load(lambda i, j: total[i, j] + X[i, block] + X[4 - i, 31 - j] + X[i, j % 4] + X[i, j // 2])
            total.store(
                tt.Strided(Y, (0, first), (5, 32)), lambda i, j: total[i, j] + X[i, places[first + j]]
            )

    x, places = integers(0, 5, 50), np.random.default_rng(1).permutation(50).astype("int32")
    y, j = fenced(np.zeros((5, 50), "float32")), np.arange(50)
    tvm.build(kernel, target=target)(fenced(x), fenced(places), y)
    columns = [j // 2, j, j // 32, j % 4, j % 32 // 2, places]
    np.testing.assert_array_equal(y, sum(x[:, each] for each in columns) + x[::-1, 31 - j % 32])


@targets
def test_a_branch_not_taken_neither_reads_nor_divides(target):
    @T.prim_func(s_tir=True)
    def kernel(table: T.Buffer((10,), "int32"), X: T.Buffer((3, 40), "int32"), Y: T.Buffer((3, 40), "int32")):
        for _ in tt.grid(1):
            x = tt.Tile(tt.Strided(X, (0, 0), (4, 48), fill=-(2**30)))
            y = tt.Tile((4, 48), lambda i, j: T.if_then_else(x[i, j] > 0, table[x[i, j]] // x[i, j], -1))
            y.store(tt.Strided(Y, (0, 0), (4, 48)))

    table, x = np.arange(100, 110, dtype="int32"), integers(0, 3, 40).astype("int32")
    x[x < 0] = -(2**30)
    y, safe = np.zeros_like(x), np.maximum(x, 1)
    tvm.build(kernel, target=target)(table, x, y)
    np.testing.assert_array_equal(y, np.where(x > 0, table[safe] // safe, -1))


@targets
def test_transposed_windows(target):
    @T.prim_func(s_tir=True)
    def kernel(
        X: T.Buffer((45, 70), "float32"), Z: T.Buffer((70, 45), "float32"), Y: T.Buffer((70, 45), "float16")
    ):
        for row, column in tt.grid(2, 3):
            x = tt.Tile(tt.Strided(X, (row * 24, column * 32), (24, 32)))
            z = tt.Tile(tt.Strided(Z, (column * 32, row * 24), (32, 24)).T)
            x.store(tt.Strided(Y, (column * 32, row * 24), (32, 24)).T, lambda i, j: x[i, j] - z[i, j])

    x, z, y = integers(0, 45, 70), integers(1, 70, 45), fenced(np.zeros((70, 45), "float16"))
    tvm.build(kernel, target=target)(fenced(x), fenced(z), y)
    np.testing.assert_array_equal(y, x.T - z)


def test_arrays_with_gaps():
    x, out = integers(0, 37, 90), np.zeros((37, 135), "float32")
    tt.matmul(x[:, ::2], np.eye(45, dtype="float32"), out=out[:, ::3])
    np.testing.assert_array_equal(out[:, ::3], x[:, ::2])
    assert not out[:, 1::3].any() and not out[:, 2::3].any()


def test_fused_steps_keep_their_order():
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((20, 96), "float32"), Y: T.Buffer((20, 80), "float32")):
        for _ in tt.grid(1):
            x = tt.BounceTile(tt.Strided(X, (0, 0), (32, 80)))
            positive = tt.Tile((32, 80), lambda i, j: x[i, j] > 0)
            was_positive = tt.Tile(positive)
            top = x.row_max()
            positive.load(lambda i, j: x[i, j] > 5)
            x.load(lambda i, j: T.Select(was_positive[i, j], x[i, j] - top[i], x[i, j]))
            top.load(lambda i: top[i] * 2)
            total = x.row_sum()
            x.store(tt.Strided(X, (0, 16), (32, 80)))
            shifted = tt.Tile(tt.Strided(X, (0, 1), (32, 80)))
            shifted.store(tt.Strided(Y, (0, 0), (32, 80)), lambda i, j: shifted[i, j] + top[i] + total[i])

    x, y = integers(0, 20, 96), np.zeros((20, 80), "float32")
    old = x[:, :80].copy()
    top = old.max(1, keepdims=True)
    new = np.where(old > 0, old - top, old)
    tvm.build(kernel, target=HOST)(x, y)
    np.testing.assert_array_equal(
        y, np.hstack([old[:, 1:16], new[:, :65]]) + 2 * top + new.sum(1, keepdims=True)
    )


def test_a_product_reads_its_operands_fill():
    """The depth is cut short only where both operands are zero."""

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((9, 10), "float32"), B: T.Buffer((20, 16), "float32"), C: T.Buffer((9, 16), "float32")
    ):
        for _ in tt.grid(1):
            c = tt.Tile((16, 16))
            c.add_product(
                tt.Query(tt.Strided(A, (0, 0), (16, 32), fill=2)),
                tt.Value(tt.Strided(B, (0, 0), (32, 16), fill=3)),
            )
            c.store(tt.Strided(C, (0, 0), (16, 16)))

    a, b, c = integers(0, 9, 10), integers(1, 20, 16), np.zeros((9, 16), "float32")
    tvm.build(kernel, target=HOST)(fenced(a), fenced(b), c)
    wide, deep = (
        np.pad(a, [(0, 0), (0, 22)], constant_values=2),
        np.pad(b, [(0, 12), (0, 0)], constant_values=3),
    )
    np.testing.assert_array_equal(c, wide @ deep)


def test_tiles_may_be_larger_than_a_threads_stack():
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((4096, 2048), "float32"), Y: T.Buffer((4096,), "float32")):
        for block in tt.grid(2):
            x = tt.BounceTile(tt.Strided(X, (block * 2048, 0), (2048, 2048)))
            top = x.row_max()
            x.load(lambda i, j: x[i, j] - top[i])
            total = x.row_sum()
            total.store(tt.Strided(Y, (block * 2048,), 2048))

    x, y = integers(0, 4096, 2048), np.zeros(4096, "float32")
    tvm.build(kernel, target=HOST)(x, y)
    np.testing.assert_array_equal(y, (x - x.max(1, keepdims=True)).sum(1))


def test_a_users_op_and_a_function_with_no_vector_form():
    (
        tt.OpDef("cpu_test.twice", "x + x")
        .arg("x")
        .set_attr(tt.op_attr.TCallEffectKind, tt.CallEffectKind.PURE)
        .set_attr(tt.op_attr.FLowerIntrinsic("default"), lambda call: call.args[0] + call.args[0])
        .op()
    )
    x = normal(0, 300, dtype="float32")
    result = apply(lambda each: T.sin(T.cpu_test.twice(each)), x, "float32", HOST)
    assert_close(result, np.sin(2 * x.astype(float)), np.sin(2 * x))


def test_a_users_primitive_may_read_a_tile_anywhere():
    transpose = (
        tt.OpDef("cpu_test.transpose", "target = source.T")
        .arg("target", "buffer")
        .arg("source", "buffer")
        .set_attr(tt.EXPAND, lambda args: load_block(args.target, lambda i, j: args.source[j, i]))
        .op()
    )

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((80, 80), "float16"), Y: T.Buffer((10, 80), "float16")):
        for _ in tt.grid(1):
            x = tt.Tile(tt.Strided(X, (0, 0), (80, 80)))
            y = tt.Tile((80, 80), dtype="float16")
            emit(transpose, y.tile, x.tile)
            y.store(tt.Strided(Y, (0, 0), (80, 80)))

    x, y = normal(0, 80, 80), np.zeros((10, 80), "float16")
    tvm.build(kernel, target=HOST)(x, y)
    np.testing.assert_array_equal(y, x.T[:10])


def test_a_merge_may_branch_and_divide():
    def merge(a, b):
        return [T.if_then_else(b[0] != 0, T.max(a[0], b[0] * b[0] // b[0]), a[0])]

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((21, 60), "int32"), Y: T.Buffer((21,), "int32")):
        for _ in tt.grid(1):
            x = tt.BounceTile(tt.Strided(X, (0, 0), (32, 64)))
            top = tt.RowWise(32, dtype="int32")
            tt.reduce_rows([top], [x], merge)
            top.store(tt.Strided(Y, (0,), 32))

    x, y = np.random.default_rng(0).integers(0, 999, (21, 60), "int32"), np.zeros(21, "int32")
    tvm.build(kernel, target=HOST)(x, y)
    np.testing.assert_array_equal(y, x.max(1))


def test_each_turn_of_a_loop_has_its_own_length():
    """A tile that lives for one turn may end with it. One that the next turn reads may not."""

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((2, 256), "float32"), Y: T.Buffer((2, 3, 2), "float32")):
        for _ in tt.grid(1):
            carried = tt.BounceTile((2, 256))
            for turn in range(3):
                count = 20 + 100 * turn
                carried += 1
                own = tt.BounceTile(tt.Strided(X, (0, 0), (2, 256), valid=(None, count)))
                own.row_sum(valid=count).store(Y[0, turn, :])
                kept = tt.BounceTile((2, 256), lambda i, j: tt.where(j < count, carried[i, j], 0))
                kept.row_sum(valid=count).store(Y[1, turn, :])

    x, y, counts = integers(0, 2, 256), np.zeros((2, 3, 2), "float32"), [20, 120, 220]
    tvm.build(kernel, target=HOST)(x, y)
    np.testing.assert_array_equal(y[0], [x[:, :count].sum(1) for count in counts])
    np.testing.assert_array_equal(y[1, :, 0], [20, 240, 660])
