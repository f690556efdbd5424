"""Tensors that claim to be on a CUDA device, at simulated addresses."""

import ctypes
from math import prod
from typing import Any

import tvm_ffi

from .scalar_types import Array

CUDA = 2  # DLPack's device type


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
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


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


_descriptions: dict[int, _ManagedTensor] = {}  # by address, until TVM lets go of each


_release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_descriptions.__delitem__)


def device_tensor(name: str, array: Array, address: int) -> Any:
    """Host code reads a tensor's description and never its data, so the address can be anything."""
    if any(stride % array.itemsize for stride in array.strides) or not array.dtype.isnative:
        raise ValueError(f"{name} must be in native byte order, with strides of whole elements")
    try:
        dtype = tvm_ffi.dtype(array.dtype.name)
    except ValueError:
        raise TypeError(f"{name} has dtype {array.dtype}, which TVM does not know") from None
    strides = [stride // array.itemsize for stride in array.strides]
    if array.flags.c_contiguous:  # NumPy is free with the strides of empty and one-element axes
        strides = [prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    extents = ctypes.c_int64 * array.ndim
    description = _ManagedTensor(address, CUDA, 0, array.ndim, dtype.type_code, dtype.bits, 1)
    description.shape, description.strides = extents(*array.shape), extents(*strides)
    description.deleter = ctypes.cast(_release, ctypes.c_void_p)
    _descriptions[ctypes.addressof(description)] = description
    return tvm_ffi.from_dlpack(_new_capsule(ctypes.addressof(description), _CAPSULE_NAME, None))
