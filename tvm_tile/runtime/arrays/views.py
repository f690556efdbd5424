"""Shapes and strides, apart from any memory: what an op rearranges before it launches a kernel."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from tvm_tile.engines.addressing import ALIGNMENT
from tvm_tile.tile.ranges import MAX_EXTENT

from .dtypes import ITEMSIZES


class View(NamedTuple):
    """Axes on the memory of the array called `name`, from its first element. Strides count elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pointer_aligned: bool = True
    static: tuple[int, ...] = ()
    """The axes, counted from the end, whose lengths are compiled into the kernel."""

    @staticmethod
    def dense(name: str, dtype: str, shape: Sequence[int]) -> "View":
        return View(name, dtype, tuple(shape), tuple(prod(shape[n + 1 :]) for n in range(len(shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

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
        return self.take([*[None] * (ndim - self.ndim), *range(self.ndim)])

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        own = self.with_rank(len(shape))
        if own.ndim > len(shape) or any(a not in (1, b) for a, b in zip(own.shape, shape, strict=True)):
            raise ValueError(f"{self.name} of shape {self.shape} does not broadcast to {tuple(shape)}")
        strides = (0 if extent == 1 else s for extent, s in zip(own.shape, own.strides, strict=True))
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def merge(self, groups: Iterable[Sequence[int]]) -> "View":
        """One axis for each group of axes that `runs` found. An empty group is an axis of length 1."""
        groups = [[axis for axis in group if self.shape[axis] != 1] for group in groups]
        shape = tuple(prod(self.shape[axis] for axis in group) for group in groups)
        return self._replace(shape=shape, strides=tuple(self.strides[g[-1]] if g else 0 for g in groups))

    def fixed(self, *axes: int) -> "View":
        """With the lengths of these axes compiled in. Call it last, once the axes are in place."""
        return self._replace(static=tuple(axis % self.ndim - self.ndim for axis in axes))

    def unaligned(self) -> "View":
        """Never taken to be aligned. It saves a variant where the kernel would gain nothing."""
        return self._replace(pointer_aligned=False)

    @property
    def has_unit_stride(self) -> bool:
        """Whether the elements along the last axis are neighbours."""
        return self.ndim > 0 and (self.strides[-1] == 1 or self.shape[-1] == 1 or self.size == 0)

    @property
    def is_aligned(self) -> bool:
        """Whether 16-byte vectors and TMA can address it, as `Arrays.is_aligned` and `TensorMaps.box` ask."""
        if not (self.pointer_aligned and self.has_unit_stride and self.size):
            return False
        count = ALIGNMENT // self.itemsize
        outer = [s for extent, s in zip(self.shape[:-1], self.strides, strict=False) if extent > 1]
        repeats_rows = self.ndim > 1 and self.shape[-2] > 1 and self.strides[-2] == 0
        return (
            self.shape[-1] % count == 0
            and not repeats_rows
            and all(0 <= s < count << 31 and s % count == 0 for s in outer)
        )


def runs(axes: Iterable[int], *views: View) -> list[list[int]]:
    """Cut `axes` into the fewest runs that are each one evenly spaced axis in all of `views`."""
    shape = views[0].shape
    found: list[list[int]] = []
    for axis in axes:
        if shape[axis] == 1:
            continue
        if found and _continues(found[-1], axis, views):
            found[-1].append(axis)
        else:
            found.append([axis])
    return found


def _continues(run: list[int], axis: int, views: Sequence[View]) -> bool:
    shape = views[0].shape
    length = prod(shape[each] for each in (*run, axis))
    follows = all(view.strides[run[-1]] == view.strides[axis] * shape[axis] for view in views)
    return length == 0 or (follows and length <= MAX_EXTENT)
