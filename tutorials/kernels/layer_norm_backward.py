"""The gradients of a layer norm that has a residual connection around it, in one kernel.

Unlike the built-in backward pass, it adds the residual's gradient to dX, and takes Mean and Rstd from the
forward pass. Each block adds its column sums to dWeight and dBias, which so accumulate over micro-batches.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

tokens, dim = Var("tokens", "int32"), 256


@tt.jit
@T.prim_func(s_tir=True)
def layer_norm_backward(
    dY: T.Buffer((tokens, dim), "float16"),
    dResidual: T.Buffer((tokens, dim), "float16"),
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
        through_norm = rstd * (g - (g.row_sum() + normal * (g * normal).row_sum()) / dim)
        g.store(dX[rows, :], through_norm + tt.Tile(dResidual[rows, :], dtype="float32"))
        (dy * normal).column_sum().store(dWeight[:], combine="add")
        dy.column_sum().store(dBias[:], combine="add")
