"""What makes and what uses each tensor of one dataflow block."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.views import View

from .tensors import axes_of, dense, dtype_of, is_known, number_of, shape_of

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


def op_name(value: Expr) -> str | None:
    """A call's operator, without "relax."."""
    is_op = isinstance(value, ir.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name).removeprefix("relax.") if is_op else None


def writes_in_place(value: Expr) -> bool:
    return "inplace" in (op_name(value) or "")


def rebind(function: Any, stage: Callable[["Graph"], Mapping[Expr, Expr]]) -> Any:
    """`function` with the values that `stage` gives for some variables, and without what is then unused."""

    def rebound(block: Any) -> Any:
        users, values = _users_in(block), dict[Expr, Expr]()
        # A fused kernel reads its inputs later than the ops that it stands for, so none spans a write.
        for is_write, run in groupby(block.bindings, lambda each: writes_in_place(each.value)):
            if not is_write:
                values |= stage(Graph(list(run), users))
        bindings = [relax.VarBinding(x.var, values[x.var]) if x.var in values else x for x in block.bindings]
        return relax.DataflowBlock(bindings)

    return relax.analysis.remove_all_unused(ir.rewrite(function, relax.DataflowBlock, rebound))


def _users_in(block: Any) -> dict[Expr, list[Expr]]:
    users = defaultdict(list)
    for binding in block.bindings:
        for var in relax.analysis.free_vars(binding.value):
            users[var].append(binding.var)
    return users


class Graph:
    """Consecutive bindings of a block. `users` has all of the block's."""

    def __init__(self, bindings: Sequence[Any], users: Mapping[Expr, list[Expr]]) -> None:
        self.values = {each.var: each.value for each in bindings if isinstance(each, relax.VarBinding)}
        self._users = users
        self._views: dict[Expr, View] = {}
        self.fused: set[Expr] = set()
        """The results of ops that a kernel has taken in."""

    def with_values(self, values: Mapping[Expr, Expr]) -> "Graph":
        graph = Graph([], self._users)
        graph.values = self.values | dict(values)
        return graph

    def all_users(self, var: Expr) -> list[Expr]:
        return self._users.get(var, [])

    def escapes(self, var: Expr) -> bool:
        """Whether anything but these bindings' ops may read it."""
        return not isinstance(var, relax.DataflowVar) or any(
            x not in self.values for x in self.all_users(var)
        )

    def op_of(self, var: Expr) -> str | None:
        return op_name(self.values.get(var))

    def users(self, var: Expr) -> dict[str | None, Expr]:
        """The results that use `var`, by their operators. Empty unless it is safe to fuse it into them."""
        users = self.all_users(var)
        found = {self.op_of(each): each for each in users if is_known(each) and each not in self.fused}
        return found if len(found) == len(users) and not self.escapes(var) else {}

    def only_user(self, var: Expr, name: str) -> Expr | None:
        users = self.users(var)
        return users.get(name) if len(users) == 1 else None

    def arguments(self, var: Expr, name: str) -> list[Expr]:
        """Those of the call that makes `var`, if it is of this operator."""
        return list(self.values[var].args) if op_name(self.values.get(var)) == name else []

    def other_argument(self, var: Expr, first: Expr) -> Expr | None:
        """What the binary op that makes `var` takes beside `first`."""
        others = (each for each in self.values[var].args if not each.same_as(first) and is_known(each))
        return next(others, None)

    def view(self, tensor: Expr) -> View:
        """`tensor` as a view of the furthest tensor from which it was only rearranged."""
        if tensor not in self._views:
            value = self.values.get(tensor)
            view = None if value is None else self._rearranged(value, shape_of(tensor))
            self._views[tensor] = view or dense(tensor)
        return self._views[tensor]

    def reshaped(self, tensor: Expr, shape: Sequence[Expr]) -> View | None:
        """A view in another shape. That may undo an earlier reshape, which alone would take a copy."""
        is_reshape = self.op_of(tensor) in RESHAPES and is_known(self.values[tensor].args[0])
        earlier = self.reshaped(self.values[tensor].args[0], shape) if is_reshape else None
        return earlier or self.view(tensor).reshape(shape)

    def scaling(self, var: Expr) -> tuple[Expr, float] | None:
        """A tensor of floats in `var`'s shape, and the number that it is multiplied by to give `var`."""
        name = self.op_of(var)
        if name not in ("multiply", "divide") or "float" not in dtype_of(var):
            return None
        x, factor = self.values[var].args
        if name == "multiply" and number_of(factor) is None:
            x, factor = factor, x
        number = number_of(factor)
        if not number or not math.isfinite(number) or not is_known(x) or x.ty.ndim != var.ty.ndim:
            return None
        return x, number if name == "multiply" else 1 / number

    def rows(self, tensor: Expr) -> View:
        """A view in which the elements of the last axis are neighbours."""
        view = self.view(tensor)
        return view if view.has_unit_stride else dense(tensor)

    def _rearranged(self, value: Expr, shape: tuple[Expr, ...]) -> View | None:
        if isinstance(value, ir.Var | tvm.ir.Constant):
            return self.view(value) if is_known(value) else None
        index = None
        if isinstance(value, relax.TupleGetItem):
            value, index = self.values.get(value.tuple_value), value.index
        name = op_name(value)
        if name is None or not value.args or not is_known(value.args[0]):
            return None
        if name in RESHAPES:
            return self.reshaped(value.args[0], shape)
        if name == "broadcast_to":
            view = self.view(value.args[0])
            return view.broadcast_to(shape) if view.broadcasts_to(shape) else None
        if name == "permute_dims":
            return self.view(value.args[0]).take(axes_of(value))
        if name == "split" and index is not None:
            return self._piece(value, index)
        if name == "strided_slice":
            return self._slice(value, shape)
        if name == "take":
            return self._selection(value)
        return None

    def _piece(self, split: Expr, index: int) -> View | None:
        whole, axis = self.view(split.args[0]), split.attrs.axis
        lengths = [each.shape.values[axis] for each in split.ty.fields]
        # Pieces overlap if the indices do not rise.
        if not ir.proves(sum(lengths) == whole.shape[axis]):
            return None
        return whole.part(axis, sum(lengths[:index]), lengths[index])

    def _selection(self, take: Expr) -> View | None:
        """One position along an axis."""
        whole, axis, index = self.view(take.args[0]), take.attrs.axis, number_of(take.args[1])
        if (
            axis is None
            or index is None
            or take.args[1].ty.ndim
            or not 0 <= index < size_or(whole.shape[axis], 0)
        ):
            return None
        return whole.part(axis, int(index), 1).take([n for n in range(whole.ndim) if n != axis % whole.ndim])

    def _slice(self, call: Expr, shape: tuple[Expr, ...]) -> View | None:
        if not all(isinstance(each, relax.Tuple) for each in call.args[1:]):
            return None
        axes, starts, _, *steps = ([ir.constant(each) for each in arg.fields] for arg in call.args[1:])
        if any(step != 1 for each in steps for step in each):
            return None
        view = self.view(call.args[0])
        for axis, start in zip(axes, starts, strict=True):
            if axis is None or start is None or start < 0:
                return None
            view = view.part(axis, start, shape[axis])
        return view
