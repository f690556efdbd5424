"""Pack operands in the order that the microkernel reads them, and transpose what lies the other way."""

from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    LoadStep,
    StoreStep,
)
from tvm_tile.kernel.tree import Step

from .fused_loops import AHEAD, each_vector, ordered, value_to_store, write_out
from .interior import round_up, with_interior
from .live_extents import LiveExtents
from .llvm import rolled
from .memory import Memory
from .microkernel import OFFSETS
from .tile_layout import limits_of, memory_axis
from .vector import accesses
from .vector.operators import as_type, constant_like, convert
from .vector.vectorizer import Vectorizer
from .vector.vectors import bind, lanes_of, ramp

LINES_AHEAD = 8
"""An operand is prefetched this many lines before it is packed."""


def is_transposed(memory: Memory, step: Step) -> bool:
    """Whether a step's array, or the tile that it reads, is contiguous across the lines of its own."""
    if isinstance(step, StoreStep):
        elements, across = [step.element], 1 - memory.arrangement.axis
    elif isinstance(step, LoadStep) and not step.reads:
        elements, across = ir.array_reads(step.stmt), 1 - memory.arrangement.tiles[step.writes[0]].axis
    elif isinstance(step, LoadStep) and len(step.shape) == 2:
        return memory.arrangement.tiles[step.writes[0]].axis != memory.arrangement.axis
    else:
        return False
    return memory_axis(elements, step.position) == across and step.shape[across] > 1


def _transposed(code: list[Code], vectors: list[Expr]) -> list[Expr]:
    """The columns of a matrix whose rows are `vectors`. Each round interleaves its two halves."""
    rows, width = len(vectors), lanes_of(vectors[0])
    zipped = [lane for n in range(width) for lane in (n, width + n)]
    for _ in range(rows.bit_length() - 1 if width > 1 else 0):
        pairs = zip(vectors[: rows // 2], vectors[rows // 2 :], strict=True)
        vectors = [
            bind(code, tirx.Shuffle(pair, part))
            for pair in pairs
            for part in (zipped[:width], zipped[width:])
        ]
    if rows == width:
        return vectors
    return [
        tirx.Shuffle(vectors[n // width : -(-(n + rows) // width)], [n % width + m for m in range(rows)])
        for n in range(0, rows * width, rows)
    ]


def transposing(
    dtype: str,
    axis: int,
    sizes: Sequence[int],
    counts: Sequence[Expr],
    read: Callable[[Expr, Expr], tuple[Code, Expr]],
    write: Callable[[Expr, Expr, Expr], Code],
    rolled_writes: bool,
) -> Code:
    """Turn vectors along `axis`, from `read(start, line)`, into vectors across it, in blocks of `sizes`.

    `rolled_writes` suits a long `write`, and a `read` that must not pass the lines that `counts` names.
    """
    width, height = sizes[axis], sizes[1 - axis]

    def block(start: Expr, first: Expr) -> Code:
        buffer = ir.buffer("block", (width * height,), dtype)

        def fetch(n: Expr) -> Code:
            line = ir.Var("line", "int32")
            code, vector = read(start, line)
            keep = [tirx.Bind(line, first + n), code, ir.assign(buffer[ramp(n * width, width)], vector)]
            return ir.when(first + n < counts[1 - axis], keep) if rolled_writes else keep

        code: list[Code] = [tirx.AllocBuffer(buffer), ir.loop(height, fetch)]
        columns = _transposed(code, [bind(code, buffer[ramp(n * width, width)]) for n in range(height)])
        if not rolled_writes:
            return code, [write(first, start + n, column) for n, column in enumerate(columns)]
        code += [ir.assign(buffer[ramp(n * height, height)], column) for n, column in enumerate(columns)]
        return code, ir.loop(width, lambda n: write(first, start + n, buffer[ramp(n * height, height)]))

    return each_vector(
        counts[1 - axis], height, lambda first: each_vector(counts[axis], width, lambda x: block(x, first))
    )


def store_transposed(memory: Memory, live: LiveExtents, step: StoreStep) -> Code:
    axis, sizes = memory.arrangement.axis, [memory.arrangement.lanes_in(extent) for extent in step.shape]

    def read(start: Expr, line: Expr) -> tuple[Code, Expr]:
        lanes = Vectorizer(memory, start, sizes[axis])
        return lanes.code, value_to_store(lanes, step, ordered(axis, start, line))

    def write(start: Expr, line: Expr, stored: Expr) -> Code:
        lanes = Vectorizer(memory, start, sizes[1 - axis])
        write_out(lanes, step, ordered(1 - axis, start, line), stored)
        return lanes.code

    dtype = ir.dtype_of(memory.array(step.array))
    return transposing(dtype, axis, sizes, [live.count(step, n) for n in range(2)], read, write, True)


def cells_of(
    memory: Memory, step: LoadStep, axis: int, count: int, start: Expr, line: Expr
) -> tuple[Code, Expr]:
    """The code for `count` cells of a step's tile along `axis`, and those cells."""
    layout, code = memory.arrangement.tiles[step.writes[0]], list[Code]()
    ahead = line, layout.streamed_lines or LINES_AHEAD
    if axis != layout.axis:  # A transposition reads a vector's worth of lines at a time.
        ahead = line, max(memory.arrangement.lanes, AHEAD // step.shape[axis])

    def elements(start: Expr, line: Expr, count: int) -> Expr:
        lanes = Vectorizer(memory, start, count)
        lanes.code, lanes.ahead = code, ahead
        return lanes.vector(step.at(step.value, *ordered(axis, start, line)))

    if not layout.shares_cells:
        return code, convert(layout.dtype, elements(start, line, count))
    sharing = max(layout.per_cell)
    bits = 32 // sharing

    def on_top(values: Expr) -> Expr:
        """Each value as a word that has it in the upper `bits`, and zeros below."""
        is_float = "float" in ir.dtype_of(values)
        return as_type("uint32", values if is_float else convert("int32", values) << 32 - bits)

    if layout.per_cell[axis] > 1:
        words = on_top(elements(bind(code, start * sharing), line, sharing * count))
        cells = as_type("uint32", convert(f"uint{bits}", words >> 32 - bits))
    else:
        parts = [on_top(elements(start, line * sharing + n, count)) for n in range(sharing)]
        cells = reduce(lambda low, high: low >> bits | high, parts)
    return code, cells ^ constant_like(cells, OFFSETS) if layout.is_offset else cells


def pack(memory: Memory, live: LiveExtents, step: LoadStep) -> Code:
    """Give a tile its elements, in its own layout."""
    (name,) = step.writes
    layout = memory.arrangement.tiles[name]
    if layout.streamed_lines:
        return None
    axis, counts = layout.axis, [live.cells(name, n) for n in range(2)]
    sizes = [memory.arrangement.lanes_in(extent) for extent in layout.shape]
    choice, is_in_place = _point_at_array(memory, step, counts) if layout.in_place else (None, False)

    def write(start: Expr, line: Expr, cells: Expr) -> Code:
        return memory.write(name, ordered(axis, start, line), cells)

    def line_by_line(steps: list[LoadStep]) -> Code:
        def vector(start: Expr, line: Expr) -> Code:
            code, cells = cells_of(memory, steps[0], axis, sizes[axis], start, line)
            return code, write(start, line, cells)

        return rolled(
            counts[1 - axis],
            lambda line: each_vector(counts[axis], sizes[axis], lambda x: vector(x, line)),
            "line",
        )

    def read_across(start: Expr, line: Expr) -> tuple[Code, Expr]:
        return cells_of(memory, step, 1 - axis, sizes[1 - axis], start, line)

    if is_transposed(memory, step):
        return transposing(layout.dtype, 1 - axis, sizes, counts, read_across, write, False)
    if layout.in_place:
        return choice, ir.when(is_in_place, None, line_by_line([step]))
    return with_interior(memory, [step], reach_of(memory, live, name), line_by_line)


def reach_of(memory: Memory, live: LiveExtents, name: str) -> list[Expr]:
    """How many rows and columns of elements lie in the vectors of a tile that matter."""
    layout = memory.arrangement.tiles[name]
    cells = [live.cells(name, axis) for axis in range(2)]
    cells[layout.axis] = round_up(cells[layout.axis], memory.arrangement.lanes_in(layout.shape[layout.axis]))
    return [count * sharing for count, sharing in zip(cells, layout.per_cell, strict=True)]


def _point_at_array(memory: Memory, step: LoadStep, counts: Sequence[Expr]) -> tuple[Code, Expr]:
    """The code that points a tile at its array if all that will be read lies there, and whether it does."""
    layout, out = memory.arrangement.tiles[step.writes[0]], Vectorizer(memory)
    element, inside, _ = step.value.args
    per_cell = max(layout.per_cell)
    needed = ordered(layout.axis, counts[layout.axis] * per_cell, counts[1 - layout.axis])
    along, pitch = (accesses.step(element, step.position[n]) for n in (layout.axis, 1 - layout.axis))
    assert along is not None and pitch is not None
    conditions = [out.value(limit) >= least for limit, least in zip(limits_of(inside), needed, strict=True)]
    is_whole = out.let(ir.all_of([*conditions, along == 1, tirx.truncmod(pitch, per_cell) == 0]))
    first = memory.array(element.source)[accesses.offset(out, step.at(element, 0, 0))]
    return [
        out.code,
        memory.read_in_place(step.writes[0], is_whole, first, tirx.truncdiv(pitch, per_cell)),
    ], is_whole
