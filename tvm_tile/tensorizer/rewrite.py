"""`tt.tensorize`, and the same as a pass."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines import ENGINES
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.lowering.call_tir import as_opaque
from tvm_tile.lowering.describe import describe, uses_tiles
from tvm_tile.schedules.compute.formula import Precision
from tvm_tile.schedules.compute.op import call_compute

from .fusion import fuse
from .nests import Assignment, Mismatch, read_nest

_SCHEDULED = "tirx.is_scheduled"


class _NoMatch(Exception):
    """A function has nothing to rewrite."""


def tensorize(
    func_or_module: Any, target: Any, *, engine: str | None = None, precision: Precision = "full"
) -> Any:
    """A PrimFunc or an IRModule whose contractions and reductions are tile kernels for `target`.

    Elementwise blocks are fused into them. A function with none raises ValueError; in a module it is left
    alone. `engine` and `precision` are those of `tt.matmul`, and apply to the contractions.
    """
    if not isinstance(func_or_module, tirx.PrimFunc | tvm.IRModule):
        raise TypeError(f"tt.tensorize takes a PrimFunc or an IRModule, not {type(func_or_module).__name__}")
    if precision not in ("full", "tf32"):
        raise ValueError(f"precision must be 'full' or 'tf32', not {precision!r}")
    target = tvm.target.Target(target)
    if target.kind.name not in ("cuda", "llvm"):
        raise ValueError(f"tt.tensorize needs the target 'cuda' or 'llvm', not {target.kind.name!r}")
    if engine is not None and engine not in ENGINES:
        raise ValueError(f"engine must be one of {list(ENGINES)} or None, not {engine!r}")
    if isinstance(func_or_module, tirx.PrimFunc):
        try:
            return _rewrite(func_or_module, target, engine, precision)
        except _NoMatch as reason:
            raise ValueError(str(reason)) from None
    module = func_or_module.clone()
    for name, func in func_or_module.functions_items():
        if not isinstance(func, tirx.PrimFunc) or func.attrs.get(_SCHEDULED):
            continue
        own = func.attrs.get("target")
        if own is None or own.kind.name == target.kind.name:
            with suppress(_NoMatch):
                module[name] = _rewrite(func, target, engine, precision)
    return module


def Tensorize(target: Any = None, *, engine: str | None = None, precision: Precision = "full") -> Any:
    """`tensorize` as a pass, by default for the current target. Run it before dlight, which does the rest."""

    def transform(module: Any, _: Any) -> Any:
        own = tvm.target.Target.current(allow_none=False) if target is None else target
        return tensorize(module, own, engine=engine, precision=precision)

    return tvm.transform.module_pass(transform, opt_level=0, name="tvm_tile.Tensorize")


@dataclass(frozen=True)
class _Nest:
    """A statement of a function's body: its assignments, or else why it is left to TVM."""

    stmt: Stmt
    assignments: Sequence[Assignment] = ()
    mismatch: Mismatch | None = None

    @property
    def reason(self) -> str:
        """Why it is no reduction."""
        return str(self.mismatch or Mismatch(self.assignments[-1].name, "reduces over no axis"))


def _read(stmt: Stmt) -> _Nest:
    try:
        return _Nest(stmt, read_nest(stmt))
    except Mismatch as mismatch:
        return _Nest(stmt, mismatch=mismatch)


def _rewrite(func: Any, target: Any, engine: str | None, precision: Precision) -> Any:
    allocated, statements = open_function(func)
    nests = [_read(stmt) for stmt in statements]
    if not any(each.update() for nest in nests for each in nest.assignments):
        reasons = [nest.reason for nest in nests if nest.mismatch or nest.assignments]
        raise _NoMatch(f"tt.tensorize found no contraction or reduction: {'; '.join(reasons) or 'no blocks'}")

    code: list[Stmt] = []
    for is_read, group in groupby(nests, lambda nest: nest.mismatch is None):
        run = list(group)
        if not is_read:
            code += [_left_to_tvm(nest, func, target) for nest in run]
            continue
        others = [nest.stmt for nest in nests if not any(nest is each for each in run)]
        outputs = {*func.params, *ir.collect(others, ir.Var)}
        for formula in fuse([each for nest in run for each in nest.assignments], outputs):
            if formula.out not in outputs:
                allocated.append(formula.out)
            code.append(tirx.Evaluate(call_compute(formula, engine, precision)))

    used = [buffer for buffer in allocated if ir.mentions(code, buffer)]
    # Kernels hand arrays to each other through global memory, whatever scope the loops kept them in.
    workspaces = {x: ir.buffer(x.name, x.shape, ir.dtype_of(x), "global") for x in used}
    body = ir.seq(
        [tirx.AllocBuffer(each) for each in workspaces.values()], ir.substitute(ir.seq(code), workspaces)
    )
    result = as_opaque(func.with_body(body).with_attr("s_tir", True))
    describe(result, target)  # An engine that cannot serve is refused now, and not by the build.
    return result


def open_function(func: Any) -> tuple[list[Buffer], list[Stmt]]:
    """The buffers that a function allocates, and the statements of its body."""
    if uses_tiles(func):
        raise _NoMatch("tt.tensorize: the function has tile kernels already")
    body, allocated = func.body, []
    if isinstance(body, s_tir.SBlockRealize) and not len(body.block.iter_vars) and body.block.init is None:
        if len(body.block.match_buffers) or not ir.proves(body.predicate):
            raise _NoMatch(f"tt.tensorize: block {body.block.name_hint!r} matches buffers or has a predicate")
        body, allocated = body.block.body, list(body.block.alloc_buffers)
    statements = _without_bindings(ir.statements(body))
    if any(isinstance(stmt, tirx.DeclBuffer) for stmt in statements):
        raise _NoMatch("tt.tensorize: the function declares a view, which may share memory with its arrays")
    allocated += [stmt.buffer for stmt in statements if isinstance(stmt, tirx.AllocBuffer)]
    return allocated, [stmt for stmt in statements if not isinstance(stmt, tirx.AllocBuffer)]


def _without_bindings(statements: list[Stmt]) -> list[Stmt]:
    """The statements, with each name that the function binds replaced by its value."""
    values: dict[Expr, Expr] = {}
    others = []
    for given in statements:
        stmt = ir.substitute(given, values)
        if not isinstance(stmt, tirx.Bind):
            others.append(stmt)
        elif ir.collect(stmt.value, ir.Load) or ir.collect(stmt.value, ir.Call):
            raise _NoMatch(f"tt.tensorize: {stmt.var.name} is bound to a read or a call, outside any loop")
        else:
            values[stmt.var] = stmt.value
    return others


def _left_to_tvm(nest: _Nest, func: Any, target: Any) -> Stmt:
    """A nest as it is, or on a GPU with TVM's default binding to threads."""
    arrays = [var for var in dict.fromkeys(ir.collect(nest.stmt, ir.Var)) if tirx.is_buffer_var(var)]
    if target.kind.name != "cuda" or not arrays or _is_bound(nest.stmt):
        return nest.stmt
    root = s_tir.SBlock([], [], [], "root", nest.stmt, alloc_buffers=open_function(func)[0])
    alone = tirx.PrimFunc(func.params, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)
    try:
        with target:
            bound = s_tir.transform.DefaultGPUSchedule()(tvm.IRModule({"main": alone}))[
                "main"
            ].body.block.body
    except (RuntimeError, ValueError):
        bound = nest.stmt
    if not _is_bound(bound):
        raise _NoMatch(f"tt.tensorize: {nest.mismatch}, and TVM cannot bind it to threads")
    return bound


def _is_bound(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.For) and stmt.kind == tirx.ForKind.THREAD_BINDING
