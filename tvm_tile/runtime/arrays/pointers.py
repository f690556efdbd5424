"""A view at an address, in the forms that TVM and NumPy take."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_tile import dlpack
from tvm_tile.dlpack import Device, DLTensor
from tvm_tile.schedules.common.views import View


def _description(view: View, device: Device, address: int) -> DLTensor:
    return dlpack.describe(view.dtype, view.shape, view.strides, device, address)


def tensor_at(view: View, device: Device, address: int) -> Any:
    """A TVM tensor on memory that it does not own."""
    return dlpack.to_tvm(_description(view, device, address))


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
            return bool(view.size > 0)
        covered += stride * (extent - 1)
    return False
