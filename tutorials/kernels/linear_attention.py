"""Causal linear attention: Out[t] is the sum over u <= t of (Q[t] . K[u]) V[u].

Within a chunk that is a masked product. Earlier chunks are summed up in a state, which stays in the block.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

heads, length = Var("heads", "int32"), Var("length", "int32")
shape = (heads, length, 64)


@tt.jit
@T.prim_func(s_tir=True)
def linear_attention(
    Q: T.Buffer(shape, "float16"),
    K: T.Buffer(shape, "float16"),
    V: T.Buffer(shape, "float16"),
    Out: T.Buffer(shape, "float16"),
    Final: T.Buffer((heads, 64, 64), "float32"),
):
    for h in tt.grid(heads):
        state = tt.Tile((64, 64))
        for x in tt.pipeline(T.ceildiv(length, 64)):
            rows = slice(x * 64, x * 64 + 64)
            q, k, v = tt.Query(Q[h, rows, :]), tt.Staged(K[h, rows, :]), tt.Value(V[h, rows, :])
            s, o = tt.Tile((64, 64)), tt.Tile((64, 64))
            s.add_product(q, k.T)
            o.add_product(tt.Query(tt.where(lambda i, j: j <= i, s, 0), dtype="float16"), v)
            o.add_product(q, tt.Value(state, dtype="float16"))
            state.add_product(k.T, v)
            o.store(Out[h, rows, :])
        state.store(Final[h, :, :])
