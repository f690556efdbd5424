"""What the built-in ops share: views of their arguments, workspaces, and checks of sizes."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr


def shape_of(array: Any) -> list[Expr]:
    """A view's extents: int32 expressions, or ints where they are known."""
    return [size if isinstance(size, int) else ir.simplify(ir.i32(size)) for size in array.shape]


def view(buffer: Buffer, shape: Sequence[Expr], strides: Sequence[Expr], offset: Expr = 0) -> Buffer:
    """Other axes on a buffer's memory."""
    offset = ir.simplify(ir.i64(buffer.elem_offset) + offset)
    made = ir.builder.decl_buffer(
        [ir.i64(extent) for extent in shape],
        ir.dtype_of(buffer),
        buffer.data,
        [ir.i64(stride) for stride in strides],
        offset,
        layout=None,
    )
    ir.IRBuilder.name(buffer.name, made)
    return made


def require_inside(region: Any) -> None:
    buffer = region.source
    for span, size in zip(region.region, buffer.shape, strict=True):
        if not (ir.is_zero(span.min) and ir.same(span.extent, size)):
            inside = ir.all_of([span.min >= 0, span.extent >= 0, span.min + span.extent <= size])
            require(inside, f"a region of {buffer.name} reaches outside it")


def workspace(name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
    """Global memory that lives for one call of the function."""
    buffer = ir.builder.alloc_buffer([ir.i64(extent) for extent in shape], dtype, scope="global", layout=None)
    ir.IRBuilder.name(name, buffer)
    return buffer


def require(condition: Expr, message: str) -> None:
    """Raise ValueError unless `condition` holds: now if that is known, and else when the function runs."""
    if ir.constant(ir.cast("bool", condition)) == 0:
        raise ValueError(message)
    if not ir.proves(condition):
        ir.builder.add_to_parent(ir.require(condition, message.encode("ascii", "replace").decode()))


Rule = tuple[Expr, str]
"""A condition on sizes, and what to say if it fails."""


def refuse_broken(rules: Sequence[Rule]) -> None:
    """Raise for any rule that is already known to fail."""
    for condition, message in rules:
        if ir.constant(ir.cast("bool", condition)) == 0:
            raise ValueError(message)


def show(shape: Sequence[Expr]) -> str:
    return "(" + ", ".join(str(e if isinstance(e, int) else getattr(e, "name", "?")) for e in shape) + ")"


def broadcasts(shape: Sequence[Expr], to: Sequence[Expr]) -> Expr:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and ir.all_of(tirx.any(ir.i32(a) == 1, ir.i32(a) == b) for a, b in pairs)


def equal(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return len(a) == len(b) and ir.all_of(ir.i32(x) == y for x, y in zip(a, b, strict=True))


def broadcast_index(shape: Sequence[Expr], index: Sequence[Expr], to: Sequence[Expr]) -> list[Expr]:
    """The index into `shape` for an index into `to`, the shape that it broadcasts to."""
    triples = zip(shape[::-1], index[::-1], to[::-1], strict=False)
    chosen = [
        i if ir.proves(ir.i32(own) == ir.i32(full)) else tirx.min(i, ir.i32(own) - 1)
        for own, i, full in triples
    ]
    return chosen[::-1]


def clamped_entry(array: Buffer, position: Sequence[Expr]) -> Expr:
    """An array's element. One clamp serves both an axis that broadcasts and a tile that overhangs."""

    def clamped(index: Expr, extent: Expr) -> Expr:
        return ir.i32(0) if ir.constant(extent) == 1 else tirx.min(index, ir.i32(extent) - 1)

    return array[tuple(map(clamped, position[::-1], list(array.shape)[::-1]))[::-1]]


def ceildiv(a: Expr, b: Expr) -> Expr:
    return (a + b - 1) // b


def parts_to_fill(wanted: int, blocks: Expr, steps: Expr, least: int) -> Expr:
    """How many parts to cut `steps` into, `least` or more in each, so that `blocks` become about `wanted`."""
    parts = tirx.max(1, tirx.min(wanted // tirx.max(ir.i32(blocks), 1), ir.i32(steps) // least))
    return bound(parts, "parts")


def bound(count: Expr, name: str) -> Expr:
    """An int32 that the host computes once. Unlike a `tt.scalar`, it may be part of a buffer's shape."""
    count = ir.simplify(count)
    return count if isinstance(count, tirx.IntImm) else ir.builder.Bind(count, var=ir.Var(name, "int32"))
