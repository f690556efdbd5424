"""A view at an address, in the forms that TVM and NumPy take."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from tvm_tile.schedules.common.views import View

CPU, CUDA = 1, 2  # DLPack's device types
Device = tuple[int, int]
"""A device type and an index."""


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )

    def __tvm_ffi_opaque_ptr__(self) -> int:
        return ctypes.addressof(self)


_described: dict[int, _DLTensor] = {}  # By address, until TVM lets go of each.
_release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_described.__delitem__)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _description(view: View, device: Device, address: int) -> _DLTensor:
    dtype, extents = tvm_ffi.dtype(view.dtype), ctypes.c_int64 * view.ndim
    tensor = _DLTensor(address, device, view.ndim, dtype.type_code, dtype.bits, 1)
    tensor.shape, tensor.strides = extents(*view.shape), extents(*view.strides)
    return tensor


def tensor_at(view: View, device: Device, address: int) -> Any:
    """A TVM tensor on memory that it does not own."""
    tensor = _description(view, device, address)
    tensor.deleter = ctypes.cast(_release, ctypes.c_void_p)
    _described[ctypes.addressof(tensor)] = tensor
    return tvm_ffi.from_dlpack(_new_capsule(ctypes.addressof(tensor), b"dltensor", None))


def describer(view: View, device: Device, pointer: Callable[[Any], int]) -> Callable[[Any], Any]:
    """A function from an array to `view` of it, as a built function's argument.

    NumPy's own DLPack export would refuse bfloat16 and read-only arrays, and TVM's tensors have no views.
    """
    template, copy = _description(view, device, 0), _DLTensor.from_buffer_copy

    def describe(array: Any) -> Any:
        tensor = copy(template)  # Threads may share the template.
        tensor.data = pointer(array)
        return tensor

    return describe


def alias(view: View, address: int, writable: bool = False) -> NDArray[Any]:
    """A NumPy array on memory that it does not own."""
    if view.size == 0:
        return np.empty(view.shape, view.dtype)
    interface = {
        "version": 3,
        "typestr": f"=u{view.itemsize}",
        "shape": view.shape,
        "strides": tuple(stride * view.itemsize for stride in view.strides),
        "data": (address, not writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(view.dtype)


def byte_span(view: View) -> tuple[int, int]:
    """The offsets of a view's lowest byte and of one past its highest."""
    if view.size == 0:
        return 0, 0
    reaches = [(extent - 1) * s * view.itemsize for extent, s in zip(view.shape, view.strides, strict=True)]
    return sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches) + view.itemsize


def may_repeat(view: View) -> bool:
    """Whether two elements may share an address. False for all that slicing and transposing can make."""
    covered = 1
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride < covered:
            return view.size > 0
        covered += stride * (extent - 1)
    return False
