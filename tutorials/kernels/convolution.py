"""A 3x3 convolution with a padding of 1, as an implicit product. Arrays are NHWC, and filters HWCF.

A tile is 64 pixels of one row by 64 filters. A window that leaves the image reads zeros: the padding.
"""

from tvm.ir import Var
from tvm.script import tirx as T

import tvm_tile as tt

n, h, w, c, f = (Var(name, "int32") for name in "nhwcf")


@tt.jit
@T.prim_func(s_tir=True)
def convolution(
    X: T.Buffer((n, h, w, c), "float16"),
    W: T.Buffer((3, 3, c, f), "float16"),
    Y: T.Buffer((n, h, w, f), "float16"),
):
    for b, row, x, y in tt.grid(n, h, T.ceildiv(w, 64), T.ceildiv(f, 64)):
        out = tt.Tile((64, 64))
        for step in tt.pipeline(9 * T.ceildiv(c, 32), stages=3):
            z, down, across = step // 9, step % 9 // 3, step % 3
            pixels = tt.Strided(X, (b, row + down - 1, x * 64 + across - 1, z * 32), (64, 32))
            out.add_product(pixels, tt.Strided(W, (down, across, z * 32, y * 64), (32, 64)))
        out.store(tt.Strided(Y, (b, row, x * 64, y * 64), (64, 64)))
