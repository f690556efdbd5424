"""What is compiled, and when."""

import gc
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import tirx

import tvm_tile as tt
from tests.runtime.processes import python
from tests.tolerance import assert_close
from tvm_tile import ir, tile
from tvm_tile.ops import call
from tvm_tile.runtime import cache
from tvm_tile.runtime.call.dispatch import run

X = np.arange(12, dtype="float32").reshape(3, 4)


def check_sum():
    np.testing.assert_array_equal(tt.reduce(X, "sum", 1), [6, 22, 38])


def test_new_sizes_with_the_same_plan_compile_nothing(empty_cache):
    for batch, length in ((2, 40), (1, 47), (3, 33), (1, 64)):
        x = np.ones((batch, 2, length, 8), "float32")
        assert_close(tt.attention(x, x, x), x, x)
        assert (tt.matmul(x, np.ones((batch, 2, 8, 40), "float32")) == 8).all()
        assert (tt.reduce(x, "sum", -1) == 8).all()
    assert empty_cache() == (3, 0)


def test_new_sizes_compile_only_plan_and_alignment_classes_on_a_gpu(empty_cache):
    memory = np.zeros((1, 2, 600, 16), "float16")
    with tt.simulate("sm_80", blocks=[0]):
        for length in (1, 3, 8, 9, 200, 201, 333):
            x = memory[:, :, :length]
            tt.attention(x, x, x, return_lse=True)
    assert empty_cache() == (2, 0)


def test_ten_thousand_shapes_hold_no_memory(empty_cache):
    memory = np.ones((128, 128), "float32")

    def blocks_after(numbers):
        for n in numbers:
            assert tt.reduce(memory[: n % 101 + 1, : n // 101 + 1], "sum", 1)[-1] == n // 101 + 1
        gc.collect()
        return sys.getallocatedblocks()

    # Each thread has its own pool. With no workers, no call waits for one on a busy machine.
    alone = partial(tvm.get_global_func("runtime.config_threadpool"), 1, 1)
    with ThreadPoolExecutor(1, initializer=alone) as thread:
        settled, after = thread.map(blocks_after, (range(2000), range(2000, 12000)))
    assert after - settled < 2000
    assert empty_cache()[0] <= 4


def test_no_array_is_kept_alive(empty_cache):
    x = X.copy()
    references = weakref.ref(x), weakref.ref(tt.reduce(x, "sum", 1))
    del x
    assert [each() for each in references] == [None, None]


def test_threads_share_one_compile(empty_cache):
    def total(n):
        return [tt.reduce(X + n, "sum", 1)[0] for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(8))) == [[6 + 4 * n] * 50 for n in range(8)]
    assert empty_cache() == (1, 0)


def test_another_process_loads_without_a_compiler_and_can_fork(empty_cache):
    check_sum()
    script = """
        import os, signal, numpy as np, tvm
        for name in ("TVM_NUM_THREADS", "OMP_NUM_THREADS"):
            os.environ.pop(name, None)
        import tvm_tile as tt
        def total():
            return int(tt.reduce(np.ones((4096, 4), "float32"), "sum", 1).sum())
        print(total(), *tt.runtime.cache.info()[:2])
        print(tvm.runtime.num_threads() == len(os.sched_getaffinity(0)))
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(total() != 16384)
        print(os.wait()[1])
    """
    assert python(script, PATH="").split() == ["16384", "0", "1", "True", "0"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + data[99:][::-1]]
)
def test_a_damaged_entry_costs_one_compile(empty_cache, damage):
    check_sum()
    (entry,) = cache.info().folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        cache.clear()
        check_sum()
    assert empty_cache() == (2, 1)


def test_calls_work_without_a_usable_folder(empty_cache, monkeypatch):
    monkeypatch.setenv("TVM_TILE_CACHE_DIR", os.devnull)
    check_sum()
    assert cache.info().entries == 0


def test_the_key_holds_the_versions_and_the_compilers_settings(empty_cache, monkeypatch):
    check_sum()
    monkeypatch.setenv("TVM_CUDA_NVRTC_EXTRA_OPTS", "-G")
    cache.clear()
    check_sum()
    monkeypatch.setattr("tvm_tile.runtime.cache.fingerprint._compilers", lambda on_gpu: ("newer",))
    cache.clear()
    check_sum()
    assert empty_cache() == (3, 0)


def filled(value):
    """An array op whose one option is a function, which gives the value to fill the result with."""

    def describe(args, target):
        with tile.grid(1, name="fill"):
            row = tile.RowWise(4, tile.Filled(args.value), dtype="float32")
            row.store(tile.Strided(args.Y, [0], 4))

    op = tt.OpDef("cache_test.fill").arg("Y", "buffer").arg("value").set_attr(tile.DESCRIBE, describe).op()

    def prepare(job):
        out = job.result("out", job.array("x").shape, "float32")
        job.call(lambda Y: call(op, Y, job["value"]()), Y=out)
        return out

    return lambda: run(prepare, {"x": X[0], "value": value, "engine": None, "plan": None})[0]


def test_a_function_is_known_by_what_it_captures(empty_cache):
    captured = [1.0]
    fill = filled(lambda: tirx.const(captured[0], "float32"))
    assert (fill(), fill()) == (1, 1)
    captured[0] = 2.0
    assert fill() == 2
    assert empty_cache() == (2, 0)


def test_an_op_that_is_defined_again_gives_a_new_kernel(empty_cache):
    fill = filled(lambda: call("cache_test.scaled", ir.cast("float32", 1.0)))
    for factor in (2.0, 3.0):
        definition = tt.OpDef("cache_test.scaled").arg("x")
        definition.set_attr(tt.op_attr.TCallEffectKind, tt.CallEffectKind.PURE)
        definition.set_attr(tt.op_attr.FLowerIntrinsic("default"), lambda c, f=factor: c.args[0] * f).op()
        assert fill() == factor
