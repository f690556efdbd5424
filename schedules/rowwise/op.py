"""The declarations of the ops that hold a row in registers: softmax, the norms and topk."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

from numpy.lib.array_utils import normalize_axis_index

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules import ieee
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.fields import option, reads, writes
from tvm_tile.schedules.common.plans import MANY, by_length
from tvm_tile.schedules.common.views import View, product
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.schedules.reduce.canonical import as_rows
from tvm_tile.schedules.reduce.kernel import without
from tvm_tile.schedules.reduce.op import axes_of, check_lengths
from tvm_tile.schedules.reduce.plan import FEW_ROWS, SEGMENT, RowPlan, checked_plan, plan_rows, plan_topk
from tvm_tile.schedules.reduce.reductions import DTYPES, widened

from . import normalise
from .normalise import FLOATS
from .topk import topk

_LENGTHS = {False: (1024, 8192, 2**31), True: (128, 2**31)}
"""The lengths to plan for when the real one is unknown, by whether the walk is perpendicular."""
_JOINS: dict[str, Callable[[Expr, Expr], Expr]] = {"weight": ieee.multiply, "bias": ieee.add}


class RowOp(WholeOp):
    """An op on each row of its first input: along `axis` if it has that field, and else along the last."""

    @property
    def rows(self) -> View:
        return next(iter(self.views.values()))

    @property
    def row_axis(self) -> int:
        if self.rows.ndim == 0:
            raise ValueError("X must have at least one axis")
        return axes_of(getattr(self, "axis", -1), self.rows)[0]

    @property
    def numpy_axis(self) -> int:
        """`row_axis`, which an array call refuses as NumPy would."""
        if self.rows.ndim == 0:
            raise ValueError("x must have at least one axis")
        return normalize_axis_index(getattr(self, "axis", -1), self.rows.ndim)

    @property
    def views(self) -> dict[str, View]:
        """The arrays that are made of rows. Any other is optional."""
        return self.arrays(*(name for name, x in self.fields.items() if x.is_array and x.is_required))

    def canonical(self) -> Self:
        if not all(view.is_known for view in self.views.values()):
            return self
        may_turn = "axis" in self.fields
        views, axis = as_rows(self.views, self.row_axis, may_turn)
        return self.replace(**views, axis=axis) if may_turn else self.replace(**views)

    def problem(self) -> dict[str, Any]:
        x, axis = self.rows, self.row_axis
        return {
            "dtype": x.dtype,
            "length": x.shape[axis],
            "perpendicular": axis != x.ndim - 1,
            "aligned": x.is_aligned,
        }

    def dispatch(self, target: Any) -> None:
        """An unknown length picks its plan at run time."""
        if self.rows.ndim == 1:
            rows = {name: view.insert(0) for name, view in self.views.items()}
            self.replace(**rows, axis=-1).dispatch(target)
            return
        problem = self.problem()
        length, perpendicular = ir.i64(problem["length"]), problem["perpendicular"]
        if checked_plan(RowPlan, self) or ir.constant(length) is not None:
            plans = [self.choose_plan(target)]
        else:
            # A tuned plan need not hold the rows that the next one is too wide for.
            problems = [problem | {"length": each} for each in _LENGTHS[perpendicular]]
            plans = [type(self).planner(target, engine=self.engine, **each) for each in problems]
        most = SEGMENT if plans[-1].split else plans[-1].width(perpendicular)
        op.require(length <= most, f"the plan holds rows of {most}, and X's are longer")
        cases = [(x.width(perpendicular), partial(self.describe, x, target)) for x in dict.fromkeys(plans)]
        by_length(length, cases)


class Rescaling(RowOp):
    """What softmax and the norms share with their backward passes."""

    kind: ClassVar[type[normalise.Kind]]
    planner = plan_rows

    @property
    def mathematics(self) -> normalise.Kind:
        options = {"eps": self["eps"]} if "eps" in self.fields else {}
        return self.kind(widened(self.rows.dtype), **options)

    @property
    def vectors(self) -> dict[str, View]:
        """The arrays that have an element for each column."""
        return self.arrays(*_JOINS)

    def from_arrays(self) -> Self:
        axis = self.numpy_axis
        return self.replace(axis=axis) if "axis" in self.fields else self

    def rules(self) -> list[op.Rule]:
        x = op.shape_of(self.rows)
        check_lengths(x)
        row = [x[self.row_axis]]
        rules = []
        for name, view in (self.views | self.vectors).items():
            wanted, found = row if name in self.vectors else x, op.shape_of(view)
            message = f"{self.name}: {name} must have the shape {op.show(wanted)}, not {op.show(found)}"
            rules.append((op.equal(wanted, found), message))
        return rules

    def check(self) -> None:
        for name, vector in self.vectors.items():
            if vector.dtype != self.rows.dtype:
                raise TypeError(f"{name} must have X's dtype, {self.rows.dtype}, not {vector.dtype}")
        if not 0 <= getattr(self, "eps", 0) < math.inf:
            raise ValueError(f"eps must be finite and not negative, not {self['eps']}")

    def dispatch(self, target: Any) -> None:
        """Every plan reads the weight and the bias as arrays of X's shape."""
        repeated = {}
        for name, vector in self.arrays(*_JOINS).items():
            rows = vector.with_rank(self.rows.ndim)._replace(shape=(*self.rows.shape[:-1], vector.shape[-1]))
            repeated[name] = View.of(rows.buffer)
        RowOp.dispatch(self.replace(**repeated), target)


class Normalisation(Rescaling):
    """Each row is summarised, and then rescaled."""

    X: View = reads(FLOATS)
    Y: View = writes(FLOATS)

    def results(self) -> Results:
        return {"Y": (self.X.shape, self.X.dtype)}

    def problem(self) -> dict[str, Any]:
        return super().problem() | {"tiles": 2 if self.vectors else 1}

    def describe(self, plan: RowPlan, target: Any) -> None:
        affine = [(view.buffer, _JOINS[name]) for name, view in self.arrays(*_JOINS).items()]
        normalise.normalise(self.mathematics, self.X.buffer, self.Y.buffer, affine, self.row_axis, plan)


class Softmax(Normalisation, name="tt.softmax", trusted=True):
    """Y is exp(X), scaled to sum to 1 along an axis."""

    axis: int = -1

    kind = normalise.Softmax


class RmsNorm(Normalisation, name="tt.rms_norm", trusted=True):
    """Y = X / sqrt(mean(X * X) + eps) * weight, along the last axis."""

    weight: View | None = reads(optional=True)
    eps: float = 1e-6

    kind = normalise.RmsNorm


class LayerNorm(Normalisation, name="tt.layer_norm", trusted=True):
    """Y = (X - mean(X)) / sqrt(var(X) + eps) * weight + bias, along the last axis."""

    weight: View | None = reads(optional=True)
    bias: View | None = reads(optional=True)
    eps: float = 1e-5

    kind = normalise.LayerNorm


class TopK(RowOp, name="tt.topk", trusted=True):
    """The k largest elements of X along an axis, largest first. k is their length along it."""

    X: View = reads(DTYPES)
    values: View = writes()
    indices: View = writes(("int32", "int64"))
    k: int = option(only="arrays")
    axis: int = -1

    planner = plan_topk

    def results(self) -> Results:
        shape = list(self.X.shape)
        shape[self.numpy_axis] = self.k
        return {"values": (shape, self.X.dtype), "indices": (shape, "int64")}

    def from_arrays(self) -> Self:
        length = self.X.shape[self.row_axis]
        if not 0 <= self.k <= length:
            raise ValueError(f"k must be from 0 to {length}, the length of the axis, not {self.k}")
        return self

    def rules(self) -> list[op.Rule]:
        axis = self.row_axis
        x, values, indices = map(op.shape_of, (self.X, self.values, self.indices))
        check_lengths(x)
        shapes = f"X is {op.show(x)}, values is {op.show(values)} and indices is {op.show(indices)}"
        alike = len(x) == len(values) and op.equal(without(x, axis), without(values, axis))
        rules = [
            (alike, "values may differ from X only along the axis"),
            (op.equal(values, indices), "indices must have the shape of values"),
            (len(x) != len(values) or ir.i32(values[axis]) <= x[axis], "k is more than the axis holds"),
        ]
        return [(rule, f"{self.name}: {message}: {shapes}") for rule, message in rules]

    def check(self) -> None:
        if self.values.dtype != self.X.dtype:
            raise TypeError(f"values must have X's dtype, {self.X.dtype}, not {self.values.dtype}")
        if len({self.X.source, self.values.source, self.indices.source}) < 3:
            raise ValueError("X, values and indices must be three buffers")

    def problem(self) -> dict[str, Any]:
        rows = product(without(self.X.shape, self.row_axis))
        return super().problem() | {"few": size_or(rows, MANY) <= FEW_ROWS}

    def specialised(self, plan: RowPlan) -> Self:
        return self.replace(values=self.values.unaligned(), indices=self.indices.unaligned())

    def describe(self, plan: RowPlan, target: Any) -> None:
        topk(self.X.buffer, self.values.buffer, self.indices.buffer, self.row_axis, plan)
