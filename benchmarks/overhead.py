"""What an array call costs beside its kernel: importing, compiling, loading, and each warm call.

Run it as `python benchmarks/overhead.py`. It needs no GPU, and uses a cache folder of its own.
Times are CPU time on one thread, so other work on the machine hardly moves them.
"""

import compileall
import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import tvm

import tvm_tile as tt
from tvm_tile.runtime import Runner, cache, trace

FIRST_RESULT = """
import time, numpy as np, tvm
start = time.process_time()
import tvm_tile as tt
times = [time.process_time() - start]
x = np.ones((1, 1, 64, 64), "float32")
for call in (lambda: tt.matmul(x, x), lambda: tt.attention(x, x, x), lambda: tt.reduce(x, "sum", -1)):
    start = time.process_time()
    call()
    times.append(time.process_time() - start)
print(*times)
"""


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def first_results():
    print("New process, ms     import  matmul  attention  reduce")
    for label in ("empty cache", "full cache"):
        output = subprocess.run([sys.executable, "-c", FIRST_RESULT], capture_output=True, check=True).stdout
        print(
            f"  {label:<16}"
            + "{:8.0f}{:8.0f}{:11.0f}{:8.0f}".format(*(1e3 * float(t) for t in output.split()))
        )


def cuda_builds():
    print("New CUDA kernel, ms   ours   NVRTC")
    x = np.empty((4, 8, 2048, 128), "float16")
    for engine in ("wmma", "mma", "wgmma"):
        for op, arrays in ((tt.matmul, (x, x.mT)), (tt.attention, (x, x, x))):
            runner, start = Runner(engine, simulate=True), time.process_time()
            (function,) = trace(runner.target, op, *arrays, engine=engine)
            source = tt.toolchain.cuda_source(tvm.tirx.build(function, target=runner.target))
            ours = time.process_time() - start
            nvrtc = seconds(partial(tt.toolchain.compile_cuda, source, runner.arch))
            print(f"  {engine + ' ' + op.__name__:<16}{1e3 * ours:8.0f}{1e3 * nvrtc:8.0f}")


def least_microseconds(calls):
    # Taking turns, so that a busy spell of the machine falls on them all.
    return np.min([[timeit.timeit(call, number=100) * 1e4 for call in calls] for _ in range(100)], axis=0)


def warm_calls():
    print("Warm 4x4 matmul, us  module  added  added with out=  added by tt.jit")
    arrays = {"NumPy": np.ones((4, 4), "float32")}
    if importlib.util.find_spec("torch"):
        arrays["torch"] = importlib.import_module("torch").ones(4, 4)
    target = Runner("cpu").target
    for label, a in arrays.items():
        c = a + 0
        (function,) = trace(target, tt.matmul, a, a)
        module = tvm.tirx.build(function, target=target)["main"]
        calls = partial(module, a, a, c), partial(tt.matmul, a, a), partial(tt.matmul, a, a, out=c)
        direct, plain, with_out, jit = least_microseconds([*calls, partial(tt.jit(function), a, a, c)])
        print(f"  {label:<16}{direct:9.1f}{plain - direct:7.1f}{with_out - direct:17.1f}{jit - direct:17.1f}")


def custom_op():
    import torch

    import tvm_tile.torch

    a = torch.ones(4, 4)
    calls = partial(tt.matmul, a, a), partial(tvm_tile.torch.matmul, a, a)
    array_call, op = least_microseconds(calls)
    print(f"As a custom op, it takes {op - array_call:.1f} us more")


def changing_lengths():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20

    def sweep(lengths):
        for length in lengths:
            tt.matmul(a[: length % 101 + 1, : length // 101 + 1], a[: length // 101 + 1, :8])

    cache.clear()
    a, before = np.ones((128, 128), "float32"), cache.info()
    sweep(range(2000))
    resident = resident_mib()
    each = seconds(partial(sweep, range(2000, 12000))) / 10000
    kernels = sum(cache.info()[:2]) - sum(before[:2])
    grown = resident_mib() - resident
    print(f"10,000 new shapes: {1e6 * each:.0f} us each, {kernels} kernels, {grown:.1f} MiB more memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TVM_TILE_CACHE_DIR=folder, TVM_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        compileall.compile_dir(tt.__path__[0], quiet=1)  # As an installation does.
        compileall.compile_dir(tt.schedules.__path__[0], quiet=1)
        first_results()
        cuda_builds()
        warm_calls()
        if importlib.util.find_spec("torch"):
            custom_op()
        changing_lengths()
