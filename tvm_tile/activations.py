"""Find GELU and SiLU in a graph's formulas of one tensor, whichever framework the graph is from.

They have too many spellings to list, so a formula is evaluated and compared. It may hold only smooth
functions, so that agreeing at many points means agreeing between them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_erf = np.vectorize(math.erf)
_SMOOTH: dict[str | None, Callable[..., Any]] = {
    **{"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide},
    **{"power": np.power, "negative": np.negative, "square": np.square, "exp": np.exp, "tanh": np.tanh},
    "erf": _erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_X = np.concatenate([np.linspace(-8, 8, 101), [-1e4, -100, -20, 20, 100, 1e4]])
_KNOWN = {
    "gelu": _X * (1 + _erf(_X / math.sqrt(2))) / 2,
    "gelu_tanh": _X * (1 + np.tanh(math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3))) / 2,
    "silu": _X * (1 + np.tanh(_X / 2)) / 2,
}
_MOST_STEPS = 12


class Step(NamedTuple):
    """What a node of a graph computes."""

    function: str | None
    arguments: Sequence[Any]
    """Nodes, and numbers."""


class Activation(NamedTuple):
    name: str
    nodes: list[Any]
    """Those that were evaluated to find it. The last is its result."""


def activations_of(
    x: Any, users: Callable[[Any], Iterable[Any]], step: Callable[[Any], Step | None], tolerance: float
) -> Iterator[Activation]:
    """Those of the node `x`. The `tolerance` is for the rounding of their constants."""
    values, waiting = {x: _X}, list(users(x))
    while waiting and len(values) <= _MOST_STEPS:
        node = waiting.pop(0)
        if node in values or (result := _evaluate(step(node), values)) is None:
            continue
        values[node] = result
        waiting += users(node)
        errors = {name: np.max(abs(result - known) / (1 + abs(known))) for name, known in _KNOWN.items()}
        closest = min(errors, key=errors.__getitem__)
        if errors[closest] <= tolerance:
            yield Activation(closest, list(values)[1:])


def _evaluate(step: Step | None, values: dict[Any, Any]) -> Any:
    if step is None or step.function not in _SMOOTH:
        return None
    inputs = [each if isinstance(each, int | float) else values.get(each) for each in step.arguments]
    if any(each is None for each in inputs):
        return None
    with np.errstate(all="ignore"):
        return _SMOOTH[step.function](*inputs)
