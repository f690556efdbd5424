"""Copy a view of one Tile into another, a vector at a time."""

from dataclasses import dataclass

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import MapStep, TensorizedStep
from tvm_tile.kernel.tree import Kernel, Node, map_nodes
from tvm_tile.tile.parts import Part
from tvm_tile.tile.primitives import MATRICES

from .fused_loops import each_vector, ordered
from .llvm import rolled
from .memory import Memory
from .packing import transposing


@dataclass(frozen=True, eq=False, kw_only=True)
class ViewCopy(TensorizedStep):
    """It handles its whole tiles, since their axes do not correspond."""

    source: Part
    size: tuple[int, ...]


def find_view_copies(kernel: Kernel) -> list[Node]:
    def changed(node: Node) -> Node:
        if not isinstance(node, MapStep):
            return node
        part = Part.read_by(node.value, node.position)
        if part is None or not node.reads or not part.fits(node.shape) or part.is_same(node.shape):
            return node
        if any(kernel.tiles[name].role not in MATRICES for name in (*node.reads, *node.writes)):
            return node
        return ViewCopy(code=node.stmt, reads=node.reads, writes=node.writes, source=part, size=node.shape)

    return map_nodes(kernel.body, changed)


def copy_view(memory: Memory, step: ViewCopy) -> Code:
    (source,), (target,), axis = step.reads, step.writes, memory.arrangement.axis
    lanes, counts = [memory.arrangement.lanes_in(n) for n in step.size], [ir.i32(n) for n in step.size]
    along = 1 - axis if step.source.transposed else axis  # The view's axis in which the source's vectors run.

    def read(start: Expr, line: Expr) -> tuple[Code, Expr]:
        element = step.source.element(*ordered(along, start, line))
        return None, memory.cells(source, element.indices, lanes[along])

    def write(start: Expr, line: Expr, cells: Expr) -> Code:
        return memory.write(target, ordered(axis, start, line), cells)

    def copy_line(line: Expr) -> Code:
        return each_vector(counts[axis], lanes[axis], lambda start: write(start, line, read(start, line)[1]))

    if step.source.transposed:
        return transposing(memory.arrangement.tiles[target].dtype, along, lanes, counts, read, write, False)
    return rolled(counts[1 - axis], copy_line, "line")
