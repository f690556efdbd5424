"""The global memory that a function allocates for itself, such as the partial sums of a split K."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.schedules.common.views import View


class Workspaces:
    """The workspaces of a function whose whole ops have been replaced by their descriptions."""

    def __init__(self, function: Any) -> None:
        self._function = function
        allocated = (alloc.buffer for alloc in ir.collect(function.body, tirx.AllocBuffer))
        buffers = [buffer for buffer in allocated if buffer.scope() == "global"]
        bound: dict[ir.Expr, ir.Expr] = {}
        for bind in ir.collect(function.body, tirx.Bind) if buffers else ():
            bound[bind.var] = ir.substitute(bind.value, bound)
        shapes = {each: [ir.substitute(extent, bound) for extent in each.shape] for each in buffers}
        self._arrays = [param for param in function.params if tirx.is_buffer_var(param)]
        lengths = {size for param in self._arrays for size in param.shape}
        # One whose size depends on more than the arrays' lengths is left for the function to allocate.
        self._buffers = [each for each in buffers if lengths.issuperset(ir.collect(shapes[each], ir.Var))]
        self._shapes = [shapes[each] for each in self._buffers]

    def views(self, arguments: Sequence[View]) -> list[View]:
        """The arrays that a call with these arguments needs."""
        if not self._buffers:
            return []
        analyzer = ir.Analyzer()
        for param, view in zip(self._arrays, arguments, strict=True):
            for size, value in zip(param.shape, view.shape, strict=True):
                if isinstance(size, ir.Var):
                    analyzer.bind(size, ir.cast(ir.dtype_of(size), value))
        return [
            View.dense(str(buffer.name), ir.dtype_of(buffer), [int(analyzer.simplify(e)) for e in shape])
            for buffer, shape in zip(self._buffers, self._shapes, strict=True)
        ]

    def function(self, views: Sequence[View], lent: bool) -> Any:
        """The function for workspaces that are aligned as `views` are. If `lent`, flat arguments hold them.

        A framework's allocator has memory in hand that the driver's could not use.
        """
        function = self._function
        if UNALIGNED in function.attrs:
            unaligned = [view.source for view in views if not view.is_aligned]
            function = function.with_attr(UNALIGNED, [*function.attrs[UNALIGNED], *unaligned])
        if lent:
            flat = {
                each: ir.buffer(each.name, [ir.Var(f"workspace{n}", "int64")], ir.dtype_of(each), "global")
                for n, each in enumerate(self._buffers)
            }

            def borrow(alloc: ir.Stmt) -> ir.Stmt:
                param = flat.get(alloc.buffer)
                return alloc if param is None else tirx.DeclBuffer(alloc.buffer, data=param.data)

            body = ir.rewrite(function.body, tirx.AllocBuffer, borrow)
            function = tirx.PrimFunc([*function.params, *flat.values()], body, attrs=function.attrs)
        return function
