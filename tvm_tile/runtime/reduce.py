"""`tt.reduce` on arrays."""

from collections.abc import Sequence
from math import prod
from typing import Any

import tvm
from numpy.lib.array_utils import normalize_axis_tuple

from tvm_tile.ops.values import to_expr
from tvm_tile.schedules.common.user_functions import Template
from tvm_tile.schedules.common.views import View, runs
from tvm_tile.schedules.reduce import custom
from tvm_tile.schedules.reduce.op import call_reduce, check_op
from tvm_tile.schedules.reduce.plan import ReducePlan, plan_reduce
from tvm_tile.schedules.reduce.reductions import DTYPES, REDUCTIONS, Reduction, result_dtype

from .call.dispatch import run
from .call.job import Job

_WORTH_A_WALK = 32
"""A contiguous axis of this length is walked even if another reduced axis is longer."""


def reduce(
    x: Any,
    op: str | Reduction,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    *,
    out: Any = None,
    engine: str | None = None,
    plan: ReducePlan | None = None,
) -> Any:
    """`x` reduced by `op`: a name such as "sum", "max" or "argmax", or a `Reduction`.

    Axes, result dtypes, NaN, ties and empty axes are as in NumPy.
    """
    return run(_prepare, locals())


def read_input(job: Job, dtypes: Sequence[str]) -> View:
    """The array `x`, which must have one of these dtypes."""
    x = job.array("x")
    if x.dtype not in dtypes:
        raise TypeError(f"x must be {', '.join(dtypes[:-1])} or {dtypes[-1]}, not {x.dtype}")
    return x


def _prepare(job: Job) -> View:
    x, op = read_input(job, DTYPES), job["op"]
    check_op(op)
    axes = _axes(job["axis"], x.ndim, op)
    reduction = op if isinstance(op, Reduction) else REDUCTIONS[op]
    if reduction.needs_elements and not all(x.shape[n] for n in axes):
        raise ValueError(f"{reduction.name} has no result for an empty axis, and x has the shape {x.shape}")
    if isinstance(op, Reduction):
        traced = custom.trace(op, x.dtype)
        op, dtype = Template(tvm.ir.save_json(to_expr(traced)), traced, ()), traced.result_dtype
    else:
        dtype = result_dtype(op, x.dtype)
    kept = [n for n in range(x.ndim) if n not in axes]
    shape = [1 if n in axes else extent for n, extent in enumerate(x.shape) if n in kept or job["keepdims"]]
    out = job.result("out", shape, dtype)

    # From here on the kept axes come first, and there is at least one of each kind.
    x, y = x.take([*kept, *axes]), out.take(kept) if job["keepdims"] else out
    rest = range(y.ndim, x.ndim)
    reduced = runs(rest if reduction.needs_coordinates else by_stride(x, rest), x) or [[]]
    groups = runs(by_stride(x, range(y.ndim)), x, y) or [[]]
    x, y = x.merge([*groups, *reduced]), y.merge(groups)

    rest = range(y.ndim, x.ndim)
    along = max(rest, key=lambda n: (x.strides[n] == 1 and x.shape[n] >= _WORTH_A_WALK, x.shape[n]))
    order, perpendicular = arrange(x, along)
    y = y.take([n for n in order if n not in rest])
    x = x.take(order)
    *outer, across = (extent for n, extent in zip(order, x.shape, strict=True) if n != along)
    sizes = prod(outer), x.shape[order.index(along)], across
    job.call(
        call_reduce,
        X=x,
        Y=y if perpendicular else y.unaligned(),
        op=op,
        axis=tuple(map(order.index, rest)),
        along=order.index(along),
        plan=job.plan(plan_reduce, x.dtype, *sizes, perpendicular, x.is_aligned),
        **job.options("engine"),
    )
    return out


def _axes(axis: Any, ndim: int, op: Any) -> Sequence[int]:
    if axis is None:
        return range(ndim)
    if op in ("argmax", "argmin") and isinstance(axis, tuple | list):
        raise TypeError(f"axis must be an int or None for {op}, not {axis}")
    try:
        # NumPy lets a 0-d array be reduced along axis 0 or -1.
        return () if ndim == 0 and axis in (0, -1) else sorted(normalize_axis_tuple(axis, ndim, "axis"))
    except TypeError:
        raise TypeError(f"axis must be an int, a tuple of ints or None, not {axis!r}") from None


def by_stride(x: View, axes: Sequence[int]) -> list[int]:
    """The axes in the order of x's memory. Those that only repeat it come first."""
    return sorted(axes, key=lambda n: (x.strides[n] != 0, -abs(x.strides[n])))


def arrange(x: View, along: int) -> tuple[list[int | None], bool]:
    """An order of x's axes for a walk along one, and whether the walk is perpendicular.

    The walk's axis comes last, unless another is denser in memory: then that one follows it.
    """
    *outer, across = by_stride(x, [n for n in range(x.ndim) if n != along])
    step, beside = (abs(x.strides[n]) * (x.shape[n] > 1) for n in (along, across))
    if 0 < beside < (step or 2):
        # Always as many axes, so that a batch of one needs no kernel of its own.
        return [*[None] * (not outer), *outer, along, across], True
    return [*outer, across, along], False
