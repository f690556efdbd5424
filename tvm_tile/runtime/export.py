"""Write a module as a shared library that needs only TVM's runtime."""

import os
from pathlib import Path
from typing import Any

from tvm.support import cc

from tvm_tile.toolchain import compile_cuda, cuda_arch, cuda_source
from tvm_tile.toolchain.fatbin import fatbin
from tvm_tile.toolchain.modules import has_cuda_source
from tvm_tile.toolchain.serialised import PackedImports

from .cache.objects import require_room


def require_linker() -> None:
    if cc.get_cc() is None:
        raise OSError("a C++ compiler links the library, and none was found: install g++, or set CXX")


def export_library(module: Any, path: str | os.PathLike[str]) -> None:
    """`module.export_library(path)`, with any CUDA kernels compiled for the module's architecture.

    On a machine without a GPU driver, TVM would store their source, to be compiled where it is loaded.
    """
    require_linker()
    require_room()
    pack = _pack_machine_code if has_cuda_source(module) else None
    module.export_library(os.fspath(path), fpack_imports=pack)


def _pack_machine_code(module: Any, is_system_lib: bool, prefix: str, folder: str) -> str:
    """Write the file that links in the module's imports. With a model's weights, C source is too slow."""
    arch = cuda_arch(module)
    image = fatbin(compile_cuda(cuda_source(module), arch), arch)
    data, file = Path(folder, "imports.bin"), Path(folder, "imports.s")
    data.write_bytes(bytes(PackedImports.of(module).with_machine_code(image)))
    symbol, quoted = f"{prefix}__tvm_ffi__library_bin", "".join(f"\\{byte:03o}" for byte in bytes(data))
    file.write_text(
        f'.section .rodata\n.globl {symbol}\n.balign 8\n{symbol}:\n.incbin "{quoted}"\n'
        '.section .note.GNU-stack, "", %progbits\n'
    )
    return str(file)
