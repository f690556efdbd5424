"""Reductions of a tile's rows or columns: the ops, and the functions that kernels call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import Arguments

from .blocks import block, shape_of
from .numbers import number
from .primitives import MATRICES, VECTORS, at, check_value, coordinates, emit, primitive, require_role
from .tracing import trace_several

if TYPE_CHECKING:
    from .tiles import AnyTile, ColumnWise, RowWise, Tile

Merge: TypeAlias = Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]


def _triples(args: Arguments) -> list[tuple[Buffer, Buffer, Expr]]:
    return list(zip(args.parts[::3], args.parts[1::3], args.parts[2::3], strict=True))


def _check_reduction(axis: int, args: Arguments) -> None:
    if len({*args.parts[::3], *args.parts[1::3]}) != 2 * len(_triples(args)):
        raise ValueError("each tile and each result can appear only once")
    for result, tile, merged in _triples(args):
        require_role("the result", result, VECTORS[1 - axis])
        require_role("the tile of a reduction", tile, *MATRICES)
        if ir.dtype_of(result) != ir.dtype_of(tile):
            lines = "rows" if axis else "columns"
            raise TypeError(
                f"a {ir.dtype_of(tile)} tile cannot be reduced into {ir.dtype_of(result)} {lines}"
            )
        check_value(tile, merged)


def _reduction_block(name: str, axis: int, args: Arguments) -> Stmt:
    shape = shape_of(args.parts[1])

    def step(*position: Expr) -> ir.Code:
        elements = {tile: ir.Var("element", ir.dtype_of(tile)) for _, tile, _ in _triples(args)}
        # Every part is merged from the old values before any is written.
        merges, stores = [], []
        for result, _, merged in _triples(args):
            value = ir.Var("merged", ir.dtype_of(result))
            merged = ir.rewrite(at(merged, *position), ir.Load, lambda load: elements.get(load.source, load))
            merges.append(tirx.Bind(value, ir.cast(ir.dtype_of(result), merged)))
            stores.append(ir.assign(result[position[1 - axis]], value))
        code = [tirx.Bind(var, tile[position]) for tile, var in elements.items()], merges, stores
        return code if ir.proves(args.valid >= shape[axis]) else ir.when(position[axis] < args.valid, code)

    return block(name, shape, step, kinds={axis: tirx.IterVar.CommReduce})


def _reduction(name: str, axis: int, doc: str) -> Any:
    doc += " Takes (result, tile, merged) triples."
    return (
        primitive(f"tt.{name}", doc, "reduction", partial(_reduction_block, name, axis))
        .arg("valid", dtype="int32")
        .variadic("parts", "any")
        .returns("void")
        .validate(partial(_check_reduction, axis))
        .op()
    )


REDUCE_ROWS = _reduction("reduce_rows", 1, "Merge each row of tiles into RowWise values.")
REDUCE_COLUMNS = _reduction("reduce_columns", 0, "Merge each column of tiles into ColumnWise values.")


def reduce_rows(
    into: Sequence["RowWise"], tiles: Sequence["Tile"], merge: Merge, valid: Expr | None = None
) -> None:
    """Merge each row of `tiles` into `into`. `merge` joins two states, and must not depend on their order.

    `valid` promises that the columns from there on would change no result, so an engine may skip them.
    """
    emit_reduction(1, into, tiles, merge, valid)


def reduce_columns(
    into: Sequence["ColumnWise"], tiles: Sequence["Tile"], merge: Merge, valid: Expr | None = None
) -> None:
    """The twin of `reduce_rows`. `valid` counts rows."""
    emit_reduction(0, into, tiles, merge, valid)


def emit_reduction(
    axis: int, into: Sequence["AnyTile"], tiles: Sequence["Tile"], merge: Merge, valid: Expr | None
) -> None:
    op = REDUCE_ROWS if axis == 1 else REDUCE_COLUMNS
    name, position = op.name.removeprefix("tt."), coordinates(2)
    if len(into) != len(tiles) or not all(hasattr(each, "tile") for each in (*into, *tiles)):
        raise TypeError(f"{name}: into must hold one {VECTORS[1 - axis]} for each Tile of tiles")
    states = [result[position[1 - axis]] for result in into], [tile[position] for tile in tiles]
    values = merged_states(name, merge, states, tiles)
    triples = zip((result.tile for result in into), (tile.tile for tile in tiles), values, strict=True)
    extent = ir.i32(tiles[0].shape[axis] if valid is None else valid)
    emit(op, extent, *(part for triple in triples for part in triple))


def merged_states(
    name: str, merge: Callable[..., Any], states: tuple[Any, Any], tiles: Sequence["AnyTile"]
) -> list[Expr]:
    """What `merge` makes of two states: a value for each tile."""
    values = trace_several("merge", merge, *states)
    if len(values) != len(tiles):
        raise TypeError(f"{name}: merge gives {len(values)} values for {len(tiles)} tiles")
    return [number("merge", value, tile.dtype) for value, tile in zip(values, tiles, strict=True)]
