"""score_mod and mask_mod: what they may capture, and the block map."""

import functools
import types

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_attention, inputs
from tests.schedules.marks import every_engine, slow
from tvm_tile.runtime import Runner
from tvm_tile.runtime.arrays.transfer import call_on
from tvm_tile.runtime.cache import kernels

pytestmark = pytest.mark.rotate_engines

SLOPES = np.array([0.5, 0.25, 0.125, 0.0625], "float32")


def alibi(score, b, h, i, j):
    return score + SLOPES[h] * (j - i)


@every_engine
def test_alibi_within_documents(run):
    for queries, lengths in (330, [[140, 0, 190], [3, 320, 7]]), (77, [[1, 1, 75], [77, 0, 0]]):
        # The ids end with the sequence, so the rows and keys that pad a tile index past them.
        ids = np.stack([np.repeat(np.arange(3), each) for each in lengths])
        q, k, v = inputs(queries, queries, 16, batch=2, kv_heads=1)
        options = {"score_mod": alibi, "mask_mod": lambda b, h, i, j, ids=ids: ids[b, i] == ids[b, j]}
        result = run(tt.attention, q, k, v, causal=True, return_lse=True, **options)
        check_attention(result, q, k, v, causal=True, **options)


@slow
@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_a_mask_for_each_head_of_a_split_cache(run):
    q, k, v = inputs(2, 2100, heads=4)
    k[:, :, 900] = np.nan
    options = {"mask_mod": lambda b, h, i, j: ((j // 300 % 4 == h) | (j < 3 + i)) & (j != 900)}
    check_attention(run(tt.attention, q, k, v, **options), q, k, v, **options)


@slow
@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_the_order_of_the_steps(run):
    q, k, v = inputs(70, 150)
    options = {"scale": 0.5, "softcap": 3, "mask": normal(3, 70, 150), "window": (90, None)}
    options["mask_mod"] = lambda b, h, i, j: ~(j % 7 == 0)
    out = run(tt.attention, q, k, v, score_mod=lambda s, b, h, i, j: T.tanh(s) * s, **options)
    check_attention(out, q, k, v, score_mod=lambda s, b, h, i, j: np.tanh(s) * s, **options)


@slow
@pytest.mark.parametrize("engine", ["wgmma", "cpu"])
def test_a_kept_block_map(engine):
    run, (q, k, v) = Runner(engine, simulate=True), inputs(300, 300)
    mask = np.kron(np.eye(3, dtype=bool), np.ones((128, 128), bool))[:300, :300]
    options = {"mask": mask, "mask_mod": lambda b, h, i, j: (j < 200) | (j % 2 == 0)}
    first, blocks = run(tt.attention, q, k, v, return_blocks=True, **options)
    check_attention(first, q, k, v, **options)
    assert blocks.shape[:2] == (1, 1), "the heads share it"
    check_attention(run(tt.attention, k, q, v, blocks=blocks, **options), k, q, v, **options)
    assert len(run.launches) == run.simulated
    assert not run(tt.attention, q, k, v, blocks=np.zeros_like(blocks), **options).any()
    junk = np.random.default_rng(0).integers(-(2**31), 2**31, blocks.shape, np.int32)
    assert np.isfinite(run(tt.attention, q, k, v, blocks=junk, **options)).all()


def check_bias(score_mod, bias, arrays=None):
    q, k, v = inputs(5, 6, 16, dtype="float32")
    out = tt.attention(*(arrays or (q, k, v)), score_mod=score_mod)
    check_attention(np.asarray(out), q, k, v, mask=np.broadcast_to(bias, (5, 6)))


def test_every_way_to_capture_an_array_makes_one_kernel():
    table = normal(3, 5, 6, dtype="float32")
    holder, nested = types.SimpleNamespace(table=table), {"tables": [table]}

    def lookup(i, j):
        return table[i][j]

    class Bias:
        def __init__(self, table):
            self.table = table

        def __call__(self, s, b, h, i, j):
            return s + self.table[i, j]

    check_bias(lambda s, b, h, i, j: s + table[i, j], table)
    compiled = kernels.counts.total()
    for function in (
        lambda s, b, h, i, j: s + lookup(i, j),
        lambda s, b, h, i, j, own=table: s + own[i, j],
        lambda s, b, h, i, j: s + holder.table[i, j],
        lambda s, b, h, i, j: s + nested["tables"][0][i, j],
        functools.partial(lambda own, s, b, h, i, j: s + own[i, j], table),
        Bias(table),
        Bias(table).__call__,
    ):
        check_bias(function, table)
    assert kernels.counts.total() == compiled


def test_captures_are_read_at_each_call():
    def function(s, b, h, i, j):
        return s + table[i, j]

    for seed in range(2):
        table = normal(seed, 5, 6, dtype="float32")
        check_bias(function, table)
        table[0] *= 3
        check_bias(function, table)


@slow
def test_one_name_with_other_code_or_constants_is_another_kernel():
    def biased(slope):
        return lambda s, b, h, i, j: s + slope * j

    settings, keys = types.SimpleNamespace(), np.arange(6.0)
    for slope in 0.5, 0.25:
        settings.slope = slope
        check_bias(biased(slope), slope * keys)
        check_bias(lambda s, b, h, i, j: s + settings.slope * j, slope * keys)
    check_bias(lambda s, b, h, i, j: s - 0.25 * j, -0.25 * keys)


@slow
def test_torch_tensors_are_captured():
    torch = pytest.importorskip("torch")
    table, offset = torch.arange(12.0).reshape(6, 2)[:, 1].bfloat16(), torch.tensor(0.5)
    arrays = [torch.from_numpy(each) for each in inputs(5, 6, 16, dtype="float32")]
    check_bias(lambda s, b, h, i, j: s + table[j] * offset, np.arange(1, 12, 2) / 2, arrays)


EMPTY = np.zeros(0, "float32")


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"mask_mod": lambda b, h, i, j: i == j or i > j}, TypeError, "in place of if, and, or"),
        ({"mask_mod": lambda b, h, i, j: i > j and j > 0}, TypeError, "in place of if, and, or"),
        ({"mask_mod": lambda i, j: i > j}, TypeError, "mask_mod.*4 positional arguments"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "mask_mod.*returns a bool"),
        ({"mask_mod": "causal"}, TypeError, "mask_mod must be a function"),
        ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "score_mod must return"),
        ({"score_mod": lambda s, b, h, i, j: i > j}, TypeError, "is it a mask_mod"),
        ({"score_mod": lambda s, b, h, i, j: SLOPES[h, i]}, TypeError, "one integer for each axis"),
        pytest.param({"score_mod": lambda s, b, h, i, j: EMPTY[h]}, ValueError, "an empty array", marks=slow),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        tt.attention(*inputs(4, 4), **options)


def test_out_must_not_overlap_a_captured_array():
    q, k, v = inputs(5, 6, 16, dtype="float32")
    out = np.zeros_like(q)
    table = out[0, 0]
    with pytest.raises(ValueError, match="out overlaps table, which score_mod captures"):
        tt.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[i, j], out=out)


def test_captured_arrays_go_to_the_device_with_the_others():
    def on_device(q, k, v, score_mod):
        assert isinstance(score_mod.__closure__[0].cell_contents, type(q))
        return tt.attention(q, k, v, score_mod=score_mod)

    table, (q, k, v) = normal(3, 5, 6, dtype="float32"), inputs(5, 6, 16, dtype="float32")
    out = call_on(tvm.cpu(), on_device, q, k, v, lambda s, b, h, i, j: s + table[i, j])
    check_attention(out, q, k, v, mask=table)
