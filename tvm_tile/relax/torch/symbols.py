"""PyTorch's symbolic sizes as TIR expressions, and what a program assumes of them."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy import functions
from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .. import sizes

_CHECK = "check_sizes"
_OPERATORS: dict[Any, Callable[[Expr, Expr], Expr]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    functions.FloorDiv: operator.floordiv,
    functions.CleanDiv: operator.floordiv,
    functions.Mod: operator.mod,
    functions.PythonMod: operator.mod,
    functions.Min: tirx.min,
    functions.Max: tirx.max,
}


class Symbols:
    def __init__(self) -> None:
        self.variables: dict[Any, Expr] = {}
        """Those of the inputs, by PyTorch's symbol."""
        self._assumed: list[tuple[Expr, str]] = []

    def declare(self, size: Any) -> Expr:
        """An input's size, or an input that is an integer."""
        for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
            self.variables.setdefault(symbol, ir.Var(symbol.name, "int64"))
        if (found := self.expression(size)) is None:
            raise NotImplementedError(f"an input cannot have the size {size}")
        return found

    def expression(self, size: Any) -> Expr:
        """None if it does not follow from the inputs' sizes, as the result of `item()` does not."""
        return self._converted(size.node.expr) if isinstance(size, torch.SymInt) else ir.i64(size)

    def _converted(self, value: Any) -> Expr:
        if value.is_Integer:
            return ir.i64(int(value))
        if value.is_Pow and value.exp.is_Integer and value.exp > 0:
            combine, operands = _OPERATORS[sympy.Mul], [value.base] * int(value.exp)
        elif value.func in _OPERATORS:
            combine, operands = _OPERATORS[value.func], value.args
        else:
            return self.variables.get(value)
        parts = list(map(self._converted, operands))
        return None if any(each is None for each in parts) else sizes.simplify(reduce(combine, parts))

    def assume(self, condition: Expr, message: str) -> None:
        if not any(ir.same(condition, each) for each, _ in self._assumed):
            self._assumed.append((condition, message))

    def check(self, builder: Any) -> Expr:
        """A call that raises ValueError unless all that was assumed holds, or None."""
        checks = ir.statements([ir.require(*each) for each in self._assumed])
        if not checks:
            return None
        own = {var: ir.Var(var.name, var.ty) for var in ir.collect(checks, ir.Var)}
        function = tirx.PrimFunc(list(own.values()), ir.substitute(ir.seq(checks), own))
        attrs = {"global_symbol": _CHECK, "s_tir": True, "tirx.is_host_func": True, "tirx.is_scheduled": True}
        builder.add_func(function.with_attr(attrs), _CHECK)
        # Called by its variable, it would count as pure, and be dropped.
        return ir.Call(relax.ExternFunc(_CHECK), list(own), ty_args=[relax.TupleType([])])
