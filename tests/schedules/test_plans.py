"""A plan that cannot work is refused with the reason."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.schedules import AttentionPlan, MatmulPlan
from tvm_tile.schedules.reduce.plan import ReducePlan, RowPlan

X = np.ones((1, 1, 64, 64), "float32")
CALLS = {
    MatmulPlan("cpu", 16, 16, 16): lambda plan: tt.matmul(X, X, plan=plan),
    AttentionPlan("cpu", 16, 16): lambda plan: tt.attention(X, X, X, plan=plan),
    ReducePlan("cpu", 1, 16, 1): lambda plan: tt.reduce(X, "sum", axis=-1, plan=plan),
    RowPlan("cpu", 1, 16, 1, 4): lambda plan: tt.softmax(X, plan=plan),
}


@pytest.mark.parametrize("plan", CALLS, ids=lambda plan: type(plan).__name__)
def test_each_count_must_be_a_positive_whole_number(plan):
    counts = [name for name, value in plan._asdict().items() if type(value) is int]
    for name in counts:
        for bad in (-1, 1.5, "8", None, 2**40, *[0] * (getattr(plan, name) != 0)):
            with pytest.raises(ValueError, match=f"the plan's {name} must be a whole number"):
                CALLS[plan](plan._replace(**{name: bad}))


@pytest.mark.parametrize("warps", [(0, 1), (4,), 4])
def test_warps_in_tvmscript(warps):
    with pytest.raises((ValueError, tvm.error.DiagnosticError), match="warps must be two whole numbers"):

        @T.prim_func(s_tir=True)
        def square(A: T.Buffer((64, 64), "float16"), C: T.Buffer((64, 64), "float16")):
            T.tt.matmul(A, A, C, plan=MatmulPlan("mma", 64, 64, 32, warps))

        tvm.tirx.build(square, {"kind": "cuda", "arch": "sm_80"})


def test_tiles_too_large_for_a_thread_are_refused():
    with pytest.raises(tt.engines.Unsupported, match=r"a block's tiles take \d+ bytes"):
        tt.matmul(X, X, plan=MatmulPlan("cpu", 32768, 32768, 64))
