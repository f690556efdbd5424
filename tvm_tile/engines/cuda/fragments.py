"""The schedule that WMMA and mma.sync share: a warp loads pieces of each operand, then multiplies them."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from tvm_tile import ir
from tvm_tile.engines.engine import Arrangement, Unsupported
from tvm_tile.engines.intrinsics import Product, split_product
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.storage import Shared, Storage
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import Arguments
from tvm_tile.tile.primitives import depth_of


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

    def position(self, i: Expr, j: Expr, k: Expr) -> tuple[Expr, Expr]:
        """The element that one term of the product reads."""
        own = i if self.name == "a" else j
        return (own, k) if self.is_depth_last else (k, own)


def sides_of(product: Product) -> tuple[Side, Side]:
    (_, a_dtype, b_dtype), (_, a_piece, b_piece) = product.dtypes, product.shapes
    return Side("a", a_dtype, a_piece, product.transpose_a), Side("b", b_dtype, b_piece, product.transpose_b)


LoadPiece = Callable[[Side, Layout, Shared], tuple[Storage, str]]
"""For an operand whose pieces a layout deals out: their storage, and the intrinsic that loads one."""


def check_depth(args: Arguments, step: int) -> int:
    """A product's depth, which instructions take `step` at a time."""
    depth = depth_of(args)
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
    left, right = sides_of(product)
    loads = []
    for axis, (side, operand, origin) in enumerate(
        [(left, args.a, args.a_origin), (right, args.b, args.b_origin)]
    ):
        shared = arrangement.storage[operand.name]
        if not isinstance(shared, Shared):
            continue
        # A warp needs the pieces in line with its own part of the result, at every depth.
        dealt = Layout((pieces.axes[axis], ())).compact().repeat(1, depth)
        storage, name = load(side, dealt if side.is_depth_last else dealt.T, shared)
        copy = _cache_read(sch, block, side, origin, storage.scope)
        _register(arrangement, sch.get(copy).writes[0].source, side, storage)
        loads.append((side, copy, name))
    loops = split_product(sch, block, pieces, product)
    for side, copy, name in loads:
        sch.compute_at(copy, loops.depth if side is left else loops.column)
        outer, inner = [], []
        for each, size in zip(sch.get_loops(copy)[-2:], side.piece, strict=True):
            pieces_loop, piece = sch.split(each, [None, size])
            sch.unroll(pieces_loop)
            outer.append(pieces_loop)
            inner.append(piece)
        sch.reorder(*outer, *inner)
        sch.tensorize(inner[0], name)
    sch.tensorize(loops.piece, multiply)
    return True


def _cache_read(sch: Any, block: Any, side: Side, origin: tuple[int, int] | None, scope: str) -> Any:
    index = "cab".index(side.name)
    if origin in (None, (0, 0)):
        return sch.cache_read(block, index, scope)
    # TVM cannot tensorize a copy whose only piece along an axis is not its buffer's first.
    copy = sch.reindex_cache_read(block, index, scope, side.position)
    if not side.is_depth_last:
        sch.transform_block_layout(copy, lambda own, depth: (depth, own))
    return copy


def _register(arrangement: Arrangement, cache: Buffer, side: Side, storage: Storage) -> None:
    """TVM gives all the caches of a tile one name. Only those that are laid out alike may share it.

    No schedule primitive renames a buffer, so the trace keeps the old name. The blocks mean the same.
    """
    stem = f"{cache.name}_{side.name}" + ("_transposed" if side.is_transposed else "")
    names = (f"{stem}_{n}" for n in count())
    name = next(each for each in names if arrangement.storage.get(each, storage) == storage)
    ir.IRBuilder.name(name, cache)
    arrangement.storage[name] = storage
