"""DLPack's description of a tensor, for memory that TVM does not own."""

import ctypes
from collections.abc import Sequence
from math import prod
from typing import Any

import tvm_ffi
from numpy.typing import NDArray

CPU, CUDA = 1, 2  # DLPack's device types
Device = tuple[int, int]
"""A device type and an index."""


class DLTensor(ctypes.Structure):
    """A built function takes one as it is. The last two fields make it a DLManagedTensor."""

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


_in_use: dict[int, DLTensor] = {}  # By address, until TVM lets go of each.
_release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_in_use.__delitem__)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def describe(
    dtype: str, shape: Sequence[int], strides: Sequence[int], device: Device, address: int
) -> DLTensor:
    element, extents = tvm_ffi.dtype(dtype), ctypes.c_int64 * len(shape)
    tensor = DLTensor(address, device, len(shape), element.type_code, element.bits, 1)
    tensor.shape, tensor.strides = extents(*shape), extents(*strides)
    return tensor


def to_tvm(tensor: DLTensor) -> Any:
    tensor.deleter = ctypes.cast(_release, ctypes.c_void_p)
    _in_use[ctypes.addressof(tensor)] = tensor
    return tvm_ffi.from_dlpack(_new_capsule(ctypes.addressof(tensor), b"dltensor", None))


def tensor_like(name: str, array: NDArray[Any], device: Device, address: int) -> Any:
    """A TVM tensor at `address`, laid out as `array`. `name` is what to blame if there can be none."""
    if any(stride % array.itemsize for stride in array.strides) or not array.dtype.isnative:
        raise ValueError(f"{name} must be in native byte order, with strides of whole elements")
    if array.flags.c_contiguous:  # NumPy is free with the strides of empty and one-element axes.
        strides = [prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    else:
        strides = [stride // array.itemsize for stride in array.strides]
    try:
        return to_tvm(describe(array.dtype.name, array.shape, strides, device, address))
    except ValueError:
        raise TypeError(f"{name} has dtype {array.dtype}, which TVM does not know") from None
