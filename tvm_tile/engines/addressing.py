"""How a kernel reaches the arrays of its function: pointers, 64-bit offsets and alignment."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations, product

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import view
from tvm_tile.ir import Buffer, Code, Expr, Stmt
from tvm_tile.kernel.tree import resolve
from tvm_tile.tile.reduce_range import strides_of

ALIGNMENT = 16
UNBOUNDED = ir.i64(2**62)
"""The length declared for a buffer that is only a pointer."""
INTERLEAVED = (2, 4, 8, 16)
"""How many steps along a second axis TMA can take for each along the first. They divide a warp's rows."""


def _vector_conditions(array: Buffer, *more: Expr) -> list[Expr]:
    """What an array's sizes must meet for its last axis to be whole 16-byte vectors, if its start is one."""
    shape, strides = [ir.i64(extent) for extent in array.shape], strides_of(array)
    count = ALIGNMENT // ir.itemsize(ir.dtype_of(array))
    conditions = [strides[-1] == 1, shape[-1] % count == 0, *more]
    for extent, stride in zip(shape[:-1], strides, strict=False):
        is_whole = tirx.all(stride % count == 0, stride >= 0, stride < ir.i64(count << 31))
        conditions.append(tirx.any(extent == 1, is_whole))
    return conditions


def may_be_aligned(array: Buffer) -> bool:
    """False if what is known at build time rules out 16-byte vectors."""
    offset = ir.i64(array.elem_offset) * ir.itemsize(ir.dtype_of(array))
    conditions = _vector_conditions(array, offset % ALIGNMENT == 0)
    return all(ir.constant(ir.cast("bool", each)) != 0 for each in conditions)


class Arrays:
    """The arrays of one variant of a kernel. `may_assume` says which of them it may take to be aligned."""

    def __init__(
        self, pointers: dict[Buffer, Expr], fresh: set[Buffer], may_assume: Callable[[Buffer], bool]
    ):
        self.pointers = pointers
        self.fresh = fresh
        """Arrays that the function allocates, whose pointers are aligned."""
        self.may_assume = may_assume
        self.assumed: dict[Buffer, list[Expr]] = {}
        """What must hold at launch for this variant to be right."""

    def pointer(self, array: Buffer) -> Expr:
        """The address of an array's first element."""
        return self.pointers.setdefault(array, ir.Var(ir.identifier(array.name), "handle"))

    def is_aligned(self, array: Buffer, *more: Expr) -> bool:
        """Whether the array's last axis is made of whole, aligned 16-byte vectors, and `more` holds."""
        conditions = _vector_conditions(array, *more)
        if array not in self.fresh:
            conditions.append(
                tirx.reinterpret("uint64", self.pointer(array)) % ir.cast("uint64", ALIGNMENT) == 0
            )
        condition = ir.simplify(ir.all_of(conditions))
        if isinstance(condition, tirx.IntImm):
            return bool(condition.value)
        if self.may_assume(array):
            self.assumed.setdefault(array, []).append(condition)
        return self.may_assume(array)

    def flatten(self, code: Stmt) -> Code:
        """`code` with each array's elements addressed from its pointer."""
        flat: dict[Buffer, Buffer] = {}

        def address(element: Expr) -> Expr:
            array = element.source
            if array.scope() != "global":
                return element
            if array not in flat:
                flat[array] = ir.buffer(ir.identifier(array.name), (UNBOUNDED,), ir.dtype_of(array), "global")
            strides = strides_of(array)
            if array in self.assumed:
                strides[-1] = ir.i64(1)
            terms = (ir.i64(index) * stride for index, stride in zip(element.indices, strides, strict=True))
            return flat[array][sum(terms, ir.i64(0))]

        own = {decl.buffer for decl in ir.collect(code, tirx.DeclBuffer)}
        code = ir.rewrite_accesses(code, lambda each: each if each.source in own else address(each))
        code = ir.rewrite(code, tirx.DeclBuffer, _with_offset_first)
        return [view(buffer, self.pointer(array)) for array, buffer in flat.items()], code


def _with_offset_first(declaration: Stmt) -> Stmt:
    """TVM would print any statements that an offset needs in the middle of a view's declaration."""
    address = next(iter(ir.array_reads(declaration.data)), None)
    if address is None:
        return declaration
    set_offset, offset = ir.variable("offset", address.indices[0])
    data = ir.rewrite(declaration.data, ir.Load, lambda x: x.source[offset] if ir.same(x, address) else x)
    return ir.seq(set_offset, tirx.DeclBuffer(declaration.buffer, data=data))


@dataclass(frozen=True)
class RowAxes:
    """Row i of a window lies `i // count` along the outer axis, and `i % count` along the inner one."""

    outer: int
    inner: int | None = None
    count: int = 1


@dataclass(frozen=True)
class Window:
    """A Strided window, as a step sees it."""

    element: Expr
    inside: Expr
    position: tuple[Expr, ...]
    definitions: dict[Buffer, Expr]

    @property
    def array(self) -> Buffer:
        return self.element.source

    def origin(self) -> list[Expr]:
        return [
            ir.substitute(index, dict.fromkeys(self.position, ir.i32(0))) for index in self.element.indices
        ]

    def valid(self, axis: int) -> Expr:
        """How many of the window's rows or columns lie inside the array."""
        return self.inside.args[2 * axis + 1]

    @property
    def is_guarded(self) -> bool:
        """Whether an element may be outside the array although it is within the valid rows and columns."""
        return not isinstance(self.inside.args[0], ir.Var | tirx.IntImm)

    def axis_of(self, axis: int) -> int | None:
        """The one axis of the array along which the window's rows or columns step, if there is one."""
        var = self.position[axis]
        moving = [n for n, index in enumerate(self.element.indices) if ir.mentions(index, var)]
        if len(moving) != 1:
            return None
        index = self.element.indices[moving[0]]
        return moving[0] if ir.proves(index - ir.substitute(index, {var: ir.i32(0)}) == var) else None

    def row_axes(self) -> RowAxes | None:
        """How the rows step through the array, if they do so evenly."""
        if (axis := self.axis_of(0)) is not None:
            return RowAxes(axis)
        row, origin = self.position[0], self.origin()
        steps = {
            axis: ir.substitute(index, {self.position[1]: ir.i32(0)}) - origin[axis]
            for axis, index in enumerate(self.element.indices)
            if ir.mentions(index, row)
        }
        for (outer, inner), count in product(permutations(steps) if len(steps) == 2 else (), INTERLEAVED):
            if ir.proves(steps[outer] == row // count) and ir.proves(steps[inner] == row % count):
                return RowAxes(outer, inner, count)
        return None

    def proves(self, condition: Expr) -> bool:
        return ir.proves(resolve(ir.cast("bool", condition), self.definitions))

    def left(self, axis: int) -> Expr:
        """How far the array itself goes on from the window's origin, along one of the window's axes."""
        rows = self.row_axes() if axis == 0 else None
        along, count = (rows.outer, rows.count) if rows else (self.axis_of(axis), 1)
        assert along is not None
        return (ir.i32(self.array.shape[along]) - self.origin()[along]) * count

    def has_vectors(self, arrays: Arrays, axis: int, count: int) -> bool:
        """Whether each `count` elements along an axis are one aligned access, all inside or all outside."""
        if count == 1 or self.axis_of(axis) != len(self.array.shape) - 1:
            return False
        valid = self.valid(axis)
        is_whole = self.proves(valid == self.left(axis)) or self.proves(valid % count == 0)
        first = ir.substitute(self.element.indices[-1], {self.position[axis]: ir.i32(0)})
        return is_whole and self.proves(first % count == 0) and arrays.is_aligned(self.array)
