"""Python functions as the arguments of a whole op.

An op's front end calls `trace`, so the call holds a function's value as an expression, which prints and
parses like any other. The op's description calls `read` to have a function again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import call
from tvm_tile.tile import graph, ranges, tracing
from tvm_tile.tile.checks import checked
from tvm_tile.tile.integers import define_integers
from tvm_tile.tile.numbers import is_real_function
from tvm_tile.tile.primitives import pure
from tvm_tile.tile.sharing import inline, share

from . import lookups
from . import operands as op

ARGUMENT = (
    pure("tt.argument", "An argument of a function that was traced into a call.")
    .option("position", int)
    .option("dtype", str)
    .returns(lambda args: args.dtype)
    .op()
)
FITTED = (
    pure(
        "tt.fitted", "A function's value that cannot wrap at the call's sizes. Its indices may be known good."
    )
    .arg("value")
    .option("is_in_range", bool)
    .op()
)


@dataclass(frozen=True)
class Template:
    """A traced function apart from the arrays that it reads. `(template, *buffers)` is the function again."""

    text: str
    """Equal for templates that make the same kernel."""
    value: Expr = field(compare=False, repr=False)
    buffers: tuple[Buffer, ...] = field(compare=False, repr=False)


def filled_in(argument: Any) -> Any:
    """The traced value for `(template, *buffers)`. Any other argument stays as it is."""
    if isinstance(argument, Template):
        return argument.value
    if not (isinstance(argument, tuple) and argument and isinstance(argument[0], Template)):
        return argument
    template, *buffers = argument
    return ir.substitute(template.value, dict(zip(template.buffers, buffers, strict=True)))


def trace(name: str, function: Any, *dtypes: str) -> Expr:
    """The value of `function`, the op's argument `name`, at arguments of these dtypes.

    None stays None, and a value that was traced before, as in a printed call, stays as it is.
    """
    if function is None or isinstance(function, tvm.ir.Expr | int | float):
        return function
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    value = tracing.trace(name, function, *arguments(*dtypes))
    if isinstance(value, bool | int | float):
        dtype = "bool" if isinstance(value, bool) else "float64" if isinstance(value, float) else "int64"
        return tirx.const(value, dtype)
    return share(_in_float64(inline(value))) if dtypes[0] == "float64" else value


def _in_float64(value: Expr) -> Expr:
    """TVM makes float32 of an integer times a Python float, which would spoil a float64 result."""

    def visit(node: Expr, parts: list[Expr]) -> Expr:
        is_single = tvm.ir.is_prim_expr(node) and ir.dtype_of(node) == "float32"
        old = graph.operands(node)
        if is_single and isinstance(node, tirx.Cast) and "float" not in ir.dtype_of(node.value):
            return ir.cast("float64", parts[0])
        if all(a.ty == b.ty for a, b in zip(old, parts, strict=True)):
            return graph.rebuild(node, parts)
        if isinstance(node, tirx.Cast):
            return ir.cast(ir.dtype_of(node), parts[0])
        if isinstance(node, ir.Call) and not (graph.is_choice(node) or is_real_function(node)):
            return graph.rebuild(node, [ranges.like(a, b) for a, b in zip(old, parts, strict=True)])
        wide = [ir.cast("float64", each) if ir.dtype_of(each) == "float32" else each for each in parts]
        return ir.Call(node.op, wide, ret_ty="float64") if isinstance(node, ir.Call) else type(node)(*wide)

    return graph.fold(value, visit)


def arguments(*dtypes: str) -> list[Expr]:
    """What a function is traced on."""
    return [call(ARGUMENT, *each) for each in enumerate(dtypes)]


def arrays_in(value: Expr) -> list[Buffer]:
    """The arrays that a traced function reads."""
    loads = ir.array_reads(value) if isinstance(value, tvm.ir.Expr) else []
    return list(dict.fromkeys(load.source for load in loads))


def _position(node: Expr) -> int | None:
    """Which argument a node is, if it is one."""
    return int(node.args[0]) if ir.is_call(node, ARGUMENT) else None


def reads_argument(value: Expr, position: int) -> bool:
    """Whether a traced function depends on one of its arguments."""
    calls = ir.collect(value, ir.Call) if isinstance(value, tvm.ir.Expr) else []
    return position in map(_position, calls)


def looks_up(value: Expr, position: int) -> bool:
    """Whether a traced function indexes an array by one of its arguments."""

    def visit(node: Expr, parts: list[tuple[bool, bool]]) -> tuple[bool, bool]:
        depends = _position(node) == position or any(each for each, _ in parts)
        return depends, (depends and lookups.is_read(node)) or any(each for _, each in parts)

    return isinstance(value, tvm.ir.Expr) and graph.fold(inline(_unfitted(value)), visit)[1]


def _unfitted(value: Expr) -> Expr:
    return value.args[0] if ir.is_call(value, FITTED) else value


class _Sizes:
    """What the sizes of a call prove of a function, whose last arguments are positions along `extents`."""

    def __init__(self, count: int, extents: Sequence[Expr], shapes: Mapping[Buffer, Sequence[int]]) -> None:
        self.extents = dict(enumerate(extents, count - len(extents)))
        self.shapes = shapes
        self._ranges: dict[int, tuple[Expr, list[ranges.Range | None]]] = {}

    def is_position(self, node: Expr) -> bool:
        return _position(node) in self.extents

    def widen(self, value: Expr) -> Expr:
        return ranges.widen(value, self._known)

    def _known(self, node: Expr, parts: Sequence[ranges.Known]) -> ranges.Known | None:
        if lookups.is_read(node):
            self._ranges[graph.identity(node)] = node, [each.range for each in parts]
        if (position := _position(node)) not in self.extents:
            return None
        extent = ir.constant(self.extents[position])
        most = ranges.MAX_EXTENT if extent is None else max(extent, 1)
        return ranges.Known(node, (0, most - 1), is_position=True)

    def is_proved(self, load: Expr, axis: int) -> bool:
        """Whether an index of a read that `widen` gave is good at all positions."""
        index, extent = load.indices[axis], self.shapes.get(load.source, load.source.shape)[axis]
        if (position := _position(index)) in self.extents:
            return ir.proves(ir.i32(self.extents[position]) <= ir.i32(extent))
        size, (_, spans) = ir.constant(extent), self._ranges[graph.identity(load)]
        return size is not None and ranges.is_within(spans[axis], (-size, size - 1))


def fitted(value: Expr, count: int, extents: Sequence[int], shapes: Mapping[Buffer, Sequence[int]]) -> Expr:
    """A function of `count` arguments for one call, whose sizes the kernel will know only as it runs.

    The kernel then has 64-bit arithmetic, and checks of indices, only if this call needs them.
    """
    sizes = _Sizes(count, extents, shapes)
    value = sizes.widen(inline(value))
    loads = filter(lookups.is_read, graph.nodes(value))
    is_in_range = all(sizes.is_proved(load, axis) for load in loads for axis in range(len(load.indices)))
    return call(FITTED, share(value), is_in_range)


@dataclass(frozen=True)
class Function:
    """A traced function that can be called again. It fails the kernel if a bad index affects its result."""

    name: str
    value: Expr
    fault: Expr | None = None
    """Whether a bad index affects the value, unless none can."""

    def __call__(self, *arguments: Expr) -> Expr:
        return self.check(self.unchecked(*arguments), True, *arguments)

    def unchecked(self, *arguments: Expr) -> Expr:
        """The value, which is safe at any arguments: a bad index reads the nearest element."""
        return _at(self.value, arguments)

    def check(self, value: Expr, is_used: Expr, *arguments: Expr) -> Expr:
        """`value`, in a kernel that fails if the function has a bad index where it `is_used`."""
        if self.fault is None:
            return value
        is_bad = tirx.all(ir.cast("bool", is_used), _at(self.fault, arguments))
        return checked(value, tirx.Not(is_bad), _message(self.name))


def _message(name: str) -> str:
    return f"{name} reads an array at an index that is out of range"


def _at(value: Expr, arguments: Sequence[Expr]) -> Expr:
    return ir.replace_calls(value, ARGUMENT, lambda x: ir.cast(ir.dtype_of(x), arguments[int(x.args[0])]))


def read(
    name: str, value: Expr, dtype: str, is_idle: Expr = False, count: int = 0, extents: Sequence[Expr] = ()
) -> Function:
    """A traced function, with its result cast to `dtype`. Call it in a description, outside `tt.grid`.

    The last of its `count` arguments are positions along axes of these `extents`. Arithmetic on them does
    not wrap. An empty array is refused, unless `is_idle` says that the function will not be evaluated.
    """
    is_idle = ir.cast("bool", is_idle)
    for array in arrays_in(value):
        is_filled = ir.all_of(extent > 0 for extent in array.shape)
        op.require(tirx.any(is_filled, is_idle), f"{name} reads an empty array")
    sizes = _Sizes(count, extents, {})
    if ir.is_call(value, FITTED):
        value, is_in_range = inline(value.args[0]), bool(value.args[1])
        value, fault = lookups.with_faults(value, sizes.is_position, lambda *_: is_in_range)
    else:
        value = sizes.widen(inline(value if isinstance(value, tvm.ir.Expr) else ir.cast(dtype, value)))
        value, fault = lookups.with_faults(value, sizes.is_position, sizes.is_proved)
    value = define_integers(share(ir.cast(dtype, value)))
    if fault is None:
        return Function(name, value)
    fault = share(fault)
    if ir.array_reads(fault) or any(_position(each) is not None for each in ir.collect(fault, ir.Call)):
        return Function(name, value, define_integers(fault))
    op.require(tirx.any(tirx.Not(fault), is_idle), _message(name))  # The sizes alone decide.
    return Function(name, value)
