"""Forms of a contraction's operands that the CPU loads faster than it gathers them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import quotient, remainder
from tvm_tile.schedules.matmul.kernel import Corner, Implicit, Matrices, Shape

from .formula import Extents
from .indices import Access, Group, access_of


@dataclass(frozen=True)
class InRuns:
    """An operand whose depth is several runs, such as the rows of a window. Each step lies within one.

    So only scalars are divided to find an element, and a line of a tile is one run of memory.
    """

    operand: Matrices | Implicit
    """For one run. The last axes of its batch say which."""
    counts: Sequence[int]
    """The lengths of those axes but the first, and then that of a run, rounded up to whole steps."""

    @property
    def dtype(self) -> str:
        return self.operand.dtype

    def query(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Query:
        run, start = self._locate(corner[1])
        return self.operand.query([*outer, *run], (corner[0], start), shape)

    def right_operand(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Key | tt.Value:
        run, start = self._locate(corner[0])
        return self.operand.right_operand([*outer, *run], (start, corner[1]), shape)

    def _locate(self, depth: Expr) -> tuple[list[Expr], Expr]:
        index = list[Expr]()
        for count in reversed(self.counts):
            index.insert(0, remainder(depth, count))
            depth = quotient(depth, count)
        return [depth, *index[:-1]], index[-1]


class PanelAccess(NamedTuple):
    """How a read moves, with two axes in the place of its columns."""

    access: Access
    panel: Group
    column: Group


def panel_access(factor: Expr, columns: Group, extents: Extents) -> PanelAccess | None:
    """For a read such as `w[j // 64, k, j % 64]`, of weights that were packed beforehand."""
    last = factor.indices[-1] if isinstance(factor, ir.Load) and len(factor.indices) else None
    if len(columns) != 1 or not (isinstance(last, tirx.FloorMod) and last.a.same_as(columns[0])):
        return None
    width, count = ir.constant(last.b), ir.constant(extents[columns[0]])
    if width not in (16, 32, 64) or count is None:
        return None
    panel, column = ir.Var("panel", "int64"), ir.Var("column", "int64")
    split = {axis: extent for axis, extent in extents.items() if axis is not columns[0]}
    split |= {panel: ir.i64(op.ceildiv(count, width)), column: ir.i64(width)}
    # The last panel is read whole, so the array must hold all of it.
    access = access_of(ir.substitute(factor, {columns[0]: panel * width + column}), split)
    is_whole = ir.constant(factor.source.shape[-1]) == width
    return PanelAccess(access, (panel,), (column,)) if access is not None and is_whole else None
