"""A mixture of gated experts in one kernel: gather, two products, SiLU, a third product, and a scatter.

Tokens lists each expert's tokens, from Offsets[e] to Offsets[e + 1], and Weights the router's weight for
each. Results are added to Out, so it starts as zeros or as the residual.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

tokens, dim, hidden = Var("tokens", "int32"), Var("dim", "int32"), Var("hidden", "int32")
count, routed = Var("count", "int32"), Var("routed", "int32")


@tt.jit
@T.prim_func(s_tir=True)
def experts(
    X: T.Buffer((tokens, dim), "float16"),
    Gate: T.Buffer((count, dim, hidden), "float16"),
    Up: T.Buffer((count, dim, hidden), "float16"),
    Down: T.Buffer((count, hidden, dim), "float16"),
    Offsets: T.Buffer((count + 1,), "int32"),
    Tokens: T.Buffer((routed,), "int32"),
    Weights: T.Buffer((routed,), "float32"),
    Out: T.Buffer((tokens, dim), "float32"),
):
    for e, y in tt.grid(count, T.ceildiv(hidden, 64)):
        units = slice(y * 64, y * 64 + 64)
        for x in range(T.ceildiv(Offsets[e + 1] - Offsets[e], 64)):
            first = Offsets[e] + x * 64
            valid = (Offsets[e + 1] - first, 64)
            gate, up = tt.Tile((64, 64)), tt.Tile((64, 64))
            for z in tt.pipeline(T.ceildiv(dim, 64)):
                rows = tt.Query(tt.Strided(X, lambda i: (Tokens[first + i], z * 64), (64, 64), valid=valid))
                gate.add_product(rows, Gate[e, z * 64 : z * 64 + 64, units])
                up.add_product(rows, Up[e, z * 64 : z * 64 + 64, units])
            active = tt.Query(gate * tt.sigmoid(gate) * up, dtype="float16")
            weight = tt.RowWise(Weights[first : first + 64])
            for z in tt.pipeline(T.ceildiv(dim, 64)):
                out = tt.Tile((64, 64))
                out.add_product(active, Down[e, units, z * 64 : z * 64 + 64])
                scatter = tt.Strided(Out, lambda i: (Tokens[first + i], z * 64), (64, 64), valid=valid)
                out.store(scatter, weight * out, combine="add")
