"""What workers do for the tuner: compile a function, and check and time a call on a device.

A device on this machine is reached through an RPC session too, so there is one way to run.
"""

import statistics
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import rpc

from tvm_tile.runtime import export_library
from tvm_tile.runtime.arrays.pointers import byte_span
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.tuned import Device
from tvm_tile.toolchain.driver import arch_of

_LARGER_THAN_L2 = 2**28
_REPEATS = 15

_inputs: dict[tuple[Path, View], Any] = {}
"""The inputs of the call being tuned, on the device."""


class Remote(NamedTuple):
    host: str
    port: int
    key: str


class Site(NamedTuple):
    remote: Remote | None
    gpu: int | None
    """The GPU's index, or None for the CPU."""


class Step(NamedTuple):
    library: Path
    arguments: tuple[View | float, ...]

    @property
    def views(self) -> list[View]:
        return [each for each in self.arguments if isinstance(each, View)]


class Call(NamedTuple):
    """The launches of one array call. `folder` holds the inputs' bytes and the expected results."""

    site: Site
    folder: Path
    inputs: dict[str, View]
    written: dict[str, View]
    steps: tuple[Step, ...]


def build(function: str, target: str, library: Path) -> None:
    export_library(tvm.tirx.build(tvm.ir.load_json(function), target=target), library)


def describe_gpu(remote: Remote | None, index: int) -> Device | None:
    session = _session(remote)
    try:
        session.get_function("device_api.cuda")
    except AttributeError:  # Without CUDA's runtime, asking a session whether a GPU exists is an error.
        return None
    gpu = session.cuda(index)
    if not gpu.exist:
        return None
    return Device(str(gpu.device_name), arch_of(gpu), int(gpu.multi_processor_count))


def input_file(call: Call, name: str) -> Path:
    return call.folder / f"input{list(call.inputs).index(name)}"


def measure(call: Call) -> float:
    """The seconds that the call takes, once its results are known to equal the first that were measured."""
    remote, gpu = call.site
    device = _session(remote).cpu() if gpu is None else _session(remote).cuda(gpu)
    # These bytes are NaN in every float type, so an element that is never written shows.
    memory = {name: np.full(np.ptp(byte_span(view)), 0xFF, np.uint8) for name, view in call.written.items()}
    for name in call.written.keys() & call.inputs.keys():
        memory[name] = np.fromfile(input_file(call, name), np.uint8)

    def written(view: View) -> NDArray[Any]:
        return _array(memory[view.source], call.written[view.source], view)

    def tensor(view: View | float) -> Any:
        if not isinstance(view, View):
            return view
        if view.source in call.written:
            return _send(written(view), device)
        key = input_file(call, view.source), view
        if key not in _inputs:
            _inputs[key] = _send(
                _array(np.fromfile(key[0], np.uint8), call.inputs[view.source], view), device
            )
        return _inputs[key]

    if any(file.parent != call.folder for file, _ in _inputs):
        _inputs.clear()
    runs = []
    for step in call.steps:
        module, tensors = _load(remote, step.library), list(map(tensor, step.arguments))
        module["main"](*tensors)
        for view, each in zip(step.arguments, tensors, strict=True):
            if isinstance(view, View) and view.source in call.written:
                written(view)[...] = each.numpy()
        runs.append((module, tensors))

    for n, (name, whole) in enumerate(call.written.items()):
        # What a second launch reads is a temporary, whose contents may depend on the plan.
        if sum(any(view.source == name for view in step.views) for step in call.steps) == 1:
            _check(name, written(whole), call.folder / f"expected{n}")

    timing = {"min_repeat_ms": 5} if gpu is None else {"cache_flush_bytes": _LARGER_THAN_L2}
    return sum(
        statistics.median(module.time_evaluator("main", device, 1, _REPEATS, **timing)(*tensors).results)
        for module, tensors in runs
    )


def agrees(result: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Whether two plans' results differ by no more than rounding and the order of their sums explain."""
    if result.tobytes() == expected.tobytes():
        return True
    if "float" not in result.dtype.name:
        return False
    eps = float(ml_dtypes.finfo(result.dtype).eps)
    got, wanted = (
        each.astype(np.float64 if each.itemsize == 8 else np.float32) for each in (result, expected)
    )
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return False
    # Narrow results were summed in float32 and rounded once. Wide ones carry the error of the whole sum.
    allowed = (2 * eps if result.itemsize < 4 else eps**0.5) * np.abs(wanted[finite]).max(initial=0)
    return bool(np.all(np.abs(got[finite] - wanted[finite]) <= allowed))


def _check(name: str, result: NDArray[Any], file: Path) -> None:
    if not file.exists():
        if "float" in result.dtype.name and not np.any(np.isfinite(result) & (result != 0)):
            raise ValueError(f"{name} holds only zeros and NaN, which check nothing: tune on random arrays")
        file.write_bytes(result.tobytes())
    elif not agrees(result, np.fromfile(file, result.dtype).reshape(result.shape)):
        raise ValueError(f"its {name} differs from the default plan's")


@cache
def _session(remote: Remote | None) -> Any:
    return rpc.LocalSession() if remote is None else rpc.connect(*remote)


@cache
def _load(remote: Remote | None, library: Path) -> Any:
    _session(remote).upload(str(library))
    return _session(remote).load_module(library.name)


def _send(array: NDArray[Any], device: Any) -> Any:
    # RPC carries only dense tensors. The kernel takes any strides, so it is the same kernel.
    return tvm.runtime.tensor(np.require(array, requirements="C"), device)


def _array(memory: NDArray[np.uint8], whole: View, view: View) -> NDArray[Any]:
    """`view` of an array whose bytes, from its lowest to its highest, are `memory`."""
    strides = [stride * view.itemsize for stride in view.strides]
    return np.ndarray(view.shape, np.dtype(view.dtype), memory, -byte_span(whole)[0], strides)
