"""The CPU engine: a block is a task of TVM's thread pool, and its tiles are arrays in that thread's cache."""

from dataclasses import dataclass
from math import gcd
from typing import Any

from tvm_tile import ir
from tvm_tile.engines.engine import FLOAT8, HALVES, SCHEDULE, Arrangement, Engine, Unsupported, product_of
from tvm_tile.engines.operand_rewrites import inline_staged
from tvm_tile.ir import Expr
from tvm_tile.kernel.tree import Assign, Branch, Kernel, Loop, steps, walk
from tvm_tile.ops import Arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of

from .isa import isa_of
from .microkernel import Microkernel, panel_vectors
from .tile_layout import Lines, Vectors, memory_axis, slope, window_of

FEW_LINES = 4
"""With so few lines in its narrow operand, a product does not repay the packing of its wide one."""
LONGEST = 4096
"""Such a product keeps partial sums on the stack, which limits the length of those lines."""
MOST_TILE_BYTES = 64 * 2**20
"""Every thread allocates a block's tiles, and a failure there would end the process."""


def held_dtype(dtype: str) -> str:
    """The type in which the CPU keeps and computes values of `dtype`."""
    return "float32" if dtype in (*HALVES, *FLOAT8) else dtype


class Cpu(Engine):
    name = "cpu"
    pipeline = "host"
    dtypes = ("float32", "float64", *HALVES, *FLOAT8, "int8")

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        if target.kind.name != "llvm":
            raise Unsupported(f"it needs the target 'llvm', not {target.kind.name!r}")
        if dtype is not None and dtype not in self.dtypes:
            raise Unsupported(f"it multiplies {', '.join(self.dtypes)}, not {dtype}")

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        inline_staged(kernel)
        isa = isa_of(target)
        is_double = any(tile.dtype == "float64" for tile in kernel.tiles.values())
        lanes = isa.vector_bytes // (8 if is_double else 4)
        vectors = Vectors(isa=isa, lanes=lanes, axis=_vector_axis(kernel, lanes))
        for name, tile in kernel.tiles.items():
            dtype = "int8" if tile.dtype == "bool" else held_dtype(tile.dtype)
            vectors.tiles[name] = Lines(shape=tile.shape, dtype=dtype, axis=vectors.axis % len(tile.shape))
        _place_operands(kernel, vectors)
        needed = sum(lines.size * ir.itemsize(lines.dtype) for lines in vectors.tiles.values())
        if needed > MOST_TILE_BYTES:
            raise Unsupported(
                f"a block's tiles take {needed} bytes, and may take {MOST_TILE_BYTES}: use smaller ones"
            )
        vectors.storage.update(vectors.tiles)
        return vectors


_POSITION = (ir.Var("i", "int32"), ir.Var("j", "int32"))


def _memory_axis(value: Expr) -> int | None:
    return memory_axis(ir.array_reads(primitives.at(value, *_POSITION)), _POSITION)


def _vector_axis(kernel: Kernel, lanes: int) -> int:
    """The axis that fills vectors better, and else the one that needs less transposing."""
    products = [shape_of(args.c) for args in kernel.calls(primitives.PRODUCT)]
    shapes = products or [tile.shape for tile in kernel.tiles.values() if tile.role in primitives.MATRICES]
    down, across = (gcd(lanes, *(shape[axis] for shape in shapes)) for axis in (0, 1))
    if down != across:
        return int(across > down)
    loads = kernel.calls(primitives.LOAD, *(primitives.DECLARE[role] for role in primitives.MATRICES))
    orders = [axis for args in loads if (axis := _memory_axis(args.value)) is not None]
    if not products:
        return orders[0] if orders else 1
    # Down the columns, a row reduction needs no shuffles, and a row-major Key no transposition.
    return int(1 in orders or not kernel.calls(primitives.REDUCE_ROWS))


@dataclass(frozen=True)
class _Use:
    """An operand's part in one product."""

    depth_axis: int
    is_wide: bool
    partner: str
    result: tuple[int, ...]
    dtype: str


def _place_operands(kernel: Kernel, vectors: Vectors) -> None:
    uses: dict[str, list[_Use]] = {}
    for args in kernel.calls(primitives.PRODUCT):
        sides = [(args.a, not args.transpose_a, args.b), (args.b, args.transpose_b, args.a)]
        for side, (tile, depth_axis, partner) in enumerate(sides):
            use = _Use(
                int(depth_axis), side == vectors.axis, partner.name, shape_of(args.c), ir.dtype_of(args.c)
            )
            uses.setdefault(tile.name, []).append(use)
    declared = kernel.calls(*(primitives.DECLARE[role] for role in primitives.OPERANDS))
    values = {args.tile.name: args.value for args in declared}
    orders = {
        name: vectors.axis if kernel.tiles_in(values[name]) else _memory_axis(values[name]) for name in uses
    }

    def is_thin(name: str) -> bool:
        return all(
            use.result[1 - vectors.axis] <= FEW_LINES and max(use.result) <= LONGEST for use in uses[name]
        )

    def takes_dots(name: str) -> bool:
        return uses[name][0].is_wide and is_thin(name) and orders[name] == uses[name][0].depth_axis

    def fills_pairs(name: str) -> bool:
        tile, use = kernel.tiles[name], uses[name][0]
        depth, full = tile.shape[use.depth_axis], vectors.isa.vector_bytes // 4
        length = depth // 2 if takes_dots(name) else use.result[vectors.axis] if use.is_wide else full
        return tile.dtype in vectors.isa.paired and depth % 2 == 0 and vectors.lanes_in(length) == full

    # A user's own primitive may read an operand, and must then find its elements.
    own = [primitives.PRODUCT, *primitives.DECLARE.values()]
    others = [step.stmt for step in steps(kernel.body) if not any(ir.is_call_of(step.stmt, op) for op in own)]
    is_private = uses.keys().isdisjoint(kernel.tiles_in(others))
    paired = is_private and all(map(fills_pairs, uses))
    # Unsigned bytes need a correction, which costs as much as one more narrow line.
    in_quads = vectors.isa.has_quads and all(
        kernel.tiles[name].dtype == "int8"
        and kernel.tiles[name].shape[use.depth_axis] % 4 == 0
        and not is_thin(name)
        for name, (use, *_) in uses.items()
    )
    sharing = 1 if not paired else 4 if in_quads else 2
    for name, (use, *_) in uses.items():
        per_cell = (1, sharing) if use.depth_axis else (sharing, 1)
        tile, order = kernel.tiles[name], orders[name]
        dots = takes_dots(name) or any(takes_dots(each.partner) for each in uses[name])
        if use.is_wide and not dots:
            axis = 1 - use.depth_axis
        else:
            axis = use.depth_axis if dots or order is None else order
        # Packing pays for what is read many times, or across its lines.
        streams = (
            is_private and use.is_wide and is_thin(name) and order == axis and _is_used_at_once(kernel, name)
        )
        borrows = (
            not (use.is_wide or dots)
            and order == axis == use.depth_axis
            and tile.dtype == ("bfloat16" if paired else use.dtype)
            and _is_rectangle(values[name], tile.dtype)
        )
        lanes = vectors.lanes_in(tile.shape[axis])
        panel = lanes * panel_vectors(vectors.isa, tile.shape[axis] // lanes)
        vectors.tiles[name] = Lines(
            shape=(tile.shape[0] // per_cell[0], tile.shape[1] // per_cell[1]),
            dtype="uint32" if paired else use.dtype,
            axis=axis,
            panel=panel if use.is_wide and not dots else 0,
            per_cell=per_cell,
            is_offset=sharing == 4 and not use.is_wide,
            borrows=borrows,
            streams=_side_by_side(use.result, dots, tile.dtype) if streams else 0,
        )


def _side_by_side(result: tuple[int, ...], dots: bool, dtype: str) -> int:
    """How many lines of an array to read at once.

    Main memory is fastest with few, and the arithmetic with many. A long result means a large array.
    """
    if min(result) > 1 or max(result) < 1024:
        return 4
    return 2 if not dots else 1 if ir.itemsize(dtype) >= 4 else 4


def _is_used_at_once(kernel: Kernel, name: str) -> bool:
    """Whether an operand reads no tile, and no scalar or loop moves on between its load and its products."""
    bodies = [kernel.body, *(node.body for node in walk(kernel.body) if isinstance(node, Loop | Branch))]
    users = [step for step in steps(kernel.body) if name in kernel.tiles_in(step.stmt)]
    for body in bodies if kernel.tiles_in(users[0].stmt) == [name] else ():
        places = [n for n, node in enumerate(body) if any(node is user for user in users)]
        if len(places) == len(users):
            return not any(isinstance(node, Assign) for node in walk(body[places[0] : places[-1]]))
    return False


def _is_rectangle(value: Expr, dtype: str) -> bool:
    """Whether a value is a window on an array of `dtype`, with no cast and no gathered rows."""
    if not value.same_as(window_of(value)) or ir.dtype_of(value) != dtype:
        return False
    indices = primitives.at(value.args[0], *_POSITION).indices
    return all(slope(index, var) is not None for index in indices for var in _POSITION)


def _schedule_product(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    assert isinstance(arrangement, Vectors)
    sides = [(args.a, not args.transpose_a), (args.b, args.transpose_b)]
    tile, depth_axis = sides[arrangement.axis]
    wide = arrangement.tiles[tile.name]
    rows, columns = shape_of(args.c)
    product = product_of(args, rows, columns, shape_of(tile)[depth_axis])
    lanes = arrangement.lanes_in(wide.shape[wide.axis])
    form = wide.axis == depth_axis, max(wide.per_cell), wide.streams
    microkernel = Microkernel(product, arrangement.isa, arrangement.axis, lanes, *form)
    sch.tensorize(sch.get_loops(block)[-3], microkernel.intrinsic())
    return True


SCHEDULE("cpu").set(primitives.PRODUCT, _schedule_product)
