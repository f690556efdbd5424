"""Attention, called by name or spelled as two products around a softmax."""

import math
from dataclasses import dataclass, field
from operator import add, getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from tvm_tile.schedules.attention.plan import USUAL_DIM

from .graph import Graph
from .nodes import (
    HEADS_INSIDE,
    HEADS_OUTSIDE,
    are_floats,
    arguments,
    constant,
    heads_order,
    is_axis,
    is_cast,
    is_equal,
    is_same_shape,
    is_symbolic,
    is_tensor,
    name_of,
    only_user,
    operands,
    suits_products,
    value_of,
)

_ALL = slice(None)


@dataclass
class _Scores:
    """What a softmax is given: `q @ keys`, scaled, capped, and then with masks added or entries replaced."""

    product: Node
    steps: list[Node]
    scale: float = 1.0
    softcap: float | None = None
    addends: list[Node] = field(default_factory=list)
    fill: tuple[Node, float] | None = None
    """Where entries are replaced, and by what."""


def fuse_named_attention(graph: Graph, node: Node) -> None:
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    found = arguments(node, "scaled_dot_product_attention", "query", "key", "value", **options)
    if found is None:
        return
    q, k, v, mask, dropout, is_causal, scale, _ = found
    # We would drop other weights than PyTorch does with the same seed.
    if not _can_take(node, q, k, v) or value_of(node).ndim != 4 or constant(dropout) != 0:
        return
    if mask is not None and not (is_tensor(mask) and value_of(mask).ndim <= 4):
        return
    if scale is not None and not _is_finite(scale := constant(scale, value_of(q).shape[-1])):
        return
    order = _result_order(node)
    if order is None or type(is_causal) is not bool or not _has_whole_groups(q, k, v):
        return
    dtype = value_of(node).dtype
    with graph.before(node):
        if mask is not None and value_of(mask).is_floating_point() and value_of(q).dtype != dtype:
            mask = graph.cast(mask, dtype)
        inputs = [graph.cast(each, dtype) for each in (q, *_without_repeats(graph, node, k, v))]
        settings = {"scale": scale, "causal": "top_left" if is_causal else False, "mask": mask}
        out = graph.kernel("attention", node, *inputs, order, varying=_varying_size(node, v), **settings)
        graph.replace(node, out)


def fuse_spelled_attention(graph: Graph, softmax: Node) -> None:
    found = arguments(softmax, "softmax", "input", "dim", _stacklevel=3, dtype=None)
    if found is None or not are_floats(softmax, found[0]) or not is_axis(found[1], -1, softmax):
        return
    steps = [softmax]
    while is_cast(only_user(steps[-1])) and only_user(steps[-1]).args[0] is steps[-1]:
        steps.append(only_user(steps[-1]))
    result = only_user(steps[-1])
    weighted = arguments(result, "matmul", "input", "other")
    if weighted is None or weighted[0] is not steps[-1] or weighted[1] is steps[-1]:
        return
    scores = _read_scores(found[0])
    if scores is None:
        return
    (q, keys), v, rank = scores.product.args, weighted[1], value_of(result).ndim
    steps += [*scores.steps, scores.product, result]
    if not (_can_take(result, q, keys, v) and graph.can_fuse(*steps)):
        return
    if not all(is_same_shape(value_of(x).shape[:-2], value_of(result).shape[:-2]) for x in (q, keys, v)):
        return
    dtype, order = value_of(result).dtype, _result_order(result) if rank == 4 else HEADS_OUTSIDE
    if order is None or value_of(scores.product).dtype != dtype or not _keeps_range(scores, softmax):
        return

    varying = _varying_size(result, v)
    with graph.before(result):
        k = _transposed(keys)
        if k is not None and graph.can_fuse(keys, result):
            k, v = (graph.cast(each, dtype) for each in _without_repeats(graph, result, k, v))
        else:
            k, v = graph.call("transpose", graph.cast(keys, dtype), -1, -2), graph.cast(v, dtype)
        q, mask = _with_mask(graph, graph.cast(q, dtype), scores)
        if rank == 3:
            q, k, v = (graph.call("unsqueeze", each, 0) for each in (q, k, v))
        options = {"scale": scores.scale, "softcap": scores.softcap, "mask": mask, "empty_rows": "nan"}
        out = graph.kernel("attention", result, q, k, v, order, varying=varying, **options)
        if rank == 3:
            out = graph.call("squeeze", out, 0)
        graph.replace(result, out, steps)


def _keeps_range(scores: _Scores, softmax: Node) -> bool:
    """Whether neither a cast nor our kernel narrows a masked score, which could make a finite one -inf."""
    sizes = [value_of(each).itemsize for each in (scores.product, *scores.steps, softmax)]
    in_kernel = max(sizes[0], 4)
    return sizes == sorted(sizes) and all(value_of(each).itemsize <= in_kernel for each in scores.addends)


def _with_mask(graph: Graph, q: Node, scores: _Scores) -> tuple[Node, Node | None]:
    """The queries and the mask with which even a wholly masked row comes out as it does from a softmax."""
    if scores.fill is not None:
        where, number = scores.fill
        if number == -math.inf:
            return q, graph.shared(torch.logical_not, where)
        both = graph.shared(_kept_keys, where)
        mask, is_dead = (graph.call(getitem, both, n) for n in range(2))
        # A query of zeros weighs all keys alike, as a row of one finite number does.
        return graph.call("masked_fill", q, is_dead, 0.0), mask
    if not scores.addends:
        return q, None
    total, *others = scores.addends
    for each in others:
        total = graph.shared(add, total, each)
    if all(value_of(each).dtype == torch.float16 for each in (scores.product, *scores.addends)):
        total = graph.shared(_widened_mask, total)
    return q, total


def _kept_keys(is_dropped: Tensor) -> tuple[Tensor, Tensor]:
    """A mask in which rows that would keep no key keep them all, and which rows those are."""
    is_dead = is_dropped.all(-1, keepdim=True)
    return ~is_dropped | is_dead, is_dead


def _widened_mask(mask: Tensor) -> Tensor:
    """The least float16 swallows a score that is added to it, but would not in the kernel's float32."""
    return torch.where(mask == torch.finfo(mask.dtype).min, torch.finfo(torch.float32).min, mask.float())


def _read_scores(node: Node) -> _Scores | None:
    """Walks back from a softmax's input."""
    steps: list[Node] = []
    product = _product_behind(node, steps)
    if product is None or not all(are_floats(each) for each in (product, *steps)):
        return None
    scores, last = _Scores(product, steps), product
    dim, shape = value_of(product.args[0]).shape[-1], value_of(product).shape
    for step in steps:
        if not (is_same_shape(value_of(step).shape, shape) and _read_step(scores, step, last, dim)):
            return None
        last = step
    if scores.softcap is not None:  # So far this is `softcap * tanh(scale * product)`.
        scores.scale *= scores.softcap
        if not 2.0**-64 <= scores.softcap <= 2.0**64:
            return None
    return scores if math.isfinite(scores.scale) else None


def _product_behind(node: Any, steps: list[Node]) -> Any:
    """The product that leads only to `node`. Adds the nodes after it to `steps`, in order."""
    if not is_tensor(node) or len(node.users) != 1:
        return None
    if name_of(node) == "matmul":
        return node if len(node.args) == 2 and not node.kwargs else None
    if not (is_cast(node) or name_of(node) in ("add", "mul", "div", "tanh", "masked_fill")):
        return None
    for source in node.args[:2]:
        if (product := _product_behind(source, steps)) is not None:
            steps.append(node)
            return product
    return None


def _read_step(scores: _Scores, step: Node, last: Node, dim: Any) -> bool:
    """Note what `step` does to `last`. False if the kernel cannot do that, or not in this order."""
    if is_cast(step):
        return step.args[0] is last
    if scores.fill is not None:
        return False
    for own, addend in operands(step, "add"):
        if own is last and addend is not last and are_floats(addend, step):
            scores.addends.append(addend)
            return True
    if scores.addends:
        return False
    if found := arguments(step, "masked_fill", "input", "mask", "value"):
        own, where, number = found[0], found[1], constant(found[2])
        # Only so low a score has no weight beside any other.
        if number is None or not number <= max(-1e9, torch.finfo(value_of(step).dtype).min):
            return False
        if not (own is last and is_tensor(where) and value_of(where).ndim > 0):
            return False
        scores.fill = where, number
        return True
    if arguments(step, "tanh", "input") and scores.softcap is None:
        scores.softcap = 1.0
        return True
    for name, power in ("mul", 1), ("div", -1):
        for own, number in operands(step, name):
            if own is last and (factor := constant(number, dim)):
                if scores.softcap is None:
                    scores.scale *= factor**power
                else:
                    scores.softcap *= factor**power
                return True
    return False


def _varying_size(result: Node, v: Node) -> str | None:
    if is_symbolic(value_of(result).shape[-2]):
        return "queries"
    return "keys" if is_symbolic(*value_of(v).shape[:-1]) else None


def _is_finite(number: float | None) -> bool:
    return number is not None and math.isfinite(number)


def _can_take(result: Node, q: Any, k: Any, v: Any) -> bool:
    if not (are_floats(result, q, k, v) and suits_products(result)):
        return False
    out = value_of(result)
    if out.ndim not in (3, 4) or any(value_of(each).ndim != out.ndim for each in (q, k, v)):
        return False
    # A kernel is built for its head dims, so a guard on them costs nothing.
    dims = [constant(size, size) for size in (value_of(q).shape[-1], value_of(v).shape[-1])]
    return all(dim is not None and dim <= USUAL_DIM for dim in dims)


def _has_whole_groups(q: Node, k: Node, v: Node) -> bool:
    """Whether there is nothing to broadcast, but for key heads among query heads."""
    of_q, of_k, of_v = (value_of(each).shape for each in (q, k, v))
    return is_same_shape(of_k[:2], of_v[:2]) and is_equal(of_q[0], of_k[0]) and is_equal(of_q[1] % of_k[1], 0)


def _result_order(node: Node) -> tuple[int, ...] | None:
    """How the result must lie: as in eager mode, unless the model only copies it to another order."""
    user = only_user(node)
    if _swaps(user, 1, 2) and name_of(only_user(user)) in ("contiguous", "reshape"):
        return HEADS_INSIDE
    return heads_order(node)


def _swaps(node: Any, first: int, second: int) -> bool:
    found = arguments(node, "transpose", "input", "dim0", "dim1")
    if found is None:
        return False
    return any(is_axis(a, first, node) and is_axis(b, second, node) for a, b in (found[1:], found[:0:-1]))


def _transposed(node: Node) -> Any:
    return node.args[0] if _swaps(node, -1, -2) and node.args else None


def _without_repeats(graph: Graph, result: Node, k: Node, v: Node) -> tuple[Node, Node]:
    """K and V as they were before each head was repeated for its group of queries."""
    own_k, own_v = (_unrepeated(graph, result, each) for each in (k, v))
    return (own_k, own_v) if is_equal(value_of(own_k).shape[1], value_of(own_v).shape[1]) else (k, v)


def _unrepeated(graph: Graph, result: Node, node: Node) -> Any:
    if value_of(node).ndim != 4 or not node.args:
        return node
    if found := arguments(node, "repeat_interleave", "input", "repeats", "dim"):
        x, repeats, axis = found
        is_even = isinstance(value_of(repeats), int | torch.SymInt)
        return x if is_even and is_axis(axis, 1, node) and graph.can_fuse(node, result) else node
    expanded = node.args[0]
    if name_of(node) not in ("reshape", "flatten") or name_of(expanded) != "expand":
        return node
    widened = expanded.args[0]
    has_new_axis = (name_of(widened) == "unsqueeze" and widened.args[1:] == (2,)) or (
        name_of(widened) == "getitem"
        and widened.args[1] in ((_ALL, _ALL, None, _ALL, _ALL), (_ALL, _ALL, None))
    )
    if not (has_new_axis and is_tensor(x := widened.args[0]) and value_of(x).ndim == 4):
        return node
    (batch, heads, *rest), repeats = value_of(x).shape, value_of(expanded).shape[2]
    is_repeated = is_same_shape(value_of(expanded).shape, (batch, heads, repeats, *rest))
    is_merged = is_same_shape(value_of(node).shape, (batch, heads * repeats, *rest))
    return x if is_repeated and is_merged and graph.can_fuse(node, result) else node
