"""Steps that vectors cannot serve. They run element by element, as they are written."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.printing import printf_arguments
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.steps import PrintStep, ScanStep, TensorizedStep
from tvm_tile.kernel.tree import Kernel, Node, Step, map_nodes
from tvm_tile.tile import merging
from tvm_tile.tile.primitives import READ_ONLY

from . import llvm
from .atomics import store_or_merge
from .memory import Memory
from .vector.vectorizer import Vectorizer


def unvectorize(memory: Memory, kernel: Kernel, nodes: list[Node]) -> list[Node]:
    """`nodes`, with plain loops for each step that prints, or reads a tile away from its own position."""

    def is_at_hand(step: Step, load: Expr) -> bool:
        tile = kernel.tiles[load.source.name]
        return tile.role not in READ_ONLY and step.reads_own(tile, load)

    def changed(node: Node) -> Node:
        if not isinstance(node, Step) or isinstance(node, ScanStep) or not node.shape:
            return node
        if isinstance(node, PrintStep):
            template, values = printf_arguments(kernel, node)
            return _as_loops(node, ir.when(node.where, llvm.printf(template, values)))
        reads = [each for each in ir.collect(node.stmt, ir.Load) if memory.tile_name(each.source)]
        return node if all(is_at_hand(node, each) for each in reads) else _as_loops(node, node.stmt)

    return map_nodes(nodes, changed)


def _as_loops(step: Step, nest: Stmt) -> TensorizedStep:
    for var, extent in reversed(list(zip(step.position, step.shape, strict=True))):
        nest = tirx.For(var, ir.i32(0), ir.i32(extent), tirx.ForKind.SERIAL, nest)
    return TensorizedStep(code=nest, reads=step.reads, writes=step.writes)


def element_by_element(memory: Memory, code: Code) -> Code:
    return [_statement(memory, stmt) for stmt in ir.statements(code)]


def _statement(memory: Memory, stmt: Stmt) -> Code:
    out = Vectorizer(memory)
    if isinstance(stmt, tirx.For):
        body = ir.seq(element_by_element(memory, stmt.body))
        bounds = out.value(stmt.min), out.value(stmt.extent)
        stmt = tirx.For(stmt.loop_var, *bounds, tirx.ForKind.SERIAL, body, step=stmt.step)
    elif isinstance(stmt, tirx.IfThenElse):
        branches = (element_by_element(memory, each) for each in (stmt.then_case, stmt.else_case))
        stmt = ir.when(out.value(stmt.condition), *branches)
    elif llvm.is_printf(stmt):
        _, template, *values = stmt.value.args
        stmt = llvm.printf(template.value, [out.value(each) for each in values])
    elif isinstance(stmt, tirx.Bind):
        stmt = tirx.Bind(stmt.var, ir.cast(ir.dtype_of(stmt.var), out.value(stmt.value)))
    elif isinstance(stmt, tirx.BufferStore):
        indices = tuple(map(out.value, stmt.indices))
        if name := memory.tile_name(stmt.buffer):
            stmt = ir.assign(memory.cells(name, indices, 1), out.value(stmt.value))
        elif stmt.buffer.scope() == "global":
            value, combine = merging.split(stmt.value)
            stmt = store_or_merge(out, stmt.buffer[tuple(stmt.indices)], out.stored(value), combine)
        else:
            stmt = ir.assign(memory.scalars.get(stmt.buffer, stmt.buffer)[indices], out.value(stmt.value))
    return out.code, stmt
