"""A function compiles in time proportional to its steps, however often it reuses their values.

As trees, these functions have 2 ** 28 nodes or more, so a pass that walked one would never end.
"""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references.attention import check_attention, inputs
from tests.schedules.marks import every_engine

STEPS = 28
TWO_ENGINES = pytest.mark.parametrize("engine", ["simt", "cpu"])


def root(square):
    """Newton's square root."""
    value = square
    for _ in range(STEPS):
        value = (value + square / value) * 0.5
    return value


def scramble(n):
    for _ in range(STEPS):
        n = (n * 5 + (n >> 2) + 1) % 61
    return n


@every_engine
def test_an_epilogue(run):
    def settle(s):
        for _ in range(STEPS):
            s = s - s * s * 0.001
        return s

    a = np.arange(1, 21, dtype="float16")[:, None].repeat(16, 1) / 16
    out = run(tt.matmul, a, a.T, epilogue=settle, out_dtype="float32")
    np.testing.assert_allclose(out, settle(a.astype(float) @ a.T), rtol=1e-5)


@pytest.mark.slow
@TWO_ENGINES
def test_chains_of_steps_that_lowering_repeats(run):
    table = np.random.default_rng(0).permutation(64).astype("int32")

    def chain(n, maximum):
        for step in range(12):
            n = table[maximum(n // (table[step] + 1), step % 3)]
        return n

    a = np.arange(64, dtype="int8")[:, None]
    out = run(tt.matmul, a, np.ones((1, 1), "int8"), epilogue=lambda s: chain(s, T.max))
    np.testing.assert_array_equal(out, chain(a.astype(int), np.maximum))


def test_a_long_chain():
    def chain(s):
        for _ in range(600):
            s = s * 1.0001 + 1
        return s

    one = np.ones((1, 1))
    np.testing.assert_allclose(tt.matmul(one, one, epilogue=chain), chain(one), rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [pytest.param("mma", marks=pytest.mark.long), "cpu"])
def test_attention_s_functions(run):
    (q, k, v), table = inputs(20, 70, 16), np.linspace(1, 9, 61, dtype="float32")
    options = {
        "score_mod": lambda s, b, h, i, j: s + root(table[scramble(j)]),
        "mask_mod": lambda b, h, i, j: scramble(i + j) != scramble(h),
    }
    check_attention(run(tt.attention, q, k, v, **options), q, k, v, **options)


@TWO_ENGINES
def test_a_reduction(run):
    def merge(a, b):
        return root(a[0] * a[0] + b[0] * b[0] + 1e-20)

    norm = tt.Reduction("norm", lambda _: 0, lambda state, x: merge(state, [x]), merge)
    x = np.random.default_rng(0).standard_normal((3, 100))
    np.testing.assert_allclose(run(tt.reduce, x, norm, axis=1), np.linalg.norm(x, axis=1), rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("engine, trusted", [("simt", False), ("cpu", False), ("cpu", True)])
def test_a_kernel_s_functions_and_scalars(run, trusted):
    def settle(value):
        for _ in range(STEPS):
            value = tt.scalar((value + 9 / value) * 0.5)
        return value

    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((61, 16), "float32"), Y: T.Buffer((8,), "float32"), start: T.float32):
        for _ in tt.grid(1, engine=run.engine, trusted=trusted):
            three = tt.scalar(root(settle(start) * 3))
            rows = tt.Tile(tt.Strided(A, lambda i: (scramble(i), 0), (8, 16), valid=(8, None)))
            # The read would be far outside its array but for the test around it.
            roots = tt.BounceTile(
                (8, 16), lambda i, j: T.if_then_else(j < 1, root(A[j * 10**7, 0] + rows[i, j]), 0.5)
            )
            top = tt.RowWise(8, tt.Filled(0.25))
            tt.reduce_rows([top], [roots], lambda a, b: [root(T.max(a[0], b[0]) * T.max(a[0], b[0]))])
            top.store(tt.Strided(Y, (0,), 8), lambda i: root(top[i] * three))

    a, y = np.arange(1, 977, dtype="float32").reshape(61, 16), np.zeros(8, "float32")
    run.build(tvm.script.from_source(kernel.script()))(a, y, 100.0)
    np.testing.assert_allclose(y, np.sqrt(np.sqrt(1 + a[scramble(np.arange(8)), 0]) * 3), rtol=1e-5)
