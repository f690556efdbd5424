"""Spare TMA the rows past an array's end, which it fills with zeros several times as slowly as it loads."""

from dataclasses import replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cuda import tma
from tvm_tile.engines.cuda.allocation import Memory, Region
from tvm_tile.engines.instructions import ptx, sync_block, thread
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.tree import Loop, resolve, walk


class ShortRows:
    """A load whose rows stay the same through its loop.

    Once every slot has zeros past the array's end, they stay, and a shorter box loads only the other rows.
    """

    def __init__(self, memory: Memory, maps: tma.TensorMaps, box: tma.Box, region: Region, stages: int):
        self.memory, self.box, self.region, self.stages = memory, box, region, stages
        self.rows = region.storage.shape[0]
        self.remainder = ir.i32(box.window.array.shape[box.window.axis_of(0)]) % self.rows
        self.short = replace(box, tensor_map=maps.shortened(box, self.remainder))
        self.inside, self.zeroed = memory.variable("inside", self.rows), memory.variable("zeroed", 0)
        """The rows inside the array at the last load, and how many slots in a row have zeros past those."""

    @staticmethod
    def suits(memory: Memory, box: tma.Box, rows: int, loop: Loop) -> bool:
        if box.window.axis_of(0) is None or rows < 16 or not box.always_clips:
            return False
        extent, left = ir.i32(box.window.array.shape[box.window.axis_of(0)]), box.window.left(0)
        moves = ir.mentions(resolve(left, memory.definitions), loop.var)
        return loop.stages > 1 and not moves and not ir.proves(extent % rows == 0)

    def _rows_inside(self) -> Expr:
        return tirx.max(tirx.min(self.box.window.left(0), self.rows), 0)

    def load(self, slot: Expr, barrier: Expr) -> tuple[Code, Expr, Code]:
        """What chooses the box, the bytes that will land, and the load."""
        storage, inside = self.region.storage, self.inside
        set_now, now = ir.variable("now", self._rows_inside())
        has_zeros = tirx.all(self.zeroed == self.stages, tirx.any(inside == self.remainder, inside == 0))
        set_rows, rows = ir.variable("rows", tirx.Select(has_zeros, inside, self.rows))
        choice = [
            [set_now, ir.when(now != inside, [ir.assign(self.zeroed, 0), ir.assign(inside, now)]), set_rows],
            ir.assign(self.zeroed, tirx.min(self.zeroed + 1, self.stages)),
        ]

        def panels(box: tma.Box) -> Code:
            return [
                box.load(self.region.memory[self.region.corner(slot, 0, j)], 0, j, barrier, False)
                for j in range(0, storage.shape[1], storage.panel)
            ]

        code = ir.when(rows == self.rows, panels(self.box), ir.when(rows > 0, panels(self.short)))
        return choice, rows * (storage.nbytes // self.rows), code

    def zero_ahead(self) -> Code:
        """At a block's start, its threads write the zeros for its first tile, unless an array says where."""
        kernel, storage, definitions = self.memory.kernel, self.region.storage, self.memory.definitions
        first = resolve(self._rows_inside(), definitions)
        for loop in reversed([node for node in walk(kernel.body) if isinstance(node, Loop)]):
            first = ir.substitute(first, {loop.var: resolve(loop.start, definitions)})
        if ir.array_reads(first) or ir.mentions(first, *kernel.scalars):
            return None
        threads, across = 32 * self.memory.warps, storage.panel // storage.chunk
        panels = self.stages * storage.shape[1] // storage.panel

        def zero(panel: Expr, n: Expr) -> Code:
            chunk = self.inside * across + n * threads + thread()
            target = self.region.memory[
                self.region.start + (panel * self.rows * across + chunk) * storage.chunk
            ]
            write = ptx("st.shared.v4.b32", tirx.address_of(target), *[ir.u32(0)] * 4)
            return ir.when(tirx.all(thread() < threads, chunk < self.rows * across), write)

        turns = tirx.ceildiv((self.rows - self.inside) * across, threads)
        zeros = ir.rolled(turns, lambda n: ir.unrolled(panels, lambda panel: zero(panel, n)))
        done = ir.assign(self.zeroed, self.stages), tma.fence(), sync_block()
        return ir.assign(self.inside, first), ir.when(self.inside < self.rows, [zeros, done])
