"""WMMA. The ISA leaves its fragments opaque; they are laid out here as `mma.sync`'s are, as on sm_80."""

from functools import cache

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.addresses import check_alignment
from tvm_tile.sim.scalar_types import DTYPES, UNITS, Array
from tvm_tile.sim.syntax import Operand
from tvm_tile.sim.threads import WARP

from .fragments import Fragment, Layout, layout
from .mma import aligned, matrix_shape, product
from .spaces import Space
from .warp import whole_units

_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16), (16, 16, 8), (8, 8, 4))


def _shape(d: Decoder) -> tuple[int, int, int]:
    aligned(d)
    shape = matrix_shape(d)
    if shape not in _SHAPES:
        raise d.unknown("this shape")
    return shape


class _Tile:
    """A fragment's matrix in memory, as chunks of up to 16 bytes in the order that hardware moves them."""

    def __init__(self, shape: Layout, role: str, transposed: bool) -> None:
        elements = np.arange(len(shape.positions)).reshape(shape.shape)
        lines = elements.T if transposed else elements
        self.line_length, self.line_bytes = lines.shape[1], lines.shape[1] * shape.dtype.itemsize
        self.chunk = min(16, self.line_bytes)
        # A pass through the banks takes 8 lines of 16 bytes, or of a 32-bit accumulator 4 lines of 32.
        wide = 2 if role == "c" and shape.dtype.itemsize >= 4 else 1
        chunks = np.arange(len(lines) * self.line_bytes // self.chunk).reshape(len(lines), -1, wide)
        order = chunks.swapaxes(0, 1).reshape(-1)
        self.line, column = np.divmod(order, self.line_bytes // self.chunk)
        self.offset = column * self.chunk
        self.lane = np.arange(len(order)) % WARP
        self.elements = lines.reshape(len(order), -1)[order].reshape(-1)  # as they come from memory
        self.positions = np.argsort(self.elements)[shape.positions]


_tile = cache(_Tile)


class _Access:
    """What `wmma.load` and `wmma.store` have in common."""

    def __init__(self, d: Decoder, address: Operand) -> None:
        rows, columns, depth = _shape(d)
        role = d.choice("a", "b", "c", "d").replace("d", "c")
        extents = {"a": (rows, depth), "b": (columns, depth), "c": (rows, columns)}[role]
        self.layout = layout(*extents, d.type(), role)
        self.tile = _tile(self.layout, role, (d.choice("row", "col") == "col") != (role == "b"))
        self.space = Space(d)
        self._address = d.address(address)
        self._stride = d.picker(d.operands[2], "s32") if len(d.operands) > 2 else None

    def chunks(self, m: Machine) -> tuple[Array, Array]:
        """The address of each chunk, and the thread that it is put down to."""
        tile, leaders = self.tile, whole_units(m, WARP) * WARP
        start = _same_in_warp(m, self._address(m), "address")
        stride = _same_in_warp(m, self._stride(m), "stride") if self._stride else np.array([tile.line_length])
        pitch = stride.astype(np.int64) * self.layout.dtype.itemsize
        check_alignment(start, min(32, tile.line_bytes), leaders, "the matrix's")
        if (wrong := pitch % tile.chunk != 0).any():
            detail = f"a stride of {pitch[wrong.argmax()]} bytes is not a multiple of {tile.chunk}"
            raise Fault("misaligned", detail, leaders[wrong.argmax()])
        addresses = start[:, None] + (pitch[:, None] * tile.line + tile.offset)
        return addresses.reshape(-1), (leaders[:, None] + tile.lane).reshape(-1)


def _same_in_warp(m: Machine, values: Array, name: str) -> Array:
    lanes = values.reshape(-1, WARP)
    if (wrong := lanes != lanes[:, :1]).any():
        raise Fault("misuse", f"the lanes of a warp disagree on the {name}", m.group.threads[wrong.argmax()])
    return lanes[:, 0]


@handles("wmma.load")
def load(d: Decoder) -> Run:
    access = _Access(d, d.operands[1])
    target = Fragment(d, d.operands[0], access.layout, written=True)

    def run(m: Machine) -> None:
        addresses, threads = access.chunks(m)
        chunks = access.space.load(m, addresses, access.tile.chunk, threads, np.arange(len(threads)))
        elements = chunks.view(UNITS[access.layout.dtype.itemsize])
        target.assign(m, target.deal(m, elements, access.tile.positions))

    return run


@handles("wmma.store")
def store(d: Decoder) -> Run:
    access = _Access(d, d.operands[0])
    source = Fragment(d, d.operands[1], access.layout)

    def run(m: Machine) -> None:
        addresses, threads = access.chunks(m)
        matrices = source.matrices(m)
        elements = matrices.reshape(len(matrices), -1).take(access.tile.elements, axis=1)
        chunks = elements.reshape(-1).view(UNITS[access.tile.chunk])
        access.space.store(m, addresses, chunks, threads, np.arange(len(threads)))

    return run


@handles("wmma.mma")
def multiply(d: Decoder) -> Run:
    shape = _shape(d)
    d.choice("row", "col")
    d.choice("row", "col")
    types = [d.type(), d.type()]
    if any(modifier in DTYPES for modifier in d.modifiers):
        return product(d, shape, [*types, d.type(), d.type()])
    return product(d, shape, [types[0], "f16", "f16", types[1]])
