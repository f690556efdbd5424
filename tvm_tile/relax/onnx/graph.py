"""The walk over a graph. Each node is folded, converted, or expanded into its ONNX function."""

from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import uses_external_data
from tvm import relax

from ..tensors import is_known
from . import attention, integer_ops, math_ops, shape_ops, stock_ops
from .folding import fold
from .node import Builder, Converter, Node, SizeLearnt, Value

CONVERTERS: dict[str, Converter] = (
    stock_ops.CONVERTERS
    | shape_ops.CONVERTERS
    | math_ops.CONVERTERS
    | integer_ops.CONVERTERS
    | attention.CONVERTERS
)


def _op_name(proto: Any) -> str:
    return str(proto.op_type) if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"


def _schema(proto: Any, opset: int) -> Any:
    name = _op_name(proto)
    is_defined = name == proto.op_type and onnx.defs.has(name, opset)
    return onnx.defs.get_schema(name, opset) if is_defined else None


def _has_function(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def refuse_unknown_ops(graph: Any, opset: int) -> None:
    """Name them all at once, before any work is done."""
    unknown = {
        _op_name(node)
        for node in _nodes(graph)
        if _op_name(node) not in (*CONVERTERS, "If", "Constant") and not _has_function(_schema(node, opset))
    }
    if unknown:
        raise NotImplementedError(f"the model has ops that cannot be imported: {', '.join(sorted(unknown))}")


class Scope:
    """The values of a graph, a branch or a function, by name."""

    def __init__(self, builder: Builder, opset: int, values: MutableMapping[str, Value]) -> None:
        self._builder, self._opset, self._values = builder, opset, values

    def run_graph(self, graph: Any) -> list[Value]:
        for weight in graph.initializer:
            if uses_external_data(weight):
                raise ValueError(f"the data of {weight.name} is in another file. Pass the model's path")
            self._values[weight.name] = onnx.numpy_helper.to_array(weight)
        return self._run(graph.node, [each.name for each in graph.output])

    def _run(self, nodes: Sequence[Any], outputs: Sequence[str]) -> list[Value]:
        for proto in nodes:
            inputs = [self._value(name) if name else None for name in proto.input]
            try:
                results = self._convert(Node(proto, inputs, self._opset, self._builder))
            except SizeLearnt:
                raise
            except Exception as error:
                kind = NotImplementedError if isinstance(error, NotImplementedError) else ValueError
                name = proto.name or proto.output[0]
                raise kind(f"cannot import the {_op_name(proto)} node {name!r}: {error}") from error
            self._values.update(zip(proto.output, results, strict=False))
        return [self._value(name) for name in outputs]

    def _value(self, name: str) -> Value:
        if name not in self._values:
            raise ValueError(f"the model uses {name!r} before any node gives it")
        return self._values[name]

    def _convert(self, node: Node) -> list[Value]:
        name, schema = _op_name(node.proto), _schema(node.proto, self._opset)
        if name == "If":
            return self._branch(node)
        results = NotImplemented if schema is None else fold(node)
        if results is NotImplemented and name in CONVERTERS:
            results = CONVERTERS[name](node)
        if results is NotImplemented:
            return self._expand(node, schema)
        results = results if isinstance(results, list) else [results]
        if any(map(node.wants, range(len(results), len(node.proto.output)))):
            raise NotImplementedError(f"only {len(results)} of its outputs can be computed")
        return [self._bound(each) for each in results]

    def _bound(self, value: Value) -> Value:
        if not isinstance(value, relax.Expr) or isinstance(value, relax.Tuple):
            return value
        value = value if isinstance(value, relax.Var) else self._builder.emit(value)
        if isinstance(value.ty, relax.TensorType) and not is_known(value):
            raise NotImplementedError("the shape of its result does not follow from the inputs' shapes")
        return value

    def _branch(self, node: Node) -> list[Value]:
        if not isinstance(node.inputs[0], np.ndarray):
            raise NotImplementedError("its condition must be known at import. Fixed shapes may make it so")
        graph = node.attributes["then_branch" if node.inputs[0].item() else "else_branch"]
        return Scope(self._builder, self._opset, ChainMap({}, self._values)).run_graph(graph)

    def _expand(self, node: Node, schema: Any) -> list[Value]:
        """Import the function by which ONNX defines an op."""
        if not _has_function(schema):
            raise NotImplementedError("there is no converter for it")
        function = _function(node, schema)
        attributes = {name: each.default_value for name, each in schema.attributes.items()}
        attributes |= {each.name: each for each in node.proto.attribute}
        for inner in function.node:
            for each in [each for each in inner.attribute if each.ref_attr_name]:
                name, value = each.name, attributes[each.ref_attr_name]
                if value.type == onnx.AttributeProto.UNDEFINED:
                    inner.attribute.remove(each)
                else:
                    each.CopyFrom(value)
                    each.name = name
        values = dict.fromkeys(function.input) | dict(zip(function.input, node.inputs, strict=False))
        wanted = [name for place, name in enumerate(function.output) if node.wants(place)]
        opset = next(each.version for each in function.opset_import if not each.domain)
        results = dict(
            zip(wanted, Scope(self._builder, opset, values)._run(function.node, wanted), strict=True)
        )
        return [results.get(name) for name in function.output]


def _function(node: Node, schema: Any) -> Any:
    if schema.has_function:
        return schema.function_body
    types = [node.type(place).SerializeToString() for place in range(len(node.inputs))]
    text = schema.get_context_dependent_function(node.proto.SerializeToString(), types)
    return onnx.FunctionProto.FromString(text)
