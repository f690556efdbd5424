"""Read a kernel's TensorIR statements as a tree, refusing what a tile kernel cannot hold."""

from typing import Any

from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr, Stmt
from tvm_tile.ops import arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.effects import refuse_effects
from tvm_tile.tile.keys import EXPAND
from tvm_tile.tile.numbers import check_functions
from tvm_tile.tile.reduce_range import REDUCE_RANGE
from tvm_tile.tile.snapshots import drop_needless, written

from .jumps import BREAK, ENDLESS, without_jumps
from .tree import OP, STAGES, Assign, Branch, Kernel, Loop, Node, Primitive


def read_kernel(launch: Stmt, nest: Stmt) -> Kernel:
    """The kernel that a `tt.launch` statement and the loops after it describe."""
    kernel = Kernel(arguments(launch.value))
    for _ in range(kernel.options.axes):
        if not isinstance(nest, tirx.For):
            raise ValueError("tt.grid(...) must be used as the range of a for loop")
        kernel.axes.append(nest.loop_var)
        kernel.extents.append(nest.extent)
        nest = nest.body

    nest = ir.replace_calls(nest, primitives.VIEW, lambda view: arguments(view).element)
    nest = ir.rewrite(without_jumps(drop_needless(nest)), tirx.For, _with_fixed_bounds)
    renamed: dict[Any, Expr] = {}
    for bind in ir.collect(nest, tirx.Bind):
        kernel.scalars.append(ir.buffer(ir.identifier(bind.var.name) + "_", (1,), ir.dtype_of(bind.var)))
        renamed[bind.var] = kernel.scalars[-1][0]
    for old in (alloc.buffer for alloc in ir.collect(nest, tirx.AllocBuffer)):
        if role := primitives.role_of(old):
            renamed[old] = kernel.add_tile(old.name, shape_of(old), ir.dtype_of(old), role)
        elif old.scope() == "local":
            renamed[old] = ir.buffer(ir.identifier(old.name) + "_", shape_of(old), ir.dtype_of(old))
            kernel.scalars.append(renamed[old])
        else:
            raise ValueError(
                f"a tile kernel cannot allocate the {old.scope()} buffer {old.name!r}; use a tile"
            )
    nest = ir.rewrite(nest, tirx.Bind, lambda bind: ir.assign(renamed[bind.var], bind.value))
    kernel.body = read_body(kernel, ir.substitute(nest, renamed))
    return kernel


def _with_fixed_bounds(loop: Stmt) -> Stmt:
    """As in Python, a loop's bounds are those that it starts with. C would read them at each iteration."""
    changed, code = written(loop.body), []

    def held(bound: Expr | None) -> Expr | None:
        if bound is None or not ir.mentions(bound, *changed):
            return bound
        declaration, variable = ir.variable("bound", bound)
        code.append(declaration)
        return variable

    start, extent, step = held(loop.min), held(loop.extent), held(loop.step)
    if not code:
        return loop
    fixed = tirx.For(loop.loop_var, start, extent, loop.kind, loop.body, None, loop.annotations, step)
    return ir.seq(code, fixed)


def read_body(kernel: Kernel, code: ir.Code) -> list[Node]:
    """The tree for a kernel's statements, before expansion or after scheduling."""
    nodes: list[Node] = []
    stages = None
    for stmt in ir.statements(code):
        if stages is not None and not isinstance(stmt, tirx.For | tirx.AllocBuffer | tirx.BufferStore):
            raise ValueError("tt.pipeline(...) must be used as the range of a for loop")
        if ir.is_call_of(stmt, primitives.PIPELINE):
            stages = arguments(stmt.value).stages
        elif ir.is_call_of(stmt, REDUCE_RANGE):
            if kernel.walk not in (None, arguments(stmt.value)):
                raise ValueError(
                    "the ReduceRanges of one kernel must agree in outputs, threads, vector and cluster"
                )
            kernel.walk = arguments(stmt.value)
        elif isinstance(stmt, tirx.For):
            nodes.append(_read_loop(kernel, stmt, stages))
            stages = None
        elif isinstance(stmt, tirx.IfThenElse):
            _check_scalar(kernel, stmt.condition)
            ends_loop = ir.is_call_of(stmt.else_case, BREAK)
            otherwise = [] if ends_loop else read_body(kernel, stmt.else_case)
            nodes.append(Branch(stmt.condition, read_body(kernel, stmt.then_case), otherwise, ends_loop))
        elif isinstance(stmt, tirx.BufferStore):
            if stmt.buffer not in set(kernel.scalars):
                raise ValueError(
                    f"a tile kernel writes {stmt.buffer.name!r} with tile.store(...), not by indexing"
                )
            _check_scalar(kernel, stmt.value)
            nodes.append(Assign(stmt))
        elif _is_step(stmt):
            nodes.append(Primitive(stmt))
        elif not (isinstance(stmt, tirx.AllocBuffer) or ir.same(stmt, ir.seq())):
            raise ValueError(
                "a tile kernel holds tile primitives, scalars, loops and ifs, "
                f"not this {type(stmt).__name__}: {str(stmt).strip().splitlines()[-1]}"
            )
    return nodes


def _read_loop(kernel: Kernel, stmt: Stmt, stages: int | None) -> Loop:
    if stmt.kind not in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED) or ir.dtype_of(stmt.loop_var) != "int32":
        raise ValueError(
            f"loop {stmt.loop_var.name!r} of a tile kernel must be a serial loop over int32, "
            "as range(T.int32(n)) is"
        )
    _check_scalar(kernel, [stmt.min, stmt.extent])
    annotations = dict(stmt.annotations) | ({STAGES: stages} if stages else {})
    is_endless = annotations.pop(ENDLESS, None) is not None
    if stmt.step is None or ir.constant(stmt.step) == 1:
        return Loop(
            stmt.loop_var, stmt.min, stmt.extent, read_body(kernel, stmt.body), annotations, is_endless
        )
    body = ir.substitute(stmt.body, {stmt.loop_var: stmt.min + stmt.loop_var * stmt.step})
    count = tirx.ceildiv(stmt.extent, stmt.step)
    return Loop(stmt.loop_var, ir.i32(0), count, read_body(kernel, body), annotations)


def _check_scalar(kernel: Kernel, value: Any) -> None:
    check_functions(value)
    refuse_effects(value)
    if names := kernel.tiles_in(value):
        raise ValueError(f"tile {names[0]!r} is read outside the function given to a load or a store")


def _is_step(stmt: Stmt) -> bool:
    if isinstance(stmt, s_tir.SBlockRealize):
        return OP in stmt.block.annotations
    is_call = isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, ir.Call)
    return is_call and EXPAND.get(stmt.value.op) is not None
