"""Nodes whose results are known at import, as numbers or in terms of symbolic sizes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from tvm import tirx

from tvm_tile import ir

from .. import sizes
from . import size_arrays
from .node import Node, dtype_name
from .size_arrays import Sizes

_MOVES = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
}
_MOVES |= {"Unsqueeze"}
_FOLDED = {
    *_MOVES,
    *size_arrays.ARITHMETIC,
    "Cast",
    "Constant",
    "ConstantOfShape",
    "Mod",
    "NonZero",
    "Pad",
    "Pow",
}
_FOLDED |= {"Range", "Reciprocal", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum", "ScatterND", "Sqrt"}
"""The ops with which exporters compute shapes, axes and scales. The pass folds the others."""
_MOST_SIZES = 64
"""A longer array is data, and no shape."""


def fold(node: Node) -> Any:
    """The node's results, or NotImplemented if they depend on the inputs' values."""
    op, given = node.proto.op_type, [each for each in node.inputs if each is not None]
    if op == "Constant" and "value" in node.attributes:
        return onnx.numpy_helper.to_array(node.attributes["value"])
    if op not in _FOLDED:
        return NotImplemented
    if all(isinstance(each, np.ndarray) for each in given):
        return _evaluate(node, node.inputs)
    if all(
        isinstance(each, Sizes) or (isinstance(each, np.ndarray) and each.size <= _MOST_SIZES)
        for each in given
    ):
        return _fold_sizes(node)
    return NotImplemented


def _evaluate(node: Node, inputs: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    # Sizes that are given twice have different places.
    proto.input[:] = ["" if each is None else f"input {place}" for place, each in enumerate(inputs)]
    feeds = {name: each for name, each in zip(proto.input, inputs, strict=True) if name}
    names = (map(onnx.helper.make_empty_tensor_value_info, each) for each in (feeds, proto.output))
    # Given a bare node, the evaluator ignores the opset.
    evaluator = ReferenceEvaluator(onnx.helper.make_graph([proto], "folded", *names), opsets={"": node.opset})
    with np.errstate(all="ignore"):
        return [np.asarray(each) for each in evaluator.run(None, feeds)]


def _fold_sizes(node: Node) -> Any:
    op = node.proto.op_type
    if op in _MOVES:
        count = len(node.inputs) if op == "Concat" else 1
        data, rest = node.inputs[:count], node.inputs[count:]
        if any(isinstance(each, Sizes) for each in rest):
            return NotImplemented
        return size_arrays.moved(lambda places: _evaluate(node, [*places, *rest]), list(map(Sizes.of, data)))
    if op == "ReduceProd" and len(node.shape(0)) == 1 and not node.attributes.get("noop_with_empty_axes"):
        shape = (1,) if node.attributes.get("keepdims", 1) else ()
        return size_arrays.array([sizes.product(Sizes.of(node.inputs[0]).elements)], shape, node.dtype(0))

    function = size_arrays.ARITHMETIC.get(op)
    if op == "Cast":
        function = partial(ir.cast, dtype_name(node.attributes["to"]))
    elif op == "Mod" and "int" in node.dtype(0):
        function = tirx.truncmod if node.attributes.get("fmod") else tirx.floormod
    return (
        NotImplemented
        if function is None
        else size_arrays.elementwise(function, list(map(Sizes.of, node.inputs)))
    )
