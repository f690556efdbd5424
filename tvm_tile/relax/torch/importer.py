"""TVM's importer, held to PyTorch's rules for types and to the results that the export recorded."""

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import tvm
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx.experimental.symbolic_shapes import statically_known_true
from tvm import relax, tirx
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_tile import ir
from tvm_tile.ir import Expr

from .. import sizes
from ..tensors import dtype_of, is_known, shape_of
from . import state
from .symbols import Symbols

aten = torch.ops.aten
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


def _slice_of(dim: Any = 0, start: Any = None, end: Any = None, step: Any = 1) -> tuple[Any, Any, Any, Any]:
    return dim, start, end, step


class Importer(ExportedProgramImporter):  # type: ignore[misc]
    env: Any

    def __init__(self) -> None:
        super().__init__()
        self.symbols = Symbols()
        self.homes: dict[Any, Any] = {}
        """For each node whose memory the program may write over, the input that this memory is."""

    def create_convert_map(self) -> dict[str, Callable[[Any], Expr]]:
        stock = super().create_convert_map()
        ours = {
            "index_copy.default": self._index_copy,
            "scalar_tensor.default": partial(self._size_as_tensor, stock["scalar_tensor.default"]),
            "slice.Tensor": partial(self._symbolic_slice, stock["slice.Tensor"]),
            "slice_scatter.default": partial(self._write_slice, stock["slice_scatter.default"]),
            "sym_max": lambda node: tirx.max(*self.retrieve_args(node)),
            "sym_min": lambda node: tirx.min(*self.retrieve_args(node)),
        }
        return {name: partial(self._convert, each) for name, each in (stock | ours).items()}

    def _size(self, argument: Any) -> Expr:
        """An integer argument or a symbolic size, or None if it depends on a tensor's elements."""
        value = argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument
        return self.symbols.expression(value) if isinstance(value, int | torch.SymInt) else None

    def _size_as_tensor(self, stock: Callable[[Any], Expr], node: Any) -> Expr:
        if not isinstance(node.args[0], torch.fx.Node):
            return stock(node)
        return self._operand(node.args[0], self._convert_data_type(node.meta["val"].dtype))

    def _start(self, node: Any, dim: int, start: Any, end: Any, step: Any, length: Any) -> Expr:
        """Where a slice of the node's first argument starts, or None if that depends on a tensor's elements.

        PyTorch gives `length` for the sizes that it saw, and others may reach past the end of the axis.
        """
        bounds = [0 if start is None else start, sizes.LARGEST if end is None else end]
        found = list(map(self._size, [*bounds, node.args[0].meta["val"].shape[dim], length]))
        if any(each is None for each in found) or not isinstance(step, int):
            return None
        first, last, size, count = found
        distance = tirx.max(sizes.bound(last, size) - sizes.bound(first, size), 0)
        name = self.homes.get(node.args[0], node.args[0]).name
        self.symbols.assume(
            sizes.simplify(ir.cast("bool", (distance + step - 1) // step == count)),
            f"these sizes take a slice outside axis {dim} of {name}",
        )
        is_from_front = isinstance(start, torch.fx.Node) and statically_known_true(start.meta["val"] >= 0)
        return first if is_from_front else sizes.bound(first, size)

    def _symbolic_slice(self, stock: Callable[[Any], Expr], node: Any) -> Expr:
        """TVM's has a length such as `min(n, 32)`, which then matches no other."""
        x, (dim, start, end, step) = node.args[0], _slice_of(*node.args[1:], **node.kwargs)
        length = node.meta["val"].shape[dim]
        first = self._start(node, dim, start, end, step, length)
        if first is None or not is_known(self.env[x]):
            return stock(node)
        last = sizes.simplify(first + tirx.max((self._size(length) - 1) * step + 1, 0))
        return sizes.part(self.block_builder, self.env[x], dim % x.meta["val"].ndim, first, last, step)

    def _takes_over(self, node: Any) -> bool:
        """Whether `node` is to write over its first argument, which nothing else reads."""
        x = node.args[0]
        if x in self.homes and state.readers(x) == [node] and x not in node.args[1:]:
            self.homes[node] = self.homes[x]
        return node in self.homes

    def _write_slice(self, stock: Callable[[Any], Expr], node: Any) -> Expr:
        (x, values), (dim, start, end, step) = node.args[:2], _slice_of(*node.args[2:], **node.kwargs)
        first = self._start(node, dim, start, end, step, values.meta["val"].shape[dim])
        if first is None or step != 1:
            return stock(node)
        builder, axis = self.block_builder, dim % x.meta["val"].ndim
        x, values = self.env[x], self.env[values]
        if self._takes_over(node):
            return state.write_slice(builder, x, values, axis, first)
        # TVM's own op reads outside `values` where the bounds are symbolic.
        before = sizes.part(builder, x, axis, ir.i64(0), first)
        after = sizes.part(
            builder, x, axis, sizes.simplify(first + shape_of(values)[axis]), shape_of(x)[axis]
        )
        parts = [each for each in (before, values, after) if not ir.is_zero(shape_of(each)[axis])]
        return builder.emit(relax.op.concat(parts, axis)) if parts else x

    def _index_copy(self, node: Any) -> Expr:
        x, dim, index, values = self.retrieve_args(node)
        if not len(shape_of(x)):
            return values
        dim, index = dim % len(shape_of(x)), self.block_builder.emit(relax.op.reshape(index, [-1]))
        # The pass checks the indices of a `take`, so a write past a full cache is an error.
        index = self.block_builder.emit(relax.op.take(relax.op.arange(shape_of(x)[dim]), index, 0))
        if self._takes_over(node):
            return state.write_at(self.block_builder, x, values, dim, index)
        shape = [size if axis == dim else 1 for axis, size in enumerate(shape_of(values))]
        places = relax.op.broadcast_to(relax.op.reshape(index, shape), shape_of(values))
        return self.block_builder.emit(relax.op.scatter_elements(x, places, values, dim))

    def _convert(self, convert: Callable[[Any], Expr], node: Any) -> Expr:
        if isinstance(node.meta.get("val"), torch.SymInt) and (size := self._size(node)) is not None:
            return size
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NotImplementedError(
                f"{node.target} is random, and would be a constant. Is the model in eval mode?"
            )
        env = self.env
        self.env = ChainMap(self._promoted(node), env)
        try:
            return self._checked(node, convert(node))
        finally:
            self.env = env

    def _cast(self, value: Expr, dtype: str) -> Expr:
        return value if dtype_of(value) == dtype else self.block_builder.emit(relax.op.astype(value, dtype))

    def _promoted(self, node: Any) -> dict[Any, Expr]:
        """An elementwise op's operands, in the dtype that it works in. TVM reads `i * 0.5` as `i * 0`."""
        if node.target is aten.convolution.default and node.args[2] is not None:  # It sums in float32.
            return {node.args[2]: self._operand(node.args[2], "float32")}
        if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return {}
        operands = node.args[1:] if node.target is aten.where.self else node.args
        dtype = node.meta["val"].dtype
        if node.target.overloadpacket in _COMPARISONS:
            values = torch.fx.map_arg(operands, lambda each: each.meta["val"])
            _, dtype = elementwise_dtypes(
                *values, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
            )
        elif dtype == torch.bool:
            return {}
        nodes = (x for x in operands if isinstance(x, torch.fx.Node))
        return {each: self._operand(each, self._convert_data_type(dtype)) for each in nodes}

    def _operand(self, node: Any, dtype: str) -> Expr:
        value = self.env[node]
        if tvm.ir.is_prim_expr(value):
            return sizes.as_tensor(self.block_builder, [ir.cast(dtype, value)], ())
        return self._cast(value, dtype) if isinstance(value, relax.Expr) else value

    def _checked(self, node: Any, result: Any) -> Any:
        """`result`, if it has the dtype and shape of PyTorch's. If not, TVM has missed part of the call."""
        expected = node.meta.get("val")
        if not isinstance(expected, Tensor):
            return result
        result = self.block_builder.normalize(result)
        if not is_known(result):
            return result
        dtype, lengths = self._convert_data_type(expected.dtype), list(map(ir.constant, shape_of(result)))
        if dtype in ("float16", "bfloat16") and dtype_of(result) == "float32":  # As convolutions give.
            result = self._cast(result, dtype)
        if expected.ndim == 0 and lengths == [1]:  # As a sum with a symbolic size gives.
            result, lengths = self.block_builder.emit(relax.op.squeeze(result)), []
        is_same_shape = len(lengths) == expected.ndim and all(
            size in (None, wanted)
            for size, wanted in zip(lengths, expected.shape, strict=True)
            if type(wanted) is int
        )
        if dtype_of(result) != dtype or not is_same_shape:
            source = (
                f"result {node.args[1]} of {node.args[0].target}"
                if node.name.startswith("getitem")
                else node.target
            )
            raise NotImplementedError(
                f"TVM cannot import {source} with these arguments: it gives {dtype_of(result)} "
                f"{shape_of(result)}, and PyTorch gives {dtype} {tuple(expected.shape)}"
            )
        return result
