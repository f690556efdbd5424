"""The backend of `torch.compile(model, backend="tvm_tile")`.

It rewrites parts of Dynamo's graph as calls of our kernels, and the rest runs as in eager mode. So PyTorch
keeps its own autograd, views and in-place changes. Weights are read where they lie, and nothing is derived
from them ahead of a call, so nothing can go stale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from tvm_tile.runtime.arrays.torch_modes import tracer_finder, tracing_test

from . import activations, attention, norms, products, rotary
from .graph import Graph, can_rewrite

_RULES = (
    activations.name_activation,
    norms.fuse_named_norm,
    norms.fuse_spelled_norm,
    attention.fuse_named_attention,
    attention.fuse_spelled_attention,
    rotary.fuse_rotary,
    products.fuse_product,
)
"""Each in turn sees every node."""


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], mode: str | None = None
) -> Callable[..., Any]:
    """`mode` changes nothing. It is Inductor's, and Transformers' `generate` always passes one."""
    fused = rewrite(module).forward
    may_be_tracing, find_tracer = tracing_test(torch), tracer_finder(torch)

    def run(*inputs: Any) -> Any:
        # Tracers and transforms, such as forward-mode AD, cannot follow an array call.
        if may_be_tracing() and any(find_tracer(x) for x in inputs if isinstance(x, torch.Tensor)):
            return module.forward(*inputs)
        return fused(*inputs)

    return run


def rewrite(module: fx.GraphModule) -> fx.GraphModule:
    """A copy of one of Dynamo's graphs, with our kernels in it."""
    if not can_rewrite(module.graph):
        return module
    graph = Graph(module.graph)
    for rule in _RULES:
        graph.apply(rule)
    result = fx.GraphModule(module, graph.fx)
    for node in graph.fx.find_nodes(
        op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint
    ):
        body = node.args[0].target
        setattr(result, body, rewrite(getattr(module, body)))
    return result
