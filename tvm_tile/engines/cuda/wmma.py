"""The portable tensor-core engine: `nvcuda::wmma` on 16x16x16 fragments."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import layout
from tvm_tile.engines.engine import HALVES, SCHEDULE, Arrangement, CudaEngine, Unsupported, product_of
from tvm_tile.engines.instructions import FRAGMENT, WARP_WORKSPACE, move, sync_warp, view
from tvm_tile.engines.intrinsics import copy_intrinsic, intrinsic, tensorize_pieces
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.storage import Fragments, Shared, Storage
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import Arguments, call
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import load_block, shape_of
from tvm_tile.toolchain.archs import capability

from . import bounce
from .fragments import Side, schedule_product

PIECE = (16, 16)
ACCUMULATOR = "wmma.accumulator"
SLICE_PITCH = 24
"""Words in a row of a warp's slice. With it, neither the fragment nor the lanes meet a bank conflict."""
# TVM's builtin omits the memory order, which loading an accumulator needs.
LOAD_SUMS = (
    "template <class F, class E> __forceinline__ __device__ void tt_load_sums(F* f, int n, E* p, int pitch) "
    "{ nvcuda::wmma::load_matrix_sync(f[n], p, pitch, nvcuda::wmma::mem_row_major); }\n"
)
# Accumulators of one type hold their elements in one order, whatever that is: PTX lets any of them be the
# operand of a store. NVIDIA's cudaTensorCoreGemm sample also joins a loaded one to a product in this way.
SCALE_SUMS = (
    "template <class F> __forceinline__ __device__ void "
    "tt_scale_sums(F* f, int n, int count, float* p, int pitch) "
    "{ F by; nvcuda::wmma::load_matrix_sync(by, p, pitch, nvcuda::wmma::mem_row_major); "
    "for (int k = n; k < n + count; ++k) for (int e = 0; e < by.num_elements; ++e) "
    'asm("mul.f32 %0, %0, %1;" : "+f"(f[k].x[e]) : "f"(by.x[e])); }\n'
)
# NVRTC drops a branch on it, and TVM does not.
OPAQUE_FALSE = "__forceinline__ __device__ bool tt_false() { return false; }\n"


class Wmma(CudaEngine):
    name = "wmma"
    slices = True
    tensor_cores = True
    dtypes = (*HALVES, "int8")

    def check(self, target: Any, dtype: str | None, precision: str) -> None:
        super().check(target, dtype, precision)
        if dtype == "bfloat16" and capability(str(target.arch)) < 80:
            raise Unsupported(f"it multiplies bfloat16 from sm_80 on, and the target's arch is {target.arch}")

    def atom(self, kernel: Kernel) -> Layout:
        return layout.BOUNCE[kernel.options.lanes]

    def arrange(self, kernel: Kernel, target: Any) -> Arrangement:
        kernel.body = bounce.scale_in_fragments(kernel, kernel.body)
        arrangement = super().arrange(kernel, target)
        for copy, tile in bounce.insert_bounces(kernel).items():
            pieces, _ = arrangement.layout(tile).cut(PIECE)
            arrangement.storage[copy] = Fragments(pieces.compact(), ACCUMULATOR)
        return arrangement


def _fragment_index(piece: Buffer) -> tuple[Expr, Expr]:
    """The array of fragments that holds a piece, and its index there."""
    return piece.data, call(FRAGMENT, piece[0, 0])


def _fragment(piece: Buffer) -> tuple[Expr, ...]:
    """The leading arguments of TVM's WMMA builtins."""
    fragments, index = _fragment_index(piece)
    return fragments, 16, 16, 16, index


def scope_of(side: Side) -> str:
    return f"wmma.matrix_{side.name}"


def _order(side: Side) -> str:
    return "col_major" if side.is_transposed else "row_major"


def load_fragment(side: Side, target: Buffer, source: Buffer, pitch: Expr) -> Code:
    pointer, order = tirx.address_of(source[0, 0]), _order(side)
    if side.dtype == "bfloat16" and source.scope() != "global":
        return _load_bfloat16(target, side.name, order.removesuffix("_major"), pointer, pitch)
    return tirx.tvm_load_matrix_sync(*_fragment(target), pointer, pitch, order)


def fill_fragment(c: Buffer, value: Expr) -> Code:
    return tirx.tvm_fill_fragment(*_fragment(c), value)


def store_fragment(c: Buffer, pointer: Expr, pitch: Expr) -> Code:
    return tirx.tvm_store_matrix_sync(*_fragment(c), pointer, pitch, "row_major")


def _load(side: Side, pieces: Layout, shared: Shared) -> tuple[Storage, str]:
    dtype, scope = side.dtype, scope_of(side)
    name = f"wmma_load_{side.name}_{dtype}_{_order(side)}_pitch{shared.pitch}"
    code = partial(load_fragment, side, pitch=shared.pitch)
    return Fragments(pieces, scope), copy_intrinsic(
        name, (PIECE, dtype, scope), (PIECE, dtype, shared.scope), code
    )


def _load_bfloat16(target: Buffer, side: str, order: str, pointer: Expr, pitch: Expr) -> Code:
    """NVRTC gives these loads a generic address, and ptxas then reads word by word, with no ldmatrix."""
    name = f"tt_load_{side}_{order}"
    instruction = f"wmma.load.{side}.sync.aligned.{order}.m16n16k16.shared.bf16"
    source = (
        f"template <class F> __forceinline__ __device__ void {name}(F* f, int n, void* p, int pitch) "
        "{ unsigned* r = (unsigned*)f[n].x; "
        f'asm volatile("{instruction} {{%0, %1, %2, %3}}, [%4], %5;" '
        ': "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) '
        ': "l"(__cvta_generic_to_shared(p)), "r"(pitch) : "memory"); }\n'
    )
    # TVM learns the fragment's shape and order from its own load, which never runs.
    false = ir.builder.cuda.func_call("tt_false", source_code=OPAQUE_FALSE, return_type="bool")
    never = ir.when(false, tirx.tvm_load_matrix_sync(*_fragment(target), pointer, pitch, f"{order}_major"))
    return never, ir.builder.cuda.func_call(
        name, *_fragment_index(target), pointer, pitch, source_code=source
    )


def multiply(c: Buffer, a: Buffer, b: Buffer) -> Code:
    return tirx.tvm_mma_sync(*(part for piece in (c, a, b, c) for part in _fragment_index(piece)))


def _schedule_product(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    product = product_of(args, 16, 16, 16)
    name = product.intrinsic("wmma_sync", (ACCUMULATOR, "wmma.matrix_a", "wmma.matrix_b"), multiply)
    return schedule_product(sch, block, args, arrangement, _pieces(arrangement, args.c), product, _load, name)


def _pieces(arrangement: Arrangement, tile: Buffer) -> Layout:
    storage = arrangement.storage[tile.name]
    assert isinstance(storage, Fragments)
    return storage.layout


def _schedule_constant(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    if not isinstance(arrangement.storage[args.tile.name], Fragments):
        return False
    dtype = ir.dtype_of(args.tile)
    value = ir.cast(dtype, args.value.args[0])
    name = intrinsic(
        f"wmma_fill_{dtype}_{value.value}",
        {"c": (PIECE, dtype, ACCUMULATOR)},
        lambda c: load_block(c, lambda i, j: args.value),
        lambda c: fill_fragment(c, value),
    )
    tensorize_pieces(sch, block, _pieces(arrangement, args.tile), PIECE, name)
    return True


def _through_slice(dtype: str, write: Callable[[Buffer], Code], read: Callable[[Buffer], Code]) -> Code:
    """Pass a 16x16 piece through shared memory. The slice belongs to one warp, so no other need wait."""
    slice_ = ir.buffer("slice", (16 * SLICE_PITCH,), dtype, "shared.dyn")
    return (
        view(slice_, call(WARP_WORKSPACE, 64 * SLICE_PITCH)),
        write(slice_),
        sync_warp(),
        read(slice_),
        sync_warp(),
    )


def _matrix(slice_: Buffer) -> tuple[Expr, int]:
    return tirx.address_of(slice_[0]), SLICE_PITCH


def _style(lanes: Layout) -> str:
    return next(name for name, atom in layout.BOUNCE.items() if atom == lanes)


def _schedule_scale(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    """The factors, repeated along each row, become a fragment that serves all the pieces of those rows."""
    count = shape_of(args.c)[1] // 16 // _pieces(arrangement, args.c).warps_across
    bands, _ = _pieces(arrangement, args.c).cut((1, count))
    _, rows = arrangement.layout(args.factors.name).cut(PIECE[:1])
    # Of the layouts that deal out rows alike, the last has the fewest bank conflicts.
    *_, lanes = (atom for atom in layout.BOUNCE.values() if atom.rows() == rows)

    def code(c: Buffer, factors: Buffer) -> Code:
        def repeat(slice_: Buffer, i: Expr, j: Expr) -> Code:
            run = ir.buffer("factors", (4,), "float32", data_alignment=16)
            copies = ir.unrolled(4, lambda e: ir.assign(run[e], factors[i]))
            return tirx.AllocBuffer(run), copies, move(slice_[i * SLICE_PITCH + j], run[0], 4)

        scale = _through_slice(
            "float32",
            lambda slice_: lanes.each_run(1, 4, partial(repeat, slice_)),
            lambda slice_: ir.builder.cuda.func_call(
                "tt_scale_sums", *_fragment_index(c), count, *_matrix(slice_), source_code=SCALE_SUMS
            ),
        )
        # An online softmax's factors are 1 unless a maximum has moved, which it does less and less often.
        changes = reduce(tirx.Or, (tirx.NE(factors[i], ir.cast("float32", 1)) for (i,) in rows.positions()))
        return ir.when(ir.builder.cuda.any_sync(ir.u32(0xFFFFFFFF), changes) != 0, scale)

    band = (16, 16 * count)
    pieces = {"c": (band, "float32", ACCUMULATOR), "factors": (PIECE[:1], "float32", "local")}
    name = intrinsic(f"wmma_scale_{count}_{_style(lanes)}", pieces, bounce.scale_block, code)
    tensorize_pieces(sch, block, bands, band, name)
    return True


def _schedule_bounce(sch: Any, block: Any, args: Arguments, arrangement: Arrangement) -> bool:
    inward = isinstance(arrangement.storage[args.target.name], Fragments)
    fragments, registers = (args.target, args.source) if inward else (args.source, args.target)
    dtype = ir.dtype_of(fragments)
    _, lanes = arrangement.layout(registers.name).cut(PIECE)

    def bounce_in(target: Buffer, source: Buffer) -> Code:
        return _through_slice(
            dtype,
            lambda slice_: lanes.each_run(
                1, 4, lambda i, j: move(slice_[i * SLICE_PITCH + j], source[i, j], 4)
            ),
            lambda slice_: [
                # TVM learns the fragment's shape from the fill, which NVRTC then drops.
                fill_fragment(target, ir.cast(dtype, 0)),
                ir.builder.cuda.func_call(
                    "tt_load_sums", *_fragment_index(target), *_matrix(slice_), source_code=LOAD_SUMS
                ),
            ],
        )

    def bounce_out(target: Buffer, source: Buffer) -> Code:
        return _through_slice(
            dtype,
            lambda slice_: store_fragment(source, *_matrix(slice_)),
            lambda slice_: lanes.each_run(
                1, 4, lambda i, j: move(target[i, j], slice_[i * SLICE_PITCH + j], 4)
            ),
        )

    held, own = (PIECE, dtype, ACCUMULATOR), (PIECE, dtype, "local")
    if inward:
        name = copy_intrinsic(f"wmma_bounce_in_{dtype}_{_style(lanes)}", held, own, bounce_in)
    else:
        name = copy_intrinsic(f"wmma_bounce_out_{dtype}_{_style(lanes)}", own, held, bounce_out)
    tensorize_pieces(sch, block, _pieces(arrangement, fragments), PIECE, name)
    return True


SCHEDULE("wmma").set(primitives.PRODUCT, _schedule_product)
SCHEDULE("wmma").set(bounce.BOUNCE, _schedule_bounce)
SCHEDULE("wmma").set(bounce.SCALE_ROWS, _schedule_scale)
for _op in bounce.LOADS:
    SCHEDULE("wmma").set(_op, _schedule_constant)
