"""One decoding step of multi-head latent attention.

All heads share one cache, whose 576 columns are the keys and whose first 512 are also the values. So each
tile of it is loaded once, and serves in both products. Two warpgroups share the output's columns.
"""

import math

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

batch, heads, capacity = Var("batch", "int32"), Var("heads", "int32"), Var("capacity", "int32")


@tt.jit
@T.prim_func(s_tir=True)
def latent_decode(
    Q: T.Buffer((batch, heads, 576), "float16"),
    Cache: T.Buffer((batch, capacity, 576), "float16"),
    Lengths: T.Buffer((batch,), "int32"),
    Out: T.Buffer((batch, heads, 512), "float16"),
):
    for b, x in tt.grid(batch, T.ceildiv(heads, 64), warps=(4, 2)):
        rows, length = slice(x * 64, x * 64 + 64), Lengths[b]
        q, o = tt.Query(Q[b, rows, :]), tt.Tile((64, 512))
        m, total = tt.RowWise(64, -math.inf), tt.RowWise(64)
        for y in tt.pipeline(T.ceildiv(length, 32)):
            kv = tt.Staged(tt.Strided(Cache, (b, y * 32, 0), (32, 576), valid=(length - y * 32, None)))
            s = tt.Tile((64, 32))
            s.add_product(q, kv.T)
            s.load(tt.where(lambda i, j: y * 32 + j < length, s * 576**-0.5, -math.inf))
            old = tt.RowWise(m)
            s.row_max(into=m)
            s.load(tt.exp(s - m))
            fade = tt.RowWise(tt.exp(old - m))
            total.load(fade * total + s.row_sum())
            o *= fade
            o.add_product(tt.Query(s, dtype="float16"), kv[:, :512])
        o.store(Out[b, rows, :], o / total)
