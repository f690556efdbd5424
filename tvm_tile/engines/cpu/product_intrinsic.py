"""What a product is tensorized onto: one call, whose loops are written once its tiles have addresses."""

from tvm import s_tir

from tvm_tile import ir
from tvm_tile.engines.intrinsics import Product, intrinsic
from tvm_tile.ir import Buffer, Stmt
from tvm_tile.ops import OpDef
from tvm_tile.tile.blocks import product_block

from .isa import Isa

MICROKERNELS = (
    OpDef("tt.cpu_product", "c += a @ b, by loops of microkernels.").arg("c").arg("a").arg("b").op()
)


def product_intrinsic(product: Product, isa: Isa) -> str:
    """Register it, and give its name."""
    dtypes = "_".join(dict.fromkeys(product.dtypes[1:]))
    order = "".join("t" if each else "n" for each in (product.transpose_a, product.transpose_b))
    name = f"cpu_{isa.name}_{product.m}x{product.n}x{product.k}_{dtypes}_{order}"

    def meaning(c: Buffer, a: Buffer, b: Buffer) -> Stmt:
        return _without_unit_axes(product_block(c, a, b, product.transpose_a, product.transpose_b))

    def code(*tiles: Buffer) -> ir.Code:
        return ir.Call(MICROKERNELS, [tile[0, 0] for tile in tiles], ret_ty="void")

    tiles = zip("cab", product.shapes, product.dtypes, strict=True)
    return intrinsic(name, {tile: (shape, dtype, "local") for tile, shape, dtype in tiles}, meaning, code)


def _without_unit_axes(nest: Stmt) -> Stmt:
    """`tensorize` takes the axes of length 1 out of a block before it compares it with an intrinsic's."""
    (realize,) = ir.collect(nest, s_tir.SBlockRealize)
    block = realize.block
    kept = [
        pair for pair in zip(block.iter_vars, realize.iter_values, strict=True) if int(pair[0].dom.extent) > 1
    ]
    zeros = {axis.var: ir.i32(0) for axis in block.iter_vars if int(axis.dom.extent) == 1}
    reads, writes, body = (ir.substitute(part, zeros) for part in (block.reads, block.writes, block.body))
    leaf = s_tir.SBlock([axis for axis, _ in kept], reads, writes, block.name_hint, body)
    return ir.rewrite(
        nest, s_tir.SBlockRealize, lambda _: s_tir.SBlockRealize([x for _, x in kept], True, leaf)
    )
