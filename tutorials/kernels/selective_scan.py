"""The selective scan of a state-space model such as Mamba. For each channel and token:

    state = exp(dt * A) * state + dt * B * x;  y = C . state

A tile has a row for each of a channel's 16 states, and a column for each token of a chunk.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

batch, channels, length = Var("batch", "int32"), Var("channels", "int32"), Var("length", "int32")


def then(first, second):
    """Two steps of `state = decay * state + value`, as one."""
    return [first[0] * second[0], first[1] * second[0] + second[1]]


@tt.jit
@T.prim_func(s_tir=True)
def selective_scan(
    X: T.Buffer((batch, channels, length), "float32"),
    Dt: T.Buffer((batch, channels, length), "float32"),
    A: T.Buffer((channels, 16), "float32"),
    B: T.Buffer((batch, 16, length), "float32"),
    C: T.Buffer((batch, 16, length), "float32"),
    Y: T.Buffer((batch, channels, length), "float32"),
):
    for b, c in tt.grid(batch, channels):
        rate = tt.RowWise(A[c, :])
        carry = [tt.RowWise(16, 1.0), tt.RowWise(16, 0.0)]  # The decay so far, and the state.
        for chunk in range(T.ceildiv(length, 64)):
            tokens = slice(chunk * 64, chunk * 64 + 64)
            dt, x = tt.ColumnWise(Dt[b, c, tokens]), tt.ColumnWise(X[b, c, tokens])
            steps = [tt.Tile(tt.exp(dt * rate)), tt.Tile(dt * x * B[b, :, tokens])]
            _, states = tt.scan(steps, then, axis=1, carry=carry)
            (C[b, :, tokens] * states).column_sum().store(Y[b, c, tokens])
