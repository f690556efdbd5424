"""Host code that refuses a call in which a written array shares memory with another argument.

Blocks run in any order and at once, so a kernel would read some of what it has already overwritten.
"""

from collections.abc import Callable, Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.tile.reduce_range import strides_of

from .launcher import Launcher, Pipelined, close

DISJOINT = "tt.disjoint"
"""A function attribute: the caller has checked this already."""


class _Array:
    """An array's layout, held in variables. As expressions, TVM would spend seconds simplifying them."""

    def __init__(self, buffer: Buffer, pointer: Expr) -> None:
        self.name, self.itemsize = str(buffer.name), ir.itemsize(ir.dtype_of(buffer))
        self.has_free_strides = len(buffer.strides) > 0
        self.declarations: list[Code] = []
        self.is_empty = self._hold(ir.i32(tirx.Not(ir.all_of(extent > 0 for extent in buffer.shape)))) != 0
        self.axes: list[tuple[Expr, Expr]] = []
        """Each axis's stride in bytes, with no sign or -1 if it takes no step, and the bytes that it adds."""
        low = ir.i64(tirx.reinterpret("uint64", pointer))
        for signed, extent in zip(strides_of(buffer), buffer.shape, strict=True):
            stride = self._hold(tirx.abs(signed) * self.itemsize)
            reach = self._hold(stride * (ir.i64(extent) - 1))
            self.axes.append((self._hold(tirx.Select(extent > 1, stride, ir.i64(-1))), reach))
            low -= tirx.Select(signed < 0, reach, ir.i64(0))
        self.low = self._hold(low)

    def _hold(self, value: Expr) -> Expr:
        declaration, variable = ir.variable("layout", value)
        self.declarations.append(declaration)
        return variable

    def length(self, counts: Callable[[Expr], Expr] | None = None) -> Expr:
        """The bytes that it spans along all axes, or along those whose stride `counts`."""
        reaches = (
            tirx.Select(counts(stride), reach, ir.i64(0)) if counts else reach for stride, reach in self.axes
        )
        return sum(reaches, ir.i64(self.itemsize))


def check_overlap(params: Sequence[Expr], kernels: Sequence[Pipelined]) -> Launcher:
    """The checks of a function with these parameters and kernels."""
    roots = {root for kernel in kernels for root in kernel.roots.values()}
    used = [param for param in params if param in roots]
    pointers = {each: ir.Var(ir.identifier(each.name), "handle") for each in used}
    arrays = {buffer: _Array(buffer, pointer) for buffer, pointer in pointers.items()}
    code: list[Code] = [each.declarations for each in arrays.values()]
    for buffer in (each for each in used if any(each in kernel.written for kernel in kernels)):
        out = arrays.pop(buffer)
        code += [_check_one_to_one(out), *(_check_apart(out, other) for other in arrays.values())]
    return close(ir.seq(code), pointers, set())


def _check_apart(out: _Array, other: _Array) -> Code:
    distance = other.low - out.low
    is_clear = tirx.any(distance >= out.length(), -distance >= other.length(), out.is_empty, other.is_empty)
    declare, is_apart = ir.variable("apart", ir.i32(is_clear))
    # Slices of one array, such as its left and right halves, lie between each other's rows. Taken modulo
    # the rows' stride, their addresses do not meet.
    strides = [stride for each in (out, other) if each.has_free_strides for stride, _ in each.axes]
    periods = ir.buffer("periods", (max(len(strides), 1),), "int64")

    def try_period(n: Expr) -> Code:
        first, second = (each.length(lambda s: tirx.truncmod(s, periods[n]) != 0) for each in (out, other))
        gap = distance % periods[n]
        return ir.when(tirx.all(first <= gap, gap + second <= periods[n]), ir.assign(is_apart, 1))

    search = (
        tirx.AllocBuffer(periods),
        [ir.assign(periods[n], tirx.max(stride, ir.i64(1))) for n, stride in enumerate(strides)],
        ir.loop(len(strides), try_period),
    )
    message = f"{out.name} overlaps {other.name}, which writing it would corrupt"
    return declare, ir.when(is_apart == 0, search) if strides else None, ir.require(is_apart != 0, message)


def _check_one_to_one(array: _Array) -> Code:
    """Each stride must step past all the smaller ones, as it does in any slice or transpose."""
    if not array.has_free_strides:
        return None
    conditions = [
        tirx.any(stride < 0, stride >= array.length(lambda other: other <= stride) - reach)
        for stride, reach in array.axes
    ]
    declare, holds = ir.variable("distinct", ir.i32(tirx.any(array.is_empty, ir.all_of(conditions))))
    return declare, ir.require(holds != 0, f"{array.name} overlaps itself")
