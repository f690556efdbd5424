"""The host code around a kernel: it checks the sizes, picks a variant and launches it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines import Unsupported
from tvm_tile.engines.addressing import Arrays
from tvm_tile.engines.control_flow import Launch
from tvm_tile.engines.cpu.host_pipeline import lower as lower_for_cpu
from tvm_tile.engines.cuda import async_copy
from tvm_tile.engines.cuda.hopper import warp_roles
from tvm_tile.engines.cuda.running import defer_sums
from tvm_tile.ir import Buffer, Code, Expr, Stmt
from tvm_tile.kernel.steps import open_body, works
from tvm_tile.kernel.tree import read_body, scalar_code
from tvm_tile.ops import op_attr
from tvm_tile.tile.primitives import EDGE, FILLED, INSIDE, STRIDED
from tvm_tile.tile.ranges import MAX_EXTENT
from tvm_tile.toolchain.archs import limits

from .schedule import Planned

UNALIGNED = "tt.unaligned"
"""A function attribute: the names of the arrays that may be unaligned. The caller vouches for the rest,
so one variant of each kernel is enough."""


@dataclass(frozen=True)
class Launcher:
    """A kernel's host code as a function of pointers and scalars, and what to call it with."""

    params: list[Expr]
    args: list[Expr]
    body: Stmt
    written: frozenset[Buffer] = frozenset()
    used: frozenset[Buffer] = frozenset()
    """The function's buffers that the kernel writes, and those that it reads or writes."""


def make_launcher(planned: Planned, nest: Stmt, func: Any, target: Any) -> Launcher:
    """Lower the scheduled loops `nest` of one of `func`'s kernels."""
    axes = []
    while isinstance(nest, tirx.For):
        axes.append(nest)
        nest = nest.body
    assert isinstance(nest, s_tir.SBlockRealize)
    scalars = [
        alloc.buffer for alloc in ir.statements(nest.block.body) if isinstance(alloc, tirx.AllocBuffer)
    ]
    kernel = replace(
        planned.kernel,
        axes=[each.loop_var for each in axes],
        extents=[each.extent for each in axes],
        scalars=scalars,
    )
    kernel.body = open_body(kernel, read_body(kernel, nest.block.body))
    if planned.engine.pipeline != "host":
        kernel.body = defer_sums(kernel)
    planned = replace(planned, kernel=kernel)

    used = [region.source for region in (*nest.block.reads, *nest.block.writes)]
    used += [load.source for load in ir.collect(kernel.extents, ir.Load)]
    arrays = [each for each in dict.fromkeys(used) if each.scope() == "global"]
    roots = _roots(func, arrays)
    _check_overlap(planned, nest.block, roots)
    pointers: dict[Buffer, Expr] = {}
    fresh = {
        each for each in arrays if roots[each] not in set(func.params) and ir.constant(each.elem_offset) == 0
    }
    listed = func.attrs.get(UNALIGNED) if func.attrs else None
    skeletons: dict[str, Callable[[Planned, Arrays], Launch]] = {
        "cp.async": partial(async_copy.lower, target=target),
        "tma": warp_roles.lower,
        "host": lower_for_cpu,
    }

    def variant(aligned: bool) -> tuple[Code, Expr]:
        view = Arrays(pointers, fresh, lambda array: aligned and roots[array].name not in (listed or ()))
        launch = skeletons[planned.engine.pipeline](planned, view)
        _check_shared(planned, launch, target)
        return [launch.host, launch.code], ir.all_of(
            each for group in view.assumed.values() for each in group
        )

    code, holds = variant(aligned=True)
    if listed is not None:
        code = [ir.require(holds, f"an array that {UNALIGNED} does not list is not aligned"), code]
    elif not ir.proves(holds):
        code = ir.when(holds, code, variant(aligned=False)[0])

    blocks = prod(map(ir.i64, kernel.extents)) * planned.arrangement.cluster
    sizes = [blocks, *(ir.i64(extent) for array in arrays for extent in array.shape)]
    fits = ir.all_of(size <= MAX_EXTENT for size in sizes)
    has_blocks = ir.all_of(extent > 0 for extent in kernel.extents)
    body = ir.seq(
        ir.require(fits, f"an axis or a grid is longer than {MAX_EXTENT}"), ir.when(has_blocks, code)
    )
    host_scalars = {each for each in used if each.scope() == "local"}
    launcher = close(ir.rewrite(body, ir.Call, _lower_source), pointers, host_scalars)
    written = frozenset(roots[region.source] for region in nest.block.writes if region.source in roots)
    return replace(launcher, written=written, used=frozenset(roots.values()))


def _lower_source(call: Expr) -> Expr:
    if not any(call.op.same_as(op) for op in (EDGE, FILLED, INSIDE, STRIDED)):
        return call
    lowering = op_attr.FLowerIntrinsic("default").get(call.op)
    assert lowering is not None
    return lowering(call)


def _roots(func: Any, arrays: list[Buffer]) -> dict[Buffer, Buffer]:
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


def _check_overlap(planned: Planned, block: Any, roots: dict[Buffer, Buffer]) -> None:
    written = {region.source for region in block.writes}
    if planned.engine.pipeline == "tma":  # The producer works scalars out too, and waits for no store.
        for load in ir.array_reads(scalar_code(planned.kernel.body)):
            if load.source in written:
                raise Unsupported(
                    f"on {planned.engine.name}, a kernel cannot store to {roots[load.source].name!r} "
                    "and read a scalar from it"
                )
    for work in works(planned.kernel.body):
        for load in ir.collect(work.stmt, ir.Load) if work.kind == "copy" else ():
            if load.source in written:
                raise ValueError(
                    f"a kernel cannot store to {roots[load.source].name!r} and load an operand from it"
                )


def _check_shared(planned: Planned, launch: Launch, target: Any) -> None:
    if launch.shared_bytes and launch.shared_bytes > (most := limits(str(target.arch)).shared_per_block):
        raise Unsupported(
            f"kernel {planned.kernel.options.name!r} needs {launch.shared_bytes} bytes of shared memory, and "
            f"{target.arch} has {most}; use smaller tiles or fewer stages"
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
    # The skeletons repeat statements, and with them the variables that those define.
    body = tirx.transform.ConvertSSA()(tvm.IRModule({"main": tirx.PrimFunc([], body)}))["main"].body
    renamed = {
        var: ir.Var(ir.identifier(var.name), var.ty) for var in tirx.analysis.undefined_vars(body, list(args))
    }
    args |= {new: old for old, new in renamed.items()}
    return Launcher(list(args), list(args.values()), ir.substitute(body, renamed))
