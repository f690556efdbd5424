"""Forks, interrupts and full disks, each in a process of its own."""

import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

from tests.runtime.processes import in_process

ONES = np.ones((1, 1, 20, 16), "float32")


def child_ends(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def fork_after_a_built_module():
    import tvm_tile  # noqa: F401

    @T.prim_func(s_tir=True)
    def total(X: T.Buffer((4096, 64), "float32"), Y: T.Buffer((4096,), "float32")):
        T.tt.reduce(X, Y, "sum", axis=1)

    module, x, y = tvm.tirx.build(total, "llvm"), np.ones((4096, 64), "float32"), np.empty(4096, "float32")
    module(x, y)
    assert tvm.runtime.num_threads() == 2
    assert child_ends(lambda: module(x, y))


def test_a_child_runs_a_module_that_its_parent_ran_on_several_threads():
    in_process(fork_after_a_built_module, TVM_NUM_THREADS=2)


def fork_while_compiling():
    import tvm_tile as tt

    thread = threading.Thread(target=tt.attention, args=(ONES, ONES, ONES))
    thread.start()
    while tt.runtime.cache.info().compiled == 0:
        time.sleep(0.002)
    assert child_ends(lambda: tt.reduce(np.ones(7, "int16"), "min"))
    thread.join()


def test_a_child_that_is_forked_during_a_compile_can_compile(tmp_path):
    in_process(fork_while_compiling, TVM_TILE_CACHE_DIR=tmp_path)


def interrupt_compiles(route):
    """Ctrl-C arrives as one function call after another begins, all through the compile."""
    import tvm_tile as tt

    @T.prim_func(s_tir=True)
    def norm(X: T.Buffer((4, 16), "float32"), Y: T.Buffer((4, 16), "float32")):
        T.tt.rms_norm(X, Y)

    def compile_(interrupt_at):
        calls = 0

        def count(frame, event, argument):
            nonlocal calls
            calls += 1
            if calls == interrupt_at:
                signal.raise_signal(signal.SIGINT)

        tt.runtime.cache.clear(disk=True)
        sys.settrace(count)
        try:
            tvm.tirx.build(norm, "llvm") if route == "build" else tt.rms_norm(ONES)
        finally:
            sys.settrace(None)
        return calls

    signal.signal(signal.SIGINT, signal.default_int_handler)
    compile_(0)
    total = compile_(0)
    for n in range(1, 13):
        with pytest.raises(KeyboardInterrupt):
            compile_(total * n // 13)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    np.testing.assert_allclose(tt.rms_norm(ONES), 1, rtol=1e-5)


@pytest.mark.parametrize("route", ["array call", "build"])
def test_ctrl_c_during_a_compile_is_a_keyboard_interrupt(route, tmp_path):
    in_process(interrupt_compiles, route, TVM_TILE_CACHE_DIR=tmp_path)


def interrupt_twice():
    import tvm_tile as tt

    def endless(value):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("the second press was held back too")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        tt.matmul(ONES, ONES.swapaxes(-1, -2), epilogue=endless)


def test_a_second_ctrl_c_does_not_wait():
    in_process(interrupt_twice)


def fill_the_disk(folder):
    import tvm_tile as tt

    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY))
    assert (tt.reduce(ONES, "sum", axis=-1) == 16).all()
    for n in range(3):  # From the second on, NVRTC would precompile its headers.
        tt.toolchain.compile_cuda(f'extern "C" __global__ void k(int* x) {{ x[0] = {n}; }}', "sm_80")
    (function,) = tt.runtime.trace("llvm", tt.reduce, ONES, "sum", axis=-1)
    with pytest.raises(OSError, match="too large"):
        tt.runtime.export_library(tvm.tirx.build(function, "llvm"), f"{folder}/sum.so")


def test_a_full_disk_costs_only_the_cache(tmp_path):
    in_process(fill_the_disk, tmp_path, TVM_TILE_CACHE_DIR=tmp_path)
