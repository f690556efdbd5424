"""Where a call runs, and the target that its kernels are built for."""

import json
import os
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import tvm

from tvm_tile import sim
from tvm_tile.dlpack import CPU, CUDA, Device
from tvm_tile.engines import ENGINES, Unsupported
from tvm_tile.schedules.common.devices import EXACT_ARCH
from tvm_tile.toolchain.driver import gpu_arch, why_no_gpu


@dataclass(frozen=True)
class Target:
    description: str
    """The target, as JSON."""
    simulated: bool = False

    @cached_property
    def tvm(self) -> Any:
        return tvm.target.Target(json.loads(self.description))

    @cached_property
    def is_gpu(self) -> bool:
        return bool(self.tvm.kind.name == "cuda")


@cache
def host() -> Target:
    """This machine's CPU, with the features that it has. A virtual one may lack some of its model's."""
    if older := os.environ.get("TVM_TILE_MCPU"):
        return cpu("TVM_TILE_MCPU", older)
    name = tvm.get_global_func("target.llvm_get_system_cpu")()
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    flags = sorted(("+" if has.value else "-") + str(feature) for feature, has in features.items())
    return Target(json.dumps({"kind": "llvm", "mcpu": str(name), "mattr": flags}))


def cpu(setting: str, name: str) -> Target:
    """The CPU that a user has named in `setting`."""
    if name not in tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target("llvm")):
        raise ValueError(f"{setting} must be LLVM's name for a CPU, such as 'haswell', not {name!r}")
    return Target(json.dumps({"kind": "llvm", "mcpu": name}))


@cache
def cuda(arch: str, simulated: bool = False) -> Target:
    description: dict[str, Any] = {"kind": "cuda", "arch": arch, "keys": ["cuda", "gpu", EXACT_ARCH]}
    if simulated:  # Optimising the host code would take longer than all of its runs.
        description["host"] = {"kind": "llvm", "opt-level": 0}
    return Target(json.dumps(description), simulated)


def show(device: Device) -> str:
    return "the host" if device[0] == CPU else str(tvm.device(*device))


def target_for(name: str, device: Device, engine: Any) -> Target:
    """Where a call runs whose first array, `name`, is on `device`."""
    if device[0] == CUDA:
        arch = gpu_arch(device[1])
        if arch is None:
            reason = why_no_gpu(device[1]) or "CUDA shows this process no such GPU"
            raise RuntimeError(f"{name} is on {show(device)}, but {reason}")
        return cuda(arch)
    if device[0] != CPU:
        raise ValueError(f"{name} must be on the host or a CUDA device, not on {show(device)}")
    simulation = sim.current()
    if simulation is not None and engine != "cpu":
        return cuda(simulation.arch, simulated=True)
    if engine != "cpu" and engine in list(ENGINES):
        raise Unsupported(
            f"engine {engine!r} runs on a GPU, and {name} is on the host: "
            "move the arrays to a GPU, or call inside `with tt.simulate(arch):`"
        )
    return host()
