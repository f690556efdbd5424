"""Packed batches, paged caches, and merging parts of the keys."""

import numpy as np
import pytest

import tvm_tile as tt
from tests.references.attention import check_attention, check_sequences, inputs, packed, paged
from tests.schedules.marks import every_engine, slow
from tvm_tile.runtime import Runner

pytestmark = pytest.mark.rotate_engines


@every_engine
def test_packed_batches(run):
    for q_lengths, kv_lengths in ([200, 0, 1, 128, 77], [210, 5, 0, 128, 30]), ([130], [130]):
        q, k, v = inputs(200, 210, 32, batch=len(q_lengths), kv_heads=1)
        v[1:2] = np.nan  # One sequence's values never reach its neighbours.
        (all_q, q_offsets), (all_k, kv_offsets) = packed(q, q_lengths), packed(k, kv_lengths)
        offsets = {"q_offsets": q_offsets, "kv_offsets": kv_offsets}
        result = run(
            tt.attention, all_q, all_k, packed(v, kv_lengths)[0], causal=True, return_lse=True, **offsets
        )
        check_sequences(result, q, k, v, q_lengths, kv_lengths, causal=True)

    # Rows after the last sequence are zero.
    q, k, v = inputs(400, 130, 32, kv_heads=1)
    offsets = {"q_offsets": np.int32([0, 150]), "kv_offsets": np.int32([9, 130])}
    out, _ = run(tt.attention, q, k, v, causal=True, return_lse=True, out=np.full_like(q, np.nan), **offsets)
    check_attention(out[:, :, :150], q[:, :, :150], k[:, :, 9:], v[:, :, 9:], causal=True)
    assert not out[:, :, 150:].any()


@slow
@pytest.mark.parametrize("engine", ["mma", "wgmma", "cpu"])
def test_packed_queries_on_a_paged_cache_with_functions(run):
    q_lengths, kv_lengths = [1, 40, 2, 1], np.int32([300, 40, 129, 0])
    q, k, v = inputs(40, 300, 32, batch=4, heads=4)
    (all_q, q_offsets), (*pools, table) = packed(q, q_lengths), paged(k, v, kv_lengths, 24)
    options = {
        "causal": True,
        "score_mod": lambda s, b, h, i, j: s + 0.125 * ((b + h + i + j) % 5),
        "mask_mod": lambda b, h, i, j: (j // 70 != b) | (j == i),
    }
    layout = {"q_offsets": q_offsets, "page_table": table, "kv_lengths": kv_lengths}
    result = run(tt.attention, all_q, *pools, return_lse=True, **layout, **options)
    check_sequences(result, q, k, v, q_lengths, kv_lengths, **options)


@pytest.mark.parametrize(
    "engine, size, queries",
    [
        ("cpu", 16, 2),
        ("mma", 16, 2),
        *(pytest.param(engine, 16, 70, marks=slow) for engine in ("wmma", "wgmma", "simt")),
        *(pytest.param(engine, 64, 70, marks=slow) for engine in ("wgmma", "cpu")),
    ],
)
def test_paged_caches(run, size, queries):
    lengths = np.int32([333, 16, 0])
    q, k, v = inputs(queries, 333, 32, batch=3, kv_heads=1)
    *pools, table = paged(k, v, lengths, size)
    options = {"causal": True, "kv_lengths": lengths}
    check_attention(run(tt.attention, q, *pools, page_table=table, **options), q, k, v, **options)


@slow
@pytest.mark.parametrize("engine", ["mma"])  # The simulator checks every access.
def test_empty_batches_and_tables_stay_within_the_arrays(run):
    q, k, v = inputs(40, 100, batch=3)
    assert not run(tt.attention, q[:1], k[:0], v[:0], q_offsets=np.array([0])).any()
    for pages, slots in (0, 2), (3, 0):
        layout = {"page_table": np.ones((3, slots), "int32"), "kv_lengths": np.zeros(3, "int32")}
        assert not run(tt.attention, q, k[:pages], v[:pages], **layout).any()


@pytest.mark.parametrize("engine", ["simt", "cpu"])
@pytest.mark.parametrize("join", [list, pytest.param(np.stack, marks=slow)])
def test_merging_shards_of_the_keys(engine, join):
    q, k, v = inputs(9, 70, 40, dtype="float32")
    mask = np.ones((9, 70), bool)
    mask[0], mask[1, :30] = False, False
    shards = [np.s_[:30], np.s_[30:31], np.s_[31:]]
    parts = [tt.attention(q, k[:, :, s], v[:, :, s], mask=mask[:, s].copy(), return_lse=True) for s in shards]
    outputs, lses = zip(*parts, strict=True)
    outputs[0][:, :, 1] = np.nan  # What other libraries leave in a row with no key.
    result = Runner(engine)(tt.merge_attention, join(outputs), join(lses), return_lse=True)
    check_attention(result, q, k, v, mask=mask)


def test_merge_refusals():
    out, lse = np.zeros((1, 2, 3, 4), "float32"), np.zeros((1, 2, 3), "float32")
    for outputs, lses, message in [
        ([], [], "at least one part"),
        ([out, out], [lse], "two lists of one length"),
        ([out], lse[None], "two stacked arrays"),
        ([out, out[:, :1]], [lse, lse], r"outputs must have the shape \(1, 2, 3, 4\)"),
        (out[None], lse, r"lses must have the shape \(1, 1, 2, 3\)"),
        (out, lse, "a part must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            tt.merge_attention(outputs, lses)
