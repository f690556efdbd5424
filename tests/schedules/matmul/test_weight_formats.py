"""Weights as checkpoints have them: with zero points, and float8 with a scale for each block."""

import pickle

import numpy as np
import pytest
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import check_matmul, integers

long = pytest.mark.long
K, N = 300, 71


def spread(scales, rows, columns):
    return scales.astype(np.float64).repeat(rows, -2).repeat(columns, -1)[..., :K, :N]


def with_zeros(bits, dtype, group=32, stack=()):
    """The packed weights, and what they stand for."""
    shape = *stack, -(-K // group), N
    values, zeros = integers(1, *stack, K, N) >> 8 - bits, integers(2, *shape) >> 8 - bits
    scales = normal(3, *shape, dtype=dtype)
    exact = (values - spread(zeros, group, 1)) * spread(scales, group, 1)
    return tt.pack_weights(values, scales, bits, group, zeros), exact


def in_float8(stack=()):
    """Every finite float8, with float32 scales."""
    codes = integers(1, *stack, K, N)
    values = np.where(codes & 127 == 127, 0, codes).view("float8_e4m3fn")
    scales = normal(3, *stack, 3, 3, dtype="float32") / 100
    return tt.pack_weights(values, scales, 8, (128, 32)), values.astype(np.float64) * spread(scales, 128, 32)


def check(result, a, exact):
    check_matmul(result, a, exact, plain=(a, exact.astype(a.dtype)))


@pytest.mark.parametrize(
    "engine, dtype, bits, rows",
    [
        ("cpu", "float32", 4, 1),
        ("mma", "bfloat16", 8, 5),
        pytest.param("cpu", "float16", 8, 40, marks=long),
        pytest.param("cpu", "float64", 4, 3, marks=long),
        pytest.param("simt", "float32", 4, 5, marks=long),
        pytest.param("wmma", "bfloat16", 4, 5, marks=long),
        pytest.param("wgmma", "float16", 4, 5, marks=long),
        pytest.param("wgmma", "float16", 8, 200, marks=long),
    ],
)
def test_zero_points(run, dtype, bits, rows):
    (packed, exact), a = with_zeros(bits, dtype), normal(0, rows, K, dtype=dtype)
    assert np.array_equal(packed.dequantize(), exact.astype(dtype))
    check(run(tt.matmul, a, packed), a, exact)


@pytest.mark.parametrize(
    "engine, dtype",
    [
        ("cpu", "bfloat16"),
        ("wgmma", "float16"),
        pytest.param("cpu", "float64", marks=long),
        pytest.param("simt", "float32", marks=long),
        pytest.param("wmma", "float16", marks=long),
        pytest.param("mma", "bfloat16", marks=long),
    ],
)
def test_float8_blocks(run, dtype):
    """Rows of the identity pick out single weights, so that the subnormal ones count."""
    (packed, exact), picked = in_float8(), slice(260, 300)
    assert np.array_equal(packed.dequantize(), exact.astype("float32"))
    result = run(tt.matmul, np.eye(K, dtype=dtype)[picked], packed)
    expected = exact[picked].astype(np.float64 if dtype == "float64" else np.float32).astype(dtype)
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("bits, rows", [(4, 1), pytest.param(8, 3, marks=long)])
def test_zero_points_with_int8_activations(bits, rows):
    (packed, exact), a = with_zeros(bits, "float32"), integers(0, rows, K).clip(-127).astype("float32")
    a[:, ::32] = 127  # Each group is then rounded to itself.
    check(tt.matmul(a, packed, precision="int8"), a, exact)


def test_unsigned_values_and_zeros_are_the_same_weights():
    values, zeros, scales = integers(1, 64, 8) >> 4, integers(2, 2, 8) >> 4, normal(3, 2, 8)
    signed = tt.pack_weights(values, scales, 4, 32, zeros)
    unsigned = tt.pack_weights((values + 8).astype("uint8"), scales, 4, 32, zeros + 8)
    assert np.array_equal(pickle.loads(pickle.dumps(unsigned)).dequantize(), signed.dequantize())


@pytest.mark.parametrize(
    "engine", ["cpu", pytest.param("mma", marks=long), pytest.param("wgmma", marks=long)]
)
@pytest.mark.parametrize("form", ["zeros", pytest.param("float8", marks=long)])
def test_experts(run, form):
    packed, exact = with_zeros(4, "float16", stack=(3,)) if form == "zeros" else in_float8((3,))
    a = normal(0, 9, K)
    result = run(tt.grouped_matmul, a, packed, np.int32([0, 4, 4, 9]))
    check(result[:4], a[:4], exact[0])
    check(result[4:], a[4:], exact[2])


@pytest.mark.parametrize("engine", ["cpu", pytest.param("mma", marks=long)])
def test_tvmscript(run):
    @T.prim_func(s_tir=True)
    def linear(
        A: T.Buffer((2, K), "float16"),
        W: T.Buffer((3, N, 32), "uint32"),
        Scales: T.Buffer((3, N), "float32"),
        C: T.Buffer((2, N), "float16"),
    ):
        T.tt.quantized_matmul(A, W, Scales, C)

    (packed, exact), a, c = in_float8(), normal(0, 2, K), np.empty((2, N), "float16")
    run.build(linear)(a, packed.packed, packed.scales, c)
    check(c, a, exact)


VALUES, SCALES = np.zeros((4, 8), "int8"), normal(0, 1, 8)
BYTES, ZEROS = VALUES.astype("float8_e4m3fn"), VALUES[:1]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tt.pack_weights(VALUES, SCALES, zeros=VALUES), ValueError, "the shape of scales"),
        (lambda: tt.pack_weights(VALUES, SCALES, zeros=SCALES), TypeError, "zeros must be integers"),
        (lambda: tt.pack_weights(VALUES - 1, SCALES, zeros=ZEROS + 8), ValueError, "or all from 0 to 15"),
        (lambda: tt.pack_weights(VALUES, SCALES, group=(128, 0)), ValueError, "count of columns"),
        (lambda: tt.pack_weights(BYTES, SCALES, 8, (128, 4)), ValueError, r"shape \(1, 2\)"),
        (lambda: tt.pack_weights(BYTES, SCALES), ValueError, "need bits=8"),
        (lambda: tt.pack_weights(BYTES, SCALES, 8, zeros=ZEROS), ValueError, "no zeros"),
        (lambda: tt.pack_weights(np.full_like(BYTES, np.nan), SCALES, 8), ValueError, "must not be NaN"),
        (lambda: tt.pack_weights(VALUES.astype("float8_e5m2"), SCALES, 8), TypeError, "or float8_e4m3fn"),
        (lambda: tt.matmul(normal(0, K), in_float8()[0], precision="int8"), ValueError, "integer weights"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "rows, columns, ways",
    [
        (256, 16, {}),  # Its float32 scales are a row of 1 KiB.
        (128, 48, {"fill": 4, "stream": True}),
        *(pytest.param(128, columns, {}, marks=long) for columns in (176, 112, 80)),
        pytest.param(128, 32, {"fill": 4}, marks=long),
    ],
)
@pytest.mark.parametrize("engine", ["wgmma"])
def test_float8_blocks_in_the_tiles_of_larger_products(run, rows, columns, ways):
    (packed, exact), a = in_float8(), normal(0, 20, K)
    plan = tt.schedules.MatmulPlan("wgmma", rows, columns, 128, (8, 1), 3, blocks=4, **ways)
    check(run(tt.matmul, a, packed, plan=plan), a, exact)
