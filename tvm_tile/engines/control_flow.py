"""What the pipelines share: the walk over a kernel's tree, and its grid."""

from collections.abc import Callable
from math import prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.tree import STAGES, Assign, Branch, Kernel, Loop, Node


def control(node: Node, inner: Callable[[list[Node]], Code]) -> Code:
    """A scalar's assignment, a loop or a branch, with `inner` making the code for what it holds."""
    if isinstance(node, Loop) and node.is_endless:
        declaration, always = ir.variable("always", 1)  # TVM refuses a constant condition.
        return declaration, tirx.While(ir.cast("bool", always != 0), ir.seq(inner(node.body)))
    if isinstance(node, Loop):
        annotations = {key: value for key, value in node.annotations.items() if key != STAGES}
        body = ir.seq(inner(node.body))
        return tirx.For(node.var, node.start, node.count, tirx.ForKind.SERIAL, body, None, annotations)
    if isinstance(node, Branch):
        return node.statement(inner(node.body), inner(node.otherwise))
    assert isinstance(node, Assign)
    return node.stmt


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
