"""The scan as an op: each element of some tiles is merged, in place, with all those before it along an axis.

A merge reads a tile's element as the later state, and `tt.earlier` as the state before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import Arguments, arguments, call

from .blocks import block, shape_of
from .effects import refuse_effects
from .numbers import check_functions
from .primitives import COLUMN, MATRICES, ROW, VECTORS, primitive, pure, require_role, role_of

EARLIER = (
    pure(
        "tt.earlier",
        "One part of the state that comes before, in a scan's merge. It has the dtype of `zero`.",
    )
    .arg("zero")
    .option("part", int)
    .op()
)


def earlier(part: int, dtype: str) -> Expr:
    return call(EARLIER, ir.cast(dtype, 0), part)


@dataclass(frozen=True, eq=False)
class Scanned:
    """One of the tiles that a scan merges together, such as the decays or the values of a recurrence."""

    tile: Buffer
    earlier: Expr
    later: Expr
    """The variables that stand for this part of two neighbouring states."""
    merged: Expr
    """This part of the state that joins them, from every part's `earlier` and `later`."""
    carry: Buffer | None
    """The state before the first element, which becomes that after the last."""


def scan_code(parts: Sequence[Scanned], position: Sequence[Expr], axis: int, reverse: bool) -> Stmt:
    """What a scan does at one position, when it has done the positions before."""
    step, kept = position[axis], tuple(each for n, each in enumerate(position) if n != axis)

    def element(part: Scanned, n: Expr) -> Expr:
        index = shape_of(part.tile)[axis] - 1 - n if reverse else n
        return part.tile[(*position[:axis], index, *position[axis + 1 :])]

    reads, merges, stores = [], [], []
    for part in parts:
        before = element(part, step - 1) if part.carry is None else part.carry[kept]
        reads += [tirx.Bind(part.earlier, before), tirx.Bind(part.later, element(part, step))]
        merged = ir.Var("merged", ir.dtype_of(part.tile))
        merges.append(tirx.Bind(merged, part.merged))
        stores.append(ir.assign(element(part, step), merged))
        if part.carry is not None:
            stores.append(ir.assign(before, merged))
    code = ir.seq(reads, merges, stores)
    return ir.when(step > 0, code) if parts[0].carry is None else code


def _groups(args: Arguments) -> list[tuple[Buffer, Expr, Buffer | None]]:
    """Each tile with its merged value and its carry."""
    size = 3 if args.carries else 2
    tiles, merged = args.parts[::size], args.parts[1::size]
    carries = args.parts[2::3] if args.carries else [None for _ in tiles]
    return list(zip(tiles, merged, carries, strict=True))


def _check_carry(carry: Buffer, tile: Buffer, axis: int) -> None:
    if role_of(tile) in VECTORS:
        raise TypeError(f"the scan of a {role_of(tile)} takes no carry")
    require_role(f"the carry of a scan along axis {axis}", carry, VECTORS[1 - axis])
    wanted = shape_of(tile)[1 - axis], ir.dtype_of(tile)
    found = shape_of(carry)[0], ir.dtype_of(carry)
    if found != wanted:
        raise ValueError("the carry must have {} values of {}, not {} of {}".format(*wanted, *found))


def _check_scan(args: Arguments) -> None:
    groups = _groups(args)
    tiles = [tile for tile, _, _ in groups]
    buffers = [*tiles, *(carry for _, _, carry in groups if carry is not None)]
    if len(set(buffers)) != len(buffers):
        raise ValueError("each tile and each carry can appear only once")
    for tile, merged, carry in groups:
        require_role("what is scanned", tile, *MATRICES, *VECTORS)
        if (shape_of(tile), role_of(tile)) != (shape_of(tiles[0]), role_of(tiles[0])):
            raise ValueError("the tiles of a scan must have one class and one shape")
        if args.axis not in range(len(tile.shape)):
            raise ValueError(f"a {role_of(tile)} has no axis {args.axis}")
        if carry is not None:
            _check_carry(carry, tile, args.axis)
        check_functions(merged)
        refuse_effects(merged)
        rest = ir.rewrite(merged, ir.Load, lambda x: ir.cast(ir.dtype_of(x), 0) if x.source in tiles else x)
        reads_tiles = any(role_of(load.source) for load in ir.collect(rest, ir.Load))
        if reads_tiles or any(ir.is_call(x, ROW) or ir.is_call(x, COLUMN) for x in ir.collect(rest, ir.Call)):
            raise ValueError("a scan's merge reads no tile but its own two states; scan that tile with them")


def _scan_block(args: Arguments) -> Stmt:
    groups = _groups(args)
    earliers = [ir.Var("earlier", ir.dtype_of(tile)) for tile, _, _ in groups]
    laters = {tile: ir.Var("later", ir.dtype_of(tile)) for tile, _, _ in groups}
    parts = []
    for (tile, merged, carry), before in zip(groups, earliers, strict=True):
        merged = ir.rewrite(merged, ir.Load, lambda load: laters.get(load.source, load))
        merged = ir.replace_calls(merged, EARLIER, lambda state: earliers[arguments(state).part])
        parts.append(Scanned(tile, before, laters[tile], ir.cast(ir.dtype_of(tile), merged), carry))

    def step(*position: Expr) -> Stmt:
        return scan_code(parts, position, args.axis, args.reverse)

    return block("scan", shape_of(parts[0].tile), step, kinds={args.axis: tirx.IterVar.Ordered})


SCAN = (
    primitive(
        "tt.scan",
        "Scan tiles in place. Takes (tile, merged) pairs, or with `carries` (tile, merged, carry) triples.",
        "scan",
        _scan_block,
    )
    .option("axis", int)
    .option("reverse", bool)
    .option("carries", bool)
    .variadic("parts", "any")
    .returns("void")
    .validate(_check_scan)
    .op()
)
