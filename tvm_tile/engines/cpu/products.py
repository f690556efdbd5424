"""What every form of product shares: its operands, and the loop of one register tile.

The "wide" operand shares the result's vector axis, and the "narrow" one is broadcast. Positions count cells.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import CopyStep, LoadStep, ProductStep
from tvm_tile.kernel.tree import Step

from .fused_loops import ordered
from .interior import units_in
from .live_extents import LiveExtents
from .llvm import add_pair_products, add_quad_products, in_order, rolled, vacate
from .memory import Memory
from .microkernel import Sums, halving, panel_vectors, pieces
from .vector.vectors import lanes_of, vector_type

PART = 256
"""So many steps are summed apart, since each addition to a large total would round coarsely."""
_TURN = 16
"""The steps for which half of a tile has the registers."""

Factor = Callable[[Expr, Expr], Expr]
"""A vector, from its row or column in a register tile, and the step."""
WideFactor = Callable[[Expr, Expr], tuple[Code, Expr]]
"""The same, after the code that computes it."""
Prefetches = Callable[[Expr], Code]
"""What a loop prefetches at a step."""


class Operand:
    def __init__(self, memory: Memory, name: str, depth_axis: int, steps: Sequence[Step]) -> None:
        self.memory, self.name, self.depth_axis = memory, name, depth_axis
        self.layout = memory.arrangement.tiles[name]
        self._loads = [each for each in steps if isinstance(each, LoadStep) and name in each.writes]

    @property
    def load(self) -> LoadStep:
        """The step that gives it its value, for a layout that leaves the loading to the product."""
        return self._loads[0]

    @property
    def is_copied(self) -> bool:
        """Whether its value comes from arrays alone."""
        return any(isinstance(each, CopyStep) for each in self._loads)

    def position(self, line: Expr, k: Expr) -> tuple[Expr, Expr]:
        return ordered(self.depth_axis, k, line)

    def cells(self, line: Expr, k: Expr, lanes: int) -> Expr:
        return self.memory.cells(self.name, self.position(line, k), lanes)


class Product:
    """One step's tiles. Its result has `lines` of `length` cells, of which only the live ones matter."""

    def __init__(self, memory: Memory, live: LiveExtents, step: ProductStep, steps: Sequence[Step]) -> None:
        self.memory, self.live, self.result = memory, live, step.accumulator
        self.isa, self.axis = memory.arrangement.isa, memory.arrangement.axis
        left = Operand(memory, step.left, 0 if step.transpose_a else 1, steps)
        right = Operand(memory, step.right, 1 if step.transpose_b else 0, steps)
        self.narrow, self.wide = (left, right) if self.axis == 1 else (right, left)
        result, wide = memory.arrangement.tiles[self.result], self.wide.layout
        self.dtype, self.lanes = result.dtype, memory.arrangement.lanes_in(wide.shape[wide.axis])
        self.lines, self.length = result.shape[1 - self.axis], result.shape[self.axis]
        self.live_lines = live.cells(self.result, 1 - self.axis)
        self.live_length = live.cells(self.result, self.axis)
        self.depth = live.cells(self.narrow.name, self.narrow.depth_axis)
        self.per_cell = max(wide.per_cell)

    @property
    def live_vectors(self) -> Expr:
        return units_in(self.live_length, self.lanes)

    @property
    def widths(self) -> list[int]:
        """Those of the register tiles of outer products, in vectors, the widest first."""
        return halving(panel_vectors(self.isa, self.length // self.lanes))

    def result_cells(self, line: Expr, along: Expr, lanes: int) -> Expr:
        return self.memory.cells(self.result, ordered(self.axis, along, line), lanes)

    def add(self, line: Expr, along: Expr, value: Expr) -> Code:
        cells = self.result_cells(line, along, lanes_of(value))
        return ir.assign(cells, cells + value)

    def _multiply_add(self, total: Expr, a: Expr, b: Expr) -> Expr:
        add = {2: add_pair_products, 4: add_quad_products}.get(self.per_cell)
        return add(total, a, b) if add else a * b + total

    def register_tile(
        self,
        shape: tuple[int, int],
        steps: Expr,
        narrow: Factor,
        wide: WideFactor,
        keep: Callable[[Sums], Code],
        prefetches: Prefetches = lambda _: None,
        unroll: int = 1,
        rest: tuple[Expr, WideFactor] | None = None,
    ) -> Code:
        """A tile of vectors sums `narrow(row, step) * wide(column, step)`, and `keep` takes the sums.

        It prefetches once in every `unroll` steps, if its sums fit the registers. `rest` is a later
        end, with the wide factor up to it.
        """
        sums = Sums(*shape, self.dtype, self.lanes)
        if sums.height * sums.width >= self.isa.registers:
            return sums.declare(), self._by_halves(sums, steps, narrow, wide), keep(sums)
        row = ir.buffer("row", (sums.width,), vector_type(self.wide.layout.dtype, self.lanes))

        is_large = 2 * sums.height * sums.width >= self.isa.registers
        is_whole = self.lanes * ir.itemsize(self.dtype) == self.isa.vector_bytes
        is_pinned = is_large and is_whole and unroll > 1 and self.isa.name.startswith("avx")
        index = partial(ir.cast, ir.dtype_of(ir.i32(steps) if isinstance(steps, int) else steps))

        def step(k: Expr, wide: WideFactor = wide) -> Code:
            def fetch(j: Expr) -> Code:
                code, cells = wide(j, k)
                return code, ir.assign(row[j], cells)

            def multiply(i: Expr, j: Expr, total: Expr) -> Code:
                added = self._multiply_add(total, narrow(i, k), row[j])
                return ir.assign(total, in_order(added) if is_pinned else added)

            def column(j: Expr) -> Code:
                return fetch(j), ir.unrolled(sums.height, lambda i: multiply(i, j, sums.at(i, j)))

            if (
                sums.height + 1
            ) * sums.width >= self.isa.registers:  # No registers are left for the whole row.
                return ir.unrolled(sums.width, column)
            return ir.unrolled(sums.width, fetch), sums.each(multiply)

        def some_steps(n: Expr) -> Code:
            first = index(n) * unroll
            return prefetches(first), ir.unrolled(unroll, lambda u: step(first + index(u)))

        turns = steps >> unroll.bit_length() - 1 if unroll > 1 else steps
        loops = [rolled(turns, some_steps, "k")]
        if unroll > 1:
            loops.append(
                rolled(steps - turns * unroll, lambda k: step(index(turns * unroll) + index(k)), "k")
            )
        if rest is not None:
            end, last = rest
            loops.append(rolled(end - steps, lambda k: [prefetches(steps + k), step(steps + k, last)], "k"))
        # Each product starts from zero and is added at the end, which keeps rounding errors small.
        edge = vacate(self.isa) if is_large else None
        return edge, tirx.AllocBuffer(row), sums.declare(), loops, keep(sums), edge

    def _by_halves(self, sums: Sums, steps: Expr, narrow: Factor, wide: WideFactor) -> Code:
        """For more sums than registers. The halves take turns, so `wide` is still read about in order."""
        width = sums.width // 2

        def half(start: Expr, count: Expr, first: Expr) -> Code:
            def add(i: Expr, j: Expr, total: Expr) -> Code:
                return ir.assign(sums.at(i, first + j), sums.at(i, first + j) + total)

            return self.register_tile(
                (sums.height, width),
                count,
                lambda i, k: narrow(i, start + k),
                lambda j, k: wide(first + j, start + k),
                lambda part: part.each(add),
            )

        def turn(start: Expr, count: Expr) -> Code:
            return rolled(2, lambda n: half(start, count, n * width), "half")

        return pieces(0, steps, _TURN, turn)
