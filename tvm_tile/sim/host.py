"""Runs a module's own host code, and collects what it asks of the device.

The host code reaches TVM's runtime through a few function pointers. A private copy of it is compiled with
those pointing here, so nothing is registered in the process, and real devices are never touched.
"""

import ctypes
import re
import tempfile
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tvm_tile.dlpack import CUDA, tensor_like
from tvm_tile.toolchain.serialised import KernelSignature, PackedImports

from . import tensor_map
from .errors import KernelError
from .memory.arrays import Arrays
from .scalar_types import Array


@dataclass
class Request:
    """A launch that host code asked for."""

    kernel: str
    arguments: list[int | float | bytes]
    sizes: dict[str, int]  # by launch tag
    is_dependent: bool


@dataclass
class _Call:
    signatures: dict[str, KernelSignature]
    arrays: Arrays
    check_workspace: bool
    requests: list[Request] = field(default_factory=list)
    host_workspace: list[Array] = field(default_factory=list)
    error: Exception | None = None


_Locate = Callable[[str, Array], int]
"""Gives the address that host code sees for a named array."""
_CALL: ContextVar[_Call] = ContextVar("tvm_tile.sim.host")
_DEPENDENT = "tirx.use_programtic_dependent_launch"
# Launch tags that take no value.
_FLAGS = (_DEPENDENT, "tirx.use_cooperative_launch", "tirx.use_required_block_dimension")


def _plain(value: Any) -> Any:
    """A pointer as a number, and any other argument as it is."""
    if isinstance(value, c_void_p):
        value = value.value
    return 0 if value is None else value


def _request(call: _Call, name: str, values: list[Any]) -> None:
    signature = call.signatures[name]
    arguments = [
        ctypes.string_at(value, tensor_map.SIZE) if i in signature.tensor_maps else value
        for i, value in enumerate(values[: signature.arguments])
    ]
    tags = [tag for tag in signature.launch_tags if tag not in _FLAGS]
    sizes = dict(zip(tags, values[signature.arguments :], strict=False))
    call.requests.append(Request(name, arguments, sizes, _DEPENDENT in signature.launch_tags))


_TFLOAT32 = 11  # in CUtensorMapDataType


def _encode_tensor_map(target: int, dtype: Any, rank: int, address: int, *numbers: int) -> None:
    if str(dtype) not in tensor_map.ELEMENT_TYPES:
        raise KernelError("bad tensor map", f"there is no element type for {dtype}")
    if rank < 1 or len(numbers) not in (4 * rank + 3, 4 * rank + 4):
        raise KernelError(
            "bad tensor map", f"{len(numbers) + 4} arguments do not describe a map of rank {rank}"
        )
    shape, strides, box, steps, options = (
        part.tolist() for part in np.split(np.array(numbers), np.cumsum([rank, rank - 1, rank, rank]))
    )
    interleave, swizzle, promotion, fill, *forced_type = options
    rounds = forced_type == [_TFLOAT32] and str(dtype) == "float32"
    if interleave or swizzle > 3 or not (rounds or forced_type in ([], [-1])):
        raise KernelError("unsupported", "a tensor map with interleaving, atom swizzles or a forced type")
    if swizzle < 0 or promotion not in range(4) or fill not in range(2):
        raise KernelError("bad tensor map", f"swizzle, L2 promotion and fill are {options[1:4]}")
    type_, span = tensor_map.ELEMENT_TYPES[str(dtype)], (0, 32, 64, 128)[swizzle]
    data = tensor_map.Descriptor(
        type_, address, shape, strides, box, steps, span, bool(fill), rounds
    ).encode()
    ctypes.memmove(target, data, len(data))


def _dispatch(name: str, *values: Any) -> Any:
    call = _CALL.get()
    try:
        if name in call.signatures:
            return _request(call, name, [_plain(value) for value in values])
        if name == "runtime.cuTensorMapEncodeTiled":
            return _encode_tensor_map(*map(_plain, values))
        if name == "__tvm_set_device":
            return None
        # Any other function would be handed simulated addresses.
        raise KernelError("unsupported", f"the host code calls {name}, which is not a CUDA kernel")
    except Exception as error:
        call.error = error
        raise


@cache
def _stand_in(name: str) -> Any:
    """Kept for good: host code holds on to the handle without owning it."""
    return tvm_ffi.convert(partial(_dispatch, name))


def _look_up(context: int, name: bytes, handle: Any) -> int:
    handle[0] = _stand_in(name.decode()).__chandle__()
    return 0


def _allocate(device_type: int, device: int, size: int, type_code: int, bits: int) -> int:
    call = _CALL.get()
    try:
        if device_type == CUDA:
            return call.arrays.workspace(size, checked=call.check_workspace)
        call.host_workspace.append(np.empty(size + 64, np.uint8))
        return int(call.host_workspace[-1].ctypes.data + 63) // 64 * 64
    except (MemoryError, ValueError):
        call.error = MemoryError(f"the host code asks for {size} bytes of workspace")
        return 0


def _free(device_type: int, device: int, address: int) -> int:
    return 0  # all workspace goes when the call ends


def _allocate_on_stream(out: int, size: int, stream: int) -> int:
    address = c_uint64.from_address(out).value = _allocate(CUDA, 0, size, 0, 0)
    return 0 if address else 1


_DriverFunction = CFUNCTYPE(c_int, c_uint64, c_uint64, c_uint64)
_ALLOCATOR, _SUCCEED = _DriverFunction(_allocate_on_stream), _DriverFunction(lambda *_: 0)


def _driver_function(library: int, name: bytes) -> int | None:
    """Of the driver's functions that host code looks up, only the allocator matters without a GPU."""
    return ctypes.cast(_ALLOCATOR if name == b"cuMemAllocAsync" else _SUCCEED, c_void_p).value


# Functions that host code calls by name. The others it reaches through pointers.
_DIRECT_HOOKS = {
    "dlopen": CFUNCTYPE(c_void_p, c_char_p, c_int)(lambda name, flags: 1),
    "dlsym": CFUNCTYPE(c_void_p, c_void_p, c_char_p)(_driver_function),
}
_HOOKS = {
    "__TVMFFIEnvModLookupFromImports": CFUNCTYPE(c_int, c_void_p, c_char_p, POINTER(c_void_p))(_look_up),
    "__TVMBackendAllocWorkspace": CFUNCTYPE(c_void_p, c_int, c_int, c_uint64, c_int, c_int)(_allocate),
    "__TVMBackendFreeWorkspace": CFUNCTYPE(c_int, c_int, c_int, c_void_p)(_free),
}


def _address(hook: Any) -> str:
    return f"inttoptr (i64 {ctypes.cast(hook, c_void_p).value} to ptr)"


class HostCode:
    def __init__(self, module: Any) -> None:
        if module.kind != "llvm":
            raise ValueError(f"module must have LLVM host code, as tvm.build gives it, not {module.kind!r}")
        self._signatures = PackedImports.of(module).signatures
        source = module.inspect_source("ll")
        for name, hook in _HOOKS.items():
            source = re.sub(rf"(?m)^@{name} = .*", f"@{name} = internal global ptr {_address(hook)}", source)
            source = re.sub(rf"@{name}\b", f"@simulated{name}", source)
        for name, hook in _DIRECT_HOOKS.items():
            source = re.sub(rf"(?m)^declare .*@{name}\(.*", "", source)
            source = source.replace(f"@{name}(", f"{_address(hook)}(")
        bodies = dict(re.findall(r'(?ms)^define dllexport [^\n]*?@"?__tvm_ffi_([^("]+)(.*?)^}', source))
        self.functions = list(bodies)
        self.device_functions = {name for name, body in bodies.items() if "__tvm_set_device" in body}
        """The others, such as those in which Relax computes shapes, take the CPU's memory."""
        has_main = re.search(r"(?m)^define .*@__tvm_ffi_main\(", source) is not None
        only_function = self.functions[0] if len(self.functions) == 1 else None
        self.entry = "main" if has_main else only_function
        # It runs only a few times, so LLVM is told to generate its machine code the quick way.
        source = re.sub(r"(?m)^(define .*) #\d+( .*)$", r"\1 noinline optnone\2", source)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.ll")
            path.write_text(source)
            self.module = tvm.runtime.load_module(str(path))

    def call(
        self, function: str, values: Sequence[Any], arrays: Arrays, *, check_workspace: bool
    ) -> list[Request]:
        """Like a GPU's stream, the launches are only queued: host code cannot see their results."""
        given = [value for value in values if isinstance(value, np.ndarray)]
        if any(np.may_share_memory(*pair) for pair in combinations(given, 2)):
            # Simulated addresses lie far apart, so the host code's checks are first shown the real ones.
            self._run(
                function, values, lambda _, array: array.ctypes.data, _Call(self._signatures, Arrays(), False)
            )
        return self._run(function, values, arrays.map, _Call(self._signatures, arrays, check_workspace))

    def _run(self, function: str, values: Sequence[Any], locate: _Locate, call: _Call) -> list[Request]:
        passed = [_argument(f"arg{i}", value, locate) for i, value in enumerate(values)]
        token = _CALL.set(call)
        try:
            self.module.get_function(function)(*passed)
        except Exception:
            if call.error is None:
                raise
            raise call.error from None
        finally:
            _CALL.reset(token)
        return call.requests


def _argument(name: str, value: Any, locate: _Locate) -> Any:
    if isinstance(value, np.ndarray):
        # Host code reads a tensor's description and never its data, so the address can be anything.
        return tensor_like(name, value, (CUDA, 0), locate(name, value))
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, int | float | None):
        raise TypeError(f"{name} must be a NumPy array or a number, not {type(value).__name__}")
    return value
