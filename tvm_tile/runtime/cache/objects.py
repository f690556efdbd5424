"""A built module as object files, which load again without a linker."""

import marshal
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import tvm_ffi_orcjit

_ROOM = 2**25
"""More bytes than a module's object files take."""
_kept: list[Any] = []


def require_room() -> None:
    """Raise OSError if temporary files cannot be written. When LLVM finds that out, it ends the process."""
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(file.fileno(), 0, _ROOM)


def save(module: Any) -> bytes:
    """The machine code of the host function, and of any CUDA kernels."""
    require_room()
    objects = module.export_library("", fcompile=lambda _, paths: [Path(each).read_bytes() for each in paths])
    return marshal.dumps(objects)


def load(data: bytes) -> Any:
    # Kernels use no C++ runtime, so there is no compiler to ask where that is.
    return _session().load_module(marshal.loads(data), cxx=os.devnull)


def keep(module: Any) -> Any:
    """Never unload a module, since a captured CUDA graph may launch its kernels at any time."""
    _kept.append(module)
    return module


@cache
def load_for_good(data: bytes) -> Any:
    """`load`, for a module to `keep`. Equal bytes give the same module."""
    return load(data)


@cache
def _session() -> Any:
    return tvm_ffi_orcjit.ExecutionSession(orc_rt=None)
