"""The ops of dynamically quantised models, spelled so that their products take int8."""

import numpy as np
from tvm import relax

from tvm_tile.ir import Expr

from .. import sizes
from ..tensors import shape_of
from .math_ops import constant, product
from .node import Converter, Node, Value

op = relax.op


def _dynamic_quantize(node: Node) -> list[Expr]:
    x, zero = node.tensor(0), constant(0, "float32")
    low = node.emit(op.minimum(op.min(x), zero))
    span = node.emit(op.subtract(op.maximum(op.max(x), zero), low))
    # ONNX's function divides an array of zeros by 0. ONNX Runtime gives it a scale of 1.
    scale = op.where(op.equal(span, zero), constant(1, "float32"), op.divide(span, constant(255, "float32")))
    scale = node.emit(scale)
    zero_point = node.emit(op.round(op.clip(op.divide(op.negative(low), scale), 0, 255)))
    values = op.clip(op.add(op.round(op.divide(x, scale)), zero_point), 0, 255)
    return [op.astype(values, "uint8"), scale, op.astype(zero_point, "uint8")]


def _less(node: Node, value: Value, shift: int, dtype: str) -> Value:
    """`value - shift`, in a type that holds it. Weights stay arrays: the pass would not widen large ones."""
    if isinstance(value, np.ndarray):
        return (value.astype("int32") - shift).astype(dtype) if shift or value.dtype != dtype else value
    value = node.builder.tensor(value)
    if shift:
        value = node.emit(op.subtract(op.astype(value, "int32"), constant(shift, "int32")))
    return node.cast(value, dtype)


def _signed(node: Node, place: int) -> tuple[Value, Expr | None]:
    """An operand as int8, and its zero point as int32. That is None if it is known to be 0."""
    shift = 128 if node.dtype(place) == "uint8" else 0
    given = node.inputs[place + 2] if node.has(place + 2) else np.zeros((), "int32")
    x, zero_point = _less(node, node.inputs[place], shift, "int8"), _less(node, given, shift, "int32")
    is_zero = isinstance(zero_point, np.ndarray) and not zero_point.any()
    return x, None if is_zero else node.builder.tensor(zero_point)


def _sums(node: Node, x: Value, axis: int) -> Expr:
    if isinstance(x, np.ndarray):
        return node.builder.tensor(x.sum(axis, "int32", keepdims=True))
    return node.emit(op.sum(op.astype(x, "int32"), axis, keepdims=True))


def _matmul_integer(node: Node) -> Expr:
    """(a - za) @ (b - zb) is a @ b, less za times the sums of b, less zb times the sums of (a - za)."""
    (a, za), (b, zb) = _signed(node, 0), _signed(node, 1)

    def expanded(x: Value, axis: int) -> Value:
        return np.expand_dims(x, axis) if isinstance(x, np.ndarray) else node.emit(op.expand_dims(x, axis))

    # As in `numpy.matmul`, a vector is one row or one column, which the result lacks.
    lacking = [axis for place, axis in enumerate((-2, -1)) if len(node.shape(place)) == 1]
    a = expanded(a, -2) if -2 in lacking else a
    b = expanded(b, -1) if -1 in lacking else b
    result = product(node, node.builder.tensor(a), node.builder.tensor(b), "int32")
    if za is not None:
        za = expanded(za, -1) if len(shape_of(za)) == 1 else za  # It has one for each row.
        result = node.emit(op.add(result, op.multiply(op.negative(za), _sums(node, b, -2))))
    if zb is not None:
        rows = _sums(node, a, -1)
        if za is not None:
            depth = sizes.as_tensor(node.builder, [node.shape(0)[-1]], ())
            rows = op.subtract(rows, op.multiply(za, op.astype(depth, "int32")))
        result = node.emit(op.subtract(result, op.multiply(zb, rows)))
    return op.squeeze(result, lacking) if lacking else result


CONVERTERS: dict[str, Converter] = {
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
}
