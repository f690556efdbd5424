"""The TensorIR blocks that primitives mean. The engines' intrinsics are described by the same ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Code, Expr, Stmt


def shape_of(tile: Buffer) -> tuple[int, ...]:
    return tuple(int(extent) for extent in tile.shape)


def block(name: str, shape: Sequence[int], body: Callable[..., Code], reduce_last: bool = False) -> Stmt:
    """A nest of loops over `shape` around one block, which runs `body(i, j, ...)`."""
    counters = [ir.Var(letter, "int32") for letter in "ijk"[: len(shape)]]
    kinds = [tirx.IterVar.DataPar] * len(shape)
    if reduce_last:
        kinds[-1] = tirx.IterVar.CommReduce
    axes = [
        tirx.IterVar(tvm.ir.Range(extent), ir.Var("v" + counter.name, "int32"), kind)
        for counter, extent, kind in zip(counters, shape, kinds, strict=True)
    ]
    own = [axis.var for axis in axes]
    inner = ir.seq(body(*own))

    def regions(elements: list[Expr]) -> list[Any]:
        found: dict[Buffer, Any] = {}
        for element in elements:
            is_point = all(isinstance(index, ir.Var) and index in set(own) for index in element.indices)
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


def product_step(c: Buffer, a: Buffer, b: Buffer, transpose_a: bool, transpose_b: bool, *ijk: Expr) -> Stmt:
    """One term of `c += a @ b`, multiplied and summed in the type of `c`."""
    (i, j, k), dtype = ijk, ir.dtype_of(c)
    left = ir.cast(dtype, a[k, i] if transpose_a else a[i, k])
    right = ir.cast(dtype, b[j, k] if transpose_b else b[k, j])
    return ir.assign(c[i, j], c[i, j] + left * right)


def product_block(c: Buffer, a: Buffer, b: Buffer, transpose_a: bool, transpose_b: bool) -> Stmt:
    """`c += a @ b`."""
    step = partial(product_step, c, a, b, transpose_a, transpose_b)
    depth = shape_of(a)[0 if transpose_a else 1]
    return block("product", (*shape_of(c), depth), step, reduce_last=True)
