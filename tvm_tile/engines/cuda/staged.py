"""Read Staged tiles with ldmatrix, where each lane needs just the words that it would be dealt."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.instructions import lane, ptx, view
from tvm_tile.engines.layout import Layout, mma_operand
from tvm_tile.engines.storage import Dense, Shared
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.steps import (
    MapStep,
)

from .allocation import Memory


def map_with_matrices(memory: Memory, step: MapStep, layout: Layout) -> Code | None:
    """The code for a map in an accumulator's layout, if it reads any Staged tile in that way."""
    if len(step.shape) != 2 or layout.warps_across > 1:
        return None
    loads: dict[Buffer, list[Expr]] = {}
    for load in ir.collect(step.value, ir.Load):
        loads.setdefault(load.source, []).append(load)
    dealt = {tile: _dealt_columns(memory, step, tile, reads) for tile, reads in loads.items()}
    held = {tile: _Held(tile, layout, columns) for tile, columns in dealt.items() if columns}
    if not held:
        return None

    def from_registers(load: Expr) -> Expr:
        return held[load.source].element(*load.indices) if load.source in held else load

    code = layout.each(lambda *at: ir.rewrite(step.at(step.stmt, *at), ir.Load, from_registers))
    return [each.load() for each in held.values()], code


def _dealt_columns(memory: Memory, step: MapStep, tile: Buffer, reads: list[Expr]) -> range | None:
    """The columns that are read, if a lane reads just its own rows, and its own word of each 16 bytes."""
    storage = None if tile.scope() == "global" else memory.arrangement.storage.get(tile.name)
    if not isinstance(storage, Shared) or isinstance(storage, Dense) or storage.itemsize not in (2, 4):
        return None
    if storage.shape[0] != step.shape[0]:
        return None
    (i, j), per_word, seen = step.position, 4 // storage.itemsize, set[int]()
    for read in reads:
        if not ir.same(read.indices[0], i):
            return None
        columns = [ir.constant(ir.substitute(read.indices[1], {j: ir.i32(n)})) for n in range(step.shape[1])]
        for n, column in enumerate(columns):
            # Four lanes take turns at pairs of columns, and must all use the same register.
            turn = n // 2 % 4
            first = columns[n - 2 * turn]
            if first is None or first // per_word % 4 or column != first + turn * per_word:
                return None
            seen.add(first + turn * per_word)
    span, width = range(min(seen), max(seen) + 1), 2 * storage.chunk
    is_whole = len(seen) == len(span) and span.start % width == span.stop % width == 0
    return span if is_whole and span.start >= 0 and span.stop <= storage.shape[1] else None


class _Held:
    """A warp's rows of a Staged tile, in registers."""

    def __init__(self, tile: Buffer, layout: Layout, columns: range) -> None:
        self.first = columns.start
        self.tile, self.atom = tile, mma_operand(ir.itemsize(ir.dtype_of(tile)))
        bands, _ = layout.cut((16, layout.shape[1]))
        self.pieces = Layout().repeat(1, len(columns) // self.atom.shape[1]).tiled(bands)
        self.layout = self.atom.tiled(self.pieces)
        self.registers = ir.buffer("staged", (self.layout.registers,), ir.dtype_of(tile), data_alignment=16)

    def element(self, i: Expr, j: Expr) -> Expr:
        return self.registers[self.layout.register(i, j - self.first)]

    def load(self) -> Code:
        width, held = self.atom.shape[1], ir.buffer("words", (4 * self.pieces.registers,), "uint32")

        def piece(band: Expr, across: Expr) -> Code:
            # Lanes 8q to 8q+7 name the rows of quarter q.
            column = self.first + across * width + lane() // 16 * (width // 2)
            rows = self.tile[band * 16 + lane() % 16, column]
            words = [held[4 * self.pieces.register(band, across) + q] for q in range(4)]
            return ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16", *words, tirx.address_of(rows))

        return (
            tirx.AllocBuffer(self.registers),
            view(held, tirx.address_of(self.registers[0])),
            self.pieces.each(piece),
        )
