"""What each thread does for one step. The pipelines decide when."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm_tile import ir
from tvm_tile.engines.engine import CudaEngine
from tvm_tile.engines.instructions import ptx, sync_block, sync_warp
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Code, Stmt
from tvm_tile.kernel.steps import (
    MapStep,
    ProductStep,
    ReduceStep,
    StoreStep,
    TensorizedStep,
    emitter_for,
    steps_in,
)
from tvm_tile.kernel.tree import Loop, Node, Step, scalar_code, walk

from .allocation import Memory
from .cluster import Cluster
from .maps import map_in_registers, map_to_shared
from .row_reductions import reduce_rows
from .running import OwnSums, TotalSums, own_sums, total_sums, unless_by_one
from .staged import map_with_matrices
from .stores import store
from .tma import TensorMaps

STORE_BARRIER = 15
"""A named barrier of the threads that compute a tile. A second team has the one before."""


@dataclass(frozen=True)
class Context:
    """What a pipeline gives the emitters."""

    memory: Memory
    engine: CudaEngine
    maps: TensorMaps | None = None
    cluster: Cluster | None = None

    def layout_of(self, step: Step) -> Layout:
        """Which thread handles which of a step's elements."""
        layout = self.engine.layout(self.memory.kernel, self.memory.arrangement.warps, step.shape)
        return layout.rows() if len(step.shape) == 1 else layout


def emit(context: Context, step: Step) -> Stmt:
    """The code for any step but a copy, which is the pipeline's to start and to wait for."""
    return context.memory.lower(emitter_for(EMITTERS, step)(context, step))


def _map(context: Context, step: MapStep) -> Code:
    memory, layout = context.memory, context.layout_of(step)
    if isinstance(memory.arrangement.storage[step.writes[0]], Shared):
        # A Query's rows are read only by the warps that wrote them.
        sync = sync_warp() if memory.arrangement.warps[1] == 1 else sync_block()
        return sync, map_to_shared(step, layout), sync
    code = map_with_matrices(memory, step, layout) if context.engine.register_operands else None
    return code or unless_by_one(step, layout, map_in_registers(memory, step, layout))


def _store(context: Context, step: StoreStep) -> Code:
    memory, body = context.memory, context.memory.kernel.body
    uses = [[each.stmt for each in steps_in(body)], scalar_code(body)]
    is_read = any(load.source.same_as(step.array) for load in ir.array_reads(uses))
    # Another thread may read what this one writes, before or after, or may have written it.
    is_ordered = is_read or (not memory.kernel.options.trusted and _is_stored_again(body, step.array))
    if context.cluster:
        sync = context.cluster.sync()
    else:
        sync = ptx("bar.sync", ir.u32(STORE_BARRIER - memory.team), ir.u32(memory.arrangement.threads))
    maps = None if is_ordered else context.maps
    code = store(memory, step, context.layout_of(step), context.engine.tensor_cores, maps)
    return sync if is_ordered else None, code, sync if is_read else None


def _is_stored_again(nodes: list[Node], array: ir.Buffer) -> bool:
    """Whether a block may store to an array more than once, in an order that matters."""

    def stores(nodes: list[Node]) -> list[StoreStep]:
        return [each for each in steps_in(nodes) if isinstance(each, StoreStep) and each.array.same_as(array)]

    first, *others = stores(nodes)
    if first.combine and all(each.combine == first.combine for each in others):
        return False
    return bool(others) or any(stores(node.body) for node in walk(nodes) if isinstance(node, Loop))


EMITTERS: dict[type[Step], Callable[[Context, Any], Code]] = {
    MapStep: _map,
    StoreStep: _store,
    ReduceStep: lambda context, step: reduce_rows(context.memory, step, context.cluster),
    OwnSums: lambda context, step: own_sums(context.memory, step),
    TotalSums: lambda context, step: total_sums(context.memory, step),
    ProductStep: lambda _, step: step.code,
    TensorizedStep: lambda _, step: step.code,
}
