"""Moves between registers, and conversions between address spaces."""

import numpy as np

from tvm_tile.sim.decoder import Decoder, Run, handles
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.memory.addresses import LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, WINDOW_SHIFT
from tvm_tile.sim.scalar_types import DTYPES, UNITS, Array
from tvm_tile.sim.syntax import Vector

# Constants and parameters are arrays like any other, so their addresses are already generic.
_WINDOWS = {"shared": SHARED_WINDOW, "shared::cta": SHARED_WINDOW, "shared::cluster": SHARED_WINDOW}
_WINDOWS |= {"local": LOCAL_WINDOW, "global": 0, "const": 0, "param": 0, "param::entry": 0}
_RANK_BITS = 0xFF << RANK_SHIFT


@handles("mov")
def move(d: Decoder) -> Run:
    type_, target, source = d.type(), d.operands[0], d.operands[1]
    size = DTYPES[type_].itemsize
    if isinstance(source, Vector):
        width = 8 * size // len(source.items)

        def pack(*parts: Array) -> Array:
            packed = parts[0].astype(UNITS[size])
            for i, part in enumerate(parts[1:], 1):
                packed = packed | part.astype(UNITS[size]) << i * width
            return packed

        return d.apply(pack, [d.reader(x, f"b{width}") for x in source.items])
    if isinstance(target, Vector):
        read, writers = d.reader(source, type_), [d.writer(x) for x in target.items]

        def unpack(m: Machine) -> None:
            parts = read(m).view(UNITS[size // len(writers)]).reshape(-1, len(writers))
            for write, part in zip(writers, parts.T.copy(), strict=True):
                write(m, part)

        return unpack
    return d.compute(lambda a: a, type_)


@handles("cvta")
def convert_address(d: Decoder) -> Run:
    to_space, window = d.flag("to"), _WINDOWS[d.choice(*_WINDOWS)]
    type_ = d.choice("u64")
    return d.compute(lambda a: a - window if to_space else a + window, type_)


@handles("isspacep")
def is_in_space(d: Decoder) -> Run:
    window = _WINDOWS[d.choice("shared", "shared::cta", "shared::cluster", "local", "global")] >> WINDOW_SHIFT
    if window:
        return d.compute(lambda a: a >> WINDOW_SHIFT == window, "u64")
    return d.compute(lambda a: a >> WINDOW_SHIFT > LOCAL_WINDOW >> WINDOW_SHIFT, "u64")


@handles("mapa")
def map_address(d: Decoder) -> Run:
    d.flag("shared::cluster")
    return d.compute(
        lambda a, rank: (a | _RANK_BITS) ^ _RANK_BITS | np.minimum(rank, 254) + 1 << RANK_SHIFT,
        d.type(),
        "u32",
    )


@handles("getctarank")
def rank_of_address(d: Decoder) -> Run:
    d.flag("shared::cluster")

    def rank(address: Array, own: Array) -> Array:
        field = (address & _RANK_BITS).astype(np.uint32) >> RANK_SHIFT
        return np.where(field == 0, own, field - 1)

    return d.apply(rank, [d.reader(d.operands[1], d.type()), lambda m: m.batch.special["%cluster_ctarank"]])
