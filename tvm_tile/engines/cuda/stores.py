"""Write tiles from registers to global memory in whole, coalesced vectors."""

from dataclasses import replace
from math import gcd, prod

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Window
from tvm_tile.engines.instructions import elect, lane, ptx, sync_warp, view
from tvm_tile.engines.layout import MMA, Layout, moved
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.steps import (
    StoreStep,
    steps_in,
)
from tvm_tile.tile.merging import Combine

from . import tma
from .allocation import SHARED_ALIGNMENT, Memory, Region, round_up
from .atomics import has_instruction, merge_run
from .copies import vector_length, write_run
from .copy_out import copy_out

BAND = 16
"""Rows that a warp passes through shared memory at once."""
PIECE_BYTES = BAND * 128
BARRIER_BYTES = 1024
TRANSPOSED = Shared((BAND, 64), 2, swizzled=True)
"""16 columns of a warpgroup's 64 rows, as they lie in an array whose columns are contiguous."""
GROUP_BARRIER = 4
"""The first warpgroup's named barrier for its stores."""


def staging_room(memory: Memory, ring_bytes: int) -> int:
    """The shared memory that rings of this size leave to each warp."""
    taken = BARRIER_BYTES + round_up(ring_bytes, SHARED_ALIGNMENT)
    return (memory.most_bytes - taken) // memory.warps


def staging_bytes(memory: Memory) -> int:
    """How much of what the rings leave each warp takes for its stores. With none, they are not staged."""
    most, kernel = memory.most_bytes, memory.kernel
    room = staging_room(memory, memory.shared_bytes)
    # TMA reads one piece while the warp writes another.
    wanted = 2 * PIECE_BYTES
    if kernel.options.blocks and memory.shared_bytes > most // 2:
        # No other block would fit. With room for its whole part of a tile, a warp never waits for TMA.
        for step in steps_in(kernel.body):
            if isinstance(step, StoreStep):
                size = ir.itemsize(ir.dtype_of(step.array))
                wanted = max(wanted, prod(step.shape) * size // prod(memory.arrangement.warps))
    fitting = min(wanted, room)
    if fitting >= PIECE_BYTES:
        return fitting // PIECE_BYTES * PIECE_BYTES
    return next((size for size in (PIECE_BYTES // 2, PIECE_BYTES // 4) if size <= fitting), 0)


def store(
    memory: Memory, step: StoreStep, layout: Layout, via_shared: bool, maps: tma.TensorMaps | None
) -> Code:
    """With `via_shared`, narrow runs go through shared memory, and then by TMA if there are `maps`."""
    window = memory.target_of(step)
    size = ir.itemsize(ir.dtype_of(window.array))
    last = len(window.array.shape) - 1
    axis = next((n for n in range(len(step.shape)) if window.axis_of(n) == last), 0)
    run = vector_length(layout, axis, ir.dtype_of(window.array))
    if via_shared and axis == 1 and run * size < 16 and size > 1 and memory.staging_bytes != 0:
        staged = _store_via_shared(memory, step, layout, window, maps)
        if staged is not None:
            return staged
    may_transpose = len(step.shape) == 2 and layout.warps_across == 1 and not step.combine
    may_transpose = may_transpose and memory.kernel.options.stmatrix  # It is what turns the tile.
    box = _transposed_box(memory, step, window, maps) if maps and may_transpose else None
    if box:
        return _store_transposed(memory, step, layout, window, box)
    run = run if window.has_vectors(memory.arrays, axis, run) else 1

    def write(*at: Expr) -> Code:
        def value(e: Expr) -> Expr:
            return step.at(step.value, *moved(at, axis, e))

        target = step.at(window.element, *at)
        if step.combine:
            code = merge_run(target, run, value, step.combine, memory.arrangement.capability)
        else:
            code = write_run(target, run, value)
        return ir.when(step.at(window.inside, *at), code)

    code = ir.when(len(step.shape) == 2 or layout.is_first_holder(), layout.each_run(axis, run, write))
    lengths = [ir.constant(extent) for extent in window.array.shape]
    is_tiny = any(length is not None and length < max(step.shape) for length in lengths[-len(step.shape) :])
    return ir.rewrite(code, tirx.For, _written_out) if is_tiny and memory.has_producers else code


def _written_out(loop: Stmt) -> Stmt:
    """A loop as copies of its body.

    A short axis can make a guard an equation, which NVRTC solves for the counter before it unrolls. The sums
    are then indexed at run time, and so move to local memory while wgmma is still writing them.
    """
    return ir.seq([ir.substitute(loop.body, {loop.loop_var: ir.i32(n)}) for n in range(int(loop.extent))])


def _store_via_shared(
    memory: Memory, step: StoreStep, layout: Layout, window: Window, maps: tma.TensorMaps | None
) -> Code | None:
    """None for a merging store that TMA cannot make. Threads merge as well from their registers."""
    dtype = ir.dtype_of(window.array)
    size = ir.itemsize(dtype)
    on_hopper, area = memory.staging_bytes is not None, memory.staging_bytes or _piece_bytes(memory)
    width = gcd(step.shape[1] // layout.warps_across, min(area, PIECE_BYTES) // BAND // size)
    storage = Shared((BAND, width), size, swizzled=True)
    box = _store_box(maps, window, step.shape, storage, step.combine) if maps else None
    if step.combine and box is None:
        return None
    pieces, within = layout.cut(storage.shape)
    slots = area // storage.nbytes if box else 1
    if on_hopper:
        start = memory.per_warp(area, min(area, 1024), "staging")
    else:
        start = memory.per_warp(storage.nbytes, storage.alignment, "staging")
    region = Region(storage, memory.shared(dtype), start // size)
    vectors = window.has_vectors(memory.arrays, 1, storage.chunk)
    value, run = _guarded_value(step, window), within.run(1)

    def to_shared(slot: Expr, row: Expr, column: Expr) -> Code:
        def write(i: Expr, j: Expr) -> Code:
            return write_run(
                region.element(slot, i, j), run, lambda e: step.at(value, row + i, column + j + e)
            )

        def square(n: Expr) -> Code:
            # Lanes 8q to 8q+7 name the rows of quarter q.
            rows = region.element(slot, lane() % 16, n * 16 + lane() // 16 * 8)
            return _stmatrix(step, window, rows, row, column + n * 16)

        has_stmatrix = on_hopper and size == 2 and memory.kernel.options.stmatrix
        return ir.unrolled(width // 16, square) if has_stmatrix else within.each_run(1, run, write)

    def piece(band: Expr, panel: Expr) -> Code:
        row, column = band * BAND, panel * width
        number = pieces.compact().register(band, panel)
        slot = number % slots
        written = to_shared(slot, row, column)
        if box is None:
            copied = copy_out(memory, step, window, region, row, column, vectors)
            return written, sync_warp(), copied, sync_warp()
        source = region.memory[region.corner(slot, 0, 0)]
        send = (
            box.store(source, memory.uniform(row), memory.uniform(column)),
            ptx("cp.async.bulk.commit_group"),
        )
        return (
            ir.when(number >= slots, [_wait_for_reads(slots - 1), sync_warp()]),
            [written, tma.fence(), sync_warp(), ir.when(elect(), send)],
        )

    # TMA may still be reading what an earlier store left in the area.
    return [_wait_for_reads(0), sync_warp()] if on_hopper else None, pieces.compact().each(piece)


def _piece_bytes(memory: Memory) -> int:
    """Without producers a warp stages one piece, which is halved if the operands leave no room for it."""
    if memory.piece_bytes is None:
        fits = (
            round_up(memory.shared_bytes, SHARED_ALIGNMENT) + memory.warps * PIECE_BYTES <= memory.most_bytes
        )
        memory.piece_bytes = PIECE_BYTES if fits else PIECE_BYTES // 2
    return memory.piece_bytes


def _guarded_value(step: StoreStep, window: Window) -> Expr:
    """A whole piece is staged, but the value may read arrays, which end where the window does."""
    value = step.value
    zero = ir.cast(ir.dtype_of(value), 0)
    return tirx.if_then_else(window.inside, value, zero) if ir.array_reads(value) else value


def _stmatrix(
    step: StoreStep, window: Window, target: Expr, row: Expr, column: Expr, transposed: bool = False
) -> Code:
    """Write a warp's 16x16 values from (row, column) on. Each lane names a `target` of 16 bytes."""
    dtype, value = ir.dtype_of(window.array), _guarded_value(step, window)
    values, words = ir.buffer("values", (8,), dtype, data_alignment=16), ir.buffer("words", (4,), "uint32")
    order = ".trans" if transposed else ""
    instruction = f"stmatrix.sync.aligned.m8n8.x4{order}.shared.b16"
    return (
        tirx.AllocBuffer(values),
        MMA.each(lambda i, j: ir.assign(values[MMA.register(i, j)], step.at(value, row + i, column + j))),
        view(words, tirx.address_of(values[0])),
        ptx(instruction, tirx.address_of(target), *(words[q] for q in range(4))),
    )


def _transposed_box(memory: Memory, step: StoreStep, window: Window, maps: tma.TensorMaps) -> tma.Box | None:
    """A map for a wide 16-bit tile whose columns are contiguous in its array, if TMA can store it."""
    is_wide = step.shape[1] >= 4 * BAND
    has_room = (memory.staging_bytes or 0) >= TRANSPOSED.nbytes
    if not (is_wide and has_room and ir.itemsize(ir.dtype_of(window.array)) == 2):
        return None
    inside = ir.Call(window.inside.op, [*window.inside.args[2:], *window.inside.args[:2]], ret_ty="bool")
    transposed = replace(window, inside=inside, position=window.position[::-1])
    return _store_box(maps, transposed, step.shape[::-1], TRANSPOSED)


def _store_box(
    maps: tma.TensorMaps,
    window: Window,
    shape: tuple[int, ...],
    piece: Shared,
    combine: Combine | None = None,
) -> tma.Box | None:
    """A map that stores a window piece by piece, if the array's own edges are all that clip it."""
    if window.is_guarded or (combine and not has_instruction(combine, ir.dtype_of(window.array), 90)):
        return None
    box = maps.box(window, shape, piece, BAND, combine=combine)
    return box if box and box.always_clips else None


def _store_transposed(memory: Memory, step: StoreStep, layout: Layout, window: Window, box: tma.Box) -> Code:
    """A warp's 16 rows would make runs of only 32 bytes, so four warps write to each other's areas.

    Of each 64 columns, a warp gets 16 with all the warpgroup's rows, and sends them.
    """
    area, size = memory.staging_bytes or 0, TRANSPOSED.itemsize
    slots, quarter, squares = area // TRANSPOSED.nbytes, memory.warp % 4, step.shape[1] // BAND
    own, rounds = memory.per_warp(area, 1024, "staging"), -(-squares // 4)
    barrier = ptx("bar.sync", ir.u32(GROUP_BARRIER + memory.warp // 4), ir.u32(128))
    bands, _ = layout.cut((BAND, step.shape[1]))

    def region(warp: Expr) -> Region:
        return Region(
            TRANSPOSED, memory.shared(ir.dtype_of(window.array)), (own + (warp - quarter) * area) // size
        )

    def piece(band: Expr, turn: Expr) -> Code:
        number = bands.compact().register(band, 0) * rounds + turn
        slot = number % slots

        def square(n: Expr) -> Code:
            i, j = lane() % 8 + lane() // 16 * 8, quarter * BAND + lane() // 8 % 2 * 8
            code = _stmatrix(
                step, window, region(n).element(slot, i, j), band * BAND, (turn * 4 + n) * BAND, True
            )
            return ir.when(turn * 4 + n < squares, code)

        source = region(quarter).memory[region(quarter).corner(slot, 0, 0)]
        corner = (turn * 4 + quarter) * BAND, (memory.uniform(band) - quarter) * BAND
        send = (
            ir.when(turn * 4 + quarter < squares, box.store(source, *corner)),
            ptx("cp.async.bulk.commit_group"),
        )
        return (
            ir.when(number >= slots, [_wait_for_reads(slots - 1), barrier]),
            [ir.unrolled(4, square), tma.fence(), barrier, ir.when(elect(), send)],
        )

    pieces = bands.compact().each(lambda band, _: ir.unrolled(rounds, lambda turn: piece(band, turn)))
    return _wait_for_reads(0), barrier, pieces


def _wait_for_reads(pending: int) -> Expr:
    """Every lane may run this: those that started no store do not wait."""
    return ptx("cp.async.bulk.wait_group.read", pending)


def drain_tma_stores() -> Code:
    """A block's shared memory must outlive the stores that read it."""
    return _wait_for_reads(0)
