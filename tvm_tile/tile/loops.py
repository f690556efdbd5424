"""A kernel's structure: its grid of blocks, its pipelined loops and its scalars."""

from typing import Any, Literal

from tvm import tirx
from tvm.runtime import ObjectConvertible

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import call

from .primitives import EDGE, LAUNCH, PIPELINE, Precision, emit, require_builder
from .sharing import compact
from .snapshots import new_scalar
from .tracing import guard_python


def grid(
    *extents: Expr,
    engine: str | None = None,
    warps: tuple[int, int] | None = None,
    lanes: Literal["split_rows", "contiguous", "interleaved"] = "split_rows",
    blocks: int | None = None,
    cluster: int = 1,
    precision: Precision = "full",
    name: str = "tiles",
    trusted: bool = False,
    pingpong: bool = False,
    stmatrix: bool = True,
    run_ahead: bool = True,
    unpack_ahead: bool = False,
    launch_dependents: bool = True,
) -> Any:
    """The loops of a kernel. Their iterations are independent blocks; the last axis varies fastest.

    `warps` is how many warps share a tile's rows and its columns, and `lanes` is the register layout of
    a BounceTile on WMMA. On wgmma, at most `blocks` blocks are launched, each taking several iterations,
    and with `cluster=2` the two blocks of the last axis share the loads that they have in common.
    With `pingpong`, two warpgroups take those iterations in turn, and each holds whole tiles.

    Four switches change only the speed. On wgmma, `stmatrix` stages 16-bit stores with that instruction,
    `run_ahead` lets threads that copy operands go on before their copies land, and `unpack_ahead` computes
    half of a loop's Query while the other half is multiplied. From sm_90 on, `launch_dependents` lets the
    next kernel start its set-up while this one runs.

    `trusted` is a promise that saves tests and barriers: no window leaves its array but at the far ends of
    its rows and columns, no element is read outside its array, no arithmetic on coordinates passes 32 bits,
    and no block stores to an element twice.
    """
    if not extents:
        raise ValueError("grid needs at least one extent")
    if cluster != 1 and ir.constant(extents[-1]) != cluster:
        raise ValueError(f"grid: with cluster={cluster}, the last extent must be {cluster}")
    if pingpong and blocks is None:
        raise ValueError("grid: pingpong needs `blocks`, so that a block has several iterations to share")
    guard_python()
    switches = pingpong, stmatrix, run_ahead, unpack_ahead, launch_dependents
    emit(LAUNCH, len(extents), name, engine, warps, lanes, blocks, cluster, precision, trusted, *switches)
    return ir.builder.grid(*map(ir.i32, extents))


def pipeline(start: Expr, stop: Expr | None = None, *, stages: int = 2) -> Any:
    """A loop like `range`, whose operands are loaded up to `stages - 1` iterations ahead of their use."""
    start, stop = (0, start) if stop is None else (start, stop)
    emit(PIPELINE, stages)
    return ir.builder.serial(ir.i32(start), ir.i32(stop))


def edge(index: Expr, start: Expr, stop: Expr) -> Expr:
    """`index < start or index >= stop`. A pipelined loop that tests it runs its interior without the test."""
    return call(EDGE, *map(ir.i32, (index, start, stop)))


def scalar(value: Expr, name: str = "scalar") -> Expr:
    """Compute `value` here, once. This is TVMScript's `name = value`, for kernels written in plain Python."""
    require_builder()
    if isinstance(value, int | float | tirx.IntImm):
        return value
    return new_scalar(name, compact(value.asobject() if isinstance(value, ObjectConvertible) else value))
