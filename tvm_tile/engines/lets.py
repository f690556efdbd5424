"""Compute each value of a `tt.let` once, into a variable, ahead of the statement that holds it."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import ptx
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.tile.sharing import LET, unfold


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
