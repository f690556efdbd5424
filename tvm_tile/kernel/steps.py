"""Open a scheduled kernel's blocks into plain statements on tiles."""

from dataclasses import dataclass, replace
from typing import Literal

from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import thread
from tvm_tile.engines.intrinsics import THREAD_STRIDE
from tvm_tile.ir import Expr, Stmt
from tvm_tile.lowering.schedule import TENSORIZED
from tvm_tile.tile.integers import define_integers
from tvm_tile.tile.primitives import FILLED, PRODUCT, READ_ONLY, REDUCE_ROWS, STORE

from .tree import OP, Branch, Kernel, Loop, Node, Step, steps


@dataclass(frozen=True)
class Work(Step):
    """A step after scheduling. Unless it is tensorized, `stmt` handles the one element at `position`."""

    kind: Literal["product", "tensorized", "copy", "map", "store", "reduce", "own sums", "total sums"]
    """A copy fills an operand from outside the kernel's tiles. A map computes any other tile.

    The sums are the two halves of a reduction that is finished only after its loop."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    position: tuple[Expr, ...] = ()
    shape: tuple[int, ...] = ()

    def at(self, node: Expr, *position: Expr) -> Expr:
        """A part of `stmt`, for another element."""
        return ir.substitute(node, dict(zip(self.position, map(ir.i32, position), strict=True)))


def works(nodes: list[Node]) -> list[Work]:
    return [step for step in steps(nodes) if isinstance(step, Work)]


def touched(*nodes: Node) -> set[str]:
    """The tiles that any step under these nodes reads or writes."""
    return {name for work in works(list(nodes)) for name in (*work.reads, *work.writes)}


def is_kind(node: Node, kind: str) -> bool:
    return isinstance(node, Work) and node.kind == kind


def is_zero_fill(node: Node) -> bool:
    if not isinstance(node, Work) or node.kind != "map":
        return False
    return ir.is_call(node.stmt.value, FILLED) and ir.is_zero(node.stmt.value.args[0])


def open_body(kernel: Kernel, nodes: list[Node]) -> list[Node]:
    def opened(node: Node) -> Node:
        if isinstance(node, Step):
            return _open_step(kernel, node.stmt)
        if isinstance(node, Loop | Branch):
            node = replace(node, body=open_body(kernel, node.body))
        return (
            replace(node, otherwise=open_body(kernel, node.otherwise)) if isinstance(node, Branch) else node
        )

    return [opened(node) for node in nodes]


def _open_step(kernel: Kernel, realize: Stmt) -> Work:
    block, op = realize.block, realize.block.annotations[OP]
    reads, writes = (
        tuple(kernel.tiles_in([each.source for each in side])) for side in (block.reads, block.writes)
    )
    stmt = ir.rewrite(ir.rewrite(realize, s_tir.SBlockRealize, _open_block), tirx.For, _bind_threads)
    if TENSORIZED in block.annotations:
        return Work(stmt, "product" if op == PRODUCT.name else "tensorized", reads, writes)
    stmt = stmt if op.startswith("tt.") else define_integers(stmt)
    position, shape = [], []
    while isinstance(stmt, tirx.For):
        position.append(stmt.loop_var)
        shape.append(int(stmt.extent))
        stmt = stmt.body
    if op == REDUCE_ROWS.name:
        return Work(stmt, "reduce", reads, writes, tuple(position), tuple(shape))
    if op == STORE.name:
        return Work(stmt, "store", reads, writes, tuple(position), tuple(shape))
    is_copy = kernel.tiles[writes[0]].role in READ_ONLY and not reads
    return Work(stmt, "copy" if is_copy else "map", reads, writes, tuple(position), tuple(shape))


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
