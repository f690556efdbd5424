"""Move matrices between global and shared memory with ordinary threads, 16 bytes at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import ALIGNMENT, UNBOUNDED, Window
from tvm_tile.engines.instructions import move, predicate, ptx, view
from tvm_tile.engines.layout import Layout
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
)
from tvm_tile.kernel.tree import Loop, Step, resolve
from tvm_tile.tile.primitives import STRIDED
from tvm_tile.tile.reduce_range import strides_of

from .allocation import Memory


@dataclass(frozen=True)
class Chunks:
    """One thread's 16-byte chunks of a shared matrix: a column of each panel, in rows so far `apart`."""

    storage: Shared
    row: Expr
    column: Expr
    apart: int

    @staticmethod
    def of(storage: Shared, thread: Expr, threads: int) -> "Chunks":
        across = storage.panel // storage.chunk
        row = thread // across
        if not storage.swizzled and across < 8:
            # Eight lanes write together. With padding, rows this far apart are in different banks.
            row = row // 8 * 8 + row % (8 // across) * across + row % 8 // (8 // across)
        return Chunks(storage, row, thread % across * storage.chunk, threads // across)

    @staticmethod
    def down(storage: Shared, thread: Expr, threads: int) -> "Chunks":
        """With neighbouring lanes in neighbouring rows, for a source that is contiguous that way."""
        apart = threads // (storage.panel // storage.chunk)
        return Chunks(storage, thread % apart, thread // apart * storage.chunk, apart)

    @property
    def across(self) -> int:
        """How many neighbouring lanes share each row."""
        return self.storage.panel // self.storage.chunk

    @property
    def panels(self) -> int:
        return self.storage.shape[1] // self.storage.panel

    @property
    def count(self) -> int:
        return -(-self.storage.shape[0] // self.apart) * self.panels

    def number(self, down: Expr, right: Expr) -> Expr:
        """A chunk's index in the order of `each`."""
        return down // self.apart * self.panels + right // self.storage.panel

    def each(self, body: Callable[[Expr, Expr], Code], unroll: int | None = None) -> Code:
        """`body(down, right)` for each chunk's distance from the thread's first: all unrolled, or so many."""
        rows, panels, count = self.storage.shape[0], self.panels, self.count

        def one(n: Expr) -> Code:
            down = n // panels * self.apart
            exists = rows % self.apart == 0 or self.row + down < rows
            return ir.when(exists, body(down, n % panels * self.storage.panel))

        if unroll:
            return ir.loop(count, one, annotations={"pragma_unroll": unroll})
        return ir.unrolled(count, one)


class Vectors:
    """A thread's chunks of a window in global memory.

    Left to itself, the compiler works out each chunk's address anew. In a loop, `follow` keeps
    the first chunk's, from which the others are one instruction away.
    """

    def __init__(self, memory: Memory, step: Step, window: Window, chunks: Chunks) -> None:
        self.memory, self.step, self.window, self.chunks = memory, step, window, chunks
        self.cursor: Expr | None = None
        self.row_starts: ir.Buffer | None = None
        """The addresses of the gathered rows that this thread has looked up."""

    def _moved(self, address: Expr, axis: int, count: Expr) -> Code:
        """Move an address `count` steps along an axis of the array."""
        storage = self.chunks.storage
        if axis == len(self.window.array.shape) - 1:
            return ir.assign(address, address + count * storage.itemsize)
        # Counted in chunks, a stride fits 32 bits, and the move is one instruction.
        stride = self.memory.fixed(ir.i32(strides_of(self.window.array)[axis] // storage.chunk))
        return ptx("mad.wide.s32", address, stride, ir.i32(16 * count), address)

    def follow(self, loop: Loop) -> tuple[Code, Code]:
        """Keep the address from one iteration to the next, if the window moves evenly: (start, advance)."""
        origin = [resolve(index, self.memory.definitions) for index in self.window.origin()]
        moves = [ir.constant(ir.substitute(at, {loop.var: loop.var + 1}) - at) for at in origin]
        if any(count is None or abs(count) >= 2**27 for count in moves) or self.window.axis_of(0) is None:
            return None, None
        element = self.step.at(self.window.element, self.chunks.row, self.chunks.column)
        element = ir.substitute(resolve(element, self.memory.definitions), {loop.var: loop.start})
        self.cursor = self.memory.variable("cursor", ir.i64(0))
        advance = [self._moved(self.cursor, axis, count) for axis, count in enumerate(moves) if count]
        return ir.assign(self.cursor, tirx.reinterpret("uint64", tirx.address_of(element))), advance

    def ends_with(self, loop: Loop) -> bool:
        """Whether the window lies outside its array in every iteration after a loop's last."""
        if self.cursor is None:
            return False
        for axis in (0, 1):
            count = resolve(self.window.valid(axis), self.memory.definitions)
            at_end = ir.substitute(count, {loop.var: loop.start + loop.count})
            next_ = ir.substitute(count, {loop.var: loop.var + 1})
            if self.window.proves(ir.simplify(at_end) <= 0) and ir.proves(next_ <= count):
                return True
        return False

    def look_up(self) -> Code:
        """Find where gathered rows start. The lanes that share rows each look up some, for all of them."""
        chunks, window = self.chunks, self.window
        if window.axis_of(0) is not None or chunks.across == 1:
            return None
        count = -(-chunks.count // chunks.panels // chunks.across)
        self.row_starts = starts = self.memory.spare_words("row_starts", count, "uint64")

        def one(n: Expr) -> Code:
            turn = n * chunks.across + chunks.column // chunks.storage.chunk
            row = tirx.min(chunks.row + turn * chunks.apart, chunks.storage.shape[0] - 1)
            start = tirx.address_of(self.step.at(window.element, row, 0))
            return ir.assign(starts[n], tirx.reinterpret("uint64", start))

        return ir.unrolled(count, one)

    def _each_gathered(self, starts: ir.Buffer, one: Callable[[Expr, Expr, Expr], Code]) -> Code:
        """`one(down, right, row_start)` for each chunk, in a loop, since a producer has few registers."""
        chunks, code = self.chunks, []

        def row(n: int, turn: Expr) -> Code:
            shuffled = tirx.op.tvm_warp_shuffle(ir.u32(0xFFFFFFFF), starts[n], turn, chunks.across, 32)
            set_start, start = ir.variable("start", shuffled)
            down, rows = (n * chunks.across + turn) * chunks.apart, chunks.storage.shape[0]
            panels = ir.unrolled(chunks.panels, lambda p: one(down, p * chunks.storage.panel, start))
            return set_start, ir.when(rows % chunks.apart == 0 or chunks.row + down < rows, panels)

        for n in range(int(starts.shape[0])):
            turns = min(chunks.across, chunks.count // chunks.panels - n * chunks.across)
            code.append(ir.loop(turns, partial(row, n), annotations={"pragma_unroll": 2}))
        return code

    def each(
        self, body: Callable[..., Code], row: Expr = 0, column: Expr = 0, unroll: int | None = None
    ) -> Code:
        """`body(down, right, element, inside)` for each chunk of the part that starts at (row, column)."""
        chunks, window, rows_axis = self.chunks, self.window, self.window.axis_of(0)
        i, j = row + chunks.row, column + chunks.column
        set_rows, rows = ir.variable("rows", window.valid(0))
        set_columns, columns = ir.variable("columns", window.valid(1))

        def one(down: Expr, right: Expr, row_start: Expr | None = None) -> Code:
            inside = tirx.all(i + down < rows, j + right < columns)
            if window.is_guarded:
                inside = self.step.at(window.inside, i + down, j + right)
            if row_start is not None:
                line, declaration = line_at(window, row_start)
                return declaration, body(down, right, line[j + right], inside)
            if self.cursor is None:
                return body(down, right, self.step.at(window.element, i + down, j + right), inside)
            assert rows_axis is not None
            set_address, address = ir.variable("address", self.cursor)
            line, declaration = line_at(window, address)
            return (
                [set_address, ir.when(down > 0, self._moved(address, rows_axis, down))],
                declaration,
                body(down, right, line[right], inside),
            )

        if self.row_starts is None:
            return set_rows, set_columns, chunks.each(one, unroll)
        return set_rows, set_columns, self._each_gathered(self.row_starts, one)


def line_at(window: Window, address: Expr) -> tuple[ir.Buffer, Code]:
    """The window's array from an address on, and its declaration."""
    line = ir.buffer("line", (UNBOUNDED,), ir.dtype_of(window.array), "global")
    return line, view(line, tirx.reinterpret("handle", ir.cast("uint64", address)))


class Copy:
    """Loads an operand's slots. Where its window allows, it only starts cp.async copies."""

    def __init__(
        self, memory: Memory, step: CopyStep, thread: Expr, threads: int, tf32: bool = False
    ) -> None:
        self.memory, self.step, self.region = memory, step, memory.region(step.writes[0])
        self.value = to_tf32(step.value) if tf32 else step.value
        self.chunks, window = Chunks.of(self.region.storage, thread, threads), memory.source_of(step)
        self.vectors = None
        is_plain = is_plain_copy(step) and not tf32
        if window and is_plain and window.has_vectors(memory.arrays, 1, self.region.storage.chunk):
            self.vectors = Vectors(memory, step, window, self.chunks)
        elif window and window.axis_of(0) == len(window.array.shape) - 1:
            self.chunks = Chunks.down(self.region.storage, thread, threads)

    def look_up(self) -> Code:
        """What `into` may do ahead of time, before its slot is free. Call it first or not at all."""
        return self.vectors.look_up() if self.vectors else None

    def into(self, slot: Expr, unroll: int | None = None) -> Code:
        """Wholly unrolled, it keeps each chunk's address in registers, which a producer warp is short of."""
        chunks, step = self.chunks, self.step

        def target(down: Expr, right: Expr) -> Expr:
            return self.region.element(slot, chunks.row + down, chunks.column + right)

        def start(down: Expr, right: Expr, source: Expr, inside: Expr) -> Code:
            to, outside = tirx.address_of(target(down, right)), predicate(tirx.Not(inside))
            return ptx("cp.async.cg.shared.global.L2::128B", to, tirx.address_of(source), 16, outside)

        def compute(down: Expr, right: Expr) -> Code:
            i, j = chunks.row + down, chunks.column + right
            return write_run(
                target(down, right), chunks.storage.chunk, lambda e: step.at(self.value, i, j + e)
            )

        return self.vectors.each(start, unroll=unroll) if self.vectors else chunks.each(compute, unroll or 2)

    def through_registers(self) -> tuple[Code, Code]:
        """The copy without cp.async, as its loads and its stores. Step between them hides the loads' wait."""
        if self.vectors is None:
            return None, self.into(0)
        chunks = self.chunks
        held = self.memory.spare_words("held", 4 * chunks.count)

        def words(down: Expr, right: Expr) -> list[Expr]:
            return [held[4 * chunks.number(down, right) + n] for n in range(4)]

        def load(down: Expr, right: Expr, source: Expr, inside: Expr) -> Code:
            own = words(down, right)
            read = ptx("ld.global.v4.b32", *own, tirx.address_of(source))
            return [ir.assign(word, 0) for word in own], ir.when(inside, read)

        def store(down: Expr, right: Expr) -> Code:
            target = self.region.element(0, chunks.row + down, chunks.column + right)
            return move(target, words(down, right)[0], 4)

        return self.vectors.each(load), chunks.each(store)


def to_tf32(value: Expr) -> Expr:
    """A float32 whose first 19 bits are the nearest tf32, with ties to even as in TMA."""
    bits = tirx.reinterpret("uint32", value)
    nudged = bits + ir.u32(0xFFF) + (bits >> ir.u32(13) & ir.u32(1))
    return tirx.Select(tirx.isnan(value), value, tirx.reinterpret("float32", nudged))


def vector_length(layout: Layout, axis: int, dtype: str) -> int:
    """How many of a thread's neighbouring elements along an axis one access can move."""
    return min(layout.run(axis), ALIGNMENT // ir.itemsize(dtype))


def write_run(target: Expr, count: int, value: Callable[[Expr], Expr]) -> Code:
    """Write `value(0)` to `value(count - 1)` from `target` on, in one access."""
    values = ir.buffer("values", (count,), ir.dtype_of(target), data_alignment=16)
    write = move(target, values[0], count)
    if target.source.scope() == "global" and count * ir.itemsize(ir.dtype_of(target)) == ALIGNMENT:
        # Under a row stride that is known only at run time, NVRTC would cut a plain copy into four.
        words = ir.buffer("words", (4,), "uint32")
        store = ptx("st.global.v4.b32", tirx.address_of(target), *(words[n] for n in range(4)))
        write = view(words, tirx.address_of(values[0])), store
    return tirx.AllocBuffer(values), ir.unrolled(count, lambda e: ir.assign(values[e], value(e))), write


def is_plain_copy(step: CopyStep) -> bool:
    """Whether a load from a window casts nothing and fills with zeros, as the copy units do."""
    return ir.is_call(step.value, STRIDED) and ir.is_zero(step.value.args[2])


def commit() -> Expr:
    return ptx("cp.async.commit_group")


def wait(pending: int) -> Expr:
    """Wait until at most `pending` of this thread's groups of copies are unfinished."""
    return ptx("cp.async.wait_group", pending)
