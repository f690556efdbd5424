"""`tt.softmax`, `tt.rms_norm`, `tt.layer_norm` and `tt.topk` on arrays."""

from typing import Any

from tvm_tile.schedules import LayerNorm, RmsNorm, RowPlan, Softmax, TopK

from .call.array_call import ArrayCall

_softmax, _rms_norm, _layer_norm, _topk = map(ArrayCall, (Softmax, RmsNorm, LayerNorm, TopK))


@_softmax.public
def softmax(
    x: Any, axis: int = -1, *, out: Any = None, engine: str | None = None, plan: RowPlan | None = None
) -> Any:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _softmax.run(locals())


@_rms_norm.public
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
    return _rms_norm.run(locals())


@_layer_norm.public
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
    return _layer_norm.run(locals())


@_topk.public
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
    return _topk.run(locals())
