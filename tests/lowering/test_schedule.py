"""The module of `tt.schedule` builds, and takes a user's own steps wherever the kernels can follow them."""

import re

import numpy as np
import pytest
import tvm
from tvm import s_tir
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.runtime import Runner

X = np.random.default_rng(0).integers(-4, 5, (64, 64)).astype("float16")


def gram(engine):
    @T.prim_func(s_tir=True)
    def gram(A: T.Buffer((64, 64), "float16"), Y: T.Buffer((64, 64), "float32")):
        for _ in tt.grid(1, engine=engine):
            c = tt.Tile((64, 64))
            c.add_product(tt.Query(A[:, :]), tt.Key(A[:, :]))
            c.store(Y[:, :])

    return gram.with_attr(UNALIGNED, [])


def between_blocks(engine):
    """A kernel in a loop of the host, after one plain block and before two."""

    @T.prim_func(s_tir=True)
    def main(A: T.Buffer((64, 64), "float16"), Y: T.Buffer((64, 64), "float32")):
        B = T.sblock_alloc_buffer((64, 64), "float16")
        C = T.sblock_alloc_buffer((64, 64), "float32")
        D = T.sblock_alloc_buffer((64, 64), "float32")
        for i, j in T.grid(64, 64):
            with T.sblock("double"):
                vi, vj = T.axis.remap("SS", [i, j])
                B[vi, vj] = A[vi, vj] + A[vi, vj]
        for half in range(2):  # Also the name of a type in CUDA.
            for x, y in tt.grid(2, 2, engine=engine, name="copy"):
                rows, columns = slice(half * 32 + x * 16, half * 32 + x * 16 + 16), slice(y * 32, y * 32 + 32)
                tt.Tile(B[rows, columns] + 1).store(C[rows, columns])
        for i, j in T.grid(64, 64):
            with T.sblock("relu"):
                vi, vj = T.axis.remap("SS", [i, j])
                D[vi, vj] = T.max(C[vi, vj], 0)
        for i, j in T.grid(64, 64):
            with T.sblock("turn"):
                vi, vj = T.axis.remap("SS", [i, j])
                Y[vi, vj] = D[vj, vi]

    return main


def code_of(module, run):
    if run.engine == "cpu":  # LLVM's alias metadata holds addresses.
        return re.sub(r'!"0x\w+', "", module.inspect_source())
    return tt.toolchain.cuda_source(module)


def test_the_schedule_and_its_replay_build_the_same_kernel(run):
    function = gram(run.engine)
    sch = tt.schedule(function, run.target)
    replayed = s_tir.Schedule(tt.lower(function, run.target, until="expand"))
    s_tir.Trace.apply_json_to_schedule(sch.trace.as_json(), replayed)
    tvm.ir.assert_structural_equal(replayed.mod, sch.mod)
    saved = tvm.ir.load_json(tvm.ir.save_json(replayed.mod))
    direct, scheduled = (tvm.build(each, target=run.target) for each in (function, saved))
    assert code_of(scheduled, run) == code_of(direct, run)
    y = np.zeros((64, 64), "float32")
    (scheduled if run.engine == "cpu" else tt.sim.load(scheduled))(X, y)
    np.testing.assert_array_equal(y, X.astype(float) @ X.T)


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_the_other_blocks_take_any_steps(run):
    sch = tt.schedule(between_blocks(run.engine), run.target)
    sch.compute_inline("relu")
    for name in "double", "turn":
        rows, columns = sch.get_loops(name)
        if run.engine == "cpu":
            sch.parallel(rows)
            sch.vectorize(sch.split(columns, [None, 8])[1])
        else:
            sch.bind(rows, "blockIdx.x")
            sch.bind(columns, "threadIdx.x")
    y = np.zeros((64, 64), "float32")
    run.build(sch.mod["main"])(X, y)
    np.testing.assert_array_equal(y, np.maximum(2 * X + 1, 0).T)


EDITS = {
    r"block 'copy\.0\.tile' has changed": lambda sch: sch.split(sch.get_loops("load")[0], [2, None]),
    "its loops have changed": lambda sch: sch.unroll(sch.get_loops("copy")[2]),
    "is not as tt.schedule leaves it": lambda sch: sch.set_scope("double", 0, "local"),
    "lost or changed its annotation": lambda sch: sch.unannotate(sch.get_loops("copy")[1], "tt.grid"),
    "lays out 'B' with storage_align": lambda sch: sch.storage_align("double", 0, 0, 32, 8),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_that_a_kernel_cannot_follow_is_refused(message):
    sch = tt.schedule(between_blocks("cpu"), "llvm")
    EDITS[message](sch)
    with pytest.raises(ValueError, match=message):
        tvm.build(sch.mod, target="llvm")


def test_a_schedule_is_for_its_target():
    with pytest.raises(ValueError, match="scheduled for sm_90a, not sm_80"):
        tvm.build(
            tt.schedule(gram(None), Runner("wgmma").target).mod, target={"kind": "cuda", "arch": "sm_80"}
        )
