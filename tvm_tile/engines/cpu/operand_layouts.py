"""Choose how each operand of a product is held: packed into panels, read in place, or streamed.

A product's "wide" operand shares the result's vector axis. The other, "narrow" one is broadcast.
"""

from dataclasses import dataclass, replace
from math import prod

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.kernel.tree import Assign, Branch, Kernel, Loop, Node, Primitive, primitives_in, walk
from tvm_tile.ops import Arguments, arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.reductions import REDUCE_ROWS

from .microkernel import panel_vectors, strip_height
from .quantized_operands import BLOCK
from .tile_layout import CpuArrangement, TileLayout, memory_axis, slope, window_of

FEW_LINES = 4
"""With so few lines in its narrow operand, a product does not repay the packing of its wide one."""
SOME_LINES = 32
"""Nor with this many, if the wide operand is long and deep, and is used only once."""
_MOST_ROUNDED_LINES = 256
"""Activations that are rounded to int8 lie on the stack."""
_DEEP, _LONG = 512, 256
_MOST_SUMS = 2**14
"""Such a product keeps partial sums on the stack, which limits the size of its result."""

_ON_TILES = (primitives.PRODUCT, primitives.LOAD, REDUCE_ROWS, *primitives.DECLARE.values())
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
        self.weights = next((name for name in self.uses if ir.is_call(self.values[name], BLOCK)), None)
        """The operand that is a block of packed weights."""
        self.per_cell = self._elements_per_cell()

    def _only_products_read(self) -> bool:
        """A user's own primitive may read an operand, and must then find its elements."""
        known = [primitives.PRODUCT, *primitives.DECLARE.values()]
        statements = [each.stmt for each in primitives_in(self.kernel.body)]
        others = [stmt for stmt in statements if not any(ir.is_call_of(stmt, op) for op in known)]
        return self.uses.keys().isdisjoint(self.kernel.tiles_in(others))

    def _source_axis(self, name: str) -> int | None:
        """The axis along which an operand's source is contiguous."""
        value = self.values[name]
        return self.arrangement.axis if self.kernel.tiles_in(value) else contiguous_axis(value)

    def _is_deferrable(self, name: str) -> bool:
        """Whether an operand's load may be left to its products."""
        return self.are_private and _is_used_at_once(self.kernel, name, self.values[name])

    def _is_thin(self, name: str) -> bool:
        """Whether the products of a wide operand have too few narrow lines to repay packing it."""
        is_large = self._depth(name) >= _DEEP and self._is_deferrable(name) and not self._is_panel(name)
        most = SOME_LINES if is_large else FEW_LINES
        shapes = [use.result_shape for use in self.uses[name]]
        return all(shape[1 - self.arrangement.axis] <= most and prod(shape) <= _MOST_SUMS for shape in shapes)

    def _is_panel(self, name: str) -> bool:
        """Whether a deep, wide operand is whole rows of its array, which if dense is already a panel."""
        value, use = self.values[name], self.uses[name][0]
        depth, length = self.kernel.tiles[name].shape
        if not (use.is_wide and use.depth_axis == 0 and self._is_rectangle(name, use.sum_dtype)):
            return False
        is_whole = self._source_axis(name) == 1 and ir.constant(value.args[0].source.shape[-1]) == length
        return is_whole and depth >= _DEEP // 2 and length.bit_count() == 1

    def _is_rectangle(self, name: str, dtype: str) -> bool:
        """Whether an operand is a window on an array of `dtype`, with no cast and no gathered rows."""
        value = self.values[name]
        is_uncast = ir.dtype_of(value) == self.kernel.tiles[name].dtype == dtype
        if not (is_uncast and value.same_as(window_of(value))):
            return False
        indices = primitives.at(value.args[0], *_POSITION).indices
        return all(slope(index, var) is not None for index in indices for var in _POSITION)

    def _takes_dots(self, name: str) -> bool:
        """Whether it is the wide operand of dot products, whose vectors run along the depth."""
        use = self.uses[name][0]
        return (
            use.is_wide
            and name != self.weights
            and self._is_thin(name)
            and self._source_axis(name) == use.depth_axis
        )

    def _is_long_across(self, name: str) -> bool:
        """Whether it is a window that would put each step of a strip in another page, unless it is turned."""
        use = self.uses[name][0]
        is_long = self.kernel.tiles[name].shape[1 - use.depth_axis] >= _LONG
        return is_long and self._is_rectangle(name, use.sum_dtype) and not self._is_thin(use.partner)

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

    def _rounds_activations(self) -> bool:
        """Whether int8 is allowed, the target multiplies bytes, and the bytes of a word share one scale."""
        if self.weights is None or self.kernel.options.precision != "int8":
            return False
        args = arguments(self.values[self.weights])
        return "int8" in self.arrangement.isa.paired and args.group * args.bits >= 128

    def _streams_weights(self) -> bool:
        if self.weights is None or not self._is_deferrable(self.weights):
            return False
        _, lines = self.uses[self.weights][0].result_shape
        return lines <= (_MOST_ROUNDED_LINES if self._rounds_activations() else SOME_LINES)

    def _elements_per_cell(self) -> int:
        if self._streams_weights() or not (self.are_private and all(map(self._suits_pairs, self.uses))):
            return 1
        return 4 if self.arrangement.isa.has_vnni and all(map(self._suits_quads, self.uses)) else 2

    def layout(self, name: str) -> TileLayout:
        tile, use, source_axis = self.kernel.tiles[name], self.uses[name][0], self._source_axis(name)
        in_dots = self._takes_dots(name) or any(self._takes_dots(each.partner) for each in self.uses[name])
        has_panels = use.is_wide and not in_dots
        if has_panels:
            axis = 1 - use.depth_axis
        elif in_dots or source_axis is None or self._streams_weights() or self._is_long_across(name):
            axis = use.depth_axis
        else:
            axis = source_axis
        is_along_source = source_axis == axis
        is_deferred = is_along_source and self._is_deferrable(name)
        per_cell = (1, self.per_cell) if use.depth_axis else (self.per_cell, 1)
        layout = TileLayout(
            shape=(tile.shape[0] // per_cell[0], tile.shape[1] // per_cell[1]),
            dtype="uint32" if self.per_cell > 1 else use.sum_dtype,
            axis=axis,
            per_cell=per_cell,
            is_offset=self.per_cell == 4 and not use.is_wide,
        )
        length = use.result_shape[self.arrangement.axis]
        lanes = self.arrangement.lanes_in(length)
        width = panel_vectors(self.arrangement.isa, length // lanes)
        if name == self.weights and self._streams_weights():
            return replace(
                layout, is_quantized=True, is_streamed=True, rounds_partner=self._rounds_activations()
            )
        if name == self.weights:
            return replace(layout, is_quantized=True, panel=width * lanes)
        if is_deferred and self._is_panel(name):
            return replace(layout, panel=length, in_place=True)
        # Packing pays for what is read many times, or across its lines.
        if use.is_wide and is_deferred and self._is_thin(name):
            return replace(layout, is_streamed=True)
        if has_panels:
            return replace(layout, panel=width * lanes)
        if (
            in_dots
            or not is_deferred
            or axis != use.depth_axis
            or len(self.uses[name]) > 1
            or self._is_streamed(use.partner)
        ):
            return layout
        cell_dtype = "bfloat16" if self.per_cell > 1 else use.sum_dtype
        in_place = self._is_rectangle(name, cell_dtype)
        strip = strip_height(self.arrangement.isa, width)
        return replace(layout, strip=strip, in_place=in_place, is_read_once=length == width * lanes)

    def _is_streamed(self, wide: str) -> bool:
        return self.layout(wide).is_streamed


def _is_used_at_once(kernel: Kernel, name: str, value: Expr) -> bool:
    """Whether an operand reads no tile, nor anything that may change between its load and its products."""
    if kernel.tiles_in(value):
        return False

    def may_change(node: Node) -> bool:
        if isinstance(node, Assign):
            return ir.mentions(value, node.stmt.buffer)
        # A store or a user's own primitive may write the operand's array.
        return isinstance(node, Primitive) and not any(ir.is_call_of(node.stmt, op) for op in _ON_TILES)

    users = [each for each in primitives_in(kernel.body) if name in kernel.tiles_in(each.stmt)]
    bodies = [kernel.body, *(node.body for node in walk(kernel.body) if isinstance(node, Loop | Branch))]
    for body in bodies:
        found = [n for n, node in enumerate(body) if any(node is user for user in users)]
        if len(found) == len(users):
            return not any(map(may_change, walk(body[found[0] : found[-1]])))
    return False
