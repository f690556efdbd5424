"""Kernels written from the primitives in TVMScript. Each text runs on every engine."""

import math

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal, product
from tests.references.attention import check_attention
from tests.tolerance import assert_close
from tvm_tile.lowering.expand import expand
from tvm_tile.lowering.host import put_kernels, take_kernels


def signs(seed, *shape):
    """Inputs whose products are exact in any order."""
    return np.sign(normal(seed, *shape))


def flash(engine, lanes="split_rows"):
    @T.prim_func(s_tir=True)
    def attend(
        Q: T.Buffer((200, 64), "float16"),
        K: T.Buffer((200, 64), "float16"),
        V: T.Buffer((200, 64), "float16"),
        Y: T.Buffer((200, 64), "float16"),
    ):
        for block in tt.grid(4, engine=engine, lanes=lanes):
            q = tt.Query(tt.Strided(Q, (block * 64, 0), (64, 64)))
            out = tt.BounceTile((64, 64))
            top = tt.RowWise(64, tt.Filled(-math.inf))
            total = tt.RowWise(64)
            for n in tt.pipeline(2 * block + 2):
                first = n * 32
                k = tt.Key(tt.Strided(K, (first, 0), (32, 64)))
                v = tt.Value(tt.Strided(V, (first, 0), (32, 64)))
                s = tt.BounceTile((64, 32))
                s.add_product(q, k)
                s.load(lambda i, j: T.Select(first + j <= block * 64 + i, s[i, j] / 8, -math.inf))
                old = tt.RowWise(top)
                s.row_max(into=top)
                s.load(lambda i, j: T.exp(s[i, j] - top[i]))
                total.load(lambda i: total[i] * T.exp(old[i] - top[i]))
                s.row_sum(into=total)
                out.load(lambda i, j: out[i, j] * T.exp(old[i] - top[i]))
                out.add_product(tt.Query(s, dtype="float16"), v)
            out.store(tt.Strided(Y, (block * 64, 0), (64, 64)), lambda i, j: out[i, j] / total[i])

    return attend


def check_flash(call):
    q, k, v, y = (normal(seed, 1, 1, 200, 64) for seed in range(4))
    call(q[0, 0], k[0, 0], v[0, 0], y[0, 0])
    check_attention(y, q, k, v, causal=True)


def test_flash_attention(run):
    check_flash(run.build(flash(run.engine)))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["wmma"])
@pytest.mark.parametrize("lanes", ["contiguous", "interleaved"])
def test_one_row_for_each_lane(run, lanes):
    check_flash(run.build(flash("wmma", lanes)))


def test_a_kernel_survives_printing():
    function = flash("wmma")
    tvm.ir.assert_structural_equal(tvm.script.from_source(function.script()), function)


@pytest.mark.parametrize("engine", ["cpu"])
def test_the_expanded_blocks_mean_the_kernel(run):
    """With no engine and no schedule, TVM's own passes give the same result."""
    function, kernels = take_kernels(flash(None))
    check_flash(run.build(put_kernels(function, lambda name: expand(kernels[name], name, set())[0])))


def test_bounces_happen_only_when_a_copy_is_stale():
    trace = tt.schedule(flash("wmma"), {"kind": "cuda", "arch": "sm_80"}).trace
    names = [step.attrs[0] for step in trace.insts if step.kind.name == "Tensorize"]
    # The scores go out once for five steps. The result is scaled in its fragments, and goes out at the end.
    moves = [name for name in names if "bounce" in name or "scale" in name]
    assert [name.split("_")[1] for name in moves] == ["bounce", "scale", "bounce"]


def test_two_products_share_an_operand(run):
    @T.prim_func(s_tir=True)
    def gated(
        X: T.Buffer((100, 200), "float16"),
        G: T.Buffer((200, 72), "float16"),
        U: T.Buffer((72, 200), "float16"),
        bias: T.Buffer((100, 72), "float32"),
        Y: T.Buffer((100, 72), "float32"),
    ):
        for row, column in tt.grid(2, 2, engine=run.engine):
            gate = tt.Tile(tt.Strided(bias, (row * 64, column * 64), (64, 64)))
            up = tt.Tile((64, 64), tt.Filled(0.5))
            for step in tt.pipeline(7, stages=3):
                x = tt.Query(tt.Strided(X, (row * 64, step * 32), (64, 32)))
                gate.add_product(x, tt.Value(tt.Strided(G, (step * 32, column * 64), (32, 64))))
                up.add_product(x, tt.Key(tt.Strided(U, (column * 64, step * 32), (64, 32))))
            up.store(
                tt.Strided(Y, (row * 64, column * 64), (64, 64)), lambda i, j: T.max(gate[i, j], 0) * up[i, j]
            )

    x, g, u = signs(0, 100, 200), signs(1, 200, 72), signs(2, 72, 200)
    bias, y = signs(3, 100, 72).astype("float32"), np.zeros((100, 72), "float32")
    run.build(gated)(x, g, u, bias, y)
    np.testing.assert_array_equal(
        y, np.maximum(product(x, g, float) + bias, 0) * (product(x, u.T, float) + 0.5)
    )


@pytest.mark.slow
def test_nested_loops_branches_and_computed_operands(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((3, 64, 96), "float16"), use: T.Buffer((3,), "int32"), Y: T.Buffer((3, 64, 32), "float32")
    ):
        for _ in tt.grid(1, engine=run.engine):
            total = tt.Tile((64, 32))
            done = 0
            for outer in range(3):
                b = tt.Value((32, 32), lambda i, j: T.Select(i <= j + outer, 1, -1), dtype="float16")
                if use[outer] > 0:
                    for step in tt.pipeline(1, 3):
                        total.add_product(tt.Query(tt.Strided(A, (outer, 0, step * 32), (64, 32))), b)
                    done = done + 1
                else:
                    total.load(lambda i, j: -total[i, j])
                for step in range(0, 64, 64):
                    total.add_product(tt.Query(tt.Strided(A, (outer, 0, step), (64, 32))), b)
                total.store(tt.Strided(Y, (outer, 0, 0), (64, 32)), lambda i, j: total[i, j] + done)

    a, use, y = signs(0, 3, 64, 96), np.array([1, 0, 1], "int32"), np.zeros((3, 64, 32), "float32")
    run.build(kernel)(a, use, y)
    total = np.zeros((64, 32))
    for outer in range(3):
        parts = [a[outer, :, n : n + 32] @ (1 - 2 * np.tri(32, 32, -1 - outer)) for n in (0, 32, 64)]
        total = (total + parts[1] + parts[2] if use[outer] else -total) + parts[0]
        np.testing.assert_array_equal(y[outer], total + use[: outer + 1].sum())


@pytest.mark.slow
def test_gathered_rows_and_valid_counts(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((90, 32), "float16"),
        rows: T.Buffer((64,), "int32"),
        B: T.Buffer((128, 32), "float16"),
        Y: T.Buffer((2, 64, 64), "float16"),
        count: T.int32,
    ):
        for block in tt.grid(2, engine=run.engine):
            a = tt.Query(tt.Strided(A, lambda i: (rows[i], 0), (64, 32), valid=(60, None)))
            b = tt.Key(tt.Strided(B, (block * 64, 0), (64, 32), valid=(count - block * 64, None)))
            c = tt.Tile((64, 64))
            c.add_product(a, b)
            c.store(tt.Strided(Y, (block, 0, 0), (64, 64), valid=(62, None)))

    a, b, y = signs(0, 90, 32), signs(1, 128, 32), np.full((2, 64, 64), 9, "float16")
    rows = np.random.default_rng(0).permutation(90)[:64].astype("int32")
    expected = np.zeros((64, 128))
    expected[:60, :77], expected[62:] = product(a[rows[:60]], b[:77].T, float), 9
    b[77:] = np.nan
    run.build(kernel)(a, rows, b, y, 77)
    np.testing.assert_array_equal(np.hstack(y), expected)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["wmma", "mma", "simt"])
def test_rows_that_span_warps(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((30, 32), "float16"), B: T.Buffer((32, 96), "float16"), Y: T.Buffer((2, 30), "float32")
    ):
        for _ in tt.grid(1, engine=run.engine, warps=(2, 3)):
            c = tt.BounceTile((32, 96))
            c.add_product(
                tt.Query(tt.Strided(A, (0, 0), (32, 32))), tt.Value(tt.Strided(B, (0, 0), (32, 96)))
            )
            c.row_max().store(tt.Strided(Y, (0, 0), 32))
            c.row_sum().store(tt.Strided(Y, (1, 0), 32))

    a, b, y = signs(0, 30, 32), signs(1, 32, 96), np.zeros((2, 30), "float32")
    run.build(kernel)(a, b, y)
    np.testing.assert_array_equal(y, [product(a, b, float).max(1), product(a, b, float).sum(1)])


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_row_reduction_with_a_count_of_valid_columns(run):
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((8, 256), "float32"), Y: T.Buffer((8,), "float32"), count: T.int32):
        for _ in tt.grid(1):
            x = tt.BounceTile(tt.Strided(X, (0, 0), (8, 256), valid=(None, count)))
            total = tt.RowWise(8, tt.Filled(1))
            x.row_sum(into=total, valid=count)
            total.store(tt.Strided(Y, (0,), 8))

    x, y, run_kernel = signs(0, 8, 256).astype("float32"), np.empty(8, "float32"), run.build(kernel)
    for count in (300, 0, 1, 16, 77, -3):
        run_kernel(x, y, count)
        np.testing.assert_array_equal(y, 1 + x[:, : max(count, 0)].sum(1))


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_kernel_with_no_product_and_awkward_names(run):
    @T.prim_func(s_tir=True)
    def kernel(float: T.Buffer((50, 20), "float32"), größe: T.Buffer((20, 50), "float32"), half: T.float32):
        twice = half * 2
        for int in tt.grid(2, name='a "name"; */'):
            register = tt.Tile(tt.Strided(float, (int * 32, 0), (32, 32)).T)
            register.store(tt.Strided(größe, (0, int * 32), (32, 32)), lambda i, j: register[i, j] * twice)

    x, y = normal(0, 50, 20, dtype="float32"), np.zeros((20, 50), "float32")
    run.build(kernel)(x, y, 1.5)
    assert_close(y, x.T.astype("float64") * 3, x.T * 3)


@pytest.mark.parametrize("engine", ["wgmma", "cpu"])
def test_a_block_reads_back_what_it_stored(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((128, 32), "float16"),
        B: T.Buffer((128, 32), "float16"),
        Y: T.Buffer((128, 128), "float32"),
    ):
        for _ in tt.grid(1, engine=run.engine):
            c = tt.Tile((128, 128))
            c.add_product(
                tt.Query(tt.Strided(A, (0, 0), (128, 32))), tt.Key(tt.Strided(B, (0, 0), (128, 32)))
            )
            c.store(tt.Strided(Y, (0, 0), (128, 128)))
            turned = tt.Tile(tt.Strided(Y, (0, 0), (128, 128)).T)
            c.store(tt.Strided(Y, (0, 0), (128, 128)), lambda i, j: c[i, j] + turned[i, j])

    a, b, y = signs(0, 128, 32), signs(1, 128, 32), np.zeros((128, 128), "float32")
    run.build(kernel)(a, b, y)
    np.testing.assert_array_equal(y, product(a, b.T, float) + product(b, a.T, float))
