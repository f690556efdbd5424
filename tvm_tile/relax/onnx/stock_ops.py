"""TVM's own converters, held to the attributes that a node has and to the types that ONNX infers."""

from functools import partial
from typing import Any

import numpy as np
import onnx
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_tile import ir
from tvm_tile.ir import Expr

from ..tensors import dtype_of, is_known, shape_of
from .mends import MENDS
from .node import SHORT_FLOATS, Converter, Node, dtype_name

_HARMLESS = ("kernel_shape", "momentum", "stash_type", "saturate", "sorted")
"""Attributes that a converter may ignore."""
_SUMMING = {"AveragePool", "CumSum", "Einsum", "GlobalAveragePool", "GlobalLpPool", "GroupNormalization"}
_SUMMING |= {"InstanceNormalization", "LpPool", "LRN"}
_WRONG = {"MeanVarianceNormalization", "NonMaxSuppression", "Unique"}
_WRONG |= {"Optional", "OptionalGetElement", "OptionalHasElement"}
"""TVM's converters for these fail ONNX's own tests. Those that ONNX defines by a function use that."""


class _Attributes(dict[str, Any]):
    """Notes which of its keys were never read."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            {name: tuple(each) if isinstance(each, list) else each for name, each in node.attributes.items()}
        )
        self.unread = set(self) - set(_HARMLESS)
        self["tvm_custom"] = {"name": node.proto.name, "num_outputs": len(node.proto.output)}

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        self.unread.discard(name)
        return super().pop(name, *default)


def _convert(converter: Any, node: Node) -> list[Expr]:
    name = node.proto.op_type
    if name in MENDS:
        MENDS[name](node)
    attributes, inputs = _Attributes(node), onnx_frontend.onnx_input(node.tensors())
    if name.startswith("Reduce") or name in _SUMMING:  # TVM would sum in the short type.
        inputs[:] = [
            x if x is None or dtype_of(x) not in SHORT_FLOATS else node.cast(x, "float32") for x in inputs
        ]
    result = node.builder.normalize(
        converter.get_converter(node.opset)(node.builder, inputs, attributes, [{}, {}])
    )
    if node.proto.domain == "com.microsoft":
        return [result]

    schema = onnx.defs.get_schema(node.proto.op_type, node.opset)
    for each in attributes.unread:
        default = schema.attributes[each].default_value
        if not default.name or onnx.helper.get_attribute_value(default) != node.attributes[each]:
            raise NotImplementedError(f"TVM would ignore its {each}={node.attributes[each]!r}")
    if "Sequence" in node.proto.op_type:
        return [result]
    if isinstance(result.ty, relax.TupleType):
        result = node.emit(result)
        results = [node.emit(relax.TupleGetItem(result, place)) for place in range(len(result.ty.fields))]
    else:
        results = [result]
    types = _inferred_types(node, schema)
    return [
        _checked(node, each, types.get(name)) for name, each in zip(node.proto.output, results, strict=False)
    ]


def _inferred_types(node: Node, schema: Any) -> dict[str, Any]:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.input[:] = [name if node.has(place) else "" for place, name in enumerate(proto.input)]
    places = {name: place for place, name in enumerate(node.proto.input) if node.has(place)}
    small = {
        name: onnx.numpy_helper.from_array(node.inputs[place])
        for name, place in places.items()
        if isinstance(node.inputs[place], np.ndarray) and node.inputs[place].size <= 16
    }
    types = {name: node.type(place) for name, place in places.items()}
    return dict(onnx.shape_inference.infer_node_outputs(schema, proto, types, small))


def _checked(node: Node, result: Expr, inferred: Any) -> Expr:
    if inferred is None or not is_known(result):
        return result
    tensor = inferred.tensor_type
    wanted = [size.dim_value if size.HasField("dim_value") else None for size in tensor.shape.dim]
    found = list(map(ir.constant, shape_of(result)))
    agrees = len(found) == len(wanted) and all(
        a == b or None in (a, b) for a, b in zip(found, wanted, strict=True)
    )
    if tensor.HasField("shape") and not agrees:
        raise NotImplementedError(f"TVM gives the shape {list(shape_of(result))}, and ONNX {wanted}")
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else dtype_of(result)
    return node.cast(result, dtype)


_STOCK = onnx_frontend._get_convert_map()
CONVERTERS: dict[str, Converter] = {
    **{
        name: partial(_convert, each)
        for name, each in _STOCK.items()
        if onnx.defs.has(name) and name not in _WRONG
    },
    **{f"com.microsoft.{name}": partial(_convert, _STOCK[name]) for name in ("BiasGelu", "FastGelu", "Gelu")},
}
