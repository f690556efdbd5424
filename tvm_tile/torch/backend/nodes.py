"""What a node of Dynamo's graph does, however it is spelled, and what is known of its value."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
HEADS_OUTSIDE, HEADS_INSIDE = (0, 1, 2, 3), (0, 2, 1, 3)
"""Orders in memory of [batch, heads, length, dim]."""

_MODULES = (
    *("_operator", "math", "builtins", "torch", "torch._tensor", "torch.functional", "torch.nn.functional"),
    *("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"),
)
"""Where a function's name tells what it does."""
_IN_PLACE_OPERATORS = {
    f"i{name}": name
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
} | {"ilshift": "lshift", "irshift": "rshift", "setitem": "setitem"}
_KEYWORD_OPERATORS = ("and_", "or_", "not_", "is_")
_SYNONYMS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"},
    **{"mm": "matmul", "bmm": "matmul", "negative": "neg", "concat": "cat", "concatenate": "cat"},
}
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "native_batch_norm", "backward", "setattr")
"""These change tensors, and their names do not say so."""


def _spelling(node: Any) -> str | None:
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return None
    if node.target is torch.ops.tvm_tile.quantized_matmul.default:
        return "quantized_matmul"
    return node.target.__name__ if getattr(node.target, "__module__", None) in _MODULES else None


def name_of(node: Any) -> str | None:
    """One name for `a + b`, `a += b`, `a.add(b)`, `a.add_(b)` and `torch.add(a, b)`."""
    spelling = _spelling(node)
    if spelling is None:
        return None
    name = _IN_PLACE_OPERATORS.get(spelling, spelling).removesuffix("_")
    return _SYNONYMS.get(name, name)


def is_in_place(node: Node) -> bool:
    """Whether it writes to its first argument."""
    spelling = _spelling(node) or ""
    if spelling in _IN_PLACE_OPERATORS or (spelling.endswith("_") and spelling not in _KEYWORD_OPERATORS):
        return True
    return bool(spelling and _given(node).get("inplace"))


def _given(node: Node) -> dict[str, Any]:
    """The arguments whose names are known: all of a Python function's, and else the keywords."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def has_effect(node: Node) -> bool:
    """Whether it may change a tensor, or a mode such as autocast. Any unknown function may."""
    if node.op in ("placeholder", "get_attr"):
        return False
    name = name_of(node)
    if name is None or name.startswith(("_", "set_")) or name in _HIDDEN_WRITERS:
        return True
    if name in ("embedding", "embedding_bag"):
        return _given(node).get("max_norm") is not None  # It rescales the table.
    return node.kwargs.get("out") is not None or is_in_place(node)


def arguments(node: Any, name: str | Collection[str], *required: str, **defaults: Any) -> list[Any] | None:
    """The arguments of a call of `name`, in the order given. None if it is another call, or has others."""
    if name_of(node) not in ([name] if isinstance(name, str) else name):
        return None
    parameters = [*required, *defaults]
    given = defaults | dict(zip(parameters, node.args, strict=False)) | node.kwargs
    if len(node.args) > len(parameters) or given.keys() != set(parameters):
        return None
    return [given[each] for each in parameters]


def operands(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Those of a plain `a + b` or the like, in each order that means the same. None for another node."""
    found = arguments(node, name, "input", "other")
    if found is None:
        return []
    first, second = found
    return [(first, second), (second, first)] if name in ("add", "mul") else [(first, second)]


def only_user(node: Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None


def other_operand(user: Any, name: str, node: Node) -> Any:
    """`b`, if `user` is `node + b` or the like, and does not write to `b`."""
    for first, second in operands(user, name):
        if first is node and second is not node and not (is_in_place(user) and user.args[0] is second):
            return second
    return None


def value_of(node: Any) -> Any:
    """A fake tensor, a symbolic number, or a constant."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """Whether it is a dense tensor of no subclass."""
    x = value_of(node)
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def are_floats(*nodes: Any) -> bool:
    """Whether these are tensors of floats, on one device that has our kernels."""
    if not all(is_tensor(node) and value_of(node).dtype in FLOATS for node in nodes):
        return False
    device, *others = {value_of(node).device for node in nodes}
    if others or any(is_equal(size, 0) for node in nodes for size in value_of(node).shape):
        return False
    if device.type == "cuda":
        return not torch.version.hip and bool(torch.cuda.get_device_capability(device) >= (8, 0))
    return bool(device.type == "cpu")


def suits_products(node: Node) -> bool:
    """On a GPU, PyTorch's products are faster than ours for the floats that tensor cores do not take."""
    return bool(value_of(node).device.type == "cpu" or value_of(node).itemsize == 2)


def is_cast(node: Any) -> bool:
    """Whether it only changes one dtype of float to another."""
    if name_of(node) not in CASTS or not are_floats(node, node.args[0]):
        return False
    return "memory_format" not in node.kwargs


def is_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call. Asking adds no guard."""
    return bool(statically_known_true(a == b))


def is_symbolic(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes)


def is_same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_equal, a, b))


def is_axis(axis: Any, wanted: int, node: Node) -> bool:
    """Whether an argument names that one axis of `node`."""
    if isinstance(axis, list | tuple) and len(axis) == 1:
        (axis,) = axis
    rank = value_of(node).ndim
    return type(axis) is int and rank > 0 and axis % rank == wanted % rank


def has_order(node: Node, order: Sequence[int]) -> bool:
    """Whether it is dense, with its axes in this order in memory, from the outermost."""
    x, step = value_of(node), 1
    for axis in reversed(order):
        if not (is_equal(x.shape[axis], 1) or is_equal(x.stride(axis), step)):
            return False
        step *= x.shape[axis]
    return True


def is_contiguous(node: Node) -> bool:
    return has_order(node, range(value_of(node).ndim))


def heads_order(node: Node) -> tuple[int, ...] | None:
    """Which of the two usual orders a [batch, heads, length, dim] has, if either."""
    return next((order for order in (HEADS_OUTSIDE, HEADS_INSIDE) if has_order(node, order)), None)


def constant(node: Any, *fixed: Any) -> float | None:
    """A number that a kernel may compile in. Dynamo then guards it, so it may depend on no length.

    Dynamo makes symbols of floats too, and with `dynamic=True` of sizes that are `fixed` in a kernel anyway.
    """
    number = value_of(node)
    if isinstance(number, torch.SymFloat | torch.SymInt):
        allowed = {x for size in fixed if isinstance(size, torch.SymInt) for x in size.node.expr.free_symbols}
        if not number.node.has_hint() or any(x.is_integer for x in number.node.expr.free_symbols - allowed):
            return None
        return float(number)
    return float(number) if type(number) in (int, float) else None
