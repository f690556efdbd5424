"""Matmul over shapes, strides, offsets, dtypes and options. `--hypothesis-profile=long` tries more."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tvm_tile as tt
from tests.references import normal
from tests.references.matmul import EPILOGUES, check_matmul, check_quantized, integers
from tvm_tile.runtime import Runner

SIZES = st.sampled_from([40, 1, 16, 0, 3, 33, 64, 136, 257])
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
DTYPES = {
    "cpu": ["float16", "int8", "float32", "float64", "bfloat16", *FLOAT8],
    "simt": ["float32", "int8", "float64", "float16"],
    "wmma": ["int8", "float16", "bfloat16"],
    "mma": ["int8", "float16", "float32", "bfloat16", *FLOAT8],
    "wgmma": ["int8", "float16", "float32", "bfloat16", *FLOAT8],
}
GPU_ENGINES = st.sampled_from(["mma", "wgmma", "wmma", "simt"])
PLACES = pytest.mark.parametrize(
    "engines", [st.just("cpu"), pytest.param(GPU_ENGINES, marks=pytest.mark.slow)], ids=["cpu", "gpu"]
)


# Shrinking a failure would compile hundreds of kernels.
UNSHRUNK = settings(phases=[Phase.generate])


def operand(seed, shape, dtype):
    if dtype == "int8":
        return integers(seed, *shape)
    # Sums of sixteenths are exact in any order, so a wide float's error is no matter of luck.
    return (np.round(normal(seed, *shape, dtype="float64") * 16) / 16).astype(dtype)


def laid_out(draw, array):
    """The same values in other memory, surrounded by values that would spoil a result."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in order]
    offset, margin = draw(st.sampled_from([0, 0, 1, 3])), draw(st.sampled_from([0, 1, 16]))
    shape = [array.shape[axis] * abs(step) + margin for axis, step in zip(order, steps, strict=True)]
    memory = np.full(
        offset + np.prod(shape, dtype=int), 99 if array.dtype.kind == "i" else np.nan, array.dtype
    )
    view = memory[offset:].reshape(shape)[(*(slice(None, None, step) for step in steps), ...)]
    view = view.transpose(np.argsort(order))[(*map(slice, array.shape), ...)]
    view[...] = array
    return view


def broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return [draw(st.sampled_from([extent, extent, 1])) for extent in kept]


def finish(draw, shape, dtype):
    options = {"epilogue": draw(st.sampled_from(list(EPILOGUES)))}
    if draw(st.booleans()):
        options["bias"] = laid_out(draw, normal(2, *broadcasting_to(draw, shape), dtype=dtype))
    return options


@PLACES
@UNSHRUNK
@given(data=st.data())
def test_products(engines, data):
    draw = data.draw
    engine, (m, n, k) = draw(engines), draw(st.tuples(SIZES, SIZES, SIZES))
    dtype, batch = draw(st.sampled_from(DTYPES[engine])), draw(st.lists(st.integers(1, 3), max_size=2))
    shapes = (*broadcasting_to(draw, batch), m, k), (*broadcasting_to(draw, batch), k, n)
    a, b = (laid_out(draw, operand(seed, shape, dtype)) for seed, shape in enumerate(shapes))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    options, out_dtype = {}, {"int8": "int32"}.get(dtype, "float16" if dtype in FLOAT8 else dtype)
    if a.itemsize == 1 and draw(st.booleans()):
        name, own = draw(st.sampled_from([("scale_a", (*shape[:-1], 1)), ("scale_b", (1, n))]))
        scale = normal(3, *broadcasting_to(draw, own), dtype="float32") / np.float32(256)
        options, out_dtype = {name: laid_out(draw, np.asarray(scale))}, "bfloat16"
    if out_dtype != "int32":
        options |= finish(draw, shape, out_dtype)
    is_tf32 = dtype == "float32" and engine in ("mma", "wgmma")
    out = laid_out(draw, np.zeros(shape, out_dtype))
    run = Runner(engine, "sm_89" if engine == "mma" and dtype in FLOAT8 else None)
    run(tt.matmul, a, b, **options, out=out, out_dtype=out_dtype, precision="tf32" if is_tf32 else "full")
    check_matmul(out, a, b, **options)


@PLACES
@settings(UNSHRUNK, max_examples=settings.default.max_examples // 2)
@given(data=st.data())
def test_quantised_products(engines, data):
    draw = data.draw
    engine, (m, n, k) = draw(engines), draw(st.tuples(SIZES, SIZES, SIZES))
    dtype = draw(st.sampled_from(["float16", "bfloat16", *["float32"] * (engine in ("cpu", "simt"))]))
    bits, group = draw(st.sampled_from([4, 8])), draw(st.sampled_from([128, 16, 32, 64, 256, None]))
    values, scales = integers(1, k, n) >> 8 - bits, operand(3, (-(-k // group) if group else 1, n), dtype)
    packed = tt.pack_weights(values, scales, bits, group)
    packed = packed._replace(packed=laid_out(draw, packed.packed), scales=laid_out(draw, packed.scales))
    a = laid_out(draw, operand(0, draw(st.sampled_from([(m, k), (k,), (2, m, k)])), dtype))
    options = finish(draw, (*a.shape[:-1], n), dtype)
    check_quantized(Runner(engine)(tt.matmul, a, packed, **options), a, values, scales, group, **options)
