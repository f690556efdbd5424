"""Each block finds its own rows among the groups' offsets, so they never leave the device."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines import choose
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import assign, clamp, quotient, variable
from tvm_tile.tile.checks import checked


class GroupRows(NamedTuple):
    """Some rows of one group. There are none if the offsets are bad, since a failure may take a while."""

    group: Expr
    first: Expr
    count: Expr


def _sum(start: Expr, stop: Expr, term: Callable[[Expr], Expr]) -> Expr:
    """On a GPU, a warp's lanes share the terms of such a loop."""
    total = variable("sum")
    with ir.builder.serial(start, stop) as index:
        assign(total, total + term(index))
    return total


@dataclass(frozen=True)
class Groups:
    offsets: Buffer
    rows: Expr
    """Of all the groups together."""
    is_checked: bool = False
    """Whether an earlier kernel fails for bad offsets. If not, each block checks them."""

    @staticmethod
    def for_engine(engine: str, offsets: Buffer, rows: Expr) -> "Groups":
        """Call it outside `tt.grid`. Where a check would slow the products, one warp makes it before them."""
        if choose(engine, attrgetter("checks_freely")):
            return Groups(offsets, rows)
        with tt.grid(1, warps=(1, 1), name="check"):
            Groups(offsets, rows)._check()
        return Groups(offsets, rows, is_checked=True)

    @property
    def count(self) -> Expr:
        return ir.i32(self.offsets.shape[0]) - 1

    def most_tiles(self, height: int) -> Expr:
        """How many tiles of `height` rows the groups can need. Call it outside `tt.grid`."""
        rows = ir.i64(self.rows)
        most = tirx.min((rows + ir.i64(self.count) * (height - 1)) // height, rows)
        return op.bound(ir.i32(most), "row_tiles")

    def whole(self, group: Expr) -> GroupRows:
        is_good = self._check()
        first, count = (tirx.Select(is_good, each, 0) for each in (self._start(group), self._length(group)))
        return GroupRows(group, tt.scalar(first, "first"), tt.scalar(count, "count"))

    def tile(self, n: Expr, height: int) -> GroupRows:
        """The `n`th tile, if each group's follow those of the one before. Those past the last are empty."""

        def tiles(group: Expr) -> Expr:
            return quotient(ir.u32(self._length(group)) + ir.u32(height - 1), height)

        is_good = self._check()
        # The tile is in one of `span` groups from `group` on, and `earlier` tiles come before those.
        group, earlier, span = variable("group"), variable("earlier"), variable("span")
        assign(span, tirx.Select(is_good, self.count, 1))
        halvings = 31 - tirx.clz(2 * self.count - 1)
        with ir.builder.serial(halvings, annotations={"pragma_unroll": 1}):
            half = tt.scalar(span >> 1, "half")
            reached = tt.scalar(earlier + _sum(group, group + half, tiles), "reached")
            assign(span, tirx.Select(reached <= n, span - half, half))
            assign(group, tirx.Select(reached <= n, group + half, group))
            assign(earlier, tirx.Select(reached <= n, reached, earlier))
        exists = tt.scalar(ir.i32(tirx.all(is_good, n - earlier < tiles(group))), "exists") != 0
        skipped = tt.scalar(tirx.Select(exists, n - earlier, 0) * height, "skipped")
        first = tirx.Select(exists, self._start(group) + skipped, 0)
        count = tirx.Select(exists, clamp(self._length(group) - skipped, 0, height), 0)
        return GroupRows(tt.scalar(group, "found"), tt.scalar(first, "first"), tt.scalar(count, "count"))

    def _start(self, group: Expr) -> Expr:
        return ir.i32(self.offsets[group])

    def _length(self, group: Expr) -> Expr:
        return ir.i32(ir.u32(self.offsets[group + 1]) - ir.u32(self.offsets[group]))

    def _check(self) -> Expr:
        """Whether the offsets are good, in a kernel that fails if not."""
        if self.is_checked:
            return ir.cast("bool", True)
        offsets = self.offsets
        falls = _sum(0, self.count, lambda group: ir.i32(offsets[group] > offsets[group + 1]))
        rules = {
            "offsets must start at 0": offsets[0] == 0,
            "offsets must not fall": falls == 0,
            "offsets must end at the count of rows": ir.i64(offsets[self.count]) == ir.i64(self.rows),
        }
        is_good = ir.i32(tirx.all(*rules.values()))
        for message, holds in rules.items():
            is_good = checked(is_good, holds, f"tt.grouped_matmul: {message}")
        return tt.scalar(is_good, "is_good") != 0
