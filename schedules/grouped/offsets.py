"""Check the groups' offsets on the device, and list the tiles of rows that they make.

This is a small kernel ahead of the product, whose wgmma instructions ptxas would run one by one if it could
fail.
"""

from typing import NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.tile.checks import checked

_ENTRIES, _GROUPS = 8, 64
"""A block lists so many tiles of rows, and looks at so many groups at a time."""
_WARPS = 1, 4


class RowTile(NamedTuple):
    """Some rows of one group. Tiles past the last have none."""

    group: Expr
    first: Expr
    rows: Expr


def _length(offsets: Buffer, rows: Expr, group: Expr) -> Expr:
    """A group's count of rows, which is 0 past the last group, in a kernel that fails if it is bad."""
    groups, rows = ir.i32(offsets.shape[0]) - 1, ir.i64(rows)
    start, stop = (ir.i64(offsets[tirx.min(group + n, groups)]) for n in range(2))
    rules = {
        "offsets must start at 0": tirx.any(group > 0, start == 0),
        "offsets must not fall": start <= stop,
        "offsets must end at the count of rows": tirx.any(group < groups - 1, stop == rows),
    }
    length = ir.i32(tirx.min(tirx.max(stop - start, ir.i64(0)), rows))
    for message, holds in rules.items():
        length = checked(length, holds, f"tt.grouped_matmul: {message}")
    return length


def _turns(offsets: Buffer) -> Expr:
    return op.ceildiv(ir.i32(offsets.shape[0]), _GROUPS)


def check_offsets(offsets: Buffer, rows: Expr) -> None:
    with tt.grid(_turns(offsets), warps=_WARPS, name="check") as turn:
        shape = _ENTRIES, _GROUPS
        tt.Tile(shape, lambda _, j: _length(offsets, rows, turn * _GROUPS + j), name="checked")


def list_tiles(offsets: Buffer, rows: Expr, height: int) -> Buffer:
    """A workspace with a column for each `RowTile` of at most `height` rows that there can be."""
    groups = ir.i32(offsets.shape[0]) - 1
    most = tirx.min((ir.i64(rows) + ir.i64(groups) * (height - 1)) // height, ir.i64(rows))
    count = op.bound(tirx.max(ir.i32(most), 1), "row_tiles")
    table, shape = op.workspace("row_tiles", (len(RowTile._fields), count), "int32"), (_ENTRIES, _GROUPS)

    with tt.grid(op.ceildiv(count, _ENTRIES), warps=_WARPS, name="list_tiles") as block:
        found = [tt.RowWise(_ENTRIES, tt.Filled(0), dtype="int32", name=name) for name in RowTile._fields]
        earlier = tt.RowWise(_ENTRIES, tt.Filled(0), dtype="int32", name="earlier")
        with ir.builder.serial(_turns(offsets)) as turn:
            length = tt.Tile(shape, lambda _, j: _length(offsets, rows, turn * _GROUPS + j), name="length")
            tiles = tt.Tile(shape, lambda i, j: op.ceildiv(length[i, j], height), name="tiles")
            ends = tiles.cumsum(1, carry=earlier)

            def part(field: int, i: Expr, j: Expr) -> Expr:
                """A field of the ith tile if that is in the jth group, and else 0."""
                group = turn * _GROUPS + j
                within = block * _ENTRIES + i - (ends[i, j] - tiles[i, j])
                first = ir.i32(offsets[tirx.min(group, groups)]) + within * height
                tile = RowTile(group, first, tirx.min(length[i, j] - within * height, height))
                return tirx.Select(tirx.all(within >= 0, within < tiles[i, j]), tile[field], 0)

            for field, total in enumerate(found):
                tt.Tile(shape, lambda i, j: part(field, i, j), name="part").row_sum(into=total)
        for field, total in enumerate(found):
            total.store(tt.Strided(table, (field, block * _ENTRIES), _ENTRIES))
    return table


def row_tile(table: Buffer, n: Expr) -> RowTile:
    return RowTile(*(tt.scalar(table[field, n], name) for field, name in enumerate(RowTile._fields)))
