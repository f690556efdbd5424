"""Leave a tile's first value to the product that comes next, which then writes its sums and adds nothing."""

from collections.abc import Callable

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.kernel.steps import ProductStep, is_zero_fill, touched
from tvm_tile.kernel.tree import Branch, Loop, Node, Step, with_bodies


def drop_zero_fills(
    nodes: list[Node], can_write: Callable[[ProductStep], bool], is_first: dict[Step, Expr]
) -> list[Node]:
    """`is_first` gets, for each such product, the condition under which it has to write."""
    kept: list[Node] = []
    waiting: dict[int, list[Node]] = {}
    for n, node in enumerate(nodes):
        kept += waiting.get(n, [])
        if not (isinstance(node, Step) and is_zero_fill(node)):
            kept.append(with_bodies(node, lambda body: drop_zero_fills(body, can_write, is_first)))
            continue
        (name,) = node.writes
        later = [m for m in range(n + 1, len(nodes)) if name in touched(nodes[m])]
        user = nodes[later[0]] if later else None
        step = next(each for each in user.body if name in touched(each)) if isinstance(user, Loop) else user
        if not (isinstance(step, ProductStep) and step.accumulator == name and can_write(step)):
            kept.append(node)
        elif isinstance(user, Loop):
            is_first[step] = tirx.EQ(user.var, user.start)
            waiting.setdefault(later[0], []).append(Branch(user.count <= 0, [node], []))
        else:
            is_first[step] = ir.cast("bool", True)
    return kept
