"""What the pipeline skeletons share: the walk over a kernel's tree, and its grid."""

from collections.abc import Callable
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import THREAD
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.steps import works
from tvm_tile.kernel.tree import STAGES, Assign, Branch, Kernel, Loop, Node, walk
from tvm_tile.tile.primitives import EDGE

from .assertions import with_assertions
from .cuda.allocation import Memory
from .cuda.arithmetic import spell_out
from .cuda.device_functions import mark
from .lets import in_threads


def control(node: Node, inner: Callable[[list[Node]], Code]) -> Code:
    """A scalar's assignment, a loop or a branch, with `inner` making the code for what it holds."""
    if isinstance(node, Loop):
        annotations = {key: value for key, value in node.annotations.items() if key != STAGES}
        body = ir.seq(inner(node.body))
        return tirx.For(node.var, node.start, node.count, tirx.ForKind.SERIAL, body, None, annotations)
    if isinstance(node, Branch):
        return ir.when(node.condition, inner(node.body), inner(node.otherwise))
    assert isinstance(node, Assign)
    return node.stmt


def iterate(loop: Loop, nodes: list[Node], skipped: int, body: Callable[[Expr, list[Node]], Code]) -> Code:
    """`body(step, nodes)` for each iteration but the first `skipped`. `loop.var` is `loop.start + step`.

    If `nodes` branch on `tt.edge`, the interior gets a loop of its own, which has no branch.
    """

    def at(step: Expr, nodes: list[Node]) -> Code:
        return ir.substitute(ir.seq(body(step, nodes)), {loop.var: loop.start + step})

    edge = next((node for node in nodes if isinstance(node, Branch) and _splits(loop, node)), None)
    set_count, count = ir.variable("count", loop.count)
    if edge is None:
        return set_count, ir.rolled(count - skipped, lambda n: at(n + skipped, nodes), "step")
    inside, outside = (
        [each for node in nodes for each in (side if node is edge else [node])]
        for side in (edge.otherwise, edge.body)
    )
    set_step, step = ir.variable("step", skipped)
    start, stop = (bound - loop.start for bound in edge.condition.args[1:])
    set_run, run = ir.variable("run", tirx.Select(step < start, 0, tirx.max(tirx.min(stop, count) - step, 0)))
    interior = set_run, ir.rolled(run, lambda n: at(step + n, inside), "inner"), ir.assign(step, step + run)
    border = ir.when(step < count, at(step, outside)), ir.assign(step, step + 1)
    return set_count, set_step, tirx.While(step < count, ir.seq(interior, border))


def _splits(loop: Loop, branch: Branch) -> bool:
    if not (ir.is_call(branch.condition, EDGE) and branch.condition.args[0].same_as(loop.var)):
        return False
    changing = [node.stmt.buffer for node in walk(loop.body) if isinstance(node, Assign)]
    uses_operands = any(
        work.kind in ("copy", "product")
        or any(load.source.scope() == "shared.dyn" for load in ir.collect(work.stmt, ir.Load))
        for work in works([branch])
    )
    return not uses_operands and not ir.mentions(list(branch.condition.args[1:]), loop.var, *changing)


def block_count(kernel: Kernel) -> Expr:
    return prod(kernel.extents)


def at_block(kernel: Kernel, index: Expr, body: Code) -> Code:
    """`body` for the grid's `index`th iteration."""
    code, values = [], {}
    rest = ir.u32(index)  # Unsigned division is the cheaper.
    for n, (axis, extent) in reversed(list(enumerate(zip(kernel.axes, kernel.extents, strict=True)))):
        if ir.constant(extent) == 1:
            values[axis] = ir.i32(0)
            continue
        is_slowest = all(ir.constant(each) == 1 for each in kernel.extents[:n])
        declaration, values[axis] = ir.variable(
            ir.identifier(axis.name), ir.i32(rest if is_slowest else tirx.truncmod(rest, ir.u32(extent)))
        )
        code.append(declaration)
        rest = tirx.truncdiv(rest, ir.u32(extent))
    return code, ir.substitute(ir.seq(body), values)


def cuda_kernel(memory: Memory, block: Expr, blocks: Expr, threads: int, body: Code) -> Stmt:
    """Wrap a kernel's body in its launch sizes. `block` is the variable for blockIdx.x."""
    thread, body = ir.Var("thread", "int32"), memory.in_bytes(with_assertions(in_threads(ir.seq(body))))
    cluster = memory.arrangement.cluster
    in_cluster = thread + block % cluster * threads if cluster > 1 else thread
    code = memory.arrays.flatten(
        ir.replace_calls(ir.seq(memory.declarations(), body), THREAD, lambda _: in_cluster)
    )
    stmt = spell_out(ir.seq(mark(), code))
    # Without this bound, ptxas spills a little to fit more blocks on an SM, and ignores setmaxnreg.
    stmt = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", ir.i32(1), stmt)
    if memory.shared_bytes:
        stmt = tirx.AttrStmt(0, "tirx.dyn_smem_bytes", ir.i32(memory.shared_bytes), stmt)
    extents = [(thread, "threadIdx.x", threads), (block, "blockIdx.x", blocks)]
    if memory.clustered or cluster > 1:
        extents.append((ir.Var("rank", "int32"), "clusterCtaIdx.x", max(2, cluster)))
    for var, tag, extent in extents:
        stmt = tirx.AttrStmt(
            tirx.IterVar(None, var, tirx.IterVar.ThreadIndex, tag), "thread_extent", ir.i32(extent), stmt
        )
    return stmt
