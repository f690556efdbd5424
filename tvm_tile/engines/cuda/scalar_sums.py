"""A loop that only adds up integers. Every thread would run all of it, so a warp's lanes share its terms."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.control_flow import control
from tvm_tile.engines.instructions import lane
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.tree import Assign, Loop, Node
from tvm_tile.ops import arguments
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.integers import INTEGER

from .device_functions import reduce_warp

_FEW_TERMS = 8
"""So many take less time than a sum across the warp."""


def summand(node: Node) -> Expr | None:
    """What a loop adds to an int32 scalar, if it does no more than that, and may be long."""
    if not isinstance(node, Loop) or node.is_endless or ir.proves(node.count <= _FEW_TERMS):
        return None
    if len(node.body) != 1 or not isinstance(node.body[0], Assign):
        return None
    cell, value = node.body[0].stmt.buffer, node.body[0].stmt.value
    if isinstance(value, tirx.Add):
        own, term = value.a, value.b
    elif ir.is_call(value, INTEGER) and arguments(value).operation == "Add":  # A user's sums wrap.
        own, term, _ = value.args
    else:
        return None
    is_scalar = shape_of(cell) == (1,) and ir.dtype_of(cell) == "int32"
    return term if is_scalar and ir.same(own, cell[0]) and not ir.mentions(term, cell) else None


def control_in_warps(node: Node, inner: Callable[[list[Node]], Code]) -> Code:
    """`control`, for code that whole warps run."""
    term = summand(node)
    if term is None:
        return control(node, inner)
    assert isinstance(node, Loop) and isinstance(node.body[0], Assign)
    total = node.body[0].stmt.buffer[0]
    set_count, count = ir.variable("count", tirx.max(node.count, 0))
    set_own, own = ir.variable("own", ir.u32(0))

    def add(turn: Expr) -> Code:
        index = turn * 32 + lane()
        value = ir.substitute(term, {node.var: node.start + index})
        return ir.when(index < count, ir.assign(own, own + ir.u32(value)))

    turns = ir.i32((ir.u32(count) + ir.u32(31)) >> ir.u32(5))
    whole = ir.i32(ir.u32(total) + reduce_warp("add", own))
    return set_count, set_own, ir.rolled(turns, add, "turn"), ir.assign(total, whole)
