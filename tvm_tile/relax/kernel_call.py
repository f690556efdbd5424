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
    sizes: Sequence[Expr] = ()
    """Any variables of sizes that `write` uses and that no view has."""

    def call(self, builder: Any) -> Expr:
        """Add the function to the module that `builder` is making."""
        views = self.views.values()
        names = {view.source: name for name, view in reversed(self.views.items())}
        inputs = [each for each in reversed(names) if not each.same_as(self.result)]
        sizes = [size for each in names for size in shape_of(each)]
        layouts = [ir.i64(each) for view in views for each in (*view.shape, *view.strides, view.offset)]
        variables = dict.fromkeys(ir.collect([*sizes, *layouts, *self.sizes], ir.Var))
        passed = [var for var in variables if not any(map(var.same_as, sizes))]
        arrays = {x: ir.buffer(name, _sizes(shape_of(x)), dtype_of(x), "global") for x, name in names.items()}

        def buffer(view: View) -> Buffer:
            layout = _sizes(view.shape), _sizes(view.strides), *_sizes([view.offset])
            return operands.view(arrays[view.source], *layout)

        with ir.IRBuilder() as made, ir.builder.prim_func(is_private=True, s_tir=True):
            for each in (*inputs, *passed, self.result):
                param = arrays.get(each, each)
                ir.builder.arg(param.name, param)
            self.write(**{name: buffer(view) for name, view in self.views.items()})
        # Functions may not share variables.
        own = {var: ir.Var(ir.identifier(var.name), var.ty) for var in variables}
        function = builder.add_func(as_opaque(ir.substitute(made.get(), own)), f"tt_{self.name}")
        return builder.normalize(relax.call_tir(function, [*inputs, *passed], self.result.ty))


def _sizes(sizes: Sequence[Expr]) -> list[Expr]:
    return [ir.simplify(ir.i64(each)) for each in sizes]
