"""Do without shared memory: a read-only tile is read from its source, or else from a plain Tile."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import operand_rewrites as rewrites
from tvm_tile.ir import Buffer, Expr
from tvm_tile.kernel.tree import Kernel, resolve
from tvm_tile.ops import call
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.parts import Part, split_offset
from tvm_tile.tile.primitives import INSIDE, STRIDED, coordinates, moved_to

from .tile_layout import window_of


def simplify_reads(kernel: Kernel) -> None:
    """Leave only products to read operands, and only plain copies to read a Tile away from their position."""
    _inline_sources(kernel)
    read, passed = rewrites.read_by_element(kernel), rewrites.passed_whole(kernel)
    held = [tile for tile in rewrites.read_only_values(kernel) if tile in read and tile not in passed]
    rewrites.split_from_readers(kernel, held, "Tile")
    rewrites.copy_views(kernel, lambda *_: False, is_shared=False)
    # Such a step runs element by element, which cannot pack an operand.
    values = rewrites.read_only_values(kernel)
    scattered = [tile for tile, value in values.items() if _reads_elsewhere(kernel, tile, value)]
    rewrites.split_from_readers(kernel, scattered, "Tile")


def _reads_elsewhere(kernel: Kernel, tile: Buffer, value: Expr) -> bool:
    """Whether a tile's value reads another tile away from its own position."""
    for load in ir.collect(value, ir.Load):
        if len(load.indices) == 2 and kernel.tiles_in(load.source):
            part = Part.read_by(load, coordinates(2))
            is_staged = kernel.tiles[load.source.name].role == "Staged"
            if is_staged or part is None or not part.is_same(shape_of(tile)):
                return True
    return False


def _inline_sources(kernel: Kernel) -> None:
    """Where a read-only tile comes from arrays alone, read those in its place."""
    # A user's own primitive that takes a tile as a buffer needs it in memory.
    passed, definitions = rewrites.passed_whole(kernel), kernel.definitions()
    values: dict[Buffer, Expr] = {}

    def source(element: Expr) -> Expr:
        if element.source not in values:
            return element
        return ir.cast(ir.dtype_of(element), moved_to(values[element.source], *element.indices))

    for tile, value in rewrites.read_only_values(kernel).items():
        is_view = Part.read_by(value, coordinates(2)) is not None and value.source in values
        if tile in passed or (kernel.tiles_in(value) and not is_view):
            continue
        if not ir.mentions(resolve(value, definitions), *kernel.scalars):
            values[tile] = ir.rewrite(value, ir.Load, source)
    dropped = values.keys() - rewrites.multiplied(kernel)

    def inline(primitive: Expr) -> list[Expr]:
        if rewrites.declared_by(primitive) in dropped:
            return []
        if not any(load.source in values for load in ir.collect(primitive, ir.Load)):
            return [primitive]
        *args, value = ir.rewrite(primitive, ir.Load, source).args
        return [ir.Call(primitive.op, [*args, _as_own_window(value)], ret_ty=primitive.ty)]

    rewrites.rewrite_calls(kernel, inline)
    for tile in dropped:
        del kernel.tiles[tile.name]


def _as_own_window(value: Expr) -> Expr:
    """A value that is just a window must count the rows and columns of the tile that it is given to."""
    window = window_of(value)
    if window is None:
        return value
    element, inside, fill = window.args
    counts = []
    for coordinate in coordinates(2):
        for index, count in zip(inside.args[::2], inside.args[1::2], strict=True):
            term, offset = split_offset(index)
            if ir.same(term, coordinate) and offset >= 0:
                counts.append((coordinate, tirx.max(count, 0) - offset if offset else count))
                break
    if len(counts) == 2:
        own = call(STRIDED, element, call(INSIDE, *counts[0], *counts[1]), fill)
    else:
        own = tirx.if_then_else(inside, element, fill)
    return ir.replace_calls(value, STRIDED, lambda each: own if ir.same(each, window) else each)
