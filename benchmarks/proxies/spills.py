"""Compile the default plans of random calls, and list those that spill.

`python -m benchmarks.proxies.spills 0 300` takes the calls of those seeds.
"""

import sys
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np
import tvm

import tvm_tile as tt
from tvm_tile.engines import Unsupported
from tvm_tile.runtime import Runner, trace
from tvm_tile.toolchain.report import KernelReport

_CARDS = [
    *[("sm_90a", None)] * 6,
    *[("sm_80", None)] * 2,
    *((arch, None) for arch in ("sm_75", "sm_86", "sm_89")),
    *((arch, "wmma") for arch in ("sm_80", "sm_90a")),
]
_HALVES = ("float16", "bfloat16")
Operands = tuple[Sequence[Any], dict[str, Any]]


class Call(NamedTuple):
    arch: str
    op: Callable[..., Any]
    arrays: Sequence[Any]
    options: dict[str, Any]

    def __str__(self) -> str:
        options = [f"{name}={_show(x)}" for name, x in self.options.items() if x is not None]
        return f"{self.arch} {self.op.__name__}({', '.join([*map(_show, self.arrays), *options])})"

    def spilling(self) -> list[KernelReport]:
        """The kernels that spill, or that ptxas warns of."""
        target = Runner(arch=self.arch, simulate=True).target
        functions = trace(target, self.op, *self.arrays, **self.options)
        kernels = [each for f in functions for each in tt.report(tvm.tirx.build(f, target)).kernels]
        return [each for each in kernels if each.spill_bytes or each.warnings]


def _show(x: Any) -> str:
    if isinstance(x, tt.QuantizedWeights):
        return f"int{x.bits}{list(x.shape)}/{x.group}"
    if isinstance(x, np.ndarray):
        return f"{x.dtype}{list(x.shape)}{'' if x.flags.c_contiguous else ' turned'}"
    return repr(x)


def _size(rng: Random, least: int, most: int, multiple: int = 1) -> int:
    """Each power of two is as likely as the next."""
    return max(1, round(least * (most / least) ** rng.random() / multiple)) * multiple


def _matmul(rng: Random) -> Operands:
    dtype = rng.choice(_HALVES)
    m, n, k = _size(rng, 1, 16384), _size(rng, 256, 32768, 8), _size(rng, 256, 16384, 128)
    m = rng.choice([m, _size(rng, 512, 16384)])
    b: Any = rng.choice([np.empty((k, n), dtype), np.empty((n, k), dtype).T])
    epilogues: dict[str, Any] = {
        "bias": np.empty(n, dtype),
        "epilogue": rng.choice(["relu", "gelu", "gelu_tanh", "silu"]),
    }
    options = {name: x for name, x in epilogues.items() if rng.random() < 0.5}
    extras: dict[str, Any] = {name: np.empty((m, n), dtype) for name in ("gate", "residual")}
    extras["out_dtype"] = "float32"
    if rng.random() < 0.3:
        bits, group = rng.choice([4, 4, 8]), rng.choice([32, 64, 128])
        words, scales = np.empty((k // 128, n, 4 * bits), "int32"), np.empty((k // group, n), dtype)
        b = tt.QuantizedWeights(words, scales, k, group)
    else:
        extras |= {"scale_a": np.empty((m, 1), "float32"), "scale_b": np.empty(n, "float32")}
    options |= {name: x for name, x in extras.items() if rng.random() < 0.2}
    if isinstance(b, np.ndarray) and rng.random() < 0.2:
        dtype = rng.choice(["float32", "float8_e4m3fn"])
        b = np.empty_like(b, dtype)
        options |= {"precision": "tf32"} if dtype == "float32" else {"out_dtype": "bfloat16"}
    return (np.empty((m, k), dtype), b), options


def _conv(rng: Random) -> Operands:
    dtype, size, window = rng.choice(_HALVES), _size(rng, 7, 128), rng.choice([1, 3, 3, 5])
    images, channels, filters = _size(rng, 1, 64), _size(rng, 16, 1024, 8), _size(rng, 16, 1024, 8)
    x, w = (
        np.empty((images, channels, size, size), dtype),
        np.empty((filters, channels, window, window), dtype),
    )
    if rng.random() < 0.5:  # Channels last.
        x, w = (np.empty_like(each.transpose(0, 2, 3, 1), order="C").transpose(0, 3, 1, 2) for each in (x, w))
    options: dict[str, Any] = {"stride": rng.choice([1, 1, 2]), "padding": window // 2}
    options["bias"] = rng.choice([None, np.empty(filters, dtype)])
    options["epilogue"] = rng.choice([None, "relu", "silu", "gelu"])
    return (x, w), options


def _attention(rng: Random) -> Operands:
    dtype, dim = rng.choice(_HALVES), rng.choice([32, 64, 64, 72, 80, 96, 128, 128, 128, 192, 256])
    batch, kv_heads, group = _size(rng, 1, 16), _size(rng, 1, 16), rng.choice([1, 1, 2, 4, 7, 8])
    keys = _size(rng, 128, 16384, 16)
    queries = rng.choice([keys, keys, _size(rng, 1, keys), 1])
    q, k = (
        np.empty((batch, kv_heads * group, queries, dim), dtype),
        np.empty((batch, kv_heads, keys, dim), dtype),
    )
    extras = {
        "window": (_size(rng, 64, 4096), 0),
        "softcap": 30.0,
        "sinks": np.empty(q.shape[1], "float32"),
        "kv_lengths": np.full(batch, keys, "int32"),
        "mask": np.empty((queries, keys), rng.choice(["bool", dtype])),
        "return_lse": True,
    }
    options = {name: x for name, x in extras.items() if rng.random() < 0.15}
    if rng.random() < 0.2:
        page = rng.choice([16, 64, 256])
        k = np.empty((1, kv_heads, page, dim), dtype)
        options["page_table"] = np.zeros((batch, -(-keys // page)), "int32")
        options.pop("mask", None)
    return (q, k, np.empty_like(k)), {"causal": rng.random() < 0.6, **options}


_OPS = [(tt.matmul, _matmul), (tt.conv, _conv), (tt.attention, _attention)]


def draw(seed: int) -> Call:
    rng, (op, operands) = Random(seed), _OPS[seed % len(_OPS)]
    arch, engine = rng.choice(_CARDS)
    arrays, options = operands(rng)
    return Call(arch, op, arrays, {**options, "engine": engine})


def main(start: int, stop: int) -> int:
    found = 0
    for seed in range(start, stop):
        call = draw(seed)
        try:
            kernels = call.spilling()
        except Unsupported as error:  # Not every engine takes every dtype.
            print(f"{seed}: {call} is refused: {error}", flush=True)
            continue
        found += bool(kernels)
        for each in kernels:
            print(f"{seed}: {call}: {each.name} spills {each.spill_bytes} bytes", *each.warnings, flush=True)
    print(f"{found} of {stop - start} calls spill.")
    return int(found > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
