"""Schedule a function's tile kernels onto their engines."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines import SCHEDULE, Arranged, Arrangement, Engine, choose
from tvm_tile.ir import Stmt
from tvm_tile.kernel.tree import Kernel
from tvm_tile.kernel.window_bounds import guard_windows
from tvm_tile.ops import arguments
from tvm_tile.tile.primitives import PRODUCT

from .expand import GRID, describe, expand, join_sizes, replace_kernels

TENSORIZED = "tt.tensorized"
"""The annotation of a step's block once an engine has scheduled it."""


def schedule(func: Any, target: Any) -> Any:
    """The `tvm.s_tir.Schedule` that `tvm.build` applies to `func` for `target`."""
    if not isinstance(func, tirx.PrimFunc):
        raise TypeError(f"func must be a PrimFunc, not {type(func).__name__}")
    return schedule_kernels(func, tvm.target.Target(target))[0]


def schedule_kernels(func: Any, target: Any) -> tuple[Any, dict[str, Arranged]]:
    """The schedule, and each kernel by the name of its block."""
    for unused in set(func.params) - set(ir.collect(func.body, ir.Var)):
        # TVM's parser gives all such parameters the last one's name, and its place in the body.
        if sum(param.name == unused.name for param in func.params) > 1 and tirx.is_buffer_var(unused):
            raise ValueError("two parameters share one T.Buffer annotation; write it out for each")
    func = join_sizes(describe(func, target))
    body = func.body
    loop_vars = {loop.loop_var for loop in ir.collect(body, tirx.For)}
    kernels: dict[str, Arranged] = {}

    def plan(kernel: Kernel) -> Stmt:
        def attempt(engine: Engine) -> tuple[Engine, Arrangement]:
            for dtype in {ir.dtype_of(args.a) for args in kernel.calls(PRODUCT)} or [None]:
                engine.check(target, dtype, kernel.options.precision)
            return engine, engine.arrange(kernel, target)

        if ir.array_reads(kernel.extents):
            raise ValueError("a grid's extents cannot read an array; launch enough blocks, and test inside")
        if not kernel.options.trusted:
            guard_windows(kernel, on_host=target.kind.name != "cuda")
        engine, arrangement = choose(kernel.options.engine, attempt)
        name = ir.identifier(kernel.options.name)
        name += f"_{len(kernels)}" * (name in kernels)
        nest, calls = expand(kernel, name, loop_vars)
        kernels[name] = Arranged(kernel, engine, arrangement, calls)
        return nest

    body = replace_kernels(body, plan)
    if not isinstance(body, s_tir.SBlockRealize) or body.block.iter_vars:
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
    if target.kind.name == "cuda":
        _check_host(body.block.body)
    sch = s_tir.Schedule(func.with_body(body))
    for arranged in kernels.values():
        _apply(sch, arranged)
    return sch, kernels


def _check_host(code: ir.Code) -> None:
    """The statements around a GPU's kernels run on the host, which cannot read the GPU's arrays."""
    for stmt in ir.statements(code):
        values = []
        if isinstance(stmt, tirx.Bind | tirx.BufferStore):
            values = [stmt.value]
        elif isinstance(stmt, tirx.IfThenElse):
            values = [stmt.condition]
            _check_host([stmt.then_case, stmt.else_case])
        elif isinstance(stmt, tirx.For) and stmt.thread_binding is None and GRID not in stmt.annotations:
            values = [stmt.min, stmt.extent]
            _check_host(stmt.body)
        for load in ir.array_reads(values):
            raise ValueError(f"{load.source.name!r} is on the GPU, so read it inside tt.grid, not before it")


def _apply(sch: Any, arranged: Arranged) -> None:
    steps = {label: sch.get_sblock(label) for label in arranged.calls}
    for step in steps.values():
        for index, region in enumerate(sch.get(step).writes):
            storage = arranged.arrangement.storage.get(region.source.name)
            if storage and region.source.scope() == "local" != storage.scope:
                sch.set_scope(step, index, storage.scope)
                renamed = sch.get(step).writes[index].source.name
                arranged.arrangement.storage[renamed] = storage
                arranged.kernel.tiles[renamed] = arranged.kernel.tiles[region.source.name]
    for label, call in arranged.calls.items():
        rule = SCHEDULE(arranged.engine.name).get(call.op)
        if rule and rule(sch, sch.get_child_blocks(steps[label])[0], arguments(call), arranged.arrangement):
            sch.annotate(steps[label], TENSORIZED, 1)
