"""The gated delta rule, a chunk at a time. For each token, with keys of unit length:

    state *= exp(gate);  state += beta * outer(k, v - k @ state);  out = q @ state

A chunk's corrections u = beta * (v - k @ state) depend on one another, as (I + A) u = beta * error, where A
is strictly lower triangular. The kernel inverts I + A by products, and the state stays in the block.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

heads, length = Var("heads", "int32"), Var("length", "int32")
shape = (heads, length, 64)


def product(a, b):
    c = tt.Tile((64, 64))
    c.add_product(tt.Query(a, dtype="float16"), tt.Value(b, dtype="float16"))
    return c


@tt.jit
@T.prim_func(s_tir=True)
def gated_delta_rule(
    Q: T.Buffer(shape, "float16"),
    K: T.Buffer(shape, "float16"),
    V: T.Buffer(shape, "float16"),
    Gate: T.Buffer((heads, length), "float32"),
    Beta: T.Buffer((heads, length), "float32"),
    Out: T.Buffer(shape, "float16"),
    Final: T.Buffer((heads, 64, 64), "float32"),
):
    for h in tt.grid(heads):
        state = tt.Tile((64, 64))
        for x in tt.pipeline(T.ceildiv(length, 64)):
            rows = slice(x * 64, x * 64 + 64)
            q, k = tt.Staged(Q[h, rows, :]), tt.Staged(K[h, rows, :])
            gate, beta = tt.RowWise(Gate[h, rows]), tt.RowWise(Beta[h, rows])

            # How much is left at token i of what token j wrote, and of the state before the chunk.
            since_start, across = gate.cumsum(0), tt.ColumnWise(Gate[h, rows]).cumsum(0)
            decay = tt.Tile(tt.where(lambda i, j: j <= i, tt.exp(since_start - across), 0))
            until_end = tt.RowWise(gate.cumsum(0, reverse=True) - gate)

            # Each round doubles the size of the diagonal blocks whose inverse is known.
            a = tt.Tile(beta * decay * product(k, k.T))
            inverse = tt.Tile((64, 64), lambda i, j: T.float32(i == j))
            for level in range(6):
                corners = tt.where(lambda i, j: (j < i) & ((i ^ j) >> level == 1), a, 0)
                inverse -= product(inverse, product(corners, inverse))

            old = tt.Value(state, dtype="float16")
            error = V[h, rows, :] - tt.exp(since_start) * product(k, old)
            u = tt.Tile(product(inverse, beta * error))
            o = product(decay * product(q, k.T), u)
            o.store(Out[h, rows, :], o + tt.exp(since_start) * product(q, old))
            state *= tt.exp(since_start + until_end)
            state.add_product(k.T, tt.Value(tt.exp(until_end) * u, dtype="float16"))
        state.store(Final[h, :, :])
