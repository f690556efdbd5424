"""The gradients of a layer norm, from one read of X and dY.

Mean and Rstd are the forward pass's. Row sums give dX, and column sums the gradients of the weight and the
bias. Each block adds its part to those two, so they start as zeros.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

tokens, dim = Var("tokens", "int32"), 256


@tt.jit
@T.prim_func(s_tir=True)
def layer_norm_backward(
    dY: T.Buffer((tokens, dim), "float16"),
    X: T.Buffer((tokens, dim), "float16"),
    Weight: T.Buffer((dim,), "float16"),
    Mean: T.Buffer((tokens,), "float32"),
    Rstd: T.Buffer((tokens,), "float32"),
    dX: T.Buffer((tokens, dim), "float16"),
    dWeight: T.Buffer((dim,), "float32"),
    dBias: T.Buffer((dim,), "float32"),
):
    for x in tt.grid(T.ceildiv(tokens, 32)):
        rows = slice(x * 32, x * 32 + 32)
        dy, rstd = tt.Tile(dY[rows, :], dtype="float32"), tt.RowWise(Rstd[rows])
        normal = tt.Tile((X[rows, :] - tt.RowWise(Mean[rows])) * rstd)
        g = tt.Tile(dy * tt.ColumnWise(Weight[:]))
        g.store(dX[rows, :], rstd * (g - (g.row_sum() + normal * (g * normal).row_sum()) / dim))
        (dy * normal).column_sum().store(dWeight[:], combine="add")
        dy.column_sum().store(dBias[:], combine="add")
