"""Attention's options in TVMScript."""

from __future__ import annotations

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tests.references import normal
from tests.references.attention import check_attention, check_sequences, inputs, packed, paged
from tvm_tile.schedules import AttentionPlan

slow = pytest.mark.slow


def reparsed(function):
    parsed = tvm.script.from_source(function.script())
    tvm.ir.assert_structural_equal(parsed, function)
    return parsed


def with_functions(engine):
    @T.prim_func(s_tir=True)
    def layer(
        Q: T.Buffer((2, 4, 150, 32), "float16"),
        K: T.Buffer((2, 2, 200, 32), "float16"),
        V: T.Buffer((2, 2, 200, 32), "float16"),
        Slopes: T.Buffer((4,), "float32"),
        Ids: T.Buffer((200,), "int64"),
        Lengths: T.Buffer((2,), "int32"),
        Out: T.Buffer((2, 4, 150, 32), "float16"),
    ):
        T.tt.attention(
            Q,
            K,
            V,
            Out,
            window=(100, None),
            softcap=4.0,
            sinks=Slopes,
            kv_lengths=Lengths,
            score_mod=lambda s, b, h, i, j: s + Slopes[h] * (j % 3),
            mask_mod=lambda b, h, i, j: Ids[i] == Ids[j],
            engine=engine,
        )

    return layer


@pytest.mark.parametrize("engine", ["cpu", pytest.param("wgmma", marks=slow)])
def test_functions_survive_printing_and_parsing(run):
    q, k, v = inputs(150, 200, 32, batch=2, heads=4)
    slopes, ids, lengths = normal(3, 4, dtype="float32"), np.arange(200) // 80, np.int32([200, 90])
    out = np.full_like(q, np.nan)
    run.build(reparsed(with_functions(run.engine)))(q, k, v, slopes, ids, lengths, out)
    functions = {
        "score_mod": lambda s, b, h, i, j: s + slopes[h] * (j % 3),
        "mask_mod": lambda b, h, i, j: ids[i] == ids[j],
    }
    check_attention(
        out, q, k, v, window=(100, None), softcap=4, sinks=slopes, kv_lengths=lengths, **functions
    )


@slow
@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_packed_and_paged_with_symbolic_sizes(run):
    @T.prim_func(s_tir=True)
    def layer(
        Q: T.Buffer((1, 2, "total", 32), "float16"),
        K: T.Buffer(("pages", 2, "size", 32), "float16"),
        V: T.Buffer(("pages", 2, "size", 32), "float16"),
        Offsets: T.Buffer(("bounds",), "int32"),
        Table: T.Buffer(("batch", "slots"), "int32"),
        Lengths: T.Buffer(("batch",), "int32"),
        Out: T.Buffer((1, 2, "total", 32), "float16"),
        Lse: T.Buffer((1, 2, "total"), "float32"),
    ):
        T.tt.attention(
            Q, K, V, Out, causal=True, lse=Lse, q_offsets=Offsets, page_table=Table, kv_lengths=Lengths
        )

    q_lengths, kv_lengths = [130, 3], np.int32([150, 77])
    q, k, v = inputs(130, 150, 32, batch=2)
    (all_q, offsets), function = packed(q, q_lengths), run.build(reparsed(layer))
    for size in 16, 50:
        *pools, table = paged(k, v, kv_lengths, size)
        result = np.full_like(all_q, np.nan), np.full(all_q.shape[:3], np.nan, "float32")
        function(all_q, *pools, offsets, table, kv_lengths, *result)
        check_sequences(result, q, k, v, q_lengths, kv_lengths, causal=True)


@slow
@pytest.mark.parametrize("engine", ["mma", "cpu"])
def test_two_shards_share_a_block_map_and_are_merged(run):
    plan = AttentionPlan(run.engine, 64, 64, (4, 1), 2)

    def near(b, h, i, j):
        return (i - j < 20) & (j - i < 20)

    @T.prim_func(s_tir=True)
    def layer(
        Q: T.Buffer((1, 2, 192, 32), "float16"),
        K: T.Buffer((1, 2, 384, 32), "float16"),
        V: T.Buffer((1, 2, 384, 32), "float16"),
        Blocks: T.Buffer((1, 1, 3, 5), "int32"),
        A: T.Buffer((1, 2, 192, 32), "float32"),
        B: T.Buffer((1, 2, 192, 32), "float32"),
        La: T.Buffer((1, 2, 192), "float32"),
        Lb: T.Buffer((1, 2, 192), "float32"),
        Out: T.Buffer((1, 2, 192, 32), "float16"),
    ):
        T.tt.attention(
            Q, K[:, :, 0:192, :], V[:, :, 0:192, :], A, lse=La, mask_mod=near, blocks=Blocks, plan=plan
        )
        T.tt.attention(
            Q,
            K[:, :, 192:384, :],
            V[:, :, 192:384, :],
            B,
            lse=Lb,
            mask_mod=near,
            blocks=Blocks,
            reuse_blocks=True,
            plan=plan,
        )
        T.tt.merge_attention((A, B), (La, Lb), Out)

    q, k, v = inputs(192, 384, 32)
    blocks, out = np.zeros((1, 1, 3, 5), "int32"), np.full_like(q, np.nan)
    parts = [np.empty(shape, "float32") for shape in (q.shape, q.shape, q.shape[:3], q.shape[:3])]
    run.build(reparsed(layer))(q, k, v, blocks, *parts, out)
    check_attention(out, q, k, v, mask_mod=lambda b, h, i, j: abs(i - j % 192) < 20)
    assert blocks[0, 0, :, :2].tolist() == [[0, 2], [0, 3], [0, 2]]
