"""The CPU engine: a block is a task of TVM's thread pool, and its tiles are arrays in that thread's cache."""

from math import gcd
from typing import Any

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.engine import (
    FLOAT8,
    HALVES,
    SCHEDULE,
    Arranged,
    Arrangement,
    Engine,
    Unsupported,
    Variant,
    product_of,
)
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import Arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.reductions import REDUCE_ROWS

from .host_pipeline import lower
from .isa import isa_of
from .operand_layouts import contiguous_axis, lay_out_operands, operands_of
from .product_intrinsic import product_intrinsic
from .quantized_operands import mark_weight_block
from .read_only_tiles import simplify_reads
from .tile_layout import CpuArrangement, TileLayout
from .vector.narrow_floats import held_dtype

MOST_TILE_BYTES = 64 * 2**20
"""Every thread allocates a block's tiles, and a failure there would end the process."""


class Cpu(Engine):
    name = "cpu"
    reads_anywhere = True
    dtypes = ("float32", "float64", *HALVES, *FLOAT8, "int8")

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        if target.kind.name != "llvm":
            raise Unsupported(f"it needs the target 'llvm', not {target.kind.name!r}")
        if dtype is not None and dtype not in self.dtypes:
            raise Unsupported(f"it multiplies {', '.join(self.dtypes)}, not {dtype}")

    def pipeline(self, arranged: Arranged, arrays: Arrays, target: Any) -> Variant:
        return lower(arranged, arrays)

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        simplify_reads(kernel)
        isa = isa_of(target)
        is_double = any(tile.dtype == "float64" for tile in kernel.tiles.values())
        lanes = isa.vector_bytes // (8 if is_double else 4)
        has_weights = not is_double and mark_weight_block(kernel, lanes)
        axis = 0 if has_weights else _vector_axis(kernel, lanes)
        arrangement = CpuArrangement(isa=isa, lanes=lanes, axis=axis)
        for name, tile in kernel.tiles.items():
            dtype = "int8" if tile.dtype == "bool" else held_dtype(tile.dtype)
            arrangement.tiles[name] = TileLayout(
                shape=tile.shape, dtype=dtype, axis=arrangement.axis % len(tile.shape)
            )
        lay_out_operands(kernel, arrangement)
        needed = sum(layout.size * ir.itemsize(layout.dtype) for layout in arrangement.tiles.values())
        if needed > MOST_TILE_BYTES:
            raise Unsupported(
                f"a block's tiles take {needed} bytes, and may take {MOST_TILE_BYTES}: use smaller ones"
            )
        arrangement.storage.update(arrangement.tiles)
        return arrangement


def _vector_axis(kernel: Kernel, lanes: int) -> int:
    """The axis that fills vectors better, and else the one that needs less transposing."""
    products = [shape_of(args.c) for args in kernel.calls(primitives.PRODUCT)]
    shapes = products or [tile.shape for tile in kernel.tiles.values() if tile.role in primitives.MATRICES]
    lanes_down = gcd(lanes, *(shape[0] for shape in shapes))
    lanes_across = gcd(lanes, *(shape[1] for shape in shapes))
    if lanes_down != lanes_across:
        return 1 if lanes_across > lanes_down else 0
    loads = kernel.calls(primitives.LOAD, *(primitives.DECLARE[role] for role in primitives.MATRICES))
    axes = [contiguous_axis(args.value) for args in loads]
    if not products:
        return next((axis for axis in axes if axis is not None), 1)
    # Down the columns, a row reduction needs no shuffles, and a row-major Key no transposition.
    return 0 if kernel.calls(REDUCE_ROWS) and 1 not in axes else 1


def _schedule_product(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    assert isinstance(arrangement, CpuArrangement)
    (left, depth_axis), _ = operands_of(args)
    rows, columns = shape_of(args.c)
    product = product_of(args, rows, columns, shape_of(left)[depth_axis])
    sch.tensorize(sch.get_loops(block)[-3], product_intrinsic(product, arrangement.isa))
    return True


SCHEDULE("cpu").set(primitives.PRODUCT, _schedule_product)
