"""Where a tile's elements come from: one value, or a window on an array."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Literal

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import call

from . import snapshots
from .formulas import Elementwise
from .numbers import number
from .primitives import FILLED, INSIDE, STRIDED, role_of
from .sharing import compact
from .tracing import in_kernel, is_tracing, trace_several
from .values import ScriptValue, as_now


def check_shape(shape: int | Sequence[int], ranks: tuple[int, ...]) -> tuple[int, ...]:
    extents = list(shape) if isinstance(shape, Sequence) else [shape]
    sizes = [ir.constant(e) if isinstance(e, int | tirx.IntImm) else None for e in extents]
    if len(sizes) not in ranks or not all(size and size > 0 for size in sizes):
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"shape must be {wanted} positive integers known at build time, not {shape}")
    return tuple(size for size in sizes if size)


class Filled(ScriptValue):
    """One value everywhere. It is read-only, and takes no memory and no loads."""

    def __init__(self, value: float | Expr = 0) -> None:
        (self.value,) = as_now([value])

    def element(self, dtype: str) -> Expr:
        return call(FILLED, number("Filled", self.value, dtype))


def coordinate(value: Expr) -> Expr:
    """An index as int32. One beyond that range stays outside every array; a cast would wrap it round."""
    if isinstance(value, int) or ir.dtype_of(value) not in ("uint32", "int64", "uint64"):
        return ir.i32(value)
    dtype = ir.dtype_of(value)
    value = tirx.min(value, ir.cast(dtype, 2**31 - 1))
    return ir.i32(tirx.max(value, ir.i64(-(2**30))) if dtype == "int64" else value)


class Strided(Elementwise):
    """A window of `shape` on `buffer`, whose first element is `buffer[origin]`.

    Its rows and columns run along `axes`, by default the buffer's last. `origin` may be a function
    that gives each row's first element, to gather rows. The window may reach past the end of the
    buffer, or past `valid`, a count of rows and of columns: there, loads give `fill` and stores do nothing.

    A slice such as `A[h, r : r + 64, :]` serves as a window, and may stand for the first three arguments.
    """

    def __init__(
        self,
        buffer: Buffer,
        origin: Sequence[Expr] | Callable[[Expr], Sequence[Expr]] | None = None,
        shape: int | Sequence[int] | None = None,
        *,
        axes: Sequence[int] | None = None,
        valid: Sequence[Expr | None] | None = None,
        fill: float | Expr = 0,
    ) -> None:
        if isinstance(buffer, tvm.ir.TensorRegion) and origin is None and shape is None and axes is None:
            origin, shape, axes = _sliced(buffer)
            buffer = buffer.source
        if origin is None or shape is None:
            raise TypeError("Strided: give a slice, or a buffer with an origin and a shape")
        if not tirx.is_buffer_var(buffer) or role_of(buffer):
            raise TypeError(f"Strided: buffer must be a buffer of the function, not {type(buffer).__name__}")
        self.buffer = buffer
        self.shape = check_shape(shape, (1, 2))
        self.dtype = ir.dtype_of(buffer)
        fill = number("Strided: fill", fill, self.dtype)
        rank = len(buffer.shape)
        axes = range(-len(self.shape), 0) if axes is None else axes
        if not all(-rank <= axis < rank for axis in axes) or len({a % rank for a in axes}) != len(self.shape):
            raise ValueError(
                f"Strided: axes must be {len(self.shape)} of the buffer's {rank} axes, not {axes}"
            )
        self.axes = tuple(axis % rank for axis in axes)
        self._row = row = ir.Var("row", "int32")
        self._is_gather = callable(origin)
        self._transposed = False
        starts = self._coordinates(trace_several("origin", origin, row) if callable(origin) else origin)
        counts = list(valid or [None] * len(self.shape))
        if len(counts) != len(self.shape) or (self._is_gather and counts[0] is None):
            raise ValueError("Strided: valid needs an entry for each axis, and gathered rows need a count")
        if self._is_gather:  # It reads its table row by row, as the window is used.
            self._starts = as_now(starts, with_arrays=False)
            if in_kernel() and not is_tracing():
                self._starts = [snapshots.watching(each) for each in self._starts]
            self.fill, *counts = as_now([fill, *counts])
        else:
            self.fill, *rest = as_now([fill, *counts, *starts])
            counts, self._starts = rest[: len(counts)], rest[len(counts) :]
        self.origin = self._start_of(ir.i32(0))
        self.valid = [self._valid(n, count) for n, count in enumerate(counts)]

    def _valid(self, n: int, count: Expr | None) -> Expr:
        """How much of the window's `n`th axis lies inside both the buffer and `count`."""
        if self._is_gather and n == 0:
            return coordinate(count)
        axis = self.axes[n]
        left = ir.i32(self.buffer.shape[axis]) - self.origin[axis]
        if ir.mentions(self._starts[axis], self._row):
            left = ir.i32(self.shape[n])  # Each row has an end of its own.
        return left if count is None else tirx.min(left, coordinate(count))

    def _coordinates(self, origin: Sequence[Expr]) -> list[Expr]:
        if len(origin) != len(self.buffer.shape):
            raise ValueError(
                f"Strided: origin has {len(origin)} indices, but the buffer has {len(self.buffer.shape)} axes"
            )
        indices = [coordinate(compact(index)) for index in origin]
        if any(ir.proves(index < 0) for index in indices):
            raise ValueError("Strided: origin must not be negative")
        return indices

    def _start_of(self, row: Expr) -> list[Expr]:
        """Where a gathered row starts."""
        return [ir.substitute(each, {self._row: ir.i32(row)}) for each in self._starts]

    @property
    def order(self) -> Literal["row", "column"]:
        """The major order: "column" if the window's columns, not its rows, are contiguous in memory."""
        return "column" if len(self.axes) == 2 and self.axes[0] > self.axes[1] else "row"

    @property
    def T(self) -> "Strided":
        """The same memory with rows and columns exchanged."""
        other = copy(self)
        other.shape, other.axes, other.valid = self.shape[::-1], self.axes[::-1], self.valid[::-1]
        other._transposed = not self._transposed
        return other

    def element(self, *position: Expr) -> Expr:
        steps = list(zip(self.axes, position, strict=True))
        indices = list(self.origin)
        if self._is_gather:
            _, row = steps.pop(-1 if self._transposed else 0)
            indices = self._start_of(row)
        for axis, step in steps:
            indices[axis] = indices[axis] + step
        column = (position[1], self.valid[1]) if len(position) == 2 else (0, 1)
        inside = call(INSIDE, position[0], self.valid[0], *column)
        return call(STRIDED, self.buffer[tuple(indices)], inside, self.fill)


def _sliced(region: Expr, rank: int | None = None) -> tuple[list[Expr], list[int], list[int]]:
    """A slice's origin, shape and axes. TVM keeps no difference between `A[i]` and `A[i : i + 1]`.

    So its axes are those longer than 1, and then as many of the last others as `rank` needs.
    """
    name, lengths = region.source.name, []
    for axis, span in enumerate(region.region):
        length = ir.constant(span.extent)
        if length is None:
            raise ValueError(
                f"a slice of {name!r} needs a constant length on axis {axis}, as `start : start + 64` has"
            )
        lengths.append(length)
    axes = [axis for axis, length in enumerate(lengths) if length != 1]
    if len(axes) > 2:
        raise ValueError(f"a window has one or two axes, and this slice of {name!r} has the shape {lengths}")
    others = [axis for axis, length in enumerate(lengths) if length == 1]
    while len(axes) < (rank or 1) and others:
        axes = sorted([*axes, others.pop()])
    return [span.min for span in region.region], [lengths[axis] for axis in axes], axes


def as_window(source: Any, rank: int | None = None) -> Any:
    """A slice of a buffer as a window. Anything else stays as it is."""
    if not isinstance(source, tvm.ir.TensorRegion):
        return source
    origin, shape, axes = _sliced(source, rank)
    return Strided(source.source, origin, shape, axes=axes)
