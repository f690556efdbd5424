"""Write whole ops out in tile primitives."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr, Stmt
from tvm_tile.ops import arguments, call
from tvm_tile.tile.integers import define_integers
from tvm_tile.tile.keys import DESCRIBE, EXPAND, TRUSTED
from tvm_tile.tile.primitives import LAUNCH

DESCRIBED = "tt.described"
"""The attribute of a function that `describe` has made. Its trusted parts can no longer be told apart."""
SOURCE = "tt.source"
"""The attribute of a function whose kernels have become blocks. Its value is an `edits.Source`."""


def uses_tiles(func: Any) -> bool:
    """Whether a function calls a whole op or a tile primitive, or holds the blocks that those became."""
    if not isinstance(func, tirx.PrimFunc):
        return False
    if func.attrs and SOURCE in func.attrs:
        return True
    calls = (stmt.value for stmt in ir.collect(func.body, tirx.Evaluate) if isinstance(stmt.value, ir.Call))
    ops = {call.op for call in calls if isinstance(call.op, tvm.ir.Op)}
    return any(op.same_as(LAUNCH) or DESCRIBE.get(op) or EXPAND.get(op) for op in ops)


def describe(func: Any, target: Any) -> Any:
    """`func` with its integer arithmetic defined, and each whole op replaced by its description."""
    if func.attrs and DESCRIBED in func.attrs:
        return func
    return func.with_body(_describe(define_integers(func.body), target)).with_attr(DESCRIBED, True)


def _describe(body: Stmt, target: Any) -> Stmt:
    def replace(stmt: Stmt) -> Stmt:
        is_op = isinstance(stmt.value, ir.Call) and isinstance(stmt.value.op, tvm.ir.Op)
        write = DESCRIBE.get(stmt.value.op) if is_op else None
        if write is None:
            return stmt
        with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
            write(arguments(stmt.value), target)
        written = builder.get().body
        if TRUSTED.get(stmt.value.op):
            written = ir.replace_calls(written, LAUNCH, _trusted)
        else:
            written = define_integers(written)
        return _describe(written, target)

    return ir.rewrite(body, tirx.Evaluate, replace)


def _trusted(launch: Expr) -> Expr:
    return call(LAUNCH, **vars(arguments(launch)) | {"trusted": True})


def join_sizes(func: Any) -> Any:
    """Make one variable of the sizes that a function asserts to be equal, so that kernels can rely on it."""
    buffers = filter(tirx.is_buffer_var, func.params)
    sizes = {size for buffer in buffers for size in buffer.shape} - set(func.params)
    body = func.body.block.body if isinstance(func.body, s_tir.SBlockRealize) else func.body
    conditions = [stmt.condition for stmt in ir.statements(body) if isinstance(stmt, tirx.AssertStmt)]
    same: dict[Expr, Expr] = {}
    for condition in conditions:
        if isinstance(condition, tirx.And):
            conditions += [condition.a, condition.b]
        elif isinstance(condition, tirx.EQ):
            sides = (
                side.value if isinstance(side, tirx.Cast) else side for side in (condition.a, condition.b)
            )
            a, b = (same.get(side, side) for side in sides)
            if all(isinstance(side, ir.Var) and side in sizes for side in (a, b)) and a.ty == b.ty:
                same = {old: a if new.same_as(b) else new for old, new in same.items()} | {b: a}
    return ir.substitute(func, same)


def refuse_shared_annotations(func: Any) -> None:
    """TVM's parser gives parameters that share one annotation the last one's name, and all its uses."""
    for unused in set(func.params) - set(ir.collect(func.body, ir.Var)):
        twins = [each for each in func.params if each.name == unused.name and ir.same(each.ty, unused.ty)]
        if len(twins) > 1 and tirx.is_buffer_var(unused):
            raise ValueError("two parameters share one T.Buffer annotation; write it out for each")
