"""A bad entry or index that is used is an error, one that is not is legal, and positions do not wrap."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention, check_sequences, inputs, packed, paged
from tests.schedules.marks import every_engine, slow
from tvm_tile.runtime import Runner
from tvm_tile.runtime.call.dispatch import trace
from tvm_tile.sim import KernelError

pytestmark = pytest.mark.rotate_engines

TWO_ENGINES = pytest.mark.parametrize("engine", [pytest.param("mma", marks=slow), "cpu"])


@pytest.fixture
def run(engine):
    """Never a real GPU, whose context a failed assertion would end."""
    return Runner(engine, simulate=True)


def fails(run, message):
    return pytest.raises(KernelError if run.simulated else ValueError, match=message)


@every_engine
def test_pages_and_lengths(run):
    lengths = np.int32([333, 16, 0])
    q, k, v = inputs(2, 333, 32, batch=3, kv_heads=1)
    *pools, table = paged(k, v, lengths, 16)
    table[1, 1:] = table[2] = -1
    out = run(tt.attention, q, *pools, page_table=table, causal=True, kv_lengths=lengths)
    check_attention(out, q, k, v, causal=True, kv_lengths=lengths)
    for place, page in ((0, 0), -1), ((0, 20), len(pools[0])), ((1, 0), 2**31 - 1):
        bad = table.copy()
        bad[place] = page
        with fails(run, "page_table has an entry in use that is not a page of K"):
            run(tt.attention, q, *pools, page_table=bad, causal=True, kv_lengths=lengths)
    for length in -1, table.shape[1] * 16 + 1:
        with fails(run, "kv_lengths must lie from 0 to"):
            run(tt.attention, q, *pools, page_table=table, causal=True, kv_lengths=np.int32([length, 0, 0]))


@slow
@TWO_ENGINES
@pytest.mark.parametrize(
    "options, unused, used",
    [
        ({"window": (40, 0)}, np.s_[:139], 139),
        ({"mask_mod": lambda b, h, i, j: (j < 7) | ((j >= 280) & (h == 1))}, np.s_[4:140], 140),
        ({"mask": np.arange(320) < 201}, np.s_[101:], 100),
    ],
)
def test_the_pages_of_dropped_keys_are_not_used(run, options, unused, used):
    q, k, v = inputs(2, 320, kv_heads=1)
    pools = [each[0].reshape(1, 160, 2, -1).swapaxes(0, 1) for each in (k, v)]
    table = np.arange(160)[None]
    table[0, unused] = -1
    check_attention(run(tt.attention, q, *pools, page_table=table, **options), q, k, v, **options)
    table[0, used] = 2**32
    with fails(run, "page_table has an entry in use"):
        run(tt.attention, q, *pools, page_table=table, **options)


@TWO_ENGINES
def test_offsets(run):
    q, k, v = inputs(16, 16)
    good = [0, 6, 16]
    for name, offsets, message in [
        ("q_offsets", [6, 10, 16], "q_offsets must start at 0"),
        ("q_offsets", [0, 10, 6], "q_offsets must not fall"),
        ("q_offsets", [0, 6, 17], "q_offsets .* to the length of Q"),
        ("kv_offsets", [-1, 6, 16], "kv_offsets .* from 0"),
        ("kv_offsets", [0, 6, 2**32 + 8], "kv_offsets .* to the length of K"),
    ]:
        with fails(run, message):
            run(tt.attention, q, k, v, **{"q_offsets": good, "kv_offsets": good, name: offsets})


@slow
@TWO_ENGINES
def test_an_index_of_a_function(run):
    q, k, v = inputs(70, 70)
    near, ids = normal(3, 9, dtype="float32"), np.arange(70) % 18 - 9

    def biased(s, b, h, i, j):
        return s + near[ids[j]] + near[i - j]

    # Where i - j passes 8, the key is dropped.
    options = {"window": (9, 0), "mask_mod": lambda b, h, i, j: (i - j < 9) & (near[i - j] < 9)}
    out = run(tt.attention, q, k, v, score_mod=biased, **options)
    bias = near[ids] + near[np.clip(np.subtract(*np.ogrid[:70, :70]), 0, 8)]
    check_attention(out, q, k, v, mask=bias, window=(8, 0))
    ids[69] = 9
    with fails(run, "score_mod reads an array at an index that is out of range"):
        run(tt.attention, q, k, v, score_mod=biased, **options)
    short = ids[:69]
    with fails(run, "mask_mod reads an array at an index that is out of range"):
        run(tt.attention, q, k, v, mask_mod=lambda b, h, i, j: short[i] == short[j])


@slow
@TWO_ENGINES
def test_an_index_that_depends_on_the_score(run):
    q, k, v = (np.abs(each) + 1 for each in inputs(5, 70))
    table = np.zeros(200, "float32")

    def looked_up(s, b, h, i, j):
        return s + table[T.int32(400 / (s + 0.001))]  # The scores of a tile's padding are 0.

    check_attention(run(tt.attention, q, k, v, score_mod=looked_up), q, k, v)
    k[0, 0, 69] = 0
    with fails(run, "score_mod reads an array at an index that is out of range"):
        run(tt.attention, q, k, v, score_mod=looked_up)


@every_engine
@pytest.mark.parametrize("depth", [16, pytest.param(4096, marks=slow)])
def test_an_index_of_an_epilogue(run, depth):
    a, b = np.zeros((5, depth), "float16"), np.ones((depth, 3), "float16")
    a[:, 0], table = np.arange(10, 15), np.float32([2, 3, 5, 7, 11])

    def looked_up(s):
        return table[T.int32(s) - 10]  # The sums of a tile's padding are 0.

    assert (run(tt.matmul, a, b, epilogue=looked_up) == table[:, None]).all()
    a[4, 1] = 1
    with fails(run, "epilogue reads an array at an index that is out of range"):
        run(tt.matmul, a, b, epilogue=looked_up)


def test_a_constant_index_in_tvmscript():
    def layer(size):
        @T.prim_func(s_tir=True)
        def function(A: T.Buffer((4, 4)), cap: T.Buffer((size,)), C: T.Buffer((4, 4))):
            T.tt.matmul(A, A, C, epilogue=lambda s: s * cap[5])

        return Runner("cpu").build(function)

    with pytest.raises(ValueError, match="epilogue reads an array at an index that is out of range"):
        layer(5)
    built, (a, c) = layer(tvm.ir.Var("size", "int32")), np.ones((2, 4, 4), "float32")
    built(a, np.arange(6, dtype="float32"), c)
    assert (c == 20).all()
    with pytest.raises(ValueError, match="epilogue reads an array at an index that is out of range"):
        built(a, np.arange(5, dtype="float32"), c)


def squared(s, b, h, i, j):
    return s - (i - j) * (i - j) * 1e-3


@TWO_ENGINES
def test_positions_do_not_wrap(run):
    q, k = np.ones((1, 1, 1, 16), "float16"), np.ones((1, 1, 50_000, 16), "float16")
    v = (np.arange(50_000) > 46_340).astype("float16")[:, None] * k
    assert not run(tt.attention, q, k, v, score_mod=squared).any()
    far = run(tt.attention, q, k, v, mask_mod=lambda b, h, i, j: (j << 16) // 65_536 * j > 2**31)
    assert (far == 1).all()


def test_positions_do_not_wrap_at_a_symbolic_length():
    n = tvm.ir.Var("n", "int32")

    @T.prim_func(s_tir=True)
    def layer(Q: T.Buffer((1, 1, 1, 16)), K: T.Buffer((1, 1, n, 16)), Y: T.Buffer((1, 1, 1, 16))):
        T.tt.attention(Q, K, K, Y, score_mod=squared)

    (q, y), k = np.zeros((2, 1, 1, 1, 16), "float32"), np.ones((1, 1, 50_000, 16), "float32")
    k[:, :, 46_341:] = 9
    Runner("cpu").build(layer)(q, k, y)
    np.testing.assert_allclose(y, 1, rtol=1e-5)


def test_what_the_sizes_prove_costs_nothing():
    def script(length, **options):
        q = np.empty((2, 4, length, 64), "float16")
        (function,) = trace({"kind": "cuda", "arch": "sm_90a"}, tt.attention, q, q, q, **options)
        return function.script()

    def is_wide(text):
        return any("int64" in line for line in text.splitlines() if "0.001" in line)

    assert not is_wide(script(46_000, score_mod=squared)) and is_wide(script(47_000, score_mod=squared))
    near = np.zeros((4, 32), "float32")
    for most, is_checked in (31, False), (32, True):
        text = script(4096, score_mod=lambda s, b, h, i, j, most=most: s + near[h, T.min(T.abs(i - j), most)])
        assert ("tt.checked" in text) == is_checked


@slow
def test_checks_leave_the_main_kernel_s_wgmma_overlapped():
    target, q = {"kind": "cuda", "arch": "sm_90a"}, np.empty((2, 4, 4096, 64), "float16")
    ids = np.zeros(4096, "int32")
    options = {"kv_lengths": ids[:2], "score_mod": lambda s, b, h, i, j: s + ids[ids[j]]}
    (function,) = trace(target, tt.attention, q, q, q, **options)
    kernels = tt.report(tvm.tirx.build(function, target)).kernels
    assert [each.warnings for each in kernels] == [()] * 3


@slow
@pytest.mark.parametrize("engine", ["wgmma", "cpu"])
def test_an_array_may_end_where_the_longest_packed_sequence_does(run):
    q_lengths, kv_lengths = [3, 0, 70], [90, 5, 70]
    q, k, v = inputs(70, 90, 32, batch=3, heads=4, kv_heads=1)
    (all_q, q_offsets), (all_k, kv_offsets) = packed(q, q_lengths), packed(k, kv_lengths)
    arrays, offsets = (
        (all_q, all_k, packed(v, kv_lengths)[0]),
        {"q_offsets": q_offsets, "kv_offsets": kv_offsets},
    )
    bias = normal(4, 4, 70, 90, dtype="float32")

    def biased(s, b, h, i, j):
        return s + bias[h, i, j]

    result = run(tt.attention, *arrays, score_mod=biased, return_lse=True, **offsets)
    check_sequences(result, q, k, v, q_lengths, kv_lengths, score_mod=biased)
    for short in bias[:3], bias[:, :69], bias[..., :89]:
        bias = short
        with fails(run, "score_mod reads an array at an index that is out of range"):
            run(tt.attention, *arrays, score_mod=biased, return_lse=True, **offsets)
