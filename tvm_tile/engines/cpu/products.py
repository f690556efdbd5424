"""Give a product's intrinsic the addresses of its tiles."""

from collections.abc import Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.steps import (
    LoadStep,
    ProductStep,
)
from tvm_tile.kernel.tree import Step

from .fused_loops import ordered
from .interior import with_interior
from .live_extents import LiveExtents
from .llvm import prefetch
from .memory import Memory
from .microkernel import LIVE, PREFETCH, READ, WRITE
from .packing import cells_of, reach_of
from .vector.vectors import lanes_of

LARGE = 2**16
"""A tile of so many cells does not stay close at hand from one product to the next."""


def emit_product(memory: Memory, live: LiveExtents, product: ProductStep, steps: Sequence[Step]) -> Code:
    streamed = [name for name in product.reads if memory.arrangement.tiles[name].streamed_lines]
    loads = [step for step in steps if isinstance(step, LoadStep) and step.writes[0] in streamed]
    reach = reach_of(memory, live, streamed[0]) if streamed else []
    return with_interior(memory, loads, reach, lambda each: _with_addresses(memory, live, product.code, each))


def _with_addresses(memory: Memory, live: LiveExtents, stmt: Stmt, loads: Sequence[LoadStep]) -> Stmt:
    """`loads` holds the step that gives the streamed operand its value, if there is one."""

    def stream(store: Stmt) -> Stmt:
        if not ir.is_call(store.value, READ):
            return store
        (position,) = store.value.args
        layout = memory.arrangement.tiles[position.source.name]
        if not layout.streamed_lines:
            return store
        start, line = ir.Var("start", "int32"), ir.Var("line", "int32")
        code, cells = cells_of(memory, loads[0], layout.axis, lanes_of(store.value), start, line)
        bound = [
            tirx.Bind(*pair) for pair in zip(ordered(layout.axis, start, line), position.indices, strict=True)
        ]
        return ir.seq(bound, code, tirx.BufferStore(store.buffer, cells, store.indices))

    def read(call: Expr) -> Expr:
        if ir.is_call(call, LIVE):
            return live.cells(call.args[0].source.name, int(call.args[1]))
        if ir.is_call(call, READ):
            return memory.cells(call.args[0].source.name, call.args[0].indices, lanes_of(call))
        return call

    def write(evaluate: Stmt) -> Stmt:
        if ir.is_call(evaluate.value, PREFETCH):
            (position,) = evaluate.value.args
            name = position.source.name
            is_far = memory.arrangement.tiles[name].in_place or memory.arrangement.tiles[name].size >= LARGE
            return ir.seq(prefetch(memory.cells(name, position.indices, 1)) if is_far else None)
        if not ir.is_call(evaluate.value, WRITE):
            return evaluate
        position, cells = evaluate.value.args
        return memory.write(position.source.name, position.indices, cells)

    stmt = ir.rewrite(ir.rewrite(stmt, tirx.BufferStore, stream), ir.Call, read)
    return ir.rewrite(stmt, tirx.Evaluate, write)
