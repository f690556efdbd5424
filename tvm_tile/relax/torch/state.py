"""Writes to a program's buffers and inputs, such as a KV cache, done in place."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from ..tensors import dtype_of, shape_of

aten = torch.ops.aten
_METADATA = (aten.sym_size.int, aten._assert_tensor_metadata.default)
_OPAQUE = 8  # In TVM's OpPatternKind.
Places = tuple[list[Expr], Callable[[Expr], Expr]]
"""Parameters of a function, and where in its target they put the i-th of its values."""


def readers(node: Any) -> list[Any]:
    """The nodes that need the elements of `node`, and not only its sizes."""
    return [
        each for each in node.users if each.target not in _METADATA and (not _is_view(each) or readers(each))
    ]


def _is_view(node: Any) -> bool:
    """TVM makes no copy for `clone` either."""
    return getattr(node.target, "is_view", False) or node.target in (
        aten.clone.default,
        aten._to_copy.default,
    )


def origin(node: Any) -> Any:
    """The node whose memory `node` may share."""
    while isinstance(node, torch.fx.Node) and _is_view(node):
        node = node.args[0]
    return node


def write_slice(builder: Any, x: Expr, values: Expr, axis: int, start: Expr) -> Expr:
    """`x`, with `values` written over it from `start` on. They must fit."""
    first = ir.Var("start", "int64")
    function = _writer(x, values, axis, lambda length: ([first], lambda i: first + i))
    return _in_place(builder, function, [x, values, start])


def write_at(builder: Any, x: Expr, values: Expr, axis: int, index: Expr) -> Expr:
    """`x`, with `values` written over it at the places that `index` lists."""

    def places(length: Expr) -> Places:
        listed = ir.buffer("index", [length], dtype_of(index), "global")
        return [listed], lambda i: ir.i64(listed[i])

    return _in_place(builder, _writer(x, values, axis, places), [x, values, index])


def overwrite(builder: Any, x: Expr, values: Expr) -> Expr:
    """A call with a side effect, which therefore stays after every read of `x`."""
    return builder.add_func(_writer(x, values), "overwrite")(x, values)


def _in_place(builder: Any, function: Any, arguments: list[Expr]) -> Expr:
    name = builder.add_func(function, "write_in_place")
    return builder.emit(relax.call_tir_inplace(name, arguments, 0, arguments[0].ty))


def _writer(x: Expr, values: Expr, axis: int = 0, places: Callable[[Expr], Places] | None = None) -> Any:
    """A function that copies `values` into `x`: all of it, or at `places(their length)` along `axis`."""

    def own(size: Expr) -> Expr:
        return size if isinstance(size, tirx.IntImm) else ir.Var("size", "int64")

    shape = list(map(own, shape_of(values)))
    whole, params = list(shape), list[Expr]()
    if places:
        whole[axis] = own(shape_of(x)[axis])
        params, place = places(shape[axis])
    target, source = (
        ir.buffer("x", whole, dtype_of(x), "global"),
        ir.buffer("values", shape, dtype_of(x), "global"),
    )
    script = ir.builder
    with ir.IRBuilder() as made, script.prim_func(is_private=True, s_tir=True), ExitStack() as scopes:
        for param in (target, source, *params):
            script.arg(param.name, param)
        loops = [scopes.enter_context(script.serial(size)) for size in shape or [ir.i64(1)]]
        scopes.enter_context(script.sblock("write"))
        at = [script.axis.spatial(*each) for each in zip(shape or [ir.i64(1)], loops, strict=True)][
            : len(shape)
        ]
        to = list(at)
        if places:
            to[axis] = place(at[axis])
            is_inside = tirx.all(to[axis] >= 0, to[axis] < whole[axis])
            scopes.enter_context(script.If(is_inside))
            scopes.enter_context(script.Then())
        script.buffer_store(target, source[tuple(at)], to)
    return made.get().with_attr("op_pattern", _OPAQUE)
