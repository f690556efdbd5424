"""`tt.conv` against a NumPy reference, on drawn shapes, options and layouts."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.conv import conv
from tests.tolerance import assert_close
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner, trace


def laid_out(rng, array):
    """The same values: dense, with channels last, or inside a larger array."""
    layout = rng.choice(["dense", "dense", "channels last", "inside"])
    if layout == "channels last":
        return np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)
    if layout == "inside":
        whole = np.full([2 * size + 1 for size in array.shape], np.nan, array.dtype)
        steps = rng.choice([1, 2, -1], array.ndim)
        view = whole[tuple(slice(None, None, step) for step in steps)][
            tuple(slice(1, n + 1) if s != 2 else slice(n) for n, s in zip(array.shape, steps, strict=True))
        ]
        view[...] = array
        return view
    return array


def check_drawn(engine, seed):
    rng = np.random.default_rng([seed, list(ENGINES).index(engine)])
    spatial, groups = rng.choice([1, 2, 2]), int(rng.choice([1, 1, 2, 5]))
    channels, filters = (1, rng.choice([1, 1, 2])) if rng.random() < 0.3 else rng.integers(1, 20, 2)
    taps, stride, dilation = (rng.integers(1, most, spatial) for most in (5, 4, 3))
    padding = (taps - 1) * dilation // 2 if rng.random() < 0.6 else rng.integers(0, 4, spatial)
    size = np.maximum(rng.integers(1, 200 if spatial == 1 else 20, spatial), (taps - 1) * dilation + 1)
    dtype = rng.choice(
        ["float16", "bfloat16", *(["float32", "float64"] if engine in ("cpu", "simt") else [])]
    )
    x = laid_out(rng, normal(seed, rng.integers(1, 4), groups * channels, *size, dtype=dtype))
    w = laid_out(rng, normal(seed + 1, groups * filters, channels, *taps, dtype=dtype))
    bias = normal(seed + 2, len(w), dtype=dtype) if rng.random() < 0.5 else None
    options = tuple(stride.tolist()), tuple(padding.tolist()), tuple(dilation.tolist()), groups
    exact = conv(x, w, np.longdouble, bias, *options)
    out = laid_out(rng, np.full(exact.shape, np.nan, dtype))
    Runner(engine)(tt.conv, x, w, bias, *options, out=out)
    assert_close(out, exact, conv(x, w, dtype, bias, *options))


def test_a_drawn_convolution(engine):
    check_drawn(engine, 0)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 40))
def test_many_drawn_convolutions(engine, seed):
    check_drawn(engine, seed)


@pytest.mark.parametrize(("engine", "groups"), [("cpu", 4), ("mma", 1)])
def test_same_padding_with_no_batch_and_an_epilogue_that_captures(run, groups):
    x, w, cap = normal(0, 4, 37), normal(1, 4, 4 // groups, 4), np.array([1.5], "float32")
    y = run(tt.conv, x, w, padding="same", groups=groups, epilogue=lambda s: T.min(s, cap[0]))
    exact = np.minimum(conv(np.pad(x, [(0, 0), (1, 2)])[None], w, np.float64, groups=groups)[0], 1.5)
    assert_close(y, exact, exact.astype(x.dtype))


@pytest.mark.parametrize(
    ("w", "groups"),
    [((20, 1, 3, 5), 20), ((20, 20, 3, 3), 1), pytest.param((10, 4, 3, 3), 5, marks=pytest.mark.long)],
)
def test_channels_stay_last_with_a_bias_and_relu_at_ragged_edges(w, groups):
    x, w, bias = normal(0, 1, 11, 9, 20).transpose(0, 3, 1, 2), normal(1, *w), normal(2, w[0])
    y = Runner("cpu")(tt.conv, x, w, bias, padding=1, groups=groups, epilogue="relu")
    exact, rounded = (
        np.maximum(conv(x, w, each, bias, 1, 1, 1, groups), 0) for each in (np.float64, x.dtype)
    )
    assert y.strides[1] == y.itemsize
    assert_close(y, exact, rounded)


def test_a_sum_of_no_channels_leaves_the_bias():
    x, w, bias = np.zeros((1, 0, 5, 5), "float32"), np.zeros((3, 0, 3, 3), "float32"), np.ones(3, "float32")
    assert (tt.conv(x, w, bias, stride=np.int64(2), padding=[1, 1]) == np.ones((1, 3, 3, 3))).all()


def test_the_stride_of_an_axis_of_length_one_does_not_matter():
    x, w = normal(0, 1, 6, 7, 1).transpose(0, 3, 1, 2), normal(1, 1, 2, 2, 1).transpose(0, 3, 1, 2)
    assert_close(Runner("simt")(tt.conv, x, w), conv(x, w, np.float64), conv(x, w, x.dtype))


def test_one_kernel_serves_every_batch_and_every_length_of_a_sequence():
    def function(batch, length):
        x, w = np.zeros((batch, 8, length), "float16"), np.zeros((8, 8, 3), "float16")
        plan = tt.schedules.MatmulPlan("cpu", 64, 128, 256)
        return trace(tvm.target.Target("llvm"), tt.conv, x, w, padding=1, plan=plan)[0]

    tvm.ir.assert_structural_equal(function(2, 50), function(3, 77))


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 4, 8), (2, 3, 3), {}, "channels of weight"),
        ((1, 4, 8), (3, 2, 3), {"groups": 2}, "do not divide into 2 groups"),
        ((1, 4, 8), (2, 4, 3), {"groups": 0}, "groups must be 1 or more"),
        ((1, 4, 2), (2, 4, 5), {}, "larger than the padded input"),
        ((1, 4, 8), (2, 4), {}, "one or two spatial axes"),
        ((1, 4, 8), (2, 4, 3), {"stride": 0}, "stride must be"),
        ((1, 4, 8), (2, 4, 3), {"padding": (1, 1)}, "padding must be"),
        ((1, 4, 8), (2, 4, 3), {"padding": "same", "stride": 2}, "needs a stride of 1"),
        ((1, 4, 8), (2, 4, 3), {"bias": np.zeros(3, "float32")}, "bias must have the shape"),
        ((1, 4, 8), (2, 4, 3), {"epilogue": "swish"}, "epilogue must be"),
    ],
)
def test_bad_shapes_and_options_are_refused(x, w, options, message):
    with pytest.raises(ValueError, match=message):
        tt.conv(np.zeros(x, "float32"), np.zeros(w, "float32"), **options)


@pytest.mark.parametrize(
    "engine", ["wgmma", *(pytest.param(x, marks=pytest.mark.long) for x in ("mma", "wmma", "simt"))]
)
@pytest.mark.parametrize(
    ("size", "w", "stride"),
    [
        (56, (64, 64, 3, 3), 1),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [
                (224, (64, 3, 7, 7), 2),
                (14, (1024, 256, 1, 1), 1),
                (28, (256, 256, 3, 3), 2),
                (7, (512, 512, 3, 3), 1),
                (56, (144, 1, 3, 3), 1),
            ]
        ),
    ],
)
def test_default_plans_do_not_spill(engine, size, w, stride):
    groups, target = w[0] if w[1] == 1 else 1, Runner(engine, simulate=True).target
    arrays = [np.empty(shape, "float16") for shape in ((32, w[1] * groups, size, size), w, w[:1])]
    (function,) = trace(target, tt.conv, *arrays, stride, w[2] // 2, 1, groups, "relu", engine=engine)
    for kernel in tt.report(tvm.tirx.build(function, target=target)).kernels:
        assert not kernel.spill_bytes and not kernel.warnings
