"""Write tiles from registers to global memory in whole, coalesced vectors."""

from collections.abc import Callable
from math import gcd, prod

from tvm import tirx

from .. import ir
from ..engines.instructions import elect, lane, move, ptx, sync_warp, view
from ..engines.layout import MMA, Layout, moved
from ..engines.storage import Shared
from ..ir import Code, Expr
from ..toolchain.archs import limits
from . import tma
from .arrays import Window
from .copies import Chunks, Vectors, write_run
from .memory import Memory, Region
from .work import Work, works

BAND = 16
"""Rows that a warp passes through shared memory at once."""
PIECE_BYTES = BAND * 128
BARRIER_BYTES = 1024


def staging_bytes(memory: Memory) -> int:
    """How much of what the rings leave each warp takes for its stores. With none, they are not staged."""
    most, kernel = limits("sm_90a").shared_per_block, memory.kernel
    room = (most - BARRIER_BYTES - -(-memory.shared_bytes // 1024) * 1024) // memory.warps
    # TMA reads one piece while the warp fills another.
    wanted = 2 * PIECE_BYTES
    if kernel.options.blocks and memory.shared_bytes > most // 2:
        # No other block would fit. With room for its whole part of a tile, a warp never waits for TMA.
        for work in works(kernel.body):
            if work.kind == "store":
                size = ir.itemsize(ir.dtype_of(work.stmt.then_case.buffer))
                wanted = max(wanted, prod(work.shape) * size // memory.arrangement.warps[0])
    fitting = min(wanted, room)
    if fitting >= PIECE_BYTES:
        return fitting // PIECE_BYTES * PIECE_BYTES
    return next((size for size in (PIECE_BYTES // 2, PIECE_BYTES // 4) if size <= fitting), 0)


def store(memory: Memory, work: Work, layout: Layout, staged: bool, maps: tma.TensorMaps | None) -> Code:
    """With `staged`, a layout whose runs are narrow goes through shared memory, and then by TMA if `maps`."""
    window = memory.window(work)
    assert window is not None
    size = ir.itemsize(ir.dtype_of(window.array))
    last = len(window.array.shape) - 1
    axis = next((n for n in range(len(work.shape)) if window.axis_of(n) == last), 0)
    run = min(layout.run(axis), 16 // size)
    if staged and axis == 1 and run * size < 16 and size > 1 and memory.staging_bytes != 0:
        return _store_staged(memory, work, layout, window, maps)
    run = run if window.has_vectors(memory.arrays, axis, run) else 1

    def write(*at: Expr) -> Code:
        return ir.when(
            work.at(window.inside, *at), _write_run(work, work.at(window.element, *at), at, axis, run)
        )

    return ir.when(len(work.shape) == 2 or layout.is_first_holder(), layout.each_run(axis, run, write))


def _write_run(work: Work, target: Expr, at: tuple[Expr, ...], axis: int, run: int) -> Code:
    return write_run(target, run, lambda e: work.at(work.stmt.then_case.value, *moved(at, axis, e)))


def _store_staged(
    memory: Memory, work: Work, layout: Layout, window: Window, maps: tma.TensorMaps | None
) -> Code:
    dtype = ir.dtype_of(window.array)
    size = ir.itemsize(dtype)
    on_hopper, area = memory.staging_bytes is not None, memory.staging_bytes or PIECE_BYTES
    width = gcd(work.shape[1] // memory.arrangement.warps[1], min(area, PIECE_BYTES) // BAND // size)
    storage = Shared((BAND, width), size, swizzled=True)
    box = maps.box(window, work.shape, storage, BAND) if maps and not window.is_guarded else None
    box = box if box and ir.proves(box.clips) else None
    pieces, within = layout.cut(storage.shape)
    slots = area // storage.nbytes if box else 1
    if on_hopper:
        start = memory.per_warp(area, min(area, 1024), "staging")
    else:
        start = memory.per_warp(storage.nbytes, storage.alignment, "staging")
    region = Region(storage, memory.shared(dtype), start // size)
    vectors = window.has_vectors(memory.arrays, 1, storage.chunk)
    # The value may read arrays, which end where the window does.
    guarded = bool(ir.array_reads(work.stmt.then_case.value))
    run = 1 if guarded and not vectors else within.run(1)

    def fill(slot: Expr, row: Expr, column: Expr) -> Code:
        def write(i: Expr, j: Expr) -> Code:
            at = (row + i, column + j)
            code = _write_run(work, region.element(slot, i, j), at, 1, run)
            return ir.when(not guarded or work.at(window.inside, *at), code)

        def value(i: Expr, j: Expr) -> Expr:
            own = work.stmt.then_case.value
            own = tirx.if_then_else(window.inside, own, ir.cast(dtype, 0)) if guarded else own
            return work.at(own, row + i, column + j)

        has_stmatrix = on_hopper and size == 2
        return _store_matrices(region, slot, value) if has_stmatrix else within.each_run(1, run, write)

    def piece(band: Expr, panel: Expr) -> Code:
        row, column = band * BAND, panel * width
        number = pieces.compact().register(band, panel)
        slot = number % slots
        filled = fill(slot, row, column)
        if box is None:
            copied = _copy_out(memory, work, window, region, row, column, vectors)
            return filled, sync_warp(), copied, sync_warp()
        source = region.memory[region.corner(slot, 0, 0)]
        send = box.store(source, memory.uniform(row), column), ptx("cp.async.bulk.commit_group")
        return (
            ir.when(number >= slots, [_wait_for_reads(slots - 1), sync_warp()]),
            [filled, tma.fence(), sync_warp(), ir.when(elect(), send)],
        )

    # TMA may still be reading what an earlier store left in the area.
    return [_wait_for_reads(0), sync_warp()] if on_hopper else None, pieces.compact().each(piece)


def _store_matrices(region: Region, slot: Expr, value: Callable[[Expr, Expr], Expr]) -> Code:
    """Fill a slot with 16-bit values, 16x16 of them with each stmatrix."""

    def square(n: Expr) -> Code:
        values = ir.buffer("values", (MMA.registers,), ir.dtype_of(region.memory), data_alignment=16)
        words = ir.buffer("words", (4,), "uint32")
        # Lanes 8q to 8q+7 name the rows of quarter q.
        rows = tirx.address_of(region.element(slot, lane() % 16, n * 16 + lane() // 16 * 8))
        return (
            tirx.AllocBuffer(values),
            MMA.each(lambda i, j: ir.assign(values[MMA.register(i, j)], value(i, n * 16 + j))),
            view(words, tirx.address_of(values[0])),
            ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16", rows, *(words[q] for q in range(4))),
        )

    return ir.unrolled(region.storage.shape[1] // 16, square)


def _wait_for_reads(pending: int) -> Expr:
    """Every lane may run this: those that started no store do not wait."""
    return ptx("cp.async.bulk.wait_group.read", pending)


def finish_tma_stores() -> Code:
    """A block's shared memory must outlive the stores that read it."""
    return _wait_for_reads(0)


def _copy_out(
    memory: Memory, work: Work, window: Window, region: Region, row: Expr, column: Expr, vectors: bool
) -> Code:
    storage = region.storage
    chunks, width = Chunks.of(storage, lane(), 32), storage.shape[1]

    def vector(down: Expr, right: Expr, target: Expr, inside: Expr) -> Code:
        source = region.element(0, chunks.row + down, chunks.column + right)
        return ir.when(inside, move(target, source, storage.chunk))

    def scalar(n: Expr) -> Code:
        i, j = (n * 32 + lane()) // width, (n * 32 + lane()) % width
        target = work.at(window.element, row + i, column + j)
        return ir.when(
            work.at(window.inside, row + i, column + j), ir.assign(target, region.element(0, i, j))
        )

    return (
        Vectors(memory, work, window, chunks).each(vector, row, column)
        if vectors
        else ir.rolled(BAND * width // 32, scalar)
    )
