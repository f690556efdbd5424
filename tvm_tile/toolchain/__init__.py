"""The CUDA tools that need no GPU: NVRTC, the disassembler and each architecture's limits."""

from .modules import cuda_arch, cuda_source
from .nvrtc import Compiled, CompileError, compile_cuda
from .sass import disassemble

__all__ = ["CompileError", "Compiled", "compile_cuda", "cuda_arch", "cuda_source", "disassemble"]
