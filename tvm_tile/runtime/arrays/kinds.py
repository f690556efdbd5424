"""The kinds of array that a call takes: NumPy's, torch's and TVM's."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from tvm_tile.dlpack import CPU, CUDA, Device
from tvm_tile.engines.addressing import ALIGNMENT
from tvm_tile.schedules.common.views import View

from .dtypes import dtype_name
from .torch_modes import tracer_finder, tracing_test


class Kind(ABC):
    """How to read, make and pass one library's arrays."""

    lends = False
    """Whether kernels borrow its CPU threads, and on a GPU its allocator, which knows of streams."""

    note_write: Callable[[Any], None] | None = None
    """Tells the library that an array of the caller's has changed."""
    may_be_tracing: Callable[[], bool] | None = None
    """Whether the library may be tracing, so that `admit` must see the arrays of even a repeated call."""
    pointer: Callable[[Any], int]

    @abstractmethod
    def signature(self, array: Any) -> Hashable:
        """All that the other methods see in an array, but for its address. Every call pays for this."""

    @abstractmethod
    def device(self, array: Any) -> Device: ...

    @abstractmethod
    def strides(self, array: Any) -> tuple[int, ...]: ...

    @abstractmethod
    def allocator(self, view: View, device: Device) -> Callable[[], Any]:
        """A function that makes an array with no gaps, in the layout of the view."""

    @abstractmethod
    def dense_copy(self, name: str, array: Any, alignment: int) -> Any:
        """A copy on the same device. The allocators of torch and TVM align to 64 bytes or more."""

    @abstractmethod
    def copy_into(self, array: Any, values: Any) -> None: ...

    def admit(self, name: str, array: Any) -> Any:
        """The array, or a copy if a kernel cannot read it where it lies."""
        return array

    def from_numpy(self, values: NDArray[Any], device: Device) -> Any:
        """A copy on `device`."""
        return tvm.runtime.tensor(values, tvm.device(*device))

    def is_writable(self, array: Any) -> bool:
        return True

    def passer(self, view: View, whole: View, device: Device) -> Callable[[dict[str, Any]], Any] | None:
        """A function from a call's arguments to `view` as a kernel takes it. None if its address will do."""
        return None

    def guarded(self, kernel: Callable[..., Any], device: Device) -> Callable[..., Any]:
        """`kernel`, made to leave the library's current device as it was."""
        return kernel

    def view(self, name: str, array: Any) -> View:
        is_aligned = self.pointer(array) % ALIGNMENT == 0
        return View(name, dtype_name(name, array.dtype), tuple(array.shape), self.strides(array), is_aligned)


_WORD = ctypes.sizeof(ctypes.c_size_t)
_AFTER_HEADS = memoryview((ctypes.c_char * 2**62).from_address(object.__basicsize__)).cast("B").cast("P")
"""At `id(x) // _WORD` is the first field of the object x. For an ndarray that is what PyArray_DATA reads."""


def _numpy_pointer(array: Any) -> int:
    return _AFTER_HEADS[id(array) // _WORD]  # `array.ctypes.data` takes ten times as long.


class _NumPy(Kind):
    def __init__(self) -> None:
        self.pointer = _numpy_pointer

    def signature(self, array: Any) -> Hashable:
        return array.dtype, array.shape, array.strides, array.flags.num, _numpy_pointer(array) % ALIGNMENT

    def device(self, array: Any) -> Device:
        return CPU, 0

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(stride // array.itemsize for stride in array.strides)

    def allocator(self, view: View, device: Device) -> Callable[[], Any]:
        dtype = np.dtype(view.dtype)
        if view.is_dense:
            return partial(np.empty, view.shape, dtype)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return lambda: np.ndarray(view.shape, dtype, strides=strides)

    def dense_copy(self, name: str, array: Any, alignment: int) -> Any:
        memory = np.empty(array.nbytes + alignment, np.uint8)
        copy = np.ndarray(array.shape, array.dtype, memory, -self.pointer(memory) % alignment)
        self.copy_into(copy, array)
        return copy

    def copy_into(self, array: Any, values: Any) -> None:
        array[...] = values

    def admit(self, name: str, array: Any) -> Any:
        if array.dtype.isnative and array.flags.aligned:
            return array
        return array.astype(array.dtype.newbyteorder("="))

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)


class _Masked(_NumPy):
    def signature(self, array: Any) -> Hashable:
        return None, super().signature(array)

    def admit(self, name: str, array: Any) -> Any:
        raise TypeError(f"{name} is a masked array, whose mask would be ignored: pass {name}.filled(value)")


_USE_AN_OP = "call the op in tvm_tile.torch, or make the call inside a torch.library.custom_op"


class _Torch(Kind):
    lends = True

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.find_tracer, self.may_be_tracing = tracer_finder(torch), tracing_test(torch)
        self.pointer, self.note_write = torch.Tensor.data_ptr, torch.autograd.graph.increment_version

    def signature(self, array: Any) -> Hashable:
        address = array.data_ptr()
        return (
            array.dtype,
            array.shape,
            array.stride(),
            array.is_cpu or array.device,
            address % ALIGNMENT if address else None,
            array.requires_grad and self.torch.is_grad_enabled(),
            array.is_neg(),
        )

    def device(self, array: Any) -> Device:
        return (CUDA, array.device.index) if array.is_cuda else (CPU, 0)

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.stride())

    def allocator(self, view: View, device: Device) -> Callable[[], Any]:
        dtype = getattr(self.torch, view.dtype)
        if device[0] == CPU:  # Inductor's allocator, which takes half the time.
            return partial(self.torch._C._dynamo.guards._empty_strided_cpu, view.shape, view.strides, dtype)
        return partial(
            self.torch.empty_strided, view.shape, view.strides, dtype=dtype, device=self._device(device)
        )

    def dense_copy(self, name: str, array: Any, alignment: int) -> Any:
        return array.clone(memory_format=self.torch.contiguous_format)

    def copy_into(self, array: Any, values: Any) -> None:
        array.copy_(values)

    def admit(self, name: str, array: Any) -> Any:
        if tracer := self.find_tracer(array):
            raise RuntimeError(f"{tracer} cannot follow an array call on {name}: {_USE_AN_OP}")
        if array.layout != self.torch.strided or array.is_nested or not (array.is_cpu or array.is_cuda):
            raise TypeError(f"{name} must be a dense tensor on the CPU or a CUDA device")
        if array.numel() and not array.data_ptr():
            raise ValueError(f"{name} has no memory: its storage was freed, or never made")
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and an array call records none: use the op in tvm_tile.torch, "
                f"call under torch.no_grad(), or pass {name}.detach()"
            )
        return array.resolve_neg()

    def from_numpy(self, values: NDArray[Any], device: Device) -> Any:
        # As bytes, since torch takes none of ml_dtypes' types.
        data = self.torch.from_numpy(values.reshape(-1).view(np.uint8)).to(self._device(device), copy=True)
        return data.view(getattr(self.torch, dtype_name("a list", values.dtype))).reshape(values.shape)

    def _device(self, device: Device) -> Any:
        return self.torch.device("cuda", device[1]) if device[0] == CUDA else self.torch.device("cpu")

    def guarded(self, kernel: Callable[..., Any], device: Device) -> Callable[..., Any]:
        if device[0] != CUDA or self.torch.cuda.device_count() == 1:
            return kernel

        def call(*arrays: Any) -> None:
            with self.torch.cuda.device(device[1]):  # TVM sets the arrays' device, and never sets it back.
                kernel(*arrays)

        return call

    def passer(self, view: View, whole: View, device: Device) -> Callable[[dict[str, Any]], Any] | None:
        if device[0] != CUDA:
            return None
        # Given a torch tensor, tvm-ffi runs the call on torch's current stream.
        if (view.shape, view.strides) == (whole.shape, whole.strides):
            return itemgetter(view.source)
        return lambda arguments: arguments[view.source].as_strided(view.shape, view.strides)


class _TorchWrapper(_Torch):
    """A subclass with `__torch_dispatch__`, such as a fake, distributed or quantised tensor."""

    def signature(self, array: Any) -> Hashable:
        return "wrapper"

    def admit(self, name: str, array: Any) -> Any:
        raise TypeError(f"{name} is a {type(array).__name__}, whose elements only ops can read: {_USE_AN_OP}")


class _Tvm(Kind):
    def __init__(self) -> None:
        self.pointer = methodcaller("data_ptr")

    def signature(self, array: Any) -> Hashable:
        where = array.__dlpack_device__(), array.data_ptr() % ALIGNMENT
        return str(array.dtype), array.shape, array.strides, where

    def device(self, array: Any) -> Device:
        kind, index = array.__dlpack_device__()
        return int(kind), int(index)

    def strides(self, array: Any) -> tuple[int, ...]:
        return tuple(array.strides)

    def allocator(self, view: View, device: Device) -> Callable[[], Any]:
        return partial(tvm.runtime.empty, view.shape, view.dtype, tvm.device(*device))

    def dense_copy(self, name: str, array: Any, alignment: int) -> Any:
        view = self.view(name, array)
        if not view.is_dense:
            raise ValueError(f"{name} must be contiguous: the function needs that, and TVM copies no other")
        copy = self.allocator(view, self.device(array))()
        self.copy_into(copy, array)
        return copy

    def copy_into(self, array: Any, values: Any) -> None:
        tvm.get_global_func("runtime.TVMTensorCopyFromTo")(values, array)


def _kind_of(cls: Any) -> Kind | None:
    """The kind of an array of this class, or None if it is no array."""
    if issubclass(cls, np.ndarray):
        return _Masked() if cls is not np.ndarray and issubclass(cls, np.ma.MaskedArray) else _NumPy()
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if torch is not None and issubclass(cls, torch.Tensor):
        is_plain = cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return _Torch(torch) if is_plain else _TorchWrapper(torch)
    return _Tvm() if issubclass(cls, tvm_ffi.Tensor) else None


kind_of: Callable[[Any], Kind | None] = lru_cache(maxsize=256)(_kind_of)


def _constant_signature(value: Any) -> Any:
    return type(value), value


class _Signers(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, cls: type) -> Callable[[Any], Hashable]:
        if len(self) >= 256:  # A program may make classes without end.
            self.clear()
        kind = kind_of(cls)
        signer = self[cls] = _constant_signature if kind is None else kind.signature
        return signer


SIGNERS = _Signers()
"""For each class, the function from an argument to its part of a call's key."""
