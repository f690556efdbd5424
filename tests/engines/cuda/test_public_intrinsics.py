"""Our intrinsics in a schedule that is written by hand, and lowered by TVM's own passes."""

import numpy as np
import pytest
import tvm
from tvm import s_tir, te

import tvm_tile as tt
from tvm_tile import ir
from tvm_tile.engines import Unsupported


def te_matmul(m, n, k, dtype, layout):
    sums = "int32" if dtype == "int8" else "float32"
    A = te.placeholder((k, m) if layout[0] == "t" else (m, k), dtype, "A")
    B = te.placeholder((n, k) if layout[1] == "t" else (k, n), dtype, "B")
    r = te.reduce_axis((0, k), "k")

    def element(i, j):
        a, b = A[r, i] if layout[0] == "t" else A[i, r], B[j, r] if layout[1] == "t" else B[r, j]
        return te.sum(a.astype(sums) * b.astype(sums), r)

    return te.create_prim_func([A, B, te.compute((m, n), element, "C")])


def by_hand(func, intrinsics, scope):
    """Two warps in a block, each with 2x2 pieces of the result, and two steps of depth in shared memory."""
    sch = s_tir.Schedule(func)
    product = sch.get_sblock("C")
    (i, j, k), (m, n, depth) = sch.get_loops(product), intrinsics.shape
    bx, warp, i1, i2 = sch.split(i, [None, 2, 2, m])
    by, j1, j2 = sch.split(j, [None, 2, n])
    k0, k1, k2 = sch.split(k, [None, 2, depth])
    sch.reorder(bx, by, warp, k0, k1, i1, j1, i2, j2, k2)
    for loop, axis in (bx, "blockIdx.x"), (by, "blockIdx.y"), (warp, "threadIdx.y"):
        sch.bind(loop, axis)

    def piece_loop(block, fragment):
        (a, b), (c, d) = map(sch.split, sch.get_loops(block)[-2:], ([None, size] for size in fragment.shape))
        sch.reorder(a, c, b, d)
        return b

    todo = []
    for index, (fragment, load) in enumerate(
        [(intrinsics.a, intrinsics.load_a), (intrinsics.b, intrinsics.load_b)]
    ):
        if scope != "global":
            shared = sch.cache_read(product, index, scope)
            sch.compute_at(shared, k0)
            _, y, x = sch.split(sch.fuse(*sch.get_loops(shared)[-2:]), [None, 2, 32])
            sch.bind(y, "threadIdx.y")
            sch.bind(x, "threadIdx.x")
        held = sch.cache_read(product, index, fragment.scope)
        sch.compute_at(held, k1)
        todo.append((piece_loop(held, fragment), load, held, "write", fragment))
    stored = sch.cache_write(product, 0, intrinsics.c.scope)
    sch.reverse_compute_at(stored, warp)
    todo.append((piece_loop(stored, intrinsics.c), intrinsics.store, stored, "read", intrinsics.c))
    zeros = sch.decompose_reduction(product, k0)
    for *_, block, side, fragment in todo:
        sch.transform_layout(block, (side, 0), fragment.index_map)
    for loop, name, *_ in [*todo, (sch.get_loops(zeros)[-2], intrinsics.fill), (i2, intrinsics.multiply)]:
        sch.tensorize(loop, name)
    return sch


def aligned(values, dtype):
    """WMMA needs 32 bytes, which TVM's and PyTorch's arrays have and NumPy's may not."""
    memory = np.empty(values.size * np.dtype(dtype).itemsize + 32, "uint8")
    array = np.ndarray(values.shape, dtype, memory, -memory.ctypes.data % 32)
    array[...] = values.astype(dtype)
    return array


LONG = pytest.mark.long
CASES = [
    ("wmma", "bfloat16", "nn", "shared"),
    ("wmma", "int8", "tt", "global"),
    ("mma", "bfloat16", "tn", "shared.dyn"),
    ("mma", "int8", "nt", "shared"),
    *(
        pytest.param(kind, "float16", layout, "shared", marks=LONG)
        for kind in ("wmma", "mma")
        for layout in ("nn", "nt", "tn", "tt")
    ),
    *(
        pytest.param("mma", each, "nt", "shared", marks=LONG)
        for each in ("float32", "float8_e4m3fn", "float8_e5m2")
    ),
]


@pytest.mark.parametrize(("kind", "dtype", "layout", "scope"), CASES)
def test_a_schedule_by_hand(kind, dtype, layout, scope):
    m, n, k = 128, 96, 192
    intrinsics = getattr(tt, f"{kind}_intrinsics")(dtype, layout, load_scope=scope)
    mod = by_hand(te_matmul(m, n, k, dtype, layout), intrinsics, scope).mod
    assert not any(call.op.name.startswith("tt.") for call in ir.collect(mod["main"].body, ir.Call))

    module = tvm.tirx.build(mod, {"kind": "cuda", "arch": "sm_89"})
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (m, k)), rng.integers(-4, 5, (k, n))
    given = [aligned(x.T if order == "t" else x, dtype) for x, order in zip((a, b), layout, strict=True)]
    c, loaded = aligned(np.ones((m, n)), "int32" if dtype == "int8" else "float32"), tt.sim.load(module)
    loaded(*given, c)
    np.testing.assert_array_equal(c, a @ b)
    assert loaded.launches[0].tensor_core_flops == 2 * m * n * k
    assert tt.report(module).kernels[0].stack_bytes == 0


def test_refusals():
    with pytest.raises(ValueError, match="dtype must be one of float16, bfloat16, int8, not 'float32'"):
        tt.wmma_intrinsics("float32")
    with pytest.raises(Unsupported, match="int8 needs layout='nt'"):
        tt.mma_intrinsics("int8")
    with pytest.raises(ValueError, match="load_scope must be one of shared"):
        tt.mma_intrinsics("float16", load_scope="global")
