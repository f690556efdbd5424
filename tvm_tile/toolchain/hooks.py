"""Let TVM compile and launch CUDA kernels with NVIDIA's PyPI wheels in place of a system toolkit."""

import importlib
import os
from contextlib import nullcontext
from functools import cache
from typing import Any

import tvm
from tvm.support import nvcc

from tvm_tile.process import undisturbed

from .driver import gpu_arch, load_runtime
from .fatbin import fatbin
from .launches import find_launches
from .modules import note_build
from .nvrtc import compile_cuda

HAS_TILES = "tt.has_tiles"
"""An attribute of the functions, on the host and on the device, that are lowered from tile kernels."""


@cache
def install() -> None:
    """Hook the wheels' NVRTC and CUDA runtime into TVM. Calling it again does nothing."""
    load_runtime()
    _hook_compiler()
    _hook_code_generator()
    _hook_target_scope()


def _has_tiles(mod: Any) -> bool:
    return any(HAS_TILES in function.attrs for function in mod.functions.values())


def _hook_compiler() -> None:
    previous = tvm.get_global_func("tvm_callback_cuda_compile")

    def compile_kernels(source: str) -> Any:
        # nvcc and NVSHMEM both need a system toolkit.
        if os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() != "nvrtc" or "<nvshmem" in source:
            return previous(source)
        # TVM's own choice: the target in scope, else the GPU.
        arch = "sm_" + nvcc.get_target_compute_version().replace(".", "")
        return bytearray(fatbin(compile_cuda(str(source), arch), arch))

    tvm.register_global_func("tvm_callback_cuda_compile", compile_kernels, override=True)


def _hook_code_generator() -> None:
    # The last step of every build, and the only one that sees the target, the host code and the result.
    steps = vars(importlib.import_module("tvm.tirx.build"))
    previous = steps["tir_to_runtime"]

    def generate(host_mod: Any, device_mod_dict: dict[Any, Any], target_host: Any) -> Any:
        with undisturbed() if _has_tiles(host_mod) else nullcontext():
            module = previous(host_mod, device_mod_dict, target_host)
        generated = [(target, mod) for target, mod in device_mod_dict.items() if len(mod.functions)]
        for (target, functions), device in zip(generated, module.imports, strict=False):
            if device.kind == "cuda":
                note_build(device, str(target.arch), find_launches(host_mod, functions))
        return module

    steps["tir_to_runtime"] = generate


def _hook_target_scope() -> None:
    """Beside a driver, TVM compiles as it generates code, for GPU 0 whatever the target says."""
    steps = vars(importlib.import_module("tvm.tirx.build"))
    previous = steps["codegen_build"]

    def generate(mod: Any, target: Any) -> Any:
        # Other programs' kernels are left to that habit, unless there is no GPU for it to work on.
        is_named = target.kind.name == "cuda" and (_has_tiles(mod) or gpu_arch() is None)
        with target if is_named else nullcontext():
            return previous(mod, target)

    steps["codegen_build"] = generate
