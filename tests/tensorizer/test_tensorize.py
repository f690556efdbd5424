"""`tt.tensorize` gives what stock TVM gives, in fewer kernels, or says why it cannot."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.s_tir import dlight
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile.engines import ENGINES, Unsupported
from tvm_tile.runtime import Runner
from tvm_tile.schedules import MatmulPlan, tuned

from . import cases
from .cases import half
from .checks import calls_in, check, function_of, small_integers

CPU, AMPERE = Runner("cpu"), Runner("mma")
# How many calls each becomes, and the engine that CI runs it on.
CASES = {
    cases.layer: (1, "mma"),
    cases.dequantised: (1, "wmma"),
    cases.convolution: (1, "wgmma"),
    cases.two_layers: (2, "cpu"),
    cases.scaled_int8: (1, "cpu"),
    cases.split_depth: (1, "mma"),
    cases.centred_squares: (3, "simt"),
    cases.channel_sums: (1, "simt"),
    cases.column_minima: (1, "cpu"),
    cases.padded_pooling: (1, "cpu"),
    cases.two_moments: (2, "cpu"),
    cases.beside_another_block: (2, "mma"),
    cases.plain_loops: (2, "cpu"),
}


@pytest.mark.parametrize(
    ("case", "engine"),
    [
        pytest.param(case, engine, marks=() if engine == usual else pytest.mark.long)
        for case, (_, usual) in CASES.items()
        for engine in ENGINES
    ],
)
def test_results_and_fusion(case, run):
    rewritten = check(run, case(), [{"n": 5}, {"n": 140}, {"n": 0}])
    assert len(calls_in(rewritten)) == CASES[case][0]


@pytest.mark.parametrize(
    ("engine", "dtype"), [("wgmma", "bfloat16"), pytest.param("mma", "float16", marks=pytest.mark.long)]
)
def test_a_plain_matmul_has_the_main_loop_of_the_built_in(run, dtype):
    @T.prim_func(s_tir=True)
    def built_in(
        A: T.Buffer((2048, 1024), dtype), B: T.Buffer((1024, 4096), dtype), C: T.Buffer((2048, 4096))
    ):
        T.tt.matmul(A, B, C)

    ours, theirs = (
        tt.report(tirx.build(each, target=run.target)).kernels[0]
        for each in (tt.tensorize(cases.matmul(2048, 4096, 1024, dtype), run.target), built_in)
    )
    assert dict(ours.loop) == dict(theirs.loop) and ours.registers == theirs.registers
    assert ours.loop["HGMMA" if run.engine == "wgmma" else "HMMA"] > 0


WIDE = MatmulPlan("wgmma", 128, 128, 64, (8, 1), 3, blocks=2)


@pytest.mark.parametrize("case", [cases.dequantised, pytest.param(cases.convolution, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "plan",
    [
        WIDE._replace(cluster=2),
        pytest.param(WIDE._replace(cluster=2, across=True), marks=pytest.mark.long),
        pytest.param(WIDE._replace(pingpong=True, warps=(4, 1)), marks=pytest.mark.long),
        pytest.param(WIDE._replace(transposed=True), marks=pytest.mark.long),
        pytest.param(WIDE._replace(fill=4, blocks=4, stream=True, depth=16), marks=pytest.mark.long),
    ],
    ids=["pairs", "across", "pingpong", "transposed", "stream"],
)
def test_a_computed_operand_in_the_plans_of_large_problems(case, plan, monkeypatch):
    monkeypatch.setattr(tuned, "choose", lambda *_, **__: plan)
    check(Runner("wgmma"), case())


def test_a_plain_reduction_walks_a_range_and_the_call_prints():
    rewritten = tt.tensorize(cases.centred_squares(), AMPERE.target)
    assert "reduce_range" in tt.lowering.describe.describe(rewritten, AMPERE.target).script()
    for func in (rewritten, tt.tensorize(cases.convolution(), AMPERE.target)):
        tvm.ir.assert_structural_equal(tvm.script.from_source(func.script()), func)


def reduced(merge, term, shape=(9, 20), span=(0, 12), dtype="float32"):
    a, b, k = (
        te.placeholder((10, 14), dtype, name="A"),
        te.placeholder((14, 20), dtype, name="B"),
        te.reduce_axis(span),
    )
    return function_of(a, b, te.compute(shape, lambda i, j: merge(term(a, b, i, j, k), k)))


LOOK_ALIKES = {
    "a max for the sum": lambda: reduced(te.max, lambda a, b, i, j, k: a[i, k] * b[k, j]),
    "offset indices": lambda: reduced(
        te.sum, lambda a, b, i, j, k: a[i + 1, k + 2] * b[13 - k, j], span=(1, 12)
    ),
    "a mask on both": lambda: reduced(
        te.sum, lambda a, b, i, j, k: tirx.Select(k <= i + j, a[i, k], 0.0) * b[k, j]
    ),
    "products that wrap": lambda: reduced(
        te.sum,
        lambda a, b, i, j, k: (a[i, k] * tirx.const(60, "int8") * b[k, j]).astype("int32"),
        dtype="int8",
    ),
}


@pytest.mark.parametrize("engine", ["cpu", pytest.param("mma", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_right(run, name):
    check(run, LOOK_ALIKES[name](), engine=False)


SCRIPT = """
@T.prim_func(s_tir=True)
def main(A: T.Buffer((8, 8), "float32"), B: T.Buffer((8, 8), "float32"), C: T.Buffer((8, 8), "float32")):
    for i, j in T.grid(8, 8):
        for k in {}:
            {}
        {}
"""


@pytest.mark.parametrize(
    ("span", "update", "after", "reason"),
    [
        ("range(8)", "C[i, j] += C[i, k] * B[k, j]", "", "reads other elements of C, which it writes"),
        ("range(8)", "C[i, j] += A[i, k] * B[k, j]", "A[i, j] = C[i, j]", "uses A while the same loops"),
        ("range(8)", "C[i, j] = A[i, k] * B[k, j] - C[i, j]", "", "but not by a sum"),
        ("range(8)", "C[i, j] += C[i, j] * B[k, j]", "", "but not by a sum"),
        ("range(i)", "C[i, j] += A[i, k] * B[k, j]", "", "loop over k whose bounds vary"),
        ("range(8)", "C[i, j // 2] += A[i, k] * B[k, j]", "", "does not write all of C"),
        ("range(8)", "C[i, i] += A[i, k] * B[k, j]", "", "does not write all of C"),
        ("range(8)", 'C[i, j] += T.call_extern("float32", "rand")', "", "may have a side effect"),
        ("range(1)", "C[i, j] = A[i, j] * B[i, j]", "", "reduces over no axis"),
    ],
)
def test_a_look_alike_is_refused_with_the_reason(span, update, after, reason):
    func = tvm.script.from_source(SCRIPT.format(span, update, after))
    with pytest.raises(ValueError, match=f"block 'C' .*{reason}"):
        tt.tensorize(func, CPU.target)
    assert tt.tensorize(tvm.IRModule({"main": func}), CPU.target)["main"].same_as(func)


def test_bad_arguments():
    with pytest.raises(TypeError, match="a PrimFunc or an IRModule, not Tensor"):
        tt.tensorize(half("a", 4), CPU.target)
    with pytest.raises(ValueError, match="'cuda' or 'llvm', not 'metal'"):
        tt.tensorize(cases.matmul(), "metal")
    with pytest.raises(ValueError, match="engine must be one of"):
        tt.tensorize(cases.column_minima(), CPU.target, engine="amx")
    with pytest.raises(Unsupported, match="'wgmma' cannot run this"):
        tt.tensorize(cases.matmul(), AMPERE.target, engine="wgmma")
    with pytest.raises(ValueError, match="has tile kernels already"):
        tt.tensorize(tt.tensorize(cases.matmul(), CPU.target), CPU.target)


def test_the_pass_runs_before_dlight_and_leaves_it_the_rest():
    builder = relax.BlockBuilder()
    x, w = (
        relax.Var(name, relax.TensorType(shape, "float16"))
        for name, shape in (("x", (24, 32)), ("w", (32, 16)))
    )
    with builder.function("main", [x, w]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.flip(relax.op.nn.relu(relax.op.matmul(x, w)), 0))
        builder.emit_func_output(y)
    passes = [relax.get_pipeline("zero"), tt.Tensorize(), dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())]
    with AMPERE.target:
        module = tvm.transform.Sequential(passes)(builder.get())
    functions = [each for each in module.functions.values() if isinstance(each, tirx.PrimFunc)]
    assert sorted(len(calls_in(each)) for each in functions) == [0, 1]
    a, b, _ = small_integers(cases.matmul(24, 16, 32))
    result = tt.sim.load(tvm.compile(module, AMPERE.target))["main"](a, b)
    np.testing.assert_array_equal(result, np.maximum(a @ b, 0)[::-1])
