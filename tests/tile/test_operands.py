"""Operands from views, from computed tiles and from each other. Small whole numbers make results exact."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.runtime import Runner

HALF = "float16"


def whole(seed, *shape, dtype=HALF):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)


def long(*engines):
    return [pytest.param(engine, marks=pytest.mark.long) for engine in engines]


def wide(*arrays):
    return [each.astype("float64") for each in arrays]


def run(engine, kernel, inputs, *output_shapes, dtype="float32"):
    """The outputs of a kernel that must read its inputs only once."""
    runner, outputs = Runner(engine), [np.full(shape, 99, dtype) for shape in output_shapes]
    runner.build(kernel.with_attr(UNALIGNED, []))(*inputs, *outputs)
    if runner.launches:
        (launch,) = runner.launches
        assert sum(launch.bytes_read.values()) <= sum(each.nbytes for each in inputs), "read more than once"
    return outputs


def gradients(engine, keys=128, queries=120, **options):
    """The five products of attention's backward pass. The last has too few rows for all the warps."""

    @T.prim_func(s_tir=True)
    def kernel(
        Q: T.Buffer((queries, 64), HALF),
        K: T.Buffer((keys, 64), HALF),
        dQ: T.Buffer((queries, 64), "float32"),
        dK: T.Buffer((keys, 64), "float32"),
    ):
        for _ in tt.grid(1, engine=engine, **options):
            k = tt.Key(tt.Strided(K, (0, 0), (keys, 64)))
            dk = tt.Tile((keys, 64))
            for n in tt.pipeline(T.ceildiv(queries, 64)):
                q = tt.Staged(tt.Strided(Q, (n * 64, 0), (64, 64)))
                s = tt.Tile((keys, 64))
                s.add_product(tt.Query(k), q.T)
                ds = tt.Query(s, dtype=HALF)
                dk.add_product(ds, q)
                dq = tt.Tile((64, 64))
                dq.add_product(ds.T, tt.Value(k))
                dq.store(tt.Strided(dQ, (n * 64, 0), (64, 64)))
            dk.store(tt.Strided(dK, (0, 0), (keys, 64)))

    return kernel


@pytest.mark.parametrize("engine", ["wgmma", "wmma", "cpu", *long("mma", "simt")])
def test_each_load_serves_several_roles(engine):
    q, k = whole(0, 120, 64), whole(1, 128, 64)
    dq, dk = run(engine, gradients(engine, warps=(8, 1)), [q, k], q.shape, k.shape)
    q, k = wide(q, k)
    assert_array_equal(dq, q @ k.T @ k)
    assert_array_equal(dk, k @ q.T @ q)


def latent(engine, width=64, extra=16, length=80, **options):
    """The values are the first columns of the keys, and the row maxima span the warps."""

    @T.prim_func(s_tir=True)
    def kernel(
        Q: T.Buffer((64, width + extra), HALF),
        C: T.Buffer((length, width + extra), HALF),
        Y: T.Buffer((64, width), "float32"),
    ):
        for _ in tt.grid(1, engine=engine, **options):
            q = tt.Query(tt.Strided(Q, (0, 0), (64, width + extra)))
            out = tt.Tile((64, width))
            for n in tt.pipeline(T.ceildiv(length, 32)):
                cache = tt.Staged(tt.Strided(C, (n * 32, 0), (32, width + extra)))
                s = tt.BounceTile((64, 32))
                s.add_product(q, cache.T)
                top = s.row_max()
                out.add_product(
                    tt.Query((64, 32), lambda i, j: s[i, j] - top[i], dtype=HALF), cache[:, :width]
                )
            out.store(tt.Strided(Y, (0, 0), (64, width)))

    return kernel


@pytest.mark.parametrize("engine", ["wgmma", "mma", *long("wmma", "simt", "cpu")])
def test_warps_across_share_a_cache_and_its_slice(engine):
    q, cache = whole(0, 64, 80), whole(1, 80, 80)
    (y,) = run(engine, latent(engine, warps=(4, 2)), [q, cache], (64, 64))
    q, cache = wide(q, np.pad(cache, ((0, 16), (0, 0))))
    scores = [(q @ part.T, part[:, :64]) for part in np.split(cache, 3)]
    assert_array_equal(y, sum((s - s.max(1, keepdims=True)) @ v for s, v in scores))


def recurrence(engine, dtype=HALF, blocks_run=1, **options):
    """Linear attention: an accumulator is the next chunk's right operand."""
    sums = "int32" if dtype == "int8" else "float32"

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((blocks_run, 96, 128), dtype), Y: T.Buffer((blocks_run, 64, 96), sums)):
        for b in tt.grid(blocks_run, engine=engine, **options):
            state = tt.Tile((64, 64), dtype=sums)
            for n in tt.pipeline(3):
                x = tt.Staged(tt.Strided(X, (b, n * 32, 0), (32, 128)))
                state.add_product(x[:, :64].T, x[:, 64:])
                y = tt.Tile((64, 32), dtype=sums)
                y.add_product(tt.Query(state.T, dtype=dtype), tt.Key(x[:, 32:96]))
                y.add_product(
                    tt.Query((64, 32), tt.Filled(1), dtype=dtype), tt.Value(state[16:48, 32:], dtype=dtype)
                )
                y.store(tt.Strided(Y, (b, 0, n * 32), (64, 32)))

    return kernel


@pytest.mark.parametrize(
    "engine, dtype, options",
    [
        pytest.param("wmma", HALF, {}, marks=pytest.mark.long),
        ("mma", "int8", {}),
        ("wgmma", HALF, {"blocks": 1, "pingpong": True}),
        pytest.param("wgmma", "float32", {"precision": "tf32"}, marks=pytest.mark.long),
        ("cpu", "bfloat16", {}),
    ],
)
def test_an_accumulator_on_either_side(engine, dtype, options):
    x = whole(0, 3, 96, 128, dtype=dtype)
    sums = "int32" if dtype == "int8" else "float32"
    (y,) = run(engine, recurrence(engine, dtype, 3, **options), [x], (3, 64, 96), dtype=sums)
    chunks = x.astype("float64").reshape(3, 3, 32, 128)
    states = np.cumsum(chunks[..., :64].mT @ chunks[..., 64:], axis=1)
    expected = states.mT @ chunks[..., 32:96].mT + states[..., 16:48, 32:].sum(-2, keepdims=True)
    assert_array_equal(y, np.concatenate(expected.swapaxes(0, 1), axis=-1))


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_views_as_sources(engine):
    @T.prim_func(s_tir=True)
    def kernel(
        X: T.Buffer((30, 32), "float32"), A: T.Buffer((32, 32), "float32"), B: T.Buffer((16, 32), "float32")
    ):
        for _ in tt.grid(1, engine=engine, warps=(2, 1)):
            x = tt.Tile(tt.Strided(X, (0, 0), (32, 32), fill=7))
            halves = tt.Tile((32, 16), lambda i, j: x[:, :16][i, j] - x[:, -16:][i, j])
            halves.T.store(tt.Strided(B, (0, 0), (16, 32)))
            is_large = tt.Tile((32, 32), lambda i, j: x[i, j] > 0)
            x.load(lambda i, j: T.Select(is_large.T[i, j], x.T[i, j], x[i, j]))
            x[3:19, 5:21].store(tt.Strided(A, (0, 0), (16, 16)))

    x = np.random.default_rng(0).standard_normal((30, 32), "float32")
    a, b = run(engine, kernel, [x], (32, 32), (16, 32))
    x = np.pad(x, ((0, 2), (0, 0)), constant_values=7)
    assert_array_equal(a[:16, :16], np.where(x.T > 0, x.T, x)[3:19, 5:21])
    assert_array_equal(b, (x[:, :16] - x[:, 16:]).T)


@pytest.mark.long
def test_latent_attention_at_full_size_does_not_spill():
    module = tvm.tirx.build(latent("wgmma", 512, 64, 256).with_attr(UNALIGNED, []), Runner("wgmma").target)
    (kernel,) = tt.report(module).kernels
    assert (kernel.threads, kernel.spill_store_bytes, kernel.warnings) == (384, 0, ())
