"""Any kind of array as NumPy's and back, for work on weights that is done once."""

import sys
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from .dtypes import dtype_name
from .kinds import kind_of


def host_matrix(name: str, array: Any) -> NDArray[Any]:
    matrix = to_host(name, array)
    if matrix.ndim != 2:
        raise ValueError(f"{name} must have two axes, not the shape {matrix.shape}")
    return matrix


def to_host(name: str, array: Any) -> NDArray[Any]:
    kind = kind_of(type(array))
    if kind is None:
        found = type(array).__name__
        raise TypeError(f"{name} must be a NumPy array, a torch tensor or a tvm.runtime.Tensor, not {found}")
    dtype = dtype_name(name, array.dtype)
    if isinstance(array, np.ndarray | tvm_ffi.Tensor):
        return np.asarray(array if isinstance(array, np.ndarray) else array.numpy(), dtype)
    # torch gives NumPy no bfloat16, so the bytes travel.
    data = (
        kind.admit(name, array.detach()).cpu().flatten().contiguous().view(sys.modules["torch"].uint8).numpy()
    )
    return np.ndarray(array.shape, dtype, data)


def like(example: Any, array: NDArray[Any]) -> Any:
    """`array` as the same kind as `example`, on its device."""
    if isinstance(example, np.ndarray):
        return np.ascontiguousarray(array)
    if isinstance(example, tvm_ffi.Tensor):
        return tvm.runtime.tensor(array, example.device)
    torch = sys.modules["torch"]
    bits = torch.from_numpy(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name)).to(example.device)
