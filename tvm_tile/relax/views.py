"""Strided views of Relax tensors, with symbolic sizes. A kernel reads them where TVM would copy."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr


def shape_of(tensor: Expr) -> tuple[Expr, ...]:
    return tuple(tensor.ty.shape.values)


def dtype_of(tensor: Expr) -> str:
    return str(tensor.ty.dtype)


def is_known(tensor: Expr) -> bool:
    """Whether it is a tensor whose dtype and sizes can be named."""
    ty = tensor.ty
    return isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr) and bool(ty.dtype)


def equal(a: Expr, b: Expr) -> bool:
    return ir.constant(ir.i64(a) - ir.i64(b)) == 0


def size(shape: Iterable[Expr]) -> Expr:
    return ir.simplify(prod(shape, start=ir.i64(1)))


class View(NamedTuple):
    """Axes on the memory of a dense tensor. Strides and the offset count elements."""

    tensor: Expr
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    offset: Expr = 0

    @staticmethod
    def dense(tensor: Expr, shape: Sequence[Expr] | None = None) -> "View":
        """All of a tensor, in its own shape or in another of the same size."""
        shape = shape_of(tensor) if shape is None else tuple(shape)
        return View(tensor, shape, tuple(size(shape[n + 1 :]) for n in range(len(shape))))

    @property
    def has_unit_stride(self) -> bool:
        return equal(self.strides[-1], 1) or equal(self.shape[-1], 1)

    @property
    def T(self) -> "View":
        return self.take([*range(len(self.shape) - 2), -1, -2])

    def take(self, axes: Sequence[int | None]) -> "View":
        """These axes, in this order. None is a new axis of length 1."""
        shape = tuple(ir.i64(1) if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(ir.i64(0) if axis is None else self.strides[axis] for axis in axes)
        return self._replace(shape=shape, strides=strides)

    def part(self, axis: int, start: Expr, shape: Sequence[Expr]) -> "View":
        """What has this shape and begins at `start` along an axis."""
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[Expr]) -> "View | None":
        """None unless it is known which axes repeat."""
        own = self.take([*[None] * (len(shape) - len(self.shape)), *range(len(self.shape))])
        pairs = list(zip(own.shape, shape, strict=False))
        if len(own.shape) > len(shape) or not all(equal(a, b) or equal(a, 1) for a, b in pairs):
            return None
        strides = (ir.i64(0) if equal(a, 1) else s for a, s in zip(own.shape, own.strides, strict=True))
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def without_repeats(self, count: int | None = None) -> "View":
        """With a length of 1 on each axis that repeats, among the first `count`."""
        axes = range(len(self.shape))
        return self.take([None if n in axes[:count] and equal(self.strides[n], 0) else n for n in axes])

    def reshape(self, shape: Sequence[Expr]) -> "View | None":
        """None if that takes a copy."""
        runs: list[
            tuple[Expr, Expr]
        ] = []  # The length and stride of evenly spaced axes, the outermost first.
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if equal(extent, 1):
                continue
            outer = runs.pop()[0] if runs and equal(runs[-1][1], extent * stride) else 1
            runs.append((outer * extent, stride))
        strides, taken = [], ir.i64(1)
        for extent in reversed(shape):
            strides.append(ir.simplify(runs[-1][1] * taken) if runs else ir.i64(1))
            taken *= extent
            if runs and equal(taken, runs[-1][0]):
                runs, taken = runs[:-1], ir.i64(1)
        return None if runs else self._replace(shape=tuple(shape), strides=tuple(reversed(strides)))
