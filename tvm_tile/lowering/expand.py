"""Write whole ops out in primitives, and primitives out in TensorIR blocks."""

from collections.abc import Callable
from itertools import count, pairwise
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr, Stmt
from tvm_tile.kernel.read_bounds import guard_lets, guard_primitive
from tvm_tile.kernel.tree import OP, Assign, Branch, Kernel, Loop, Node, Primitive, read_kernel
from tvm_tile.kernel.verifier import read_product
from tvm_tile.ops import arguments, call
from tvm_tile.tile.integers import define_integers
from tvm_tile.tile.keys import DESCRIBE, EXPAND, STEP, TRUSTED
from tvm_tile.tile.primitives import LAUNCH

DESCRIBED = "tt.described"
"""The attribute of a function that `describe` has made. Its trusted parts can no longer be told apart."""
GRID = "tt.grid"
"""The annotation of a kernel's outermost loop. Its value names the kernel's block."""
TRANSPOSES = "tt.transposes"
"""The annotation of a product's block: whether it transposes its left and its right operand."""


def uses_tiles(func: Any) -> bool:
    """Whether a function calls a whole op or a tile primitive."""
    if not isinstance(func, tirx.PrimFunc):
        return False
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
    sizes = {size for param in func.params if tirx.is_buffer_var(param) for size in param.shape} - set(
        func.params
    )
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


def replace_kernels(body: Stmt, change: Callable[[Kernel], Stmt]) -> Stmt:
    """`body` with `change(kernel)` in place of each kernel."""

    def replace(sequence: Stmt) -> Stmt:
        result, rest = [], iter(ir.statements(sequence))
        for stmt in rest:
            result.append(
                change(read_kernel(stmt, next(rest, None))) if ir.is_call_of(stmt, LAUNCH) else stmt
            )
        return ir.seq(result)

    for sequence in ir.collect(body, tirx.SeqStmt):
        for stmt, nest in pairwise(ir.statements(sequence)):
            if ir.is_call_of(stmt, LAUNCH) and any(
                ir.is_call_of(each, LAUNCH) for each in ir.collect(nest, tirx.Evaluate)
            ):
                raise ValueError("tt.grid cannot be nested, and a whole op cannot be called inside one")
    body = ir.rewrite(body, tirx.SeqStmt, replace)
    for stmt in ir.collect(body, tirx.Evaluate):
        op = stmt.value.op if isinstance(stmt.value, ir.Call) else None
        if isinstance(op, tvm.ir.Op) and (op.same_as(LAUNCH) or EXPAND.get(op)):
            raise ValueError(f"{op.name} is used outside a `for ... in tt.grid(...)` loop")
    return body


def expand(kernel: Kernel, name: str, loop_vars: set[Expr]) -> tuple[Stmt, dict[str, Expr]]:
    """A kernel's loops and blocks, and the call behind each step's block, by that block's name."""
    calls: dict[str, Expr] = {}
    numbers = count()

    def safe(node: Any) -> Any:
        """Any other kernel has all its reads guarded already."""
        return guard_lets(kernel, node) if kernel.options.trusted else node

    def code(node: Node) -> Code:
        match node:
            case Assign(stmt):
                return safe(stmt)
            case Loop():
                return node.statement([code(each) for each in node.body])
            case Branch(condition, body, otherwise):
                return ir.when(condition, [code(each) for each in body], [code(each) for each in otherwise])
            case Primitive(stmt):
                op = stmt.value.op
                meaning = EXPAND.get(op)
                assert meaning is not None
                label = f"{name}.{next(numbers)}.{op.name.split('.')[-1]}"
                calls[label] = stmt.value
                nest = meaning(arguments(safe(stmt.value)))
                if not (TRUSTED.get(op) or kernel.options.trusted):
                    nest = guard_primitive(kernel, stmt.value, nest)
                return _wrap(nest, label, op, loop_vars)
        raise AssertionError(f"a {type(node).__name__} comes only after scheduling")

    body = ir.seq([tirx.AllocBuffer(each) for each in kernel.scalars], [code(node) for node in kernel.body])
    own = [tile.buffer for tile in kernel.tiles.values()]
    reads, writes = _regions(body, {*own, *kernel.scalars})
    nest = s_tir.SBlockRealize([], True, s_tir.SBlock([], reads, writes, name, body, alloc_buffers=own))
    for n in reversed(range(len(kernel.axes))):
        annotations = None if n else {GRID: name}
        nest = tirx.For(
            kernel.axes[n], ir.i32(0), kernel.extents[n], tirx.ForKind.SERIAL, nest, None, annotations
        )
    return nest, calls


def _regions(body: Stmt, private: set[Any]) -> tuple[list[Any], list[Any]]:
    read = dict.fromkeys(load.source for load in ir.collect(body, ir.Load))
    written = dict.fromkeys(store.buffer for store in ir.collect(body, tirx.BufferStore))
    return [ir.whole(b) for b in read if b not in private], [ir.whole(b) for b in written if b not in private]


def _wrap(nest: Stmt, label: str, op: Any, loop_vars: set[Expr]) -> Stmt:
    """Put a step in a block of its own, so that scheduling it moves nothing else."""
    outer = [var for var in dict.fromkeys(ir.collect(nest, ir.Var)) if var in loop_vars]
    inner = [ir.Var("v" + var.name, var.ty) for var in outer]
    domains = [tvm.ir.Range(tirx.max_value(ir.dtype_of(var))) for var in outer]
    axes = [
        tirx.IterVar(domain, var, tirx.IterVar.Opaque) for domain, var in zip(domains, inner, strict=True)
    ]
    annotations: dict[str, Any] = {OP: op.name}
    if STEP.get(op) == "product":  # Its block will not outlast scheduling.
        annotations[TRANSPOSES] = [int(flag) for flag in read_product(op, nest)]
    nest = ir.substitute(nest, dict(zip(outer, inner, strict=True)))
    block = s_tir.SBlock(axes, *_regions(nest, set()), label, nest, annotations=annotations)
    return s_tir.SBlockRealize(outer, True, block)
