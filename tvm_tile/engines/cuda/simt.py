"""The engine for plain GPU threads: full-precision products, and kernels with no product at all."""

from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import FLOAT8, HALVES, SCHEDULE, Arrangement, CudaEngine, Unsupported, product_of
from tvm_tile.engines.instructions import move
from tvm_tile.engines.intrinsics import split_product
from tvm_tile.engines.layout import SIMT, Layout
from tvm_tile.engines.operand_rewrites import read_only_values
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import Arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import product_step
from tvm_tile.toolchain.archs import has_clusters

from .fragments import check_depth


def walk_layout(outputs: int, threads: int, vector: int, perpendicular: bool, cluster: int = 1) -> Layout:
    """The layout of one step of a ReduceRange. Neighbouring threads read neighbouring vectors."""
    if cluster > 1:
        block = walk_layout(outputs, threads // cluster, vector, perpendicular)
        return block.spread(1, cluster, prod(block.shape) // block.registers)
    if perpendicular:
        return (
            Layout().repeat(0, vector).spread(0, outputs // vector, 1).spread(1, threads, outputs // vector)
        )
    return Layout().repeat(1, vector).spread(1, threads, 1).spread(0, outputs, threads)


class Simt(CudaEngine):
    name = "simt"
    slices = True
    dtypes = ("float32", "float64", *HALVES, *FLOAT8, "int8")

    def atom(self, kernel: Kernel) -> Layout:
        return SIMT

    def warps(self, kernel: Kernel) -> tuple[int, int]:
        if kernel.walk is None:
            return super().warps(kernel)
        if kernel.options.warps or kernel.calls(primitives.PRODUCT):
            raise Unsupported(
                "a ReduceRange lays out its kernel's threads, so warps and products cannot join it"
            )
        step = walk_layout(**vars(kernel.walk))
        total = prod(step.shape) // step.registers // kernel.walk.cluster
        if not 32 <= total <= 1024:
            raise Unsupported(f"outputs and threads give a block of {total} threads; it must have 32 to 1024")
        return total // 32, 1

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        arrangement = super().arrange(kernel, target)
        arrangement.cluster = kernel.walk.cluster if kernel.walk else 1
        if arrangement.cluster > 1 and not has_clusters(str(target.arch)):
            raise Unsupported(f"a cluster needs sm_90 or later, and the target's arch is {target.arch}")
        computed = [tile for tile, value in read_only_values(kernel).items() if kernel.tiles_in(value)]
        if arrangement.cluster > 1 and computed:
            raise Unsupported(
                f"{computed[0].name!r} needs a whole tile in one block, and a cluster spreads it out"
            )
        return arrangement

    def layout(self, kernel: Kernel, warps: tuple[int, int], shape: tuple[int, ...]) -> Layout:
        if kernel.walk is None:
            return super().layout(kernel, warps, shape)
        step = walk_layout(**vars(kernel.walk))
        rows, columns = self.repeats(kernel, shape, step.shape)
        return step.repeat(1, columns).repeat(0, rows)


def _with_columns_held(steps: Code, b: Buffer, depth: int) -> Code:
    """Read a lane's columns of a transposed operand in vectors. One by one, they would share banks."""
    count, run = SIMT.run(1), min(depth, 16 // ir.itemsize(ir.dtype_of(b)))
    held = ir.buffer("columns", (count * depth,), ir.dtype_of(b), data_alignment=16)

    def own(load: Expr) -> Expr:
        return held[load.indices[0] % count * depth + load.indices[1]] if load.source.same_as(b) else load

    reads = [b[j, k] for _, j in SIMT.positions() for k in range(0, depth, run)]
    return (
        tirx.AllocBuffer(held),
        [move(own(each), each, run) for each in reads],
        ir.rewrite(steps, ir.Load, own),
    )


def _schedule_product(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    check_depth(args, 4)
    product = product_of(args, SIMT.shape[0], SIMT.shape[1], 4)

    def code(c: Buffer, a: Buffer, b: Buffer) -> Code:
        def add(i: Expr, j: Expr, k: Expr) -> Code:
            return product_step(c, a, b, product.transpose_a, product.transpose_b, i, j, k)

        steps = ir.unrolled(product.k, lambda k: SIMT.each(lambda i, j: add(i, j, k)))
        return _with_columns_held(steps, b, product.k) if product.transpose_b else steps

    pieces, _ = arrangement.layout(args.c.name).cut(SIMT.shape)
    name = product.intrinsic("simt_fma", ("local", "shared.dyn", "shared.dyn"), code)
    # Operands are addressed in shared memory, so the depth loop need not be unrolled.
    sch.tensorize(split_product(sch, block, pieces, product, unroll_depth=False).piece, name)
    return True


SCHEDULE("simt").set(primitives.PRODUCT, _schedule_product)
