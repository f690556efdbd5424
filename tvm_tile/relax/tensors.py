"""What is known of a Relax tensor. A kernel reads views of one where TVM would copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.views import View, equal, is_symbolic


def shape_of(tensor: Expr) -> tuple[Expr, ...]:
    return tuple(tensor.ty.shape.values)


def dtype_of(tensor: Expr) -> str:
    return str(tensor.ty.dtype)


def is_known(tensor: Expr) -> bool:
    """Whether it is a tensor whose dtype and sizes can be named."""
    ty = tensor.ty
    return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr) and bool(ty.dtype)


def dense(tensor: Expr, shape: Sequence[Expr] | None = None) -> View:
    """All of a tensor, in its own shape or in another of the same size."""
    return View.dense(tensor, dtype_of(tensor), shape_of(tensor) if shape is None else shape)


def is_same_shape(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def count_of(tensor: Expr) -> int | None:
    """How many elements a tensor has, if that is known."""
    return ir.constant(dense(tensor).size) if is_known(tensor) else None


def number_of(tensor: Expr) -> float | None:
    """The value of a constant with one element."""
    if not isinstance(tensor, tvm.ir.GenericConst) or count_of(tensor) != 1:
        return None
    return float(tensor.value.numpy().item())


def axes_of(permutation: Expr) -> list[int]:
    """Those of a call of `permute_dims`."""
    rank, axes = len(shape_of(permutation.args[0])), permutation.attrs.axes
    return list(range(rank))[::-1] if axes is None else [int(axis) % rank for axis in axes]


def is_constant(view: View) -> bool:
    """Whether it is a view of a constant, in a layout that is not symbolic."""
    return isinstance(view.source, tvm.ir.Constant) and view.is_known and not is_symbolic(view.offset)


def elements_of(view: View) -> NDArray[Any] | None:
    if not is_constant(view):
        return None
    elements = view.source.value.numpy().reshape(-1)[view.offset :]
    strides = [stride * view.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(elements, view.shape, strides, writeable=False)
