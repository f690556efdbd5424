"""Shapes and strides, apart from any memory: what an op rearranges before it chooses a plan.

Array calls, TVMScript and Relax share these. A size is an int where it is known, and else an expression.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import ALIGNMENT
from tvm_tile.ir import Buffer, Expr
from tvm_tile.tile.ranges import MAX_EXTENT
from tvm_tile.tile.reduce_range import strides_of

from . import operands

_itemsize = cache(ir.itemsize)


def is_symbolic(size: Expr) -> bool:
    return type(size) is not int and isinstance(size, tvm.ir.Expr)


def simplified(size: Expr) -> Expr:
    """A size as an int, if it is known."""
    if not is_symbolic(size):
        return size
    size = ir.simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def equal(a: Expr, b: Expr) -> bool:
    """Whether two sizes are known to be equal."""
    if type(a) is int and type(b) is int:  # Each new shape of an array call asks this dozens of times.
        return a == b
    if is_symbolic(a) or is_symbolic(b):
        return ir.constant(ir.i64(a) - ir.i64(b)) == 0
    return bool(a == b)


def product(sizes: Iterable[Expr]) -> Expr:
    """An int, or else an int64 expression."""
    return simplified(prod(ir.i64(size) if is_symbolic(size) else size for size in sizes))


class View(NamedTuple):
    """Axes on the memory of `source`. Strides and the offset count elements."""

    source: Any
    """The name of an array call's argument, a buffer, or a Relax tensor."""
    dtype: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    pointer_aligned: bool = True
    offset: Expr = 0
    static: tuple[int, ...] = ()
    """The axes, counted from the end, whose lengths an array call compiles into the kernel."""
    static_strides: tuple[int, ...] = ()
    """Likewise, those whose strides it compiles in."""

    @staticmethod
    def dense(source: Any, dtype: str, shape: Iterable[Expr]) -> "View":
        sizes = tuple(map(simplified, shape))
        return View(source, dtype, sizes, tuple(product(sizes[n + 1 :]) for n in range(len(sizes))))

    @staticmethod
    def of(buffer: Buffer) -> "View":
        """All of a buffer."""
        shape, strides = tuple(map(simplified, buffer.shape)), tuple(map(simplified, strides_of(buffer)))
        dtype = ir.dtype_of(buffer)
        return View(buffer, dtype, shape, strides, not _is_ragged(buffer.elem_offset, dtype))

    @property
    def buffer(self) -> Buffer:
        """In a description, the view as a buffer. Unless it is all of its source, this declares one."""
        whole = View.of(self.source)
        if self.ndim == whole.ndim and equal(self.offset, 0):
            axes = zip(self.shape, whole.shape, self.strides, whole.strides, strict=True)
            if all(equal(m, n) and (equal(s, t) or equal(n, 1)) for m, n, s, t in axes):
                return self.source
        return operands.view(self.source, self.shape, self.tidied().strides, self.offset)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Expr:
        return product(self.shape)

    @property
    def itemsize(self) -> int:
        return _itemsize(self.dtype)

    @property
    def is_known(self) -> bool:
        """Whether no length or stride is symbolic."""
        return not any(map(is_symbolic, (*self.shape, *self.strides)))

    @property
    def T(self) -> "View":
        """With the last two axes exchanged."""
        return self.take([*range(self.ndim - 2), -1, -2])

    def take(self, axes: Sequence[int | None]) -> "View":
        """These axes, in this order. None is a new axis of length 1, and one left out is read at 0."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return self._replace(shape=shape, strides=strides)

    def insert(self, axis: int) -> "View":
        """With a new axis of length 1, as `numpy.expand_dims` places it."""
        axis %= self.ndim + 1
        return self.take([*range(axis), None, *range(axis, self.ndim)])

    def with_rank(self, ndim: int) -> "View":
        """With leading axes of length 1, until there are `ndim`."""
        added = [None for _ in range(self.ndim, ndim)]
        return self.take([*added, *range(self.ndim)])

    def part(self, axis: int, start: Expr, length: Expr) -> "View":
        """What lies from `start` on along an axis."""
        shape = list(self.shape)
        shape[axis] = simplified(length)
        offset = simplified(self.offset + product([start, self.strides[axis]]))
        return self._replace(shape=tuple(shape), offset=offset)

    def broadcasts_to(self, shape: Sequence[Expr]) -> bool:
        """False unless it is known which axes repeat."""
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return self.ndim <= len(shape) and all(equal(own, full) or equal(own, 1) for own, full in pairs)

    def broadcast_to(self, shape: Sequence[Expr]) -> "View":
        if not self.broadcasts_to(shape):
            raise ValueError(f"{self.source} of shape {self.shape} does not broadcast to {tuple(shape)}")
        own = self.with_rank(len(shape))
        strides = (0 if equal(size, 1) else s for size, s in zip(own.shape, own.strides, strict=True))
        return self._replace(shape=tuple(map(simplified, shape)), strides=tuple(strides))

    def without_repeats(self, axes: slice = slice(None)) -> "View":
        """With a length of 1 on each of these axes along which it repeats."""
        every = range(self.ndim)
        repeating = [n for n in every[axes] if equal(self.strides[n], 0) and not equal(self.shape[n], 0)]
        return self.take([None if n in repeating else n for n in every])

    def merge(self, groups: Iterable[Sequence[int]]) -> "View":
        """One axis for each group of axes that `runs` found. An empty group is an axis of length 1."""
        groups = [[axis for axis in group if not equal(self.shape[axis], 1)] for group in groups]
        shape = tuple(product(self.shape[axis] for axis in group) for group in groups)
        strides = tuple(self.strides[group[-1]] if group else 0 for group in groups)
        return self._replace(shape=shape, strides=strides)

    def reshape(self, shape: Sequence[Expr]) -> "View | None":
        """None if that takes a copy."""
        merged = self.merge(runs(range(self.ndim), self))
        left = list(zip(merged.shape, merged.strides, strict=True))
        strides: list[Expr] = []
        taken = 1  # How much of the innermost run that is left the new axes cover.
        for size in reversed(shape):
            strides.insert(0, product([left[-1][1], taken]) if left else 1)
            taken = product([taken, size])
            if left and equal(taken, left[-1][0]):
                left, taken = left[:-1], 1
        return None if left else self._replace(shape=tuple(map(simplified, shape)), strides=tuple(strides))

    def tidied(self) -> "View":
        """With a last stride of 1, if the one that it has makes no difference."""
        return self._replace(strides=(*self.strides[:-1], 1)) if self.has_unit_stride else self

    def fixed(self, *axes: int) -> "View":
        """With the lengths of these axes compiled in. Call it last, once the axes are in place."""
        return self._replace(static=tuple(axis % self.ndim - self.ndim for axis in axes))

    def with_fixed_strides(self, *axes: int) -> "View":
        """With the strides of these axes compiled in, if they matter. Call it last too."""
        moving = [axis for axis in axes if not (equal(self.shape[axis], 1) or self._is_empty)]
        return self._replace(static_strides=tuple(axis % self.ndim - self.ndim for axis in moving))

    def unaligned(self) -> "View":
        """Never taken to be aligned. It saves a variant where the kernel would gain nothing."""
        return self._replace(pointer_aligned=False)

    @property
    def is_dense(self) -> bool:
        """Whether its elements are known to lie in order, with no gaps."""
        axes = zip(self.shape, self.strides, View.dense(None, self.dtype, self.shape).strides, strict=True)
        return self._is_empty or all(equal(size, 1) or equal(own, wanted) for size, own, wanted in axes)

    @property
    def has_unit_stride(self) -> bool:
        """Whether the elements along the last axis are known to be neighbours."""
        if self.ndim == 0:
            return False
        return equal(self.strides[-1], 1) or equal(self.shape[-1], 1) or self._is_empty

    @property
    def is_aligned(self) -> bool:
        """Whether 16-byte vectors and TMA can address it. A symbolic size is taken to allow that."""
        if not self.pointer_aligned or self.ndim == 0 or self._is_empty:
            return False
        if not (self.has_unit_stride or is_symbolic(self.strides[-1])):
            return False
        if self.ndim > 1 and equal(self.strides[-2], 0) and not equal(self.shape[-2], 1):
            return False
        outer = [s for size, s in zip(self.shape[:-1], self.strides, strict=False) if not equal(size, 1)]
        if any(_is_ragged(each, self.dtype) for each in (self.shape[-1], self.offset, *outer)):
            return False
        longest = ALIGNMENT // self.itemsize << 31
        return all(is_symbolic(stride) or 0 <= stride < longest for stride in outer)

    @property
    def _is_empty(self) -> bool:
        return any(not is_symbolic(size) and size == 0 for size in self.shape)


def _is_ragged(elements: Expr, dtype: str) -> bool:
    """Whether so many elements are known not to be whole vectors."""
    count = ALIGNMENT // _itemsize(dtype)
    return bool(ir.constant(ir.i64(elements) % count) if is_symbolic(elements) else elements % count)


def runs(axes: Iterable[int], *views: View) -> list[list[int]]:
    """Cut `axes` into the fewest runs that are each known to be one evenly spaced axis in all of `views`."""
    shape = views[0].shape
    found: list[list[int]] = []
    for axis in axes:
        if equal(shape[axis], 1):
            continue
        if found and _continues(found[-1], axis, views):
            found[-1].append(axis)
        else:
            found.append([axis])
    return found


def _continues(run: list[int], axis: int, views: Sequence[View]) -> bool:
    shape = views[0].shape
    length = product(shape[each] for each in (*run, axis))
    if equal(length, 0):
        return True
    follows = all(equal(view.strides[run[-1]], product([view.strides[axis], shape[axis]])) for view in views)
    return follows and (is_symbolic(length) or length <= MAX_EXTENT)
