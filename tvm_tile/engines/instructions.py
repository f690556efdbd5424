"""What intrinsics are written with.

An intrinsic names elements by their position in a tile. These ops stand for what is known only once the
tile has its registers or shared memory, and lowering replaces them.
"""

from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import OpDef, call
from tvm_tile.tile.primitives import pure

THREAD = pure("tt.thread", "The thread's index in its block.").returns("int32").op()
WORD = pure("tt.word", "The 32-bit register that holds an element.").arg("element").returns("uint32").op()
FRAGMENT = (
    pure("tt.fragment", "The index of an element's WMMA fragment.").arg("element").returns("int32").op()
)
DESCRIPTOR = (
    pure("tt.descriptor", "The wgmma descriptor of the shared matrix that starts at an element.")
    .arg("element")
    .option("k_major", bool)
    .returns("uint64")
    .op()
)
ACCUMULATE = (
    pure("tt.accumulate", "Whether a wgmma at this depth adds to its accumulator or overwrites it.")
    .arg("element")
    .option("depth_axis", int)
    .returns("bool")
    .op()
)
WARP_WORKSPACE = (
    OpDef("tt.warp_workspace", "A pointer to shared memory that belongs to the calling warp.")
    .option("bytes", int)
    .returns("handle")
    .op()
)


def thread() -> Expr:
    return call(THREAD)


def lane() -> Expr:
    return thread() % 32


def elect() -> Expr:
    """True in one lane of a warp, always the same. Unlike a test of the lane, ptxas knows that it is one."""
    return ir.cast("bool", ir.builder.cuda.elect_sync())


def word(element: Expr) -> Expr:
    return call(WORD, element)


def ptx(instruction: str, *operands: Any, **options: Any) -> Expr:
    """A PTX instruction. Its destinations may be `word`s."""
    # TVM accepts only a buffer's element as a destination, so each word passes as one.
    stand_in = ir.buffer("word", (len(operands) or 1,), "uint32")
    passed = [stand_in[n] if ir.is_call(each, WORD) else each for n, each in enumerate(operands)]
    made = ir.builder.ptx[instruction](*passed, **options)
    return ir.rewrite(
        made, ir.Load, lambda load: operands[int(load.indices[0])] if load.source.same_as(stand_in) else load
    )


def predicate(condition: Expr) -> Expr:
    return ir.builder.ptx.pred(condition)


def sync_warp() -> Expr:
    return ir.builder.cuda.warp_sync()


def sync_block() -> Expr:
    return ir.builder.cuda.cta_sync()


def move(target: Expr, source: Expr, count: int) -> ir.Code:
    """Copy `count` elements, 16 bytes at most, in one access. Both ends are aligned to their size."""
    size = count * ir.itemsize(ir.dtype_of(source))
    if count == 1:
        return ir.assign(target, source)
    dtype = {2: "uint16", 4: "uint32", 8: "uint32x2", 16: "uint32x4"}[size]
    to, from_ = (ir.buffer("vector", (1,), dtype, str(end.source.scope())) for end in (target, source))
    return [
        view(to, tirx.address_of(target)),
        view(from_, tirx.address_of(source)),
        ir.assign(to[0], from_[0]),
    ]


def view(buffer: ir.Buffer, pointer: Expr) -> ir.Stmt:
    """Declare `buffer` at a pointer of any type."""
    return tirx.DeclBuffer(buffer, data=tirx.reinterpret(tirx.buffer_data_pointer_type(buffer), pointer))
