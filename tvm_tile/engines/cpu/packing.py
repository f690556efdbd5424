"""Fill operands in the order that the microkernel reads them, and transpose what lies the other way."""

from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import Work

from .fused_loops import AHEAD, each_vector, ordered, target_of, value_to_store, write_out
from .interior import round_up, with_interior
from .live_extents import Live
from .llvm import rolled
from .memory import Memory
from .microkernel import OFFSETS
from .tile_layout import memory_axis
from .vector import accesses
from .vector.operators import as_type, convert, like
from .vector.vectorizer import Lanes
from .vector.vectors import bind, lanes_of, run

LINES_AHEAD = 8
"""An operand is prefetched this many lines before it is packed."""


def is_crosswise(memory: Memory, work: Work) -> bool:
    """Whether a step's array is contiguous across the lines of its tile."""
    if work.kind == "store":
        elements, across = [target_of(work)], 1 - memory.vectors.axis
    elif work.kind in ("copy", "map") and not work.reads:
        elements, across = ir.array_reads(work.stmt), 1 - memory.vectors.tiles[work.writes[0]].axis
    else:
        return False
    return memory_axis(elements, work.position) == across and work.shape[across] > 1


def _transposed(code: list[Code], vectors: list[Expr]) -> list[Expr]:
    """The columns of a matrix whose rows are `vectors`. Each round interleaves its two halves."""
    rows, width = len(vectors), lanes_of(vectors[0])
    zipped = [n // 2 + n % 2 * width for n in range(2 * width)]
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


def _crosswise(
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
            keep = [tirx.Bind(line, first + n), code, ir.assign(buffer[run(n * width, width)], vector)]
            return ir.when(first + n < counts[1 - axis], keep) if rolled_writes else keep

        code: list[Code] = [tirx.AllocBuffer(buffer), ir.loop(height, fetch)]
        columns = _transposed(code, [bind(code, buffer[run(n * width, width)]) for n in range(height)])
        if not rolled_writes:
            return code, [write(first, start + n, column) for n, column in enumerate(columns)]
        code += [ir.assign(buffer[run(n * height, height)], column) for n, column in enumerate(columns)]
        return code, ir.loop(width, lambda n: write(first, start + n, buffer[run(n * height, height)]))

    return each_vector(
        counts[1 - axis], height, lambda first: each_vector(counts[axis], width, lambda x: block(x, first))
    )


def store_crosswise(memory: Memory, live: Live, work: Work) -> Code:
    axis, sizes = memory.vectors.axis, [memory.vectors.lanes_in(extent) for extent in work.shape]

    def read(start: Expr, line: Expr) -> tuple[Code, Expr]:
        lanes = Lanes(memory, start, sizes[axis])
        return lanes.code, value_to_store(lanes, work, ordered(axis, start, line))

    def write(start: Expr, line: Expr, stored: Expr) -> Code:
        lanes = Lanes(memory, start, sizes[1 - axis])
        write_out(lanes, work, ordered(1 - axis, start, line), stored)
        return lanes.code

    dtype = ir.dtype_of(memory.array(target_of(work).source))
    return _crosswise(dtype, axis, sizes, [live.count(work, n) for n in range(2)], read, write, True)


def cells_of(memory: Memory, work: Work, axis: int, count: int, start: Expr, line: Expr) -> tuple[Code, Expr]:
    """The code for `count` cells of a step's tile along `axis`, and those cells."""
    lines, code = memory.vectors.tiles[work.writes[0]], list[Code]()
    ahead = line, lines.streams or LINES_AHEAD
    if axis != lines.axis:  # A transposition reads a vector's worth of lines at a time.
        ahead = line, max(memory.vectors.lanes, AHEAD // work.shape[axis])

    def elements(start: Expr, line: Expr, count: int) -> Expr:
        lanes = Lanes(memory, start, count)
        lanes.code, lanes.ahead = code, ahead
        return lanes.vector(work.at(work.stmt.value, *ordered(axis, start, line)))

    if not lines.is_packed:
        return code, convert(lines.dtype, elements(start, line, count))
    sharing = max(lines.per_cell)
    bits = 32 // sharing

    def on_top(values: Expr) -> Expr:
        """Each value as a word that has it in the upper `bits`, and zeros below."""
        is_float = "float" in ir.dtype_of(values)
        return as_type("uint32", values if is_float else convert("int32", values) << 32 - bits)

    if lines.per_cell[axis] > 1:
        words = on_top(elements(bind(code, start * sharing), line, sharing * count))
        cells = as_type("uint32", convert(f"uint{bits}", words >> 32 - bits))
    else:
        parts = [on_top(elements(start, line * sharing + n, count)) for n in range(sharing)]
        cells = reduce(lambda low, high: low >> bits | high, parts)
    return code, cells ^ like(cells, OFFSETS) if lines.is_offset else cells


def fill(memory: Memory, live: Live, work: Work) -> Code:
    """Give a tile its elements, in its own layout."""
    (name,) = work.writes
    lines = memory.vectors.tiles[name]
    if lines.streams:
        return None
    axis, counts = lines.axis, [live.cells(name, n) for n in range(2)]
    sizes = [memory.vectors.lanes_in(extent) for extent in lines.shape]
    choice, is_borrowed = _borrow(memory, work, counts) if lines.borrows else (None, False)

    def write(start: Expr, line: Expr, cells: Expr) -> Code:
        return memory.write(name, ordered(axis, start, line), cells)

    def line_by_line(works: list[Work]) -> Code:
        def vector(start: Expr, line: Expr) -> Code:
            code, cells = cells_of(memory, works[0], axis, sizes[axis], start, line)
            return code, write(start, line, cells)

        return rolled(
            counts[1 - axis],
            lambda line: each_vector(counts[axis], sizes[axis], lambda x: vector(x, line)),
            "line",
        )

    def read_across(start: Expr, line: Expr) -> tuple[Code, Expr]:
        return cells_of(memory, work, 1 - axis, sizes[1 - axis], start, line)

    if is_crosswise(memory, work):
        return _crosswise(lines.dtype, 1 - axis, sizes, counts, read_across, write, False)
    if lines.borrows:
        return choice, ir.when(is_borrowed, None, line_by_line([work]))
    return with_interior(memory, [work], reach_of(memory, live, name), line_by_line)


def reach_of(memory: Memory, live: Live, name: str) -> list[Expr]:
    """How many rows and columns of elements lie in the vectors of a tile that matter."""
    lines = memory.vectors.tiles[name]
    cells = [live.cells(name, axis) for axis in range(2)]
    cells[lines.axis] = round_up(cells[lines.axis], memory.vectors.lanes_in(lines.shape[lines.axis]))
    return [count * sharing for count, sharing in zip(cells, lines.per_cell, strict=True)]


def _borrow(memory: Memory, work: Work, counts: Sequence[Expr]) -> tuple[Code, Expr]:
    """The code that points a tile at its array if all that will be read lies there, and whether it does."""
    lines, out = memory.vectors.tiles[work.writes[0]], Lanes(memory)
    element, inside, _ = work.stmt.value.args
    per_cell = max(lines.per_cell)
    needed = ordered(lines.axis, counts[lines.axis] * per_cell, counts[1 - lines.axis])
    along, pitch = (accesses.step(element, work.position[n]) for n in (lines.axis, 1 - lines.axis))
    assert along is not None and pitch is not None
    conditions = [out.value(inside.args[2 * n + 1]) >= needed[n] for n in range(2)]
    is_whole = out.let(ir.all_of([*conditions, along == 1, tirx.truncmod(pitch, per_cell) == 0]))
    first = memory.array(element.source)[accesses.offset(out, work.at(element, 0, 0))]
    return [
        out.code,
        memory.borrow(work.writes[0], is_whole, first, tirx.truncdiv(pitch, per_cell)),
    ], is_whole
