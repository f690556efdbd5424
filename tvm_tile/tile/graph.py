"""Walk an expression as a graph. TVM walks it as a tree, which doubles with each reuse of a value."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .integers import ARITHMETIC, COMPARISONS, DIVISIONS, SHIFTS

R = TypeVar("R")

_LOGIC = tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor, tirx.And, tirx.Or
_BINARY = *ARITHMETIC, *DIVISIONS, *SHIFTS, *COMPARISONS, *_LOGIC, tirx.Min, tirx.Max
_WHOLE = "tt.let", "tt.bound", "tt.argument", "tt.strided", "tirx.address_of"
"""Ops whose arguments are not simply values that are computed first."""


def op_name(node: Expr) -> str | None:
    return node.op.name if isinstance(node, ir.Call) and isinstance(node.op, tvm.ir.Op) else None


def is_choice(node: Expr) -> bool:
    """Whether a node's operands are a condition and two values."""
    return isinstance(node, tirx.Select) or op_name(node) == "prim.if_then_else"


def operands(node: Expr) -> list[Expr]:
    if isinstance(node, _BINARY):
        return [node.a, node.b]
    if isinstance(node, ir.Load):
        return list(node.indices)
    if isinstance(node, ir.Call):
        return [] if op_name(node) in _WHOLE else list(node.args)
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    if isinstance(node, tirx.Cast):
        return [node.value]
    return [node.a] if isinstance(node, tirx.Not | tirx.BitwiseNot) else []


def rebuild(node: Expr, new: Sequence[Expr]) -> Expr:
    """`node` with other operands."""
    if all(a.same_as(b) for a, b in zip(operands(node), new, strict=True)):
        return node
    if isinstance(node, ir.Load):
        return node.source[tuple(new)]
    if isinstance(node, ir.Call):
        ty = new[1].ty if is_choice(node) else node.ty
        return ir.Call(node.op, list(new), node.attrs, node.ty_args, ret_ty=ty)
    return tirx.Cast(ir.dtype_of(node), *new) if isinstance(node, tirx.Cast) else type(node)(*new)


def identity(node: Expr) -> int:
    """As keys, nodes themselves would make one of equal numbers of different types."""
    return int(node.__chandle__())


def fold(root: Expr, visit: Callable[[Expr, list[R]], R], done: dict[int, R] | None = None) -> R:
    """`visit(node, its operands' results)` for each node once, operands first. `done` keeps the results."""
    done = {} if done is None else done
    waiting: list[tuple[Expr, list[Expr] | None]] = [(root, None)]
    while waiting:
        node, parts = waiting.pop()
        if parts is not None:
            done[identity(node)] = visit(node, [done[identity(each)] for each in parts])
        elif identity(node) not in done:
            parts = operands(node)
            waiting += [(node, parts), *((each, None) for each in reversed(parts))]
    return done[identity(root)]


def nodes(root: Expr) -> list[Expr]:
    """Each node once, operands first."""
    found: list[Expr] = []
    fold(root, lambda node, _: found.append(node))
    return found
