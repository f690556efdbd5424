"""The function around its kernels. While they are lowered, a `tt.kernel` call stands for each."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Stmt
from tvm_tile.kernel.reading import read_kernel
from tvm_tile.kernel.tree import Kernel
from tvm_tile.ops import OpDef, arguments, call
from tvm_tile.tile.keys import EXPAND
from tvm_tile.tile.primitives import LAUNCH

from .expand import GRID

KERNEL = OpDef("tt.kernel", "Stands for a kernel that is being lowered.").option("name", str).op()


def stand_in(name: str) -> Stmt:
    return tirx.Evaluate(call(KERNEL, name))


def take_kernels(func: Any) -> tuple[Any, dict[str, Kernel]]:
    """`func` with a stand-in for each `tt.grid`, and those kernels by their unique names."""
    kernels: dict[str, Kernel] = {}

    def take(sequence: Stmt) -> Stmt:
        result, rest = [], iter(ir.statements(sequence))
        for stmt in rest:
            if ir.is_call_of(stmt, LAUNCH):
                kernel = read_kernel(stmt, next(rest, None))
                name = ir.identifier(kernel.options.name)
                while name in kernels:
                    name += f"_{len(kernels)}"
                kernels[name] = kernel
                stmt = stand_in(name)
            result.append(stmt)
        return ir.seq(result)

    _refuse_nesting(func.body)
    body = ir.rewrite(func.body, tirx.SeqStmt, take)
    for stmt in ir.collect(body, tirx.Evaluate):
        op = stmt.value.op if isinstance(stmt.value, ir.Call) else None
        if isinstance(op, tvm.ir.Op) and (op.same_as(LAUNCH) or EXPAND.get(op)):
            raise ValueError(f"{op.name} is used outside a `for ... in tt.grid(...)` loop")
    if not isinstance(body, s_tir.SBlockRealize) or body.block.iter_vars:
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    return func.with_body(body), kernels


def _refuse_nesting(body: Stmt) -> None:
    for sequence in ir.collect(body, tirx.SeqStmt):
        for stmt, nest in pairwise(ir.statements(sequence)):
            if not ir.is_call_of(stmt, LAUNCH):
                continue
            if any(ir.is_call_of(each, LAUNCH) for each in ir.collect(nest, tirx.Evaluate)):
                raise ValueError("tt.grid cannot be nested, and a whole op cannot be called inside one")


def take_nests(func: Any) -> tuple[Any, dict[str, Stmt]]:
    """A scheduled `func` with a stand-in for each kernel's loops, and those loops by the kernels' names."""
    nests: dict[str, Stmt] = {}

    def take(loop: Stmt) -> Stmt:
        if GRID not in loop.annotations:
            return loop
        name = str(loop.annotations[GRID])
        if name in nests:
            raise ValueError(f"kernel {name!r} has been copied; call it twice in the function's text")
        nests[name] = loop
        return stand_in(name)

    return func.with_body(ir.rewrite(func.body, tirx.For, take)), nests


def put_kernels(func: Any, code_of: Callable[[str], Code]) -> Any:
    """`func` with `code_of(name)` in place of each stand-in."""

    def put(stmt: Stmt) -> Stmt:
        return ir.seq(code_of(arguments(stmt.value).name)) if ir.is_call_of(stmt, KERNEL) else stmt

    return func.with_body(ir.rewrite(func.body, tirx.Evaluate, put))


def with_first(func: Any, code: Code) -> Any:
    """`func` with `code` at the start of its root block."""
    old = func.body.block
    root = s_tir.SBlock(
        old.iter_vars,
        old.reads,
        old.writes,
        old.name_hint,
        ir.seq(code, old.body),
        old.init,
        old.alloc_buffers,
        old.match_buffers,
        old.annotations,
    )
    return func.with_body(s_tir.SBlockRealize([], True, root))


def refuse_array_reads(code: Code) -> None:
    """The statements around a GPU's kernels run on the host, which cannot read the GPU's arrays."""
    for stmt in ir.statements(code):
        values = []
        if isinstance(stmt, tirx.Bind | tirx.BufferStore):
            values = [stmt.value]
        elif isinstance(stmt, tirx.IfThenElse):
            values = [stmt.condition]
            refuse_array_reads([stmt.then_case, stmt.else_case])
        elif isinstance(stmt, tirx.While):
            values = [stmt.condition]
            refuse_array_reads(stmt.body)
        elif isinstance(stmt, tirx.For) and stmt.thread_binding is None:
            values = [stmt.min, stmt.extent]
            refuse_array_reads(stmt.body)
        for load in ir.array_reads(values):
            raise ValueError(f"{load.source.name!r} is on the GPU, so read it inside tt.grid, not before it")


def refuse_unbound_loops(func: Any) -> None:
    """TVM would run plain TensorIR that is bound to no threads on the host, and crash on a GPU's arrays."""
    nothing = tirx.Evaluate(0)
    host = ir.rewrite(func.body, tirx.For, lambda loop: loop if loop.thread_binding is None else nothing)
    host = ir.rewrite(host, tirx.AttrStmt, lambda attr: nothing if attr.attr_key == "thread_extent" else attr)
    for store in ir.collect(host, tirx.BufferStore):
        for array in store.buffer, *(load.source for load in ir.array_reads(store)):
            if array.scope() == "global":
                raise ValueError(
                    f"{array.name!r} is on the GPU, but the code that assigns to {store.buffer.name!r} is "
                    "bound to no threads: bind its loops, or give it to tt.tensorize or dlight"
                )
