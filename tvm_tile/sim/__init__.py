"""A PTX simulator that runs CUDA kernels on NumPy arrays, and checks them as they run."""

from .context import Blocks, Simulation, current, simulate
from .errors import KernelError
from .launch import Launch
from .loading import load
from .module import LoadedModule
from .ptx_kernel import launch_ptx
from .tensor_map import TensorMap

__all__ = [
    "Blocks",
    "KernelError",
    "Launch",
    "LoadedModule",
    "Simulation",
    "TensorMap",
    "current",
    "launch_ptx",
    "load",
    "simulate",
]
