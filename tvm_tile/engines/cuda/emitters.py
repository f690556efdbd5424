"""What each thread does for one step. The pipelines decide when."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.engine import CudaEngine
from tvm_tile.engines.instructions import move, ptx, sync_block, sync_warp
from tvm_tile.engines.layout import Layout, moved
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.steps import Work, works
from tvm_tile.kernel.tree import Loop, Node, scalar_code, walk

from .allocation import Memory
from .cluster import Cluster
from .copies import vector_length, write_run
from .row_reductions import reduce_rows
from .running import own_sums, total_sums, unless_by_one
from .staged import map_with_matrices
from .stores import store
from .tma import TensorMaps

STORE_BARRIER = 15
"""A named barrier of the threads that compute a tile. A second team has the one before."""


def compute(
    memory: Memory,
    engine: CudaEngine,
    work: Work,
    maps: TensorMaps | None = None,
    cluster: Cluster | None = None,
) -> Stmt:
    """The code for any step but a copy."""
    arrangement = memory.arrangement
    if work.kind in ("product", "tensorized"):
        return memory.lower(work.stmt)
    if work.kind == "reduce":
        return memory.lower(reduce_rows(memory, work, cluster))
    if work.kind in ("own sums", "total sums"):
        return memory.lower((own_sums if work.kind == "own sums" else total_sums)(memory, work))
    layout = engine.layout(memory.kernel, arrangement.warps, work.shape)
    layout = layout.rows() if len(work.shape) == 1 else layout
    if work.kind == "store":
        array = work.stmt.then_case.buffer
        body = memory.kernel.body
        uses = [[each.stmt for each in works(body)], scalar_code(body)]
        is_read = any(load.source.same_as(array) for load in ir.array_reads(uses))
        # Another thread may read what this one writes, before or after, or may have written it.
        is_ordered = is_read or (not memory.kernel.options.trusted and _is_stored_again(body, array))
        sync = ptx("bar.sync", ir.u32(STORE_BARRIER - memory.team), ir.u32(arrangement.threads))
        sync = cluster.sync() if cluster else sync
        code = store(memory, work, layout, engine.tensor_cores, None if is_ordered else maps)
        return memory.lower([sync if is_ordered else None, code, sync if is_read else None])
    if isinstance(arrangement.storage[work.writes[0]], Shared):
        # A Query's rows are read only by the warps that wrote them.
        sync = sync_warp() if arrangement.warps[1] == 1 else sync_block()
        return memory.lower([sync, _map_to_shared(work, layout), sync])
    code = map_with_matrices(memory, work, layout) if engine.register_operands else None
    return memory.lower(code or unless_by_one(work, layout, _map(memory, work, layout)))


def _is_stored_again(nodes: list[Node], array: ir.Buffer) -> bool:
    """Whether a block may store to an array more than once."""

    def count(nodes: list[Node]) -> int:
        return sum(
            each.kind == "store" and each.stmt.then_case.buffer.same_as(array) for each in works(nodes)
        )

    return count(nodes) > 1 or any(count(node.body) for node in walk(nodes) if isinstance(node, Loop))


def _map_to_shared(work: Work, layout: Layout) -> Code:
    target = work.stmt.buffer
    run = vector_length(layout, 1, ir.dtype_of(target))

    def write(i: Expr, j: Expr) -> Code:
        return write_run(target[i, j], run, lambda e: work.at(work.stmt.value, i, j + e))

    return layout.each_run(1, run, write)


def _map(memory: Memory, work: Work, layout: Layout) -> Code:
    window = memory.window(work)
    if window is not None:
        for axis in range(len(work.shape)):
            run = vector_length(layout, axis, ir.dtype_of(window.array))
            if window.has_vectors(memory.arrays, axis, run):
                return _load_vectors(memory, work, layout, axis, run)
    return layout.each(lambda *at: work.at(work.stmt, *at))


def _load_vectors(memory: Memory, work: Work, layout: Layout, axis: int, run: int) -> Code:
    value = work.stmt.value
    element, inside, fill = (value.value if isinstance(value, tirx.Cast) else value).args

    def read_pairs(*at: Expr) -> Code:
        """A bfloat16 widens from its word in one instruction. By way of 16-bit registers it takes more."""
        words = ir.buffer("words", (run // 2,), "uint32", data_alignment=16)
        fills = ir.buffer("fills", (run,), "bfloat16", data_alignment=16)

        def widen(e: int) -> Code:
            bits = words[e // 2] & ir.u32(0xFFFF0000) if e % 2 else words[e // 2] << ir.u32(16)
            return ir.assign(work.stmt.buffer[tuple(moved(at, axis, e))], tirx.reinterpret("float32", bits))

        return (
            [tirx.AllocBuffer(words), tirx.AllocBuffer(fills)],
            ir.unrolled(run, lambda e: ir.assign(fills[e], fill)),
            move(words[0], fills[0], run),
            ir.when(work.at(inside, *at), move(words[0], work.at(element, *at), run)),
            [widen(e) for e in range(run)],
        )

    def read(*at: Expr) -> Code:
        values = ir.buffer("values", (run,), ir.dtype_of(element), data_alignment=16)
        return (
            tirx.AllocBuffer(values),
            ir.unrolled(run, lambda e: ir.assign(values[e], fill)),
            ir.when(work.at(inside, *at), move(values[0], work.at(element, *at), run)),
            ir.unrolled(run, lambda e: ir.assign(work.stmt.buffer[tuple(moved(at, axis, e))], values[e])),
        )

    widens = (ir.dtype_of(element), ir.dtype_of(value)) == ("bfloat16", "float32")
    return layout.each_run(axis, run, read_pairs if widens else read)
