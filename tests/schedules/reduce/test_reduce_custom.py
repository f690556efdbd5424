"""A user's own reductions."""

import pickle

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.reductions import check

slow_on_simt = pytest.mark.parametrize("engine", [pytest.param("simt", marks=pytest.mark.slow), "cpu"])

SPREAD = tt.Reduction(
    "spread",
    identity=lambda dtype: [-np.inf, np.inf],
    step=lambda state, x: [T.max(state[0], x), T.min(state[1], x)],
    merge=lambda a, b: [T.max(a[0], b[0]), T.min(a[1], b[1])],
    finish=lambda state, count: (state[0] - state[1]) * 0.1234567,
)
LAST_POSITIVE = tt.Reduction(
    "last positive",
    identity=lambda dtype: T.int64(-1),
    step=lambda state, x, at: T.Select(x > 0, T.max(state[0], at), state[0]),
    merge=lambda a, b: T.max(a[0], b[0]),
    needs_coordinates=True,
)


def total(step, **changes):
    return tt.Reduction(**{"name": "total", "identity": lambda _: 0, "step": step, "merge": add, **changes})


def add(a, b):
    return a[0] + b[0]


@slow_on_simt
def test_it_survives_printing_and_pickling(run):
    @T.prim_func(s_tir=True)
    def f(X: T.Buffer((5, 201), "float32"), Y: T.Buffer((5,), "float32")):
        T.tt.reduce(X, Y, SPREAD, axis=1)

    parsed = tvm.script.from_source(f.script())
    tvm.ir.assert_structural_equal(f, parsed)
    # All far from zero, which is what lies past the end of a row.
    x, y = normal(0, 5, 201, dtype="float32") + 10, np.zeros(5, "float32")
    run.build(pickle.loads(pickle.dumps(parsed)))(x, y)
    check(y, lambda x: np.ptp(x, 1) * 0.1234567, x)


@slow_on_simt
def test_coordinates_count_through_all_reduced_axes(run):
    x = np.zeros((9, 50), "float16")[:, :41].T
    x[7, 8] = x[30, 2] = 1
    np.testing.assert_array_equal(run(tt.reduce, x, LAST_POSITIVE), np.int64(30 * 9 + 2), strict=True)


def test_one_name_with_other_code_or_captures_is_another_kernel():
    x, scale = np.float16([1, 2, 3]), [2]
    assert tt.reduce(x, total(lambda state, x: state[0] + x * x)) == 14
    scaled = total(lambda state, x: state[0] + x * scale[0])
    np.testing.assert_array_equal(tt.reduce(x, scaled), np.float16(12), strict=True)
    scale[0] = 5
    assert tt.reduce(x, scaled) == 30


def test_a_step_may_divide_by_its_element():
    assert tt.reduce(np.int32([1, 2, 4]), total(lambda state, x: state[0] + 8 // x)) == 14


@pytest.mark.parametrize(
    ("reduction", "message"),
    [
        (total(lambda state, x: [x, x]), "the step of reduction 'total' gives 2 values; its state has 1"),
        (total(lambda state, x: x if x > 0 else -x), "the step of reduction 'total' failed"),
        (total(lambda state, x: None), "the step of reduction 'total' must return"),
        (total(lambda state, x, at: x), "the step of reduction 'total' failed.*missing 1 required"),
        (
            total(lambda state, x: x, identity=lambda _: T.float16(0)),
            "the state of reduction 'total' must be",
        ),
        (total(lambda state, x: x, finish=lambda state, n: [n, n]), "must give one value, not 2"),
    ],
)
def test_refusals(reduction, message):
    with pytest.raises(TypeError, match=message):
        tt.reduce(np.ones(3), reduction)
