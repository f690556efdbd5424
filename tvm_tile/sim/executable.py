"""Relax executables that TVM built for CUDA, as functions of NumPy arrays.

TVM's own virtual machine runs on the CPU's memory. Its instrument takes each call of a function that needs
the GPU, and makes it in the simulator.
"""

import ctypes
import tempfile
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.runtime.vm import VMInstrumentReturnKind

from tvm_tile.toolchain.modules import imported_modules

from .context import Blocks
from .errors import KernelError
from .module import LoadedModule
from .scalar_types import Array

_NEEDS_A_GPU = ("vm.builtin.to_device", "vm.builtin.cuda_graph.")
_UNWRITTEN = 0xFF
"""Each byte of a new tensor. As any float it is NaN, so a result that no kernel wrote shows."""


def is_relax(module: Any) -> bool:
    return bool(imported_modules(module)[0].kind == "relax.VMExecutable")


class LoadedExecutable(LoadedModule):
    """`loaded["main"](*arrays)` returns what the Relax function does, with NumPy arrays for its tensors."""

    def __init__(self, executable: Any, ptx: str | None, blocks: Blocks | None) -> None:
        modules = imported_modules(executable)
        hosts = [each for each in modules if any(child.kind == "cuda" for child in each.imports)]
        super().__init__(hosts[0] if hosts else executable, ptx, blocks)  # With none, this says so.
        if any(name.startswith("__vmtir__") for name in self._host.functions):
            raise ValueError("the simulator runs Relax's bytecode: build without exec_mode='compiled'")
        # The machine would ask a CUDA module for its builtins, which fails without a driver.
        self._executable = _without_imports(modules[0])
        self._executable.import_module(self._host.module)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name in self._host.functions or not self._executable["has_function"](name):
            raise KeyError(f"the executable has no Relax function {name!r}")
        return partial(self._run, name)

    def __call__(self, *arguments: Any) -> Any:
        return self["main"](*arguments)

    def _run(self, name: str, *arguments: Any) -> Any:
        errors: list[BaseException] = []

        def instrument(_: Any, callee: str, is_before: bool, result: Any, *values: Any) -> int:
            try:
                return self._intercept(callee, is_before, result, values)
            except BaseException as error:
                errors.append(error)  # It would lose its fields on the way through C++.
                raise

        machine = relax.VirtualMachine(self._executable, tvm.cpu())
        machine.set_instrument(instrument)
        copies: list[tuple[Array, Any]] = []
        try:
            result = machine[name](*(_to_tvm(each, copies) for each in arguments))
        except Exception:
            if errors:
                raise errors[0] from None
            raise
        for array, copy in copies:  # A function may update an argument in place.
            if _bytes_of(copy).tobytes() != array.tobytes():
                array[...] = copy.numpy()
        return _to_numpy(result)

    def _intercept(self, callee: str, is_before: bool, result: Any, values: tuple[Any, ...]) -> int:
        if callee in self._host.device_functions:
            self._call(
                callee, *(_alias(each) if isinstance(each, tvm_ffi.Tensor) else each for each in values)
            )
            return VMInstrumentReturnKind.SKIP_RUN  # type: ignore[no-any-return]
        if callee.startswith(_NEEDS_A_GPU):
            raise KernelError("unsupported", f"the executable calls {callee}, which needs a GPU")
        if callee == "vm.builtin.alloc_tensor" and not is_before:
            _bytes_of(result)[:] = _UNWRITTEN
        return VMInstrumentReturnKind.NO_OP  # type: ignore[no-any-return]


def _without_imports(executable: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/bytecode"
        executable.write_to_file(path)
        return tvm.get_global_func("ffi.Module.load_from_file.relax.VMExecutable")(path)


def _bytes_of(tensor: Any) -> Array:
    size = prod(tensor.shape) * np.dtype(str(tensor.dtype)).itemsize
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(tensor.data_ptr() or 0))


def _alias(tensor: Any) -> Array:
    return _bytes_of(tensor).view(str(tensor.dtype)).reshape(tensor.shape)


def _to_tvm(value: Any, copies: list[tuple[Array, Any]]) -> Any:
    if isinstance(value, np.generic):  # What indexing or reducing an array gives.
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        if not value.dtype.isnative:
            raise ValueError("arrays must be in native byte order")
        copies.append((value, tvm.runtime.tensor(value)))
        return copies[-1][1]
    if type(value) in (tuple, list):
        return [_to_tvm(each, copies) for each in value]
    return value


def _to_numpy(value: Any) -> Any:
    if isinstance(value, tvm_ffi.Tensor):
        return _alias(value).copy()
    return tuple(map(_to_numpy, value)) if isinstance(value, tvm_ffi.Array) else value
