"""What makes and what uses each tensor of one dataflow block."""

from collections import defaultdict
from typing import Any

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.views import View

from .tensors import dense, is_known, shape_of

RESHAPES = ("reshape", "expand_dims", "squeeze", "flatten")


def op_name(value: Expr) -> str | None:
    """A call's operator, without "relax."."""
    is_op = isinstance(value, ir.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name).removeprefix("relax.") if is_op else None


class Graph:
    def __init__(self, block: Any) -> None:
        self.values = {each.var: each.value for each in block.bindings if isinstance(each, relax.VarBinding)}
        self._users: dict[Expr, list[Expr]] = defaultdict(list)
        for binding in block.bindings:
            for var in relax.analysis.free_vars(binding.value):
                self._users[var].append(binding.var)
        self.fused: set[Expr] = set()
        """The results of ops that a kernel has taken in."""
        # A fused kernel reads its inputs later than the ops that it stands for.
        self._may_delay = not any("inplace" in (op_name(each) or "") for each in self.values.values())

    def users(self, var: Expr) -> dict[str | None, Expr]:
        """The results that use `var`, by their operators. Empty unless it is safe to fuse it into them."""
        users = self._users[var]
        found = {
            op_name(self.values.get(each)): each
            for each in users
            if is_known(each) and each not in self.fused
        }
        is_private = isinstance(var, relax.DataflowVar) and len(found) == len(users)
        return found if is_private and self._may_delay else {}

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
        value = self.values.get(tensor) if self._may_delay else None
        return (None if value is None else self._rearranged(value, shape_of(tensor))) or dense(tensor)

    def rows(self, tensor: Expr) -> View:
        """A view in which the elements of the last axis are neighbours."""
        view = self.view(tensor)
        return view if view.has_unit_stride else dense(tensor)

    def _rearranged(self, value: Expr, shape: tuple[Expr, ...]) -> View | None:
        index = None
        if isinstance(value, relax.TupleGetItem):
            value, index = self.values.get(value.tuple_value), value.index
        name = op_name(value)
        if name is None or not value.args or not is_known(value.args[0]):
            return None
        if name in RESHAPES:
            return self.view(value.args[0]).reshape(shape)
        if name == "broadcast_to":
            view = self.view(value.args[0])
            return view.broadcast_to(shape) if view.broadcasts_to(shape) else None
        if name == "permute_dims":
            axes = value.attrs.axes
            return self.view(value.args[0]).take(range(len(shape))[::-1] if axes is None else list(axes))
        if name == "split" and index is not None:
            return self._piece(value, index)
        if name == "strided_slice":
            return self._slice(value, shape)
        return None

    def _piece(self, split: Expr, index: int) -> View | None:
        whole, axis = self.view(split.args[0]), split.attrs.axis
        lengths = [each.shape.values[axis] for each in split.ty.fields]
        # Pieces overlap if the indices do not rise.
        if not ir.proves(sum(lengths) == whole.shape[axis]):
            return None
        return whole.part(axis, sum(lengths[:index]), lengths[index])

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
