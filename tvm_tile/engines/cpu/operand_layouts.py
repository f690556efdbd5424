"""Choose how each operand of a product is held: packed into panels, read in place, or streamed.

A product's "wide" operand shares the result's vector axis. The other, "narrow" one is broadcast.
"""

from dataclasses import dataclass

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.kernel.tree import Assign, Branch, Kernel, Loop, primitives_in, walk
from tvm_tile.ops import Arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of

from .microkernel import panel_vectors
from .tile_layout import CpuArrangement, TileLayout, memory_axis, slope, window_of

FEW_LINES = 4
"""With so few lines in its narrow operand, a product does not repay the packing of its wide one."""
LONGEST = 4096
"""Such a product keeps partial sums on the stack, which limits the length of those lines."""

_POSITION = (ir.Var("i", "int32"), ir.Var("j", "int32"))


def contiguous_axis(value: Expr) -> int | None:
    """The axis of a tile along which the array that its value reads is contiguous."""
    return memory_axis(ir.array_reads(primitives.at(value, *_POSITION)), _POSITION)


def operands_of(product: Arguments) -> list[tuple[Buffer, int]]:
    """A product's left and right operand, each with its depth axis."""
    return [(product.a, 0 if product.transpose_a else 1), (product.b, 1 if product.transpose_b else 0)]


@dataclass(frozen=True)
class _Use:
    """An operand's part in one product."""

    depth_axis: int
    is_wide: bool
    partner: str
    result_shape: tuple[int, ...]
    sum_dtype: str


def lay_out_operands(kernel: Kernel, arrangement: CpuArrangement) -> None:
    operands = _Operands(kernel, arrangement)
    arrangement.tiles.update({name: operands.layout(name) for name in operands.uses})


class _Operands:
    def __init__(self, kernel: Kernel, arrangement: CpuArrangement) -> None:
        self.kernel, self.arrangement = kernel, arrangement
        self.uses: dict[str, list[_Use]] = {}
        for args in kernel.calls(primitives.PRODUCT):
            pair = operands_of(args)
            for side, (tile, depth_axis) in enumerate(pair):
                partner, _ = pair[1 - side]
                is_wide = side == arrangement.axis
                use = _Use(depth_axis, is_wide, partner.name, shape_of(args.c), ir.dtype_of(args.c))
                self.uses.setdefault(tile.name, []).append(use)
        declared = kernel.calls(*(primitives.DECLARE[role] for role in primitives.OPERANDS))
        self.values = {args.tile.name: args.value for args in declared}
        self.are_private = self._only_products_read()
        self.per_cell = self._elements_per_cell()

    def _only_products_read(self) -> bool:
        """A user's own primitive may read an operand, and must then find its elements."""
        known = [primitives.PRODUCT, *primitives.DECLARE.values()]
        statements = [step.stmt for step in primitives_in(self.kernel.body)]
        others = [stmt for stmt in statements if not any(ir.is_call_of(stmt, op) for op in known)]
        return self.uses.keys().isdisjoint(self.kernel.tiles_in(others))

    def _source_axis(self, name: str) -> int | None:
        """The axis along which an operand's source is contiguous."""
        value = self.values[name]
        return self.arrangement.axis if self.kernel.tiles_in(value) else contiguous_axis(value)

    def _is_thin(self, name: str) -> bool:
        shapes = [use.result_shape for use in self.uses[name]]
        return all(
            shape[1 - self.arrangement.axis] <= FEW_LINES and max(shape) <= LONGEST for shape in shapes
        )

    def _takes_dots(self, name: str) -> bool:
        """Whether it is the wide operand of dot products, whose vectors run along the depth."""
        use = self.uses[name][0]
        return use.is_wide and self._is_thin(name) and self._source_axis(name) == use.depth_axis

    def _depth(self, name: str) -> int:
        return self.kernel.tiles[name].shape[self.uses[name][0].depth_axis]

    def _suits_pairs(self, name: str) -> bool:
        isa, use = self.arrangement.isa, self.uses[name][0]
        if self.kernel.tiles[name].dtype not in isa.paired or self._depth(name) % 2:
            return False
        # The instructions take only whole vectors.
        cells = full = isa.vector_bytes // 4
        if self._takes_dots(name):
            cells = self._depth(name) // 2
        elif use.is_wide:
            cells = use.result_shape[self.arrangement.axis]
        return self.arrangement.lanes_in(cells) == full

    def _suits_quads(self, name: str) -> bool:
        # Unsigned bytes need a correction, which costs as much as one more narrow line.
        is_bytes = self.kernel.tiles[name].dtype == "int8"
        return is_bytes and self._depth(name) % 4 == 0 and not self._is_thin(name)

    def _elements_per_cell(self) -> int:
        if not (self.are_private and all(map(self._suits_pairs, self.uses))):
            return 1
        return 4 if self.arrangement.isa.has_vnni and all(map(self._suits_quads, self.uses)) else 2

    def layout(self, name: str) -> TileLayout:
        tile, use, source_axis = self.kernel.tiles[name], self.uses[name][0], self._source_axis(name)
        in_dots = self._takes_dots(name) or any(self._takes_dots(each.partner) for each in self.uses[name])
        has_panels = use.is_wide and not in_dots
        if has_panels:
            axis = 1 - use.depth_axis
        elif in_dots or source_axis is None:
            axis = use.depth_axis
        else:
            axis = source_axis
        # Packing pays for what is read many times, or across its lines.
        is_read_once = use.is_wide and self._is_thin(name) and source_axis == axis
        is_streamed = is_read_once and self.are_private and _is_used_at_once(self.kernel, name)
        in_place = (
            not (use.is_wide or in_dots)
            and source_axis == axis == use.depth_axis
            and tile.dtype == ("bfloat16" if self.per_cell > 1 else use.sum_dtype)
            and _is_rectangle(self.values[name], tile.dtype)
        )
        per_cell = (1, self.per_cell) if use.depth_axis else (self.per_cell, 1)
        lanes = self.arrangement.lanes_in(tile.shape[axis])
        panel = lanes * panel_vectors(self.arrangement.isa, tile.shape[axis] // lanes)
        return TileLayout(
            shape=(tile.shape[0] // per_cell[0], tile.shape[1] // per_cell[1]),
            dtype="uint32" if self.per_cell > 1 else use.sum_dtype,
            axis=axis,
            panel=panel if has_panels else 0,
            per_cell=per_cell,
            is_offset=self.per_cell == 4 and not use.is_wide,
            in_place=in_place,
            streamed_lines=_lines_at_once(use.result_shape, in_dots, tile.dtype) if is_streamed else 0,
        )


def _lines_at_once(result_shape: tuple[int, ...], in_dots: bool, dtype: str) -> int:
    """How many lines of a streamed array to read side by side.

    Main memory is fastest with few, and the arithmetic with many. A long result means a large array.
    """
    if min(result_shape) > 1 or max(result_shape) < 1024:
        return 4
    if not in_dots:
        return 2
    return 1 if ir.itemsize(dtype) >= 4 else 4


def _is_used_at_once(kernel: Kernel, name: str) -> bool:
    """Whether an operand reads no tile, and no scalar or loop moves on between its load and its products."""
    users = [step for step in primitives_in(kernel.body) if name in kernel.tiles_in(step.stmt)]
    if kernel.tiles_in(users[0].stmt) != [name]:
        return False
    bodies = [kernel.body, *(node.body for node in walk(kernel.body) if isinstance(node, Loop | Branch))]
    for body in bodies:
        found = [n for n, node in enumerate(body) if any(node is user for user in users)]
        if len(found) == len(users):
            return not any(isinstance(node, Assign) for node in walk(body[found[0] : found[-1]]))
    return False


def _is_rectangle(value: Expr, dtype: str) -> bool:
    """Whether a value is a window on an array of `dtype`, with no cast and no gathered rows."""
    if not value.same_as(window_of(value)) or ir.dtype_of(value) != dtype:
        return False
    indices = primitives.at(value.args[0], *_POSITION).indices
    return all(slope(index, var) is not None for index in indices for var in _POSITION)
