"""The CPU engine's vector functions and short floats."""

import math

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.script import tirx as T
from tvm.target import codegen

import tvm_tile as tt
from tvm_tile.runtime.call.targets import host

HOST = host().tvm
HAS_AVX2 = codegen.llvm_cpu_has_features("avx2", HOST)
targets = pytest.mark.parametrize(
    "target",
    [
        pytest.param(HOST, id="host"),
        pytest.param(
            {"kind": "llvm", "mcpu": "haswell"},
            id="avx2",
            marks=pytest.mark.skipif(not HAS_AVX2, reason="this CPU has no AVX2"),
        ),
        pytest.param("llvm", id="baseline"),
    ],
)


def apply(function, x, dtype, target):
    """`function` of each element, by a tile kernel."""
    size, source = x.size, str(x.dtype)

    @T.prim_func(s_tir=True)
    def kernel(X: T.Buffer((1, size), source), Y: T.Buffer((1, size), dtype)):
        for block in tt.grid((size + 127) // 128):
            tile = tt.Tile(tt.Strided(X, (0, block * 128), (1, 128)))
            tile.store(tt.Strided(Y, (0, block * 128), (1, 128)), lambda i, j: function(tile[i, j]))

    y = tvm.runtime.empty((1, size), dtype)
    tvm.build(kernel, target=target)(tvm.runtime.tensor(x[None]), y)
    return y.numpy()[0]


def assert_within_ulps(result, exact, ulps):
    """Element by element, which is stricter than the tolerance of whole arrays."""
    with np.errstate(all="ignore"):
        nearest = exact.astype(result.dtype)
        finite = np.isfinite(nearest)
        np.testing.assert_array_equal(result[~finite], nearest[~finite])
        assert (abs(result - exact)[finite] / np.spacing(abs(nearest[finite]))).max() <= ulps


REFERENCES = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
}


@targets
def test_fast_exp2_over_its_whole_range(target):
    edges = [math.inf, -math.inf, math.nan, 3e38, -3e38, 128, -200]
    x = np.concatenate([np.linspace(-126, 129, 50001), [-1e-9, 127.99999], edges], dtype="float32")
    with np.errstate(all="ignore"):
        exact = np.exp2(x.astype(np.float64))
    assert_within_ulps(apply(T.tt.fast_exp2, x, "float32", target), exact, 2)


@targets
@pytest.mark.parametrize("name", REFERENCES)
def test_float32_functions(target, name):
    every_size = np.arange(0, 2**32, 40009).astype(np.uint32).view(np.float32)
    edges = [0.0, -0.0, 1, math.inf, -math.inf, math.nan, 1e-45, 3.4028e38, -3.4028e38]
    x = np.concatenate(
        [every_size, np.linspace(-160, 130, 50001), np.linspace(-4, 4, 50001), edges], dtype="float32"
    )
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](x.astype(np.float64))
    result = apply(getattr(T, name), x, "float32", target)
    assert_within_ulps(result, exact, 2)
    assert (np.signbit(result) == np.signbit(exact))[~np.isnan(exact)].all()


@targets
@pytest.mark.parametrize("name", ["exp", "exp2"])
def test_float64_exponentials(target, name):
    x = np.concatenate([np.linspace(-1100, 1030, 100003), [math.inf, -math.inf, math.nan, 1e300, -1e300]])
    with np.errstate(all="ignore"):
        exact = REFERENCES[name](x.astype(np.longdouble))
    assert_within_ulps(apply(getattr(T, name), x, "float64", target), exact, 2)


@targets
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_short_floats_widen_and_round(target, dtype):
    bits = ml_dtypes.finfo(dtype).bits
    every = np.arange(2**bits).astype(f"uint{bits}").view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(apply(lambda x: x, every, "float32", target), wide)

        finite = np.unique(wide[np.isfinite(wide)]).astype(np.float64)
        beyond = 2 * finite[-1] - finite[-2]
        finite = np.concatenate([[-beyond], finite, [beyond]])
        ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
        near = [np.nextafter(ties, np.float32(side)) for side in (-math.inf, math.inf)]
        x = np.concatenate([wide, ties, *near, [3e38, math.inf, -math.inf]], dtype="float32")
        result = apply(lambda x: x, x, dtype, target)
        limit = finite[-2] if bits == 8 else math.inf
        exact = x.clip(-limit, limit).astype(dtype)
        np.testing.assert_array_equal(result.astype(np.float32), exact.astype(np.float32))


def test_float16_arithmetic_rounds_after_each_step():
    x = np.linspace(-9, 9, 4001).astype(np.float16)
    np.testing.assert_array_equal(apply(lambda x: x * x + x, x, "float16", HOST), x * x + x)


def test_fmod_keeps_the_sign_of_its_dividend():
    x = np.linspace(-9, 9, 301, dtype="float32")
    result = apply(lambda x: T.fmod(x, T.float32(2.5)), x, "float32", HOST)
    np.testing.assert_array_equal(result, np.fmod(x, np.float32(2.5)))
