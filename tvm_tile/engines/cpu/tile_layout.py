"""How the CPU engine lays tiles out in memory, and the axis along which its vectors run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, gcd

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import Arrangement
from tvm_tile.engines.storage import Plain
from tvm_tile.ir import Expr
from tvm_tile.tile.primitives import STRIDED
from tvm_tile.tile.reduce_range import strides_of

from .isa import Isa

CACHE_LINE = 64


@dataclass(frozen=True, kw_only=True)
class TileLayout(Plain):
    """A tile as lines of cells, contiguous along `axis`. A cell is one element, widened, or several."""

    shape: tuple[int, ...]
    """In cells."""
    dtype: str
    """Of a cell."""
    axis: int
    panel: int = 0
    """If not 0, lines are cut to this length, so that a microkernel reads one panel from start to end."""
    per_cell: tuple[int, int] = (1, 1)
    """How many neighbours along each axis share a 32-bit cell."""
    is_offset: bool = False
    """Whether bytes are held unsigned, with 128 added."""
    in_place: bool = False
    """Whether the tile is read where it lies in its array, whenever its window is whole."""
    strip: int = 0
    """If not 0, at most this many lines are held: the product packs each strip just before it uses it."""
    is_read_once: bool = False
    """Whether each strip meets only one register tile, and so has no need to stay in L1."""
    is_streamed: bool = False
    """Whether the tile is never stored: its product reads its source."""
    is_quantized: bool = False
    """Whether its value is a block of packed weights."""
    rounds_partner: bool = False
    """Whether the product of those weights rounds its other operand to int8."""

    @property
    def shares_cells(self) -> bool:
        return self.per_cell != (1, 1)

    @property
    def lines(self) -> int:
        """How many are held."""
        if self.is_streamed:
            return 0
        return self.strip or (self.shape[1 - self.axis] if len(self.shape) == 2 else 1)

    @property
    def pitch(self) -> int:
        """Cells from one line to the next. Lines a large power of two apart would share their cache sets."""
        length, size = self.shape[self.axis], ir.itemsize(self.dtype)
        if self.panel:
            return self.panel
        return length + CACHE_LINE // size if length * size % 512 == 0 else length

    @property
    def size(self) -> int:
        if not self.panel:
            return self.lines * self.pitch
        return ceil(self.shape[self.axis] / self.panel) * self._panel_size

    @property
    def _panel_size(self) -> int:
        """A spare line keeps panels out of each other's cache sets."""
        return (self.lines + 1) * self.panel

    def offset(self, position: Sequence[Expr], pitch: Expr) -> Expr:
        along = ir.i64(position[self.axis])
        if len(position) == 1:
            return along
        if self.panel and self.panel < self.shape[self.axis]:
            panel = along >> ir.i64(self.panel.bit_length() - 1)
            along = panel * self._panel_size + (along & ir.i64(self.panel - 1))
        return ir.i64(position[1 - self.axis]) * pitch + along


@dataclass(kw_only=True)
class CpuArrangement(Arrangement):
    """The CPU engine's choices for one kernel."""

    isa: Isa
    lanes: int
    axis: int
    """The axis of a Tile along which vectors run."""
    tiles: dict[str, TileLayout] = field(default_factory=dict)

    def lanes_in(self, extent: int) -> int:
        """The longest vector that divides an extent."""
        return gcd(self.lanes, extent)


def slope(index: Expr, var: Expr) -> int | None:
    """How much `index` grows with each step of `var`, if that is a constant."""
    if index.same_as(var):
        return 1
    if not ir.mentions(index, var):
        return 0
    if isinstance(index, tirx.Cast) and ir.dtype_of(index) in ("int32", "int64"):
        return slope(index.value, var)
    if not isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    a, b = slope(index.a, var), slope(index.b, var)
    if a is None or b is None:
        return None
    if not isinstance(index, tirx.Mul):
        return a + b if isinstance(index, tirx.Add) else a - b
    factor = index.b if a else index.a
    return (a or b) * int(factor.value) if isinstance(factor, tirx.IntImm) else None


def memory_axis(elements: Sequence[Expr], position: Sequence[Expr]) -> int | None:
    """The axis of a matrix along which neighbours lie closest, in the first element that moves with both."""
    if len(position) != 2:
        return None
    for element in elements:
        units = [ir.constant(stride) == 1 for stride in strides_of(element.source)]
        moving = [
            [(units[n], n) for n, index in enumerate(element.indices) if ir.mentions(index, var)]
            for var in position
        ]
        if all(moving):
            return int(max(moving[1]) >= max(moving[0]))
    return None


def limits_of(inside: Expr) -> tuple[Expr, Expr]:
    """The rows and the columns that a `tt.inside` call admits."""
    _, rows, _, columns = inside.args
    return rows, columns


def window_of(value: Expr) -> Expr | None:
    """The `tt.strided` call that a value is, but for casts."""
    while isinstance(value, tirx.Cast):
        value = value.value
    return value if ir.is_call(value, STRIDED) else None
