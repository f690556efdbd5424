"""TVM's importer, held to PyTorch's rules for types and to the results that the export recorded."""

from collections import ChainMap
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from tvm_tile import ir
from tvm_tile.ir import Expr

from .tensors import dtype_of, is_known, shape_of

aten = torch.ops.aten
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


class Importer(ExportedProgramImporter):  # type: ignore[misc]
    env: Any

    def create_convert_map(self) -> dict[str, Callable[[Any], Expr]]:
        return {name: partial(self._convert, each) for name, each in super().create_convert_map().items()}

    def _convert(self, convert: Callable[[Any], Expr], node: Any) -> Expr:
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
        tensors = (x for x in operands if isinstance(x, torch.fx.Node) and isinstance(x.meta["val"], Tensor))
        return {each: self._cast(self.env[each], self._convert_data_type(dtype)) for each in tensors}

    def _checked(self, node: Any, result: Any) -> Any:
        """`result`, if it has the dtype and shape of PyTorch's. If not, TVM has missed part of the call."""
        expected = node.meta.get("val")
        if not isinstance(expected, Tensor):
            return result
        result = self.block_builder.normalize(result)
        if not is_known(result):
            return result
        dtype, sizes = self._convert_data_type(expected.dtype), list(map(ir.constant, shape_of(result)))
        if dtype in ("float16", "bfloat16") and dtype_of(result) == "float32":  # As convolutions give.
            result = self._cast(result, dtype)
        if expected.ndim == 0 and sizes == [1]:  # As a sum with a symbolic size gives.
            result, sizes = self.block_builder.emit(relax.op.squeeze(result)), []
        is_same_shape = len(sizes) == expected.ndim and all(
            size in (None, wanted)
            for size, wanted in zip(sizes, expected.shape, strict=True)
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
