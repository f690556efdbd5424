"""The default plans meet every goal that can be checked without a GPU."""

import re
from math import prod

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from benchmarks.proxies import spills
from benchmarks.proxies.cases import CASES, TENSOR_CORE, kernels
from tests.references import normal, on_a_sector
from tvm_tile.runtime import Runner, trace
from tvm_tile.schedules.attention import AttentionPlan, attention_plans
from tvm_tile.schedules.matmul_plan import MatmulPlan, matmul_plans

ENGINES = ["wmma", "mma", "wgmma"]


def assert_clean(kernel):
    assert (kernel.spill_bytes, kernel.stack_bytes, kernel.warnings) == (0, 0, ())
    assert kernel.blocks_per_sm >= 1


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c.op}-{c.engine}-{c.dtype}-{c.tile[1]}")
def test_main_loops(case):
    kernel = case.kernel()
    assert_clean(kernel)
    assert case.engine != "wmma" or kernel.blocks_per_sm >= 2
    if case.engine == "wgmma":
        assert "HGMMA" in kernel.loop
        assert any("UTMALDG" in loop and "HGMMA" not in loop for loop in kernel.code.loops), "a producer loop"
        assert "UTMASTG" in kernel.mix
        assert not {"LDG", "STG", "LDGSTS"} & set(kernel.mix)
    else:
        products = prod(case.tile) * (2 if case.op == "attention" else 1)
        assert kernel.loop[TENSOR_CORE[case.engine]] == products // (16 * 8 * 16 * case.warps)
        assert kernel.loop["LDGSTS.128"] == kernel.loop["LDGSTS"] > 0
        assert kernel.mix["STG.128"] == kernel.mix["STG"] > 0
        assert "LDG" not in kernel.mix
    assert case.limit is None or kernel.loop_size <= case.limit


def test_wgmma_is_not_serialised_without_persistent_blocks():
    (kernel,) = kernels(
        "sm_90a", tt.matmul, (64, 64), (64, 64), plan=MatmulPlan("wgmma", 64, 64, 32, (4, 1), 3)
    )
    assert_clean(kernel)


def test_softmax_overlaps_the_second_product():
    names = [each.name for each in CASES[-1].kernel().loop.instructions]
    first, last = (n for n, name in enumerate(names) if name.startswith("WARPGROUP.DEPBAR"))
    assert names[first:last].count("MUFU.EX2") >= 64


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch, engine",
    [
        ("sm_90a", None),
        pytest.param("sm_80", "mma", marks=pytest.mark.long),
        pytest.param("sm_75", None, marks=pytest.mark.long),
        pytest.param("sm_80", "wmma", marks=pytest.mark.long),
        pytest.param("sm_90a", "wmma", marks=pytest.mark.long),
        pytest.param("sm_86", None, marks=pytest.mark.long),
    ],
)
def test_no_default_plan_spills(arch, engine):
    for m, n in [(4096, 4096), (1024, 1024), (256, 256), (1, 4096)]:
        for kernel in kernels(arch, tt.matmul, (m, 4096), (4096, n), engine=engine):
            assert_clean(kernel)
    for queries, dim in [(4096, 64), (4096, 128), (4096, 256), (1, 128), (8, 128)]:
        shapes = (2, 32, queries, dim), (2, 8, 4096, dim), (2, 8, 4096, dim)
        for kernel in kernels(arch, tt.attention, *shapes, causal=True, engine=engine):
            assert_clean(kernel)


@pytest.mark.long
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("bits", [0, 4])
def test_no_plan_of_matmul_spills(arch, bits):
    target, a, b = Runner(arch=arch, simulate=True).target, normal(0, 256, 256), normal(1, 256, 256).T
    for plan in matmul_plans(target, "float16", None, weight_bits=bits):
        weights = tt.quantize(b, bits) if bits else b
        (function,) = trace(target, tt.matmul, a, weights, a[0], "gelu", plan=plan)
        for kernel in tt.report(tvm.tirx.build(function, target)).kernels:
            assert_clean(kernel)


@pytest.mark.long
@pytest.mark.parametrize(
    "sizes", [(16384, 4096, 512), (4096, 4096, 4096), (1500, 4608, 3584), (300, 28672, 4096)]
)
@pytest.mark.parametrize("kind", ["residual", "float32", "gelu_tanh", "small groups"])
def test_no_default_plan_spills_in_a_crowded_epilogue(sizes, kind):
    target, (m, n, k) = Runner("wgmma", simulate=True).target, sizes
    a, b, bias = (np.empty(shape, "bfloat16") for shape in ((m, k), (k, n), (n,)))
    options = {
        "residual": {"residual": np.empty((m, n), "bfloat16")},
        "float32": {"out_dtype": "float32"},
        "gelu_tanh": {"epilogue": "gelu_tanh"},
    }
    if kind == "small groups":
        words, scales = np.empty((k // 128, n, 32), "int32"), np.empty((2, k // 16, n), "bfloat16")
        b = tt.QuantizedWeights(words, scales, k, 16)
    (function,) = trace(target, tt.matmul, a, b, bias, **options.get(kind, {}))
    for kernel in tt.report(tvm.tirx.build(function, target)).kernels:
        assert_clean(kernel)


@pytest.mark.long
@pytest.mark.parametrize("seed", [*range(30), 43, 76, 91, 121, 145, 1063, 1104, 5081])
def test_no_default_plan_of_a_random_call_spills(seed):
    """The seeds after the first run are calls that come close."""
    call = spills.draw(seed)
    assert not call.spilling(), str(call)


@pytest.mark.long
def test_a_scale_and_a_bias_for_each_column_do_not_spill():
    bias, scale = np.empty(4096, "float16"), np.empty(4096, "float32")
    for kernel in kernels("sm_90a", tt.matmul, (4096, 4096), (4096, 4096), bias=bias, scale_b=scale):
        assert_clean(kernel)


@pytest.mark.long
@pytest.mark.parametrize("rows, columns, bits", [(64, 16, 4), (128, 64, 8), (128, 256, 4), (256, 128, 4)])
def test_unpacking_ahead_overlaps_a_product_and_does_not_spill(rows, columns, bits):
    target, a = Runner("wgmma", simulate=True).target, normal(0, 256, 256)
    plans = matmul_plans(target, "float16", None, weight_bits=bits)
    plan = next(each for each in plans if (each.rows, each.columns) == (rows, columns))
    (function,) = trace(target, tt.matmul, a, tt.quantize(a, bits), plan=plan._replace(unpack_ahead=True))
    (kernel,) = tt.report(tvm.tirx.build(function, target)).kernels
    assert_clean(kernel)
    # Each half is unpacked, multiplied, and left to run while the next is unpacked.
    letters = {"HGMMA": "p", "WARPGROUP.DEPBAR": "w", "LOP3": "u"}
    names = [each.name for each in kernel.loop.instructions]
    order = "".join(letter for name in names for start, letter in letters.items() if name.startswith(start))
    assert len(re.findall(r"u{8}[up]*pu*w", order)) == 2, order


@pytest.mark.long
@pytest.mark.parametrize("switch", ["stmatrix", "run_ahead", "launch_dependents"])
def test_no_switch_makes_a_large_tile_spill(switch):
    plan = AttentionPlan("wgmma", 128, 128, (8, 1), 2, blocks=132)._replace(**{switch: False})
    shapes, table = [(4, 16, 1024, 128), *[(256, 16, 16, 128)] * 2], np.zeros((4, 64), "int32")
    found = kernels("sm_90a", tt.attention, *shapes, causal=True, page_table=table, plan=plan)
    if switch in MatmulPlan._fields:
        wide = MatmulPlan("wgmma", 128, 256, 64, (8, 1), 4, blocks=132, cluster=2)._replace(**{switch: False})
        found += kernels("sm_90a", tt.matmul, (4096, 4096), (4096, 4096), plan=wide)
    for kernel in found:
        assert_clean(kernel)


@pytest.mark.long
@pytest.mark.parametrize("keys", [160, 176])
def test_wider_keys_do_not_spill(keys):
    plan = AttentionPlan("wgmma", 128, keys, (8, 1), 2, blocks=132)
    (kernel,) = kernels("sm_90a", tt.attention, *[(4, 16, 4096, 128)] * 3, causal=True, plan=plan)
    assert_clean(kernel)


@pytest.mark.parametrize("engine", ENGINES)
def test_matmul_has_no_bank_conflict_and_wastes_no_sector(engine):
    run = Runner(engine, simulate=True)
    a, b, c = (on_a_sector(normal(seed, 256, 256)) for seed in range(3))
    for operands in [(a, b), (a.T, b.T)]:
        run(tt.matmul, *operands, out=c, plan=matmul_plans(run.target, "float16", engine)[0])
        (launch,) = run.launches
        assert launch.bank_conflicts == 0
        assert launch.sectors * 32 == launch.global_bytes


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rows", [256, 16])
def test_attention_has_no_bank_conflict_and_wastes_no_sector(engine, rows):
    run = Runner(engine, simulate=True)
    plan = attention_plans(run.target, "float16", engine, (128, 128), rows)[0]
    conflicts = set()
    for keys in (256, 512):
        q, k, out = (on_a_sector(normal(0, 1, 1, length, 128)) for length in (rows, keys, rows))
        assert np.isfinite(run(tt.attention, q, k, k, causal=True, out=out, plan=plan)).all()
        (launch,) = run.launches
        assert launch.sectors * 32 == launch.global_bytes
        conflicts.add(launch.bank_conflicts)
    assert len(conflicts) == 1, "further iterations of the main loop add none"
