"""Rotary position embeddings, as `x * cos + rotate_half(x) * sin`."""

from typing import Any

from torch.fx import Node

from tvm_tile.schedules.attention.plan import USUAL_DIM

from .graph import Graph
from .nodes import are_floats, arguments, constant, heads_order, is_axis, is_equal, operands, value_of


def fuse_rotary(graph: Graph, node: Node) -> None:
    if not are_floats(node) or value_of(node).ndim != 4 or value_of(node).requires_grad:
        return
    for straight, turned in operands(node, "add"):
        for x, cos in operands(straight, "mul"):
            for halves, sin in operands(turned, "mul"):
                steps = [node, straight, turned, halves]
                if _are_tables(x, cos, sin) and _swaps_halves(halves, x, steps) and graph.can_fuse(*steps):
                    if order := heads_order(node):
                        with graph.before(node):
                            graph.replace(node, graph.kernel("rotary", node, x, cos, sin, order))
                    return


def _are_tables(x: Any, cos: Any, sin: Any) -> bool:
    """Whether `cos` and `sin` have an entry for each of x's positions and dims, which its heads share."""
    if not are_floats(x, cos, sin) or value_of(x).ndim != 4:
        return False
    *_, length, dim = shape = value_of(x).shape
    for table in value_of(cos), value_of(sin):
        own = (1, 1, 1, 1, *table.shape)[-4:]
        is_shared = (is_equal(own[0], 1) or is_equal(own[0], shape[0])) and is_equal(own[1], 1)
        if not (table.dtype == value_of(x).dtype and is_shared and is_equal(own[2], length)):
            return False
        if not is_equal(own[3], dim):
            return False
    return True


def _swaps_halves(node: Any, x: Node, steps: list[Node]) -> bool:
    """Whether it is `cat((-x[..., half:], x[..., :half]), -1)`. Adds the nodes that it reads to `steps`."""
    found = arguments(node, "cat", "tensors", dim=0)
    if found is None or len(found[0]) != 2 or not is_axis(found[1], -1, node):
        return False
    negated, first = found[0]
    (second,) = arguments(negated, "neg", "input") or [None]
    bounds = [_bounds(each, x) for each in (first, second)]
    if None in bounds:
        return False
    steps += [negated, first, second]
    size = value_of(x).shape[-1]
    dim = constant(size, size)
    if dim is None or dim % 2 or dim > USUAL_DIM:
        return False
    (start, stop), (other_start, other_stop) = bounds
    return (
        start is None
        and other_stop is None
        and constant(stop, size) == constant(other_start, size) == dim / 2
    )


def _bounds(node: Any, x: Node) -> Any:
    """`start` and `stop`, from `x[..., start:stop]`."""
    match arguments(node, "getitem", "input", "index"):
        case [source, (dots, slice(start=start, stop=stop, step=None))] if source is x and dots is Ellipsis:
            return start, stop
    return None
