"""int8, fp8 and tf32, operands that must be transposed or repacked, and offsets beyond 32 bits."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul, integers, to_tf32
from tvm_tile.engines import Unsupported
from tvm_tile.runtime import Runner
from tvm_tile.schedules.matmul_plan import matmul_plans

pytestmark = pytest.mark.rotate_engines

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
slow = pytest.mark.slow


def exact_product(a, b):
    return (a.astype("float64") @ b.astype("float64")).astype("int64")


@pytest.mark.parametrize("engine", ["wmma", "mma", "wgmma"])
def test_int8_is_exact_and_its_main_loop_has_no_bank_conflicts(engine):
    run, conflicts = Runner(engine, simulate=True), []
    plan = matmul_plans(run.target, "int8", engine)[0]
    for k in (16, 1168):
        a, b = integers(0, 200, k), integers(1, 264, k).T
        a[0], b[:, 0] = -128, -128
        result = run(tt.matmul, a, b, plan=plan)
        assert result.dtype == "int32"
        np.testing.assert_array_equal(result, exact_product(a, b))
        assert run.launches[0].tensor_core_flops >= 2 * 200 * 264 * k
        conflicts.append(run.launches[0].bank_conflicts)
    assert conflicts[0] == conflicts[1]


@slow
@pytest.mark.parametrize("engine", ["wmma", "mma", "wgmma", "simt"])
def test_int8_across_the_depth_with_an_integer_bias(run):
    a, b, bias = integers(0, 75, 16).T, integers(1, 75, 144), integers(2, 144).astype("int32") * 1000
    expected = np.maximum(exact_product(a, b) + bias, 0)
    np.testing.assert_array_equal(run(tt.matmul, a, b, bias, "relu"), expected)


@pytest.mark.parametrize("engine", [pytest.param("wmma", marks=slow), "cpu"])
def test_scaled_int8_gives_floats(run):
    a, b = integers(0, 2, 40, 64), integers(1, 48, 64).T
    scales = {"scale_a": normal(2, 2, 40, 1, dtype="float32") / 100, "scale_b": normal(3, 48) / 100}
    result = run(tt.matmul, a, b, epilogue="silu", **scales)
    assert result.dtype == "float32"
    check_matmul(result, a, b, epilogue="silu", **scales)


FLOAT8_PLACES = [
    ("mma", "sm_89", E4M3),
    ("wgmma", "sm_90a", E4M3),
    ("cpu", None, E4M3),
    ("cpu", None, E5M2),
    pytest.param("mma", "sm_90", E5M2, marks=slow),
    pytest.param("wgmma", "sm_90a", E5M2, marks=slow),
    pytest.param(None, "sm_80", E4M3, marks=slow),
]


@pytest.mark.parametrize("engine, arch, dtype", FLOAT8_PLACES)
def test_float8_with_scales(engine, arch, dtype):
    a, b = normal(0, 136, 400, dtype=dtype), normal(1, 72, 400, dtype=dtype).T
    shapes = [(136, 1), (1, 72)] if dtype == E4M3 else [(), (1,)]
    scale_a, scale_b = (normal(2 + n, *shape, dtype="float32") for n, shape in enumerate(shapes))
    result = Runner(engine, arch)(tt.matmul, a, b, out_dtype="float16", scale_a=scale_a, scale_b=scale_b)
    check_matmul(result, a, b, scale_a=scale_a, scale_b=scale_b)


@pytest.mark.parametrize("engine, arch", [pytest.param("mma", "sm_89", marks=slow), ("cpu", None)])
def test_a_float8_result_saturates_and_keeps_nan(engine, arch):
    a, b = np.array([[1], [400], [-400], [np.nan]]).astype(E4M3), np.array([[3.0]]).astype(E4M3)
    result = Runner(engine, arch)(tt.matmul, a, b)
    assert result.dtype == ml_dtypes.float8_e4m3fn
    np.testing.assert_array_equal(result.astype("float32"), [[3], [448], [-448], [np.nan]])


@slow
@pytest.mark.parametrize("engine, arch", [("mma", "sm_89"), ("wgmma", "sm_90a")])
def test_float8_sums_leave_the_tensor_cores_every_step(engine, arch):
    # The simulator sums in full float32, so only the code can show this.
    run, a = Runner(engine, arch), normal(0, 256, 256, dtype=E4M3)
    plan = matmul_plans(run.target, E4M3, engine)[0]
    (function,) = tt.runtime.trace(run.target, tt.matmul, a, a.T, out_dtype="float16", plan=plan)
    (kernel,) = tt.report(tvm.build(function, target=run.target)).kernels
    assert dict(kernel.loop)["FADD"] >= plan.rows * plan.columns // (32 * plan.warps[0] * plan.warps[1])
    assert not kernel.spill_bytes and not kernel.warnings


@pytest.mark.parametrize("engine", ["mma", "wgmma"])
@pytest.mark.parametrize("turned", [False, pytest.param(True, marks=slow)])
def test_tf32_rounds_to_nearest(engine, turned):
    # With every term positive, truncation would bias the sums far beyond the tolerance.
    a, b = (np.abs(normal(n, 136, 136, dtype="float32")) for n in range(2))
    a[3, 5], a[4, 5] = np.inf, np.uint32(0x7FFFFFFF).view("float32")
    a, b = (a.T, b) if turned else (a, b.T)
    run = Runner(engine, simulate=True)
    check_matmul(run(tt.matmul, a, b, precision="tf32"), a, b, plain=(to_tf32(a), to_tf32(b)))
    assert run.launches[0].tensor_core_flops


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_only_tf32_moves_float32_to_tensor_cores(arch):
    target = Runner(arch=arch).target
    assert matmul_plans(target, "float32", None)[0].engine == "simt"
    assert matmul_plans(target, "float32", None, "tf32")[0].engine == ("mma" if arch == "sm_80" else "wgmma")


def test_tf32_on_the_cpu_is_full_float32():
    b = np.arange(2116, dtype="float32").reshape(46, 46)
    np.testing.assert_array_equal(tt.matmul(np.eye(46, dtype="float32"), b, precision="tf32"), b)


@pytest.mark.parametrize(
    "engine, dtype, options, message",
    [
        ("mma", "float32", {}, "only with precision='tf32'"),
        ("wmma", "float32", {"precision": "tf32"}, "not float32"),
        ("mma", E4M3, {}, "needs sm_89"),
        ("wmma", E5M2, {}, "not float8_e5m2"),
    ],
)
def test_a_named_engine_says_what_it_lacks(engine, dtype, options, message):
    a = np.ones((16, 16), dtype)
    with pytest.raises(Unsupported, match=message):
        Runner(engine, "sm_80")(tt.matmul, a, a, **options)


def test_the_two_kinds_of_float8_do_not_mix():
    with pytest.raises(TypeError, match="one dtype"):
        tt.matmul(np.ones((4, 4), E4M3), np.ones((4, 4), E5M2))


@pytest.mark.parametrize(
    "engine", [pytest.param("wmma", marks=slow), "mma", pytest.param("wgmma", marks=slow)]
)
def test_a_large_odd_product_repacks_its_operands_once(engine):
    run = Runner(engine, simulate=True)
    a, b = normal(0, 2, 301, 518)[:, :, 1:], normal(1, 517, 515)
    b[-1, -1] = np.inf  # Padding that is not zero would turn up as NaN.
    check_matmul(run(tt.matmul, a, b), a, b)
    first, second, product = run.launches[:3]
    assert (first.global_read_bytes, second.global_read_bytes) == (a.nbytes, b.nbytes)
    assert all(name.startswith("scratch") for name in product.bytes_read)


@slow
@pytest.mark.parametrize("engine", ["wgmma"])
def test_a_script_repacks_int8_that_lies_across_the_depth(engine):
    @T.prim_func(s_tir=True)
    def layer(
        A: T.Buffer((2, 272, 400), "int8"),
        B: T.Buffer((272, 640), "int8"),
        C: T.Buffer((2, 400, 640), "int32"),
    ):
        T.tt.matmul(A, B, C, transpose_a=True, engine=engine)

    run, a, b, c = (
        Runner(engine, simulate=True),
        integers(0, 2, 272, 400),
        integers(1, 272, 640),
        np.empty((2, 400, 640), "int32"),
    )
    run.build(layer)(a, b, c)
    np.testing.assert_array_equal(c, exact_product(a.swapaxes(1, 2), b))
    assert [launch.global_read_bytes for launch in run.launches[:2]] == [a.nbytes, b.nbytes]


@pytest.mark.parametrize(
    "engine", ["mma", *(pytest.param(each, marks=slow) for each in ("wmma", "wgmma", "simt"))]
)
def test_a_result_of_more_than_2_to_the_31_elements(engine, tmp_path):
    a, b = integers(0, 32769, 16), integers(1, 16, 65536)
    # A sparse file, of which only the simulated blocks' pages come to exist.
    out = np.memmap(tmp_path / "out", "int32", "w+", shape=(32769, 65536))
    with tt.simulate(Runner(engine, simulate=True).arch, blocks=[0, -1]):
        plan = matmul_plans(Runner(engine).target, "int8", engine)[0]._replace(blocks=None, cluster=1)
        tt.matmul(a, b, out=out, plan=plan)
    np.testing.assert_array_equal(out[:64, :64], exact_product(a[:64], b[:, :64]))
    np.testing.assert_array_equal(out[-1:, -64:], exact_product(a[-1:], b[:, -64:]))


@pytest.mark.parametrize("engine", ["mma", pytest.param("wgmma", marks=slow), "cpu"])
def test_arrays_whose_rows_lie_more_than_2_to_the_32_elements_apart(engine, tmp_path):
    memory = np.memmap(tmp_path / "memory", "float16", "w+", shape=(16, 2**29))
    a, b, bias, out = (memory[:, 16 * n : 16 * n + 16] for n in range(4))
    for n, each in enumerate((a, b, bias)):
        each[...] = normal(n, 16, 16)
    check_matmul(np.array(Runner(engine, simulate=True)(tt.matmul, a, b, bias, out=out)), a, b, bias)
