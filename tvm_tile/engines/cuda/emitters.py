"""What each thread does for one step. The pipelines decide when."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import CudaEngine, Unsupported
from tvm_tile.engines.instructions import sync_warp
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.printing import printf_arguments
from tvm_tile.ir import Code, Stmt
from tvm_tile.kernel.steps import (
    MapStep,
    PrintStep,
    ProductStep,
    ReduceStep,
    ScanStep,
    StoreStep,
    TensorizedStep,
    emitter_for,
    steps_in,
)
from tvm_tile.kernel.tree import Loop, Node, Step, scalar_code, walk
from tvm_tile.tile.primitives import OPERANDS

from .allocation import Memory
from .cluster import Cluster
from .copies import to_tf32
from .kernel_body import escaped
from .maps import map_between_shared, map_in_registers, map_to_shared
from .reductions import reduce
from .running import OwnSums, TotalSums, own_sums, total_sums, unless_by_one
from .scans import scan
from .staged import map_with_matrices
from .stores import store
from .tma import TensorMaps, fence


@dataclass(frozen=True)
class Context:
    """What a pipeline gives the emitters."""

    memory: Memory
    engine: CudaEngine
    maps: TensorMaps | None = None
    cluster: Cluster | None = None
    follows_barrier: bool = False
    """Whether all threads have met since the step's last run, and since its tile was last read."""

    def layout_of(self, step: Step) -> Layout:
        """Which thread handles which of a step's elements."""
        columns = _column_layouts(self.memory, step)
        if len(step.shape) == 1 and columns:
            return columns[0]
        layout = self.engine.layout(self.memory.kernel, self.memory.arrangement.warps, step.shape)
        return layout.rows() if len(step.shape) == 1 else layout


def _column_layouts(memory: Memory, step: Step) -> list[Layout]:
    names = (name for name in (*step.reads, *step.writes) if memory.kernel.tiles[name].role == "ColumnWise")
    return [memory.arrangement.layout(name) for name in names]


def _check_columns(context: Context, step: Step) -> None:
    columns = _column_layouts(context.memory, step)
    if not (columns and step.shape):
        return
    own = context.layout_of(step)
    if set(columns) != {own if len(step.shape) == 1 else own.columns()}:
        raise Unsupported(
            f"with warps={context.memory.arrangement.warps}, one ColumnWise meets tiles whose columns other "
            "warps hold, as they differ in height; give each its own ColumnWise, or choose fewer warps down"
        )


def emit(context: Context, step: Step) -> Stmt:
    """The code for any step but a copy, which is the pipeline's to start and to wait for."""
    _check_columns(context, step)
    return context.memory.lower(emitter_for(EMITTERS, step)(context, step))


def synchronises(memory: Memory, step: Step) -> bool:
    """Whether a step may wait for other warps."""
    if isinstance(step, MapStep):
        return memory.is_in_shared(step.writes[0])
    if isinstance(step, ReduceStep | ScanStep):
        return memory.arrangement.layout(step.parts[0].tile.name).warps_along(step.axis) > 1
    return isinstance(step, StoreStep)


def _map_to_shared(context: Context, step: MapStep) -> Code:
    memory, engine = context.memory, context.engine
    tile = memory.kernel.tiles[step.writes[0]]
    may_be_read = not (context.follows_barrier or memory.runs_once(step))
    if engine.reads_shared and tile.dtype == "float32" and tile.role in OPERANDS:
        step = replace(step, value=to_tf32(step.value))
    layout: Layout | None = None
    if not all(map(memory.is_in_shared, step.reads)):
        layout = context.layout_of(step)
    elif tile.role == "Query":
        layout = engine.layout_if_any(memory.kernel, memory.arrangement.warps, step.shape)
    code = map_to_shared(step, layout) if layout else map_between_shared(step, memory.arrangement.threads)
    if layout and _is_read_by_its_writers(context, step.writes[0], layout):
        return sync_warp(), code, sync_warp()
    before = memory.sync() if may_be_read else None
    return before, code, fence() if engine.reads_shared else None, memory.sync()


def _is_read_by_its_writers(context: Context, name: str, layout: Layout) -> bool:
    """Whether each warp reads just the rows of a computed tile that it wrote."""
    kernel = context.memory.kernel
    if kernel.tiles[name].role != "Query" or layout.warps_across > 1 or context.engine.reads_shared:
        return False
    products = [each for each in steps_in(kernel.body) if isinstance(each, ProductStep)]
    return not any(each.left == name and each.transpose_a for each in products)


def _map(context: Context, step: MapStep) -> Code:
    memory = context.memory
    if memory.is_in_shared(step.writes[0]):
        return _map_to_shared(context, step)
    layout = context.layout_of(step)
    code = map_with_matrices(memory, step, layout) if context.engine.register_operands else None
    return code or unless_by_one(step, layout, map_in_registers(memory, step, layout))


def _store(context: Context, step: StoreStep) -> Code:
    memory, body = context.memory, context.memory.kernel.body
    uses = [[each.stmt for each in steps_in(body)], scalar_code(body)]
    is_read = any(load.source.same_as(step.array) for load in ir.array_reads(uses))
    # Another thread may read what this one writes, before or after, or may have written it.
    is_ordered = is_read or (not memory.kernel.options.trusted and _is_stored_again(body, step.array))
    sync = context.cluster.sync() if context.cluster else memory.sync_team()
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


def _print(context: Context, step: PrintStep) -> Code:
    template, values = printf_arguments(context.memory.kernel, step)
    line = ir.when(step.where, tirx.call_extern("int32", "printf", escaped(template), *values))
    layout = context.layout_of(step)
    return ir.when(layout.is_first_holder(), layout.each(lambda *at: step.at(line, *at)))


EMITTERS: dict[type[Step], Callable[[Context, Any], Code]] = {
    MapStep: _map,
    StoreStep: _store,
    PrintStep: _print,
    ReduceStep: lambda context, step: reduce(context.memory, step, context.cluster),
    ScanStep: lambda context, step: scan(context.memory, step),
    OwnSums: lambda context, step: own_sums(context.memory, step),
    TotalSums: lambda context, step: total_sums(context.memory, step),
    ProductStep: lambda _, step: step.code,
    TensorizedStep: lambda _, step: step.code,
}
