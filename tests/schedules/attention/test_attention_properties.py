"""Random shapes, layouts, dtypes and options. `--hypothesis-profile=long` tries more of them."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_tile as tt
from tests.references import normal
from tests.references.attention import check_sequences, inputs, packed, paged
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner

SLOPES = normal(4, 6, dtype="float32") / 8
IDS = np.sort(np.random.default_rng(5).integers(0, 4, (3, 300)))
lengths = st.sampled_from([130, 1, 64, 0, 257]) | st.integers(0, 300)
sides = st.sampled_from([70, None, 0, 200])
options = st.fixed_dictionaries(
    {
        "causal": st.sampled_from([True, False, "top_left"]),
        "window": st.tuples(sides, sides),
        "scale": st.sampled_from([None, 0.3, -0.1]),
        "softcap": st.sampled_from([None, 1.5, 500.0]),
        "score_mod": st.sampled_from([None, lambda s, b, h, i, j: s + SLOPES[h] * ((i - j) % 9)]),
        "mask_mod": st.sampled_from(
            [None, lambda b, h, i, j: IDS[b, i] == IDS[b, j], lambda b, h, i, j: (j // 50 + h) % 3 != 0]
        ),
    }
)


@st.composite
def views(draw, array):
    """The same values, with the axes in any order in memory, any steps, and a pointer at any element."""
    order = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0)]))
    steps = draw(st.sampled_from([(1, 1, 1, 1), (1, 1, 2, 1), (-1, 1, 1, 2)]))
    start = draw(st.sampled_from([0, 0, 1, 3]))
    shape = [array.shape[axis] * abs(steps[axis]) for axis in order]
    memory = np.full(start + np.prod(shape), np.nan, array.dtype)[start:].reshape(shape)
    view = memory.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", [pytest.param(x, marks=pytest.mark.long if x in ("wmma", "simt") else ()) for x in ENGINES]
)
# Nearly every example compiles a kernel.
@settings(max_examples=max(1, settings().max_examples // 3))
@given(data=st.data(), options=options)
def test_any_attention_agrees_with_the_reference(engine, data, options):
    draw = data.draw
    wide = ["float32"] if engine in ("simt", "cpu") else []
    dtype = draw(st.sampled_from([ml_dtypes.bfloat16, "float16", *wide]))
    batch, kv_heads, group = (
        draw(st.sampled_from([2, 1, 3])),
        draw(st.integers(1, 2)),
        draw(st.integers(1, 3)),
    )
    dim, value_dim = (draw(st.sampled_from([32, 5, 72])) for _ in range(2))
    is_packed, cache = draw(st.booleans()), draw(st.sampled_from(["paged", "packed", "padded", "dense"]))

    def per_sequence(differ):
        return [draw(lengths) for _ in range(batch)] if differ else [draw(lengths)] * batch

    q_lengths, kv_lengths = per_sequence(is_packed), per_sequence(cache != "dense")
    q, k, v = inputs(
        max(q_lengths), max(kv_lengths), dim, batch, kv_heads * group, kv_heads, dtype, value_dim
    )
    if draw(st.booleans()):
        options = {**options, "sinks": normal(3, kv_heads * group, dtype="float32")}

    arrays, layout = [q, k, v], {}
    if is_packed:
        arrays[0], layout["q_offsets"] = packed(q, q_lengths)
    if cache == "packed":
        (arrays[1], layout["kv_offsets"]), (arrays[2], _) = packed(k, kv_lengths), packed(v, kv_lengths)
    if cache == "paged":
        *arrays[1:], layout["page_table"] = paged(k, v, kv_lengths, draw(st.sampled_from([16, 40, 64, 256])))
    if cache in ("paged", "padded"):
        layout["kv_lengths"] = np.array(kv_lengths, draw(st.sampled_from(["int32", "int64"])))

    arrays = [draw(views(each)) for each in arrays]
    out = draw(views(np.full((*arrays[0].shape[:3], value_dim), np.nan, dtype)))
    result = Runner(engine)(tt.attention, *arrays, return_lse=True, out=out, **layout, **options)
    check_sequences(result, q, k, v, q_lengths, kv_lengths, is_packed, **options)
