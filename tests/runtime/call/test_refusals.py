"""Bad arguments are named, and nothing is written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tvm_tile as tt
from tvm_tile.engines import Unsupported


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


A, Q = ones(4, 4), ones(1, 2, 4, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tt.matmul(A, ones(5, 4)), ValueError, r"inner size: A is \(4, 4\), B is \(5, 4\)"),
        (lambda: tt.matmul(ones(0, 4), ones(5, 4)), ValueError, "inner size"),
        (lambda: tt.matmul(ones(2, 4, 4), ones(3, 4, 4)), ValueError, "batches of a .* and b"),
        (lambda: tt.matmul(A, ones()), ValueError, "b must have at least one axis"),
        (lambda: tt.matmul(A, ones(4, 4, dtype="float16")), TypeError, "A and B must have one dtype"),
        (
            lambda: tt.matmul(A, ones(4, 4, dtype="complex64")),
            TypeError,
            "b: the dtype must be .* not complex64",
        ),
        (lambda: tt.matmul(A, "A"), TypeError, "b must be a NumPy array, .* not str"),
        (lambda: tt.matmul(np.ma.array(A), A), TypeError, "a is a masked array"),
        (lambda: tt.matmul(A, A, out_dtype="double?"), TypeError, "out_dtype: the dtype must be"),
        (lambda: tt.matmul(A, A, out=ones(4, 5)), ValueError, r"out must have the shape \(4, 4\)"),
        (
            lambda: tt.matmul(A, A, out=ones(4, 4, dtype="float16")),
            TypeError,
            "out must have the dtype float32",
        ),
        (lambda: tt.matmul(A, A, out=np.broadcast_to(ones(4, 4), (4, 4))), ValueError, "out is read-only"),
        (lambda: tt.matmul(A, A, out=ones(4, 4, dtype=">f4")), ValueError, "out must .* native byte order"),
        (
            lambda: tt.matmul(A, A, out=as_strided(ones(16), (4, 4), (8, 4))),
            ValueError,
            "out overlaps itself",
        ),
        (lambda: tt.matmul(A, A, engine="wmma"), Unsupported, "'wmma' runs on a GPU, and a is on the host"),
        (lambda: tt.matmul(A, A, engine="fast"), ValueError, "engine must be one of"),
        (lambda: tt.matmul(A, A, plan=("cpu",)), TypeError, "plan must be a MatmulPlan"),
        (lambda: tt.attention(A, Q, Q), ValueError, r"Q must be \[batch, heads, length, dim\]"),
        (lambda: tt.attention(Q, Q, ones(1, 2, 5, 8)), ValueError, r"V must have K's .* V is \(1, 2, 5, 8\)"),
        (lambda: tt.attention(Q, Q, Q, mask=ones(3, 4)), ValueError, "mask must broadcast"),
        (lambda: tt.attention(Q, Q, Q, causal="yes"), TypeError, "causal"),
        (lambda: tt.attention(Q, Q, Q, scale=ones(1)), TypeError, "scale"),
        (lambda: tt.reduce(A, "median"), ValueError, "op must be one of"),
        (lambda: tt.reduce(A, "sum", 2), ValueError, "axis 2 is out of bounds"),
        (lambda: tt.reduce(A, "sum", (0, 0)), ValueError, "repeated axis"),
        (lambda: tt.reduce(A, "sum", 1.0), TypeError, "axis must be an int"),
        (lambda: tt.reduce(A, "argmax", (0, 1)), TypeError, "axis must be an int or None for argmax"),
        (lambda: tt.reduce(ones(3, 0), "max", 1), ValueError, "max has no result for an empty axis"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_kernel_that_is_already_compiled_refuses_with_the_real_shapes():
    out = tt.matmul(A, A)
    with pytest.raises(ValueError, match=r"A is \(4, 4\), B is \(6, 4\)"):
        tt.matmul(A, ones(6, 4), out=out)
    assert (out == 4).all()


def test_overlap_is_checked_on_every_call_and_exactly():
    memory = ones(5, 8)
    left, right = memory[:4, :4], memory[:4, 4:]
    tt.matmul(left, A, out=right)  # Their rows take turns, and share no element.
    assert (right == 4).all()
    before = memory.copy()
    for out in (left, memory[1:, :4], memory[:4, 3:7]):
        with pytest.raises(ValueError, match="out overlaps a"):
            tt.matmul(left, A, out=out)
    np.testing.assert_array_equal(memory, before)


def test_the_simulator_runs_only_inside_its_context():
    a = ones(16, 16, dtype="float16")
    with tt.simulate("sm_80") as simulation:
        tt.matmul(a, a, engine="cpu")
        assert not simulation.launches
        tt.matmul(a, a, engine="wmma")
        assert len(simulation.launches) == 1
        with pytest.raises(Unsupported, match="'wgmma' cannot"):
            tt.matmul(a, a, engine="wgmma")
    with pytest.raises(Unsupported, match="runs on a GPU"):
        tt.matmul(a, a, engine="wmma")
