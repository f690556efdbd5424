"""Which sequence, heads and queries a tile's rows are."""

from dataclasses import dataclass, replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.scalars import Divisor, assign, clamp, variable

from .problem import Problem


@dataclass(frozen=True)
class Rows:
    """A tile's rows: queries of one head, or with `pack` above 1, of that many heads, interleaved."""

    sequence: Expr
    first_head: Expr
    first_row: Expr
    count: Expr
    pack: Divisor | None
    queries: Expr
    """How many the sequence has."""
    offset: Expr | None = None
    """Where its queries start, if sequences lie end to end."""
    is_gap: Expr = False
    """Whether the rows lie before the first sequence or after the last."""

    @property
    def _is_regular(self) -> bool:
        """Whether every tile starts with a group's first head. The engine then sees that rows step evenly."""
        pack = None if self.pack is None else ir.constant(self.pack.value)
        return pack is not None and self.count % pack == 0

    def head(self, row: Expr) -> Expr:
        if self.pack is None:
            return self.first_head
        if self._is_regular:
            return self.first_head + row % self.pack.value
        return self.first_head + self.pack.remainder(self.first_row + row)

    def query(self, row: Expr) -> Expr:
        if self.pack is None:
            return self.first_row + row
        if self._is_regular:
            return self.first_row // self.pack.value + row // self.pack.value
        return self.pack.quotient(self.first_row + row)

    @property
    def left(self) -> Expr:
        """How many rows the sequence has from the tile's first on."""
        return self.queries * (1 if self.pack is None else self.pack.value) - self.first_row

    @property
    def ends(self) -> tuple[Expr, Expr]:
        """The first query and the last."""
        return self.query(0), tirx.min(self.query(self.count - 1), self.queries - 1)

    def share(self, index: Expr, count: int) -> "Rows":
        """The `index`th run of `count` among these rows."""
        if count == self.count:
            return self
        return replace(self, first_row=tt.scalar(self.first_row + index * count, "first_row"), count=count)

    def origin(self, row: Expr) -> list[Expr]:
        """Where a row is in an array [batch, heads, queries]."""
        if self.offset is None:
            return [self.sequence, self.head(row), self.query(row)]
        return [0, self.head(row), self.offset + self.query(row)]

    def window(self, array: Buffer, width: int | None, *leading: Expr, clip: bool = True) -> tt.Strided:
        """These rows of an array [*leading, batch, heads, queries], or with a `width`, [..., dim].

        Without `clip`, the window may go on into the next sequence.
        """
        shape, column = ((self.count, width), [0]) if width else ((self.count,), [])
        offset = 0 if self.offset is None else self.offset

        def origin(row: Expr) -> list[Expr]:
            return [*leading, *self.origin(row), *column]

        valid = (self.left, None)[: len(shape)]
        if self.pack is not None:
            if self._is_regular and (self.offset is None or not clip):
                queries = ir.i32(array.shape[len(leading) + 2]) - offset - self.query(0)
                valid = (queries * self.pack.value, *valid[1:])
            return tt.Strided(array, origin, shape, valid=valid)
        return tt.Strided(array, origin(0), shape, valid=valid if clip and self.offset is not None else None)


def find_rows(
    problem: Problem, entry: Expr, line: Expr, tile: Expr, count: int, pack: Divisor | None
) -> Rows:
    """The rows of one cell of `Sizes.grid`."""
    sizes, offsets = problem.sizes, problem.q_offsets
    total, each = ir.i32(sizes.queries), 1 if pack is None else pack.value
    if offsets is None:
        return Rows(entry, line * each, tile * count, count, pack, total)

    # The offsets cut Q into runs: a gap, the sequences, and another gap. Gaps keep no key, so give zeros.
    def bound(run: Expr) -> Expr:
        inner = clamp(offsets[clamp(run - 1, 0, sizes.batch)], 0, total)
        return tirx.Select(run == 0, 0, tirx.Select(run > sizes.batch + 1, total, inner))

    # Run n starts at the tile bound(n) * each // count + n, which leaves room for all its rows.
    run = variable("run")
    rounds = 32 - tirx.clz(ir.i32(sizes.batch + 1))
    with ir.builder.serial(rounds) as n:
        guess = tt.scalar(tirx.min(run + (1 << (rounds - 1 - n)), sizes.batch + 1), "guess")
        is_reached = bound(guess) * each // count + guess <= tile
        assign(run, tirx.Select(is_reached, guess, run))
    start = tt.scalar(bound(run), "offset")
    queries = tt.scalar(tirx.max(bound(run + 1) - start, 0), "queries")
    first_row = tt.scalar(
        tirx.min(tile - start * each // count - run, total * each // count + 1) * count, "first_row"
    )
    sequence = tt.scalar(clamp(run - 1, 0, sizes.batch - 1), "sequence")
    return Rows(
        sequence, line * each, first_row, count, pack, queries, start, tirx.any(run == 0, run > sizes.batch)
    )
