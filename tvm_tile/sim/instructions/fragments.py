"""Matrices held in a warp's registers."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from tvm_tile.sim.decoder import Decoder
from tvm_tile.sim.layouts import fragment
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, UNITS, Array, bits_of, widen
from tvm_tile.sim.syntax import Operand, Register
from tvm_tile.sim.threads import WARP

from .warp import whole_units

_CACHED_OPERANDS = 48


class Layout:
    """How a matrix of one type is dealt out to registers. K runs along the rows of both A and B."""

    def __init__(self, rows: int, columns: int, type_: str, role: str) -> None:
        self.shape, self.type, self.dtype = (rows, columns), type_, DTYPES[type_]
        self.word = max(self.dtype.itemsize, 4)  # a register's size
        packed = self.word // self.dtype.itemsize
        tiles = fragment(rows, columns, 2 if role == "c" else packed, across_first=role == "b")
        by_register = tiles.reshape(len(tiles), WARP, -1, packed).transpose(0, 2, 1, 3)
        self.positions = by_register.reshape(-1)  # of each element, in register order
        self.registers = rows * columns // (WARP * packed)
        self.words = np.argsort(self.positions[::packed])  # the registers' words, in matrix order


layout = cache(Layout)


def as_factor(elements: Array, type_: str) -> Array:
    """Multiplicands as floats. Sums of 32 products of bytes are exact in f32."""
    if type_ == "tf32":
        return np.asarray(bits_of(elements) & 0xFFFFE000).view(np.float32)
    return widen(elements)


class Fragment:
    """A vector operand that holds a matrix."""

    def __init__(self, d: Decoder, operand: Operand, shape: Layout, *, written: bool = False) -> None:
        self.layout, items = shape, d.items(operand)
        # WMMA's f16 operands always have 8 registers, so a smaller matrix is there more than once.
        if len(items) != shape.registers and not (d.name.startswith("wmma") and len(items) == 8):
            raise d.unknown(f"expected {shape.registers} registers, not {len(items)}")
        self._writers = [d.writer(x) for x in items] if written else []
        self._readers = (
            [] if written else [d.reader(x, f"b{8 * shape.word}") for x in items[: shape.registers]]
        )
        self._numbers = [x.number for x in items[: shape.registers] if isinstance(x, Register)]

    def words(self, m: Machine) -> list[Array]:
        return [read(m) for read in self._readers]

    def matrices(self, m: Machine) -> Array:
        """One matrix for each running warp, in its own dtype."""
        warps, shape = whole_units(m, WARP), self.layout
        words = np.empty((len(warps), shape.registers, WARP), UNITS[shape.word])
        for i, register in enumerate(self.words(m)):
            lanes = register if len(register) == 1 else register.reshape(-1, WARP)
            words[:, i] = lanes if m.group.full or len(register) == 1 else lanes[warps]
        ordered = words.reshape(len(warps), -1).take(shape.words, axis=1)
        return ordered.view(shape.dtype).reshape(-1, *shape.shape)

    def factors(self, m: Machine) -> Array:
        """`matrices` as floats. A fragment usually meets several others, so recent ones are kept."""
        sources: Sequence[object] = (m.group, self.layout, *(m.registers[n] for n in self._numbers))
        key = tuple(map(id, sources))
        if key in m.operand_cache:
            return m.operand_cache[key][1]
        values = as_factor(self.matrices(m), self.layout.type)
        if len(self._numbers) == self.layout.registers:
            if len(m.operand_cache) == _CACHED_OPERANDS:
                del m.operand_cache[next(iter(m.operand_cache))]
            m.operand_cache[key] = sources, values  # holding the sources keeps their ids their own
        return values

    def deal(self, m: Machine, matrices: Array, positions: Array | None = None) -> Array:
        """The running warps' matrices in register order, by warp of the batch, register and element."""
        order = self.layout.positions if positions is None else positions
        dealt = matrices.reshape(-1, len(order)).take(order, axis=1)
        if not m.group.full:
            dealt, running = np.zeros((m.batch.size // WARP, len(order)), dealt.dtype), dealt
            dealt[m.group.units(WARP)] = running
        return dealt.reshape(len(dealt), self.layout.registers, -1)

    def assign(self, m: Machine, dealt: Array) -> None:
        registers = np.ascontiguousarray(dealt.view(UNITS[self.layout.word]).swapaxes(0, 1))
        columns = list(registers.reshape(len(registers), -1))
        for i, write in enumerate(self._writers):
            write(m, columns[i % len(columns)])

    def accumulate(
        self,
        m: Machine,
        products: Array,
        addend: "Fragment",
        *,
        saturates: bool = False,
        keep: Array | None = None,
    ) -> None:
        """Set this to the products plus `addend`; or plus nothing in threads where `keep` is false."""
        dtype, old = self.layout.dtype, addend.words(m)
        if keep is not None and not keep.all():
            old = [np.where(keep, word, 0) for word in old]
        if dtype == addend.layout.dtype and dtype.itemsize >= 4 and not saturates:
            dealt = self.deal(m, products.astype(dtype, copy=False))
            for i, (write, word) in enumerate(zip(self._writers, old, strict=True)):
                lanes = word.view(dtype).reshape(-1, min(len(word), WARP))
                write(m, (dealt[:, i] + lanes).reshape(-1))
            return
        before = np.stack([np.broadcast_to(word, m.batch.size) for word in old]).reshape(len(old), -1, WARP)
        words = before.swapaxes(0, 1)[m.group.units(WARP)].reshape(len(products), -1)
        total = products.reshape(len(products), -1).astype(np.float64)
        total += np.ascontiguousarray(words.take(addend.layout.words, axis=1)).view(addend.layout.dtype)
        if saturates:
            total = total.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        self.assign(m, self.deal(m, total.astype(dtype)))
