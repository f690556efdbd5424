"""Any layout of any array reaches the kernels as the same values."""

import numpy as np
import pytest

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention
from tests.references.matmul import check_matmul
from tests.tolerance import assert_close
from tvm_tile.runtime import Runner, trace


def whole(seed, *shape, dtype="float32"):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(dtype)


def shifted(x, by=1):
    """A copy of x that starts `by` bytes past an aligned address."""
    copy = np.empty(x.nbytes + by, np.uint8)[by:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "columns first": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "repeated row": lambda x: np.broadcast_to(x[..., :1, :], x.shape),
    "one element on": lambda x: shifted(x, x.itemsize),
    "one byte on": shifted,
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    a, b = LAYOUTS[layout](whole(0, 2, 5, 7)), LAYOUTS[layout](whole(1, 2, 7, 3))
    for _ in range(2):  # The second call finds the first one's preparation.
        np.testing.assert_array_equal(tt.matmul(a, b), a @ b)
        np.testing.assert_array_equal(tt.reduce(a, "sum", 1), a.sum(1))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((7,), (7, 3)),
        ((5, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 4, 5, 7), (7,)),
        ((2, 4, 5, 7), (7, 3)),
        ((5, 7), (2, 4, 7, 3)),
        ((2, 1, 5, 7), (4, 7, 3)),
        ((2, 4, 5, 7), (2, 1, 7, 3)),
        ((2, 4, 1, 7), (2, 1, 7, 3)),
        ((2, 1, 7), (2, 7, 1)),
        ((1, 1, 1), (1, 1, 1)),
        ((0, 5, 7), (7, 3)),
        ((5, 7), (7, 0)),
        ((5, 0), (0, 3)),
        ((2, 5, 0), (2, 0, 3)),
        ((0,), (0,)),
    ],
)
def test_matmul_has_numpys_shapes(a, b):
    a, b = whole(0, *a), whole(1, *b)
    np.testing.assert_array_equal(tt.matmul(a, b), np.asarray(a @ b), strict=True)


def test_a_batch_becomes_rows_only_where_the_strides_allow():
    a, b = whole(0, 3, 6, 7), whole(1, 7, 4)
    for each, rank in ((a, 2), (a[:, :5], 3)):
        (function,) = trace("llvm", tt.matmul, each, b)
        assert len(function.params[0].shape) == rank
        np.testing.assert_array_equal(tt.matmul(each, b), each @ b)


def test_out_may_be_any_view_and_nothing_else_is_written():
    a, b, memory = whole(0, 2, 5, 7), whole(1, 7, 3), np.zeros((6, 11, 2), "float32")
    expected = memory.copy()
    expected.T[::-1, 1::2, ::2] = a @ b
    out = memory.T[::-1, 1::2, ::2]
    assert tt.matmul(a, b, out=out) is out
    np.testing.assert_array_equal(memory, expected)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "result"),
    [("bfloat16", None, "bfloat16"), ("float16", np.float32, "float32"), ("int8", None, "int32")],
)
def test_matmul_dtypes(dtype, out_dtype, result):
    a, b = whole(0, 5, 7, dtype=dtype), whole(1, 7, 3, dtype=dtype)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(tt.matmul(a, b, out_dtype=out_dtype), exact.astype(result), strict=True)


@pytest.mark.parametrize("op", ["sum", "max", "argmax"])
def test_reduce_has_numpys_axes(op):
    x = whole(0, 3, 4, 1, 5)
    tuples = [] if op == "argmax" else [(), (0, 3), (1, 0), (-1, 1, 2)]
    for each in (x, x.transpose(3, 1, 2, 0), x[:, ::2, :, 1:]):
        for axis in (None, 0, 1, 2, -1, *tuples):
            for keepdims in (False, True):
                expected = np.asarray(getattr(np, op)(each, axis, keepdims=keepdims))
                np.testing.assert_array_equal(tt.reduce(each, op, axis, keepdims), expected, strict=True)


@pytest.mark.parametrize(
    "x", [np.float32(3), np.ones((0, 3), "float32"), [[1, 2], [3, 4]], np.ones(300, "uint8")]
)
def test_reduce_takes_scalars_lists_and_empty_arrays(x):
    for axis in (None, 0, -1):
        np.testing.assert_array_equal(tt.reduce(x, "sum", axis), np.asarray(np.sum(x, axis)), strict=True)


def test_a_reduction_in_stages_rounds_only_once():
    x = np.zeros((2, 3, 4), "float16")
    x[0, :, :2], x[1, :, 0] = (2048, 1), -2048
    np.testing.assert_array_equal(tt.reduce(x, "sum", (0, 2)), [1, 1, 1])


def test_attention_on_views():
    q, k, v = (normal(n, 2, 9, heads, 8, dtype="float32").swapaxes(1, 2) for n, heads in enumerate((4, 2, 2)))
    for mask in (np.tri(9, dtype=bool)[::-1], normal(3, 9, dtype="float32"), np.array(True)):
        check_attention(
            tt.attention(q, k, v, mask=mask, scale=0.5, return_lse=True), q, k, v, mask=mask, scale=0.5
        )
    assert tt.attention(q[:0], k[:0], v[:0]).shape == (0, 4, 9, 8)
    np.testing.assert_array_equal(tt.attention(q, k[:, :, :0], v[:, :, :0]), np.zeros(q.shape))


@pytest.mark.parametrize("engine", ["wgmma"])
@pytest.mark.parametrize("layout", ["columns first", "reversed", "repeated row", "one element on"])
def test_the_alignment_class_is_the_one_that_the_kernel_requires(run, layout):
    a, b = LAYOUTS[layout](normal(0, 24, 16)), normal(1, 16, 8)
    check_matmul(run(tt.matmul, a, b), a, b)


@pytest.mark.parametrize("engine", ["mma"])
def test_scratch_has_an_alignment_class_of_its_own(run):
    a, b = normal(0, 2, 2048), normal(1, 2048, 7)
    plan = tt.schedules.MatmulPlan("mma", 16, 128, 64, (1, 4), 2, fill=4)
    check_matmul(run(tt.matmul, a, b, plan=plan), a, b)


def test_a_vector_is_read_in_wide_loads():
    a, x = normal(0, 128, 64), normal(1, 64)
    (function,) = trace(Runner("mma").target, tt.matmul, a, x)
    assert not {"A", "B"} & set(function.attrs["tt.unaligned"])


@pytest.mark.parametrize("engine", ["simt"])
def test_reduce_on_the_gpu(run):
    x = normal(0, 5, 24, 8, dtype="float32").T
    assert_close(run(tt.reduce, x, "sum", (0, 2)), x.astype(np.float64).sum((0, 2)), x.sum((0, 2)))
