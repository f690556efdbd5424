"""The ways in which each built-in op, and its backward op, may be split across devices."""

from collections.abc import Iterator
from typing import Any

from .autograd import Call
from .dtensor import Split


def reduced_axes(axis: Any, ndim: int) -> list[int]:
    if axis is None or ndim == 0:
        return list(range(ndim))
    return sorted(each % ndim for each in ([axis] if isinstance(axis, int) else axis))


def _own_axis(tensor: Any, from_end: int) -> int | None:
    """A tensor's axis that broadcasting puts at `from_end`, unless the tensor repeats along it."""
    if tensor is None or -from_end > tensor.ndim or tensor.shape[from_end] == 1:
        return None
    return int(tensor.ndim + from_end)


def rows(call: Call) -> Iterator[Split]:
    """Along any axis but that of the rows. Each device then has a term of the vectors' gradients."""
    rank = (call.x if hasattr(call, "x") else call.y).ndim
    for axis in range(rank):
        if axis != getattr(call, "axis", -1) % rank:
            tensors: Split = dict.fromkeys(("x", "y", "dy", "dx", "values", "indices"), axis)
            yield tensors | {"dweight": "sum", "dbias": "sum"}


def reduce(call: Call) -> Iterator[Split]:
    axes = reduced_axes(call.axis, call.x.ndim)
    kept = [axis for axis in range(call.x.ndim) if axis not in axes]
    for axis in kept:
        yield {"x": axis, "y": axis if call.keepdims else kept.index(axis)}
    if call.op == "sum":
        for axis in axes:
            yield {"x": axis, "y": "sum"}


def matmul(call: Call) -> Iterator[Split]:
    """Along the batch, the rows or the columns; and without an epilogue, along the inner axis."""
    a, b = call.a, call.b
    # Where the result's axes lie, from the end, if vectors are taken as matrices.
    batch = range(-max(a.ndim, b.ndim), -2)
    axes = [*batch, *([-2] if a.ndim > 1 else []), *([-1] if b.ndim > 1 else [])]
    for own, axis in enumerate(axes):
        operands: Split = {
            "a": None if axis == -1 else _own_axis(a, axis),
            "b": None if axis == -2 else _own_axis(b, axis),
        }
        if any(each is not None for each in operands.values()):
            scales = {name: _own_axis(getattr(call, name), axis) for name in ("scale_a", "scale_b")}
            yield {**operands, **scales, "bias": _own_axis(call.bias, own - len(axes)), "c": own}
    # DTensor gives each device an equal term of the bias, which an integer may not have.
    if call.epilogue is None and (call.bias is None or call.bias.dtype.is_floating_point):
        yield {"a": a.ndim - 1, "b": max(b.ndim - 2, 0), "bias": "sum", "c": "sum"}


def summed_matmul(call: Call) -> Iterator[Split]:
    ndim = max(call.a.ndim, call.b.ndim)
    for split in matmul(Call(a=call.a, b=call.b, bias=None, scale_a=None, scale_b=None, epilogue=None)):
        is_summed = isinstance(split["c"], int) and split["c"] - ndim in call.axes
        yield split | {"c": "sum"} if is_summed else split


def _packed_columns(call: Call) -> Split:
    return {"b": 1, "scales": call.scales.ndim - 1}


def quantized_matmul(call: Call) -> Iterator[Split]:
    last = call.a.ndim - 1
    for axis in range(last):
        yield {"a": axis, "c": axis, "bias": _own_axis(call.bias, axis - call.a.ndim)}
    yield _packed_columns(call) | {"c": last, "bias": _own_axis(call.bias, -1)}


def quantized_matmul_backward(call: Call) -> Iterator[Split]:
    last = call.dc.ndim - 1
    for axis in range(last):
        yield {"dc": axis, "da": axis}
    yield _packed_columns(call) | {"dc": last, "da": "sum"}


def attention(call: Call) -> Iterator[Split]:
    """Along the heads, and along a batch that is neither packed nor paged."""
    if call.dropout:  # Its random numbers follow positions, which a split would change.
        return
    is_dense = all(getattr(call, name, None) is None for name in ("q_offsets", "kv_offsets", "page_table"))
    for axis in (0, 1) if is_dense else (1,):
        split: Split = dict.fromkeys(("q", "o", "lse", "dout", "out", "dlse", "dq"), axis)
        own = {name: _own_axis(getattr(call, name), axis - 4) for name in ("k", "v", "mask")}
        own |= {name: _own_axis(getattr(call, name, None), axis - 3) for name in ("k_scale", "v_scale")}
        own["sinks"] = _own_axis(call.sinks, -1) if axis == 1 else None
        for name, way in own.items():
            split |= {name: way, f"d{name}": "sum" if way is None else way}
        yield split | {"kv_lengths": 0 if axis == 0 else None}


def merge_attention(call: Call) -> Iterator[Split]:
    """Along the batch, the heads or the queries."""
    for axis in range(3):
        yield dict.fromkeys(("outputs", "lses", "o", "lse"), axis)
