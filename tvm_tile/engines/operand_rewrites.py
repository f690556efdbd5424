"""Rewrites of a kernel's primitives that keep its meaning, for engines that cannot take it as written.

As written, any tile may be made from a view of any other. An engine composes these rewrites to reach the
forms that it has code for.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.kernel.tree import Kernel, Node, Primitive, TileInfo, map_nodes, primitives_in
from tvm_tile.ops import Arguments, arguments
from tvm_tile.ops.values import to_expr
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.parts import Part
from tvm_tile.tile.primitives import DECLARE, PRODUCT, READ_ONLY, coordinates

Shape = tuple[int, ...]


def rewrite_calls(kernel: Kernel, change: Callable[[Expr], list[Expr]]) -> None:
    """Replace each primitive's call by the calls that `change` gives."""

    def changed(node: Node) -> Node | list[Node]:
        if not isinstance(node, Primitive):
            return node
        return [Primitive(tirx.Evaluate(call)) for call in change(node.stmt.value)]

    kernel.body = map_nodes(kernel.body, changed)


def _call(op: Any, *args: Expr) -> Expr:
    return Primitive.of(op, *args).stmt.value


def declared_by(call: Expr) -> Buffer | None:
    """The read-only tile that a call makes, if it makes one."""
    return call.args[0] if any(ir.is_call(call, DECLARE[role]) for role in READ_ONLY) else None


def read_only_values(kernel: Kernel) -> dict[Buffer, Expr]:
    """The value of each read-only tile, in the order of their making."""
    return {args.tile: args.value for args in kernel.calls(*(DECLARE[role] for role in READ_ONLY))}


def multiplied(kernel: Kernel) -> set[Buffer]:
    return {operand for args in kernel.calls(PRODUCT) for operand in (args.a, args.b)}


def read_by_element(kernel: Kernel) -> set[Buffer]:
    """The buffers whose elements some primitive's value reads."""
    return {load.source for load in ir.collect([each.stmt for each in primitives_in(kernel.body)], ir.Load)}


def passed_whole(kernel: Kernel) -> set[Buffer]:
    """The buffers that other primitives than products take, such as a user's own. They stay as they are."""
    calls = (each.stmt.value for each in primitives_in(kernel.body))
    others = (call for call in calls if declared_by(call) is None and not ir.is_call(call, PRODUCT))
    return {arg for call in others for arg in call.args if tirx.is_buffer_var(arg)}


def _with_parts(call: Expr, parts: dict[Buffer, Part]) -> Expr:
    """A call that reads `parts` in place of the tiles that they stand for."""

    def element(load: Expr) -> Expr:
        return parts[load.source].element(*load.indices) if load.source in parts else load

    if not ir.is_call(call, PRODUCT):
        return ir.rewrite(call, ir.Load, element)
    args = arguments(call)
    a, b = (parts.get(operand, Part(operand)) for operand in (args.a, args.b))
    options: list[Any] = [args.transpose_a != a.transposed, args.transpose_b != b.transposed]
    if not (a.is_whole(shape_of(args.a)) and b.is_whole(shape_of(args.b))):
        options += [a.origin, b.origin, primitives.depth_of(args)]
    return _call(PRODUCT, args.c, a.tile, b.tile, *map(to_expr, options))


def _operands(args: Arguments) -> list[tuple[Buffer, bool]]:
    """A product's two operands, each with whether the depth is its last axis."""
    return [(args.a, not args.transpose_a), (args.b, args.transpose_b)]


def put_depth_last(kernel: Kernel, must_turn: Callable[[TileInfo], bool]) -> None:
    """Transpose, on their way into shared memory, the chosen operands whose rows run across the depth."""
    turned: dict[Buffer, Part] = {}
    for args in kernel.calls(PRODUCT):
        for operand, is_depth_last in _operands(args):
            tile = kernel.tiles[operand.name]
            if not is_depth_last and operand not in turned and must_turn(tile):
                buffer = ir.buffer(operand.name, tile.shape[::-1], tile.dtype)
                kernel.tiles[operand.name] = replace(tile, buffer=buffer)
                turned[operand] = Part(buffer, transposed=True)

    def turn(call: Expr) -> list[Expr]:
        call, before = _with_parts(call, turned), []
        if declared_by(call) in turned:
            tile, value = call.args
            if any(kernel.tiles[name].role in primitives.VECTORS for name in kernel.tiles_in(value)):
                # Threads hold a RowWise or a ColumnWise only along its own axis.
                unturned = kernel.add_tile(
                    f"{tile.name}_unturned", shape_of(tile), ir.dtype_of(tile), "Staged"
                )
                before, value = [_call(DECLARE["Staged"], unturned, value)], unturned[coordinates(2)]
            call = _call(call.op, tile, primitives.moved_to(value, *coordinates(2)[::-1]))
        return [
            ir.substitute(each, {old: new.tile for old, new in turned.items()}) for each in (*before, call)
        ]

    if turned:
        rewrite_calls(kernel, turn)


def share_operands(kernel: Kernel, can_multiply: Callable[[Part, Shape, bool], bool]) -> None:
    """Drop each read-only tile that only repeats part of another, and read that part in its place.

    `can_multiply(part, shape, is_depth_last)` says whether a product can take a part where it lies.
    """
    parts: dict[Buffer, Part] = {}
    products, fixed = kernel.calls(PRODUCT), passed_whole(kernel)

    def root(tile: Buffer) -> Buffer:
        return parts[tile].tile if tile in parts else tile

    def suits_products(tile: Buffer, part: Part) -> bool:
        for args in products:
            for (operand, is_depth_last), partner in zip(_operands(args), (args.b, args.a), strict=True):
                if not operand.same_as(tile):
                    continue
                # A TensorIR block has one region for each buffer that it reads.
                if root(partner).same_as(part.tile):
                    return False
                if not can_multiply(part, shape_of(tile), is_depth_last != part.transposed):
                    return False
        return True

    values = read_only_values(kernel)
    for tile, value in values.items():
        part = Part.read_by(_with_parts(value, parts), coordinates(2))
        if part is None or part.tile not in values or tile in fixed:
            continue
        is_same = ir.dtype_of(part.tile) == ir.dtype_of(tile) and part.fits(shape_of(tile))
        if is_same and suits_products(tile, part):
            parts[tile] = part
    if parts:
        rewrite_calls(kernel, lambda call: [] if declared_by(call) in parts else [_with_parts(call, parts)])
    for tile in parts:
        del kernel.tiles[tile.name]
    # Whatever it was made as, any warp may now read any of it.
    for tile in {part.tile for part in parts.values()} | (values.keys() & read_by_element(kernel)):
        kernel.tiles[tile.name] = replace(kernel.tiles[tile.name], role="Staged")


def split_from_readers(kernel: Kernel, tiles: Collection[Buffer], role: str) -> None:
    """Give these read-only tiles' values to new tiles of `role`, which all but products then read."""
    kept = multiplied(kernel) | passed_whole(kernel)
    copies = {
        tile: Part(kernel.add_tile(tile.name, shape_of(tile), ir.dtype_of(tile), role)) for tile in tiles
    }

    def split(call: Expr) -> list[Expr]:
        if ir.is_call(call, PRODUCT):
            return [call]
        call, tile = _with_parts(call, copies), declared_by(call)
        if tile not in copies:
            return [call]
        made = _call(DECLARE[role], copies[tile].tile, call.args[1])
        return [made, _call(call.op, tile, copies[tile].element(*coordinates(2)))] if tile in kept else [made]

    if copies:
        rewrite_calls(kernel, split)
    for tile in copies.keys() - kept:
        del kernel.tiles[tile.name]


def copy_views(kernel: Kernel, is_held: Callable[[Part, Shape], bool], is_shared: bool) -> None:
    """Have each step read a copy of any view of a Tile whose elements are not where it computes them.

    `is_held(part, shape)` says that they are. With `is_shared` the copy is the whole tile, in a Staged one.
    Otherwise it is a Tile that holds just the view.
    """

    def split(call: Expr) -> list[Expr]:
        if not any(ir.is_call(call, op) for op in (primitives.LOAD, primitives.STORE, *DECLARE.values())):
            return [call]
        target, shape, position = call.args[0], shape_of(call.args[0]), coordinates(2)
        # A read-only tile that is only a view needs no more bits than its own.
        is_cast = declared_by(call) is not None and isinstance(call.args[1], ir.Load)
        copies: dict[Any, tuple[Buffer, Expr]] = {}

        def from_copy(load: Expr) -> Expr:
            part = Part.read_by(load, position) if kernel.tiles_in(load.source) else None
            if part is None or kernel.tiles[part.tile.name].role not in primitives.MATRICES:
                return load
            if not part.fits(shape) or part.is_same(shape) or is_held(part, shape):
                return load
            name, dtype = f"{part.tile.name}_copy", ir.dtype_of(target if is_cast else load)
            key = part.tile if is_shared else (part.tile, part.origin, part.transposed)
            if key not in copies and is_shared:
                copies[key] = kernel.add_tile(name, shape_of(part.tile), dtype, "Staged"), part.tile[position]
            elif key not in copies:
                copies[key] = kernel.add_tile(name, shape, dtype, "Tile"), load
            copy, _ = copies[key]
            return copy[tuple(load.indices) if is_shared else position]

        call = ir.rewrite(call, ir.Load, from_copy)
        declare = DECLARE["Staged" if is_shared else "Tile"]
        return [*(_call(declare, copy, value) for copy, value in copies.values()), call]

    rewrite_calls(kernel, split)
