"""Write a module as a shared library that needs only TVM's runtime."""

import os
import struct
from pathlib import Path
from typing import Any

import tvm

from tvm_tile.toolchain import compile_cuda, cuda_arch
from tvm_tile.toolchain.fatbin import MAGIC, fatbin
from tvm_tile.toolchain.modules import cuda_module

from .cache.objects import require_room


def export_library(module: Any, path: str | os.PathLike[str]) -> None:
    """`module.export_library(path)`, with any CUDA kernels compiled for the module's architecture.

    On a machine without a GPU driver, TVM would store their source, to be compiled where it is loaded.
    """
    require_room()
    module.export_library(os.fspath(path), fpack_imports=_pack_imports)


def _pack_imports(module: Any, is_system_lib: bool, prefix: str, folder: str) -> str:
    packed = tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).numpy().tobytes()[8:]
    # A module is packed as its kind and its bytes. A CUDA module's bytes are a format, signatures and code.
    head, kind, rest = packed.partition(_sized(b"cuda"))
    # One that was loaded from a file has no source, and holds machine code already.
    if _holds_cuda(module) and (source := str(cuda_module(module).inspect_source("cuda"))):
        content, end = _unsized(rest)
        form, start = _unsized(content)
        code = content.index(source.encode() if form == b"cuda" else MAGIC, start)
        signatures, arch = content[start : code - 8], cuda_arch(module)
        image = fatbin(compile_cuda(source, arch), arch)
        packed = head + kind + _sized(_sized(b"cubin") + signatures + _sized(image)) + rest[end:]
    file = Path(folder, "imports.c")
    values = ",".join(map(str, _sized(packed)))
    linkage = '#ifdef __cplusplus\nextern "C"\n#endif\n'
    file.write_text(f"{linkage}const unsigned char {prefix}__tvm_ffi__library_bin[] = {{{values}}};\n")
    return str(file)


def _holds_cuda(module: Any) -> bool:
    return module.kind == "cuda" or any(map(_holds_cuda, module.imports))


def _sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def _unsized(data: bytes) -> tuple[bytes, int]:
    """The first value in `data`, and where it ends."""
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], end
