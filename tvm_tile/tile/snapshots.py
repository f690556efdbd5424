"""A window keeps the values that it was made with, whatever is assigned or stored before it is used.

It reads them into scalars of its own. Nearly always nothing changes in between, and those go again.
"""

from collections import Counter
from collections.abc import Sequence

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import call, op_attr

from . import graph
from .keys import STEP
from .primitives import STORE, pure, role_of
from .sharing import LET

SNAPSHOT = (
    pure("tt.snapshot", "A value that is kept in a scalar only in case what it reads changes.")
    .arg("value")
    .set_attr(op_attr.FLowerIntrinsic("default"), lambda call: call.args[0])
    .op()
)
WATCH = (
    pure("tt.watch", "Zero, as a snapshot of a whole array, which must not change before its use.")
    .arg("element")
    .returns("int32")
    .op()
)


def new_scalar(name: str, value: Expr) -> Expr:
    """Add a scalar that holds `value` to the function being built."""
    cell = ir.builder.alloc_buffer((1,), ir.dtype_of(value), scope="local", layout=None)
    ir.IRBuilder.name(name, cell)
    ir.builder.buffer_store(cell, value, [0])
    return cell[0]


def take(values: Sequence[Expr], with_arrays: bool) -> list[Expr]:
    """`values` with each scalar that they read, and if asked each element of an array, as it is now."""
    cells: dict[object, Expr] = {}

    def held(node: Expr) -> Expr:
        is_load = isinstance(node, ir.Load) and not role_of(node.source)
        is_whole = graph.is_choice(node) or ir.is_call(node, LET)
        if is_load and _is_cell(node.source):
            key: object = node.source
        elif with_arrays and (is_load or (is_whole and ir.array_reads(node))):
            key = graph.identity(node)  # A choice is taken whole, since it may guard its reads.
        elif isinstance(node, ir.Call) and not graph.operands(node):
            return ir.rewrite(node, ir.Load, lambda load: held(load) if _is_cell(load.source) else load)
        else:
            return graph.rebuild(node, [held(each) for each in graph.operands(node)])
        if key not in cells:
            cells[key] = new_scalar("held", call(SNAPSHOT, node))
        return cells[key]

    return [held(each) if isinstance(each, tvm.ir.Expr) else each for each in values]


def watching(index: Expr) -> Expr:
    """An index that is worked out only when it is used. A store to an array that it reads is refused."""
    for array in dict.fromkeys(load.source for load in ir.array_reads(index)):
        index += new_scalar("held", call(SNAPSHOT, call(WATCH, array[(0,) * len(array.shape)])))
    return index


def _is_cell(buffer: Buffer) -> bool:
    return bool(buffer.scope() == "local") and [ir.constant(size) for size in buffer.shape] == [1]


def drop_needless(body: Stmt) -> Stmt:
    """A kernel's body, with a scalar for a snapshot only where what it read may change before its use."""
    while True:
        stores = [each for each in ir.collect(body, tirx.BufferStore) if ir.is_call(each.value, SNAPSHOT)]
        if not stores:
            return body
        pending = {store.buffer for store in stores}
        # One snapshot may read another, which must be settled first.
        ready = {store.buffer for store in stores if not ir.mentions(store.value, *pending)}
        body = _settle(body, ready)


def _settle(body: Stmt, cells: set[Buffer]) -> Stmt:
    uses = Counter(load.source for load in ir.collect(body, ir.Load))
    dropped: dict[Buffer, Expr] = {}
    for sequence in ir.collect(body, tirx.SeqStmt):
        stmts = ir.statements(sequence)
        if not any(isinstance(stmt, tirx.BufferStore) and stmt.buffer in cells for stmt in stmts):
            continue
        reads = [Counter(load.source for load in ir.collect(stmt, ir.Load)) for stmt in stmts]
        writes = [written(stmt) for stmt in stmts]
        for n, stmt in enumerate(stmts):
            if isinstance(stmt, tirx.BufferStore) and stmt.buffer in cells:
                last = max((m for m, each in enumerate(reads) if each[stmt.buffer]), default=n)
                is_local = sum(each[stmt.buffer] for each in reads) == uses[stmt.buffer]
                is_needless = is_local and all(each.isdisjoint(reads[n]) for each in writes[n + 1 : last + 1])
                (value,) = stmt.value.args
                if ir.is_call(value, WATCH) and not is_needless:
                    raise ValueError(
                        f"{value.args[0].source.name!r} is stored to between the making and the use of a "
                        "window whose rows it gives; make the window after the store, or load it before"
                    )
                if is_needless:
                    dropped[stmt.buffer] = ir.i32(0) if ir.is_call(value, WATCH) else value

    def is_dropped(stmt: Stmt) -> bool:
        return isinstance(stmt, tirx.AllocBuffer | tirx.BufferStore) and stmt.buffer in dropped

    def plain(store: Stmt) -> Stmt:
        return ir.assign(store.buffer[0], store.value.args[0]) if store.buffer in cells else store

    body = ir.rewrite(body, tirx.SeqStmt, lambda old: ir.seq([x for x in old.seq if not is_dropped(x)]))
    return ir.rewrite(ir.rewrite(body, tirx.BufferStore, plain), ir.Load, lambda x: dropped.get(x.source, x))


def written(stmt: Stmt) -> set[Buffer]:
    """The scalars and the arrays that a statement of a kernel may change."""
    found = {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}
    for step in (each.value for each in ir.collect(stmt, tirx.Evaluate) if isinstance(each.value, ir.Call)):
        if ir.is_call(step, STORE):
            found.add(step.args[1].args[0].source)
        elif not _writes_only_tiles(step.op):
            found.update(filter(tirx.is_buffer_var, ir.collect(step, ir.Var)))
    return found


def _writes_only_tiles(op: Expr) -> bool:
    """A primitive that declares no step may have a schedule that writes whatever it is given."""
    return isinstance(op, tvm.ir.Op) and STEP.get(op) not in (None, "store")
