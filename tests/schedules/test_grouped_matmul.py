"""`tt.grouped_matmul` against a loop over the groups."""

import numpy as np
import pytest
import tvm

import tvm_tile as tt
from tests.references import normal
from tests.references.grouped import grouped_product
from tests.tolerance import assert_close
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner, trace


def check_drawn(engine, seed, is_quantized):
    """Groups are uneven and often empty, and there may be more than a warp has lanes."""
    rng = np.random.default_rng([seed, list(ENGINES).index(engine)])
    groups, rows = rng.choice([1, 3, 8, 70]), rng.integers(1, 200)
    k, n = rng.integers(1, 150, 2) if rng.random() < 0.4 else 8 * rng.integers(1, 20, 2)
    counts = rng.multinomial(rows, rng.dirichlet(np.full(groups, 0.2)))
    offsets = np.cumsum([0, *counts], dtype=rng.choice(["int32", "int64"]))
    dtype = rng.choice(["float16", "bfloat16", *(["float32"] if engine in ("cpu", "simt") else [])])
    a = normal(seed, rows, k, dtype=dtype)
    b = normal(seed + 1, groups, n, k, dtype=dtype).mT
    b = given = b.copy() if rng.random() < 0.5 else b
    if is_quantized:
        bits, group = int(rng.choice([4, 8])), [32, 128, None][rng.integers(3)]
        given, b = tt.quantize(b, bits, group), [tt.quantize(each, bits, group).dequantize() for each in b]
        np.testing.assert_array_equal(given.dequantize(), np.stack(b))
    run, out = Runner(engine), np.full((rows, n), np.nan, dtype)
    run(tt.grouped_matmul, a, given, offsets, out=out)
    assert_close(out, *(grouped_product(a, b, offsets, each) for each in (np.float64, dtype)))
    if run.simulated:
        checks = run.launches[:-1]
        assert [each.grid[0] for each in checks] == ([1] if engine == "wgmma" else [])


def test_drawn_groups(engine):
    check_drawn(engine, 0, False)


@pytest.mark.parametrize("engine", ["wgmma", "cpu"])
def test_drawn_quantized_experts(engine):
    check_drawn(engine, 1, True)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2, 30))
def test_many_drawn_groups(engine, seed):
    check_drawn(engine, seed, seed % 3 == 0)


@pytest.mark.parametrize("engine", ["wgmma", "mma", "cpu"])
def test_bad_offsets_are_refused_before_anything_is_written(engine):
    run, a, b = Runner(engine, simulate=True), normal(0, 9, 16), normal(1, 3, 16, 16)
    for offsets, message in [
        ([1, 3, 5, 9], "start at 0"),
        ([0, 5, 3, 9], "not fall"),
        ([0, 3, 2**32 + 5, 9], "not fall"),
        ([0, 3, 5, 8], "end at the count of rows"),
        ([0, 3, 5, 10], "end at the count of rows"),
    ]:
        out = np.ones((9, 16), a.dtype)
        error = ValueError if engine == "cpu" else tt.sim.KernelError
        with pytest.raises(error, match=message):
            run(tt.grouped_matmul, a, b, np.array(offsets), out=out)
        assert (out == 1).all()
    with pytest.raises(ValueError, match=r"groups \+ 1 entries"):
        run(tt.grouped_matmul, a, b, np.array([0, 3, 9]))
    with pytest.raises(ValueError, match="engine must be one of"):
        tt.grouped_matmul(a, b, [0, 3, 5, 9], plan=tt.schedules.MatmulPlan("none", 16, 16, 16))
    assert run(tt.grouped_matmul, a[:0], b, np.zeros(4, "int64")).shape == (0, 16)


@pytest.mark.long
def test_the_gradients_and_quantised_experts_name_bad_offsets_too(run):
    a, offsets = normal(0, 9, 128), np.array([0, 5, 3, 9])
    weights = tt.quantize(normal(1, 3, 128, 128))
    for op, args in [
        (tt.grouped_matmul, (a, weights, offsets)),
        (tt.array_call(tt.schedules.GroupedWeightGradient), (a, a, offsets)),
        (tt.array_call(tt.schedules.QuantizedGroupedBackward), (a, *weights[:2], offsets, 128)),
    ]:
        with pytest.raises(ValueError if run.engine == "cpu" else tt.sim.KernelError, match="must not fall"):
            run(op, *args)


@pytest.mark.parametrize(
    "engine", ["wgmma", *(pytest.param(x, marks=pytest.mark.long) for x in ("mma", "wmma", "simt"))]
)
@pytest.mark.parametrize(
    ("rows", "bits"),
    [
        (16384, 0),
        *(pytest.param(*x, marks=pytest.mark.long) for x in [(64, 0), (4096, 0), (64, 4), (16384, 4)]),
    ],
)
def test_default_plans_do_not_spill(engine, rows, bits):
    target = Runner(engine, simulate=True).target
    a, b = np.empty((rows, 2048), "float16"), np.empty((32, 1536, 2048), "float16").mT
    if bits:
        b = tt.QuantizedWeights(
            np.empty((32, 16, 1536, 16), "int32"), np.empty((32, 16, 1536), "float16"), 2048, 128
        )
    (function,) = trace(target, tt.grouped_matmul, a, b, np.empty(33, "int32"), engine=engine)
    kernels = tt.report(tvm.tirx.build(function, target=target)).kernels
    assert not any(kernel.spill_bytes or kernel.warnings for kernel in kernels)
    assert all(kernel.mix["REDUX"] for kernel in kernels), "a warp's lanes share the search of the offsets"
