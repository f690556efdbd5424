"""Compute a tile element by element, into registers or into shared memory."""

from functools import partial
from math import ceil, gcd

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import ALIGNMENT
from tvm_tile.engines.instructions import move, thread
from tvm_tile.engines.layout import Layout, moved
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    MapStep,
)

from .allocation import Memory
from .copies import vector_length, write_run


def map_to_shared(step: MapStep, layout: Layout) -> Code:
    """Each thread writes the elements that it would hold."""
    run = vector_length(layout, 1, ir.dtype_of(step.tile))
    return layout.each_run(1, run, partial(_write_run, step, run))


def map_between_shared(step: MapStep, threads: int) -> Code:
    """A tile of any shape, from others in shared memory. Neighbouring threads write neighbouring vectors."""
    rows, columns = step.shape
    run = gcd(columns, ALIGNMENT // ir.itemsize(ir.dtype_of(step.tile)))
    in_row = columns // run

    def turn(n: Expr) -> Code:
        index = n * threads + thread()
        return ir.when(index < rows * in_row, _write_run(step, run, index // in_row, index % in_row * run))

    return ir.loop(ceil(rows * in_row / threads), turn, annotations={"pragma_unroll": 2})


def _write_run(step: MapStep, run: int, i: Expr, j: Expr) -> Code:
    return write_run(step.tile[i, j], run, lambda e: step.at(step.value, i, j + e))


def map_in_registers(memory: Memory, step: MapStep, layout: Layout) -> Code:
    window = memory.source_of(step)
    if window is not None:
        for axis in range(len(step.shape)):
            run = vector_length(layout, axis, ir.dtype_of(window.array))
            if window.has_vectors(memory.arrays, axis, run):
                return _load_vectors(memory, step, layout, axis, run)
    return map_by_element(step, layout)


def map_by_element(step: MapStep, layout: Layout) -> Code:
    return layout.each(lambda *at: step.at(step.stmt, *at))


def _load_vectors(memory: Memory, step: MapStep, layout: Layout, axis: int, run: int) -> Code:
    value = step.value
    element, inside, fill = (value.value if isinstance(value, tirx.Cast) else value).args

    def read_pairs(*at: Expr) -> Code:
        """A bfloat16 widens from its word in one instruction. By way of 16-bit registers it takes more."""
        words = ir.buffer("words", (run // 2,), "uint32", data_alignment=16)
        fills = ir.buffer("fills", (run,), "bfloat16", data_alignment=16)

        def widen(e: int) -> Code:
            bits = words[e // 2] & ir.u32(0xFFFF0000) if e % 2 else words[e // 2] << ir.u32(16)
            return ir.assign(step.tile[tuple(moved(at, axis, e))], tirx.reinterpret("float32", bits))

        return (
            [tirx.AllocBuffer(words), tirx.AllocBuffer(fills)],
            ir.unrolled(run, lambda e: ir.assign(fills[e], fill)),
            move(words[0], fills[0], run),
            ir.when(step.at(inside, *at), move(words[0], step.at(element, *at), run)),
            [widen(e) for e in range(run)],
        )

    def read(*at: Expr) -> Code:
        values = ir.buffer("values", (run,), ir.dtype_of(element), data_alignment=16)
        return (
            tirx.AllocBuffer(values),
            ir.unrolled(run, lambda e: ir.assign(values[e], fill)),
            ir.when(step.at(inside, *at), move(values[0], step.at(element, *at), run)),
            ir.unrolled(run, lambda e: ir.assign(step.tile[tuple(moved(at, axis, e))], values[e])),
        )

    widens = (ir.dtype_of(element), ir.dtype_of(value)) == ("bfloat16", "float32")
    return layout.each_run(axis, run, read_pairs if widens else read)
