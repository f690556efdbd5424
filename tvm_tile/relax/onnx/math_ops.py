"""Arithmetic that TVM's converters get wrong, or spell in a way that the pass cannot read."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr

from .. import sizes
from ..tensors import dtype_of, shape_of
from .node import SHORT_FLOATS, Converter, Node, Value, broadcast_shape, dtype_name

op = relax.op


def constant(value: float, dtype: str) -> Expr:
    return relax.const(np.array(value, dtype), dtype)


def _elementwise(function: Callable[[Expr, Expr], Expr], node: Node) -> Expr:
    if node.attributes.get("broadcast"):
        raise NotImplementedError("the broadcasting of opsets before 7 is not supported")
    return reduce(lambda a, b: node.emit(function(a, b)), node.operands())


def _power(node: Node) -> Expr:
    x, y = node.operands()
    dtype = dtype_of(x) if "float" in dtype_of(x) else "float64"
    return node.cast(node.emit(op.power(node.cast(x, dtype), node.cast(y, dtype))), dtype_of(x))


def _mod(node: Node) -> Expr:
    if "float" in node.dtype(0) and not node.attributes.get("fmod"):
        raise NotImplementedError("floats need fmod=1")
    return _elementwise(op.mod if node.attributes.get("fmod") else op.floor_mod, node)


def _mean(node: Node) -> Expr:
    return op.divide(_elementwise(op.add, node), constant(len(node.inputs), node.dtype(0)))


def _cast(node: Node, dtype: str) -> Value:
    if any(
        name.startswith(("float8", "float4")) or name.endswith(("int4", "int2"))
        for name in (dtype, node.dtype(0))
    ):
        raise NotImplementedError(f"TVM does not cast {node.dtype(0)} to {dtype} as ONNX does")
    if dtype == node.dtype(0):
        return node.inputs[0]
    if isinstance(node.inputs[0], np.ndarray):
        return node.inputs[0].astype(dtype)
    if dtype == "bool":  # NaN is true.
        return op.logical_not(op.equal(node.tensor(0), constant(0, node.dtype(0))))
    return node.cast(node.tensor(0), dtype)


def _clip(node: Node) -> Expr:
    x = node.tensor(0)
    for place, name, keep in ((1, "min", op.maximum), (2, "max", op.minimum)):
        if node.has(place):
            x = node.emit(keep(x, node.tensor(place)))
        elif name in node.attributes:
            x = node.emit(keep(x, constant(node.attributes[name], dtype_of(x))))
    return x


def product(node: Node, a: Expr, b: Expr, dtype: str | None = None) -> Expr:
    """Short floats are summed in float32, even if TVM is left to do it."""
    left, right = shape_of(a), shape_of(b)
    batch = broadcast_shape(left[:-2], right[:-2])
    depth = right[-2] if len(right) > 1 else right[0]
    a = node.broadcastable(a, [*batch, *left[-2:-1], depth])
    b = node.broadcastable(b, [*batch, *right[-2:]])
    dtype = dtype or dtype_of(a)
    sums = "float32" if dtype in SHORT_FLOATS else dtype
    return node.cast(node.emit(op.matmul(a, b, out_dtype=sums)), dtype)


def _gemm(node: Node) -> Expr:
    def operand(place: int, flag: str) -> Expr:
        return (
            node.emit(op.permute_dims(node.tensor(place)))
            if node.attributes.get(flag)
            else node.tensor(place)
        )

    def scaled(x: Expr, name: str) -> Expr:
        factor = node.attributes.get(name, 1)
        return x if factor == 1 else node.emit(op.multiply(x, constant(factor, dtype_of(x))))

    result = scaled(product(node, operand(0, "transA"), operand(1, "transB")), "alpha")
    if not node.has(2) or node.attributes.get("beta") == 0:
        return result
    return op.add(result, scaled(node.broadcastable(node.tensor(2), shape_of(result)), "beta"))


def _softmax(function: Callable[[Expr, int], Expr], node: Node) -> Expr:
    x, shape = node.tensor(0), node.shape(0)
    axis = node.attributes.get("axis", -1 if node.opset >= 13 else 1) % len(shape)
    if node.opset >= 13 or axis == len(shape) - 1:
        return function(x, axis)
    # Older opsets take all axes from `axis` on as one.
    rows = op.reshape(x, [*shape[:axis], sizes.product(shape[axis:])])
    return op.reshape(function(rows, -1), shape)


def _reduce(function: Callable[..., Expr], node: Node) -> Expr:
    x, axes = node.tensor(0), node.integers(1, "axes")
    if not axes and node.attributes.get("noop_with_empty_axes"):
        return x
    wide = node.cast(x, "float32") if dtype_of(x) in SHORT_FLOATS else x
    return node.cast(
        node.emit(function(wide, axes or None, bool(node.attributes.get("keepdims", 1)))), dtype_of(x)
    )


def _extreme(function: Callable[..., Expr], start: float, x: Expr, axes: Any, keepdims: bool) -> Expr:
    """A maximum or a minimum. TVM's starts from a finite number, and has none for bool."""
    dtype = dtype_of(x)
    if any(map(ir.is_zero, shape_of(x))):
        raise NotImplementedError("its input is empty")
    if dtype == "bool":
        return function(op.astype(x, "int32"), axes, keepdims)
    if "float" not in dtype:
        return function(x, axes, keepdims)
    is_start = op.min(op.astype(op.equal(x, constant(start, dtype)), "int32"), axes, keepdims)
    return op.where(op.astype(is_start, "bool"), constant(start, dtype), function(x, axes, keepdims))


def _norm_axes(node: Node) -> list[int] | None:
    """Those that a norm is over, if its weights have just their sizes and it gives no statistics."""
    shape = node.shape(0)
    axis = node.attributes.get("axis", -1) % len(shape)
    weights = [place for place in (1, 2) if node.has(place)]
    is_plain = all(
        len(node.shape(place)) == len(shape) - axis
        and all(map(sizes.equal, node.shape(place), shape[axis:]))
        and node.dtype(place) == node.dtype(0)
        for place in weights
    )
    return list(range(axis - len(shape), 0)) if is_plain and not node.wants(1) and not node.wants(2) else None


def _layer_norm(node: Node) -> Any:
    axes = _norm_axes(node)
    if axes is None:
        return NotImplemented
    bias = node.tensor(2) if node.has(2) else op.zeros(node.shape(1), node.dtype(1))
    return op.nn.layer_norm(node.tensor(0), node.tensor(1), bias, axes, node.attributes.get("epsilon", 1e-5))


def _rms_norm(node: Node) -> Any:
    axes = _norm_axes(node)
    return (
        NotImplemented
        if axes is None
        else op.nn.rms_norm(*node.tensors(), axes, node.attributes.get("epsilon", 1e-5))
    )


def _dropout(node: Node) -> list[Value]:
    if node.has(2) and not (isinstance(node.inputs[2], np.ndarray) and not node.inputs[2]):
        raise NotImplementedError("it may be in training mode. Export the model in eval mode")
    return [node.inputs[0], op.ones(node.shape(0), "bool")]


_BINARY = {
    "Add": op.add,
    "And": op.logical_and,
    "Div": op.divide,
    "Equal": op.equal,
    "Greater": op.greater,
    "GreaterOrEqual": op.greater_equal,
    "Less": op.less,
    "LessOrEqual": op.less_equal,
    "Max": op.maximum,
    "Min": op.minimum,
    "Mul": op.multiply,
    "Or": op.logical_or,
    "Sub": op.subtract,
    "Sum": op.add,
    "Xor": op.logical_xor,
}
CONVERTERS: dict[str, Converter] = {
    **{name: partial(_elementwise, function) for name, function in _BINARY.items()},
    "Cast": lambda node: _cast(node, dtype_name(node.attributes["to"])),
    "CastLike": lambda node: _cast(node, node.dtype(1)),
    "Clip": _clip,
    "Dropout": _dropout,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": partial(_softmax, op.nn.log_softmax),
    "MatMul": lambda node: product(node, *node.tensors()),
    "Mean": _mean,
    "Mod": _mod,
    "Pow": _power,
    "ReduceMax": partial(_reduce, partial(_extreme, op.max, -math.inf)),
    "ReduceMin": partial(_reduce, partial(_extreme, op.min, math.inf)),
    "ReduceMean": partial(_reduce, op.mean),
    "ReduceSum": partial(_reduce, op.sum),
    "RMSNormalization": _rms_norm,
    "Softmax": partial(_softmax, op.nn.softmax),
    "Where": lambda node: op.where(*node.operands()),
}
