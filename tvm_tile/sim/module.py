"""Modules that TVM built for CUDA, as functions of NumPy arrays."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

import tvm

from tvm_tile.process import undisturbed
from tvm_tile.toolchain.modules import cuda_arch, cuda_source
from tvm_tile.toolchain.nvrtc import compile_cuda

from .context import Blocks
from .host import HostCode, Request
from .launch import Dim3, Launch
from .memory.arrays import Arrays
from .ptx_kernel import blocks_in_force, decoded, dim3, pack

# TVM's modules hash by identity. Compiling the host code again would cost more than a small launch.
_host_code = lru_cache(maxsize=64)(HostCode)


class LoadedModule:
    """Call it as the module itself, or pick a function with `loaded["name"]`."""

    def __init__(self, module: Any, ptx: str | None, blocks: Blocks | None) -> None:
        self._source = cuda_source(module)
        self.arch = cuda_arch(module)
        with undisturbed():
            self._host = _host_code(module.mod if isinstance(module, tvm.runtime.Executable) else module)
        self._ptx = ptx
        self._blocks = blocks
        self.launches: list[Launch] = []

    @cached_property
    def ptx(self) -> str:
        return compile_cuda(self._source, self.arch).ptx if self._ptx is None else self._ptx

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in (*self._host.functions, self._host.entry):
            raise KeyError(f"the module has no function {name!r}; it has {self._host.functions}")
        return partial(self._call, name)

    def __call__(self, *arguments: Any) -> Any:
        if self._host.entry is None:
            raise TypeError(f"the module has no entry function: pick one of {self._host.functions} by name")
        self._call(self._host.entry, *arguments)

    def _call(self, function: str, *arguments: Any) -> None:
        arrays, blocks = Arrays(), blocks_in_force(self._blocks)
        # Blocks that are left out write nothing, so a later kernel cannot be blamed for reading it.
        with undisturbed():
            requests = self._host.call(function, arguments, arrays, check_workspace=blocks is None)
        for request in requests:
            kernel = decoded(self.ptx, request.kernel)
            values = zip(request.arguments, kernel.entry.parameters, strict=True)
            packed = [pack(parameter.name, value, parameter, arrays) for value, parameter in values]
            has_cluster = any(tag.startswith("clusterCtaIdx") for tag in request.sizes)
            cluster = _extents(request, "clusterCtaIdx") if has_cluster else None
            shape = _extents(request, "blockIdx"), _extents(request, "threadIdx"), cluster
            shared = request.sizes.get("tirx.use_dyn_shared_memory", 0)
            self.launches.append(kernel.launch(arrays, packed, shape, shared, blocks, request.is_dependent))


def _extents(request: Request, tag: str) -> Dim3:
    # TVM's runtime turns an extent of 0 into 1, so a kernel runs even on empty arrays.
    return dim3(tag, [request.sizes.get(f"{tag}.{axis}") or 1 for axis in "xyz"])
