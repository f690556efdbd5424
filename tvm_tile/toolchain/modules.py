"""Read the CUDA source and architecture of a module that TVM built.

TVM keeps the architecture nowhere in a module, and the launch sizes only as machine code, so
`hooks` notes both as each module is built.
"""

import re
from typing import Any

import tvm

from .launch_sizes import LaunchSizes

# Keyed by the module's address and source: Python's wrapper of a module is made anew on each access.
_builds: dict[tuple[int, int], tuple[str, dict[str, LaunchSizes]]] = {}


def imported_modules(module: Any) -> list[Any]:
    """What `tvm.build` or `tvm.compile` returned, and all that it imports, directly or not."""
    if isinstance(module, tvm.runtime.Executable):
        module = module.mod
    if not isinstance(module, tvm.runtime.Module):
        raise TypeError(f"module must come from tvm.build or tvm.compile, not be a {type(module).__name__}")
    return [module, *(each for child in module.imports for each in imported_modules(child))]


def has_cuda_source(module: Any) -> bool:
    """False also for a module that was loaded from a file, which holds only machine code."""
    return any(each.kind == "cuda" and each.inspect_source("cuda") for each in imported_modules(module))


def cuda_module(module: Any) -> Any:
    """The CUDA device module in what `tvm.build` or `tvm.compile` returned."""
    modules = imported_modules(module)
    found = [each for each in modules if each.kind == "cuda"]
    if not found:
        raise ValueError(
            f"this {modules[0].kind!r} module holds no CUDA kernel: "
            "build it with target={'kind': 'cuda', 'arch': 'sm_80'} or another CUDA target"
        )
    if len(found) > 1:
        raise ValueError(f"this module holds kernels for {len(found)} CUDA targets: pass one of its imports")
    return found[0]


def cuda_source(module: Any) -> str:
    """The CUDA C++ source of the module's kernels."""
    source = str(cuda_module(module).inspect_source("cuda"))
    if not source:
        raise ValueError("this module has no CUDA source, which TVM drops on saving: build the module again")
    return source


def cuda_arch(module: Any) -> str:
    """The architecture that the module was built for, such as "sm_80".

    For a module that was built before `tvm_tile` was imported, this is the lowest architecture
    from sm_80 on that has the instructions in its source.
    """
    build = _builds.get(_identity(module))
    return build[0] if build else _lowest_arch(cuda_source(module))


def cuda_launch_sizes(module: Any) -> dict[str, LaunchSizes]:
    """Each kernel's launch sizes, by name. Empty unless the module was built with `tvm_tile` imported."""
    build = _builds.get(_identity(module))
    return dict(build[1]) if build else {}


def note_build(module: Any, arch: str, launches: dict[str, LaunchSizes]) -> None:
    """Remember what `cuda_arch` and `cuda_launch_sizes` give for this module."""
    _builds[_identity(module)] = arch, launches


def _identity(module: Any) -> tuple[int, int]:
    return cuda_module(module).__chandle__(), hash(cuda_source(module))


def _lowest_arch(source: str) -> str:
    for arch, instructions in (
        ("sm_100a", r"tcgen05\."),
        ("sm_90a", r"wgmma\.|setmaxnreg\."),
        ("sm_90", r"cp\.async\.bulk|stmatrix\.|barrier\.cluster|\.expect_tx|mbarrier\.try_wait|elect\.sync"),
        ("sm_89", r"mma\.sync\S*\.e[45]m[23]"),
    ):
        if re.search(instructions, source):
            return arch
    return "sm_80"
