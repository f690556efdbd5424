"""Stream-K matmul: C += A @ B, with the steps of all tiles dealt out evenly to a fixed number of blocks.

A block's share may start and end in the middle of a tile, so it adds each part to C.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

m, n, k, blocks = Var("m", "int32"), Var("n", "int32"), Var("k", "int32"), 132


@tt.jit
@T.prim_func(s_tir=True)
def stream_k(A: T.Buffer((m, k), "float16"), B: T.Buffer((k, n), "float16"), C: T.Buffer((m, n), "float32")):
    for block in tt.grid(blocks):
        across, per_tile = T.ceildiv(n, 64), T.ceildiv(k, 32)
        steps = T.ceildiv(m, 64) * across * per_tile
        step, stop = steps * block // blocks, steps * (block + 1) // blocks
        while step < stop:
            x, y, first = step // per_tile // across, step // per_tile % across, step % per_tile
            rows, columns = slice(x * 64, x * 64 + 64), slice(y * 64, y * 64 + 64)
            count, c = T.min(per_tile - first, stop - step), tt.Tile((64, 64))
            for z in tt.pipeline(first, first + count, stages=3):
                c.add_product(A[rows, z * 32 : z * 32 + 32], B[z * 32 : z * 32 + 32, columns])
            c.store(C[rows, columns], combine="add")
            step += count
