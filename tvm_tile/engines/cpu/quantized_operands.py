"""Find an operand that is a block of packed weights, so that whole words of it are unpacked at a time."""

from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.operand_rewrites import declared_by, passed_whole, rewrite_calls
from tvm_tile.ir import Expr
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import arguments, call
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.packed_weights import DEPTH, DEQUANTIZE, PANEL, locate

VECTORS = 2
"""How many vectors of weights meet each activation that is loaded."""

BLOCK = (
    primitives.pure(
        "tt.cpu_weight_block",
        "Packed weights. The column counts a row's scales, and its words. A panel of words is one row.",
    )
    .arg("scale")
    .arg("zero")
    .arg("word", dtype="uint32")
    .option("bits", int)
    .option("group", int)
    .option("float8", bool)
    .option("in_panels", bool)
    .option("dtype", str)
    .returns(lambda args: args.dtype)
    .op()
)


def mark_weight_block(kernel: Kernel, lanes: int) -> bool:
    """If the left operand of a kernel's one product is a block of packed weights, make it a `BLOCK`."""
    products = kernel.calls(primitives.PRODUCT)
    if len(products) != 1 or products[0].transpose_a or passed_whole(kernel) & {products[0].a, products[0].b}:
        return False
    tile = products[0].a
    if shape_of(tile)[0] % (VECTORS * lanes) or shape_of(tile)[1] != DEPTH:
        return False
    (value,) = (each.value for each in kernel.calls(primitives.DECLARE["Query"]) if each.tile.same_as(tile))
    is_plain = ir.dtype_of(value) == ir.dtype_of(tile) and not kernel.tiles_in(value)
    block = _as_block(value) if is_plain and ir.dtype_of(tile) in ("float32", "float16", "bfloat16") else None
    if block is None:
        return False

    def marked(primitive: Expr) -> list[Expr]:
        is_it = tile.same_as(declared_by(primitive))
        return [ir.Call(primitive.op, [tile, block], ret_ty=primitive.ty) if is_it else primitive]

    rewrite_calls(kernel, marked)
    return True


def _as_block(value: Expr) -> Expr | None:
    if not ir.is_call(value, DEQUANTIZE):
        return None
    (row, column), k = primitives.coordinates(2), ir.Var("k", "int32")
    args = arguments(primitives.at(value, row, k))
    has_short_scales = ir.dtype_of(args.scale) != "float64"
    if not (args.bits in (4, 8) and has_short_scales and isinstance(args.word, tirx.RShift)):
        return None
    index, shift, half = locate(k, args.bits)

    def by_column(node: Expr, old: Expr) -> Any:
        """`node` with the column in the place of `old`, if it depends on k in no other way."""
        node = _replaced(node, old, column)
        return None if ir.mentions(node, k) else node

    word = by_column(args.word.a, index)
    if word is None or not ir.same([args.word.b, args.half], [ir.u32(shift), half]):
        return None
    panels = _by_panel(word, row, column)
    word = word if panels is None else panels
    for group in (DEPTH, 64, 32, 16):
        scale, zero = (by_column(each, k // group) for each in (args.scale, args.zero))
        if scale is not None and zero is not None:
            return call(
                BLOCK, scale, zero, word, args.bits, group, args.float8, panels is not None, args.dtype
            )
    return None


def _by_panel(word: Expr, row: Expr, column: Expr) -> Expr | None:
    """A word that lies in a panel, as a function of that panel and of its place there."""
    panel, place = ir.Var("panel", "int32"), ir.Var("place", "int32")
    for old, new in ((column * PANEL + row % PANEL, place), (row // PANEL, panel)):
        word = _replaced(word, old, new)
    if ir.mentions(word, row, column) or not ir.mentions(word, place):
        return None
    return ir.substitute(word, {panel: row, place: column})


def _replaced(node: Expr, old: Expr, new: Expr) -> Any:
    return ir.rewrite(node, type(old), lambda each: new if ir.same(each, old) else each)
