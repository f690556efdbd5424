"""This machine's GPUs: load TVM's CUDA runtime, and say which cards can be served."""

import ctypes
from contextlib import suppress
from functools import cache
from pathlib import Path

import tvm

from .archs import LIMITS, OLDEST, capability
from .wheels import wheel_path

DRIVER = "libcuda.so.1"
OLDEST_DRIVER = 13000
"""CUDA 13.0, as the driver numbers it."""


def load_runtime() -> None:
    """`import tvm` tries its CUDA runtime once, and gives up if libcudart is not on the loader's path."""
    if "tvm_runtime_cuda" in tvm.base._LOADED_LIBS:
        return
    with suppress(OSError):  # Without a driver, modules still build, and hold only their source.
        _load_runtime()


def _load_runtime() -> None:
    folder = Path(tvm.base._LOADED_LIBS["tvm_runtime"]._name).resolve().parent
    ctypes.CDLL(DRIVER)
    ctypes.CDLL(str(wheel_path("nvidia-cuda-runtime", "lib/libcudart.so.13")))
    tvm.base._LOADED_LIBS["tvm_runtime_cuda"] = ctypes.CDLL(str(folder / "libtvm_runtime_cuda.so"))


def driver_version() -> int:
    """The latest CUDA that the driver supports, such as 13000, or 0 if there is no driver."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL(DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value


def arch_of(device: tvm.runtime.Device) -> str:
    """The architecture that makes the most of a GPU, which may be a remote one."""
    arch = "sm_" + str(device.compute_version).replace(".", "")
    return "sm_90a" if arch == "sm_90" else arch


@cache
def gpu_arch(index: int = 0) -> str | None:
    """The architecture to build for on one of this machine's GPUs, or None if it cannot be served."""
    device = tvm.cuda(index)
    return arch_of(device) if device.exist and f"sm_{capability(arch_of(device))}" in LIMITS else None


def why_no_gpu(index: int = 0) -> str | None:
    """What is needed, if the machine has a driver or a card that cannot be served."""
    version, device = driver_version(), tvm.cuda(index)
    if version == 0 or gpu_arch(index):
        return None
    if version < OLDEST_DRIVER:
        return (
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, "
            "and CUDA 13 is needed: install driver 580 or later"
        )
    if device.exist:
        is_old = capability(arch_of(device)) < capability(OLDEST)
        needed = f"{OLDEST} (a T4) or later" if is_old else f"one of {', '.join(LIMITS)}"
        return f"{device} ({device.device_name}) is {arch_of(device)}, and {needed} is needed"
    if "tvm_runtime_cuda" not in tvm.base._LOADED_LIBS:
        try:
            _load_runtime()
        except OSError as error:
            return f"TVM's CUDA runtime does not load: {error}"
    return None
