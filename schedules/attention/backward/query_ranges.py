"""Which key tiles a block takes, and which tiles of queries see each of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.attention.block_map import TOGETHER, examine, write_list
from tvm_tile.schedules.attention.key_ranges import Keys
from tvm_tile.schedules.attention.problem import Problem
from tvm_tile.schedules.attention.query_rows import Rows
from tvm_tile.schedules.attention.sizes import HEADER, Sizes
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import clamp
from tvm_tile.schedules.common.user_functions import reads_argument

from .plan import AttentionBackwardPlan

LONGER = 8
"""A packed sequence of up to this many times the mean length has a block for each of its key tiles."""


def sequence_keys(problem: Problem, b: Expr, size: int) -> Keys:
    """The keys of sequence b, with all of its queries for rows."""
    queries, offset = ir.i32(problem.sizes.queries), None
    if problem.q_offsets is not None:
        offset = tt.scalar(clamp(problem.q_offsets[b], 0, queries), "offset")
        queries = tt.scalar(clamp(problem.q_offsets[b + 1], offset, queries) - offset, "queries")
    return Keys(problem, Rows(b, 0, 0, queries, None, queries, offset), size)


class Queries:
    """The queries that see one key tile, in tiles of `size`. To `Steps`, they are what `Keys` are."""

    def __init__(self, keys: Keys, tile: Expr, size: int, is_aligned: bool = True) -> None:
        """Unless they must be aligned, the tiles start where the window does, which can save one."""
        self.keys, self.tile, self.size, self.count = keys, tile, size, keys.rows.queries
        self.first = tt.scalar(tile * keys.size, "first")
        """The tile's first key."""
        low, later = keys.seen_by(self.first)
        earlier, high = keys.seen_by(tirx.min(self.first + keys.size, keys.count) - 1)
        self._base = 0 if is_aligned else tt.scalar(low, "base")
        """The first query of tile 0."""
        is_seen = tirx.all(low < high, self.first < keys.count)
        stop = tirx.Select(is_seen, op.ceildiv(high - self._base, size), 0)
        start = tt.scalar(low // size, "start") if is_aligned else 0
        self.blocks = start, tt.scalar(tirx.max(stop, start), "stop")
        """The range of tiles in which some row keeps a key by its position."""
        is_full = self.first + keys.size <= keys.count
        self.whole = (
            tt.scalar(op.ceildiv(earlier - self._base, size), "whole_start"),
            tt.scalar(tirx.Select(is_full, (later - self._base) // size, 0), "whole_stop"),
        )
        """The range of tiles in which every row is a query, and keeps every key by its position."""

    def of(self, head: Expr, block: Expr) -> Keys:
        """The keys, for one tile of one head's queries."""
        first_row = self._base + block * self.size
        rows = replace(self.keys.rows, first_head=head, first_row=first_row, count=self.size)
        return self.keys.for_rows(rows)


def key_parts(sizes: Sizes, plan: AttentionBackwardPlan) -> Expr:
    """How many blocks it takes to give each of a sequence's key tiles its own."""
    tiles = op.ceildiv(ir.i32(sizes.keys), plan.keys)
    if "kv_offsets" not in sizes:
        return tiles
    return tirx.min(tiles, LONGER * op.ceildiv(ir.i32(sizes.mean(sizes.keys, "kv_offsets")), plan.keys))


@contextmanager
def each_key_tile(
    keys: Keys, part: Expr, parts: Expr | None, rows: int, is_aligned: bool = True
) -> Iterator[Queries]:
    """The key tile `part`, and with `parts`, each that lies a multiple of that many further on."""
    if parts is None:
        yield Queries(keys, part, rows, is_aligned)
        return
    turns = op.ceildiv(op.ceildiv(keys.count, keys.size) - part, tirx.max(parts, 1))
    with ir.builder.serial(turns) as turn:
        yield Queries(keys, tt.scalar(part + turn * parts, "tile"), rows, is_aligned)


def map_cell(queries: Queries, line: Expr) -> list[Expr]:
    """Where a key tile's list is in the block map. Packed sequences have theirs end to end."""
    keys, b = queries.keys, queries.keys.rows.sequence
    if keys.problem.kv_offsets is None:
        return [b, line, queries.tile]
    return [ir.i32(0), line, tt.scalar(keys.offset // keys.size + b + queries.tile, "slot")]


def find_rows_kept(problem: Problem, plan: AttentionBackwardPlan) -> Buffer:
    """A block map for mask_mod. A key tile's list has the tiles of queries that any of its heads keeps."""
    sizes, function = problem.sizes, problem.call.mask_mod
    mask = [1, 1, 1, 1, *sizes.shapes.get("mask", ())][-4:]
    is_ragged = any(name in sizes for name in ("kv_lengths", "q_offsets", "kv_offsets"))
    batch = ir.i32(sizes.batch)
    if not (is_ragged or reads_argument(function, 0)):
        batch = tirx.min(batch, ir.i32(mask[0]))
    heads = ir.i32(sizes.heads if reads_argument(function, 1) else mask[1])
    lines, members = tirx.min(ir.i32(sizes.kv_heads), heads), tirx.min(ir.i32(sizes.group), heads)
    cells = [batch, lines, op.ceildiv(ir.i32(sizes.keys), plan.keys)]
    if "kv_offsets" in sizes:
        cells = [ir.i32(1), lines, cells[2] + batch]
    blocks = op.ceildiv(ir.i32(sizes.queries), plan.rows)
    states = op.workspace("states", (*cells, blocks), "int8")
    lists = op.workspace("lists", (*cells, HEADER + blocks), "int32")
    parts = tt.scalar(key_parts(sizes, plan), "parts")
    stride = parts if "kv_offsets" in sizes else None

    runs = op.ceildiv(blocks, TOGETHER)
    with (
        tt.grid(batch, lines, parts, runs, warps=(1, 1), name="examine") as (b, line, part, run),
        each_key_tile(sequence_keys(problem, b, plan.keys), part, stride, plan.rows) as queries,
    ):
        first = tt.scalar(queries.blocks[0] + run * TOGETHER, "first")

        def keeps(turn: Expr, n: Expr, j: Expr) -> Expr:
            keys = queries.of(line * members + turn // plan.rows, first + n)
            return keys.has(turn % plan.rows, queries.first, j, mask=True)

        window = tt.Strided(states, (*map_cell(queries, line), run * TOGETHER), TOGETHER)
        examine(window, plan.keys, first < queries.blocks[1], members * plan.rows, keeps)

    with (
        tt.grid(batch, lines, parts, warps=(1, 1), name="list") as (b, line, part),
        each_key_tile(sequence_keys(problem, b, plan.keys), part, stride, plan.rows) as queries,
    ):
        write_list(states, lists, map_cell(queries, line), queries.blocks)
    return lists
