"""Read a scheduled kernel's blocks back as a tree of typed steps."""

from dataclasses import replace
from functools import partial

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines import Engine
from tvm_tile.engines.instructions import thread
from tvm_tile.engines.intrinsics import THREAD_STRIDE
from tvm_tile.ir import Expr, Stmt
from tvm_tile.kernel.reading import read_body
from tvm_tile.kernel.steps import ProductStep, TensorizedStep
from tvm_tile.kernel.tree import OP, Kernel, Node, Primitive, Step, map_nodes
from tvm_tile.kernel.verifier import read_step
from tvm_tile.tile.integers import define_integers
from tvm_tile.tile.keys import TRUSTED

from .engine_rules import TENSORIZED
from .expand import PRODUCT_FIELDS


def read_steps(kernel: Kernel, engine: Engine, nest: Stmt) -> Kernel:
    """`kernel` with the grid, the scalars and the steps of its scheduled loops."""
    grid = []
    while isinstance(nest, tirx.For):
        grid.append(nest)
        nest = nest.body
    code = ir.statements(nest.block.body)
    kernel = replace(
        kernel,
        axes=[loop.loop_var for loop in grid],
        extents=[loop.extent for loop in grid],
        scalars=[stmt.buffer for stmt in code if isinstance(stmt, tirx.AllocBuffer)],
    )

    def typed(node: Node) -> Node:
        return _step(kernel, engine, node.stmt) if isinstance(node, Primitive) else node

    kernel.body = map_nodes(read_body(kernel, code), typed)
    return kernel


def _step(kernel: Kernel, engine: Engine, realize: Stmt) -> Step:
    block = realize.block
    if TENSORIZED not in block.annotations:
        op = tvm.ir.Op.get(str(block.annotations[OP]))
        holds = partial(engine.holds, kernel)
        step = read_step(op, _open_block(realize), kernel, engine.name, engine.reads_anywhere, holds)
        return step if TRUSTED.get(op) else step.rewritten(define_integers)
    reads = tuple(kernel.tiles_in([region.source for region in block.reads]))
    writes = tuple(kernel.tiles_in([region.source for region in block.writes]))
    code = ir.rewrite(ir.rewrite(realize, s_tir.SBlockRealize, _open_block), tirx.For, _bind_threads)
    if PRODUCT_FIELDS not in block.annotations:
        return TensorizedStep(code=code, reads=reads, writes=writes)
    fields = block.annotations[PRODUCT_FIELDS]
    renamed = {kernel.tiles[name].buffer.name: name for name in reads}  # `set_scope` renames a tile.
    return ProductStep(
        code=code,
        reads=reads,
        writes=writes,
        accumulator=renamed[fields["accumulator"]],
        left=renamed[fields["left"]],
        right=renamed[fields["right"]],
        transpose_a=bool(fields["transpose_a"]),
        transpose_b=bool(fields["transpose_b"]),
    )


def _open_block(realize: Stmt) -> Stmt:
    block = realize.block
    matches = {match.buffer: match.source for match in block.match_buffers}

    def shift(element: Expr) -> Expr:
        source = matches.get(element.source)
        if source is None:
            return element
        return source.source[
            tuple(span.min + i for span, i in zip(source.region, element.indices, strict=True))
        ]

    body = block.body
    if matches:
        body = ir.substitute(
            ir.rewrite_accesses(body, shift), {piece: of.source for piece, of in matches.items()}
        )
    values = {axis.var: value for axis, value in zip(block.iter_vars, realize.iter_values, strict=True)}
    return ir.substitute(body, values)


def _bind_threads(loop: Stmt) -> Stmt:
    if THREAD_STRIDE not in loop.annotations:
        return loop
    return ir.substitute(
        loop.body, {loop.loop_var: thread() // int(loop.annotations[THREAD_STRIDE]) % loop.extent}
    )
