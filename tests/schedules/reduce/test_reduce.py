"""tt.reduce and T.tt.reduce with the built-in reductions."""

from __future__ import annotations

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tests.references import normal, on_a_sector
from tests.references.reductions import check, reduce
from tvm_tile import ir
from tvm_tile.runtime import Runner
from tvm_tile.runtime.cache import kernels
from tvm_tile.schedules import ReducePlan
from tvm_tile.schedules.reduce.axes import reduce_axis
from tvm_tile.schedules.reduce.reductions import REDUCTIONS

both = pytest.mark.parametrize("engine", ["simt", "cpu"])
slow_on_simt = pytest.mark.parametrize("engine", [pytest.param("simt", marks=pytest.mark.slow), "cpu"])
NAMES = ["sum", "prod", "mean", "max", "min", "maxabs", "argmax", "argmin", "any", "all", "logsumexp"]
NAN, INF = np.nan, np.inf


def agree(run, x, op, axis=None, keepdims=False, **options):
    check(run(tt.reduce, x, op, axis, keepdims, **options), reduce, x, op, axis, keepdims)


def one_plan(engine, **changes):
    """A plan that serves any contiguous axis, so that cases share a kernel."""
    return ReducePlan(engine, 4, 64, 2)._replace(**changes)


@slow_on_simt
@pytest.mark.parametrize("op", ["sum", "max", "argmax"])
def test_any_axis_and_length(run, op):
    for length in (1, 17, 200, 1001):
        for axis in range(3):
            shape = [length if n == axis else 3 for n in range(3)]
            agree(run, normal(length, *shape, dtype="float32"), op, axis)


@both
def test_one_kernel_serves_many_lengths(run):
    agree(run, normal(0, 5, 517), "sum", 1)
    compiled = kernels.counts.total()
    for rows, length in [(1, 601), (300, 1001), (2, 1999)]:
        agree(run, normal(1, rows, length), "sum", 1)
    assert kernels.counts.total() == compiled


@slow_on_simt
@pytest.mark.parametrize("op", NAMES)
def test_nan_ties_infinities_and_subnormals(run, engine, op):
    tiny = np.finfo("float32").smallest_subnormal
    rows = [
        [2, NAN, 7, 4, 1],
        [NAN, INF, NAN, -INF, 0],
        [-INF] * 5,
        [INF] * 5,
        [1, INF, 2, INF, 3],
        [INF, -INF, 1, 1, 1],
        [-0.0, 0.0, -0.0, 0.0, 0.0],
        [3, 7, -7, 7, -7],
        [tiny, 3 * tiny, -4 * tiny, 2 * tiny, 8 * tiny],
    ]
    for row in np.array(rows, "float32"):
        # The longer row spreads the same elements over lanes and warps.
        for x in (row, row.repeat(61) if op != "prod" else np.append(np.ones(300, "float32"), row)):
            agree(run, x, op, plan=one_plan(engine))
    agree(run, 1 + normal(0, 6, 1001, dtype="float32") / 64, op, 1, plan=one_plan(engine))


@slow_on_simt
@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        ("bool", "all"),
        ("bool", "sum"),
        ("bool", "max"),
        ("bool", "argmin"),
        ("int8", "maxabs"),
        ("uint8", "mean"),
        ("int16", "logsumexp"),
        ("uint32", "argmin"),
        ("int64", "max"),
        ("uint64", "min"),
        ("bfloat16", "max"),
        ("float64", "sum"),
    ],
)
def test_dtypes_are_numpys(run, dtype, op):
    if "int" in dtype:
        limits = np.iinfo(dtype)
        x = np.random.default_rng(0).integers(limits.min, limits.max, (37, 48), dtype, endpoint=True)
        x[:, 0], x[:, 1] = limits.min, limits.max
    else:
        x = (normal(0, 37, 48, dtype="float64") > -2) if dtype == "bool" else normal(0, 37, 48, dtype=dtype)
    agree(run, x, op, 0)


@slow_on_simt
def test_empty_axes(run, engine):
    for op, expected in [("sum", 0), ("prod", 1), ("mean", NAN), ("all", True), ("logsumexp", -INF)]:
        result = run(tt.reduce, np.ones((3, 0), "float32"), op, 1, plan=one_plan(engine))
        np.testing.assert_array_equal(result, [expected] * 3)
    assert run(tt.reduce, np.ones((0, 3), "float32"), "max", 1).shape == (0,)


@both
def test_float16_accumulates_in_float32(run):
    x = np.arange(1024).reshape(2, 512).astype("float16")
    np.testing.assert_array_equal(run(tt.reduce, x, "mean", 1), np.float16([255.5, 767.5]), strict=True)


@slow_on_simt
def test_a_long_float32_sum_is_rounded_once(run, engine):
    x = np.full(100_001, 0.1, "float32")
    assert run(tt.reduce, x, "sum", plan=one_plan(engine)) == np.float32(x.astype("float64").sum())


def test_a_long_float16_sum_does_not_drift():
    x = np.broadcast_to(np.full(16, 0.1, "float16"), (2**24, 16))
    np.testing.assert_array_equal(tt.reduce(x, "mean", 0, plan=ReducePlan("cpu", 16, 1, 16, fill=2)), x[0])


@slow_on_simt
def test_views_and_offset_pointers(run, engine):
    memory = normal(0, 12, 67, dtype="float32")
    for x in (memory[:, 1:64], memory[:, 3:66], memory[::-1, ::-2], np.broadcast_to(memory[:, :1], (12, 9))):
        agree(run, x, "argmax", 1, plan=one_plan(engine))


@slow_on_simt
@pytest.mark.parametrize(("op", "axis"), [("mean", (0, 2)), ("argmax", None)])
def test_axes_that_do_not_merge(run, op, axis):
    x = normal(0, 5, 6, 40, dtype="float32").round()[:, :5, :37]
    agree(run, x.transpose(2, 1, 0), op, axis, keepdims=True)


@slow_on_simt
def test_an_axis_in_segments(run, engine):
    for length in (100, 4096, 10_001):
        for place in (0, length // 2, length - 1):
            x = np.zeros(length, "float32")
            x[place:] = 1
            assert run(tt.reduce, x, "argmax", plan=one_plan(engine, fill=16, segment=4096)) == place


@pytest.mark.slow
def test_more_elements_than_32_bits_count():
    x = np.zeros(2**31 + 2**20 + 1, "uint8")  # Its pages are never written, so they take no memory.
    x[-2] = 1
    assert tt.reduce(x, "argmax") == x.size - 2


@pytest.mark.slow
def test_a_large_grid_and_offsets_beyond_32_bits():
    x, out = np.zeros((2**23 + 1, 512), "uint8"), np.zeros(2**23 + 1, "uint8")
    x[0, 3], x[-1, -1] = 5, 9
    with tt.simulate(blocks=[0, -1]) as sim:
        tt.reduce(x, "max", 1, out=out)
    assert sim.launches[0].grid[0] > 65_535
    assert (out[0], out[-1]) == (5, 9)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((2, 131072), 1), ((1024, 256), 0)])
def test_few_results_take_several_blocks_and_vector_loads(shape, axis):
    run, x = Runner("simt", simulate=True), on_a_sector(normal(0, *shape))
    agree(run, x, "sum", axis)
    first = run.launches[0]
    assert first.grid[0] >= 16
    assert first.global_read_bytes == x.nbytes
    # Loads use whole sectors. A thread stores its partial sums in halves of one, or as one number.
    assert first.sectors <= x.nbytes / 32 + (first.global_bytes - x.nbytes) / 16 + first.grid[0]
    assert first.bank_conflicts == 0


@slow_on_simt
def test_tvmscript_with_sizes_known_only_at_run_time(run):
    @T.prim_func(s_tir=True)
    def f(X: T.Buffer(("m", "n"), "float32"), Y: T.Buffer(("m", 1), "int32")):
        T.tt.reduce(X, Y, "argmin", axis=1, keepdims=True)

    kernel = run.build(tvm.script.from_source(f.script()))
    for length in (1, 17, 200, 1001, 50_000):
        x, y = normal(length, 3, length, dtype="float32"), np.full((3, 1), -1, "int32")
        kernel(x, y)
        np.testing.assert_array_equal(y, x.argmin(1, keepdims=True))
    with pytest.raises(ValueError, match="argmin has no result for an empty axis"):
        kernel(np.ones((3, 0), "float32"), y)


def script(x, y, *args, dtype="float32", **options):
    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")
        buffers = ir.buffer("X", x, "float32", "global"), ir.buffer("Y", y, dtype, "global")
        ir.builder.evaluate(T.tt.reduce(*(ir.builder.arg(b.name, b) for b in buffers), *args, **options))
    return builder.get()


@pytest.mark.parametrize("engine", ["cpu"])
@pytest.mark.parametrize(("axis", "shape"), [(None, ()), ((0, -1), (4,)), ((), (3, 4, 5))])
def test_tvmscript_takes_several_axes(run, axis, shape):
    x, y = normal(0, 3, 4, 5, dtype="float32"), np.full(shape, NAN, "float32")
    run.build(script(x.shape, shape, "mean", axis))(x, y)
    check(y, reduce, x, "mean", axis)


@pytest.mark.parametrize("engine", ["cpu"])
def test_an_epilogue_gets_the_value_and_its_index(run):
    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")
        x = ir.builder.arg("x", ir.buffer("x", (4, 3, 5), "int32", "global"))
        y = ir.builder.arg("y", ir.buffer("y", (3, 5), "int32", "global"))
        reduce_axis(
            x, y, REDUCTIONS["sum"], 0, run.target, epilogue=lambda v, at: v * 100 + at[0] * 10 + at[1]
        )
    result = np.zeros((3, 5), "int32")
    run.build(builder.get())(np.ones((4, 3, 5), "int32"), result)
    np.testing.assert_array_equal(result, 400 + np.add.outer([0, 10, 20], range(5)))


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: script((3, 4), (3,), "median", 1), ValueError, "op must be one of 'sum'"),
        (
            lambda: script((3, 4), (3,), "sum", 2),
            ValueError,
            r"axis 2 is out of range for X of shape \(3, 4\)",
        ),
        (lambda: script((3, 4), (3,), "sum", (1, -1)), ValueError, "names an axis twice"),
        (lambda: script((3, 4), (4,), "sum", 1), ValueError, r"Y must have the shape \(3\), not \(4\)"),
        (lambda: script((3, 4), (3,), "sum", 1, True), ValueError, r"Y must have the shape \(3, 1\)"),
        (lambda: script((3, 0), (3,), "min", 1), ValueError, "min has no result for an empty axis"),
        (lambda: script((3, 4), (3,), "argmax", 1), TypeError, "Y must be int32 or int64"),
        (lambda: script((3, 4), (3,), "sum", 1, dtype="int32"), TypeError, "Y must be of a float type"),
        (lambda: script((2**31, 2), (2**31,), "sum", 1), ValueError, "only an axis that"),
        (lambda: tt.reduce(np.ones(3), np.sum), TypeError, "op must be one of"),
        (lambda: tt.reduce(np.ones(3, "float8_e5m2"), "sum"), TypeError, "x must be float16, "),
        (lambda: tt.reduce(np.ones(3), "sum", plan=ReducePlan("cpu", 1, 0, 4)), ValueError, "threads"),
        (lambda: Runner("mma", simulate=True)(tt.reduce, np.ones(3), "sum"), ValueError, "only multiplies"),
    ],
)
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_sum_that_overflows_at_its_last_step_is_infinite(run):
    x = np.zeros((2, 4096), "float32")
    x[0, 1023::3072], x[1, 1023::3072] = 3e38, -3e38  # One thread meets both elements of a row.
    np.testing.assert_array_equal(run(tt.reduce, x, "sum", 1), [np.inf, -np.inf])
    np.testing.assert_array_equal(run(tt.reduce, x.T.copy(), "sum", 0), [np.inf, -np.inf])
