"""The mma.sync engine: ldmatrix from swizzled shared memory, and results in registers of a known layout."""

from functools import partial
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import FLOAT8, HALVES, SCHEDULE, Arrangement, CudaEngine, Unsupported, product_of
from tvm_tile.engines.instructions import lane, ptx, word
from tvm_tile.engines.intrinsics import Product, copy_intrinsic
from tvm_tile.engines.layout import MMA, Layout, mma_operand
from tvm_tile.engines.storage import Registers, Shared, Storage
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import Arguments
from tvm_tile.tile import primitives
from tvm_tile.toolchain.archs import capability

from .fragments import Side, schedule_product

OPERAND_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "tf32",
}
SUM_TYPES = {"float32": "f32", "int32": "s32"}


class Mma(CudaEngine):
    name = "mma"
    slices = True
    tensor_cores = True
    dtypes = tuple(OPERAND_TYPES)
    oldest_arch = "sm_80"
    swizzled = True
    register_operands = True
    transposes = HALVES

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        super().check(target, dtype, precision)
        if dtype in FLOAT8 and capability(str(target.arch)) < 89:
            raise Unsupported(f"{dtype} needs sm_89 or later, and the target's arch is {target.arch}")

    def atom(self, kernel: Kernel) -> Layout:
        return MMA


def instruction_depth(dtype: str) -> int:
    """Whatever the type, an instruction takes 32 bytes of depth."""
    return 32 // ir.itemsize(dtype)


def ptx_types(product: Product) -> tuple[str, str, str]:
    """PTX's names for the dtypes of c, a and b."""
    c, a, b = product.dtypes
    return SUM_TYPES[c], OPERAND_TYPES[a], OPERAND_TYPES[b]


def operand_registers(piece: Buffer, transposed: bool, first_row: Expr = 0) -> list[Expr]:
    """A lane's four registers for 16 rows of an operand, in the order that instructions list those of A."""
    layout = mma_operand(ir.itemsize(ir.dtype_of(piece)))
    starts = layout.positions()[:: layout.registers // 4]
    return [word(piece[(k, first_row + i) if transposed else (first_row + i, k)]) for i, k in starts]


def accumulators(c: Buffer, layout: Layout) -> list[Expr]:
    """A lane's elements of an accumulator, in the order that instructions list them."""
    # TVM passes s32 operands as unsigned words.
    return [word(c[at]) if ir.dtype_of(c) == "int32" else c[at] for at in layout.positions()]


def operand_layout(side: Side) -> Layout:
    layout = mma_operand(ir.itemsize(side.dtype))
    return layout if side.is_depth_last else layout.T


def load_operand(side: Side, target: Buffer, source: Buffer) -> Code:
    transposed, is_left = not side.is_depth_last, side.name == "a"
    chunk = 16 // ir.itemsize(side.dtype)
    # Lanes 8q to 8q+7 name the rows of quarter q. The quarters that one mma.sync reads together
    # come out in neighbouring registers, as the hardware needs them.
    registers = operand_registers(target, transposed)
    words = registers if is_left else [registers[n] for n in (0, 2, 1, 3)]
    first, second = lane() // 8 % 2, lane() // 16
    down, right = (first, second) if is_left != transposed else (second, first)
    rows = tirx.address_of(source[lane() % 8 + 8 * down, chunk * right])
    order = ".trans" if transposed else ""
    # The tensor cores would drop a float32's last 13 bits, and not round.
    rounded = words if side.dtype == "float32" else []
    return (
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16", *words, rows),
        [ptx("cvt.rna.tf32.f32", each, tirx.reinterpret("float32", each)) for each in rounded],
    )


def _load(side: Side, pieces: Layout, shared: Shared) -> tuple[Storage, str]:
    dtype, shape, code = side.dtype, side.piece, partial(load_operand, side)
    name = f"mma_load_{side.name}_{dtype}" + ("" if side.is_depth_last else "_transposed")
    name = copy_intrinsic(name, (shape, dtype, "local"), (shape, dtype, shared.scope), code)
    return Registers(operand_layout(side).tiled(pieces)), name


def multiply(product: Product, c: Buffer, a: Buffer, b: Buffer) -> Code:
    c_type, a_type, b_type = ptx_types(product)
    instruction = f"mma.sync.aligned.m16n8k{product.k}.row.col.{c_type}.{a_type}.{b_type}.{c_type}"

    def eight_columns(sums: list[Expr], operands: list[Expr]) -> Code:
        if product.dtypes[1] not in FLOAT8:
            return ptx(instruction, *sums, *operands, *sums)
        # The instruction keeps fewer bits of fp8 sums than a float32 has, so each starts from zero.
        short, zeros = ir.buffer("short_sums", (4,), "float32"), [ir.cast("float32", 0)] * 4
        return (
            tirx.AllocBuffer(short),
            ptx(instruction, *(short[n] for n in range(4)), *operands, *zeros),
            [ir.assign(each, each + short[n]) for n, each in enumerate(sums)],
        )

    left, right = operand_registers(a, product.transpose_a), operand_registers(b, not product.transpose_b)
    sums = accumulators(c, MMA)
    return [eight_columns(sums[4 * half : 4 * half + 4], [*left, *right[half::2]]) for half in (0, 1)]


def _schedule_product(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    product = product_of(args, 16, 16, instruction_depth(ir.dtype_of(args.a)))
    pieces, _ = arrangement.layout(args.c.name).cut((16, 16))
    name = product.intrinsic("mma_sync", ["local"] * 3, partial(multiply, product))
    return schedule_product(sch, block, args, arrangement, pieces, product, _load, name)


SCHEDULE("mma").set(primitives.PRODUCT, _schedule_product)
