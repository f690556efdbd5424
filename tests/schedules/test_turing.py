"""The ops on sm_75, which has no cp.async, no bfloat16 arithmetic and 64 KiB of shared memory."""

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tests.references.attention import check_attention, inputs
from tvm_tile.runtime import Runner, trace
from tvm_tile.schedules import MatmulPlan

T4 = {"kind": "cuda", "arch": "sm_75"}


@pytest.fixture
def t4():
    return Runner(arch="sm_75", simulate=True)


def whole(*shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "on_tensor_cores"),
    [("float16", True), ("int8", True), ("bfloat16", False), ("float32", False)],
)
def test_matmul(t4, dtype, on_tensor_cores):
    a, b = whole(70, 144, dtype=dtype), whole(144, 48, dtype=dtype, seed=1)
    np.testing.assert_array_equal(t4(tt.matmul, a, b).astype("f8"), a.astype("f8") @ b.astype("f8"))
    assert (t4.launches[0].tensor_core_flops > 0) == on_tensor_cores


@pytest.mark.parametrize(("stages", "depth"), [(1, 72), (2, 8), (3, 200), (4, 75)])
def test_any_number_of_stages_over_any_depth(t4, stages, depth):
    a, b = whole(40, depth, dtype="float16"), whole(depth, 40, dtype="float16", seed=1)
    result = t4(tt.matmul, a, b, plan=MatmulPlan("wmma", 32, 32, 32, (2, 1), stages))
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.parametrize(
    "dtype, rows, bits",
    [("float16", 3, 4), ("bfloat16", 3, 4), pytest.param("float16", 40, 8, marks=pytest.mark.long)],
)
def test_quantised_weights(t4, dtype, rows, bits):
    a, values = whole(rows, 256, dtype=dtype), whole(256, 64, dtype="int8", seed=1)
    scales = np.full((8, 64), 0.5, dtype)
    result = t4(tt.matmul, a, tt.pack_weights(values, scales, bits=bits, group=32))
    np.testing.assert_array_equal(result.astype("f8"), a.astype("f8") @ values / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("queries", "dim", "dtype"), [(70, 128, "float16"), (1, 128, "float16"), (40, 256, "bfloat16")]
)
def test_attention(t4, queries, dim, dtype):
    q, k, v = inputs(queries, 90, dim, heads=2, kv_heads=1, dtype=dtype)
    check_attention(t4(tt.attention, q, k, v, causal=True), q, k, v, causal=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_maximum_keeps_nan(t4, dtype):
    x = whole(3, 200, dtype=dtype)
    x[1, 7] = np.nan
    np.testing.assert_array_equal(t4(tt.reduce, x, "max", axis=1).astype("f4"), [2, np.nan, 2])


def test_the_main_loop_loads_before_it_multiplies_and_spills_nothing():
    a = np.empty((4096, 4096), "float16")
    (kernel,) = tt.report(tvm.tirx.build(trace(T4, tt.matmul, a, a)[0], T4)).kernels
    assert kernel.spill_bytes == 0 and kernel.blocks_per_sm >= 1
    order = [each.opcode.partition(".")[0] for each in kernel.loop.instructions]
    last_load = max(n for n, opcode in enumerate(order) if opcode == "LDG")
    assert "HMMA" in order[last_load : order.index("STS")]


@pytest.mark.parametrize(
    ("engine", "dtype", "reason"), [("mma", "float16", "needs sm_80"), ("wmma", "bfloat16", "from sm_80 on")]
)
def test_a_named_engine_says_what_it_needs(t4, engine, dtype, reason):
    a = whole(16, 16, dtype=dtype)
    with pytest.raises(tt.engines.Unsupported, match=reason):
        t4(tt.matmul, a, a, engine=engine)
