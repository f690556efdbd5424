"""`load`, for either kind of thing that TVM builds."""

from typing import Any

from .context import Blocks
from .executable import LoadedExecutable, is_relax
from .module import LoadedModule


def load(module: Any, *, ptx: str | None = None, blocks: Blocks | None = None) -> LoadedModule:
    """Make what `tvm.build` or `tvm.compile` gave callable on NumPy arrays, without a GPU.

    `ptx` replaces the module's own, which is `load(module).ptx`. `blocks` chooses the blocks that run.
    """
    kind = LoadedExecutable if is_relax(module) else LoadedModule
    return kind(module, ptx, blocks)
