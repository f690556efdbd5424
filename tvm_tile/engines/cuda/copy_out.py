"""Copy a warp's piece of a tile from shared to global memory, where TMA does not."""

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Window
from tvm_tile.engines.instructions import lane, move, ptx, view
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    StoreStep,
)
from tvm_tile.tile.reduce_range import strides_of

from .allocation import Memory, Region
from .copies import Chunks, Vectors, line_at


def copy_out(
    memory: Memory, step: StoreStep, window: Window, region: Region, row: Expr, column: Expr, vectors: bool
) -> Code:
    """Copy the piece in `region` to (row, column) of the window. `vectors` says that its rows are aligned."""
    storage = region.storage
    chunks, width = Chunks.of(storage, lane(), 32), storage.shape[1]

    def vector(down: Expr, right: Expr, target: Expr, inside: Expr) -> Code:
        source = region.element(0, chunks.row + down, chunks.column + right)
        return ir.when(inside, move(target, source, storage.chunk))

    def scalar(n: Expr) -> Code:
        i, j = (n * 32 + lane()) // width, (n * 32 + lane()) % width
        target = step.at(window.element, row + i, column + j)
        return ir.when(
            step.at(window.inside, row + i, column + j), ir.assign(target, region.element(0, i, j))
        )

    if vectors:
        return Vectors(memory, step, window, chunks).each(vector, row, column)
    is_dense = ir.proves(strides_of(window.array)[-1] == 1) and storage.itemsize in (2, 4)
    if is_dense and window.axis_of(0) is not None and not window.is_guarded:
        return _copy_words(step, window, region, row, column)
    return ir.rolled(storage.shape[0] * width // 32, scalar)


def _copy_words(step: StoreStep, window: Window, region: Region, row: Expr, column: Expr) -> Code:
    """Copy a piece whose rows start anywhere, 4 bytes for each lane.

    A row of 16-bit values that starts within a word is read one element further on, and its ends go alone.
    """
    storage, rows_axis = region.storage, window.axis_of(0)
    assert rows_axis is not None
    per_word = 4 // storage.itemsize
    across = storage.shape[1] // per_word
    set_rows, rows = ir.variable("rows", window.valid(0) - row)
    set_columns, columns = ir.variable("columns", tirx.min(window.valid(1) - column, storage.shape[1]))

    def address(i: Expr, j: Expr) -> tuple[Code, Expr]:
        element = step.at(window.element, row + i, column + j)
        return ir.variable("address", tirx.reinterpret("uint64", tirx.address_of(element)))

    def skipped(start: Expr) -> Expr:
        return ir.i32(ir.u32(start) >> ir.u32(1) & ir.u32(1)) if per_word == 2 else ir.i32(0)

    first_row, first_column, apart = lane() // across, lane() % across * per_word, 32 // across
    set_start, start = address(first_row, first_column)
    stride = ir.cast("uint64", strides_of(window.array)[rows_axis] * (apart * storage.itemsize))

    # Rows two apart start alike.
    skips = [skipped(start), skipped(start + stride)]
    values = ir.buffer(
        "values", (storage.shape[0] // apart * per_word,), ir.dtype_of(window.array), data_alignment=16
    )
    words = ir.buffer("words", (storage.shape[0] // apart,), "uint32")

    def read(n: int) -> Code:
        i, j = first_row + n * apart, first_column + skips[n % 2]
        return [
            ir.assign(values[n * per_word + e], region.element(0, i, (j + e) % storage.shape[1]))
            for e in range(per_word)
        ]

    def write(n: int) -> Code:
        target = start + stride * ir.cast("uint64", n) + ir.cast("uint64", 2 * skips[n % 2])
        inside = tirx.all(first_row + n * apart < rows, first_column + skips[n % 2] + per_word <= columns)
        return ptx("st.global.b32", tirx.reinterpret("handle", target), words[n], pred=inside)

    # With all the reads first and no branch, their waits overlap.
    turns = range(storage.shape[0] // apart)
    code = [
        [set_rows, set_columns, set_start, tirx.AllocBuffer(values), view(words, tirx.address_of(values[0]))],
        [read(n) for n in turns],
        [write(n) for n in turns],
    ]
    if per_word == 1:
        return code
    # An end is left over if its word has no other element of the piece.
    i, is_last = lane() // 2, lane() % 2
    j = is_last * (columns - 1)
    set_end, end = address(i, j)
    line, declaration = line_at(window, end)
    is_alone = tirx.all(i < rows, columns > 0, skipped(end) != is_last)
    return code, set_end, ir.when(is_alone, [declaration, ir.assign(line[0], region.element(0, i, j))])
