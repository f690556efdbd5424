"""Linear layers and convolutions, with the bias, activation, gate and residual that follow them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .activations import epilogue_of
from .graph import Graph
from .nodes import (
    are_floats,
    arguments,
    has_order,
    is_contiguous,
    is_same_shape,
    is_symbolic,
    name_of,
    only_user,
    other_operand,
    suits_products,
    value_of,
)

_STAGES = ("bias", "epilogue", "gate", "residual")
"""What a kernel can apply to its sums, in order."""


class _Product(NamedTuple):
    name: str
    """That of our op."""
    add_operands: Callable[[], list[Any]]
    """Adds the op's first arguments to the graph."""
    bias: Any
    options: dict[str, Any]


def fuse_product(graph: Graph, node: Node) -> None:
    product = _dense(graph, node) or _quantized(node) or _convolution(graph, node)
    if product is None or not graph.can_fuse(node):
        return
    steps, views = [node], []
    stages: dict[str, Any] = {}
    free = list(_STAGES if product.bias is None else _STAGES[1:])
    while (user := only_user(steps[-1])) and graph.can_fuse(node, user):
        if value_of(node).ndim == 2 and product.name != "conv" and _regroups_rows(user, steps[-1]):
            views.append(user)
        elif found := _next_stage(product, free, user, steps[-1]):
            stage, argument = found
            stages[stage] = argument
            free = free[free.index(stage) + 1 :]
        else:
            break
        steps.append(user)

    with graph.before(steps[-1]):
        for stage, operand in stages.items():
            if views and stage != "epilogue" and value_of(operand).ndim > 1:
                stages[stage] = graph.call("reshape", operand, -1, int(value_of(node).shape[-1]))
        if product.bias is not None:
            stages["bias"] = graph.cast(product.bias, value_of(node).dtype)
        options = product.options | stages | {"varying": _varying_size(product, node)}
        result = graph.kernel(product.name, steps[-1], *product.add_operands(), **options)
        if product.name == "conv":  # Ours follows the input's layout, and PyTorch's also the weight's.
            result = graph.call("contiguous", result, memory_format=_memory_format(node))
        for view in views:
            result = graph.call(view.target, result, *view.args[1:], **view.kwargs)
        graph.replace(steps[-1], result, steps)


def _memory_format(node: Node) -> Any:
    if is_contiguous(node):
        return torch.contiguous_format
    return torch.channels_last if value_of(node).ndim == 4 and has_order(node, (0, 2, 3, 1)) else None


def _varying_size(product: _Product, node: Node) -> str | None:
    shape = value_of(node).shape
    if product.name != "conv":
        return "m" if is_symbolic(*shape[:-1]) else None
    if is_symbolic(shape[-1]):
        return "n"
    return "batch" if is_symbolic(*shape) else None


def _next_stage(product: _Product, free: list[str], user: Node, x: Node) -> tuple[str, Any] | None:
    """The first of the `free` stages that does to x what `user` does, and its argument."""
    if not are_floats(user) or value_of(user).dtype != value_of(x).dtype:
        return None
    is_training, epilogue = value_of(user).requires_grad, epilogue_of(user)
    # The gradient of any other activation would take the product again.
    found: dict[str, Any] = {"epilogue": epilogue if epilogue == "relu" or not is_training else None}
    if product.name != "conv" and is_contiguous(user):
        found["bias"] = _operand(user, "add", x)
        if not is_training:  # The custom ops have neither.
            found |= {"gate": _operand(user, "mul", x), "residual": found["bias"]}
    return next(((stage, found[stage]) for stage in free if found.get(stage)), None)


def _operand(user: Node, name: str, x: Node) -> Any:
    """What `user` adds to x or multiplies it by, if that is like x or like one of its rows."""
    other = other_operand(user, name, x)
    if not are_floats(other, x) or value_of(other).dtype != value_of(x).dtype:
        return None
    own, full = value_of(other).shape, value_of(x).shape
    return other if is_same_shape(own, full) or is_same_shape(own, full[-1:]) else None


def _regroups_rows(user: Node, x: Node) -> bool:
    """As a layer does that flattened its input for `addmm`."""
    if name_of(user) not in ("view", "reshape") or user.args[:1] != (x,) or not are_floats(user):
        return False
    old, new = value_of(x), value_of(user)
    return (
        old.dtype == new.dtype
        and not is_symbolic(old.shape[-1])
        and is_same_shape(old.shape[-1:], new.shape[-1:])
    )


def _can_take(node: Node, x: Any, weight: Any, bias: Any) -> bool:
    given = [x, weight] if bias is None else [x, weight, bias]
    return are_floats(node, *given) and suits_products(node)


def _dense(graph: Graph, node: Node) -> _Product | None:
    bias = None
    if found := arguments(node, "linear", "input", "weight", bias=None):
        x, weight, bias = found
    elif found := arguments(node, "addmm", "input", "mat1", "mat2"):
        bias, x, weight = found
    elif found := arguments(node, "matmul", "input", "other"):
        x, weight = found
    else:
        return None
    if not _can_take(node, x, weight, bias) or value_of(weight).ndim != 2 or not is_contiguous(node):
        return None

    def add_operands() -> list[Any]:
        a, b = (graph.cast(each, value_of(node).dtype) for each in (x, weight))
        return [a, graph.call("t", b) if name_of(node) == "linear" else b]

    return _Product("matmul", add_operands, bias, {})


def _quantized(node: Node) -> _Product | None:
    """The custom op, as the layers of `quantize_linears` call it."""
    required = "a", "b", "scales", "group", "bias", "epilogue", "precision", "out_dtype", "depth"
    found = arguments(node, "quantized_matmul", *required, engine=None)
    if found is None:
        return None
    x, packed, scales, group, bias, epilogue, precision, out_dtype, depth, engine = found
    if epilogue or out_dtype or not are_floats(node, x, scales):
        return None
    if bias is not None and value_of(bias).dtype != value_of(node).dtype:
        return None
    options = {"group": group, "precision": precision, "depth": depth, "engine": engine}
    return _Product("quantized_matmul", lambda: [x, packed, scales], bias, options)


def _convolution(graph: Graph, node: Node) -> _Product | None:
    defaults = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    found = arguments(node, ("conv1d", "conv2d"), "input", "weight", bias=None, **defaults)
    if found is None:
        return None
    x, weight, bias, *options = found
    if not _can_take(node, x, weight, bias) or value_of(node).device.type != "cpu":
        return None
    if _memory_format(node) is None:
        return None
    # Each new height or width would compile a kernel.
    if name_of(node) == "conv2d" and is_symbolic(*value_of(x).shape[-2:]):
        return None

    def add_operands() -> list[Any]:
        return [graph.cast(each, value_of(node).dtype) for each in (x, weight)]

    # A graph's lists would keep an array call from recognising its last call.
    steps = [tuple(each) if isinstance(each, list) else each for each in options]
    return _Product("conv", add_operands, bias, dict(zip(defaults, steps, strict=True)))
