"""Take NumPy arrays to a device and back, keeping their strides, their alignment and any overlap."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from tvm_tile.dlpack import CPU, Device, tensor_like
from tvm_tile.runtime.call.captures import Captures
from tvm_tile.runtime.quantize import QuantizedWeights

from .stretches import stretches


def as_tensor(array: NDArray[Any], device: Device = (CPU, 0), address: int | None = None) -> Any:
    """A TVM tensor laid out as `array`, which does not own its memory: the array's, or that at `address`."""
    return tensor_like("an array", array, device, array.ctypes.data if address is None else address)


def call_on(device: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with copies on `device` of its NumPy arguments, and bring back all that it writes."""
    arrays: list[NDArray[Any]] = []
    _replace_arrays((*args, *kwargs.values()), arrays.append)
    where = int(device.dlpack_device_type()), int(device.index)
    tensors = {id(each): as_tensor(each, where, 0) for each in arrays if each.size == 0}
    copies = [(stretch, tvm.runtime.tensor(stretch.copy(), device)) for stretch in stretches(arrays)]
    for stretch, copy in copies:
        for each in stretch.arrays:
            tensors[id(each)] = as_tensor(each, where, copy.data_ptr() + stretch.offset(each))

    def sent(value: Any) -> Any:
        return _replace_arrays(value, lambda array: tensors.get(id(array), array))

    result = function(*map(sent, args), **{name: sent(value) for name, value in kwargs.items()})
    for stretch, copy in copies:
        written = copy.numpy()
        for each in stretch.arrays:
            if each.flags.writeable:
                each[...] = stretch.twin(each, written)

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
