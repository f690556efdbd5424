"""The matmul's tiles, over rows that only the device knows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines import Unsupported
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import in_groups
from tvm_tile.schedules.matmul.epilogue import Epilogue
from tvm_tile.schedules.matmul.kernel import Corner, Matrices, Product, Shape, store
from tvm_tile.schedules.matmul_plan import MatmulPlan

from .offsets import Groups

_TOGETHER = 8
"""Neighbouring blocks take so many tiles of rows, which share their weights in L2 if they share a group."""


@dataclass(frozen=True)
class _Rows(Matrices):
    """`count` rows of a buffer of two axes, from the `first` on."""

    first: Expr
    count: Expr

    @staticmethod
    def of(whole: Matrices, first: Expr, count: Expr) -> "_Rows":
        return _Rows(whole.buffer, whole.transposed, (), first, count)

    def window(self, outer: Sequence[Expr], corner: Corner, shape: Shape) -> tt.Strided:
        if self.transposed:
            return self.T.window(outer, corner[::-1], shape[::-1]).T
        row, column = corner
        return tt.Strided(self.buffer, (self.first + row, column), shape, valid=(self.count - row, None))


def _refuse_sharing(plan: MatmulPlan) -> None:
    if plan.fill or plan.cluster > 1:
        raise Unsupported("a plan for a grouped product can have neither a fill nor a cluster")


def grouped_rows(product: Product, offsets: Buffer) -> None:
    """A product in which each group of C's rows has its own matrix of the batch."""
    plan, c = product.plan, product.c
    _refuse_sharing(plan)
    rows, columns = map(ir.i32, c.buffer.shape)
    height, width = (plan.columns, plan.rows) if c.transposed else (plan.rows, plan.columns)
    groups = Groups.for_engine(plan.engine, offsets, rows)
    down, across = groups.most_tiles(height), op.ceildiv(columns, width)

    def ordered(row: Expr, column: Expr) -> Corner:
        return (column, row) if c.transposed else (row, column)

    with product.grid(down * across) as (index, _):
        line, part = in_groups(index, down, across, _TOGETHER)
        tile = groups.tile(line, height)
        # The operand's tile runs on into the next group, as TMA needs. Those rows are not stored.
        steps = tirx.Select(tile.count > 0, product.steps, 0)
        total = product.sums([tile.group], ordered(tile.first, part * width), 0, steps)
        result = _Rows.of(c, tile.first, tile.count)
        store(total, result, [], ordered(ir.i32(0), part * width), Epilogue(product.sum_dtype))


def grouped_depth(product: Product, offsets: Buffer) -> None:
    """A product in which each matrix of C's batch sums over its own group of the operands' rows."""
    a, b, c = product.a, product.b, product.c
    assert isinstance(a, Matrices) and isinstance(b, Matrices)
    _refuse_sharing(product.plan)
    groups = Groups.for_engine(product.plan.engine, offsets, product.k)
    with product.grid(*c.batch, prod(product.clusters)) as (group, index, rank):
        _, first, count = groups.whole(group)
        own = replace(product, a=_Rows.of(a, first, count), b=_Rows.of(b, first, count), k=count)
        corner = product.corner(index, rank)
        store(own.sums([], corner, 0, own.steps), c, [group], corner, Epilogue(product.sum_dtype))
