"""Write a kernel's primitives out as TensorIR blocks."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr, Stmt
from tvm_tile.kernel.read_bounds import guard_lets, guard_primitive
from tvm_tile.kernel.tree import OP, Assign, Kernel, Loop, Primitive, to_code, walk
from tvm_tile.kernel.verifier import read_product
from tvm_tile.ops import arguments
from tvm_tile.tile.keys import EXPAND, STEP, TRUSTED

GRID = "tt.grid"
"""The annotation of a kernel's outermost loop. Its value names the kernel's block."""
PRODUCT_FIELDS = "tt.product"
"""The annotation of a product's block: the names of its tiles, and which it transposes."""


def expand(kernel: Kernel, name: str, host_loops: set[Expr]) -> tuple[Stmt, dict[str, Expr]]:
    """A kernel's loops and blocks, and the call behind each primitive's block, by that block's name.

    `host_loops` are the variables of the loops around the kernel.
    """
    calls: dict[str, Expr] = {}
    loops = [node for node in walk(kernel.body) if isinstance(node, Loop)]
    ranges = {var: _any_value(var) for var in host_loops}
    ranges |= {
        axis: _range(axis, 0, extent) for axis, extent in zip(kernel.axes, kernel.extents, strict=True)
    }
    ranges |= {loop.var: _range(loop.var, loop.start, loop.count) for loop in loops}

    def write(node: Assign | Primitive) -> Stmt:
        # A kernel that is not trusted has all its reads guarded already.
        stmt = guard_lets(kernel, node.stmt) if kernel.options.trusted else node.stmt
        if isinstance(node, Assign):
            return stmt
        op = stmt.value.op
        label = f"{name}.{len(calls)}.{op.name.split('.')[-1]}"
        calls[label] = node.stmt.value
        meaning = EXPAND.get(op)
        assert meaning is not None
        nest = meaning(arguments(stmt.value))
        if not (TRUSTED.get(op) or kernel.options.trusted):
            nest = guard_primitive(kernel, node.stmt.value, nest)
        return _wrap(nest, label, op, ranges)

    body = ir.seq([tirx.AllocBuffer(each) for each in kernel.scalars], to_code(kernel.body, write))
    tiles = [tile.buffer for tile in kernel.tiles.values()]
    reads, writes = _regions(body, {*tiles, *kernel.scalars})
    block = s_tir.SBlock([], reads, writes, name, body, alloc_buffers=tiles)
    return kernel.in_grid(s_tir.SBlockRealize([], True, block), {GRID: name}), calls


def _any_value(var: Expr) -> Any:
    return tvm.ir.Range(tirx.max_value(ir.dtype_of(var)))


def _range(var: Expr, start: Expr, count: Expr) -> Any:
    """A loop's range if it is constant. Some of TVM's schedule steps overflow on any other."""
    first, length = ir.constant(start), ir.constant(count)
    if first is None or length is None or length < 1:
        return _any_value(var)
    return tvm.ir.Range.from_min_extent(first, length)


def _regions(body: Stmt, private: set[Any]) -> tuple[list[Any], list[Any]]:
    read = dict.fromkeys(load.source for load in ir.collect(body, ir.Load))
    written = dict.fromkeys(store.buffer for store in ir.collect(body, tirx.BufferStore))
    return [ir.whole(b) for b in read if b not in private], [ir.whole(b) for b in written if b not in private]


def _wrap(nest: Stmt, label: str, op: Any, ranges: dict[Expr, Any]) -> Stmt:
    """Put a step in a block of its own, so that scheduling it moves nothing else."""
    outer = [var for var in dict.fromkeys(ir.collect(nest, ir.Var)) if var in ranges]
    inner = [ir.Var("v" + var.name, var.ty) for var in outer]
    domains = [ranges[var] for var in outer]
    axes = [
        tirx.IterVar(domain, var, tirx.IterVar.Opaque) for domain, var in zip(domains, inner, strict=True)
    ]
    annotations: dict[str, Any] = {OP: op.name}
    if STEP.get(op) == "product":  # Its block will not outlast scheduling.
        annotations[PRODUCT_FIELDS] = read_product(op, nest)
    nest = ir.substitute(nest, dict(zip(outer, inner, strict=True)))
    block = s_tir.SBlock(axes, *_regions(nest, set()), label, nest, annotations=annotations)
    return s_tir.SBlockRealize(outer, True, block)
