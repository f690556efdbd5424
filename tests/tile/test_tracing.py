"""What Python cannot be told about a traced value is an error, in every kind of function."""

import functools

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.tile.test_misuse import build, window
from tvm_tile import ir
from tvm_tile.runtime import Runner

X = np.ones((1, 1, 4, 16), "float32")


def swallowed(n):
    try:
        return {0: 1}[n]
    except Exception:
        return 0


QUESTIONS = {
    "if ==": lambda n: 1 if n == 0 else 0,
    "if !=": lambda n: 1 if n != 0 else 0,
    "not": lambda n: int(not n == 0),  # noqa: SIM201
    "or": lambda n: T.Select((n == 0) or (n == 1), 1, 0),
    "a tuple": lambda n: int(n in (0, 1)),
    "a set": lambda n: int(n in {0, 1}),
    "a range": lambda n: int(n in range(2)),
    "get": lambda n: {0: 1}.get(n, 0),
    "a pair as a key": lambda n: {(0, 1): 1}.get((n, 1), 0),
    "count": lambda n: [0, 1].count(n),
    "any": lambda n: int(any(n == each for each in (0, 1))),
    "np.isin": lambda n: int(np.isin(n, [0, 1])),
    "np.where": lambda n: int(np.where(n == 0, 1, 0)),
    "a cache": functools.cache(lambda n: 0),
    "an f-string": lambda n: {"n0": 1}.get(f"n{n}", 0),
    "str": lambda n: int(str(n) == "0"),
    "a caught error": swallowed,
}


def in_a_merge(ask):
    def body(x, y):
        rows, tile = tt.RowWise(32, dtype="int32"), tt.BounceTile((32, 32), dtype="int32")
        tt.reduce_rows([rows], [tile], lambda a, b: [a[0] + ask(b[0])])

    build(body)


def in_a_reduction(ask):
    step, merge = lambda state, x: state[0] + ask(x), lambda a, b: a[0] + b[0]
    tt.reduce(np.arange(3), tt.Reduction("asks", lambda _: 0, step, merge))


PLACES = {
    "source": lambda ask: build(lambda x, y: tt.Tile((32, 32), lambda i, j: ask(i))),
    "store": lambda ask: build(lambda x, y: tt.Tile((32, 32)).store(window(y), lambda i, j: ask(j))),
    "origin": lambda ask: build(lambda x, y: tt.Strided(x, lambda i: (ask(i), 0), (8, 8), valid=(8, None))),
    "merge": in_a_merge,
    "score_mod": lambda ask: tt.attention(X, X, X, score_mod=lambda s, b, h, i, j: s + ask(h)),
    "mask_mod": lambda ask: tt.attention(X, X, X, mask_mod=lambda b, h, i, j: j < ask(i)),
    "epilogue": lambda ask: tt.matmul(X, X.mT, epilogue=lambda s: s + ask(T.int32(s))),
    "reduction": in_a_reduction,
}


@pytest.mark.parametrize("place", PLACES)
def test_python_cannot_decide_on_a_traced_value(place):
    for ask in QUESTIONS.values():
        with pytest.raises(TypeError, match=r"neither true nor false yet|no value yet to"):
            PLACES[place](ask)


@pytest.mark.parametrize("place", PLACES)
def test_a_call_with_a_side_effect(place):
    with pytest.raises(TypeError, match="call_extern may have a side effect"):
        PLACES[place](lambda n: T.call_extern("int32", "next_number", n))


def test_side_effects_outside_functions():
    def count(y):
        return T.cuda.atomic_add(T.address_of(y[0, 0]), T.float16(1))

    for body in (
        lambda x, y: tt.scalar(count(y)),
        lambda x, y: tt.Tile((32, 32), tt.Filled(count(y))),
        lambda x, y: tt.Tile((32, 32)).store(tt.Strided(x, (T.int32(count(y)), 0), (32, 32))),
    ):
        with pytest.raises(TypeError, match="atomic_add may have a side effect"):
            build(body)


@pytest.mark.parametrize(
    "statement",
    [
        lambda y, i: tt.scalar(i + 1),
        lambda y, i: T.evaluate(T.cuda.atomic_add(T.address_of(y[0, 0]), T.float16(1))),
        lambda y, i: tt.Tile((32, 32)).store(window(y)),
    ],
)
def test_a_function_adds_no_statement(statement):
    with pytest.raises(TypeError, match="only gives a value"):
        build(lambda x, y: tt.Tile((32, 32), lambda i, j: [statement(y, i), 0][1]))


def test_a_row_or_a_tile_is_no_number():
    for function, message in (
        (lambda x, t, i, j: T.Select(x[i] == x[j], 1, 0), "'x' takes one integer for each axis"),
        (lambda x, t, i, j: 1 if x[i] else 0, "'x' takes one integer for each axis"),
        (lambda x, t, i, j: x[i, t[i, j]], "'x' takes one integer for each axis"),
        (lambda x, t, i, j: T.Select(x == 0, 1, 0), "'x' is an array"),
        (lambda x, t, i, j: T.Select(t == 0, 1, 0), "take one element, not a Formula"),
        (lambda x, t, i, j: 1 if t else 0, "neither true nor false"),
    ):
        with pytest.raises(TypeError, match=message):
            build(lambda x, y, f=function: tt.Tile((32, 32), functools.partial(f, x, tt.Tile((32, 32)))))


def test_the_body_of_a_kernel_cannot_decide_either():
    with pytest.raises(TypeError, match="neither true nor false yet"):
        build(lambda x, y: tt.Tile((32, 32), tt.Filled(1 if tt.scalar(x[0, 0]) == 0 else 2)))
    text = """
@T.prim_func(s_tir=True)
def kernel():
    for block in tt.grid(4):
        if block in (0, 1):
            c = tt.Tile((16, 16))
"""
    with pytest.raises(Exception, match="neither true nor false yet"):
        tvm.script.from_source(text, {"T": T, "tt": tt})


def test_other_code_still_compares_by_identity():
    build(lambda x, y: tt.Tile((32, 32), lambda i, j: 0))
    a, b = ir.Var("a", "int32"), ir.Var("b", "int32")
    assert [a, b].index(b) == 1 and {a: 1}.get(b) is None


def test_an_opaque_op_is_judged_by_what_it_stands_for():
    lowering = tt.op_attr.FLowerIntrinsic("default")
    tt.OpDef("tracing_test.twice").arg("x").set_attr(lowering, lambda call: call.args[0] * 2).op()
    out = tt.matmul(X, X.mT, epilogue=lambda s: T.tracing_test.twice(s))
    assert (out == 32).all()


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_bools_are_compared(run):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 20, 16), "float32")
    keeps = lambda b, h, i, j: ((i < j) == (j < 5)) | ((i == 3) > (j != 7))  # noqa: E731
    mask = keeps(0, 0, *np.ogrid[:20, :20])
    weights = np.exp(q.astype(float) @ k.mT / 4) * mask
    exact = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v
    np.testing.assert_allclose(run(tt.attention, q, k, v, mask_mod=keeps), exact, atol=1e-5)


def test_a_function_is_called_once():
    calls = []

    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((8, 16), "float32"), Y: T.Buffer((8, 16), "float32")):
        for _ in tt.grid(1):
            rows = tt.Strided(A, lambda i: (calls.append(0) or 7 - i, 0), (8, 16), valid=(8, None))
            tt.Tile(rows).store(tt.Strided(Y, (0, 0), (8, 16)))

    a, y = np.arange(128, dtype="float32").reshape(8, 16), np.zeros((8, 16), "float32")
    Runner("cpu").build(kernel)(a, y)
    assert (y == a[::-1]).all() and len(calls) == 1


def biased(bias):
    """The biases that a float64 score_mod gives the 8 keys of 8 queries, less each row's first."""
    q, v = np.zeros((1, 1, 8, 8)), np.eye(8)[None, None]
    weights = tt.attention(q, q, v, score_mod=lambda s, b, h, i, j: s + bias(i, j))[0, 0]
    return np.log(weights / weights[:, :1])


UNSIGNED = np.arange(8, dtype="uint32")


@pytest.mark.parametrize(
    "bias",
    [
        lambda i, j: 0.1 * (i - j) * j,
        lambda i, j: (UNSIGNED[j] > i - 5) * j + (i - 5 >= UNSIGNED[j]) * j * 2,
        lambda i, j: ((i - j) * 2**40 * 2**40 + j) * 1e-24 + (j * 2**40 * 2**30 > 5),
    ],
    ids=["float64", "signs", "past int64"],
)
def test_arithmetic_on_positions_is_python_s(bias):
    exact = np.array([[float(bias(i, j)) for j in range(8)] for i in range(8)])
    np.testing.assert_allclose(biased(bias), exact - exact[:, :1], rtol=0, atol=1e-12)
