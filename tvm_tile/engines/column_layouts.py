"""Which threads hold a ColumnWise. How warps share a tile's columns depends on how many rows it has."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile.kernel.tree import Kernel, primitives_in
from tvm_tile.tile.blocks import shape_of

from .layout import Layout


def column_layout(
    kernel: Kernel, name: str, down: int, layout: Callable[[tuple[int, ...]], Layout]
) -> Layout:
    """That of the columns of the first matrix that a ColumnWise meets, itself or by way of others.

    `layout` gives that of a matrix, and `down` is how many warps may share its rows.
    """
    (length,) = kernel.tiles[name].shape
    calls = [each.stmt.value for each in primitives_in(kernel.body)]
    related = [name]
    for vector in related:  # The list grows as others are met.
        for call in calls:
            tiles = kernel.tiles_in(call)
            if vector not in tiles:
                continue
            for given in filter(tirx.is_buffer_var, call.args):
                if given.name in tiles and shape_of(given)[1:] == (length,):
                    return layout(shape_of(given)).columns()
            related += [x for x in tiles if kernel.tiles[x].role == "ColumnWise" and x not in related]
    tall_enough_for_any_layout = down * 2**16
    return layout((tall_enough_for_any_layout, length)).columns()
