"""The schedule that WMMA and mma.sync share: a warp loads pieces of each operand, then multiplies them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tvm_tile.engines.engine import Arrangement, Unsupported
from tvm_tile.engines.intrinsics import Product, split_product
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.storage import Shared, Storage
from tvm_tile.ops import Arguments
from tvm_tile.tile.blocks import shape_of


@dataclass(frozen=True)
class Side:
    """One operand of a product."""

    name: Literal["a", "b"]
    dtype: str
    piece: tuple[int, int]
    """The shape of what one instruction takes."""
    is_transposed: bool

    @property
    def is_depth_last(self) -> bool:
        return self.is_transposed == (self.name == "b")


def sides_of(product: Product) -> tuple[Side, Side]:
    (_, a_dtype, b_dtype), (_, a_piece, b_piece) = product.dtypes, product.shapes
    return Side("a", a_dtype, a_piece, product.transpose_a), Side("b", b_dtype, b_piece, product.transpose_b)


LoadPiece = Callable[[Side, Layout, Shared], tuple[Storage, str]]
"""For an operand whose pieces a layout deals out: their storage, and the intrinsic that loads one."""


def check_depth(args: Arguments, step: int) -> int:
    """A product's depth, which instructions take `step` at a time."""
    depth = shape_of(args.a)[not args.transpose_a]
    if depth % step:
        raise Unsupported(f"a product's depth must be a multiple of {step}, not {depth}")
    return depth


def schedule_product(
    sch: Any,
    block: Any,
    args: Arguments,
    arrangement: Arrangement,
    pieces: Layout,
    product: Product,
    load: LoadPiece,
    multiply: str,
) -> bool:
    depth = check_depth(args, product.k) // product.k
    loops = split_product(sch, block, pieces, product)
    left, right = sides_of(product)
    sides = (left, args.a, loops.depth), (right, args.b, loops.column)
    for axis, (side, operand, loop) in enumerate(sides):
        shared = arrangement.storage[operand.name]
        if not isinstance(shared, Shared):
            continue
        # A warp needs the pieces in line with its own part of the result, at every depth.
        dealt = Layout((pieces.axes[axis], ())).compact().repeat(1, depth)
        storage, name = load(side, dealt if side.is_depth_last else dealt.T, shared)
        copy = sch.cache_read(block, 1 + axis, storage.scope)  # The block reads c, a and b.
        arrangement.storage[sch.get(copy).writes[0].source.name] = storage
        sch.compute_at(copy, loop)
        outer, inner = [], []
        for each, size in zip(sch.get_loops(copy)[-2:], side.piece, strict=True):
            count, piece = sch.split(each, [None, size])
            sch.unroll(count)
            outer.append(count)
            inner.append(piece)
        sch.reorder(*outer, *inner)
        sch.tensorize(inner[0], name)
    sch.tensorize(loops.piece, multiply)
    return True
