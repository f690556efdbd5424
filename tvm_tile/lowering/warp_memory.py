"""Undo TVM's elimination of common subexpressions in the indices of "warp" memory.

Its own `LowerWarpMemory` comes later, and fails on an index in which it cannot see `threadIdx.x`.
"""

from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr


def inline_warp_indices(mod: Any) -> Any:
    mod = mod.clone()
    for name, func in list(mod.functions_items()):
        if any(each.buffer.scope() == "warp" for each in ir.collect(func, tirx.AllocBuffer)):
            mod[name] = func.with_body(_inline(func.body))
    return mod


def _inline(body: ir.Stmt) -> ir.Stmt:
    values: dict[Expr, Expr] = {}
    for binding in ir.collect(body, tirx.Bind):
        is_arithmetic = not ir.collect(binding.value, ir.Load) and not ir.collect(binding.value, ir.Call)
        if is_arithmetic:
            values[binding.var] = ir.substitute(binding.value, values)

    def inlined(element: Expr) -> Expr:
        if element.source.scope() != "warp":
            return element
        return element.source[tuple(ir.substitute(index, values) for index in element.indices)]

    return ir.rewrite_accesses(body, inlined)
