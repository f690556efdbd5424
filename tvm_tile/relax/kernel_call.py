"""A call of a whole op on views, as a PrimFunc and the `call_tir` that runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.lowering.call_tir import as_opaque
from tvm_tile.schedules.common import operands
from tvm_tile.schedules.common.views import View

from .tensors import dtype_of, shape_of


@dataclass(frozen=True)
class Kernel:
    """`write(**buffers)` emits the op's call, which computes the Relax variable `result` from `views`."""

    name: str
    result: Expr
    views: dict[str, View]
    write: Callable[..., None]

    def call(self, builder: Any) -> Expr:
        """Add the function to the module that `builder` is making."""
        views = self.views.values()
        names = {view.source: name for name, view in reversed(self.views.items())}
        inputs = [each for each in reversed(names) if not each.same_as(self.result)]
        sizes = [size for each in names for size in shape_of(each)]
        layouts = [ir.i64(each) for view in views for each in (*view.shape, *view.strides, view.offset)]
        # The function has variables of its own. Those that are no tensor's size are passed.
        own = {var: ir.Var(ir.identifier(var.name), var.ty) for var in ir.collect(sizes + layouts, ir.Var)}
        passed = [var for var in own if not any(map(var.same_as, sizes))]
        arrays = {
            each: ir.buffer(name, _sizes(shape_of(each), own), dtype_of(each), "global")
            for each, name in names.items()
        }

        def buffer(view: View) -> Buffer:
            layout = _sizes(view.shape, own), _sizes(view.strides, own), *_sizes([view.offset], own)
            return operands.view(arrays[view.source], *layout)

        with ir.IRBuilder() as made, ir.builder.prim_func(is_private=True, s_tir=True):
            for each in (*inputs, *passed, self.result):
                param = (arrays | own)[each]
                ir.builder.arg(param.name, param)
            self.write(**{name: buffer(view) for name, view in self.views.items()})
        function = builder.add_func(as_opaque(made.get()), f"tt_{self.name}")
        return builder.normalize(relax.call_tir(function, [*inputs, *passed], self.result.ty))


def _sizes(sizes: Sequence[Expr], values: dict[Expr, Expr]) -> list[Expr]:
    return [ir.simplify(ir.substitute(ir.i64(each), values)) for each in sizes]
