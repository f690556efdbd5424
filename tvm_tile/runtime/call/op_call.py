"""One call of a whole op on views, and the PrimFunc that serves it at any size."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from tvm_tile import ir
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.schedules.common.user_functions import filled_in
from tvm_tile.schedules.common.views import View

_PLAIN = {type(None), bool, int, float, str, View}


@dataclass(frozen=True)
class OpCall:
    """`op(**arguments)`. An argument is a View, a tuple of them, or one of the op's options."""

    op: Any
    """A declaration, or a function that makes a `tvm.ir.Call`."""
    arguments: dict[str, Any]

    def parameters(self) -> list[View | str]:
        return list(self.views().values())

    def views(self) -> dict[str, View]:
        """The function's arrays, in order. Their strides are those that the function expects."""
        found: dict[str, View] = {}
        self._with(lambda name, view: found.setdefault(name, view.tidied()))
        return found

    def key(self, on_gpu: bool) -> Hashable:
        """Equal for calls with the same function, and much cheaper to make. None if only that can tell."""
        if not is_constant((self.op, *self.arguments.values())):
            return None

        def form(_: str, view: View) -> Hashable:
            static = tuple((axis, view.shape[axis]) for axis in view.static)
            strides = tuple((axis, view.strides[axis]) for axis in view.static_strides)
            return view.dtype, view.ndim, static, strides, view.has_unit_stride, on_gpu and view.is_aligned

        return self.op, tuple(self.arguments), _exact(tuple(self._with(form).values()))

    def validate(self) -> None:
        """Run the op's validators on the real shapes."""
        self._call(self._with(lambda name, view: ir.buffer(name, view.shape, view.dtype, "global")))

    def function(self, on_gpu: bool) -> Any:
        views = self.views()
        with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
            ir.builder.func_name("main")
            buffers = {name: ir.builder.arg(name, _buffer(name, view)) for name, view in views.items()}
            ir.builder.evaluate(self._call(self._with(lambda name, _: buffers[name])))
        # The CPU's vectors need no alignment, so it has one variant for all.
        unaligned = [name for name, view in views.items() if not (on_gpu and view.is_aligned)]
        return builder.get().with_attr(UNALIGNED, unaligned)

    def _call(self, arguments: dict[str, Any]) -> Any:
        arguments = {name: filled_in(value) for name, value in arguments.items()}
        return getattr(self.op, "call", self.op)(**arguments)

    def _with(self, change: Callable[[str, View], Any]) -> dict[str, Any]:
        def walk(name: str, value: Any) -> Any:
            if isinstance(value, View):
                return change(name, value)
            if type(value) in (tuple, list):
                return tuple(walk(f"{name}{n}", each) for n, each in enumerate(value))
            return value

        return {name: walk(name, value) for name, value in self.arguments.items()}


def _exact(value: Any) -> Any:
    """A key that tells True from 1 from 1.0, and 0.0 from -0.0."""
    if value is None or type(value) is str:
        return value
    if isinstance(value, tuple):
        return tuple(map(_exact, value))
    return type(value), value.hex() if isinstance(value, float) else value


def is_constant(value: Any) -> bool:
    """False for what may mean something else next time: a list, or a function, whose captures can change."""
    if type(value) in _PLAIN:
        return True
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if is_dataclass(value) and not isinstance(value, type):
        compared = (getattr(value, field.name) for field in fields(value) if field.compare)
        return isinstance(value, Hashable) and all(map(is_constant, compared))
    return isinstance(value, type) or (isinstance(value, Hashable) and not callable(value))


def _buffer(name: str, view: View) -> ir.Buffer:
    def sizes(role: str, values: tuple[int, ...], static: tuple[int, ...]) -> Iterator[ir.Expr]:
        for n, value in enumerate(values):
            yield ir.i64(value) if n - view.ndim in static else ir.Var(f"{name}_{role}{n}", "int64")

    unit = (-1,) if view.has_unit_stride else ()
    strides = list(sizes("stride", view.strides, (*view.static_strides, *unit)))
    shape = sizes("shape", view.shape, view.static)
    return ir.buffer(name, shape, view.dtype, "global", strides=strides, data_alignment=view.itemsize)
