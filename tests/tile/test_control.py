"""`while`, `break`, `continue`, and loops over Python's lists."""

from unittest.mock import Mock

import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm.script import tirx as T

import tvm_tile as tt
from tests.tile.kernels import launch
from tvm_tile import ir
from tvm_tile.engines.cuda import scalar_sums
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.runtime import Runner
from tvm_tile.schedules.common.scalars import assign, variable

X = np.random.default_rng(0).integers(-3, 4, (6, 64, 32)).astype("float16")
GRAMS = X.astype(float) @ X.transpose(0, 2, 1)


@pytest.mark.parametrize("engine", ["wgmma", "wmma", "cpu"])
def test_jumps_among_loads_and_products(run):
    """Each block follows its own linked list of tiles, and then takes a pipeline as far as its start."""

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((6, 64, 32), "float16"), links: T.Buffer((6,), "int32"), Y: T.Buffer((6, 2, 64, 64))
    ):
        for x in tt.grid(6, engine=run.engine):
            if x == 4:
                continue
            q = tt.Query(A[x])
            sums = [tt.Tile((64, 64)), tt.Tile((64, 64))]
            node = x
            while node >= 0:
                here = node
                node = links[here]
                if here == 3:
                    continue
                sums[0].add_product(tt.Query(A[here]), tt.Key(A[here]))
                if here == 1:
                    break
                sums[0] += 1
            for n in tt.pipeline(6):
                sums[1].add_product(q, tt.Key(A[n]))
                if n >= x:
                    break
            for n, total in enumerate(sums):
                total.store(Y[x, n])

    links, y = np.int32([3, 0, -1, 5, 0, 1]), np.zeros((6, 2, 64, 64), "float32")
    run.build(kernel.with_attr(UNALIGNED, []))(X, links, y)
    visited = {0: [0, 5, 1], 1: [1], 2: [2], 3: [5, 1], 5: [5, 1]}
    for x, nodes in visited.items():
        assert_array_equal(y[x, 0], sum(GRAMS[n] + (n != 1) for n in nodes))
        assert_array_equal(y[x, 1], X[x].astype(float) @ X[: x + 1].sum(0).T)
    assert not y[4].any()


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_loop_may_run_until_its_tiles_say(run):
    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((8, 64), "float32"), top: T.Buffer((8,), "float32")):
        for _ in tt.grid(1, engine=run.engine):
            a = tt.BounceTile(A[:, :])
            while True:
                a *= 0.5
                a.row_max().store(top[:])
                if top[3] < 1:
                    break
            a.store(A[:, :])

    a = np.arange(512, dtype="float32").reshape(8, 64)
    halved = a.copy()
    run.build(kernel)(halved, np.zeros(8, "float32"))
    assert_array_equal(halved, a / 256)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("break", "tt.grid are independent"),
        ("for t in [c]:\n            break", "is written out"),
        ("for n in range(2):\n            tiles[0] = c", r"tiles\[0\] is a tile"),
        ("for n in range(2):\n            twice = twice + 1", "twice is a formula"),
    ],
)
def test_mistakes(lines, message):
    text = f"""
@T.prim_func(s_tir=True)
def kernel(A: T.Buffer((16, 16), "float32")):
    for block in tt.grid(1):
        c = tt.Tile((16, 16))
        tiles, twice = [c], c * 2
        {lines}
"""
    with pytest.raises(Exception, match=message):
        tvm.build(tvm.script.from_source(text, {"T": T, "tt": tt}), target="llvm")


@pytest.mark.parametrize(("engine", "arch"), [("wgmma", None), ("simt", "sm_75")])
def test_a_warp_shares_a_loop_that_adds_up_integers(engine, arch, monkeypatch):
    shared = Mock(wraps=scalar_sums.reduce_warp)
    monkeypatch.setattr(scalar_sums, "reduce_warp", shared)
    run, numbers = Runner(engine, arch, simulate=True), np.arange(-20, 80, dtype="int32")
    spans = np.int32([[0, 0], [7, 3], [5, 6], [1, 33], [3, 100]])

    def body(block, numbers, spans, out):
        total = variable("total")
        assign(total, 7)
        with ir.builder.serial(spans[block, 0], spans[block, 1]) as n:
            assign(total, total + numbers[n] * n)
        tt.Tile((64, 16), tt.Filled(total), dtype="int32").store(tt.Strided(out, (block, 0, 0), (64, 16)))

    out = np.zeros((5, 64, 16), "int32")
    launch(run, body, numbers, spans, out, blocks=5)
    assert shared.called, "the loop was left to each thread"
    expected = [7 + sum(numbers[n] * n for n in range(*span)) for span in spans]
    assert_array_equal(out, np.broadcast_to(np.reshape(expected, (5, 1, 1)), out.shape))


@pytest.mark.parametrize("engine", ["mma"])
def test_a_running_sum_times_infinity_is_infinite(run):
    """Each row's one term is in one thread, and the others' parts of its sum are 0."""

    def body(_, x, factors, out):
        total = tt.RowWise(64)
        with ir.builder.serial(2) as n:
            total *= factors[n]
            tt.Tile(tt.Strided(x, (0, 0), (64, 64))).row_sum(into=total)
        total.store(tt.Strided(out, (0,), 64))

    out = np.zeros(64, "float32")
    launch(run, body, np.eye(64, dtype="float32"), np.float32([1, np.inf]), out)
    assert_array_equal(out, np.inf)
