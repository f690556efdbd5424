"""The TensorIR blocks that primitives mean. The engines' intrinsics are described by the same ones."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Code, Expr, Stmt

from .parts import Part, split_offset


def shape_of(tile: Buffer) -> tuple[int, ...]:
    return tuple(int(extent) for extent in tile.shape)


def block(
    name: str,
    shape: Sequence[int],
    body: Callable[..., Code],
    reduce_last: bool = False,
    kinds: Mapping[int, int] | None = None,
) -> Stmt:
    """A nest of loops over `shape` around one block, which runs `body(i, j, ...)`.

    `kinds` has the `IterVar` type of any other axis whose positions are not independent.
    """
    counters = [ir.Var(letter, "int32") for letter in "ijk"[: len(shape)]]
    types = [(kinds or {}).get(axis, tirx.IterVar.DataPar) for axis in range(len(shape))]
    if reduce_last:
        types[-1] = tirx.IterVar.CommReduce
    axes = [
        tirx.IterVar(tvm.ir.Range(extent), ir.Var("v" + counter.name, "int32"), kind)
        for counter, extent, kind in zip(counters, shape, types, strict=True)
    ]
    own = [axis.var for axis in axes]
    inner = ir.seq(body(*own))

    def regions(elements: list[Expr]) -> list[Any]:
        found: dict[Buffer, Any] = {}
        for element in elements:
            terms = [split_offset(index)[0] for index in element.indices]
            is_point = all(isinstance(term, ir.Var) and term in set(own) for term in terms)
            is_point = is_point and all(
                ir.same(x, element) for x in elements if x.source.same_as(element.source)
            )
            point = [
                tvm.ir.Range.from_min_extent(index, ir.cast(str(index.ty), 1)) for index in element.indices
            ]
            source = element.source
            found[source] = tirx.BufferRegion(source, point) if is_point else ir.whole(source)
        return list(found.values())

    written = [store.buffer[tuple(store.indices)] for store in ir.collect(inner, tirx.BufferStore)]
    leaf = s_tir.SBlock(axes, regions(ir.collect(inner, ir.Load)), regions(written), name, inner)
    nest = s_tir.SBlockRealize(counters, True, leaf)
    for counter, extent in reversed(list(zip(counters, shape, strict=True))):
        nest = tirx.For(counter, ir.i32(0), ir.i32(extent), tirx.ForKind.SERIAL, nest)
    return nest


def load_block(tile: Buffer, value: Callable[..., Expr]) -> Stmt:
    """`tile[i, j] = value(i, j)`."""
    return block("load", shape_of(tile), lambda *at: ir.assign(tile[at], value(*at)))


def _term(c: Buffer, a: Part, b: Part, i: Expr, j: Expr, k: Expr) -> Stmt:
    dtype = ir.dtype_of(c)
    return ir.assign(c[i, j], c[i, j] + ir.cast(dtype, a.element(i, k)) * ir.cast(dtype, b.element(k, j)))


def product_step(c: Buffer, a: Buffer, b: Buffer, transpose_a: bool, transpose_b: bool, *ijk: Expr) -> Stmt:
    """One term of `c += a @ b`, multiplied and summed in the type of `c`."""
    return _term(c, Part(a, transposed=transpose_a), Part(b, transposed=transpose_b), *ijk)


def product_block(
    c: Buffer,
    a: Buffer,
    b: Buffer,
    transpose_a: bool,
    transpose_b: bool,
    a_origin: tuple[int, int] | None = None,
    b_origin: tuple[int, int] | None = None,
    depth: int | None = None,
) -> Stmt:
    """`c += a @ b`. With origins and a depth, the operands are parts of `a` and `b`."""
    left, right = Part(a, a_origin or (0, 0), transpose_a), Part(b, b_origin or (0, 0), transpose_b)
    shape = *shape_of(c), depth or left.along_tile(shape_of(a))[1]
    return block("product", shape, partial(_term, c, left, right), reduce_last=True)
