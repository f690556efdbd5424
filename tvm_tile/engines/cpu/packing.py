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
from tvm_tile.tile.integers import DIVISIONS

from .fused_loops import AHEAD, each_vector, ordered, value_to_store, write_out
from .interior import round_up, units_in, with_interior
from .live_extents import LiveExtents
from .llvm import rolled
from .memory import PAGE, Memory
from .microkernel import OFFSETS, strips
from .tile_layout import CACHE_LINE, limits_of, memory_axis
from .vector import accesses
from .vector.operators import as_type, constant_like, convert
from .vector.transposition import transposed
from .vector.vectorizer import Vectorizer
from .vector.vectors import bind, ramp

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
        columns = transposed(code, [bind(code, buffer[ramp(n * width, width)]) for n in range(height)])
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
    memory: Memory, step: LoadStep, axis: int, count: int, start: Expr, line: Expr, lines_ahead: int
) -> tuple[Code, Expr]:
    """The code for `count` cells of a step's tile along `axis`, and those cells.

    Unless `lines_ahead` is 0, the code prefetches the same cells of a later line.
    """
    layout, code = memory.arrangement.tiles[step.writes[0]], list[Code]()
    ahead = (line, lines_ahead) if lines_ahead else None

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
    axis, counts = layout.axis, [live.cells(name, n) for n in range(2)]
    if layout.panel and not is_transposed(memory, step) and _divides(step.value, step.position[axis]):
        return _pack_panels(memory, live, step)
    if not is_transposed(memory, step):
        return _pack_lines(memory, live, step, ir.i32(0), counts[1 - axis], LINES_AHEAD)
    sizes = [memory.arrangement.lanes_in(extent) for extent in layout.shape]
    # A transposition reads a vector's worth of lines at a time.
    ahead = max(memory.arrangement.lanes, AHEAD // step.shape[1 - axis])

    def read(start: Expr, line: Expr) -> tuple[Code, Expr]:
        return cells_of(memory, step, 1 - axis, sizes[1 - axis], start, line, ahead)

    def write(start: Expr, line: Expr, cells: Expr) -> Code:
        return memory.write(name, ordered(axis, start, line), cells)

    return transposing(layout.dtype, 1 - axis, sizes, counts, read, write, False)


def pack_strip(memory: Memory, live: LiveExtents, step: LoadStep, first: Expr, count: Expr) -> Code:
    """Make `count` lines of a step's value, from the `first` on, the lines that its tile holds."""
    return _pack_lines(memory, live, step, first, count, 0)


def _divides(value: Expr, var: Expr) -> bool:
    return any(ir.mentions(each.a, var) for kind in DIVISIONS for each in ir.collect(value, kind))


def _pack_panels(memory: Memory, live: LiveExtents, step: LoadStep) -> Code:
    """Each panel from top to bottom, so that LLVM works out only once what depends on the column alone."""
    (name,) = step.writes
    layout = memory.arrangement.tiles[name]
    lanes = memory.arrangement.lanes_in(layout.shape[layout.axis])

    def vector(n: Expr, line: Expr) -> Code:
        start = ir.Var("start", "int32")
        code, cells = cells_of(memory, step, layout.axis, lanes, start, line, LINES_AHEAD)
        return tirx.Bind(start, n * lanes), code, memory.write(name, ordered(layout.axis, start, line), cells)

    def panel(first: Expr, width: int) -> Code:
        lines = live.cells(name, 1 - layout.axis)
        return rolled(lines, lambda line: ir.unrolled(width, lambda n: vector(first + n, line)), "line")

    return strips(units_in(live.cells(name, layout.axis), lanes), (4, 1), panel)


def _pack_lines(
    memory: Memory, live: LiveExtents, step: LoadStep, first: Expr, count: Expr, ahead: int
) -> Code:
    (name,) = step.writes
    layout = memory.arrangement.tiles[name]
    lanes = memory.arrangement.lanes_in(layout.shape[layout.axis])
    choice, is_in_place = _point_at_array(memory, live, step, first) if layout.in_place else (None, False)

    def copy(steps: list[LoadStep]) -> Code:
        def one_line(n: Expr) -> Code:
            line = ir.Var("line", "int32")

            def vector(start: Expr) -> Code:
                code, cells = cells_of(memory, steps[0], layout.axis, lanes, start, line, ahead)
                return code, memory.write(name, ordered(layout.axis, start, n), cells)

            return tirx.Bind(line, first + n), each_vector(
                live.cells(name, layout.axis), lanes, vector, unroll
            )

        unroll = 4 if steps[0] is not step else 1  # The version without tests for edges.
        return rolled(count, one_line, "line")

    copying = with_interior(memory, [step], reach_of(memory, live, name), copy)
    return choice, ir.when(is_in_place, None, copying)


def source_elements(memory: Memory, step: LoadStep, code: list[Code]) -> Callable[[Expr, Expr], Expr] | None:
    """For prefetches, the element that a step reads at any row and column, if it reads one rectangle."""
    elements = ir.array_reads(step.value)
    if len(elements) != 1:
        return None
    down, across = (accesses.step(elements[0], var) for var in step.position)
    if down is None or across is None:
        return None
    out = Vectorizer(memory)
    corner = out.let(accesses.offset(out, step.at(elements[0], 0, 0)))
    code.append(out.code)
    return lambda row, column: memory.array(elements[0].source)[
        corner + ir.i64(row) * down + ir.i64(column) * across
    ]


def reach_of(memory: Memory, live: LiveExtents, name: str) -> list[Expr]:
    """How many rows and columns of elements lie in the vectors of a tile that matter."""
    layout = memory.arrangement.tiles[name]
    cells = [live.cells(name, axis) for axis in range(2)]
    cells[layout.axis] = round_up(cells[layout.axis], memory.arrangement.lanes_in(layout.shape[layout.axis]))
    return [count * sharing for count, sharing in zip(cells, layout.per_cell, strict=True)]


def _point_at_array(memory: Memory, live: LiveExtents, step: LoadStep, line: Expr) -> tuple[Code, Expr]:
    """The code that points a tile at its array from `line` on, if it may be read there, and whether so."""
    (name,) = step.writes
    layout, out = memory.arrangement.tiles[name], Vectorizer(memory)
    element, inside, _ = step.value.args
    per_cell = max(layout.per_cell)
    needed = reach_of(memory, live, name)
    if not layout.panel:  # Its elements are read one by one, and not as whole vectors.
        needed[layout.axis] = live.cells(name, layout.axis) * per_cell
    along, pitch = (accesses.step(element, step.position[n]) for n in (layout.axis, 1 - layout.axis))
    assert along is not None and pitch is not None
    conditions = [out.value(limit) >= least for limit, least in zip(limits_of(inside), needed, strict=True)]
    conditions += [along == 1, tirx.truncmod(pitch, per_cell) == 0]
    if layout.panel:
        conditions.append(pitch == layout.panel)
    elif not layout.is_read_once:
        conditions.append(tirx.Not(lines_alias(pitch * ir.itemsize(ir.dtype_of(element)))))
    is_readable = out.let(ir.all_of(conditions))
    first = memory.array(element.source)[
        accesses.offset(out, step.at(element, *ordered(layout.axis, 0, line)))
    ]
    return [
        out.code,
        memory.read_in_place(
            name, is_readable, first, ir.i64(layout.panel) if layout.panel else tirx.truncdiv(pitch, per_cell)
        ),
    ], is_readable


def lines_alias(pitch: Expr) -> Expr:
    """Whether, with lines this many bytes apart, every line or every second one falls in one set of L1.

    A way of L1 is one page, since the cache is indexed before the address is translated.
    """
    return (pitch + CACHE_LINE) & ir.i64(PAGE // 2 - 1) < 2 * CACHE_LINE
