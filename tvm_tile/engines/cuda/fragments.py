"""The schedule that WMMA and mma.sync share: a warp loads pieces of each operand, then multiplies them."""

from collections.abc import Callable
from typing import Any

from tvm_tile.engines.engine import Arrangement, Unsupported
from tvm_tile.engines.intrinsics import Product, split_product
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.storage import Shared, Storage
from tvm_tile.ops import Arguments
from tvm_tile.tile.blocks import shape_of

LoadPiece = Callable[[Product, int, Layout, Shared], tuple[Storage, str]]
"""For operand 1 (a) or 2 (b), dealt out by a layout: its storage, and the intrinsic that loads a piece."""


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
    sides = (
        (1, args.a, not product.transpose_a, loops.depth),
        (2, args.b, product.transpose_b, loops.column),
    )
    for index, operand, depth_last, loop in sides:
        shared = arrangement.storage[operand.name]
        if not isinstance(shared, Shared):
            continue
        # A warp needs the pieces in line with its own part of the result, at every depth.
        dealt = Layout((pieces.axes[index - 1], ())).compact().repeat(1, depth)
        storage, name = load(product, index, dealt if depth_last else dealt.T, shared)
        copy = sch.cache_read(block, index, storage.scope)
        arrangement.storage[sch.get(copy).writes[0].source.name] = storage
        sch.compute_at(copy, loop)
        outer, inner = [], []
        for each, size in zip(sch.get_loops(copy)[-2:], product.shapes[index], strict=True):
            count, piece = sch.split(each, [None, size])
            sch.unroll(count)
            outer.append(count)
            inner.append(piece)
        sch.reorder(*outer, *inner)
        sch.tensorize(inner[0], name)
    sch.tensorize(loops.piece, multiply)
    return True
