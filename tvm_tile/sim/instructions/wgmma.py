"""Hopper's warpgroup matrix instructions. A product is computed at issue, and hidden until its wait."""

from collections.abc import Sequence

import numpy as np

from tvm_tile.sim.decoder import Decoder, Reader, Run, handles
from tvm_tile.sim.errors import Fault
from tvm_tile.sim.layouts import descriptor_chunks
from tvm_tile.sim.machine import Machine
from tvm_tile.sim.scalar_types import DTYPES, Array
from tvm_tile.sim.syntax import Operand, Register, Vector
from tvm_tile.sim.threads import WARP, WARPGROUP

from .fragments import Fragment, as_factor, layout
from .mma import aligned, matrix_shape
from .warp import whole_units

_ROWS = 64
_WARPS = WARPGROUP // WARP


def _begin(d: Decoder) -> None:
    aligned(d, WARPGROUP)
    d.facts.features.add("wgmma")
    d.timed = True


@handles("wgmma.fence")
def fence(d: Decoder) -> Run:
    _begin(d)
    return lambda m: m.wgmma.fence(m.group)


@handles("wgmma.commit_group")
def commit(d: Decoder) -> Run:
    _begin(d)
    return lambda m: m.clocks.queues["wgmma"].commit(m.group.threads, m.clocks.now)


@handles("wgmma.wait_group")
def wait(d: Decoder) -> Run:
    _begin(d)
    pending = d.integer(d.operands[0])

    def run(m: Machine) -> None:
        m.clocks.queues["wgmma"].wait(m.group.threads, pending)
        m.wgmma.forget_finished()

    return run


def _shared_operand(
    d: Decoder, operand: Operand, rows: int, type_: str, transposed: bool, role: str
) -> Reader:
    """Reads a matrix through its descriptor, as floats by warpgroup, row and K."""
    descriptor, dtype = d.picker(operand, "s64"), DTYPES[type_]

    def read(m: Machine) -> Array:
        leaders, descriptors = m.group.units(WARPGROUP) * WARPGROUP, descriptor(m).reshape(-1, WARPGROUP)
        if (wrong := descriptors != descriptors[:, :1]).any():
            raise Fault("misuse", "a warpgroup disagrees on a descriptor", m.group.threads[wrong.argmax()])
        if (descriptors[:, 0] >> 49 & 7).any():
            raise Fault("unsupported", "a matrix descriptor with a base offset")
        addresses = descriptor_chunks(descriptors[:, 0], rows, transposed=transposed)
        threads = np.broadcast_to(leaders[:, None, None], addresses.shape)
        if role == "a":  # each warp reads its own 16 rows
            threads = threads + (np.arange(8) // 2 if transposed else np.arange(rows)[:, None] // 16) * WARP
        readers = threads.reshape(-1)
        locations = m.shared.locate(addresses.reshape(-1), 16, readers)
        chunks = m.shared.load(locations, 16, readers, "wgmma")
        for offset in range(WARP, WARPGROUP, WARP) if role == "b" else ():
            if not m.clocks.same_knowledge(leaders, leaders + offset):
                m.shared.check_readable(locations, 16, readers + offset, "wgmma")
        matrices = as_factor(chunks.view(dtype), type_).reshape(*addresses.shape[:2], -1)
        return matrices.swapaxes(1, 2) if transposed else matrices

    return read


@handles("wgmma.mma_async")
def multiply(d: Decoder) -> Run:
    _begin(d)
    (rows, columns, depth), (d_type, a_type, b_type) = matrix_shape(d), (d.type() for _ in range(3))
    if rows != _ROWS or columns % 8 or not 8 <= columns <= 256 or depth * DTYPES[a_type].itemsize != 32:
        raise d.unknown("this shape")
    accumulator, a_operand, b_operand, scale = d.operands[:4]
    in_registers, saturates = isinstance(a_operand, Vector), d.flag("satfinite")
    options = [d.integer(x) for x in d.operands[4:]]
    sign = options[0] * options[1] if options else 1
    a_transposed, b_transposed = (bool(flag) for flag in [0, 0, *options[2:]][-2:])
    shape = layout(_ROWS // _WARPS, columns, d_type, "c")
    result, addend = Fragment(d, accumulator, shape, written=True), Fragment(d, accumulator, shape)
    if in_registers:
        read_a: Reader = Fragment(d, a_operand, layout(_ROWS // _WARPS, depth, a_type, "a")).factors
    else:
        read_a = _shared_operand(d, a_operand, rows, a_type, a_transposed, "a")
    read_b = _shared_operand(d, b_operand, columns, b_type, b_transposed, "b")
    keep = d.reader(scale, "pred")
    results = _numbers(d.items(accumulator))
    inputs = _numbers(d.items(a_operand)) if in_registers else []

    def run(m: Machine) -> None:
        whole_units(m, WARPGROUP)
        m.wgmma.issue(results, inputs, m.group)
        products = (sign * read_a(m)).reshape(-1, rows, depth) @ read_b(m).swapaxes(1, 2)
        by_warp = products.reshape(-1, *shape.shape)
        result.accumulate(m, by_warp, addend, saturates=saturates, keep=keep(m))
        m.launch.tensor_core_flops += 2 * depth * products.size

    return run


def _numbers(operands: Sequence[Operand]) -> list[int]:
    return [x.number for x in operands if isinstance(x, Register)]
