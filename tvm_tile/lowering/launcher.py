"""The host code around a kernel: it checks the sizes, picks a variant and launches it."""

from dataclasses import dataclass
from math import prod
from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.engine import Arranged
from tvm_tile.ir import Buffer, Code, Expr, Stmt
from tvm_tile.kernel.steps import CopyStep, steps_in
from tvm_tile.ops import op_attr
from tvm_tile.tile.primitives import EDGE, FILLED, INSIDE, STRIDED
from tvm_tile.tile.ranges import MAX_EXTENT

from .shared_memory import check_shared_memory

UNALIGNED = "tt.unaligned"
"""A function attribute: the names of the arrays that may be unaligned. The caller vouches for the rest,
so one variant of each kernel is enough."""


@dataclass(frozen=True)
class Launcher:
    """A kernel's host code as a function of pointers and scalars, and what to call it with."""

    params: list[Expr]
    args: list[Expr]
    body: Stmt


@dataclass(frozen=True)
class Pipelined:
    """A kernel's variants, and what they take from the function."""

    code: Code
    pointers: dict[Buffer, Expr]
    roots: dict[Buffer, Buffer]
    """For each array that the kernel reads or writes, the buffer whose memory it is a view of."""
    written: frozenset[Buffer]
    """The roots that it writes."""
    host_scalars: set[Buffer]


def pipeline_kernel(arranged: Arranged, nest: Stmt, func: Any, target: Any) -> Pipelined:
    """The code for aligned arrays and, if they may not be, for any. `nest` is the kernel as scheduled."""
    while isinstance(nest, tirx.For):
        nest = nest.body
    used = [region.source for region in (*nest.block.reads, *nest.block.writes)]
    used += [load.source for load in ir.collect(arranged.kernel.extents, ir.Load)]
    arrays = [each for each in dict.fromkeys(used) if each.scope() == "global"]
    roots = roots_of(func, arrays)
    _check_overlap(arranged, nest.block, roots)
    pointers: dict[Buffer, Expr] = {}
    params = set(func.params)
    fresh = {each for each in arrays if roots[each] not in params and ir.constant(each.elem_offset) == 0}
    unaligned = func.attrs.get(UNALIGNED) if func.attrs else None

    def variant(aligned: bool) -> tuple[Code, Expr]:
        """The code, and what it assumes."""
        view = Arrays(pointers, fresh, lambda array: aligned and roots[array].name not in (unaligned or ()))
        variant = arranged.engine.pipeline(arranged, view, target)
        check_shared_memory(arranged, variant, func, target)
        assumptions = [each for group in view.assumed.values() for each in group]
        return [variant.host, variant.code], ir.all_of(assumptions)

    code, is_aligned = variant(aligned=True)
    if unaligned is not None:
        code = [ir.require(is_aligned, f"an array that {UNALIGNED} does not list is not aligned"), code]
    elif not ir.proves(is_aligned):
        code = ir.when(is_aligned, code, variant(aligned=False)[0])
    written = frozenset(roots[region.source] for region in nest.block.writes if region.source in roots)
    return Pipelined(code, pointers, roots, written, {each for each in used if each.scope() == "local"})


def make_launcher(arranged: Arranged, pipelined: Pipelined) -> Launcher:
    extents = arranged.kernel.extents
    blocks = prod(map(ir.i64, extents)) * arranged.arrangement.cluster
    sizes = [blocks, *(ir.i64(extent) for array in pipelined.roots for extent in array.shape)]
    fits = ir.all_of(size <= MAX_EXTENT for size in sizes)
    body = ir.seq(
        ir.require(fits, f"an axis or a grid is longer than {MAX_EXTENT}"),
        ir.when(ir.all_of(extent > 0 for extent in extents), pipelined.code),
    )
    return close(ir.rewrite(body, ir.Call, _lower_source), pipelined.pointers, pipelined.host_scalars)


def _lower_source(call: Expr) -> Expr:
    if not any(call.op.same_as(op) for op in (EDGE, FILLED, INSIDE, STRIDED)):
        return call
    lowering = op_attr.FLowerIntrinsic("default").get(call.op)
    assert lowering is not None
    return lowering(call)


def roots_of(func: Any, arrays: list[Buffer]) -> dict[Buffer, Buffer]:
    """For each array, the buffer whose memory it is a view of."""
    parents = {}
    for decl in ir.collect(func.body, tirx.DeclBuffer):
        parents[decl.buffer] = next(filter(tirx.is_buffer_var, ir.collect(decl.data, ir.Var)), None)
    roots = {}
    for array in arrays:
        roots[array] = array
        while parents.get(roots[array]) is not None:
            roots[array] = parents[roots[array]]
    return roots


def _check_overlap(arranged: Arranged, block: Any, roots: dict[Buffer, Buffer]) -> None:
    written = {region.source for region in block.writes}
    for step in steps_in(arranged.kernel.body):
        for load in ir.array_reads(step.value) if isinstance(step, CopyStep) else ():
            if load.source in written:
                raise ValueError(
                    f"a kernel cannot store to {roots[load.source].name!r} and load an operand from it"
                )


def close(body: Stmt, pointers: dict[Buffer, Expr], host_scalars: set[Buffer]) -> Launcher:
    """Turn all that `body` takes from its function into parameters."""
    args: dict[Expr, Expr] = {}
    starts = []
    for array, pointer in pointers.items():
        base = ir.Var(pointer.name + "_base", "handle")
        args[base] = array.data
        offset = ir.cast("uint64", ir.i64(array.elem_offset) * ir.itemsize(ir.dtype_of(array)))
        starts.append(
            tirx.Bind(pointer, tirx.reinterpret("handle", tirx.reinterpret("uint64", base) + offset))
        )
    passed: dict[Buffer, Expr] = {}

    def by_value(load: Expr) -> Expr:
        if load.source not in host_scalars:
            return load
        if [ir.constant(extent) for extent in load.source.shape] != [1]:
            raise ValueError(f"a kernel cannot read the local array {load.source.name!r} of its function")
        if load.source not in passed:
            passed[load.source] = ir.Var(ir.identifier(load.source.name), ir.dtype_of(load))
            args[passed[load.source]] = load.source[0]
        return passed[load.source]

    body = ir.rewrite(ir.seq(starts, body), ir.Load, by_value)
    # The pipelines repeat statements, and with them the variables that those define.
    body = tirx.transform.ConvertSSA()(tvm.IRModule({"main": tirx.PrimFunc([], body)}))["main"].body
    counters = [loop.loop_var for loop in ir.collect(body, tirx.For) if ir.is_cuda_type(loop.loop_var.name)]
    body = ir.substitute(body, {var: ir.Var(ir.identifier(var.name), var.ty) for var in counters})
    renamed = {
        var: ir.Var(ir.identifier(var.name), var.ty) for var in tirx.analysis.undefined_vars(body, list(args))
    }
    args |= {new: old for old, new in renamed.items()}
    return Launcher(list(args), list(args.values()), ir.substitute(body, renamed))
