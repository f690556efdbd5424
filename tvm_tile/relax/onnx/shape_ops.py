"""Ops that read or set a shape, or index. TVM's converters lose symbolic sizes."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnx
from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .. import sizes
from ..tensors import shape_of
from . import size_arrays
from .node import Converter, Node, Value, broadcast_shape, is_one
from .size_arrays import Sizes


def _shape(node: Node) -> Value:
    shape = node.shape(0)[node.attributes.get("start") : node.attributes.get("end")]
    return size_arrays.array(shape, (len(shape),), "int64")


def _size(node: Node) -> Value:
    return size_arrays.array([sizes.product(node.shape(0))], (), "int64")


def reshaped(node: Node, x: Expr, shape: Sequence[Expr]) -> Expr:
    old, new = sizes.product(shape_of(x)), sizes.product(shape)
    if not sizes.same_product(shape_of(x), shape):
        x = node.with_shape(node.emit(relax.op.reshape(x, [old])), [new])
    return node.emit(relax.op.reshape(x, list(shape)))


def _reshape(node: Node) -> Expr:
    old, new = node.shape(0), node.sizes(1, "shape") or []
    if not node.attributes.get("allowzero"):
        new = [old[axis] if ir.is_zero(size) else size for axis, size in enumerate(new)]
    known = [size for size in new if not sizes.equal(size, -1)]
    new = [sizes.quotient(old, known) if sizes.equal(size, -1) else size for size in new]
    return reshaped(node, node.tensor(0), new)


def _flatten(node: Node) -> Expr:
    shape, axis = node.shape(0), node.attributes.get("axis", 1)
    return relax.op.reshape(node.tensor(0), [sizes.product(shape[:axis]), sizes.product(shape[axis:])])


def _unsqueeze(node: Node) -> Expr:
    return relax.op.expand_dims(node.tensor(0), node.integers(1, "axes"))


def _squeeze(node: Node) -> Expr:
    shape, axes = node.shape(0), node.integers(1, "axes")
    if axes is None:
        if any(ir.constant(size) is None for size in shape):
            raise NotImplementedError(f"it names no axes, and any of the sizes {list(shape)} may be 1")
        axes = [axis for axis, size in enumerate(shape) if is_one(size)]
    axes = [axis % len(shape) for axis in axes]
    x = node.with_shape(
        node.tensor(0), [ir.i64(1) if axis in axes else size for axis, size in enumerate(shape)]
    )
    return relax.op.squeeze(x, axes) if axes else x


def _transpose(node: Node) -> Expr:
    return relax.op.permute_dims(node.tensor(0), node.attributes.get("perm"))


def _expand(node: Node) -> Expr:
    shape = broadcast_shape(node.shape(0), node.sizes(1, "shape") or [])
    x = node.broadcastable(node.tensor(0), shape)
    return x if ir.same(list(shape_of(x)), shape) else relax.op.broadcast_to(x, shape)


def _tile(node: Node) -> Expr:
    shape, repeats = node.shape(0), node.sizes(1, "repeats") or []
    pairs = list(zip(repeats, shape, strict=True))
    x = node.emit(relax.op.expand_dims(node.tensor(0), list(range(0, 2 * len(shape), 2))))
    x = node.emit(relax.op.broadcast_to(x, [size for pair in pairs for size in pair]))
    return relax.op.reshape(x, list(map(sizes.product, pairs)))


def _constant_of_shape(node: Node) -> Expr:
    value = node.attributes.get("value")
    value = np.zeros((), "float32") if value is None else onnx.numpy_helper.to_array(value).reshape(())
    return relax.op.full(node.sizes(0, "shape"), node.builder.tensor(value), str(value.dtype))


def _range(node: Node) -> Expr:
    if not all(isinstance(each, np.ndarray | Sizes) for each in node.inputs):
        raise NotImplementedError("its length must follow from the inputs' shapes, not from their values")
    start, end, step = (Sizes.of(each).elements[0] for each in node.inputs)
    if "int" in node.dtype(0):
        count = -((start - end) // step) if sizes.proves(step < 0) else (end - start + step - 1) // step
    else:
        count = tirx.ceil((end - start) / step)
    result = node.cast(node.emit(relax.op.arange(sizes.simplify(tirx.max(ir.i64(count), 0)))), node.dtype(0))
    if not is_one(step):
        result = node.emit(relax.op.multiply(result, node.tensor(2)))
    return result if ir.is_zero(start) else relax.op.add(result, node.tensor(0))


def _concat(node: Node) -> Expr:
    shape = node.shape(0)
    axis = node.attributes["axis"] % len(shape)
    parts = [
        node.with_shape(x, [*shape[:axis], shape_of(x)[axis], *shape[axis + 1 :]]) for x in node.tensors()
    ]
    parts = [x for x in parts if not ir.is_zero(shape_of(x)[axis])] or parts[:1]
    return parts[0] if len(parts) == 1 else relax.op.concat(parts, axis)


def _slice(node: Node) -> Expr:
    starts, ends = node.sizes(1, "starts") or [], node.sizes(2, "ends") or []
    axes = node.integers(3, "axes") or range(len(starts))
    steps = node.integers(4, "steps") or [1] * len(starts)
    x = node.tensor(0)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis %= len(shape_of(x))
        size = shape_of(x)[axis]
        if step > 0:
            start, end = sizes.bound(start, size), sizes.bound(end, size)
        else:
            x = node.emit(relax.op.flip(x, axis))
            start, end = (
                size - tirx.max(sizes.bound(start, size, 1), tirx.min(size, 1)),
                size - sizes.bound(end, size, 1),
            )
        end = end if sizes.proves(start <= end) else tirx.max(start, end)
        x = sizes.part(node.builder, x, axis, sizes.simplify(start), sizes.simplify(end), abs(step))
    return x


def _split(node: Node) -> list[Expr]:
    x, count = node.tensor(0), len(node.proto.output)
    axis = node.attributes.get("axis", 0) % len(shape_of(x))
    size, lengths = shape_of(x)[axis], node.sizes(1, "split")
    if lengths is None:
        ends = [tirx.min((size + count - 1) // count * each, size) for each in range(1, count)] + [size]
    else:
        ends = list(accumulate(lengths))
        x = node.with_shape(x, [*shape_of(x)[:axis], sizes.simplify(ends[-1]), *shape_of(x)[axis + 1 :]])
    ends = list(map(sizes.simplify, ends))
    return [
        sizes.part(node.builder, x, axis, start, end)
        for start, end in zip([ir.i64(0), *ends], ends, strict=False)
    ]


def _gather(node: Node) -> Expr:
    x, index = node.tensor(0), node.inputs[1]
    axis = node.attributes.get("axis", 0) % len(shape_of(x))
    size = shape_of(x)[axis]
    if isinstance(index, np.ndarray) and index.ndim == 0:  # A view, where `take` would copy.
        start = sizes.simplify(size + int(index) if index < 0 else ir.i64(int(index)))
        if sizes.proves(tirx.all(start >= 0, start < size)):
            return relax.op.squeeze(sizes.part(node.builder, x, axis, start, start + 1), [axis])
    return relax.op.take(x, _from_front(node, [size]), axis)


def _gather_elements(node: Node) -> Expr:
    axis = node.attributes.get("axis", 0) % len(node.shape(0))
    return relax.op.gather_elements(node.tensor(0), _from_front(node, [node.shape(0)[axis]]), axis)


def _gather_nd(node: Node) -> Expr:
    batch, depth = node.attributes.get("batch_dims", 0), int(node.shape(1)[-1])
    return relax.op.gather_nd(node.tensor(0), _from_front(node, node.shape(0)[batch : batch + depth]), batch)


def _reduction(node: Node) -> str:
    name = str(node.attributes.get("reduction", b"none").decode())
    if name not in ("none", "add", "mul", "max", "min"):
        raise NotImplementedError(f"TVM has no scatter with ONNX's reduction={name!r}")
    return "update" if name == "none" else name


def _scatter_elements(node: Node) -> Expr:
    axis = node.attributes.get("axis", 0) % len(node.shape(0))
    index = _from_front(node, [node.shape(0)[axis]])
    return relax.op.scatter_elements(node.tensor(0), index, node.tensor(2), axis, _reduction(node))


def _scatter_nd(node: Node) -> Expr:
    index = _from_front(node, node.shape(0)[: int(node.shape(1)[-1])])
    return relax.op.scatter_nd(node.tensor(0), index, node.tensor(2), _reduction(node))


def _from_front(node: Node, extents: Sequence[Expr]) -> Expr:
    """The indices of the second input, with none negative. `extents` has a size for each coordinate."""
    index = node.cast(node.tensor(1), "int64")
    if isinstance(node.inputs[1], np.ndarray) and np.all(node.inputs[1] >= 0):
        return index
    extent = node.builder.tensor(
        size_arrays.array(extents, (len(extents),) if len(extents) > 1 else (), "int64")
    )
    is_negative = relax.op.less(index, relax.const(0, "int64"))
    return node.emit(relax.op.where(is_negative, relax.op.add(index, extent), index))


CONVERTERS: dict[str, Converter] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Identity": lambda node: node.inputs[0],
    "Range": _range,
    "Reshape": _reshape,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
