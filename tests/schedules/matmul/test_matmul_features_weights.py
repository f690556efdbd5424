"""Weight-only int4 and int8."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul, check_quantized, integers
from tvm_tile.runtime import Runner
from tvm_tile.schedules.matmul_plan import matmul_plans

pytestmark = pytest.mark.rotate_engines

slow = pytest.mark.slow


def weights(k, n, bits, group, dtype="float16"):
    """Integers over their whole range, and scales of both signs."""
    return integers(1, k, n) >> 8 - bits, normal(2, -(-k // group) if group else 1, n, dtype=dtype)


def test_int4_reads_under_30_percent_of_the_bytes_of_float16(engine):
    run, (values, scales) = Runner(engine, simulate=True), weights(1024, 264, 4, 32)
    packed = tt.pack_weights(values, scales, 4, 32)
    for m in (32, 17):
        a = normal(0, m, 1024)
        check_quantized(run(tt.matmul, a, packed), a, values, scales, 32)
        for launch in run.launches[:1]:
            read = sorted(launch.bytes_read.items())  # a, then the words and their scales
            assert [size for _, size in read[1:]] == [packed.packed.nbytes, scales.nbytes]
            assert sum(size for _, size in read[1:]) <= 0.3 * 2 * values.size


@slow
@pytest.mark.parametrize(
    "engine, dtype, bits, group",
    [
        ("mma", "float16", 8, None),
        ("mma", "bfloat16", 4, 256),
        ("wgmma", "bfloat16", 8, 16),
        ("wgmma", "float16", 8, 128),
        ("wmma", "bfloat16", 4, 64),
        ("simt", "float32", 8, 128),
        ("cpu", "bfloat16", 8, None),
        ("cpu", "float64", 4, 256),
    ],
)
def test_formats_at_odd_sizes(run, dtype, bits, group):
    values, scales = weights(601, 71, bits, group, dtype)
    a, bias = normal(0, 2, 3, 601, dtype=dtype), normal(3, 71, dtype=dtype)
    result = run(tt.matmul, a, tt.pack_weights(values, scales, bits, group), bias, "relu")
    check_quantized(result, a, values, scales, group, bias=bias, epilogue="relu")


@slow
@pytest.mark.parametrize("engine", ["mma", "wgmma"])
def test_the_main_loop_loads_ahead_in_wide_copies(engine):
    run, conflicts = Runner(engine, simulate=True), []
    plan = matmul_plans(run.target, "float16", engine, weight_bits=4)[0]
    for k in (128, 1152):
        (values, scales), a = weights(k, 136, 4, 128), normal(0, 264, k)
        packed = tt.pack_weights(values, scales)
        check_quantized(run(tt.matmul, a, packed, plan=plan), a, values, scales, 128)
        conflicts.append(run.launches[0].bank_conflicts)
    assert conflicts[0] == conflicts[1]
    (function,) = tt.runtime.trace(run.target, tt.matmul, a, packed, plan=plan)
    module = tvm.build(function, target=run.target)
    (kernel,) = tt.report(module).kernels
    assert "ld.global" not in tt.sim.load(module).ptx
    assert not {"I2F", "I2FP", "PRMT", "STS"} & set(dict(kernel.loop))
    assert not kernel.spill_bytes and not kernel.warnings


@pytest.mark.parametrize("engine", [pytest.param("mma", marks=slow), "cpu"])
def test_from_a_script(run):
    engine = run.engine

    @T.prim_func(s_tir=True)
    def layer(
        A: T.Buffer((8, 200), "float16"),
        W: T.Buffer((2, 72, 16), "int32"),
        S: T.Buffer((4, 72), "float16"),
        R: T.Buffer((8, 72), "float16"),
        C: T.Buffer((8, 72), "float32"),
    ):
        T.tt.quantized_matmul(A, W, S, C, group=64, bias=R, epilogue=lambda x: x * x, engine=engine)

    (values, scales), a, bias, c = (
        weights(200, 72, 4, 64),
        normal(0, 8, 200),
        normal(3, 8, 72),
        np.empty((8, 72), "float32"),
    )
    built = run.build(tvm.script.from_source(layer.script()))
    built(a, tt.pack_weights(values, scales, 4, 64).packed, scales, bias, c)
    check_quantized(c, a, values, scales, 64, bias=bias, epilogue=np.square)


@pytest.mark.parametrize("k, n, group", [(0, 8, 128), (0, 8, None), (8, 0, 128), (1, 1, 16)])
def test_sizes_of_zero_and_one(k, n, group):
    a, packed = normal(0, k), tt.quantize(normal(1, k, n), group=group)
    assert packed.shape == packed.dequantize().shape == (k, n)
    check_matmul(tt.matmul(a, packed), a, packed.dequantize())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("bits, group", [(4, 32), (8, 256), (4, None)])
def test_quantising_errs_by_half_a_step(dtype, bits, group):
    info, matrix = ml_dtypes.finfo(dtype), normal(0, 300, 6, dtype=dtype)
    matrix[:, 0], matrix[:, 1], matrix[7, 2] = 0, info.max, -100
    matrix[:, 3] = np.arange(300) % 10 * float(info.smallest_subnormal)
    packed = tt.quantize(matrix, bits, group)
    assert (packed.bits, packed.scales.dtype) == (bits, dtype)
    exact, restored = matrix.astype("float64"), packed.dequantize().astype("float64")
    for start in range(0, 300, group or 300):
        rows = slice(start, start + (group or 300))
        largest = np.abs(exact[rows]).max(axis=0)
        allowed = largest / (2**bits - 2) + 2 * float(info.eps) * largest + float(info.smallest_subnormal)
        assert (np.abs(restored[rows] - exact[rows]) <= allowed).all()


def test_packing_loses_nothing():
    for bits in (4, 8):
        values, scales = weights(130, 5, bits, 64, "float64")
        restored = tt.pack_weights(values, scales, bits, 64).dequantize()
        np.testing.assert_array_equal(restored, values * np.repeat(scales, 64, axis=0)[:130])


@pytest.mark.parametrize("kind", ["torch", "tvm"])
def test_weights_keep_their_kind(kind):
    a, matrix = normal(0, 3, 130, dtype="bfloat16"), normal(1, 130, 8, dtype="bfloat16")
    if kind == "torch":
        torch = pytest.importorskip("torch")
        own, weights = (torch.from_numpy(x.astype("float32")).bfloat16() for x in (a, matrix))
        weights = torch.nn.Parameter(weights.T.contiguous()).T
    else:
        own, weights = tvm.runtime.tensor(a), tvm.runtime.tensor(matrix)
    packed = tt.quantize(weights)
    assert type(packed.packed) is type(packed.scales) is type(packed.dequantize()) is type(own)
    result = tt.matmul(own, packed, out_dtype="float32").numpy()
    check_matmul(result, a, tt.quantize(matrix).dequantize())


MATRIX = normal(0, 130, 8)
PACKED = tt.quantize(MATRIX)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tt.quantize(MATRIX, bits=3), ValueError, "bits must be 4 or 8"),
        (lambda: tt.quantize(MATRIX, group=48), ValueError, "group must be 16, 32, 64"),
        (lambda: tt.quantize(MATRIX, group=0), ValueError, "group must be"),
        (lambda: tt.quantize(MATRIX[0]), ValueError, "weights must have two axes"),
        (lambda: tt.quantize(MATRIX * np.nan), ValueError, "weights must be finite"),
        (lambda: tt.quantize(integers(0, 4, 4)), TypeError, "weights must be float16"),
        (lambda: tt.quantize([[1.0]]), TypeError, "weights must be a NumPy array"),
        (lambda: tt.pack_weights(np.full((4, 8), 8), MATRIX[:1]), ValueError, "from -8 to 7"),
        (lambda: tt.pack_weights(np.zeros((4, 8), int), MATRIX[:2]), ValueError, r"shape \(1, 8\)"),
        (lambda: tt.matmul(normal(0, 2, 129), PACKED), ValueError, "differ in their inner size"),
        (lambda: tt.matmul(normal(0, 130, dtype="float32"), PACKED), TypeError, "one dtype"),
        (lambda: tt.matmul(normal(0, 130), PACKED, scale_b=MATRIX[0]), ValueError, "do not apply"),
        (lambda: tt.matmul(normal(0, 130), PACKED._replace(group=32)), ValueError, "a row for each group"),
        (lambda: tt.matmul(normal(0, 130), PACKED._replace(packed=PACKED.packed[:1])), ValueError, "a block"),
        (lambda: tt.matmul(PACKED, MATRIX.T), TypeError, "only b"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("engine", ["mma", pytest.param("wgmma", marks=slow), "cpu"])
def test_a_kernel_of_the_users_own_computes_a_query_from_staged_tiles(run):
    engine = run.engine

    @T.prim_func(s_tir=True)
    def repeated(
        A: T.Buffer((60, 80), "int8"), B: T.Buffer((160, 16), "float16"), C: T.Buffer((60, 16), "float32")
    ):
        for _ in tt.grid(1, engine=engine):
            total = tt.Tile((64, 16))
            for step in tt.pipeline(3):
                halves = tt.Staged(tt.Strided(A, (0, 32 * step), (64, 32)))
                left = tt.Query((64, 64), lambda i, k: T.Cast("float16", halves[i, k // 2]))
                right = tt.Value(tt.Strided(B, (64 * step, 0), (64, 16)))
                total.add_product(left, right)
            total.store(tt.Strided(C, (0, 0), (64, 16)))

    a, b, c = integers(0, 60, 80), normal(1, 160, 16), np.empty((60, 16), "float32")
    run.build(repeated)(a, b, c)
    check_matmul(c, np.repeat(a, 2, axis=1), b)
