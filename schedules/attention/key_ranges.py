"""Where a sequence's keys lie, and which of them a tile's rows keep."""

from copy import copy

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import clamp, quotient, remainder
from tvm_tile.schedules.common.user_functions import reads_argument

from .problem import Problem
from .query_rows import Rows


class Keys:
    """The keys of one tile's sequence, in blocks of `size`."""

    def __init__(
        self,
        problem: Problem,
        tile: Rows,
        size: Expr,
        rows: Rows | None = None,
        is_aligned: bool = True,
        trims: bool = False,
    ) -> None:
        """`rows` are this block's, if a cluster shares the tile.

        Unless they must be aligned, the blocks start where the tile's window does, which can save one.
        With `trims`, V ends after the last key that the tile keeps by position, and not with the sequence.
        """
        self.problem, self.rows, self.size = problem, rows or tile, size
        self.offset, self.count = self._extent()
        self._left, self._right = problem.sizes.reach
        first, last = tile.ends
        low, high = self._start(first), self._stop(last)
        self.end = tt.scalar(high, "end") if trims else self.count
        """Where V ends."""
        self._has_own_end = self._is_ragged or (trims and self._right is not None)
        """Whether that may be before its array does."""
        self.base = 0 if is_aligned or self._left is None else tt.scalar(low, "base")
        """The first key of block 0."""
        length = high - self.base
        if self._left is not None or tile.offset is not None:
            length = tirx.Select(tirx.all(low < high, tile.left > 0), length, 0)
        start = tt.scalar(low // size, "start") if is_aligned else 0
        self.blocks = start, tt.scalar(op.ceildiv(length, size), "stop")
        """The range of blocks in which some row keeps a key by its position."""
        first, last = self.rows.ends
        self.whole = (
            tt.scalar(op.ceildiv(self._start(last) - self.base, size), "whole_start"),
            tt.scalar((self._stop(first) - self.base) // size, "whole_stop"),
        )
        """The range of blocks in which every row keeps every key by its position."""

    def _extent(self) -> tuple[Expr, Expr]:
        problem, b = self.problem, self.rows.sequence
        offset, most = 0, ir.i32(problem.sizes.keys)
        if problem.kv_offsets is not None:
            offset = tt.scalar(clamp(problem.kv_offsets[b], 0, most), "kv_offset")
            most = clamp(problem.kv_offsets[tirx.min(b + 1, problem.sizes.batch)], offset, most) - offset
        if problem.page_table is not None:
            most = tirx.Select(ir.i32(problem.K.shape[0]) > 0, most, 0)
        count = most if problem.kv_lengths is None else clamp(problem.kv_lengths[b], 0, most)
        if self.rows.offset is not None:
            count = tirx.if_then_else(self.rows.is_gap, 0, count)
        is_plain = not self._is_ragged and problem.page_table is None and self.rows.offset is None
        return offset, count if is_plain else tt.scalar(count, "keys")

    @property
    def _is_ragged(self) -> bool:
        return self.problem.kv_lengths is not None or self.problem.kv_offsets is not None

    def _diagonal(self, query: Expr) -> Expr:
        """The key that a query is aligned with."""
        return query if self.problem.sizes.causal == "top_left" else query + self.count - self.rows.queries

    # Neither bound falls as the query rises, and neither overflows for a wide window.
    def _start(self, query: Expr) -> Expr:
        return 0 if self._left is None else tirx.max(self._diagonal(query), self._left) - self._left

    def _stop(self, query: Expr) -> Expr:
        if self._right is None:
            return self.count
        return tirx.min(self._diagonal(query) + 1, self.count - self._right) + self._right

    def seen_by(self, key: Expr) -> tuple[Expr, Expr]:
        """The range of queries that keep a key by their position: the inverse of `_start` and `_stop`."""
        aligned, queries = ir.i64(key) - ir.i64(self._diagonal(0)), self.rows.queries
        start = 0 if self._right is None else clamp(aligned - self._right, 0, queries)
        stop = queries if self._left is None else clamp(aligned + self._left + 1, 0, queries)
        return ir.i32(start), stop

    def for_rows(self, rows: Rows) -> "Keys":
        """The same keys, for other rows of their sequence. The ranges of blocks do not follow."""
        keys = copy(self)
        keys.rows = rows
        return keys

    def position(self, row: Expr, key: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        """The (b, h, i, j) of a score."""
        return self.rows.sequence, self.rows.head(row), self.rows.query(row), key

    def keeps(self, row: Expr, first: Expr, column: Expr, mask: bool, mask_mod: bool = True) -> Expr:
        """Whether a row keeps the key `first + column`: by position and, if asked, by `mask` and mask_mod."""
        query, position = self.rows.query(row), self.position(row, first + column)
        start, stop = self._start(query), self._stop(query)
        # On tensor cores these bits of a column are the lane's and the rest are constants, so with them in
        # the bounds, each test is one instruction.
        own, rest = column & 6, column & ~6
        conditions = [rest < stop - first - own]
        if self._left is not None:
            conditions.append(rest >= start - first - own)
        if mask_mod and self.problem.mask_mod is not None:
            conditions.append(self.problem.mask_mod.unchecked(*position))
        if mask and self.problem.mask is not None:
            conditions.append(self.problem.mask_keeps(self.problem.mask_entry(*position)))
        return tirx.all(*(ir.cast("bool", each) for each in conditions))

    def has(self, row: Expr, first: Expr, column: Expr, mask: bool) -> Expr:
        """Whether a row is one of its sequence's, and keeps the key."""
        return tirx.all(row < self.rows.left, self.keeps(row, first, column, mask))

    def modified(self, score: Expr, row: Expr, first: Expr, column: Expr) -> Expr:
        """What score_mod makes of a score. An index that depends on the score can be checked only here."""
        modify, position = self.problem.score_mod, self.position(row, first + column)
        assert modify is not None
        value = modify.unchecked(score, *position)
        if not reads_argument(modify.fault, 0):
            return value
        return modify.check(value, self.has(row, first, column, mask=True), score, *position)

    def origin(self, head: Expr, key: Expr) -> list[Expr]:
        """Where a key is along the first three axes of K."""
        problem, b = self.problem, self.rows.sequence
        if (table := problem.page_table) is None:
            return [b if problem.kv_offsets is None else 0, head, self.offset + key]
        size = tirx.max(ir.i32(problem.K.shape[2]), 1)
        slot = tirx.min(quotient(key, size), ir.i32(table.shape[1]) - 1)
        return [clamp(table[b, slot], 0, ir.i32(problem.K.shape[0]) - 1), head, remainder(key, size)]

    def window(self, array: Buffer, head: Expr, first: Expr, columns: int, clip: bool = True) -> tt.Strided:
        """The block from the key `first` on, of an array like K. With `clip`, it ends as V does."""
        valid = (self.end - first, None) if clip and self._has_own_end else None
        return tt.Strided(array, [*self.origin(head, first), 0], (self.size, columns), valid=valid)

    def windows(self, head: Expr, first: Expr, depth: int, width: int) -> tuple[tt.Strided, tt.Strided]:
        """The blocks of K and of V that start at the key `first`."""
        problem = self.problem
        # A weight of 0 would not undo a NaN in V, so V ends with the sequence. K's scores are replaced.
        valid = (self.end - first, None)
        if problem.page_table is None:
            k = self.window(problem.K, head, first, depth, clip=False)
            return k, self.window(problem.V, head, first, width)

        def in_pages(key: Expr) -> list[Expr]:
            return [*self.origin(head, key), 0]

        if not ir.proves(ir.i32(problem.K.shape[2]) % self.size == 0):

            def gathered(array: Buffer, columns: int) -> tt.Strided:
                return tt.Strided(array, lambda row: in_pages(first + row), (self.size, columns), valid=valid)

            return gathered(problem.K, depth), gathered(problem.V, width)
        page, *rest = in_pages(first)
        origin = [tt.scalar(page, "page"), *rest]
        return (
            tt.Strided(problem.K, origin, (self.size, depth)),
            tt.Strided(problem.V, origin, (self.size, width), valid=valid if self._has_own_end else None),
        )
