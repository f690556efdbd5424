"""The cross-entropy of the logits X @ W.T, which never reach memory.

A block walks along the vocabulary with an online log-sum-exp, and picks out each label's logit as it passes.
"""

import math

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

tokens, dim, words = Var("tokens", "int32"), Var("dim", "int32"), Var("words", "int32")


@tt.jit
@T.prim_func(s_tir=True)
def linear_cross_entropy(
    X: T.Buffer((tokens, dim), "float16"),
    W: T.Buffer((words, dim), "float16"),
    Labels: T.Buffer((tokens,), "int32"),
    Loss: T.Buffer((tokens,), "float32"),
):
    for x in tt.grid(T.ceildiv(tokens, 64)):
        rows = slice(x * 64, x * 64 + 64)
        label, picked = tt.RowWise(Labels[rows]), tt.RowWise(64)
        m, total = tt.RowWise(64, -math.inf), tt.RowWise(64)
        for y in range(T.ceildiv(words, 64)):
            logits = tt.Tile((64, 64))
            for z in tt.pipeline(T.ceildiv(dim, 64)):
                depth = slice(z * 64, z * 64 + 64)
                logits.add_product(X[rows, depth], W[y * 64 : y * 64 + 64, depth].T)
            logits.load(tt.where(lambda i, j: y * 64 + j < words, logits, -math.inf))
            picked += tt.where(lambda i, j: y * 64 + j == label[i], logits, 0).row_sum()
            old = tt.RowWise(m)
            logits.row_max(into=m)
            total.load(tt.exp(old - m) * total + tt.exp(logits - m).row_sum())
        total.store(Loss[rows], m + tt.log(total) - picked)
