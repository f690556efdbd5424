"""Put PyTorch's own GELU and SiLU where a graph spells them out, so that a product can take them in."""

from typing import Any

from torch.fx import Node
from torch.nn import functional

from tvm_tile.activations import Step, activations_of

from .graph import Graph
from .nodes import are_floats, arguments, constant, is_in_place, name_of, value_of

_FULL_NAMES: dict[str | None, str] = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "pow": "power",
    "neg": "negative",
}
_CALLS: dict[str, tuple[Any, dict[str, str]]] = {
    "gelu": (functional.gelu, {}),
    "gelu_tanh": (functional.gelu, {"approximate": "tanh"}),
    "silu": (functional.silu, {}),
}


def name_activation(graph: Graph, x: Node) -> None:
    if len(x.users) < 2 or not are_floats(x):
        return
    # A constant that is rounded to eight digits is the same to float32, but not to float64.
    tolerance = 1e-14 if value_of(x).itemsize == 8 else 5e-8
    for name, nodes in activations_of(x, lambda node: node.users, _step, tolerance):
        if graph.can_fuse(*nodes):
            function, options = _CALLS[name]
            with graph.before(nodes[-1]):
                graph.replace(nodes[-1], graph.call(function, x, **options))
            return


def _step(node: Node) -> Step | None:
    if node.kwargs or is_in_place(node):
        return None
    # A symbolic float would need a guard, which a formula that is no activation should not get.
    given = [each if isinstance(each, Node) else constant(each) for each in node.args]
    name = name_of(node)
    return Step(_FULL_NAMES.get(name, name), given)


def epilogue_of(node: Any) -> str | None:
    """Our name for the activation that a node applies."""
    if arguments(node, ("relu", "silu"), "input", inplace=False):
        return name_of(node)
    if found := arguments(node, "gelu", "input", approximate="none"):
        return {"none": "gelu", "tanh": "gelu_tanh"}[found[1]]
    return None
