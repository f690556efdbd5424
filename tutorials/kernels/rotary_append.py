"""Rotary embedding of new queries and keys, with the append of keys and values to a paged cache.

Token t is at Positions[t] in its sequence, and goes to row Slots[t] % 16 of the page Slots[t] // 16.
Column j turns with column j + 32, and Q is rotated in place.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

heads, tokens, pages = Var("heads", "int32"), Var("tokens", "int32"), Var("pages", "int32")


def rotated(window, cos, sin):
    x = tt.Staged(tt.Tile(window, dtype="float32"))  # So that a thread can read any element.
    partner = tt.Tile((32, 64), lambda i, j: T.Select(j < 32, -1.0, 1.0) * x[i, (j + 32) % 64])
    return x * cos + partner * sin


def paged(Cache, Slots, head, first):
    def origin(i):
        return Slots[first + i] // 16, head, Slots[first + i] % 16, 0

    return tt.Strided(Cache, origin, (32, 64), valid=(tokens - first, None))


@tt.jit
@T.prim_func(s_tir=True)
def rotary_append(
    Q: T.Buffer((heads, tokens, 64), "float16"),
    K: T.Buffer((heads, tokens, 64), "float16"),
    V: T.Buffer((heads, tokens, 64), "float16"),
    Positions: T.Buffer((tokens,), "int32"),
    Slots: T.Buffer((tokens,), "int32"),
    KCache: T.Buffer((pages, heads, 16, 64), "float16"),
    VCache: T.Buffer((pages, heads, 16, 64), "float16"),
):
    for h, x in tt.grid(heads, T.ceildiv(tokens, 32)):
        rows = slice(x * 32, x * 32 + 32)
        angle = tt.Tile((32, 64), lambda i, j: Positions[x * 32 + i] * T.pow(1e4, (j % 32) / -32.0))
        cos, sin = tt.Tile(tt.cos(angle)), tt.Tile(tt.sin(angle))
        rotated(Q[h, rows, :], cos, sin).store(Q[h, rows, :])
        rotated(K[h, rows, :], cos, sin).store(paged(KCache, Slots, h, x * 32))
        tt.Tile(V[h, rows, :]).store(paged(VCache, Slots, h, x * 32))
