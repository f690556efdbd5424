"""Where a CPU kernel's data lies: its arrays, its scalars, and its tiles in one thread's workspace."""

from collections.abc import Sequence

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import UNBOUNDED, Arrays
from tvm_tile.engines.instructions import view
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.kernel.tree import Kernel

from .tile_layout import CACHE_LINE, CpuArrangement
from .vector.narrow_floats import held_dtype, stored_dtype
from .vector.vectors import halves, lanes_of, ramp

IN_REGISTERS = 4
"""A tile of so few vectors lies on the stack, from where LLVM can lift it into registers."""
PAGE, STAGGER = 4096, 25 * CACHE_LINE


def _flat(name: str, dtype: str) -> Buffer:
    return ir.buffer(ir.identifier(name), (UNBOUNDED,), dtype, "global")


class Memory:
    def __init__(self, kernel: Kernel, arrangement: CpuArrangement, arrays: Arrays) -> None:
        self.arrangement, self.arrays = arrangement, arrays
        self.scalars = {
            each: ir.buffer(each.name, each.shape, held_dtype(ir.dtype_of(each))) for each in kernel.scalars
        }
        self.flat: dict[Buffer, Buffer] = {}
        """Each array that the kernel uses, as the run of memory that starts at its first element."""
        self._own: dict[str, Buffer] = {}
        self._in_place: dict[str, tuple[Buffer, Expr]] = {}

    def tile_name(self, buffer: Buffer) -> str | None:
        is_tile = buffer.scope() != "global" and buffer.name in self.arrangement.tiles
        return buffer.name if is_tile else None

    def array(self, array: Buffer) -> Buffer:
        if array not in self.flat:
            self.flat[array] = _flat(array.name, stored_dtype(ir.dtype_of(array)))
        return self.flat[array]

    def is_in_registers(self, name: str) -> bool:
        layout = self.arrangement.tiles[name]
        return layout.size <= IN_REGISTERS * self.arrangement.lanes and not layout.in_place

    def _storage(self, name: str) -> Buffer:
        if name not in self._own:
            layout = self.arrangement.tiles[name]
            is_small = self.is_in_registers(name)
            self._own[name] = (
                ir.buffer(name, (layout.size,), layout.dtype) if is_small else _flat(name, layout.dtype)
            )
        return self._own[name]

    def cells(self, name: str, position: Sequence[Expr], lanes: int) -> Expr:
        """The cells of a tile that start at a position."""
        layout = self.arrangement.tiles[name]
        buffer, pitch = self._in_place.get(name) or (self._storage(name), ir.i64(layout.pitch))
        return buffer[ramp(layout.offset(position, pitch), lanes)]

    def write(self, name: str, position: Sequence[Expr], cells: Expr) -> Code:
        layout, lanes = self.arrangement.tiles[name], lanes_of(cells)
        if not 0 < layout.panel < lanes:
            return ir.assign(self.cells(name, position, lanes), cells)
        later = list(position)  # The vector spans several panels.
        later[layout.axis] = position[layout.axis] + lanes // 2
        low, high = halves(cells)
        return self.write(name, position, low), self.write(name, later, high)

    def read_in_place(self, name: str, condition: Expr, first: Expr, pitch: Expr) -> Code:
        """From here on and if `condition` holds, a tile is the lines of an array that start at `first`."""
        layout = self.arrangement.tiles[name]
        there, here = (
            tirx.reinterpret("uint64", tirx.address_of(x)) for x in (first, self._storage(name)[0])
        )
        # LLVM is told that buffers never overlap, so the tile's own storage is reached through this one too.
        buffer, chosen = _flat(name, layout.dtype), ir.Var("pitch", "int64")
        self._in_place[name] = buffer, chosen
        return (
            view(buffer, tirx.reinterpret("handle", tirx.Select(condition, there, here))),
            tirx.Bind(chosen, tirx.Select(condition, pitch, ir.i64(layout.pitch))),
        )

    def declared(self, code: Code) -> Code:
        """`code` within the lifetime of all that it has used. Tiles can be too large for a thread's stack."""
        base = ir.Var("workspace", "handle")
        views, size = [view(flat, self.arrays.pointer(array)) for array, flat in self.flat.items()], 0
        small = [each for each in self._own.values() if each.scope() == "local"]
        large = {name: each for name, each in self._own.items() if each.scope() != "local"}
        for n, (name, buffer) in enumerate(large.items()):
            # A load waits for a recent store to the same offset in another page, so tiles start far apart.
            size += (n * STAGGER - size) % PAGE
            address = tirx.reinterpret("uint64", base) + ir.cast("uint64", size)
            views.append(view(buffer, tirx.reinterpret("handle", address)))
            layout = self.arrangement.tiles[name]
            size += layout.size * ir.itemsize(layout.dtype)
        device = ir.i32(1), ir.i32(0)  # The CPU's type and number.
        of_bytes = ir.i32(1), ir.i32(8)  # The code and the bits of uint8.
        return (
            tirx.Bind(
                base, tirx.TVMBackendAllocWorkspace(*device, ir.cast("uint64", max(size, 1)), *of_bytes)
            ),
            views,
            [tirx.AllocBuffer(each) for each in (*small, *self.scalars.values())],
            code,
            tirx.TVMBackendFreeWorkspace(*device, base),
        )
