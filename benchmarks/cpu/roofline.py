"""The most that these cores can do, measured with two loops that share no code with the engine."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import tvm
from tvm.script import tirx as T

from .timing import fastest

_CHAINS = 12
"""Independent sums, enough to hide the latency of two multiply-add units."""


def cpu_name() -> str:
    return os.environ.get("TVM_TILE_MCPU") or str(tvm.target.codegen.llvm_get_system_cpu())


@cache
def _loops(threads: int) -> tuple[int, Callable[..., Any], Callable[..., Any]]:
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu_name()})
    lanes = 16 if tvm.target.codegen.llvm_cpu_has_features(["avx512f"], target) else 8
    vector = f"float32x{lanes}"

    @T.prim_func(s_tir=True)
    def multiply_add(sums: T.Buffer((threads, _CHAINS * lanes), "float32"), steps: T.int32):
        for thread in T.parallel(threads):
            chains = T.alloc_buffer((_CHAINS,), vector, scope="local")
            for n in T.unroll(_CHAINS):
                chains[n] = sums[thread, T.Ramp(n * lanes, 1, lanes)]
            for _ in range(steps):
                for n in T.unroll(_CHAINS):
                    chains[n] = chains[n] * chains[n] + chains[n]
            for n in T.unroll(_CHAINS):
                sums[thread, T.Ramp(n * lanes, 1, lanes)] = chains[n]

    @T.prim_func(s_tir=True)
    def read(sums: T.Buffer((threads, _CHAINS * lanes), "float32"), data: T.handle):
        length = T.int32()
        runs = T.match_buffer(data, (threads, 4, length), "float32")
        for thread in T.parallel(threads):
            chains = T.alloc_buffer((4,), vector, scope="local")
            for n in T.unroll(4):
                chains[n] = T.Broadcast(T.float32(0), lanes)
            for step in range(length // lanes):
                for n in T.unroll(4):
                    chains[n] = chains[n] + runs[thread, n, T.Ramp(step * lanes, 1, lanes)]
            for n in T.unroll(4):
                sums[thread, T.Ramp(n * lanes, 1, lanes)] = chains[n]

    return lanes, tvm.tirx.build(multiply_add, target).main, tvm.tirx.build(read, target).main


def _sums(threads: int, lanes: int) -> Any:
    return tvm.runtime.tensor(np.zeros((threads, _CHAINS * lanes), "float32"))


@cache
def peak_flops(threads: int) -> float:
    """float32 operations a second."""
    lanes, multiply_add, _ = _loops(threads)
    sums, steps = _sums(threads, lanes), 200_000
    seconds = fastest({"peak": lambda: multiply_add(sums, steps)}, 3, threads)["peak"]
    return 2 * threads * steps * _CHAINS * lanes / seconds


def bandwidth(threads: int, size: int) -> float:
    """Bytes a second when about `size` bytes are read again and again, from whichever cache holds them."""
    return _bandwidth(threads, 2 ** (round(2 * np.log2(max(size, 2**18))) / 2))


@cache
def _bandwidth(threads: int, size: float) -> float:
    lanes, _, read = _loops(threads)
    length = int(size) // (threads * 4 * 64) * 16
    floats = np.ones(threads * 4 * length + 16, "float32")  # NumPy asks for huge pages, as for the operands.
    start = -floats.ctypes.data % 64 // 4
    runs, sums = floats[start : start - 16].reshape(threads, 4, length), _sums(threads, lanes)
    return float(runs.nbytes / fastest({"read": lambda: read(sums, runs)}, 2, threads)["read"])
