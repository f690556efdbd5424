"""A kernel that outgrows shared memory is told where the bytes go, and its advice works."""

import re

import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt


def build(arch, stages):
    @T.prim_func(s_tir=True)
    def gram(A: T.Buffer((64, 4096), "float16"), C: T.Buffer((64, 64), "float32")):
        for _ in tt.grid(1):
            c = tt.Tile((64, 64))
            for z in tt.pipeline(16, stages=stages):
                left = tt.Query(tt.Strided(A, (0, z * 256), (64, 256)))
                right = tt.Key(tt.Strided(A, (0, z * 256), (64, 256)))
                c.add_product(left, right)
            c.store(tt.Strided(C, (0, 0), (64, 64)))

    tvm.build(gram, target={"kind": "cuda", "arch": arch})


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_error_lists_the_tiles_and_the_most_stages_that_fit(arch):
    with pytest.raises(tt.engines.Unsupported, match="kernel 'tiles' of gram needs") as error:
        build(arch, stages=6)
    assert "196608 left: Query (64, 256) of float16, 6 stages of 32768" in str(error.value)
    assert "196608 right: Key (64, 256)" in str(error.value)
    stages = int(re.search(r"stages=(\d)", str(error.value))[1])
    build(arch, stages)
    with pytest.raises(tt.engines.Unsupported):
        build(arch, stages + 1)
