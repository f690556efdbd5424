"""`tile.print()` gives each element once, in the same words on every engine."""

import numpy as np
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.runtime import Runner


def test_print(engine, capfd):
    @T.prim_func(s_tir=True)
    def kernel(A: T.Buffer((128, 32), "float16")):
        for x, _ in tt.grid(2, 1, engine=engine):
            window = tt.Strided(A, (x * 64, 0), (64, 32))
            s = tt.BounceTile((64, 64))
            s.add_product(tt.Query(window), tt.Key(window))
            s.print(where=lambda i, j: i == j + 61)
            staged = tt.Staged(window)
            staged.print('100% "a"', where=lambda i, j: (i == 9) & (j == 31))
            if x == 1:
                wide = tt.RowWise(64, lambda i: T.int64(i) - T.int64(2**40))
                wide.print()

    a = (np.random.default_rng(0).integers(-4, 5, (128, 32)) / 2).astype("float16")
    Runner(engine, simulate=engine != "cpu").build(kernel)(a)

    expected = [f"block (1, 0): wide[{i}] = {i - 2**40}" for i in range(64)]
    for x, rows in enumerate(a.astype("float64").reshape(2, 64, 32)):
        expected += [f"block ({x}, 0): s[{j + 61}, {j}] = {rows[j + 61] @ rows[j]:g}" for j in range(3)]
        expected.append(f'block ({x}, 0): 100% "a"[9, 31] = {rows[9, 31]:g}')
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(expected)
