"""Find the softmax behind attention's weights, and what the graph makes of rows with no key."""

import math
from typing import Literal

from tvm_tile.ir import Expr

from .dataflow import Graph
from .score_changes import keeps_rows
from .tensors import is_known, is_same_shape, number_of, shape_of

EmptyRows = Literal["zeros", "nan"]


def softmax_of(graph: Graph, weights: Expr) -> tuple[Expr | None, EmptyRows]:
    """The softmax that the weights are, if nothing else needs them, and what rows with no key give."""
    empty_rows: EmptyRows = "nan"
    readers = 1
    while is_known(weights) and not graph.escapes(weights) and len(graph.all_users(weights)) == readers:
        if graph.op_of(weights) == "nn.softmax":
            is_last = graph.values[weights].attrs.axis in (-1, weights.ty.ndim - 1)
            return weights if is_last else None, empty_rows
        if keeps_rows(graph, weights):
            weights, readers = graph.values[weights].args[0], 1
        elif guarded := _guarded(graph, weights):
            (weights, readers), empty_rows = guarded, "zeros"
        else:
            break
    return None, empty_rows


def _guarded(graph: Graph, var: Expr) -> tuple[Expr, int] | None:
    """The weights that `var` zeroes in rows with no key, as exporters do, and their count of uses."""
    if graph.op_of(var) != "where":
        return None
    condition, zeros, weights = graph.values[var].args
    if (
        not is_known(weights)
        or not is_same_shape(shape_of(weights), shape_of(var))
        or _filling(graph, zeros) != 0
    ):
        return None
    if any(map(weights.same_as, graph.arguments(condition, "isnan"))):
        return weights, 2
    scores = graph.arguments(weights, "nn.softmax")
    return (weights, 1) if scores and _finds_empty_rows(graph, condition, scores[0]) else None


def _finds_empty_rows(graph: Graph, condition: Expr, scores: Expr) -> bool:
    """Whether it is `not any(not (scores == -inf))`, where importers write `any` as a maximum."""

    def before(var: Expr | None, name: str) -> Expr | None:
        while var is not None and graph.op_of(var) == "astype":
            var = graph.values[var].args[0]
        return var if var is not None and graph.op_of(var) == name else None

    def argument(var: Expr | None) -> Expr | None:
        return None if var is None else graph.values[var].args[0]

    largest = before(argument(before(condition, "logical_not")), "max")
    comparison = before(argument(before(argument(largest), "logical_not")), "equal")
    if comparison is None:
        return False
    attrs, (compared, bound) = graph.values[largest].attrs, graph.values[comparison].args
    is_by_row = attrs.keepdims and list(attrs.axis or ()) in ([-1], [scores.ty.ndim - 1])
    return bool(is_by_row and compared.same_as(scores) and number_of(bound) == -math.inf)


def _filling(graph: Graph, tensor: Expr) -> float | None:
    """The number that all of a tensor's elements are."""
    name = graph.op_of(tensor)
    if name == "zeros":
        return 0
    if name == "full":
        return number_of(graph.values[tensor].args[1])
    return number_of(graph.view(tensor).source) if is_known(tensor) else None
