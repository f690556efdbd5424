"""One node, as a converter sees it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from tvm import relax, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr

from .. import sizes
from ..tensors import dtype_of, shape_of
from .size_arrays import Sizes

SHORT_FLOATS = ("float16", "bfloat16")
Value: TypeAlias = Any
"""A NumPy array if it is known at import, `Sizes` if it follows from shapes, and else a Relax expression."""
Converter: TypeAlias = Callable[["Node"], Value]
"""Gives a node's output, or a list of them. NotImplemented leaves the node to the op's ONNX function."""


class SizeLearnt(Exception):
    """An input's open size must equal another. The import starts again, and `main` checks it."""

    def __init__(self, var: Expr, value: Expr) -> None:
        self._values = {var: value}

    def apply(self, size: Expr) -> Expr:
        return sizes.simplify(ir.substitute(size, self._values))


def dtype_name(element_type: int) -> str:
    if element_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise NotImplementedError(f"Relax has no tensors of {onnx.TensorProto.DataType.Name(element_type)}")
    return str(onnx.helper.tensor_dtype_to_np_dtype(element_type))


class Builder(relax.BlockBuilder):  # type: ignore[misc]
    def __init__(self, params: Sequence[Expr]) -> None:
        super().__init__()
        self.input_sizes = {size for each in params for size in shape_of(each) if isinstance(size, ir.Var)}
        # By identity, so that a weight with two users is stored once. An entry keeps its key alive.
        self._tensors: dict[int, tuple[Value, Expr]] = {}

    def tensor(self, value: Value) -> Expr:
        if not isinstance(value, np.ndarray | Sizes):
            return value
        if id(value) not in self._tensors:
            if isinstance(value, Sizes):
                made = sizes.as_tensor(self, value.elements, value.shape)
            else:
                made = relax.const(value, str(value.dtype))
            self._tensors[id(value)] = value, made
        return self._tensors[id(value)][1]


class Node:
    def __init__(self, proto: Any, inputs: list[Value], opset: int, builder: Builder) -> None:
        self.proto, self.inputs, self.opset, self.builder = proto, inputs, opset, builder
        self.attributes = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}

    def emit(self, value: Expr) -> Expr:
        return self.builder.emit(value)

    def has(self, place: int) -> bool:
        return place < len(self.inputs) and self.inputs[place] is not None

    def wants(self, place: int) -> bool:
        """Whether the node has this output."""
        return place < len(self.proto.output) and bool(self.proto.output[place])

    def tensor(self, place: int) -> Expr:
        """An input, or None if it is left out."""
        return self.builder.tensor(self.inputs[place]) if self.has(place) else None

    def tensors(self) -> list[Expr]:
        return [self.tensor(place) for place in range(len(self.inputs))]

    def shape(self, place: int) -> tuple[Expr, ...]:
        value = self.inputs[place]
        return tuple(map(ir.i64, value.shape)) if isinstance(value, np.ndarray | Sizes) else shape_of(value)

    def dtype(self, place: int) -> str:
        value = self.inputs[place]
        return str(value.dtype) if isinstance(value, np.ndarray | Sizes) else dtype_of(value)

    def type(self, place: int) -> Any:
        """An input's type, as ONNX writes it."""
        if not self.has(place):
            return onnx.TypeProto()
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype(place)))
        return onnx.helper.make_tensor_type_proto(element_type, list(map(ir.constant, self.shape(place))))

    def sizes(self, place: int, name: str) -> list[Expr] | None:
        """An input that sets a shape, or the attribute `name` that it was in older opsets."""
        if not self.has(place):
            return list(map(ir.i64, self.attributes[name])) if name in self.attributes else None
        if not isinstance(self.inputs[place], np.ndarray | Sizes):
            raise NotImplementedError(
                f"its {name} must follow from the inputs' shapes, not from their values"
            )
        return [ir.i64(each) for each in Sizes.of(self.inputs[place]).elements]

    def integers(self, place: int, name: str) -> list[int] | None:
        """As `sizes`, for what must be constant."""
        found = self.sizes(place, name)
        if found and not all(isinstance(each, tirx.IntImm) for each in found):
            raise NotImplementedError(f"its {name} must be constant, not {found}")
        return None if found is None else [int(each) for each in found]

    def cast(self, tensor: Expr, dtype: str) -> Expr:
        return tensor if dtype_of(tensor) == dtype else self.emit(relax.op.astype(tensor, dtype))

    def with_shape(self, tensor: Expr, shape: Sequence[Expr]) -> Expr:
        """`tensor`, which must have this shape. What cannot be proved now is checked at run time."""
        unproved = [pair for pair in zip(shape_of(tensor), shape, strict=True) if not sizes.equal(*pair)]
        for pair in unproved:
            if sizes.proves(pair[0] != pair[1]):
                raise ValueError(f"the shapes {list(shape_of(tensor))} and {list(shape)} do not agree")
            for var, value in (pair, pair[::-1]):
                others = self.builder.input_sizes - {var}
                if var in self.builder.input_sizes and others.issuperset(ir.collect(value, ir.Var)):
                    raise SizeLearnt(var, value)
        if all(ir.proves(old == new) for old, new in zip(shape_of(tensor), shape, strict=True)):
            return tensor
        # A match of `min(n, 512)` with `n` sends TVM's canonicalizer into endless recursion, so the old shape
        # is first forgotten. This "copy" passes the tensor on as it is.
        unknown = relax.TensorType(ndim=len(shape), dtype=dtype_of(tensor))
        tensor = self.emit(relax.call_pure_packed("vm.builtin.copy", tensor, ty_args=unknown))
        return self.builder.match_cast(tensor, relax.TensorType(shape, unknown.dtype))

    def broadcastable(self, tensor: Expr, shape: Sequence[Expr]) -> Expr:
        """`tensor`, with each size 1 or that of `shape`. A symbolic size is taken not to be 1."""
        own = shape_of(tensor)
        wanted = shape[len(shape) - len(own) :]
        return self.with_shape(
            tensor, [old if is_one(old) else new for old, new in zip(own, wanted, strict=True)]
        )

    def operands(self) -> list[Expr]:
        """The inputs of an op that broadcasts them."""
        shape = broadcast_shape(*map(self.shape, range(len(self.inputs))))
        return [self.broadcastable(each, shape) for each in self.tensors()]


def is_one(size: Expr) -> bool:
    return isinstance(size, tirx.IntImm) and size.value == 1


def broadcast_shape(*shapes: Sequence[Expr]) -> list[Expr]:
    """Of sizes that must be equal, it has the simplest: `n` rather than the `min(n, 512)` of a slice."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        found = [shape[axis] for shape in shapes if len(shape) >= -axis and not is_one(shape[axis])]
        result.append(
            min(found, key=lambda size: len(ir.collect(size, (tirx.Min, tirx.Max))), default=ir.i64(1))
        )
    return result
