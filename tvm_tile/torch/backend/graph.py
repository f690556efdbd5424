"""A graph under rewriting. It keeps a fused call from reading a tensor after something has changed it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from . import inference, training
from .lengths import for_any_length
from .nodes import CASTS, arguments, has_effect, is_in_place, is_tensor, name_of, value_of

_RESHAPING_IN_PLACE = (
    *("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze", "as_strided"),
    *("resize", "resize_as", "set", "detach", "requires_grad"),
)
_TRANSFORMS = ("torch._functorch", "torch._C._functorch", "torch.autograd.forward_ad")
_MAKE_NEW_TENSORS = ("linear", "addmm", "matmul", "quantized_matmul", "conv1d", "conv2d", "add", "mul", "div")
_ERASABLE = (
    *CASTS,
    *_MAKE_NEW_TENSORS,
    *("sub", "neg", "pow", "square", "sqrt", "rsqrt", "mean", "var", "tanh", "erf", "sigmoid", "exp"),
    *("getitem", "t", "transpose", "unsqueeze", "expand", "reshape", "flatten", "view", "cat"),
    *("repeat_interleave", "eye", "item", "size", "numel", "sym_sum"),
)
"""Calls that fusions leave unused. Not every unused call may go: it could draw random numbers, or assert."""


def can_rewrite(graph: fx.Graph) -> bool:
    """Not if it runs a `torch.func` transform, or changes a shape in place, which outdates earlier nodes'."""
    for node in graph.nodes:
        if node.op == "call_function" and (node.target.__module__ or "").startswith(_TRANSFORMS):
            return False
        if name_of(node) in _RESHAPING_IN_PLACE and is_in_place(node):
            return False
    return True


class Graph:
    def __init__(self, original: fx.Graph) -> None:
        self.fx = fx.Graph()
        self.fx.output(self.fx.graph_copy(original, {}))
        self._shared: dict[tuple[Any, ...], Node] = {}
        self._spans: dict[Node, int] = {}
        """For each node, the count of effects before it. Within a span, reads may move."""
        self._span = 0
        """That of the nodes being added."""
        self._effects: set[Node] = set()
        self._erased: set[Node] = set()
        for node in list(self.fx.nodes):
            self._spans[node] = len(self._effects)
            if _returns_its_input(node):
                node.replace_all_uses_with(node.args[0])
                self.fx.erase_node(node)
            elif self._changes_unseen_tensor(node):
                node.args[0].replace_all_uses_with(node, lambda user: user is not node)
            elif has_effect(node):
                self._effects.add(node)
        self._erase_unused(self.fx.nodes)

    def _changes_unseen_tensor(self, node: Node) -> bool:
        """As `relu_(linear(x))` does. Later nodes can then use its result, and it counts as `relu`."""
        if name_of(node) not in ("relu", "silu", "add", "mul", "div", "masked_fill") or not is_in_place(node):
            return False
        changed: Any = node.args[0] if node.args else None
        if not is_tensor(changed) or changed in self._effects or name_of(changed) not in _MAKE_NEW_TENSORS:
            return False
        return not any(user in self._spans for user in changed.users if user is not node)

    def apply(self, rule: Callable[["Graph", Node], None]) -> None:
        for node in list(self.fx.nodes):
            if node not in self._erased:
                rule(self, node)

    def can_fuse(self, *nodes: Node) -> bool:
        """Whether the last of these can do the work of all, with no effect among or between them."""
        return len({self._spans[node] for node in nodes}) == 1 and self._effects.isdisjoint(nodes)

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Where `call` adds its nodes."""
        self._span = self._spans[node]
        with self.fx.inserting_before(node):
            yield

    def call(self, function: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Node:
        """Add a call of a function, or of a method by its name."""
        kind = "call_method" if isinstance(function, str) else "call_function"
        node = self.fx.create_node(kind, function, args, kwargs)
        self._spans[node] = self._span
        return node

    def kernel(
        self, name: str, result: Node, /, *args: Any, varying: str | None = None, **kwargs: Any
    ) -> Node:
        """Add a call of our op. `varying` is the planner's name for a symbolic length that plans follow."""
        if value_of(result).requires_grad:
            return self.call(training.KERNELS[name], *args, **kwargs)
        function = inference.KERNELS[name]
        return self.call(for_any_length(function, varying) if varying else function, *args, **kwargs)

    def shared(self, function: Callable[..., Any], /, *args: Any) -> Node:
        """`call`, made once for all the layers that have these arguments."""
        key = self._span, function, *args
        if key not in self._shared:
            self._shared[key] = self.call(function, *args)
        return self._shared[key]

    def cast(self, node: Any, dtype: torch.dtype) -> Any:
        """The cast that autocast would have made, or that a fusion has looked through."""
        return node if node is None or value_of(node).dtype == dtype else self.call("to", node, dtype)

    def replace(self, old: Node, new: Node, inner: Iterable[Node] = ()) -> None:
        """Put `new` for `old`, and erase the `inner` nodes and all else that only `old` needed."""
        new.meta["example_value"] = value_of(old)
        old.replace_all_uses_with(new)
        self._erase_unused([old], {old, *inner})

    def _erase_unused(self, nodes: Iterable[Node], fused: Iterable[Node] = ()) -> None:
        waiting, fused = list(nodes), set(fused)
        while waiting:
            node = waiting.pop()
            if node.users or node in self._erased or node in self._effects:
                continue
            if node in fused or name_of(node) in _ERASABLE:
                waiting += node.all_input_nodes
                self._erased.add(node)
                self.fx.erase_node(node)


def _returns_its_input(node: Node) -> bool:
    """As a cast to its own dtype does, and dropout in inference."""
    if found := arguments(node, "dropout", "input", p=0.5, training=True, inplace=False):
        x, probability, is_training, _ = found
        return x in node.args and is_tensor(x) and (is_training is False or probability == 0)
    return name_of(node) in CASTS and is_tensor(node) and value_of(node) is value_of(node.args[0])
