"""Make `TensorIntrin`s on first use, and tensorize blocks onto them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Code, Stmt
from tvm_tile.tile.blocks import load_block, product_block

from .layout import Layout

THREAD_STRIDE = "tt.thread_stride"
"""The annotation of a loop whose iterations are threads, so many apart."""

Piece = tuple[Sequence[int], str, str]
"""The shape, dtype and scope of one of an intrinsic's buffers."""


def intrinsic(
    name: str, pieces: Mapping[str, Piece], meaning: Callable[..., Stmt], code: Callable[..., Code]
) -> str:
    """Register an intrinsic that does `meaning(*buffers)` by `code(*buffers)`. Returns its name."""
    if s_tir.TensorIntrin.get(name, allow_missing=True) is None:
        functions = []
        for body in (meaning, code):
            buffers = [ir.buffer(key, *piece, offset_factor=1) for key, piece in pieces.items()]
            functions.append(block_function(buffers, meaning(*buffers), body(*buffers)))
        s_tir.TensorIntrin.register(name, *functions, override=True)
    return name


def block_function(buffers: Sequence[Buffer], meaning: Stmt, body: Code) -> Any:
    """A function whose one block runs `body`, and reads and writes the buffers that `meaning` does."""
    leaf = ir.collect(meaning, s_tir.SBlock)[0]
    reads, writes = ([ir.whole(each.source) for each in side] for side in (leaf.reads, leaf.writes))
    root = s_tir.SBlock([], reads, writes, "root", ir.seq(body))
    return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)


def copy_intrinsic(name: str, target: Piece, source: Piece, code: Callable[..., Code]) -> str:
    pieces = {"target": target, "source": source}
    return intrinsic(name, pieces, lambda to, from_: load_block(to, lambda i, j: from_[i, j]), code)


@dataclass(frozen=True)
class Product:
    """One instruction's share of `c += a @ b`."""

    m: int
    n: int
    k: int
    dtypes: tuple[str, str, str]
    """Of c, a and b."""
    transpose_a: bool
    transpose_b: bool

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        a = (self.k, self.m) if self.transpose_a else (self.m, self.k)
        return (self.m, self.n), a, (self.n, self.k) if self.transpose_b else (self.k, self.n)

    def name(self, prefix: str) -> str:
        dtypes = "_".join(dict.fromkeys(self.dtypes[1:]))
        order = "".join("t" if each else "n" for each in (self.transpose_a, self.transpose_b))
        return f"{prefix}_{self.m}x{self.n}x{self.k}_{dtypes}_{order}"

    def intrinsic(self, prefix: str, scopes: Sequence[str], code: Callable[..., Code]) -> str:
        name = self.name(prefix)
        pieces = dict(zip("cab", zip(self.shapes, self.dtypes, scopes, strict=True), strict=True))
        return intrinsic(
            name, pieces, lambda c, a, b: product_block(c, a, b, self.transpose_a, self.transpose_b), code
        )


def split_by(sch: Any, loop: Any, layout: Layout, axis: int, size: int) -> tuple[list[Any], list[Any], Any]:
    """Split a loop into pieces of `size` that `layout` deals out: (thread loops, unrolled loops, piece)."""
    digits = layout.axes[axis]
    *outer, piece = sch.split(loop, [*(digit.extent for digit in digits), size] if digits else [1, size])
    threads: list[Any] = []
    held = [] if digits else outer
    for each, digit in zip(outer, digits, strict=False):
        if digit.in_threads:
            sch.annotate(each, THREAD_STRIDE, digit.stride)
        (threads if digit.in_threads else held).append(each)
    for each in held:
        sch.unroll(each)
    return threads, held, piece


def tensorize_pieces(sch: Any, block: Any, pieces: Layout, shape: Sequence[int], name: str) -> None:
    """Tensorize a two-dimensional block piece by piece."""
    rows, columns = (
        split_by(sch, loop, pieces, axis, shape[axis]) for axis, loop in enumerate(sch.get_loops(block)[-2:])
    )
    sch.reorder(*rows[0], *columns[0], *rows[1], *columns[1], rows[2], columns[2])
    sch.tensorize(rows[2], name)


@dataclass(frozen=True)
class ProductLoops:
    """The loops of a product that has been split into instructions."""

    depth: Any
    """Its iterations each take one piece of the depth."""
    column: Any
    """The innermost loop in which the right operand's piece stays the same."""
    piece: Any


def split_product(
    sch: Any, block: Any, pieces: Layout, product: Product, unroll_depth: bool = True
) -> ProductLoops:
    """Order a product's loops as warps, depth, columns, rows, instruction."""
    i, j, k = sch.get_loops(block)[-3:]
    rows, columns = split_by(sch, i, pieces, 0, product.m), split_by(sch, j, pieces, 1, product.n)
    depth, k = sch.split(k, [None, product.k])
    if unroll_depth:
        sch.unroll(depth)
    sch.reorder(*rows[0], *columns[0], depth, *columns[1], *rows[1], rows[2], columns[2], k)
    return ProductLoops(depth, [depth, *columns[1]][-1], rows[2])
