"""A user's op is a built-in's equal: one declaration reaches every interface."""

from functools import partial

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.own_op import scaled_rows as module
from tests.own_op.scaled_rows import ScaledRows, ScalePlan
from tests.references import normal
from tests.runtime.conftest import empty_cache  # noqa: F401
from tests.tuning.conftest import user_folder  # noqa: F401
from tvm_tile.cli import main
from tvm_tile.runtime import cache
from tvm_tile.runtime.call.dispatch import jobs
from tvm_tile.tuning import Trial, Tuner

scaled_rows = tt.array_call(ScaledRows)
X, W = (np.round(8 * normal(n, *shape, dtype="float32")) for n, shape in enumerate([(37, 70), (70,)]))


@pytest.mark.parametrize("engine", ["cpu", "simt"])
def test_script_and_arrays(run):
    @T.prim_func(s_tir=True)
    def kernel(
        A: T.Buffer((37, 70), "float32"), B: T.Buffer((70,), "float32"), C: T.Buffer((30, 70), "float32")
    ):
        T.outside.scaled_rows(A[7:37, 0:70], B, C, shift=2.0, after=lambda v: v * 3)

    y = np.zeros((30, 70), "float32")
    run.build(kernel)(X, W, y)
    np.testing.assert_array_equal(y, (X[7:] * W + 2) * 3)

    factor = np.float32([5])
    y, squares = run(scaled_rows, X.T[::2], W[:37], after=lambda v: v * factor[0], return_squares=True)
    np.testing.assert_array_equal(y, X.T[::2] * W[:37] * 5)
    np.testing.assert_array_equal(squares, y * y)


def test_it_is_compiled_once_for_all_sizes_and_kept_on_disk(empty_cache):  # noqa: F811
    scaled_rows(X, W), scaled_rows(X[:5, :9], W[:9])
    cache.clear()
    np.testing.assert_array_equal(scaled_rows(X, W), X * W)
    assert empty_cache() == (1, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": W[:3]}, ValueError, "outside.scaled_rows: each column needs a weight"),
        ({"weights": W.astype("float64")}, TypeError, "weights must be float32, not float64"),
        ({"shift": "1"}, TypeError, "shift must be a number"),
        ({"after": "relu"}, TypeError, "after must be a function"),
        ({"plan": (16, 64)}, TypeError, "plan must be a ScalePlan"),
        ({"plan": ScalePlan(0)}, ValueError, "the plan's rows must be a whole number"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        scaled_rows(X, **{"weights": W} | options)


def test_torch_compile():
    torch = pytest.importorskip("torch")
    from tvm_tile.torch import custom_op

    custom_op(ScaledRows)  # As when a notebook's cell is run twice.
    op = custom_op(ScaledRows)

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def model(x, w):
        y, squares = op(x + 1, w, shift=2.0, return_squares=True)
        return y + squares

    for rows in (37, 5):
        y = (X[:rows] + 1) * W + 2
        np.testing.assert_array_equal(model(torch.from_numpy(X[:rows]), torch.from_numpy(W)), y + y * y)


def test_the_command_line(tmp_path, capsys):
    library = str(tmp_path / "op.so")
    words = f"{module.__file__}:ScaledRows", "8x8", "weights=8", "shift=3", "--engine", "cpu", "-o", library
    assert main(["export", *words]) == 0
    assert "scaled_rows(X: float32[?, ?], Weights: float32[?], Y: float32[?, ?])" in capsys.readouterr().out
    y = np.zeros_like(X)
    tvm.runtime.load_module(library)["scaled_rows"](X, W, y)
    np.testing.assert_array_equal(y, X * W + 3)


def test_the_tuner_stores_a_plan_that_later_calls_take(monkeypatch):
    best = ScalePlan(8, 128)

    def attempt(*args):
        return (Trial(plan, 1 + abs(plan.rows - 8) + abs(plan.columns - 128)) for plan in args[-1])

    monkeypatch.setattr(Tuner, "_attempt", attempt)
    assert tt.tune(scaled_rows, X, W, progress=False).plan == best
    assert jobs(None, partial(scaled_rows, X[:33], W))[0].calls[0].arguments["plan"] == best
    np.testing.assert_array_equal(scaled_rows(X, W), X * W)


@pytest.mark.long
def test_the_tuner_checks_and_times_it():
    tuned = tt.tune(scaled_rows, X, W, trials=2, progress=False)
    assert [trial.error for trial in tuned.trials] == [None, None]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"__annotations__": {"X": tt.View}}, r"must be tt.reads\(\) or tt.writes\(\)"),
        ({"__annotations__": {"rules": int}}, "cannot have a field called 'rules'"),
        ({"planner": lambda target, engine: (1, 2)}, "must be annotated to return a NamedTuple"),
        ({"describe": tt.WholeOp.describe}, "must define describe"),
    ],
)
def test_bad_declarations(body, message):
    with pytest.raises(TypeError, match=message):
        type("Bad", (ScaledRows,), body, name="outside.bad")
