"""RMS norms and layer norms along the last axis, called by name or spelled out."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .graph import Graph
from .nodes import (
    are_floats,
    arguments,
    constant,
    is_axis,
    is_cast,
    is_contiguous,
    is_same_shape,
    only_user,
    operands,
    other_operand,
    value_of,
)


class _Norm(NamedTuple):
    name: str
    x: Node
    eps: Any
    steps: list[Node]
    """The nodes that it stands for."""


def fuse_named_norm(graph: Graph, node: Node) -> None:
    parameters = "input", "normalized_shape"
    if found := arguments(node, "layer_norm", *parameters, weight=None, bias=None, eps=1e-5):
        name, (x, shape, *affine, eps) = "layer_norm", found
    elif found := arguments(node, "rms_norm", *parameters, weight=None, eps=None):
        name, (x, shape, *affine, eps) = "rms_norm", found
    else:
        return
    given = [x, *filter(None, affine)]
    if not (are_floats(node, *given) and is_contiguous(node) and len(value_of(shape)) == 1):
        return
    dtype = value_of(node).dtype
    # Autocast may widen them. PyTorch also takes weights that are wider than x, which we would round.
    if any(torch.promote_types(value_of(each).dtype, dtype) != dtype for each in given):
        return
    if eps is None and dtype.itemsize > 2:
        eps = torch.finfo(dtype).eps
    if _is_eps(eps):
        with graph.before(node):
            inputs = [graph.cast(each, dtype) for each in (x, *affine)]
            graph.replace(node, graph.kernel(name, node, *inputs, eps=constant(eps)))


def fuse_spelled_norm(graph: Graph, node: Node) -> None:
    """`node` is the step that divides by the deviation."""
    norm = _normalisation(node)
    if norm is None or not _is_eps(norm.eps):
        return
    last, steps, is_training = node, [*norm.steps, node], value_of(node).requires_grad
    user = only_user(last)
    if is_cast(user) and value_of(user).dtype == value_of(norm.x).dtype and not is_training:
        last = user
        steps.append(last)
    affine = {}
    for role, name in ("weight", "mul"), ("bias", "add"):
        vector = other_operand(only_user(last), name, last)
        if _is_vector_for(vector, last) and (role == "weight" or norm.name == "layer_norm"):
            affine[role], last = vector, only_user(last)
            steps.append(last)
    if not (is_contiguous(last) and graph.can_fuse(*steps)):
        return
    with graph.before(last):
        x = graph.cast(norm.x, value_of(last).dtype)
        # We keep x for the backward pass. The formula did not, so the model may go on to change it.
        if x is norm.x and value_of(last).requires_grad:
            x = graph.call("clone", x)
        graph.replace(last, graph.kernel(norm.name, last, x, **affine, eps=constant(norm.eps)), steps)


def _is_eps(eps: Any) -> bool:
    number = constant(eps)
    return number is not None and 0 <= number < math.inf


def _is_vector_for(vector: Any, x: Node) -> bool:
    if not are_floats(vector, x) or value_of(vector).dtype != value_of(x).dtype:
        return False
    return is_same_shape(value_of(vector).shape, value_of(x).shape[-1:])


def _normalisation(node: Node) -> _Norm | None:
    """`top * rsqrt(variance + eps)`, or `top / sqrt(variance + eps)`."""
    for name, root, power in ("mul", "rsqrt", -0.5), ("div", "sqrt", 0.5):
        for top, factor in operands(node, name):
            total = _base(factor, root, power)
            for variance, eps in operands(total, "add"):
                steps = [factor, total, variance]
                if are_floats(node, top, variance) and (found := _normalised(top, variance, steps)):
                    return _Norm(*found, eps, steps)
    return None


def _normalised(top: Node, variance: Node, steps: list[Node]) -> tuple[str, Node] | None:
    """The kind of norm and its input. Like those below, it adds the nodes that it reads to `steps`."""
    top = _unwidened(top, steps)
    centred = _centred(top, steps)
    if found := arguments(variance, "var", "input", "dim", unbiased=True, keepdim=False, correction=1):
        x, axis, unbiased, keepdim, correction = found
        is_biased = unbiased is False or correction == 0
        if is_biased and keepdim is True and is_axis(axis, -1, x) and _unwidened(x, steps) is centred:
            return "layer_norm", centred
        return None
    square = _averaged(variance)
    base = _base(square, "square", 2) or next((a for a, b in operands(square, "mul") if a is b), None)
    if not are_floats(base):
        return None
    steps.append(square)
    base = _unwidened(base, steps)
    if centred is not None and _centred(base, steps) is centred:
        return "layer_norm", centred
    return ("rms_norm", top) if base is top else None


def _centred(node: Node, steps: list[Node]) -> Any:
    """`x`, from `x - x.mean(-1, keepdim=True)`."""
    for x, mean in operands(node, "sub"):
        averaged = _averaged(mean)
        if are_floats(x, averaged) and _unwidened(x, steps) is _unwidened(averaged, steps):
            steps += [node, mean]
            return _unwidened(x, steps)
    return None


def _unwidened(node: Node, steps: list[Node]) -> Node:
    if is_cast(node) and value_of(node).itemsize > value_of(node.args[0]).itemsize:
        steps.append(node)
        return _unwidened(node.args[0], steps)
    return node


def _averaged(node: Any) -> Any:
    found = arguments(node, "mean", "input", "dim", "keepdim")
    return found[0] if found and found[2] is True and is_axis(found[1], -1, found[0]) else None


def _base(node: Any, name: str, power: float) -> Any:
    """`x`, from `x ** power` or from the function of that name."""
    if found := arguments(node, name, "input"):
        return found[0]
    found = arguments(node, "pow", "input", "exponent")
    return found[0] if found and found[1] == power else None
