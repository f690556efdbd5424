"""The block map: for each tile of rows, a list of the blocks of keys in which it keeps any.

A list holds the count of whole blocks, in which every key is kept, and the count of partial ones. The whole
blocks follow, and the partial ones are stored from the list's end backwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import gcd
from typing import Protocol

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import Divisor, assign, clamp, variable

from .key_ranges import Keys
from .plan import AttentionPlan
from .problem import Problem
from .query_rows import find_rows
from .sizes import HEADER

KEEPS, DROPS = 1, 2
"""The bits of a block's state."""
TOGETHER = 8
"""How many blocks of keys are examined at once."""


@contextmanager
def each_tile(
    problem: Problem, plan: AttentionPlan, cells: Sequence[Expr], name: str, parts: Expr, warps: int
) -> Iterator[tuple[list[Expr], Expr, Keys]]:
    """A kernel with `parts` blocks for each tile of rows. It gives the cell, the part and the tile's keys."""
    pack = Divisor(problem.sizes.group) if plan.packed else None
    with tt.grid(*cells, parts, warps=(1, warps), name=name) as (entry, line, tile, part):
        rows = find_rows(problem, entry, line, tile, plan.tile_rows, pack)
        yield [entry, line, tile], part, Keys(problem, rows, plan.keys)


def each_group(
    problem: Problem, plan: AttentionPlan, cells: Sequence[Expr], name: str
) -> AbstractContextManager[tuple[list[Expr], Expr, Keys]]:
    """`each_tile`, with a part for every `TOGETHER` blocks of keys."""
    parts = op.ceildiv(problem.sizes.steps(plan, problem.sizes.keys), TOGETHER)
    return each_tile(problem, plan, cells, name, parts, gcd(plan.keys // 16, 4))


def find_blocks(problem: Problem, lists: Buffer, plan: AttentionPlan) -> None:
    """Fill a block map, in two kernels."""
    cells = [ir.i32(each) for each in lists.shape][:-1]
    states = op.workspace("states", (*cells, problem.sizes.steps(plan, problem.sizes.keys)), "int8")

    with each_group(problem, plan, cells, "examine") as (cell, part, keys):
        first = tt.scalar(keys.blocks[0] + part * TOGETHER, "first")
        examine(
            tt.Strided(states, (*cell, part * TOGETHER), TOGETHER),
            plan.keys,
            first < keys.blocks[1],
            tirx.min(keys.rows.left, plan.tile_rows),
            lambda row, n, j: keys.keeps(row, (first + n) * plan.keys, j, mask=True),
        )

    with each_tile(problem, plan, cells, "list", 1, 1) as (cell, _, keys):
        write_list(states, lists, cell, keys.blocks)


def examine(states: tt.Strided, keys: int, is_needed: Expr, rows: Expr, keeps: Callable[..., Expr]) -> None:
    """Find the states of `TOGETHER` blocks. `keeps(row, n, j)` is about key j of the nth."""
    # A row of this tile is a block, so what depends on the key alone stays out of the loop.
    seen = tt.BounceTile((TOGETHER, keys), dtype="int32", name="seen")
    with ir.builder.If(is_needed), ir.builder.Then():
        with ir.builder.serial(rows) as row:
            seen.load(lambda n, j: seen[n, j] | tirx.Select(keeps(row, n, j), KEEPS, DROPS))
        state = tt.RowWise(TOGETHER, dtype="int32", name="state")
        tt.reduce_rows([state], [seen], lambda a, b: [a[0] | b[0]])
        state.store(states)


def write_list(states: Buffer, lists: Buffer, cell: Sequence[Expr], blocks: tuple[Expr, Expr]) -> None:
    """One cell's list, from the states of its range of `blocks`."""
    whole, partial = variable("whole"), variable("partial")
    entry = tt.RowWise(TOGETHER, dtype="int32", name="entry")
    (start, stop), length = blocks, ir.i32(lists.shape[-1])
    with ir.builder.serial(stop - start) as n:
        found = tt.scalar(ir.i32(states[(*cell, n)]), "found")
        slot = tt.scalar(tirx.Select(found == KEEPS, HEADER + whole, length - 1 - partial), "slot")
        window = tt.Strided(lists, (*cell, slot), TOGETHER, valid=[found & KEEPS])
        entry.store(window, lambda _: start + n)
        assign(whole, whole + ir.i32(found == KEEPS))
        assign(partial, partial + ir.i32(found == KEEPS | DROPS))
    header = tt.Strided(lists, (*cell, 0), TOGETHER, valid=[HEADER])
    entry.store(header, lambda i: tirx.Select(i == 0, whole, partial))


class Ranges(Protocol):
    """`count` keys in blocks of `size`, or for the backward pass, queries."""

    count: Expr
    size: Expr
    blocks: tuple[Expr, Expr]
    whole: tuple[Expr, Expr]


class Steps:
    """The blocks of keys that a tile visits: a range of them, or those that a block map lists."""

    def __init__(self, keys: Ranges, lists: Buffer | None, cell: list[Expr]) -> None:
        self._lists = lists
        self.range, self.whole = keys.blocks, keys.whole
        """The steps, and those among them whose blocks need no mask."""
        if lists is None:
            return
        *cells, self._length = map(ir.i32, lists.shape)
        self._cell = [tirx.min(index, extent - 1) for index, extent in zip(cell, cells, strict=True)]
        # A map that is out of date gives a wrong result, but stays within the sequence.
        self._most = tt.scalar(op.ceildiv(keys.count, keys.size), "most")
        whole = tt.scalar(clamp(lists[(*self._cell, 0)], 0, self._most), "whole")
        count = tt.scalar(whole + clamp(lists[(*self._cell, 1)], 0, self._most - whole), "count")
        self.range, self.whole = (0, count), (0, whole)

    def block(self, step: Expr) -> Expr:
        if self._lists is None:
            return step
        whole = self.whole[1]
        slot = tirx.Select(step < whole, HEADER + step, self._length - 1 - (step - whole))
        return tt.scalar(clamp(self._lists[(*self._cell, slot)], 0, self._most - 1), "block")

    def part(self, part: Expr, parts: Divisor) -> tuple[Expr, Expr]:
        """One of `parts` equal shares of the steps."""
        start, stop = self.range
        if ir.constant(parts.value) == 1:
            return start, stop
        share = tt.scalar(parts.quotient(tirx.max(stop - start, 0) + parts.value - 1), "share")
        return start + part * share, tirx.min(start + part * share + share, stop)
