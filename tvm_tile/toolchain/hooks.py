"""Let TVM compile and launch CUDA kernels with NVIDIA's PyPI wheels in place of a system toolkit."""

import importlib
import os
from contextlib import nullcontext
from typing import Any

import tvm
from tvm.support import nvcc

from tvm_tile.process import undisturbed

from .driver import gpu_arch
from .fatbin import fatbin
from .launch_sizes import find_launch_sizes
from .modules import note_build
from .nvrtc import compile_cuda

HAS_TILES = "tt.has_tiles"
"""An attribute of the functions, on the host and on the device, that are lowered from tile kernels."""


def _has_tiles(mod: Any) -> bool:
    return any(HAS_TILES in function.attrs for function in mod.functions.values())


def replace_cuda_compiler() -> None:
    previous = tvm.get_global_func("tvm_callback_cuda_compile")

    def compile_kernels(source: str) -> Any:
        # nvcc and NVSHMEM both need a system toolkit.
        if os.environ.get("TVM_CUDA_COMPILE_MODE", "nvrtc").lower() != "nvrtc" or "<nvshmem" in source:
            return previous(source)
        # TVM's own choice: the target in scope, else the GPU.
        arch = "sm_" + nvcc.get_target_compute_version().replace(".", "")
        return bytearray(fatbin(compile_cuda(str(source), arch), arch))

    tvm.register_global_func("tvm_callback_cuda_compile", compile_kernels, override=True)


def wrap_code_generator() -> None:
    """Wrap the last step of every build, the only one that sees the target, the host code and the result."""
    build = importlib.import_module("tvm.tirx.build")  # As an attribute, the name means the function.
    previous = build.tir_to_runtime

    def generate(host_mod: Any, device_mod_dict: dict[Any, Any], target_host: Any) -> Any:
        others = {target: mod for target, mod in device_mod_dict.items() if target.kind.name != "cuda"}
        with undisturbed() if _has_tiles(host_mod) else nullcontext():
            module = previous(host_mod, others, target_host)
            for target, kernels in device_mod_dict.items():
                if target.kind.name == "cuda" and len(kernels.functions):
                    with _target_scope(kernels, target):
                        device = build.codegen_build(kernels, target)
                    note_build(device, str(target.arch), find_launch_sizes(host_mod, kernels))
                    module.import_module(device)
        return module

    vars(build)["tir_to_runtime"] = generate


def _target_scope(kernels: Any, target: Any) -> Any:
    """Beside a driver, TVM compiles as it generates code: for the target in scope, and else for GPU 0."""
    # Other programs' kernels are left to that habit, unless there is no GPU for it to work on.
    return target if _has_tiles(kernels) or gpu_arch() is None else nullcontext()
