"""The IR can be printed after each stage of lowering."""

import pytest
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.lowering.stages import STAGES

SM80 = {"kind": "cuda", "arch": "sm_80"}
FIRST_SHOWN = {
    "describe": "T.tt.product(",
    "guard": '"tt.stages"',
    "arrange": '"Fragments"',
    "expand": '"tt.op"',
    "schedule": "tvm_mma_sync",
    "verify": '"CopyStep"',
    "pipeline": "threadIdx.x",
    "launch": "overlaps",
}


def test_each_stage_shows_what_it_adds():
    @T.prim_func(s_tir=True)
    def square(A: T.Buffer((64, 64), "float16"), C: T.Buffer((64, 64), "float16")):
        T.tt.matmul(A, A, C, engine="wmma")

    before = square.script()
    for stage in STAGES:
        after = tt.lower(square, SM80, until=stage).script()
        assert FIRST_SHOWN[stage] in after and FIRST_SHOWN[stage] not in before, stage
        before = after
    with pytest.raises(ValueError, match="until must be one of 'describe', "):
        tt.lower(square, SM80, until="tensorize")


def test_any_op_may_be_trusted():
    def guards(name, trusted):
        def describe(args, target):
            with tt.grid(1):
                tile = tt.Tile((8, 16), lambda i, j: args.X[i, j + args.shift])
                tile.store(tt.Strided(args.Y, (0, 0), (8, 16)))

        definition = tt.OpDef(name).arg("X", "buffer").arg("Y", "buffer").arg("shift", dtype="int32")
        op = definition.set_attr(tt.DESCRIBE, describe).set_attr(tt.TRUSTED, trusted).op()

        @T.prim_func(s_tir=True)
        def shifted(X: T.Buffer((8, 64)), Y: T.Buffer((8, 16)), shift: T.int32):
            T.evaluate(tt.ops.call(op, X, Y, shift))

        return "if_then_else" in tt.lower(shifted, "llvm", until="guard").script()

    assert guards("tt.shifted", False) and not guards("stages_test.shifted", True)
