"""The part of a tile that a view shows: a rectangle with constant bounds, perhaps transposed."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr


def split_offset(index: Expr) -> tuple[Expr, int]:
    """An index as `term + constant`."""
    if isinstance(index, tirx.Add) and isinstance(index.b, tirx.IntImm):
        term, offset = split_offset(index.a)
        return term, offset + int(index.b)
    return index, 0


@dataclass(frozen=True, eq=False)
class Part:
    tile: Buffer
    origin: tuple[int, int] = (0, 0)
    """The tile's own row and column of the part's first element."""
    transposed: bool = False

    @staticmethod
    def read_by(value: Expr, position: Sequence[Expr]) -> "Part | None":
        """The part whose element at `position` is `value`, if there is one."""
        if not isinstance(value, ir.Load) or not len(value.indices) == len(position) == 2:
            return None
        (row_term, row), (column_term, column) = map(split_offset, value.indices)
        if ir.same([row_term, column_term], list(position)):
            return Part(value.source, (row, column))
        if ir.same([column_term, row_term], list(position)):
            return Part(value.source, (row, column), transposed=True)
        return None

    def along_tile(self, pair: Sequence[Expr]) -> tuple[Expr, Expr]:
        """A position or a shape of the part, in the order of the tile's axes."""
        first, second = pair
        return (second, first) if self.transposed else (first, second)

    def element(self, *position: Expr) -> Expr:
        row, column = self.along_tile(position)
        return self.tile[row + self.origin[0], column + self.origin[1]]

    def moved(self, *corner: int) -> "Part":
        """The part that starts at a position of this one."""
        down, right = self.along_tile(corner)
        return Part(self.tile, (self.origin[0] + down, self.origin[1] + right), self.transposed)

    @property
    def T(self) -> "Part":
        return Part(self.tile, self.origin, not self.transposed)

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether the tile has all of a part of this shape."""
        spans = zip(self.origin, self.along_tile(shape), self.tile.shape, strict=True)
        return all(0 <= start <= int(extent) - length for start, length, extent in spans)

    def is_whole(self, shape: Sequence[int]) -> bool:
        """Whether a part of this shape is all of the tile, in either order."""
        return self.origin == (0, 0) and self.along_tile(shape) == tuple(map(int, self.tile.shape))

    def is_same(self, shape: Sequence[int]) -> bool:
        """Whether a part of this shape is the tile just as it is."""
        return self.is_whole(shape) and not self.transposed
