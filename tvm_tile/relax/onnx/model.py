"""A model's file, its inputs and its outputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Expr

from .graph import Scope, refuse_unknown_ops
from .node import Builder, SizeLearnt, dtype_name

Shapes = Mapping[str, int | Sequence[int | str]]


def from_onnx(model: onnx.ModelProto | str | os.PathLike[str], shapes: Shapes | None = None) -> Any:
    """A Relax module whose `main` takes the model's inputs in order. Several outputs come as a tuple.

    Sizes that the file leaves open are symbolic. `shapes` fixes one by its name, as in `{"batch_size": 1}`,
    or gives an input its shape, as in `{"input_ids": (1, "length")}`.
    """
    if not isinstance(model, onnx.ModelProto):
        model = _load(os.fspath(model))
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    if not opsets or not model.graph.output:
        raise ValueError("this is no ONNX model: it names no opset or has no outputs")
    for each in (*model.graph.input, *model.graph.output):
        if each.type.WhichOneof("value") not in ("tensor_type", None):
            raise NotImplementedError(f"{each.name} is no tensor, as inputs and outputs must be")
    opset = opsets.get("ai.onnx", 1)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    refuse_unknown_ops(model.graph, opset)

    weights = {each.name for each in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in weights]
    sizes = _input_shapes(inputs, shapes or {})
    while True:
        try:
            return _module(model.graph, opset, inputs, sizes)
        except SizeLearnt as learnt:
            sizes = {name: list(map(learnt.apply, shape)) for name, shape in sizes.items()}


def _load(path: str) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf")
    except DecodeError:
        raise ValueError(f"{path} is no ONNX model, or is cut short") from None
    except onnx.checker.ValidationError as error:
        raise ValueError(f"cannot read the external data of {path}: {error}") from None


def _module(graph: Any, opset: int, inputs: Sequence[Any], shapes: Mapping[str, list[Expr]]) -> Any:
    params = {
        each.name: relax.Var(
            ir.identifier(each.name),
            relax.TensorType(shapes[each.name], dtype_name(each.type.tensor_type.elem_type)),
        )
        for each in inputs
    }
    builder = Builder(list(params.values()))
    with builder.function("main", list(params.values())):
        try:
            with builder.dataflow():
                results = list(map(builder.tensor, Scope(builder, opset, dict(params)).run_graph(graph)))
                result = builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
        except Exception:
            builder._end_block()  # Or TVM warns of an unfinished block.
            raise
        builder.emit_func_output(result)
    return relax.transform.DeadCodeElimination()(builder.get())


def _input_shapes(inputs: Sequence[Any], given: Shapes) -> dict[str, list[Expr]]:
    shapes = {each.name: _input_shape(each, given.get(each.name)) for each in inputs}
    # A name such as "past + 1" is only a name. Exporters write such sums loosely.
    names = list(dict.fromkeys(size for each in shapes.values() for size in each if isinstance(size, str)))
    sizes = {name: ir.Var(ir.identifier(name), "int64") for name in names}
    for name, value in given.items():
        if name in shapes:
            continue
        if name not in names:
            raise ValueError(
                f"the model has no input or open size {name!r}. "
                f"Its inputs are {list(shapes)}, and its open sizes {names}"
            )
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"the size {name} must be a whole number, not {value!r}")
        sizes[name] = ir.i64(value)
    return {
        name: [sizes[size] if isinstance(size, str) else ir.i64(size) for size in shape]
        for name, shape in shapes.items()
    }


def _input_shape(info: Any, given: int | Sequence[int | str] | None) -> list[int | str]:
    tensor = info.type.tensor_type
    declared: list[int | str] = [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else size.dim_param.strip("?") or f"{info.name}_{axis}"
        for axis, size in enumerate(tensor.shape.dim)
    ]
    if given is None:
        if not tensor.HasField("shape"):
            raise ValueError(f"the model does not say how many axes {info.name} has. Give its shape")
        return declared
    given = [given] if isinstance(given, int) else given
    if isinstance(given, str) or not all(isinstance(size, str) or size >= 0 for size in given):
        raise ValueError(f"the shape of {info.name} must be a list of sizes and names, not {given!r}")
    fits = len(given) == len(declared) and all(
        isinstance(old, str) or old == new for old, new in zip(declared, given, strict=True)
    )
    if tensor.HasField("shape") and not fits:
        raise ValueError(
            f"{info.name} has the shape {declared} in the model, which {list(given)} does not fit"
        )
    return list(given)
