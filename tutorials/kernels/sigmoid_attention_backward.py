"""The gradients of causal sigmoid attention, `sigmoid(scale Q Kt + bias) V`, and of each head's bias.

`tt.attention_backward` has only softmax, and no gradient for a parameter of the scores. A block keeps one
tile of keys, with keys down the rows, so dK and dV stay in registers. dQ and dBias are added to.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

heads, length = Var("heads", "int32"), Var("length", "int32")
shape, scale = (heads, length, 64), 64**-0.5


@tt.jit
@T.prim_func(s_tir=True)
def sigmoid_attention_backward(
    Q: T.Buffer(shape, "float16"),
    K: T.Buffer(shape, "float16"),
    V: T.Buffer(shape, "float16"),
    Bias: T.Buffer((heads,), "float32"),
    dOut: T.Buffer(shape, "float16"),
    dQ: T.Buffer(shape, "float32"),
    dK: T.Buffer(shape, "float16"),
    dV: T.Buffer(shape, "float16"),
    dBias: T.Buffer((heads,), "float32"),
):
    for h, y in tt.grid(heads, T.ceildiv(length, 64)):
        keys = slice(y * 64, y * 64 + 64)
        k, v = tt.Staged(K[h, keys, :]), tt.Staged(V[h, keys, :])
        dk, dv, dbias = tt.Tile((64, 64)), tt.Tile((64, 64)), tt.RowWise(64)
        for x in tt.pipeline(y, T.ceildiv(length, 64)):
            rows = slice(x * 64, x * 64 + 64)
            q, do = tt.Staged(Q[h, rows, :]), tt.Staged(dOut[h, rows, :])
            p, dp, dq = tt.Tile((64, 64)), tt.Tile((64, 64)), tt.Tile((64, 64))
            p.add_product(k, q.T)
            p.load(tt.where(lambda i, j: y * 64 + i <= x * 64 + j, tt.sigmoid(p * scale + Bias[h]), 0))
            dv.add_product(tt.Query(p, dtype="float16"), do)
            dp.add_product(v, do.T)
            dp *= p * (1 - p)
            dp.row_sum(into=dbias)
            ds = tt.Staged(dp * scale, dtype="float16")
            dk.add_product(ds, q)
            dq.add_product(ds.T, k)
            dq.store(dQ[h, rows, :], combine="add")
        dk.store(dK[h, keys, :])
        dv.store(dV[h, keys, :])
        dbias.store(tt.Strided(dBias, lambda _: [h], 64, valid=[64]), combine="add")
