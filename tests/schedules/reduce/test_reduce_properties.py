"""Random shapes, strides, offsets, dtypes and options. `--hypothesis-profile=long` tries many more."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_tile as tt
from tests.references import reductions as plain
from tvm_tile.runtime import Runner

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("engine", ["simt", "cpu"])]
FLOATS = ["float32", "float16", "bfloat16", "float64"]
OTHERS = ["bool", "int8", "uint16", "int32", "uint64"]
NAMES = ["sum", "prod", "mean", "max", "min", "maxabs", "argmax", "argmin", "any", "all", "logsumexp"]
# Nearly every example compiles a kernel.
few = settings(max_examples=max(3, settings().max_examples // 5))


@st.composite
def arrays(draw, dtypes):
    """A view with its axes in any order, steps of either sign, and a pointer off 16 bytes."""
    shape = [
        draw(st.sampled_from([200, 17, 1, 64, 1001])),
        *draw(st.lists(st.sampled_from([3, 1, 8]), max_size=2)),
    ]
    shape = draw(st.permutations(shape))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    whole, offset = (
        [extent * abs(step) for extent, step in zip(shape, steps, strict=True)],
        draw(st.integers(0, 3)),
    )
    dtype, rng = draw(st.sampled_from(dtypes)), np.random.default_rng(draw(st.integers(0, 99)))
    size = offset + np.prod(whole)
    memory = (rng.normal(1, 0.25, size) if "float" in dtype else rng.integers(-3, 4, size)).astype(dtype)
    view = memory[offset:].reshape(whole)[tuple(slice(None, None, step) for step in steps)]
    return view.transpose(draw(st.permutations(range(len(shape)))))


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


@few
@given(x=arrays(FLOATS + OTHERS), op=st.sampled_from(NAMES), keepdims=st.booleans(), data=st.data())
def test_reduce(engine, x, op, keepdims, data):
    tuples = st.lists(axes_of(x), unique_by=lambda n: n % x.ndim).map(tuple)
    axis = data.draw(axes_of(x) | st.none() | (st.nothing() if op.startswith("arg") else tuples))
    if op == "prod" and "float" in x.dtype.name:
        # Powers of two have the same product in any order, and these few keep it in range.
        x[...] = np.where(np.arange(x.size).reshape(x.shape) < 8, 2, np.sign(x.astype("float64") - 1 + 1e-9))
    plain.check(Runner(engine)(tt.reduce, x, op, axis, keepdims), plain.reduce, x, op, axis, keepdims)


@few
@given(x=arrays(FLOATS), name=st.sampled_from(["softmax", "rms_norm", "layer_norm"]), data=st.data())
def test_softmax_and_norms(engine, x, name, data):
    vector = st.sampled_from([None, np.linspace(-2, 3, x.shape[-1]).astype(x.dtype)])
    options = {"softmax": [axes_of(x)], "rms_norm": [vector], "layer_norm": [vector, vector]}[name]
    args = data.draw(st.tuples(*options))
    plain.check(Runner(engine)(getattr(tt, name), x, *args), getattr(plain, name), x, *args)


@few
@given(x=arrays(FLOATS + OTHERS), data=st.data())
def test_topk(engine, x, data):
    axis = data.draw(axes_of(x))
    k = data.draw(st.integers(1, min(20, x.shape[axis])))
    plain.check_topk(Runner(engine)(tt.topk, x, k, axis), x, k, axis)
