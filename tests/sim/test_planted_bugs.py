"""Bugs planted in the PTX of this project's own kernels."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.sim.planting import dropped, main_loop, only_kernels, shifted, verdicts, with_odd_parity
from tests.sim.references import attention_error, normal, product, whole_numbers
from tvm_tile import sim
from tvm_tile.runtime import Runner
from tvm_tile.schedules import AttentionPlan, MatmulPlan
from tvm_tile.schedules.matmul_plan import matmul_plans

pytestmark = pytest.mark.slow
ARCHS = {"wmma": "sm_80", "mma": "sm_80", "wgmma": "sm_90a"}
Check = Callable[[str], bool]


def build(function: Any, engine: str) -> Any:
    return tvm.tirx.build(function, target={"kind": "cuda", "arch": ARCHS[engine]})


def launched(module: Any, is_right: Check) -> str:
    """The PTX of the kernels that run, which must be right and raise no alarm as they are."""
    ptx = sim.load(module).ptx
    with sim.simulate() as simulation:
        assert is_right(ptx)
    return only_kernels(ptx, {launch.kernel for launch in simulation.launches})


@cache
def matmul(engine: str) -> tuple[str, Check]:
    m, n, k = 136, 136, 520
    # With these plans the sizes reach all the code, which they might not with the planner's.
    plan = MatmulPlan(engine, 64, 128, 64, (4, 1), 6 if engine == "wgmma" else 4)

    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((m, k), "float16"), B: T.Buffer((k, n), "float16"), C: T.Buffer((m, n), "float16")
    ):
        T.tt.matmul(A, B, C, engine=engine, plan=plan)

    module, a, b = build(kernel, engine), whole_numbers((m, k), "f2"), whole_numbers((k, n), "f2")

    def is_right(ptx: str) -> bool:
        c = np.full((m, n), np.nan, "f2")
        sim.load(module, ptx=ptx)(a, b, c)
        return np.array_equal(c, product(a, b))

    return launched(module, is_right), is_right


@cache
def quantized_matmul(engine: str, bits: int) -> tuple[str, Check]:
    m, n, k = 16, 64, 1536
    a, values = whole_numbers((m, k), "f2"), whole_numbers((k, n), "i1")
    weights = tt.pack_weights(values, np.ones((k // 128, n), "f2"), bits, 128)
    target = Runner(engine, simulate=True).target
    plan = matmul_plans(target, "float16", engine, weight_bits=bits)[0]
    (function,) = tt.runtime.trace(target, tt.matmul, a, weights, plan=plan)
    module = build(function, engine)

    def is_right(ptx: str) -> bool:
        c = np.full((m, n), np.nan, "f2")
        sim.load(module, ptx=ptx)(a, c, weights.packed, weights.scales)
        return np.array_equal(c, product(a, values))

    return launched(module, is_right), is_right


@cache
def attention(engine: str) -> tuple[str, Check]:
    shape = (1, 1, 400, 64)
    plan = AttentionPlan(engine, 128, 128 if engine == "wgmma" else 64, (8, 1), 2)

    @T.prim_func(s_tir=True)
    def kernel(
        Q: T.Buffer(shape, "float16"),
        K: T.Buffer(shape, "float16"),
        V: T.Buffer(shape, "float16"),
        Y: T.Buffer(shape, "float16"),
    ):
        T.tt.attention(Q, K, V, Y, causal=True, engine=engine, plan=plan)

    module, (q, k, v) = build(kernel, engine), (normal(shape, "f2", seed) for seed in range(3))
    k[..., 384:, :] = 2 * q[..., 384:, :]  # These scores leap, so the last block must rescale the sums.

    def is_right(ptx: str) -> bool:
        out = np.full_like(q, np.nan)
        sim.load(module, ptx=ptx)(q, k, v, out)
        return attention_error(out, q, k, v) <= 1

    return launched(module, is_right), is_right


each_kernel = pytest.mark.parametrize(
    "op, engine",
    [
        pytest.param(op, engine, marks=pytest.mark.long if op is attention and engine != "mma" else ())
        for op in (matmul, attention)
        for engine in ARCHS
    ],
)


@each_kernel
def test_dropped_barriers_waits_and_fences(op: Callable[[str], tuple[str, Check]], engine: str) -> None:
    """Some are spare: a ring's first waits, its last arrivals, the second of two fences in a row."""
    ptx, is_right = op(engine)
    found, loop = verdicts(dropped(ptx), is_right), main_loop(ptx)
    missed = [name for name, verdict in found.items() if verdict == "passes"]
    opcodes = {name.rpartition(":")[0] for name in found}
    assert "wrong result" not in found.values()
    assert sum(int(name.rpartition(":")[2]) in loop for name in found) >= 3
    # Each kind of instruction is needed somewhere, and these kinds are needed everywhere.
    assert {name.rpartition(":")[0] for name in found if name not in missed} == opcodes
    assert [name for name in missed if re.match(r"fence|.*expect_tx|wgmma.(commit|wait)", name)] == []
    for name in missed:
        line = int(name.rpartition(":")[2])
        if line in loop and not name.startswith(("bar.warp.sync", "wgmma.fence")):
            # A wait may only pin the instruction order. Its barrier then stays in its first phase.
            assert "try_wait" in name, name
            assert is_right(with_odd_parity(ptx, line)), name


@pytest.mark.parametrize("bits", [4, 8])
def test_packed_weights_refilled_by_tma_with_no_fence_after_their_reads(bits: int) -> None:
    ptx, is_right = quantized_matmul("wgmma", bits)
    loop = main_loop(ptx)
    (bug,) = (
        bug for name, bug in dropped(ptx) if name.startswith("fence") and int(name.split(":")[-1]) in loop
    )
    with pytest.raises(sim.KernelError, match=r"missing fence: .* this write of .* the read by `ld"):
        is_right(bug)


@each_kernel
def test_shifted_addresses(op: Callable[[str], tuple[str, Check]], engine: str) -> None:
    ptx, is_right = op(engine)
    off_by_one, far = (verdicts(shifted(ptx, offset), is_right) for offset in (1, 1 << 20))
    assert set(off_by_one.values()) == {"misaligned"}
    assert set(far.values()) == {"out of bounds"}
    # A small aligned shift may be a legal access, which only the numbers can expose.
    assert "passes" not in verdicts(shifted(ptx, 128), is_right).values()


def test_a_transpose_in_place_with_no_barrier_before_its_store() -> None:
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((64, 64), "float32")):
        for _ in tt.grid(1, engine="simt"):
            x = tt.Tile(tt.Strided(X, (0, 0), (64, 64)))
            x.store(tt.Strided(X, (0, 0), (64, 64)).T)

    module, x = build(kernel, "mma"), normal((64, 64), "f4")
    loaded = sim.load(module)
    loaded(x)
    np.testing.assert_array_equal(x, normal((64, 64), "f4").T)
    with pytest.raises(sim.KernelError, match=r"race: this write of .* arg0 .* the read by `ld.global"):
        sim.load(module, ptx=loaded.ptx.replace("bar.sync", "// bar.sync"))(x)


@pytest.mark.parametrize("collective", ["column_sum", "cumsum"])
def test_warps_that_exchange_totals_with_no_barrier(collective: str) -> None:
    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((2, 32, 16), "float32"), Y: T.Buffer((2, 16), "float32")):
        for _ in tt.grid(1, engine="simt", warps=(4, 1), trusted=True):
            for k in range(2):
                x, sums = tt.Tile(tt.Strided(X, (k, 0, 0), (32, 16))), tt.ColumnWise(16)
                if collective == "cumsum":
                    _sums = x.cumsum(0, carry=sums)
                else:
                    x.column_sum(into=sums)
                sums.store(tt.Strided(Y, (k, 0), 16))

    module, x = build(kernel, "mma"), whole_numbers((2, 32, 16), "f4")

    def is_right(ptx: str) -> bool:
        y = np.zeros((2, 16), "f4")
        sim.load(module, ptx=ptx)(x, y)
        return np.array_equal(y, x.sum(1))

    found = verdicts(dropped(launched(module, is_right)), is_right)
    # Only the very first is spare, if the loop is unrolled: no warp has read anything yet.
    assert len(found) >= 2 and set(list(found.values())[1:]) == {"race"}


def test_merges_that_are_not_atomic_or_not_ordered_after_a_store() -> None:
    @T.prim_func(s_tir=True)
    def kernel(Own: T.Buffer((2, 32, 32), "float32"), Shared: T.Buffer((32, 32), "float32")):
        for n in tt.grid(2, engine="simt"):
            ones = tt.Tile((32, 32), tt.Filled(1))
            ones.store(tt.Strided(Own, (n, 0, 0), (32, 32)))
            ones.store(tt.Strided(Own, (n, 0, 0), (32, 32)).T, combine="add")
            ones.store(tt.Strided(Shared, (0, 0), (32, 32)), combine="add")

    module = build(kernel, "mma")

    def is_right(ptx: str) -> bool:
        own, shared = np.zeros((2, 32, 32), "f4"), np.zeros((32, 32), "f4")
        sim.load(module, ptx=ptx)(own, shared)
        return (own == 2).all() and (shared == 2).all()

    ptx = launched(module, is_right)
    with pytest.raises(sim.KernelError, match=r"race: this atomic of .* arg0 .* the write by `st.global"):
        is_right(ptx.replace("bar.sync", "// bar.sync"))
    with pytest.raises(sim.KernelError, match=r"race: this write of .* arg1 .* by block"):
        is_right(ptx.replace("red.relaxed.gpu.global.add", "st.global"))


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_a_computed_operand_without_its_barriers_or_its_fence(engine: str) -> None:
    """One barrier waits for the last product's reads, and one for the writes. Only wgmma needs the fence."""

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((64, 64), "float16"), Y: T.Buffer((64, 64), "float32"), steps: T.int32):
        for _ in tt.grid(1, engine=engine, warps=(4, 2)):
            x = tt.Query(tt.Strided(X, (0, 0), (64, 64)))
            y = tt.Tile((64, 64), tt.Filled(1))
            for _ in range(steps):
                y.add_product(x, tt.Value(y.T, dtype="float16"))
            y.store(tt.Strided(Y, (0, 0), (64, 64)))

    module, x = build(kernel.with_attr("tt.unaligned", []), engine), np.eye(64, k=1, dtype="f2")
    expected = np.ones((64, 64), "f4")
    for _ in range(4):
        expected = expected + x @ expected.T

    def is_right(ptx: str) -> bool:
        y = np.zeros((64, 64), "f4")
        sim.load(module, ptx=ptx)(x, y, 4)
        return np.array_equal(y, expected)

    ptx = launched(module, is_right)
    loop = main_loop(ptx)
    bugs = [
        (name, bug)
        for name, bug in dropped(ptx)
        if name.startswith(("bar.sync", "fence")) and int(name.rpartition(":")[2]) in loop
    ]
    found = verdicts(iter(bugs), is_right)
    assert sum(name.startswith("bar.sync") for name in found) >= 2
    assert set(found.values()) == ({"race", "missing fence"} if engine == "wgmma" else {"race"})
