"""The gradients of causal attention, in five products a step.

A block keeps one tile of keys, and visits the queries that see it. Scores are transposed, with keys down the
rows, so dK and dV stay in registers, and only dQ is merged across blocks. Lse is the forward pass's.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

heads, length = Var("heads", "int32"), Var("length", "int32")
shape, scale = (heads, length, 64), 64**-0.5


@tt.jit
@T.prim_func(s_tir=True)
def attention_backward(
    Q: T.Buffer(shape, "float16"),
    K: T.Buffer(shape, "float16"),
    V: T.Buffer(shape, "float16"),
    Out: T.Buffer(shape, "float16"),
    dOut: T.Buffer(shape, "float16"),
    Lse: T.Buffer((heads, length), "float32"),
    dQ: T.Buffer(shape, "float32"),
    dK: T.Buffer(shape, "float16"),
    dV: T.Buffer(shape, "float16"),
):
    Delta = T.alloc_buffer((heads, length), "float32")
    for h, x in tt.grid(heads, T.ceildiv(length, 64)):
        rows = slice(x * 64, x * 64 + 64)
        (Out[h, rows, :].astype("float32") * dOut[h, rows, :]).row_sum().store(Delta[h, rows])
        tt.Tile((64, 64)).store(dQ[h, rows, :])

    for h, y in tt.grid(heads, T.ceildiv(length, 64)):
        keys = slice(y * 64, y * 64 + 64)
        k, v = tt.Staged(K[h, keys, :]), tt.Staged(V[h, keys, :])
        dk, dv = tt.Tile((64, 64)), tt.Tile((64, 64))
        for x in tt.pipeline(y, T.ceildiv(length, 64)):
            rows = slice(x * 64, x * 64 + 64)
            q, do = tt.Staged(Q[h, rows, :]), tt.Staged(dOut[h, rows, :])
            p, dp, dq = tt.Tile((64, 64)), tt.Tile((64, 64)), tt.Tile((64, 64))
            p.add_product(k, q.T)
            p.load(tt.exp(p * scale - tt.ColumnWise(Lse[h, rows])))
            if x == y:
                p.load(tt.where(lambda key, query: key <= query, p, 0))
            dv.add_product(tt.Query(p, dtype="float16"), do)
            dp.add_product(v, do.T)
            ds = tt.Staged(p * (dp - tt.ColumnWise(Delta[h, rows])) * scale, dtype="float16")
            dk.add_product(ds, q)
            dq.add_product(ds.T, k)
            dq.store(dQ[h, rows, :], combine="add")
        dk.store(dK[h, keys, :])
        dv.store(dV[h, keys, :])
