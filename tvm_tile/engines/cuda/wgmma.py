"""Hopper's engine: four warps multiply 64 rows at once, straight from shared memory."""

from dataclasses import replace
from math import gcd, prod
from typing import Any

from tvm_tile import ir
from tvm_tile.engines import operand_rewrites as rewrites
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.engine import (
    FLOAT8,
    HALVES,
    MOST_SUMS,
    SCHEDULE,
    Arranged,
    Arrangement,
    CudaEngine,
    Unsupported,
    Variant,
    product_of,
)
from tvm_tile.engines.instructions import ACCUMULATE, DESCRIPTOR, predicate, ptx, thread
from tvm_tile.engines.intrinsics import split_product
from tvm_tile.engines.layout import MMA, Layout
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Buffer, Code
from tvm_tile.kernel.steps import StoreStep, steps_in
from tvm_tile.kernel.tree import Kernel, Node, Primitive, map_nodes, scalar_code
from tvm_tile.ops import Arguments, arguments, call
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.parts import Part

from .fragments import check_depth
from .hopper import warp_roles
from .mma import OPERAND_TYPES, accumulators, instruction_depth, operand_registers, ptx_types

WARPGROUP = MMA.spread(0, 4, 32)


class Wgmma(CudaEngine):
    name = "wgmma"
    slices = True
    tensor_cores = True
    dtypes = tuple(OPERAND_TYPES)
    swizzled = True
    register_operands = True
    transposes = HALVES
    reads_shared = True
    checks_freely = False  # Beside any call, even one that never returns, ptxas runs each wgmma alone.

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        super().check(target, dtype, precision)
        if target.arch != "sm_90a":
            raise Unsupported(f"it needs sm_90a, and the target's arch is {target.arch}")

    def prepare(self, kernel: Kernel) -> Kernel:
        stored = {step.array for step in steps_in(kernel.body) if isinstance(step, StoreStep)}
        # The producer works scalars out too, and waits for no store.
        for load in ir.array_reads(scalar_code(kernel.body)):
            if load.source in stored:
                raise Unsupported(
                    f"on {self.name}, a kernel cannot store to {load.source.name!r} and read a scalar from it"
                )
        return super().prepare(kernel)

    def pipeline(self, arranged: Arranged, arrays: Arrays, target: Any) -> Variant:
        return warp_roles.lower(arranged, arrays)

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        # A float32 operand is rounded as it enters shared memory, so what else reads it needs a copy.
        read, multiplied = rewrites.read_by_element(kernel), rewrites.multiplied(kernel)
        both = [tile for tile in rewrites.read_only_values(kernel) if tile in read and tile in multiplied]
        rewrites.split_from_readers(kernel, [x for x in both if ir.dtype_of(x) == "float32"], "Staged")
        kernel.body = _with_short_sums(kernel)
        arrangement = super().arrange(kernel, target)
        _narrow_panels(kernel, arrangement)
        return arrangement

    def can_multiply(self, part: Part, shape: tuple[int, ...], is_depth_last: bool) -> bool:
        return ir.dtype_of(part.tile) != "float32" and super().can_multiply(part, shape, is_depth_last)

    def atom(self, kernel: Kernel) -> Layout:
        return WARPGROUP

    def default_warps(self, kernel: Kernel, rows: int, columns: int) -> tuple[int, int]:
        if kernel.options.pingpong:
            return 4, 1
        groups = next(groups for groups in (2, 3, 1) if rows % groups == 0)
        largest = max(prod(tile.shape) for tile in kernel.tiles.values() if tile.role in primitives.MATRICES)
        is_wide = groups == 1 and largest > MOST_SUMS * 128 and columns % 2 == 0
        return 4 * groups, 2 if is_wide else 1

    def layout(self, kernel: Kernel, warps: tuple[int, int], shape: tuple[int, ...]) -> Layout:
        if warps not in ((4, 1), (8, 1), (12, 1), (4, 2)):
            raise Unsupported(f"warps must be (4, 1), (8, 1), (12, 1) or (4, 2), not {warps}")
        if kernel.options.pingpong and warps != (4, 1):
            raise Unsupported(
                f"with pingpong one warpgroup holds a tile, so warps must be (4, 1), not {warps}"
            )
        down, across = self.warps_for(kernel, warps, shape[0])
        rows, columns = self.repeats(kernel, shape, (16 * down, 16 * across))
        own = WARPGROUP.repeat(1, columns).repeat(0, rows)
        return own.spread(1, across, 128).spread(0, down // 4, 128 * across)


def _columns_of_a_warpgroup(arrangement: Arrangement, c: Buffer) -> int:
    return shape_of(c)[1] // arrangement.layout(c.name).warps_across


def _narrow_panels(kernel: Kernel, arrangement: Arrangement) -> None:
    """An instruction that reads across the depth takes whole panels, so they must divide what it reads."""

    def narrow(operand: Buffer, origin: tuple[int, int] | None, length: int) -> None:
        storage = arrangement.storage[operand.name]
        assert isinstance(storage, Shared)
        columns = gcd(storage.panel, origin[1] if origin else 0, length)
        arrangement.storage[operand.name] = replace(storage, widest_panel=columns * storage.itemsize)

    for args in kernel.calls(primitives.PRODUCT):
        if args.transpose_a:
            narrow(args.a, args.a_origin, WARPGROUP.shape[0])
        if not args.transpose_b:
            narrow(args.b, args.b_origin, _columns_of_a_warpgroup(arrangement, args.c))


def _with_short_sums(kernel: Kernel) -> list[Node]:
    """wgmma keeps fewer bits of fp8 sums than a float32 has, so each product sums into a tile of its own."""

    def split(node: Node) -> Node | list[Node]:
        if not (isinstance(node, Primitive) and ir.is_call_of(node.stmt, primitives.PRODUCT)):
            return node
        args = arguments(node.stmt.value)
        if ir.dtype_of(args.a) not in FLOAT8:
            return node
        total, position = args.c, primitives.coordinates(2)
        short = kernel.add_tile("short", shape_of(total), "float32", "Tile")
        zero = call(primitives.FILLED, ir.cast("float32", 0))
        return [
            Primitive.of(primitives.DECLARE["Tile"], short, zero),
            Primitive(ir.substitute(node.stmt, {total: short})),
            Primitive.of(primitives.LOAD, total, total[position] + short[position]),
        ]

    return map_nodes(kernel.body, split)


def _schedule_product(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    depth, dtype = instruction_depth(ir.dtype_of(args.a)), ir.dtype_of(args.a)
    check_depth(args, depth)
    right, columns = arrangement.storage[args.b.name], _columns_of_a_warpgroup(arrangement, args.c)
    assert isinstance(right, Shared)
    # An instruction takes up to 256 columns, and starts on a panel when they are contiguous.
    step = 16 if args.transpose_b else right.panel
    most = 224 if dtype == "int8" else 256  # The ISA's list of integer shapes ends there.
    width = max(n for n in range(step, most + 1, step) if columns % n == 0)
    product = product_of(args, 64, width, depth)
    left_scope = arrangement.storage[args.a.name].scope
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.{'.'.join(ptx_types(product))}"

    def code(c: Buffer, a: Buffer, b: Buffer) -> Code:
        if left_scope == "local":
            left = operand_registers(a, transposed=False, first_row=thread() // 32 % 4 * 16)
            transposes = [int(not product.transpose_b)]
        else:
            left = [call(DESCRIPTOR, a[0, 0], not product.transpose_a)]
            transposes = [int(product.transpose_a), int(not product.transpose_b)]
        adds = predicate(call(ACCUMULATE, b[0, 0], int(product.transpose_b)))
        sums = accumulators(c, WARPGROUP.repeat(1, width // 16))
        # Only floats have signs to give their operands, and only 16-bit floats have orders.
        signs = [] if dtype == "int8" else [1, 1]
        orders = transposes if dtype in HALVES else []
        right = call(DESCRIPTOR, b[0, 0], product.transpose_b)
        return ptx(instruction, *sums, *left, right, adds, *signs, *orders)

    pieces, _ = arrangement.layout(args.c.name).cut((64, width))
    name = product.intrinsic(
        "wgmma_rs" if left_scope == "local" else "wgmma_ss", ("local", left_scope, right.scope), code
    )
    sch.tensorize(split_product(sch, block, pieces, product).piece, name)
    return True


SCHEDULE("wgmma").set(primitives.PRODUCT, _schedule_product)
