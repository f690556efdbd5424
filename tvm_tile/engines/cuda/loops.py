"""A pipelined loop's iterations, with its interior apart from its edges."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import THREAD, ptx, thread
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    ProductStep,
    steps_in,
)
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node, walk
from tvm_tile.tile.primitives import EDGE


def unhoisted(code: Code, threads: int) -> Code:
    """`code` with a thread index of its own. Addresses hoisted from a loop hold registers throughout."""
    declaration, index = ir.variable("thread", ir.u32(thread()))
    bounded = tirx.min(index, ir.u32(threads - 1)) if threads & (threads - 1) else index % ir.u32(threads)
    own = ir.replace_calls(ir.seq(code), THREAD, lambda _: ir.i32(bounded))
    return declaration, ptx("mov.b32", index, index), own


def iterate(
    loop: Loop,
    nodes: list[Node],
    skipped: int,
    body: Callable[[Expr, list[Node]], Code],
    at_edges: Callable[[Code], Code] = ir.seq,
) -> Code:
    """`body(index, nodes)` for each iteration but the first `skipped`. `loop.var` is `loop.start + index`.

    If `nodes` branch on `tt.edge`, the interior gets a loop of its own, which has no branch.
    """

    def at(index: Expr, nodes: list[Node]) -> Code:
        return ir.substitute(ir.seq(body(index, nodes)), {loop.var: loop.start + index})

    edge = next((node for node in nodes if isinstance(node, Branch) and _splits(loop, node)), None)
    set_count, count = ir.variable("count", loop.count)
    if edge is None:
        return set_count, ir.rolled(count - skipped, lambda n: at(n + skipped, nodes), "step")
    inside, outside = (
        [each for node in nodes for each in (side if node is edge else [node])]
        for side in (edge.otherwise, edge.body)
    )
    set_step, index = ir.variable("step", skipped)
    start, stop = (bound - loop.start for bound in edge.condition.args[1:])
    set_run, run = ir.variable(
        "run", tirx.Select(index < start, 0, tirx.max(tirx.min(stop, count) - index, 0))
    )
    interior = (
        set_run,
        ir.rolled(run, lambda n: at(index + n, inside), "inner"),
        ir.assign(index, index + run),
    )
    border = ir.when(index < count, at_edges(at(index, outside))), ir.assign(index, index + 1)
    return set_count, set_step, tirx.While(index < count, ir.seq(interior, border))


def _splits(loop: Loop, branch: Branch) -> bool:
    if not (ir.is_call(branch.condition, EDGE) and branch.condition.args[0].same_as(loop.var)):
        return False
    changing = [node.stmt.buffer for node in walk(loop.body) if isinstance(node, Assign)]
    uses_operands = any(
        isinstance(step, CopyStep | ProductStep)
        or any(load.source.scope() == "shared.dyn" for load in ir.collect(step.stmt, ir.Load))
        for step in steps_in([branch])
    )
    return not uses_operands and not ir.mentions(list(branch.condition.args[1:]), loop.var, *changing)
