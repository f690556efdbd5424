"""The order in which blocks take the tiles of rows and the parts of their keys."""

from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.scalars import Divisor

from .plan import AttentionPlan
from .sizes import Sizes

L2_BYTES = 16 * 2**20
"""Blocks work on as many heads at once as have this much K and V, which then stays in the L2 cache."""


class Cell(NamedTuple):
    """A cell of `Sizes.grid`, and a part of its keys."""

    entry: Expr
    line: Expr
    tile: Expr
    part: Expr


class Order:
    """Lines go by in sections that fit the L2 cache, and a section's tiles from the longest to the shortest.

    Make it outside `tt.grid`.
    """

    def __init__(self, sizes: Sizes, plan: AttentionPlan, key_bytes: int, parts: Divisor) -> None:
        entries, lines, tiles = map(ir.i32, sizes.grid(plan))
        self._lines, self._parts = Divisor(lines), parts
        self._tiles = tt.scalar(tiles, "tiles")
        self.count = entries * lines * tiles * parts.value
        self._count = tt.scalar(self.count, "cells")
        self._wave = plan.blocks and op.ceildiv(plan.blocks, plan.cluster)

        length = tirx.max(ir.i32(sizes.mean(sizes.keys, "kv_offsets")), 1)
        cached = ir.i64(tirx.max(L2_BYTES // key_bytes // length, 1)) * (1 if plan.packed else sizes.group)
        self._together = Divisor(ir.i32(tirx.min(cached, ir.i64(entries * lines))))
        self._section = Divisor(self._together.value * self._tiles)
        self._last = tt.scalar((entries * lines - 1) // self._together.value, "last_section")
        self._rest = Divisor(entries * lines - self._last * self._together.value)

    def cell(self, index: Expr) -> Cell:
        index, part = self._parts.split(self._snake(index) if self._wave else index)
        section, within = self._section.split(index)
        (turn, member), (last_turn, last_member) = self._together.split(within), self._rest.split(within)
        turn = tirx.Select(section == self._last, last_turn, turn)
        member = tirx.Select(section == self._last, last_member, member)
        entry, line = self._lines.split(tt.scalar(section * self._together.value + member, "across"))
        # The last rows keep the most keys, and go first.
        tile = self._tiles - 1 - turn
        if self._wave:
            # Every other section runs backwards, so that lengths never jump, which would upset the snake.
            tile = tirx.Select((self._last - section) % 2 == 0, tile, turn)
        return Cell(entry, line, tt.scalar(tile, "tile"), part)

    def _snake(self, index: Expr) -> Expr:
        """Deal every other wave to the persistent blocks in reverse, which evens out their work."""
        wave = tt.scalar(index // self._wave, "wave")
        is_reversed = ((self._count - 1) // self._wave - wave) % 2 == 1  # Never the last, which is not full.
        return tt.scalar(tirx.Select(is_reversed, (2 * wave + 1) * self._wave - 1 - index, index), "index")
