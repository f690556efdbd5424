"""The kernel of rotary position embeddings. PyTorch takes seven calls for them, which a decode step feels."""

from collections.abc import Sequence
from typing import Any, Self

from tvm_tile import tile as tt
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.fields import option, reads, writes
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.rowwise.normalise import FLOATS
from tvm_tile.tile.primitives import accumulator_dtype

_HEADS = 8
"""A block's, which share a position."""


class Rotary(WholeOp, name="compiled.rotary"):
    """Y = X * Cos + [-X2, X1] * Sin, where X1 and X2 are the halves of the last axis.

    X is [batch, heads, length, dim]. Cos and Sin have one head, and may have one entry for the whole batch.
    """

    X: View = reads(FLOATS)
    Cos: View = reads(FLOATS)
    Sin: View = reads(FLOATS)
    Y: View = writes(FLOATS)
    order: tuple[int, ...] = option((0, 1, 2, 3), only="arrays")

    def results(self) -> Results:
        return {"Y": (self.X.shape, self.X.dtype)}

    def memory_order(self, name: str) -> Sequence[int]:
        return self.order

    def from_arrays(self) -> Self:
        batch, _, length, dim = self.X.shape
        tables = self.arrays("Cos", "Sin").items()
        return self.replace(**{name: x.broadcast_to((batch, 1, length, dim)) for name, x in tables})

    def specialised(self, plan: Any) -> Self:
        return self.replace(**{name: x.fixed(-1) for name, x in self.arrays("X", "Cos", "Sin", "Y").items()})

    def describe(self, plan: Any, target: Any) -> None:
        (batch, heads, length, dim), wide = op.shape_of(self.X), accumulator_dtype(self.X.dtype)
        half = dim // 2
        width = -(-half // 16) * 16
        with tt.grid(batch, length, op.ceildiv(heads, _HEADS), engine=self.engine, name="rotary") as (
            b,
            i,
            n,
        ):

            def heads_from(array: View, start: int) -> tt.Strided:
                origin = b, n * _HEADS, i, start
                return tt.Strided(array.buffer, origin, (_HEADS, width), axes=(1, 3), valid=(None, half))

            def table_from(array: View, start: int) -> tt.ColumnWise:
                return tt.ColumnWise(tt.Strided(array.buffer, (b, 0, i, start), width), dtype=wide)

            x1, x2 = (tt.Tile(heads_from(self.X, start), dtype=wide) for start in (0, half))
            x1.store(heads_from(self.Y, 0), x1 * table_from(self.Cos, 0) - x2 * table_from(self.Sin, 0))
            x2.store(
                heads_from(self.Y, half), x2 * table_from(self.Cos, half) + x1 * table_from(self.Sin, half)
            )
