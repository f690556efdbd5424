"""Compute each value of a `tt.let` once, into a variable, ahead of the statement that holds it."""

from typing import TYPE_CHECKING

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import ptx
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.tile.sharing import BOUND, LET, unfold

from .cpu.engine import held_dtype
from .cpu.vector.vectors import lanes_of

if TYPE_CHECKING:
    from .cpu.vector.vectorizer import Lanes


def in_threads(code: Stmt) -> Stmt:
    """CUDA code with no `tt.let`."""

    def hoist(stmt: Stmt) -> Stmt:
        before: list[Code] = []

        def keep(value: Expr) -> Expr:
            declaration, variable = ir.variable("value", value)
            before.append(declaration)
            if (dtype := ir.dtype_of(variable)).endswith(("int32", "int64")):
                # NVRTC's analysis of a chain of integers takes exponential time. ptxas drops the move.
                before.append(ptx(f"mov.b{dtype[-2:]}", variable, variable))
            return variable

        stmt = ir.replace_calls(stmt, LET, lambda let: unfold(let, keep))
        return ir.seq(before, stmt)

    if not any(ir.is_call(each, LET) for each in ir.collect(code, ir.Call)):
        return code
    kinds = tirx.BufferStore, tirx.Evaluate, tirx.DeclBuffer, tirx.Bind, tirx.IfThenElse, tirx.For
    return ir.rewrite(code, kinds, hoist)


def in_lanes(lanes: "Lanes", let: Expr) -> Expr:
    """A `tt.let`'s value on the CPU."""

    def keep(node: Expr) -> Expr:
        value, dtype = lanes.value(node), ir.dtype_of(node)
        is_vector = lanes_of(value) > 1
        if not is_vector:  # TVM would put a binding's value back.
            cell = lanes.cell("int8" if dtype == "bool" else held_dtype(dtype), 1)
            lanes.code.append(ir.assign(cell, value))
            if "int" in dtype:  # It may be part of an index, which other code computes.
                return cell
            value = ir.cast(held_dtype(dtype), cell)
        # A vector mentions what differs from lane to lane, so that it is not taken for a scalar.
        stand_in = ir.Call(BOUND, lanes.sources if is_vector else [], ret_ty=node.ty)
        lanes.known[stand_in] = lanes.let(value)
        return stand_in

    return lanes.value(unfold(let, keep))
