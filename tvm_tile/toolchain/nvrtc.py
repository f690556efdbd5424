"""Compile CUDA source as TVM does, with the NVRTC and headers of NVIDIA's PyPI wheels."""

import ctypes
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from tvm_tile.process import undisturbed

from .archs import OLDEST, capability
from .headers import leading_includes, precompile_options, without_needless_includes
from .options import compile_options
from .wheels import wheel_path

# What nvcc provides and NVRTC does not. TVM puts the same declarations before a module's source.
_PREAMBLE = (
    "".join(f"using cuda::std::{u}int{bits}_t;\n" for u in ("u", "") for bits in (8, 16, 32, 64))
    + "#define __asm__ asm\n#define __volatile__ volatile\n"
    + "#define INFINITY (::cuda::std::numeric_limits<float>::infinity())\n"
)
_TENSOR_MAP = (
    "struct alignas(64) CUtensorMap_st { unsigned long long opaque[16]; };\n"
    "typedef struct CUtensorMap_st CUtensorMap;\n"
)


class CompileError(RuntimeError):
    """NVRTC or ptxas refused the source. The message holds their log."""


@dataclass(frozen=True)
class Compiled:
    """One CUDA source, compiled for one architecture."""

    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    log: str
    """Warnings, and what ptxas says of each kernel's registers and memory."""


def compile_cuda(source: str, arch: str) -> Compiled:
    """Compile `source` for `arch`, such as "sm_80" or "sm_90a". Results are kept in memory."""
    if not isinstance(source, str):
        raise TypeError(f"source must be CUDA C++ text, not {type(source).__name__}")
    if capability(arch) < capability(OLDEST):
        raise ValueError(f"CUDA 13 cannot compile for {arch}: name a later arch in the target, such as sm_80")
    with undisturbed():
        return _compile(source, arch, compile_options(source))


def compiler_path() -> Path:
    return wheel_path("nvidia-cuda-nvrtc", "lib/libnvrtc.so.13")


@cache
def _library() -> ctypes.CDLL:
    # NVIDIA's Python bindings would do, but each release of PyTorch pins its own version of them.
    for builtins in compiler_path().parent.glob("libnvrtc-builtins.so.13.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens this by name, and does not look beside itself.
    library = ctypes.CDLL(str(compiler_path()))
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


@lru_cache(maxsize=256)
def _compile(source: str, arch: str, options: tuple[str, ...]) -> Compiled:
    body = without_needless_includes(source)
    includes = leading_includes(body)
    text = f"{includes}{_PREAMBLE}{_TENSOR_MAP if 'CUtensorMap' in source else ''}#line 1\n{body}"
    # Beside a driver NVRTC would start CUDA to reach its cache, and a hit there has no log from ptxas.
    options = (f"--gpu-architecture={arch}", "--no-cache", *options)
    flags = [flag.encode() for flag in (*options, *precompile_options((includes, options)))]
    nvrtc, program = _library(), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"tvm_kernels.cu", 0, None, None)

    def read(what: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, data)
        return data.raw

    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        log = read("ProgramLog").decode().rstrip("\0")
        if status:
            name = nvrtc.nvrtcGetErrorString(status).decode()
            raise CompileError(f"NVRTC could not compile for {arch} ({name}):\n{log}")
        return Compiled(read("PTX").decode().rstrip("\0"), read("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
