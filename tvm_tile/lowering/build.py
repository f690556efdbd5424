"""Make plain `tvm.build` lower tile kernels.

TVM's own passes would reorder, merge and synchronise what the pipelines have already placed. So each
kernel leaves its function as an opaque call, takes the few passes that it needs, and returns afterwards.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir, thread_pool
from tvm_tile.engines.cpu.parallel import share_blocks
from tvm_tile.engines.cuda import dependent_launch
from tvm_tile.engines.cuda.flatten import flatten_buffers
from tvm_tile.ir import Stmt
from tvm_tile.process import undisturbed
from tvm_tile.toolchain.hooks import HAS_TILES

from .describe import uses_tiles
from .host import put_kernels, refuse_unbound_loops
from .launcher import Launcher
from .stages import run_stages
from .warp_memory import inline_warp_indices
from .workspace import order_by_stream

MARK = "tvm_tile.kernel."


@cache
def install() -> None:
    """Chain onto TVM's default pipeline. Calling it again does nothing."""
    previous = tirx.compilation_pipeline.PIPELINE_MAP["s_tir"]

    def factory(**options: Any) -> tuple[Any, ...]:
        stock, finalize_host, finalize_device = previous(**options)

        def finalize() -> Any:
            workspace = _pass("StreamOrderedWorkspace", order_by_stream)
            return tvm.transform.Sequential([finalize_host(), workspace])

        def finalize_kernels() -> Any:
            return tvm.transform.Sequential(
                [_pass("InlineWarpIndices", inline_warp_indices), finalize_device()]
            )

        return _pass("Lower", partial(_build, stock=stock)), finalize, finalize_kernels

    tirx.register_tir_pipeline("s_tir", factory)


def _pass(name: str, change: Callable[[Any], Any]) -> Any:
    return tvm.transform.module_pass(lambda mod, _: change(mod), opt_level=0, name=f"tvm_tile.{name}")


def _build(mod: Any, stock: Any) -> Any:
    functions = {name: func for name, func in mod.functions_items() if uses_tiles(func)}
    if not functions:
        return stock(mod)
    with undisturbed():
        return _build_tiles(mod, functions, stock)


def _build_tiles(mod: Any, functions: dict[Any, Any], stock: Any) -> Any:
    launchers: dict[str, tuple[Launcher, Any]] = {}
    mod = mod.clone()
    for name, func in functions.items():
        prefix = ir.identifier(str(func.attrs.get("global_symbol", name.name_hint)))
        mod[name] = _take_kernels_out(prefix, func, launchers)
    mod = stock(mod)

    hosts = {}
    for symbol, (launcher, target) in launchers.items():
        for name, func in _lower(symbol, launcher, target).functions_items():
            if name.name_hint == symbol:
                hosts[MARK + symbol] = func
            elif target.kind.name == "cuda":
                if dependent_launch.is_available(target):
                    func = dependent_launch.without_read_only_loads(func)
                mod[name] = func.with_attr(HAS_TILES, True)
            else:
                mod[name] = func.with_body(ir.rewrite(func.body, tirx.AllocBuffer, _on_stack))

    def put_back(stmt: Stmt) -> Stmt:
        args = stmt.value.args if ir.is_call(stmt.value, tvm.ir.Op.get("tirx.call_extern")) else []
        host = hosts.get(args[0].value) if args else None
        if host is None:
            return stmt
        values = [tirx.reinterpret(param.ty, arg) for param, arg in zip(host.params, args[1:], strict=True)]
        return ir.seq([tirx.Bind(*pair) for pair in zip(host.params, values, strict=True)], host.body)

    for name in functions:
        func = mod[name.name_hint]
        body = ir.rewrite(ir.rewrite(func.body, tirx.Evaluate, put_back), tirx.AttrStmt, _any_alignment)
        func = func.with_body(ir.rewrite(body, tirx.AllocBuffer, _on_stack))
        mod[name.name_hint] = func.with_attr(HAS_TILES, True)
    return tirx.transform.ConvertSSA()(mod)


def _any_alignment(attr: Stmt) -> Stmt:
    """Drop TVM's unchecked promise that pointers are aligned, with which LLVM would choose the variant."""
    return attr.body if attr.attr_key == "storage_alignment" else attr


def _on_stack(alloc: Stmt) -> Stmt:
    """Keep local buffers on the stack. TVM would take them from the device, even scalars of GPU host code."""
    if alloc.buffer.scope() != "local" or any(ir.constant(size) is None for size in alloc.buffer.shape):
        return alloc
    return tirx.AllocBuffer(alloc.buffer, {**alloc.annotations, "disable_lower_builtin": ir.i32(1)})


def _take_kernels_out(prefix: str, func: Any, launchers: dict[str, tuple[Launcher, Any]]) -> Any:
    """`func` with an opaque call for each kernel, whose launcher is added to `launchers`."""
    target = func.attrs["target"]
    state = run_stages(func, target)
    if target.kind.name == "cuda":
        refuse_unbound_loops(state.func)
    else:
        thread_pool.prepare()
    calls = {}
    for name, launcher in state.launchers.items():
        symbol = f"{prefix}_{ir.identifier(name)}"
        while symbol in launchers:
            symbol += f"_{len(launchers)}"
        launchers[symbol] = launcher, target
        calls[name] = tirx.call_extern("int32", MARK + symbol, *launcher.args)
    return put_kernels(state.func, calls.__getitem__)


def _lower(symbol: str, launcher: Launcher, target: Any) -> Any:
    """A module with the launcher's host function and its device functions."""
    func = tirx.PrimFunc(launcher.params, launcher.body)
    func = func.with_attr({"global_symbol": symbol, "target": target, "s_tir": True})
    if dependent_launch.is_available(target):
        func = dependent_launch.request(func)
    passes = tirx.transform
    if target.kind.name == "cuda":
        # A fragment's shape is found from its uses, which the other passes may drop with a dead branch.
        steps = [s_tir.transform.InferFragment(), flatten_buffers()]
        steps += [passes.StmtSimplify(), passes.SplitHostDevice()]
    else:
        steps = [passes.UnrollLoop(), passes.ConvertSSA(), share_blocks]
    return tvm.transform.Sequential(steps)(tvm.IRModule({symbol: func}))
