"""`mma.sync`, and the instructions that move its 8x8 tiles."""

import re

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import UNITS, Array
from tvm_tile.sim.threads import WARP

from .fragments import Fragment, layout
from .spaces import Space
from .warp import converge, whole_units

_BYTE_SHAPES = ((8, 8, 16), (16, 8, 16), (16, 8, 32))
_SHAPES = {
    "f16": ((16, 8, 8), (16, 8, 16)),
    "bf16": ((16, 8, 8), (16, 8, 16)),
    "tf32": ((16, 8, 4), (16, 8, 8)),
    "f64": ((8, 8, 4), (16, 8, 4), (16, 8, 8), (16, 8, 16)),
    "s8": _BYTE_SHAPES,
    "u8": _BYTE_SHAPES,
    "e4m3": _BYTE_SHAPES[1:],
    "e5m2": _BYTE_SHAPES[1:],
}
_TRANSPOSED = np.arange(64).reshape(8, 8).T.reshape(-1)


def aligned(d: Decoder, width: int = WARP) -> None:
    d.choice("sync")
    d.choice("aligned")
    converge(d, width)


def matrix_shape(d: Decoder) -> tuple[int, int, int]:
    for modifier in d.modifiers:
        if found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            d.modifiers.remove(modifier)
            return int(found[1]), int(found[2]), int(found[3])
    raise d.unknown("no shape")


def product(d: Decoder, shape: tuple[int, int, int], types: list[str]) -> Run:
    """D = A B + C, on the four operands and their four types in that order."""
    rows, columns, depth = shape
    result = Fragment(d, d.operands[0], layout(rows, columns, types[0], "c"), written=True)
    a = Fragment(d, d.operands[1], layout(rows, depth, types[1], "a"))
    b = Fragment(d, d.operands[2], layout(columns, depth, types[2], "b"))
    addend = Fragment(d, d.operands[3], layout(rows, columns, types[3], "c"))
    saturates = types[0] == "s32" and d.flag("satfinite")
    d.flag("rn")

    def run(m: Machine) -> None:
        products = a.factors(m) @ b.factors(m).swapaxes(1, 2)
        result.accumulate(m, products, addend, saturates=saturates)
        m.launch.tensor_core_flops += 2 * depth * products.size

    return run


@handles("mma")
def multiply(d: Decoder) -> Run:
    aligned(d)
    if [d.choice("row", "col"), d.choice("row", "col")] != ["row", "col"]:
        raise d.unknown("the layouts must be .row.col")
    shape, types = matrix_shape(d), [d.type() for _ in range(4)]
    if shape not in _SHAPES.get(types[1], ()):
        raise d.unknown(f"this shape of .{types[1]}")
    return product(d, shape, types)


def _tiles(d: Decoder) -> tuple[int, bool]:
    aligned(d)
    d.choice("m8n8")
    d.choice("b16")
    return 1 if d.name == "movmatrix" else int(d.choice("x1", "x2", "x4")[1]), d.flag("trans")


def _transposed(tiles: Array) -> Array:
    return tiles.reshape(-1).view(np.uint16).reshape(-1, 64).take(_TRANSPOSED, axis=1).reshape(-1)


def _row_lanes(m: Machine, values: Array, count: int) -> Array:
    """The part of the running threads' values that belongs to the lanes which name a row."""
    whole_units(m, WARP)
    return values.reshape(-1, WARP)[:, : 8 * count].reshape(-1)


@handles("ldmatrix")
def load_tiles(d: Decoder) -> Run:
    (count, transposes), space, address = _tiles(d), Space(d), d.address(d.operands[1])
    writers = [d.writer(x) for x in d.items(d.operands[0])]
    if len(writers) != count:
        raise d.unknown(f"expected {count} registers")

    def run(m: Machine) -> None:
        threads = _row_lanes(m, m.group.threads, count)
        rows = space.load(m, _row_lanes(m, address(m), count), 16, threads, threads)
        words = (_transposed(rows) if transposes else rows).view(np.uint32).reshape(-1, count, WARP)
        for write, values in zip(writers, m.spread(words.swapaxes(0, 1).reshape(count, -1)), strict=True):
            write(m, values)

    return run


@handles("stmatrix")
def store_tiles(d: Decoder) -> Run:
    (count, transposes), space, address = _tiles(d), Space(d), d.address(d.operands[0])
    sources = [d.picker(x, "b32") for x in d.items(d.operands[1])]
    if len(sources) != count:
        raise d.unknown(f"expected {count} registers")

    def run(m: Machine) -> None:
        threads = _row_lanes(m, m.group.threads, count)
        words = np.stack([source(m).reshape(-1, WARP) for source in sources], axis=1).reshape(-1)
        rows = (_transposed(words) if transposes else words).view(UNITS[16])
        space.store(m, _row_lanes(m, address(m), count), rows, threads)

    return run


@handles("movmatrix")
def transpose_tile(d: Decoder) -> Run:
    _tiles(d)
    source, write = d.picker(d.operands[1], "b32"), d.writer(d.operands[0])

    def run(m: Machine) -> None:
        whole_units(m, WARP)
        write(m, m.spread(_transposed(source(m)).view(np.uint32)))

    return run
