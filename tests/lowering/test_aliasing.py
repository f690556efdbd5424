"""A built module refuses an output that shares memory with another argument, as array calls do."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.runtime.arrays.transfer import as_tensor

BOTH = pytest.mark.parametrize("engine", ["cpu", "simt"])


def strided_copy():
    @T.prim_func(s_tir=True)
    def copy(a: T.handle, b: T.handle):
        m, n, a0, a1, b0, b1 = T.int32(), T.int32(), T.int32(), T.int32(), T.int32(), T.int32()
        A = T.match_buffer(a, (m, n), "float32", strides=(a0, a1))
        B = T.match_buffer(b, (m, n), "float32", strides=(b0, b1))
        for _ in tt.grid(1):
            tt.Tile(tt.Strided(A, (0, 0), (16, 16))).store(tt.Strided(B, (0, 0), (16, 16)))

    return copy


@BOTH
def test_an_output_that_overlaps_an_input_is_refused_before_anything_is_written(run):
    @T.prim_func(s_tir=True)
    def product(
        A: T.Buffer((32, 32), "float32"), B: T.Buffer((32, 32), "float32"), C: T.Buffer((32, 32), "float32")
    ):
        T.tt.matmul(A, B, C)

    call, memory = run.build(product), np.ones(3 * 1024, "float32")
    a, b, c, astride = (memory[start : start + 1024].reshape(32, 32) for start in (0, 1024, 2048, 2047))
    for out, other in ((a, "A"), (b, "B"), (astride, "B")):
        with pytest.raises(ValueError, match=f"C overlaps {other}, which writing it would corrupt"):
            call(a, b, out)
    assert (memory == 1).all()
    call(b, b, c)  # Inputs may overlap, and neighbours may touch.
    assert (c == 32).all()


@BOTH
def test_slices_that_lie_between_each_others_elements_are_taken(run):
    call, x = run.build(strided_copy()), np.arange(16 * 16, dtype="float32").reshape(16, 16)
    for source, target in [
        (x[:, :8], x[:, 8:]),
        (x[::2], x[1::2]),
        (x[:, ::2], x[::-1, 1::2]),
        (x[:0], x[:0]),
    ]:
        expected = source.copy()
        call(source, target)
        np.testing.assert_array_equal(target, expected)


def test_no_overlap_of_random_views_is_missed():
    module, rng, memory = tvm.tirx.build(strided_copy(), "llvm"), np.random.default_rng(0), np.ones(400, "f4")
    outcomes = set()
    for _ in range(3000):
        shape = rng.integers(1, 5, 2)
        a, b = (
            np.lib.stride_tricks.as_strided(
                memory[rng.integers(190, 210) :], shape, 4 * rng.integers(-12, 13, 2)
            )
            for _ in range(2)
        )
        addresses = np.indices(shape).reshape(2, -1).T @ b.strides
        is_bad = np.shares_memory(a, b) or len(set(addresses)) < b.size
        try:
            module(as_tensor(a), as_tensor(b))
            outcomes.add((is_bad, "ran"))
        except ValueError as error:
            assert "B overlaps" in str(error)
            outcomes.add((is_bad, "refused"))
    assert (True, "ran") not in outcomes and {(True, "refused"), (False, "ran")} <= outcomes
