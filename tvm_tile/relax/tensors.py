"""What is known of a Relax tensor. A kernel reads views of one where TVM would copy."""

from collections.abc import Sequence

from tvm import relax

from tvm_tile.ir import Expr
from tvm_tile.schedules.common.views import View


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
