"""Which thread holds which element of a tile, and in which register."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from tvm_tile import display, ir
from tvm_tile.ir import Code, Expr

from .instructions import THREAD, thread


@dataclass(frozen=True)
class Digit:
    """One digit of a coordinate. A step in it moves `stride` threads or `stride` registers."""

    extent: int
    stride: int
    in_threads: bool = False

    def of_thread(self) -> Expr:
        """The digit's value for the running thread."""
        return thread() // self.stride % self.extent


class _Weighted(NamedTuple):
    axis: int
    weight: int
    """What a step in the digit adds to the coordinate."""
    digit: Digit


@dataclass(frozen=True)
class Layout:
    """Each coordinate of an element, as digits with the most significant first."""

    axes: tuple[tuple[Digit, ...], ...] = ((), ())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(digit.extent for digit in digits) for digits in self.axes)

    @property
    def registers(self) -> int:
        """How many elements each thread holds."""
        return prod(digit.extent for _, _, digit in self._digits() if not digit.in_threads)

    @property
    def warps_across(self) -> int:
        """How many warps share each row of a matrix."""
        return self.warps_along(1)

    def warps_along(self, axis: int) -> int:
        return prod(digit.extent for digit in self.axes[axis] if digit.in_threads and digit.stride >= 32)

    def contains(self, part: "Layout", origin: Sequence[int]) -> bool:
        """Whether the same threads hold a part that starts at `origin` as `part` would give it to."""

        def in_threads(layout: Layout) -> list[tuple[int, int, Digit]]:
            return [(axis, weight, digit) for axis, weight, digit in layout._digits() if digit.in_threads]

        own = in_threads(self)
        is_in_step = all(origin[axis] % (weight * digit.extent) == 0 for axis, weight, digit in own)
        return is_in_step and own == in_threads(part)

    @property
    def T(self) -> "Layout":
        return Layout(self.axes[::-1])

    def __str__(self) -> str:
        threads = prod(self.shape) // self.registers
        return f"{'x'.join(map(str, self.shape))} over {threads} threads, {self.registers} in each"

    def _repr_html_(self) -> str:
        rows, columns = (range(min(extent, 16)) for extent in (*self.shape, 1)[:2])
        cells = [[i, *("{}:{}".format(*self.holder(i, j)) for j in columns)] for i in rows]
        corner = ", for the first 16 rows and columns" if max(self.shape) > 16 else ""
        return display.table(f"{self}. Cells are thread:register{corner}.", ["", *columns], cells)

    def repeat(self, axis: int, extent: int) -> "Layout":
        """`extent` copies along an axis, in further registers."""
        return self._prepend(axis, Digit(extent, self.registers))

    def spread(self, axis: int, extent: int, stride: int) -> "Layout":
        """`extent` copies along an axis, in threads `stride` apart."""
        return self._prepend(axis, Digit(extent, stride, in_threads=True))

    def _prepend(self, axis: int, digit: Digit) -> "Layout":
        axes = list(self.axes)
        axes[axis] = (digit, *axes[axis]) if digit.extent > 1 else axes[axis]
        return Layout(tuple(axes))

    def rows(self) -> "Layout":
        """The layout of one value for each row, held by every thread that has part of the row."""
        return Layout(self.axes[:1]).compact()

    def columns(self) -> "Layout":
        """The same for each column."""
        return self.T.rows()

    def tiled(self, pieces: "Layout") -> "Layout":
        """Copies of this layout, dealt out as `pieces` deals out elements."""
        layout = self
        for axis, _, digit in reversed(pieces._digits()):
            layout = layout._prepend(axis, digit) if digit.in_threads else layout.repeat(axis, digit.extent)
        return layout

    def compact(self) -> "Layout":
        """The same threads, with registers numbered from 0 without gaps."""
        return Layout(((),) * len(self.axes)).tiled(self)

    def cut(self, shape: Sequence[int]) -> tuple["Layout", "Layout"]:
        """The layout of the pieces of `shape`, and the layout within one."""
        outer, inner = [], []
        for digits, size in zip(self.axes, shape, strict=True):
            rest, low = list(digits), list[Digit]()
            while size > 1:
                digit = rest.pop()
                taken = min(size, digit.extent)
                assert digit.extent % taken == size % taken == 0, f"{shape} does not divide {self}"
                low.insert(0, replace(digit, extent=taken))
                if taken < digit.extent:
                    rest.append(replace(digit, extent=digit.extent // taken, stride=digit.stride * taken))
                size //= taken
            outer.append(tuple(rest))
            inner.append(tuple(low))
        return Layout(tuple(outer)), Layout(tuple(inner))

    def _digits(self) -> list[_Weighted]:
        return [
            _Weighted(axis, prod(lower.extent for lower in digits[n + 1 :]), digit)
            for axis, digits in enumerate(self.axes)
            for n, digit in enumerate(digits)
        ]

    def _sum(self, position: Sequence[Any], in_threads: bool) -> Any:
        chosen = (each for each in self._digits() if each.digit.in_threads == in_threads)
        return sum(position[axis] // weight % digit.extent * digit.stride for axis, weight, digit in chosen)

    def holder(self, *position: int) -> tuple[int, int]:
        """The first thread that holds an element, and its register."""
        return self._sum(position, True), self._sum(position, False)

    def register(self, *position: Expr) -> Expr:
        """The register of an element that the running thread holds."""
        # A register's number is the same in every thread, and must be known at compile time.
        first = [ir.replace_calls(each, THREAD, lambda _: ir.i32(0)) for each in position]
        return ir.i32(self._sum(first, False))

    def is_first_holder(self) -> Expr:
        """Whether no earlier thread holds the same elements."""
        parts = (digit.of_thread() * digit.stride for _, _, digit in self._digits() if digit.in_threads)
        return thread() == sum(parts)

    def run(self, axis: int) -> int:
        """How many neighbours along an axis a thread holds in neighbouring registers."""
        last = self.axes[axis][-1] if self.axes[axis] else None
        return last.extent if last and last.stride == 1 and not last.in_threads else 1

    def _first(self) -> list[Expr]:
        """The position of the running thread's first element."""
        position: list[Expr] = [ir.i32(0)] * len(self.axes)
        for axis, weight, digit in self._digits():
            if digit.in_threads:
                position[axis] += digit.of_thread() * weight
        return position

    def _held(self) -> list[_Weighted]:
        """The digits that count registers, the fastest first."""
        held = (each for each in self._digits() if not each.digit.in_threads)
        return sorted(held, key=lambda each: each.digit.stride)

    def positions(self) -> list[tuple[Expr, ...]]:
        """Where each of the running thread's elements lies, in the order of their registers."""
        found = [self._first()]
        for axis, weight, digit in self._held():
            found = [moved(each, axis, n * weight) for n in range(digit.extent) for each in found]
        return [tuple(each) for each in found]

    def each(self, body: Callable[..., Code]) -> Code:
        """`body(i, j)` for each element of the running thread, unrolled."""
        held = self._held()

        def nest(position: list[Expr], left: int) -> Code:
            if left == 0:
                return body(*position)
            axis, weight, digit = held[left - 1]
            return ir.unrolled(digit.extent, lambda u: nest(moved(position, axis, u * weight), left - 1))

        return nest(self._first(), len(held))

    def each_run(self, axis: int, length: int, body: Callable[..., Code]) -> Code:
        """`body(i, j)` for the first of every `length` elements along an axis."""
        outer, _ = self.cut([length if n == axis else 1 for n in range(len(self.axes))])

        def first_of_run(*position: Expr) -> Code:
            # Along the axis, `outer` counts runs and not elements.
            return body(*moved(position, axis, position[axis] * (length - 1)))

        return outer.each(first_of_run)


def moved(position: Sequence[Expr], axis: int, distance: Expr) -> list[Expr]:
    return [each + distance if n == axis else each for n, each in enumerate(position)]


def mma_operand(itemsize: int) -> Layout:
    """A warp's 16 rows by 32 bytes of an mma.sync or wgmma operand. A register holds 4 bytes of a row."""
    return Layout().repeat(1, 4 // itemsize).spread(1, 4, 1).spread(0, 8, 4).repeat(0, 2).repeat(1, 2)


MMA = mma_operand(2)
"""A warp's 16x16 of an mma.sync or wgmma accumulator, and of a 16-bit left operand."""

BOUNCE = {
    # Neighbouring lanes take rows two apart, which are in different banks of the warp's slice.
    "split_rows": Layout().repeat(1, 4).spread(1, 4, 1).spread(0, 2, 16).spread(0, 4, 4).repeat(0, 2),
    "contiguous": Layout().repeat(1, 8).spread(1, 2, 1).spread(0, 16, 2),
    # Also one row for each lane. The two lanes of a row take runs of 4 in turn, and so meet no bank twice.
    "interleaved": Layout().repeat(1, 4).spread(1, 2, 1).repeat(1, 2).spread(0, 16, 2),
}
"""A warp's register copy of a 16x16 WMMA fragment."""

SIMT = Layout().repeat(1, 4).spread(1, 4, 8).spread(0, 8, 1)
"""A warp's 8x16 of a product on plain FMA units. Lanes that read together share their columns."""
