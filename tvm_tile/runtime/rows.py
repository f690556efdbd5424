"""`tt.softmax`, `tt.rms_norm`, `tt.layer_norm` and `tt.topk` on arrays."""

from numbers import Integral, Real
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tvm_tile.schedules.common.views import View, runs
from tvm_tile.schedules.reduce.plan import FEW_ROWS, RowPlan, plan_rows, plan_topk
from tvm_tile.schedules.reduce.reductions import DTYPES
from tvm_tile.schedules.rowwise.normalise import FLOATS, LAYER_NORM, RMS_NORM, SOFTMAX
from tvm_tile.schedules.rowwise.topk import TOPK

from .call.dispatch import run
from .call.job import Job
from .reduce import arrange, by_stride, read_input


def softmax(
    x: Any, axis: int = -1, *, out: Any = None, engine: str | None = None, plan: RowPlan | None = None
) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return run(_prepare_softmax, locals())


def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    out: Any = None,
    engine: str | None = None,
    plan: RowPlan | None = None,
) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight`, along the last axis."""
    return run(_prepare_rms_norm, locals())


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
    engine: str | None = None,
    plan: RowPlan | None = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis."""
    return run(_prepare_layer_norm, locals())


def topk(
    x: Any,
    k: int,
    axis: int = -1,
    *,
    out: tuple[Any, Any] | None = None,
    engine: str | None = None,
    plan: RowPlan | None = None,
) -> Any:
    """The `k` largest elements along `axis`, largest first, and their int64 indices.

    NaN is the largest, and of equal elements the first comes first. `out` is a pair of arrays.
    """
    arguments = locals()
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
        raise TypeError("out must be a pair of arrays, for the values and the indices")
    return run(
        _prepare_topk, {**arguments, "out": None, **dict(zip(_OUTS, out or (None, None), strict=True))}
    )


_OUTS = ("out[0]", "out[1]")


def _integer(job: Job, name: str) -> int:
    if not isinstance(job[name], Integral) or isinstance(job[name], bool):
        raise TypeError(f"{name} must be an int, not {job[name]!r}")
    return int(job[name])


def _axis(x: View, axis: int) -> int:
    if x.ndim == 0:
        raise ValueError("x must have at least one axis")
    return normalize_axis_index(axis, x.ndim)


def _as_rows(axis: int, views: dict[str, View], may_turn: bool = True) -> tuple[dict[str, View], bool]:
    """The views with the fewest axes, in the order of X's memory; and whether `axis` is then -2."""
    x = views["X"]
    groups = runs(by_stride(x, [n for n in range(x.ndim) if n != axis]), *views.values()) or [[]]
    views = {name: each.merge([*groups, [axis]]) for name, each in views.items()}
    if not may_turn:
        return views, False
    order, perpendicular = arrange(views["X"], len(groups))
    return {name: each.take(order) for name, each in views.items()}, perpendicular


def _launch(job: Job, op: Any, perpendicular: bool, planner: Any, *more: Any, **arguments: Any) -> None:
    x = arguments["X"]
    plan = job.plan(planner, x.dtype, x.shape[-1 - perpendicular], perpendicular, x.is_aligned, *more)
    job.call(op, **arguments, plan=plan, **job.options("engine"))


def _prepare_softmax(job: Job) -> View:
    x = read_input(job, FLOATS)
    axis, out = _axis(x, _integer(job, "axis")), job.result("out", x.shape, x.dtype)
    views, perpendicular = _as_rows(axis, {"X": x, "Y": out})
    _launch(job, SOFTMAX, perpendicular, plan_rows, **views, axis=-1 - perpendicular)
    return out


def _prepare_norm(job: Job, op: Any, *names: str) -> View:
    x = read_input(job, FLOATS)
    axis, vectors = _axis(x, -1), {name: job.optional(name) for name in names}
    for name, vector in vectors.items():
        if vector is not None and vector.shape != x.shape[-1:]:
            raise ValueError(f"{name} must have the shape {x.shape[-1:]}, not {vector.shape}")
    if not isinstance(job["eps"], Real):
        raise TypeError(f"eps must be a number, not {job['eps']!r}")
    out = job.result("out", x.shape, x.dtype)
    views, _ = _as_rows(axis, {"X": x, "Y": out}, may_turn=False)
    tiles = 1 + any(vectors.values())
    _launch(job, op, False, plan_rows, tiles, **views, **vectors, eps=float(job["eps"]))
    return out


def _prepare_rms_norm(job: Job) -> View:
    return _prepare_norm(job, RMS_NORM, "weight")


def _prepare_layer_norm(job: Job) -> View:
    return _prepare_norm(job, LAYER_NORM, "weight", "bias")


def _prepare_topk(job: Job) -> tuple[View, View]:
    x, k = read_input(job, DTYPES), _integer(job, "k")
    axis = _axis(x, _integer(job, "axis"))
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to {x.shape[axis]}, the length of the axis, not {k}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values, indices = job.result(_OUTS[0], shape, x.dtype), job.result(_OUTS[1], shape, "int64")
    views, perpendicular = _as_rows(
        axis, {"X": x, "values": values.unaligned(), "indices": indices.unaligned()}
    )
    few = x.size <= FEW_ROWS * x.shape[axis]
    _launch(job, TOPK, perpendicular, plan_topk, few, **views, axis=-1 - perpendicular)
    return values, indices
