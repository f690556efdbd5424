"""GELU and SiLU, from formulas of one tensor.

They have too many spellings to list, so a formula is evaluated and compared. It may hold only smooth
functions, so that agreeing at many points means agreeing between them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch.fx import Node
from torch.nn import functional

from .graph import Graph
from .nodes import are_floats, arguments, constant, is_in_place, name_of, value_of

_erf = np.vectorize(math.erf)
_SMOOTH: dict[str | None, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"neg": np.negative, "square": np.square, "exp": np.exp, "tanh": np.tanh, "erf": _erf},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_X = np.concatenate([np.linspace(-8, 8, 101), [-1e4, -100, -20, 20, 100, 1e4]])
_GELU = _X * (1 + _erf(_X / math.sqrt(2))) / 2
_GELU_TANH = _X * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))) / 2
_SILU = _X * (1 + np.tanh(_X / 2)) / 2
_KNOWN: tuple[tuple[Any, Any, dict[str, str]], ...] = (
    (_GELU, functional.gelu, {}),
    (_GELU_TANH, functional.gelu, {"approximate": "tanh"}),
    (_SILU, functional.silu, {}),
)
_MOST_STEPS = 12


def name_activation(graph: Graph, x: Node) -> None:
    """Put PyTorch's function for a formula of `x`. A product may then take it as its epilogue."""
    if len(x.users) < 2 or not are_floats(x):
        return
    # A constant that is rounded to eight digits is the same to float32, but not to float64.
    tolerance = 1e-14 if value_of(x).itemsize == 8 else 5e-8
    is_close = partial(np.allclose, rtol=tolerance, atol=tolerance)
    values, waiting = {x: _X}, list(x.users)
    while waiting and len(values) <= _MOST_STEPS:
        node = waiting.pop(0)
        if node in values or (result := _evaluate(node, values)) is None:
            continue
        values[node] = result
        waiting += node.users
        for expected, function, options in _KNOWN:
            if is_close(result, expected) and graph.can_fuse(*list(values)[1:]):
                with graph.before(node):
                    graph.replace(node, graph.call(function, x, **options))
                return


def _evaluate(node: Node, values: dict[Node, Any]) -> Any:
    if name_of(node) not in _SMOOTH or node.kwargs or is_in_place(node):
        return None
    # A symbolic float would need a guard, which a formula that is no activation should not get.
    inputs = [values.get(x) if isinstance(x, Node) else constant(x) for x in node.args]
    if any(each is None for each in inputs):
        return None
    with np.errstate(all="ignore"):
        return _SMOOTH[name_of(node)](*inputs)


def epilogue_of(node: Any) -> str | None:
    """Our name for the activation that a node applies."""
    if arguments(node, ("relu", "silu"), "input", inplace=False):
        return name_of(node)
    if found := arguments(node, "gelu", "input", approximate="none"):
        return {"none": "gelu", "tanh": "gelu_tanh"}[found[1]]
    return None
