"""Small calls that run each engine and each kind of kernel, and the fixtures that hold their results.

`python -m benchmarks.gpu.probes NAME...` runs some on the device, for compute-sanitizer to watch.
"""

import json
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tests.hardware import tensor_cores_of
from tests.tolerance import assert_close, sizes_of_exponentials
from tvm_tile.engines import Unsupported, engine_for
from tvm_tile.runtime import Runner
from tvm_tile.schedules import AttentionPlan, MatmulPlan

from .probe_kinds import KINDS, Array, Shapes

FORMAT = 2
_WHOLE_RESULT = 2048
"""A fixture keeps every element of a result up to this size."""


class Probe(NamedTuple):
    op: str
    """One of `KINDS`."""
    dtype: str
    shapes: Shapes
    options: dict[str, Any]
    engines: tuple[str, ...] = ("wgmma", "mma")


class Fixture(NamedTuple):
    """One call as a device ran it. It holds all that a replay needs, so it outlives its probe."""

    op: str
    dtype: str
    shapes: Shapes
    options: dict[str, Any]
    engine: str
    arch: str
    device: str
    checksum: int
    """That of the inputs, which a replay makes again from their seeds."""
    plain_error: float
    """How far the plain computation in the inputs' dtype is from the exact result."""
    result_shape: Sequence[int]
    sample: Array
    """Elements from all over the device's result."""

    @property
    def is_from_hardware(self) -> bool:
        return not any(word in self.device.lower() for word in ("simulator", "stand-in"))


_HEADS = (1, 2, 150, 64), (1, 1, 200, 64), (1, 1, 200, 64)
_CACHE = (2, 4, 70, 64), (2, 1, 200, 64), (2, 1, 200, 64)
_PRODUCT, _WEIGHTS = ((136, 336), (336, 144)), ((24, 1280), (1280, 136))
_ALL, _SIMT = ("wgmma", "mma", "wmma"), ("simt",)


def _planned(plan: MatmulPlan, m: int, n: int, k: int) -> Probe:
    """A product with a bias and GELU, in a plan that sizes as small as a probe's would not take."""
    options = {"epilogue": "gelu", "plan": plan}
    return Probe("fused matmul", "float16", ((m, k), (k, n), (n,)), options, (plan.engine,))


_PERSISTENT = MatmulPlan("wgmma", 64, 64, 64, (4, 1), 3, blocks=4)
_PACKED = AttentionPlan("wgmma", 192, 64, (12, 1), 2, packed=True, blocks=2, cluster=2)
_WIDE_KEYS = AttentionPlan("wgmma", 128, 160, (8, 1), 2, blocks=2)
_LONG_HEADS = (1, 2, 330, 32), (1, 1, 330, 32), (1, 1, 330, 32)
_STAGED = AttentionPlan("wgmma", 64, 64, (4, 1), 2, blocks=2, staged=True)
_UNPACKING = MatmulPlan("wgmma", 64, 32, 128, (4, 1), 3, blocks=2, unpack_ahead=True)
_GATHERING = MatmulPlan("wgmma", 128, 256, 64, (8, 1), 3, blocks=2)
_IN_STEP = AttentionPlan("wgmma", 64, 64, (4, 1), 2, stmatrix=False, run_ahead=False)
_MASKED = (1, 2, 70, 32), (1, 1, 144, 32), (1, 1, 144, 32), (70, 144)
_PROBES = {
    "matmul": Probe("matmul", "float16", ((136, 328), (328, 136)), {}, (*_ALL, "simt")),
    "causal attention": Probe("attention", "float16", _HEADS, {"causal": True}, (*_ALL, "simt")),
    "sum": Probe("reduce", "float16", ((20, 1000),), {"op": "sum", "axis": 1}, _SIMT),
    "largest tiles": Probe("matmul in the largest tiles", "bfloat16", ((264, 392), (392, 264)), {}),
    "int4 weights": Probe("quantized matmul", "bfloat16", _WEIGHTS, {"bits": 4}, _ALL),
    "int8 weights": Probe("quantized matmul", "float16", _WEIGHTS, {"bits": 8}),
    "fp8 matmul": Probe("matmul", "float8_e4m3fn", _PRODUCT, {"out_dtype": "float16"}),
    "tf32 matmul": Probe("matmul", "float32", _PRODUCT, {"precision": "tf32"}),
    "int8 matmul": Probe("matmul", "int8", _PRODUCT, {"out_dtype": "int32"}, _ALL),
    "experts": Probe("grouped matmul", "float16", ((150, 72), (4, 72, 40)), {"offsets": [0, 3, 3, 140, 150]}),
    "many experts": Probe(
        "grouped matmul", "float16", ((80, 32), (40, 32, 16)), {"offsets": [*[0] * 37, 9, 9, 70, 80]}
    ),
    "convolution": Probe("conv", "float16", ((2, 8, 13, 11), (24, 8, 3, 3)), {"stride": 2, "padding": 1}),
    "paged attention": Probe("paged attention", "float16", _CACHE, {"causal": True, "kv_lengths": [200, 93]}),
    "decode": Probe(
        "attention", "bfloat16", ((1, 4, 2, 32), (1, 1, 1100, 32), (1, 1, 1100, 32)), {}, ("mma",)
    ),
    "heads in a cluster": Probe(
        "attention",
        "float16",
        ((1, 8, 150, 32), (1, 2, 200, 32), (1, 2, 200, 32)),
        {"window": (70, 0), "plan": _PACKED},
        ("wgmma",),
    ),
    "wide keys in persistent blocks": Probe(
        "attention", "float16", _LONG_HEADS, {"causal": True, "plan": _WIDE_KEYS}, ("wgmma",)
    ),
    "mask loaded ahead": Probe("masked attention", "float16", _MASKED, {"plan": _STAGED}, ("wgmma",)),
    "wide heads": Probe("attention", "float16", ((1, 1, 70, 512),) * 3, {"causal": True}),
    "latent cache": Probe("latent attention", "float16", ((1, 40, 1, 576), (1, 1, 150, 576)), {"width": 512}),
    "fp8 cache": Probe("attention to float8", "float16", _HEADS, {}),
    "zero points": Probe("matmul with zero points", "bfloat16", _WEIGHTS, {}),
    "fp8 weights": Probe("matmul by float8 weights", "bfloat16", _WEIGHTS, {}),
    "attention backward": Probe(
        "attention backward", "float16", (_HEADS[0], *_HEADS), {"causal": True, "deterministic": False}
    ),
    "reproducible backward": Probe(
        "attention backward",
        "float16",
        (_HEADS[0], *_HEADS),
        {"window": (70, 0), "deterministic": True},
        ("wgmma",),
    ),
    "split matmul": Probe("matmul", "float16", ((8, 4096), (4096, 32)), {}, ("mma",)),
    "stream-K": _planned(_PERSISTENT._replace(fill=4, stream=True), 136, 136, 648),
    "split and dependent merge": _planned(_PERSISTENT._replace(fill=4), 40, 72, 648),
    "ping-pong": _planned(_PERSISTENT._replace(cluster=2, pingpong=True), 200, 264, 200),
    "pairs side by side": _planned(_PERSISTENT._replace(cluster=2, across=True), 72, 264, 200),
    "transposed plan": _planned(_PERSISTENT._replace(columns=48, transposed=True), 100, 136, 200),
    "transposed TMA store": _planned(_PERSISTENT._replace(columns=80, transposed=True), 100, 136, 200),
    "three consumers": _planned(_PERSISTENT._replace(rows=192, warps=(12, 1)), 200, 136, 200),
    "stores without stmatrix": _planned(_PERSISTENT._replace(stmatrix=False), 136, 136, 200),
    "split and late merge": _planned(_PERSISTENT._replace(fill=4, launch_dependents=False), 40, 72, 648),
    "weights unpacked ahead": Probe(
        "quantized matmul", "bfloat16", _WEIGHTS, {"bits": 4, "plan": _UNPACKING}, ("wgmma",)
    ),
    "pages one block at a time": Probe(
        "paged attention", "float16", _CACHE, {"kv_lengths": [200, 93], "plan": _IN_STEP}, ("wgmma",)
    ),
    "five warps": _planned(MatmulPlan("mma", 16, 80, 128, (1, 5), 4), 9, 168, 648),
    "tile of 80 columns": _planned(_PERSISTENT._replace(columns=80), 40, 168, 200),
    "gathering producer": Probe(
        "conv", "float16", ((1, 8, 19, 17), (24, 8, 3, 3)), {"padding": 1, "plan": _GATHERING}, ("wgmma",)
    ),
    "odd matmul": Probe("matmul", "bfloat16", ((67, 131), (131, 45)), {}, _ALL),
    "bias + GELU": Probe("fused matmul", "float16", (*_PRODUCT, (144,)), {"epilogue": "gelu"}),
    "float32 sums": Probe("matmul to float32", "float16", ((64, 1024), (1024, 64)), {"out_dtype": "float32"}),
    "float32 matmul": Probe("matmul", "float32", ((70, 100), (100, 52)), {}, _SIMT),
    "split sum": Probe("reduce", "float16", ((100_000,),), {"op": "sum", "axis": 0, "keepdims": True}, _SIMT),
    "softmax": Probe("softmax", "float16", ((6, 3000),), {}, _SIMT),
    "sum in a cluster": Probe("reduce", "float16", ((2, 17_000),), {"op": "sum", "axis": 1}, _SIMT),
    "top-k in chunks": Probe("topk", "float16", ((2, 9000),), {"k": 5}, _SIMT),
    "softmax in a cluster": Probe("softmax", "float16", ((2, 20_000),), {}, _SIMT),
    "layer_norm": Probe("layer_norm", "bfloat16", ((6, 3000),), {}, _SIMT),
}
PROBES = {f"{engine} {name}": (engine, probe) for name, probe in _PROBES.items() for engine in probe.engines}
"""Each engine comes first, then each kind of kernel."""


def run(name: str, runner_for: Callable[[str], Runner] = Runner) -> Fixture:
    """Run a probe on the device, or in the simulator if there is none, and check it against float64."""
    engine, (op, dtype, shapes, options, _) = PROBES[name]
    runner, kind, out_dtype = runner_for(engine), KINDS[op], options.get("out_dtype", dtype)
    if runner.simulated and engine == "mma" and "float8" in dtype:
        runner = Runner(engine, "sm_89", simulate=True)
    inputs = kind.inputs(shapes, dtype)
    meaning = {key: value for key, value in options.items() if key != "plan"}
    exact, plain = (kind.reference(*inputs, each, **meaning) for each in (np.float64, out_dtype))
    arch = tensor_cores_of(runner)
    if kind.on_tensor_cores and arch:
        plain = kind.on_tensor_cores(*inputs, arch)
    result = np.full(exact.shape, np.nan if "float" in out_dtype else -1, out_dtype)
    kind.call(runner, *inputs, **options, out=result)
    assert_close(result, exact, plain, sizes_of_exponentials(exact, dtype) if op == "softmax" else None)
    plain_error = float(np.abs(plain.astype(np.float64) - exact).max())
    place, found = (engine, runner.arch, str(runner)), (plain_error, result.shape, _sample(result))
    return Fixture(op, dtype, shapes, options, *place, _checksum(inputs), *found)


def replay(fixture: Fixture) -> float:
    """Hold the simulator to the device's result. Their difference is in last places of the largest value."""
    kind, options, saved = KINDS[fixture.op], dict(fixture.options), fixture.sample
    inputs = kind.inputs(fixture.shapes, fixture.dtype)
    assert _checksum(inputs) == fixture.checksum, "the seeds no longer give the inputs that the device had"
    if "plan" in options:
        options["plan"] = kind.plan(*(tuple(x) if isinstance(x, list) else x for x in options["plan"]))
    out = np.zeros(fixture.result_shape, saved.dtype)
    kind.call(Runner(fixture.engine, fixture.arch, simulate=True), *inputs, **options, out=out)
    result, expected = _sample(out), saved.astype(np.float64)
    assert_close(result, expected, expected + fixture.plain_error)
    if saved.dtype.kind == "i":
        return 0.0
    last_place = float(ml_dtypes.finfo(saved.dtype).eps) * 2 ** np.floor(np.log2(np.abs(expected).max()))
    return float(np.abs(result.astype(np.float64) - expected).max() / last_place)


def _checksum(arrays: Sequence[Array]) -> int:
    return zlib.crc32(b"".join(each.tobytes() for each in arrays))


def _sample(result: Array) -> Array:
    """A prime stride meets every row and column of a tile."""
    return result.flatten()[:: 1 if result.size <= _WHOLE_RESULT else 17]


def save(path: Path, fixtures: dict[str, Fixture]) -> None:
    """NumPy's files know no bfloat16, so the samples are stored as their bits."""
    index = {name: {**each._asdict(), "sample": each.sample.dtype.name} for name, each in fixtures.items()}
    bits: dict[str, Any] = {name: x.sample.view(f"u{x.sample.itemsize}") for name, x in fixtures.items()}
    np.savez_compressed(path, index=json.dumps({"format": FORMAT, "fixtures": index}), **bits)


def load(path: Path) -> dict[str, Fixture]:
    with np.load(path) as file:
        return {
            name: Fixture(**{**fields, "sample": file[name].view(fields["sample"])})
            for name, fields in json.loads(str(file["index"]))["fixtures"].items()
        }


def for_this_machine(simulate: bool) -> list[str]:
    """The probes whose engine the GPU has, for their dtype."""
    return [name for name, each in PROBES.items() if simulate or _is_served(*each)]


def _is_served(engine: str, probe: Probe) -> bool:
    runner = Runner(engine)
    try:
        engine_for(engine, runner.target, probe.dtype, probe.options.get("precision", "full"))
    except Unsupported:
        return False
    return runner.on_gpu


if __name__ == "__main__":
    for each in sys.argv[1:]:
        run(each)
