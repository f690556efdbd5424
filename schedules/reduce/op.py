"""The declaration of `tt.reduce`: any reduction, along any axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import tvm
from numpy.lib.array_utils import normalize_axis_tuple

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops.values import to_expr
from tvm_tile.schedules.common import operands, user_functions
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.fields import option, reads, writes
from tvm_tile.schedules.common.plans import by_length
from tvm_tile.schedules.common.user_functions import Template
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results, WholeOp

from . import custom
from .axes import reduce_axis, walk_problem
from .canonical import for_reduction
from .custom import Traced
from .kernel import without
from .plan import ReducePlan, checked_plan, plan_reduce
from .reductions import DTYPES, REDUCTIONS, Reduction, named, result_dtype

_LENGTHS = (2048, 2**24)
"""The lengths to plan for when the real one is unknown."""


def axes_of(axis: int | tuple[int, ...] | None, x: View) -> list[int]:
    """An `axis` option as a list of X's axes."""
    shape = operands.shape_of(x)
    if axis is None:
        return list(range(x.ndim))
    given = [axis] if isinstance(axis, int) else axis
    for each in given:
        if not -len(shape) <= each < len(shape):
            raise ValueError(f"axis {each} is out of range for X of shape {operands.show(shape)}")
    if len({each % len(shape) for each in given}) < len(given):
        raise ValueError(f"axis {axis} names an axis twice")
    return [each % len(shape) for each in given]


def check_lengths(shape: Sequence[Expr]) -> None:
    if any(size_or(extent, 0) >= 2**31 for extent in shape):
        raise ValueError(
            f"only an axis that tt.reduce removes may have 2**31 elements: {operands.show(shape)}"
        )


class Reduce(WholeOp, name="tt.reduce", trusted=True):
    """Y is X reduced along some axes. Y lacks those axes, or has them with length 1."""

    X: View = reads(DTYPES)
    Y: View = writes(DTYPES)
    op: str | Reduction = option(is_traced=True)
    axis: int | tuple[int, ...] | None = None
    keepdims: bool | None = None
    engine: str | None = None
    plan: ReducePlan | None = None
    along: int | None = option(None, only="script")

    planner = plan_reduce

    def traced(self) -> Self:
        if not isinstance(self.op, Reduction):
            return self
        traced = custom.trace(self.op, self.X.dtype)
        return self.replace(op=Template(tvm.ir.save_json(to_expr(traced)), traced, ()))

    @property
    def reduction(self) -> Reduction | Traced:
        given = user_functions.filled_in(self.op)
        if isinstance(given, str) and given in REDUCTIONS:
            return REDUCTIONS[given]
        if isinstance(given, tuple) and len(given) == len(Traced._fields):
            return Traced(*given)
        error = ValueError if isinstance(given, str) else TypeError
        raise error(f"op must be one of {', '.join(map(repr, REDUCTIONS))} or a tt.Reduction, not {given!r}")

    @property
    def usual_dtype(self) -> str:
        reduction = self.reduction
        if isinstance(reduction, Traced):
            return reduction.result_dtype
        return result_dtype(str(self.op), self.X.dtype)

    def _numpy_axes(self) -> list[int]:
        axis, ndim = self.axis, self.X.ndim
        if axis is None:
            return list(range(ndim))
        if self.op in ("argmax", "argmin") and isinstance(axis, tuple | list):
            raise TypeError(f"axis must be an int or None for {self.op}, not {axis}")
        try:
            # NumPy lets a 0-d array be reduced along axis 0 or -1.
            return [] if ndim == 0 and axis in (0, -1) else sorted(normalize_axis_tuple(axis, ndim, "axis"))
        except TypeError:
            raise TypeError(f"axis must be an int, a tuple of ints or None, not {axis!r}") from None

    def results(self) -> Results:
        dtype, axes = self.usual_dtype, self._numpy_axes()
        shape = [1 if n in axes else size for n, size in enumerate(self.X.shape)]
        return {"Y": (shape if self.keepdims else without(shape, *axes), dtype)}

    def from_arrays(self) -> Self:
        reduction, axes, shape = self.reduction, self._numpy_axes(), self.X.shape
        if reduction.needs_elements and not all(shape[n] for n in axes):
            raise ValueError(f"{reduction.name} has no result for an empty axis, and x has the shape {shape}")
        return self.replace(axis=tuple(axes), keepdims=None)

    def rules(self) -> list[operands.Rule]:
        reduction, axes, y = self.reduction, axes_of(self.axis, self.X), operands.shape_of(self.Y)
        x = [1 if n in axes else extent for n, extent in enumerate(operands.shape_of(self.X))]
        check_lengths(x)
        check_lengths(y)
        keepdims = len(y) == len(x) if self.keepdims is None else self.keepdims
        kept = x if keepdims else without(x, *axes)
        message = f"tt.reduce: Y must have the shape {operands.show(kept)}, not {operands.show(y)}"
        rules = [(operands.equal(kept, y), message)]
        if reduction.needs_elements:
            is_filled = ir.all_of(self.X.shape[n] > 0 for n in axes)
            rules.append((is_filled, f"tt.reduce: {reduction.name} has no result for an empty axis"))
        return rules

    def check(self) -> None:
        if self.along is not None and self.along not in axes_of(self.axis, self.X):
            raise ValueError(f"along must be one of the reduced axes, counted from 0, not {self.along}")
        usual, y = self.usual_dtype, self.Y.dtype
        if self.op in ("argmax", "argmin") and y not in ("int32", "int64"):
            raise TypeError(f"Y must be int32 or int64 for {self.op}, not {y}")
        if "float" in usual and "float" not in y:
            raise TypeError(f"Y must be of a float type, as the result is {usual}, not {y}")
        if self.X.source.same_as(self.Y.source):
            raise ValueError("Y must not be the same buffer as X")

    @property
    def _kept(self) -> View:
        """Y without the reduced axes."""
        if self.Y.ndim < self.X.ndim:
            return self.Y
        return self.Y.take(without(range(self.Y.ndim), *axes_of(self.axis, self.X)))

    def canonical(self) -> Self:
        if self.along is not None or not (self.X.is_known and self.Y.is_known):
            return self
        reduction = self.reduction
        if isinstance(reduction, Traced):
            keeps_order = custom.needs_coordinates(reduction)
        else:
            keeps_order = reduction.needs_coordinates
        x, y, axes, along = for_reduction(self.X, self._kept, axes_of(self.axis, self.X), keeps_order)
        return self.replace(X=x, Y=y, axis=axes, along=along, keepdims=None)

    def problem(self) -> dict[str, Any]:
        assert self.along is not None
        return walk_problem(self.X, self.along)

    def specialised(self, plan: ReducePlan) -> Self:
        return self.replace(Y=self.Y.unaligned()) if self.along == self.X.ndim - 1 else self

    def dispatch(self, target: Any) -> None:
        """The walk chooses its own plan if it has none, since that of symbolic sizes depends on the axes."""
        self.describe(checked_plan(ReducePlan, self), target)

    def describe(self, plan: ReducePlan | None, target: Any) -> None:
        x, y, axes = self.X, self._kept, axes_of(self.axis, self.X)
        # The walk needs an axis to follow, and one for the results.
        if not axes:
            x, axes = x.insert(-1), [x.ndim]
        along = max(axes) if self.along is None else self.along
        if y.ndim == 0:
            x, y, axes, along = x.insert(0), y.insert(0), [n + 1 for n in axes], along + 1
        length, reduction = x.shape[along], self.reduction
        if isinstance(reduction, Traced):
            reduction = custom.read(reduction)
        else:
            is_short = len(axes) == 1 and size_or(length, 0) < 2**31 and not (plan and plan.segment)
            reduction = named(str(self.op), x.dtype, "int32" if is_short else "int64")
        walk = partial(
            reduce_axis, x.buffer, y.buffer, reduction, along, target, plan, self.engine, axes=axes
        )
        lengths = _LENGTHS if plan is None and ir.constant(length) is None else _LENGTHS[:1]
        by_length(ir.i64(length), [(each, partial(walk, length=each)) for each in lengths])
