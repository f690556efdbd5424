"""The CPU engine's products, layouts and edges, on each instruction set that this machine can run."""

import ctypes
import mmap
import re

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.script import tirx as T
from tvm.target import codegen

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention
from tests.references.matmul import check_matmul
from tvm_tile.runtime.call.targets import host
from tvm_tile.schedules import AttentionPlan, MatmulPlan

from .test_cpu_numbers import HOST, targets

NEON = {"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}


def fenced(array):
    """A copy that ends where an unreadable page begins, so that no overrun can go unnoticed."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def matmul_function(dtype, tile, order):
    wide = "int32" if dtype == "int8" else "float32" if "float8" in dtype else dtype
    plan, transposes = MatmulPlan("cpu", *tile), [each == "t" for each in order]

    @T.prim_func(s_tir=True)
    def matmul(a: T.handle, b: T.handle, c: T.handle):
        a0, a1, b0, b1, m, n = T.int32(), T.int32(), T.int32(), T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (a0, a1), dtype)
        B = T.match_buffer(b, (b0, b1), dtype)
        C = T.match_buffer(c, (m, n), wide)
        T.tt.matmul(A, B, C, transpose_a=transposes[0], transpose_b=transposes[1], plan=plan)

    return matmul, wide


def attention_function(dtype, rows):
    plan = AttentionPlan("cpu", rows, 64)

    @T.prim_func(s_tir=True)
    def attention(
        Q: T.Buffer((1, 2, 70, 40), dtype),
        K: T.Buffer((1, 1, 150, 40), dtype),
        V: T.Buffer((1, 1, 150, 24), dtype),
        Out: T.Buffer((1, 2, 70, 24), dtype),
    ):
        T.tt.attention(Q, K, V, Out, causal=True, plan=plan)

    return attention


def call(module, *arrays):
    """Empty arrays and those of ml_dtypes reach a module only as TVM's own tensors."""
    passed = [fenced(x) if x.dtype.isbuiltin == 1 and x.size else tvm.runtime.tensor(x) for x in arrays]
    module(*passed)
    return passed[-1] if isinstance(passed[-1], np.ndarray) else passed[-1].numpy()


def check_products(target, dtype, tile, order):
    function, wide = matmul_function(dtype, tile, order)
    module = tvm.build(function, target=target)
    for m, n, k in [
        (1, 1, 1),
        (3, 131, 33),
        (131, 3, 64),
        (47, 256, 130),
        (101, 183, 7),
        (8, 64, 512),
        (5, 5, 0),
    ]:
        # Sums of small integers are exact in any order, and in every dtype.
        a, b = (
            (2 * normal(seed, *shape)).round().astype(dtype) for seed, shape in enumerate([(m, k), (k, n)])
        )
        stored = [x.T.copy() if each == "t" else x for x, each in zip((a, b), order, strict=True)]
        result = call(module, *stored, np.full((m, n), 77, wide))
        np.testing.assert_array_equal(result, (a.astype(float) @ b.astype(float)).astype(wide))


@targets
@pytest.mark.parametrize(
    ("dtype", "tile", "order"),
    [
        ("float32", (48, 128, 64), "nn"),
        ("float16", (48, 128, 64), "tt"),
        ("bfloat16", (4, 128, 64), "nt"),
        ("int8", (48, 128, 64), "nn"),
    ],
)
def test_products_on_each_instruction_set(target, dtype, tile, order):
    check_products(target, dtype, tile, order)


@pytest.mark.parametrize(
    ("dtype", "tile", "order"),
    [
        ("float32", (1, 128, 64), "nn"),
        ("float32", (128, 1, 64), "nn"),
        ("float32", (128, 4, 64), "tn"),
        ("float32", (7, 24, 5), "nt"),
        ("float32", (32, 128, 512), "nt"),
        ("bfloat16", (16, 128, 512), "nn"),
        ("float64", (48, 128, 64), "nt"),
        ("bfloat16", (48, 128, 64), "nn"),
        ("bfloat16", (48, 128, 64), "tt"),
        ("float8_e4m3fn", (48, 128, 64), "nt"),
        ("int8", (48, 128, 64), "tt"),
        ("int8", (48, 128, 6), "nt"),
        ("int8", (4, 128, 64), "nn"),
    ],
)
def test_each_form_of_product(dtype, tile, order):
    check_products(HOST, dtype, tile, order)


@targets
@pytest.mark.parametrize(("dtype", "rows"), [("float32", 64), ("float16", 4)])
def test_attention_with_vectors_along_either_axis(target, dtype, rows):
    shapes = [(1, 2, 70, 40), (1, 1, 150, 40), (1, 1, 150, 24)]
    q, k, v = (normal(seed, *shape, dtype=dtype) for seed, shape in enumerate(shapes))
    module = tvm.build(attention_function(dtype, rows), target=target)
    check_attention(call(module, q, k, v, np.full((1, 2, 70, 24), np.nan, dtype)), q, k, v, causal=True)


def test_threads_take_every_block_once():
    @T.prim_func(s_tir=True)
    def count(X: T.Buffer((5003, 16), "int32")):
        for row in tt.grid(5003):
            old = tt.Tile(tt.Strided(X, (row, 0), (1, 16)))
            old.store(tt.Strided(X, (row, 0), (1, 16)), lambda i, j: old[i, j] + 1)

    module, x = tvm.build(count, target=HOST), np.zeros((5003, 16), "int32")
    for _ in range(3):
        module(x)
    assert (x == 3).all()


@pytest.mark.parametrize("shape", [(300, 520, 700), (2, 100, 20000), (700, 1, 900)])
def test_default_plans(shape):
    m, n, k = shape
    a, b = normal(0, m, k, dtype="float32"), normal(1, k, n, dtype="float32")
    check_matmul(tt.matmul(fenced(a), fenced(b)), a, b)


def test_products_are_tensorized():
    trace = tt.schedule(attention_function("float32", 64), NEON).trace
    names = [step.attrs[0] for step in trace.insts if step.kind.name == "Tensorize"]
    assert len(names) == 2 and all(name.startswith("cpu_neon") for name in names)


@pytest.mark.parametrize(
    ("target", "instruction", "count"),
    [
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "znver4"}, r"vfmadd\w+ps\s.*zmm", 4 * 24),
        ({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}, r"vfmadd\w+ps\s.*ymm", 4 * 12),
        (NEON, r"fmla\s+v\d+\.4s", 24),
    ],
    ids=["avx512", "avx2", "neon"],
)
def test_the_microkernel_keeps_its_sums_in_registers(target, instruction, count):
    assembly = tvm.build(matmul_function("float32", (48, 128, 64), "nn")[0], target=target).inspect_source(
        "asm"
    )
    loop = max(assembly.split("\n.LBB"), key=lambda block: len(re.findall(instruction, block)))
    assert len(re.findall(instruction, loop)) == count
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)|st[rp]\s+q\d+.*\[sp", loop)


def test_int8_takes_four_to_a_lane_with_vnni():
    target = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "icelake-server"}
    module = tvm.build(matmul_function("int8", (48, 128, 64), "nn")[0], target=target)
    assert "vpdpbusd" in module.inspect_source("asm")


def test_int8_at_its_limits_wraps_only_as_int32_does():
    """With its offset, a sum passes the range of int32 sooner than the result does."""
    a, b = np.full((7, 140000), 127, "int8"), np.full((140000, 20), -128, "int8")
    a[0], a[1, ::2], b[:, 0], b[::3, 1] = -128, -128, 127, 127
    np.testing.assert_array_equal(tt.matmul(a, b), (a.astype("int64") @ b.astype("int64")).astype("int32"))


def test_attention_cross_compiles_for_neon():
    assembly = tvm.build(attention_function("float16", 64), target=NEON).inspect_source("asm")
    assert "fmla" in assembly and "fcvtl" in assembly
    assert not re.search(r"bl\s+exp", assembly)


def test_array_calls_can_be_built_for_an_older_cpu(monkeypatch):
    monkeypatch.setenv("TVM_TILE_MCPU", "no-such-cpu")
    with pytest.raises(ValueError, match="TVM_TILE_MCPU"):
        host.__wrapped__()
    name = "haswell" if "x86" in codegen.llvm_get_system_triple() else "generic"
    monkeypatch.setenv("TVM_TILE_MCPU", name)
    assert host.__wrapped__().tvm.attrs["mcpu"] == name


def test_a_product_stores_its_own_results_after_any_count_of_steps():
    """With none it never runs, and a scalar that the loop sets must not be read ahead of it."""

    def build(counts_steps):
        @T.prim_func(s_tir=True)
        def kernel(
            A: T.Buffer((14, 32), "float32"),
            B: T.Buffer((32, 70), "float32"),
            C: T.Buffer((14, 70), "float32"),
            steps: T.int32,
        ):
            for _ in tt.grid(1, engine="cpu"):
                total = tt.Tile((16, 128))
                done = T.alloc_buffer((1,), "int32", scope="local")
                done[0] = 0
                for k in range(steps):
                    done[0] = done[0] + 1
                    a, b = tt.Strided(A, (0, 16 * k), (16, 16)), tt.Strided(B, (16 * k, 0), (16, 128))
                    total.add_product(tt.Query(a), tt.Value(b))
                extra = tt.scalar(done[0] if counts_steps else steps)
                total.store(tt.Strided(C, (0, 0), (16, 128)), lambda i, j: total[i, j] + T.float32(extra))

        return tvm.build(kernel, target=HOST)

    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, shape).astype("float32") for shape in ((14, 32), (32, 70)))
    for module in map(build, (False, True)):
        for steps in range(3):
            c = fenced(np.full((14, 70), np.nan, "float32"))
            module(*map(tvm_ffi.from_dlpack, (a, b, c)), steps)
            np.testing.assert_array_equal(c, a[:, : 16 * steps] @ b[: 16 * steps] + steps)
