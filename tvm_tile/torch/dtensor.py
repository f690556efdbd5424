"""Tells DTensor how an op may be split across a mesh. DTensor picks a way, and does all communication."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_leaves

from .autograd import Call, TensorInfo

Split = dict[str, int | Literal["sum"] | None]
"""One way to split an op: by name, a tensor's sharded axis, or "sum" if each device has a term of it.

A tensor that is left out, or None, is whole on every device.
"""
Splits = Callable[[Call], Iterable[Split]]
"""The ways for a call, whose tensors have only a shape and a dtype."""


def register(
    op: Any,
    parameters: Sequence[str],
    outputs: Sequence[str],
    decode: Callable[[Sequence[Any]], dict[str, Any]],
    splits: Splits | None,
) -> None:
    """Much as `register_sharding` does. That would ignore options such as `axis` in its cache."""
    if not torch.distributed.is_available():
        return
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo, TupleStrategy
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def described(argument: Any) -> Any:
        if isinstance(argument, TupleStrategy):
            return list(map(described, argument.children))
        if isinstance(argument, OpStrategy):
            meta = argument.tensor_meta
            return TensorInfo(meta.shape, meta.dtype, meta.stride)
        return argument

    def placement(way: int | str | None) -> Any:
        if way is None:
            return Replicate()
        return Partial(way) if isinstance(way, str) else Shard(way)

    def strategy(schema: Any) -> Any:
        args = list(map(described, schema.args_schema))
        inputs = [
            name
            for name, argument in zip(parameters, args, strict=False)
            for each in tree_leaves(argument)
            if isinstance(each, TensorInfo)
        ]
        names = [*outputs, *inputs]
        ways = [{}, *(splits(Call(**decode(args))) if splits else ())]
        return expand_to_full_mesh_op_strategy(
            schema.get_mesh_from_args(),
            schema,
            [[placement(way.get(name)) for name in names] for way in ways],
            input_index=len(outputs),
            is_valid_strategy_cb=_lines_up,
        )

    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
        op, strategy, RuntimeSchemaInfo(static_argnum=0, needs_pytree=True)
    )


def _lines_up(inputs: Sequence[Any], outputs: Any) -> bool:
    """Axes of different lengths, such as grouped heads, keep their pairing only if they split evenly."""
    for mesh_axis in range(inputs[0].mesh.ndim):
        cuts = set()
        for spec in inputs:
            if spec.placements[mesh_axis].is_shard():
                axis = spec.placements[mesh_axis].dim
                cuts.add((spec.shape[axis], spec.num_shards_map[axis]))
        if len(cuts) > 1 and any(length % parts for length, parts in cuts):
            return False
    return True
