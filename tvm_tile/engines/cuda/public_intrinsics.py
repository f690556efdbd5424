"""The WMMA and mma.sync engines' instructions, as `TensorIntrin`s for a schedule that TVM itself lowers.

The engines' definitions name a thread, a fragment or a register by ops that only tile kernels resolve. Here
those become what TVM knows: `threadIdx.x`, an offset into a fragment buffer, and "warp" memory.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any, Literal

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines.engine import Unsupported
from tvm_tile.engines.instructions import FRAGMENT, THREAD, WORD, thread
from tvm_tile.engines.intrinsics import Product, block_function
from tvm_tile.engines.layout import MMA, Layout
from tvm_tile.ir import Buffer, Code, Expr, Stmt
from tvm_tile.tile.blocks import load_block, product_block
from tvm_tile.tile.primitives import accumulator_dtype
from tvm_tile.toolchain.archs import WARP_SIZE

from . import mma, wmma
from .fragments import Side, sides_of

Order = Literal["nn", "nt", "tn", "tt"]
IndexMap = Callable[..., tuple[Expr, ...]]
_SHARED = ("shared", "shared.dyn")
_ALIGNMENTS = {"wmma": 32, "mma": 16}
"""The bytes to which a matrix in memory must be aligned."""


@dataclass(frozen=True)
class Fragment:
    """How a warp holds its pieces of one matrix."""

    scope: str
    """For `cache_read` or `cache_write`."""
    shape: tuple[int, int]
    """Of one piece, with its axes in the matrix's order."""
    index_map: IndexMap
    """For `transform_layout`. WMMA's changes nothing."""


@dataclass(frozen=True)
class Intrinsics:
    """The names of five intrinsics, each for a whole warp on `threadIdx.x`, and their fragments."""

    fill: str
    """`c = 0`."""
    load_a: str
    load_b: str
    multiply: str
    """`c += a @ b`."""
    store: str
    shape: tuple[int, int, int]
    """The m, n and k of `multiply`."""
    a: Fragment
    b: Fragment
    c: Fragment


def wmma_intrinsics(
    dtype: str, layout: Order = "nn", *, load_scope: str = "shared", store_scope: str = "global"
) -> Intrinsics:
    """Register WMMA intrinsics for operands of `dtype`, which are summed in float32 or int32.

    `layout` has a letter for each operand: "t" if it is transposed, so that "nt" is `a @ b.T`.
    """
    _check_choice("dtype", dtype, wmma.Wmma.dtypes)
    _check_choice("load_scope", load_scope, (*_SHARED, "global"))
    product = _product(dtype, layout, depth=16)
    sums = product.dtypes[0]
    a, b = (_Piece(side.name, side.piece, dtype, wmma.scope_of(side)) for side in sides_of(product))

    def load(side: Side, target: Buffer, source: Buffer) -> Code:
        return wmma.load_fragment(side, target, source, source.strides[0])

    def store(target: Buffer, c: Buffer) -> Code:
        return wmma.store_fragment(c, tirx.address_of(target[0, 0]), target.strides[0])

    return _register_all(
        "wmma",
        product,
        (_Piece("c", wmma.PIECE, sums, wmma.ACCUMULATOR), a, b),
        load_scope,
        store_scope,
        fill=lambda c: wmma.fill_fragment(c, ir.cast(sums, 0)),
        load=load,
        multiply=wmma.multiply,
        store=store,
    )


def mma_intrinsics(
    dtype: str, layout: Order = "nn", *, load_scope: str = "shared", store_scope: str = "global"
) -> Intrinsics:
    """Register `ldmatrix` and `mma.sync` intrinsics. The arguments are those of `wmma_intrinsics`.

    float32 operands are rounded to TF32.
    """
    _check_choice("dtype", dtype, mma.Mma.dtypes)
    _check_choice("load_scope", load_scope, _SHARED)
    product = _product(dtype, layout, mma.instruction_depth(dtype))
    if layout != "nt" and dtype not in mma.Mma.transposes:
        raise Unsupported(f"ldmatrix transposes only 16-bit types, so {dtype} needs layout='nt'")
    a, b = (
        _Piece(side.name, side.piece, dtype, "warp", mma.operand_layout(side)) for side in sides_of(product)
    )
    return _register_all(
        "mma",
        product,
        (_Piece("c", MMA.shape, product.dtypes[0], "warp", MMA), a, b),
        load_scope,
        store_scope,
        fill=lambda c: MMA.each(lambda i, j: ir.assign(c[i, j], 0)),
        load=mma.load_operand,
        multiply=partial(mma.multiply, product),
        store=lambda target, c: MMA.each(lambda i, j: ir.assign(target[i, j], c[i, j])),
    )


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _product(dtype: str, layout: Order, depth: int) -> Product:
    _check_choice("layout", layout, ("nn", "nt", "tn", "tt"))
    dtypes = accumulator_dtype(dtype), dtype, dtype
    return Product(16, 16, depth, dtypes, transpose_a=layout[0] == "t", transpose_b=layout[1] == "t")


@dataclass(frozen=True)
class _Piece:
    """One of an intrinsic's buffers. One with a layout is a row of registers for each lane of the warp."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scope: str
    layout: Layout | None = None
    alignment: int = 16

    def parameter(self, is_strided: bool) -> Buffer:
        if self.layout:
            shape = WARP_SIZE, self.layout.registers
            return ir.buffer(self.name, shape, self.dtype, self.scope, offset_factor=1)
        strides = [ir.Var(f"{self.name}_pitch", "int32"), 1] if is_strided else None
        aligned = {"data_alignment": self.alignment, "offset_factor": 16 // ir.itemsize(self.dtype)}
        return ir.buffer(self.name, self.shape, self.dtype, self.scope, strides=strides, **aligned)

    def fragment(self) -> Fragment:
        rows, columns = self.shape

        def index_map(*indices: Expr) -> tuple[Expr, ...]:
            if self.layout is None:
                return indices
            *batch, i, j = indices
            return *batch, i // rows, j // columns, *self.layout.holder(i % rows, j % columns)

        return Fragment(self.scope, (rows, columns), index_map)


def _register_all(
    kind: str,
    product: Product,
    fragments: tuple[_Piece, _Piece, _Piece],
    load_scope: str,
    store_scope: str,
    **code: Callable[..., Code],
) -> Intrinsics:
    _check_choice("store_scope", store_scope, ("global", *_SHARED))
    c, a, b = fragments

    def copy(target: Buffer, source: Buffer) -> Stmt:
        return load_block(target, lambda i, j: source[i, j])

    def zero(target: Buffer) -> Stmt:
        return load_block(target, lambda i, j: ir.cast(c.dtype, 0))

    def load(side: Side, piece: _Piece) -> str:
        source = _Piece("source", piece.shape, piece.dtype, load_scope, alignment=_ALIGNMENTS[kind])
        order = "t" if side.is_transposed else "n"
        name = f"tt_{kind}_load_{side.name}_{piece.dtype}_{order}_{load_scope}"
        return _register(name, [piece, source], copy, partial(code["load"], side))

    left, right = sides_of(product)
    target = _Piece("target", c.shape, c.dtype, store_scope, alignment=_ALIGNMENTS[kind])
    add_product = partial(product_block, transpose_a=product.transpose_a, transpose_b=product.transpose_b)
    return Intrinsics(
        fill=_register(f"tt_{kind}_fill_{c.dtype}", [c], zero, code["fill"]),
        load_a=load(left, a),
        load_b=load(right, b),
        multiply=_register(product.name(f"tt_{kind}_sync"), [c, a, b], add_product, code["multiply"]),
        store=_register(f"tt_{kind}_store_{c.dtype}_{store_scope}", [target, c], copy, code["store"]),
        shape=(product.m, product.n, product.k),
        a=a.fragment(),
        b=b.fragment(),
        c=c.fragment(),
    )


def _register(
    name: str, pieces: list[_Piece], meaning: Callable[..., Stmt], code: Callable[..., Code]
) -> str:
    if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
        s_tir.TensorIntrin.register(name, _function(pieces, meaning), _function(pieces, meaning, code))
    return name


def _function(
    pieces: list[_Piece], meaning: Callable[..., Stmt], code: Callable[..., Code] | None = None
) -> Any:
    """An intrinsic's description, or with `code` its implementation."""
    parameters = [piece.parameter(is_strided=code is not None) for piece in pieces]
    # The engines index registers as a matrix.
    matrices, in_warp = [], {}
    for piece, parameter in zip(pieces, parameters, strict=True):
        matrices.append(ir.buffer(piece.name, piece.shape, piece.dtype) if piece.layout else parameter)
        if piece.layout:
            in_warp[matrices[-1]] = parameter, piece.layout
    description = _by_holder(meaning(*matrices), in_warp)
    if code is None:
        return block_function(parameters, description, description)
    body = ir.seq(code(*matrices))
    leaf = ir.collect(description, s_tir.SBlock)[0]
    read, written = ({each.source for each in side} for side in (leaf.reads, leaf.writes))
    for matrix, (parameter, layout) in in_warp.items():
        body = _in_registers(body, matrix, parameter, layout, parameter in read, parameter in written)
    body = ir.replace_calls(body, FRAGMENT, lambda call: _fragment_index(call.args[0].source))
    body = ir.replace_calls(body, tvm.ir.Op.get("tirx.address_of"), partial(_access_pointer, written))
    return block_function(parameters, description, _for_each_lane(body))


def _by_holder(description: Stmt, in_warp: Mapping[Buffer, tuple[Buffer, Layout]]) -> Stmt:
    """`description` as `transform_layout` leaves it: a register's indices are its lane and its number."""

    def element(old: Expr) -> Expr:
        if old.source not in in_warp:
            return old
        parameter, layout = in_warp[old.source]
        return parameter[layout.holder(*old.indices)]

    def region(old: Any) -> Any:
        new = element(old.source[tuple(each.min for each in old.region)])
        return tirx.BufferRegion(
            new.source, [tvm.ir.Range.from_min_extent(index, 1) for index in new.indices]
        )

    return ir.rewrite(ir.rewrite_accesses(description, element), tvm.ir.TensorRegion, region)


def _in_registers(
    body: Stmt, matrix: Buffer, parameter: Buffer, layout: Layout, is_read: bool, is_written: bool
) -> Stmt:
    """`body` on the running lane's row of `parameter`. Its words are copies: warp memory has no views."""
    dtype = ir.dtype_of(matrix)
    per_word = 4 // ir.itemsize(dtype)
    words = ir.buffer(f"{matrix.name}_words", (layout.registers // per_word,), "uint32")

    def word(call: Expr) -> Expr:
        (old,) = call.args
        return (
            words[ir.simplify(layout.register(*old.indices) // per_word)]
            if old.source.same_as(matrix)
            else call
        )

    def element(old: Expr) -> Expr:
        return (
            parameter[thread(), ir.simplify(layout.register(*old.indices))]
            if old.source.same_as(matrix)
            else old
        )

    body = ir.rewrite_accesses(ir.replace_calls(body, WORD, word), element)
    if not ir.mentions(body, words):
        return body
    before: list[Code] = [tirx.AllocBuffer(words)]
    after: list[Code] = []
    # Element by element, since TVM would retype warp memory that is read in vectors, and then fail on it.
    bits = 32 // per_word
    for n in range(layout.registers // per_word):
        held = {bits * e: parameter[thread(), n * per_word + e] for e in range(per_word)}
        if is_read:
            parts = (ir.u32(tirx.reinterpret(f"uint{bits}", each)) << shift for shift, each in held.items())
            before.append(ir.assign(words[n], reduce(or_, parts)))
        if is_written:
            for shift, each in held.items():
                part = ir.cast(f"uint{bits}", words[n] >> shift)
                after.append(ir.assign(each, tirx.reinterpret(dtype, part)))
    return ir.seq(before, body, after)


def _fragment_index(piece: Buffer) -> Expr:
    """TVM declares a buffer of WMMA fragments as an array of its pieces, row by row."""
    (rows, columns), pitch = wmma.PIECE, piece.strides[0]
    return piece.elem_offset // pitch // rows * (pitch // columns) + piece.elem_offset % pitch // columns


def _access_pointer(written: set[Buffer], address: Expr) -> Expr:
    """Given only an address, TVM would miss the access, and leave out its barrier."""
    (element,) = address.args
    row, column = element.indices
    access = "w" if element.source in written else "r"
    return element.source.access_ptr(access, offset=row * element.source.strides[0] + column)


def _for_each_lane(body: Stmt) -> Stmt:
    lane = ir.Var("lane", "int32")
    axis = tirx.IterVar(tvm.ir.Range(WARP_SIZE), lane, tirx.IterVar.ThreadIndex, "threadIdx.x")
    return tirx.AttrStmt(axis, "thread_extent", WARP_SIZE, ir.replace_calls(body, THREAD, lambda _: lane))
