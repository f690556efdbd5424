"""Take NumPy arrays to a device and back, keeping their strides, their alignment and any overlap."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tvm_tile.runtime.call.captures import Captures
from tvm_tile.runtime.quantize import QuantizedWeights
from tvm_tile.schedules.common.views import View

from .dtypes import dtype_name
from .pointers import CPU, Device, alias, tensor_at

_KEPT_ALIGNMENT = 64


def as_tensor(array: NDArray[Any], device: Device = (CPU, 0), address: int | None = None) -> Any:
    """A TVM tensor laid out as `array`, which does not own its memory: the array's, or that at `address`."""
    strides = tuple(stride // array.itemsize for stride in array.strides)
    view = View("array", dtype_name("an array", array.dtype), array.shape, strides)
    if array.flags.c_contiguous:  # NumPy is free with the strides of empty and one-element axes.
        view = View.dense(view.source, view.dtype, view.shape)
    return tensor_at(view, device, array.ctypes.data if address is None else address)


def call_on(device: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with copies on `device` of its NumPy arguments, and bring back all that it writes."""
    arrays: list[NDArray[Any]] = []
    _replace_arrays((*args, *kwargs.values()), arrays.append)
    where = int(device.dlpack_device_type()), int(device.index)
    copies: list[tuple[int, Any, list[NDArray[Any]]]] = []
    tensors = {id(each): as_tensor(each, where, 0) for each in arrays if each.size == 0}
    for low, high, members in _stretches(arrays):
        start = low - low % _KEPT_ALIGNMENT
        staged = np.zeros(high - start, np.uint8)
        staged[low - start :] = alias(View.dense("bytes", "uint8", [high - low]), low)
        copy = tvm.runtime.tensor(staged, device)
        copies.append((start, copy, members))
        tensors |= {id(e): as_tensor(e, where, copy.data_ptr() + e.ctypes.data - start) for e in members}

    def sent(value: Any) -> Any:
        return _replace_arrays(value, lambda array: tensors.get(id(array), array))

    result = function(*map(sent, args), **{name: sent(value) for name, value in kwargs.items()})
    for start, copy, members in copies:
        data = copy.numpy()
        for each in members:
            if each.flags.writeable:
                each[...] = np.ndarray(each.shape, each.dtype, data, each.ctypes.data - start, each.strides)

    def received(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(received, value))
        given = next((each for each in arrays if tensors[id(each)] is value), None)
        return value.numpy() if given is None and isinstance(value, tvm_ffi.Tensor) else given

    return received(result)


def _replace_arrays(value: Any, change: Callable[[NDArray[Any]], Any]) -> Any:
    """`value` with `change(array)` for each NumPy array in it, those that a function captures included."""
    if isinstance(value, QuantizedWeights):
        return QuantizedWeights(*_replace_arrays(tuple(value), change))
    if type(value) in (tuple, list):
        return type(value)(_replace_arrays(each, change) for each in value)
    if callable(value):
        return Captures("function", value).replaced(lambda _, x: change(x) if _has_numbers(x) else x)
    return change(value) if isinstance(value, np.ndarray) else value


def _has_numbers(array: Any) -> bool:
    """Whether a captured array can go to a device. An object may also hold some of strings or of objects."""
    return isinstance(array, np.ndarray) and array.dtype.kind not in "OSUTMmc" and not array.dtype.names


def _stretches(arrays: list[NDArray[Any]]) -> list[tuple[int, int, list[NDArray[Any]]]]:
    """The address ranges that the arrays cover, each with the arrays in it."""
    found: list[tuple[int, int, list[NDArray[Any]]]] = []
    for array in sorted((each for each in arrays if each.size), key=byte_bounds):
        low, high = byte_bounds(array)
        if found and low < found[-1][1]:
            found[-1] = found[-1][0], max(high, found[-1][1]), [*found[-1][2], array]
        else:
            found.append((low, high, [array]))
    return found
