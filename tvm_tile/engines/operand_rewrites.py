"""Changes to operands that keep a kernel's meaning, for engines that cannot take them as written."""

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.kernel.tree import (
    Kernel,
    Node,
    Primitive,
    TileInfo,
    map_nodes,
    primitives_in,
    resolve,
)
from tvm_tile.ops import arguments
from tvm_tile.tile import primitives


def _rewrite_calls(nodes: list[Node], change: Callable[[Expr], Expr | None]) -> list[Node]:
    """`nodes` with each step's call changed. None drops the step."""

    def changed(node: Node) -> Node | list[Node]:
        if not isinstance(node, Primitive):
            return node
        call = change(node.stmt.value)
        return [] if call is None else Primitive(tirx.Evaluate(call))

    return map_nodes(nodes, changed)


def _at(value: Expr, row: Expr, column: Expr) -> Expr:
    """A value at coordinates that may themselves use `tt.row` and `tt.column`."""
    i, j = ir.Var("i", "int32"), ir.Var("j", "int32")
    return ir.substitute(primitives.at(value, i, j), {i: row, j: column})


def put_depth_last(kernel: Kernel, must_turn: Callable[[TileInfo], bool]) -> None:
    """Transpose, on their way into shared memory, the chosen operands whose rows run across the depth."""
    turned: dict[Buffer, Buffer] = {}
    for args in kernel.calls(primitives.PRODUCT):
        for operand, is_across in ((args.a, args.transpose_a), (args.b, not args.transpose_b)):
            tile = kernel.tiles[operand.name]
            if is_across and operand not in turned and must_turn(tile):
                turned[operand] = ir.buffer(operand.name, tile.shape[::-1], tile.dtype)
                kernel.tiles[operand.name] = replace(tile, buffer=turned[operand])

    def turn(call: Expr) -> Expr:
        args = list(call.args)
        if ir.is_call(call, primitives.PRODUCT):
            named = arguments(call)
            flags = named.transpose_a and named.a not in turned, named.transpose_b or named.b in turned
            args[3:] = [tirx.const(flag) for flag in flags]
        elif ir.mentions(call, *turned):
            args[1] = _at(args[1], *primitives.coordinates(2)[::-1])
        return ir.Call(call.op, [ir.substitute(each, turned) for each in args], ret_ty=call.ty)

    if turned:
        kernel.body = _rewrite_calls(kernel.body, turn)


def inline_staged(kernel: Kernel) -> None:
    """Read the source of each Staged tile where it is used. This suits a machine with no shared memory."""
    declare = primitives.DECLARE["Staged"]
    calls = [step.stmt.value for step in primitives_in(kernel.body)]
    # A user's own primitive that takes one as a buffer needs it in memory.
    passed = {
        each
        for call in calls
        if not ir.is_call(call, declare)
        for each in call.args
        if tirx.is_buffer_var(each)
    }
    values = {args.tile: args.value for args in kernel.calls(declare) if args.tile not in passed}
    for tile, value in values.items():
        if ir.mentions(resolve(value, kernel.definitions()), *kernel.scalars):
            raise ValueError(f"the source of {tile.name!r} cannot use a scalar that is assigned twice")
        del kernel.tiles[tile.name]

    def source(element: Expr) -> Expr:
        value = values.get(element.source)
        return element if value is None else ir.cast(ir.dtype_of(element), _at(value, *element.indices))

    def inline(call: Expr) -> Expr | None:
        is_dropped = ir.is_call(call, declare) and call.args[0] in values
        return None if is_dropped else ir.rewrite(call, ir.Load, source)

    if values:
        kernel.body = _rewrite_calls(kernel.body, inline)
