"""The stages that lower a function of tile kernels, in order. `tvm.build` runs them all."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.engines import Arranged
from tvm_tile.ir import Code, Stmt
from tvm_tile.kernel.tree import Kernel
from tvm_tile.kernel.window_bounds import guard_windows

from . import edits, host, printing
from .aliasing import DISJOINT, check_overlap
from .describe import SOURCE, describe, join_sizes, refuse_shared_annotations
from .engine_rules import arrange_kernel, schedule_kernel
from .expand import expand
from .launcher import Launcher, Pipelined, make_launcher, pipeline_kernel
from .read_steps import read_steps

OVERLAP_CHECK = "tt.overlap_check"
"""Among the launchers, the name of the code that checks the function's arguments. No kernel can have it."""


@dataclass
class Lowering:
    """A function on its way through the stages. Each fills in more, by the names of the kernels."""

    func: Any
    target: Any
    source: Any = None
    kernels: dict[str, Kernel] = field(default_factory=dict)
    arranged: dict[str, Arranged] = field(default_factory=dict)
    schedule: Any = None
    nests: dict[str, Stmt] = field(default_factory=dict)
    pipelined: dict[str, Pipelined] = field(default_factory=dict)
    launchers: dict[str, Launcher] = field(default_factory=dict)


def _describe(state: Lowering) -> None:
    """Each whole op picks a plan, and is written out in tile primitives."""
    refuse_shared_annotations(state.func)
    state.func = state.source = join_sizes(describe(state.func, state.target))


def _guard(state: Lowering) -> None:
    """Each kernel becomes a tree. A window or a read that may leave its array gets a test."""
    on_gpu = state.target.kind.name == "cuda"
    state.func, state.kernels = host.take_kernels(state.func)
    for kernel in state.kernels.values():
        if ir.array_reads(kernel.extents):
            raise ValueError("a grid's extents cannot read an array; launch enough blocks, and test inside")
        if not kernel.options.trusted:
            guard_windows(kernel, on_host=not on_gpu)
    if on_gpu:
        host.refuse_array_reads(state.func.body.block.body)


def _arrange(state: Lowering) -> None:
    """An engine takes each kernel, and chooses where its tiles live."""
    state.arranged = {name: arrange_kernel(kernel, state.target) for name, kernel in state.kernels.items()}


def _expand(state: Lowering) -> None:
    """Each primitive becomes a TensorIR block, which means the same on every target."""
    host_loops = {loop.loop_var for loop in ir.collect(state.func.body, tirx.For)}
    nests = {}
    for name, arranged in state.arranged.items():
        nests[name], calls = expand(arranged.kernel, name, host_loops)
        state.arranged[name] = replace(arranged, calls=calls)
    state.func = host.put_kernels(state.func, nests.__getitem__)
    if nests:
        state.func = state.func.with_attr(SOURCE, edits.Source(state.source, edits.name_of(state.target)))


def _schedule(state: Lowering) -> None:
    """An `s_tir.Schedule` sets the tiles' scopes, and tensorizes blocks onto the engines' intrinsics."""
    state.schedule = s_tir.Schedule(state.func)
    for arranged in state.arranged.values():
        schedule_kernel(state.schedule, arranged)
    (state.func,) = state.schedule.mod.functions.values()


def _verify(state: Lowering) -> None:
    """Each block is checked against the step that its primitive declares, and becomes that step."""
    state.func, state.nests = host.take_nests(state.func.without_attr(SOURCE))
    edits.check_surroundings(state.func, state.nests)
    for name, nest in state.nests.items():
        arranged = state.arranged[name]
        kernel = arranged.engine.prepare(read_steps(arranged.kernel, arranged.engine, nest))
        state.arranged[name] = replace(arranged, kernel=kernel)


def _pipeline(state: Lowering) -> None:
    """The engine emits each step, and adds stages, asynchronous copies, barriers and warp roles."""
    for name, nest in state.nests.items():
        state.pipelined[name] = pipeline_kernel(state.arranged[name], nest, state.func, state.target)


def _launch(state: Lowering) -> None:
    """Host code checks the sizes and the overlaps of the arrays, and passes each kernel its arguments."""
    for name, pipelined in state.pipelined.items():
        state.launchers[name] = make_launcher(state.arranged[name], pipelined)
    if not (state.func.attrs and DISJOINT in state.func.attrs):
        state.launchers[OVERLAP_CHECK] = check_overlap(state.func.params, list(state.pipelined.values()))
        state.func = host.with_first(state.func, host.stand_in(OVERLAP_CHECK))


@dataclass(frozen=True)
class Stage:
    run: Callable[[Lowering], None]
    show: Callable[[Lowering, str], Code] | None = None
    """A kernel's code after the stage, if it is then held outside the function."""


STAGES = {
    "describe": Stage(_describe),
    "guard": Stage(_guard, lambda state, name: printing.primitives(state.kernels[name])),
    "arrange": Stage(_arrange, lambda state, name: printing.arranged_primitives(state.arranged[name])),
    "expand": Stage(_expand),
    "schedule": Stage(_schedule),
    "verify": Stage(_verify, lambda state, name: printing.steps(state.arranged[name].kernel)),
    "pipeline": Stage(_pipeline, lambda state, name: state.pipelined[name].code),
    "launch": Stage(_launch, lambda state, name: printing.launcher(state.launchers[name])),
}


def run_stages(func: Any, target: Any, until: str = "launch") -> Lowering:
    if not isinstance(func, tirx.PrimFunc):
        raise TypeError(f"func must be a PrimFunc, not {type(func).__name__}")
    if until not in STAGES:
        raise ValueError(f"until must be one of {', '.join(map(repr, STAGES))}, not {until!r}")
    names, target = list(STAGES), tvm.target.Target(target)
    state, done = Lowering(func, target), 0
    if func.attrs and SOURCE in func.attrs:
        state, done = _resume(func, target), names.index("schedule") + 1
        if names.index(until) + 1 < done:
            raise ValueError(f"the function is scheduled already, which comes after {until!r}")
    for name in names[done : names.index(until) + 1]:
        STAGES[name].run(state)
    return state


def _resume(func: Any, target: Any) -> Lowering:
    """The state after scheduling, for a function that `tt.schedule` gave and that a user may have changed."""
    state = run_stages(func.attrs[SOURCE].func, target, until="schedule")
    func = edits.with_checked_kernels(func, state.func, target)
    return replace(state, func=func, schedule=s_tir.Schedule(func))


def lower(func: Any, target: Any, until: str = "launch") -> Any:
    """`func` as a `PrimFunc` to print, after the stage `until` of its lowering for `target`.

    The stages are "describe", "guard", "arrange", "expand", "schedule", "verify", "pipeline" and "launch".
    """
    state = run_stages(func, target, until)
    show = STAGES[until].show
    return host.put_kernels(state.func, lambda name: show(state, name)) if show else state.func


def schedule(func: Any, target: Any) -> Any:
    """The `tvm.s_tir.Schedule` that `tvm.build` applies to `func` for `target`.

    Its `mod` builds, also after you have scheduled the blocks outside its kernels.
    """
    return run_stages(func, target, until="schedule").schedule
