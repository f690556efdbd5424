"""The kernel cache: in memory, then on disk, and else the compiler."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import tvm

from tvm_tile import sim, thread_pool
from tvm_tile.lowering.aliasing import DISJOINT
from tvm_tile.lowering.describe import describe
from tvm_tile.runtime.call.job import Call
from tvm_tile.runtime.call.targets import Target
from tvm_tile.runtime.call.workspaces import Workspaces
from tvm_tile.runtime.openmp import on_torch_threads
from tvm_tile.schedules.common.views import View

from . import objects
from .fingerprint import fingerprint, foreign_lowerings
from .recent import Recent
from .store import Store

Kernel = Callable[..., Any]

STORE = Store("kernels", format=1)
counts: Counter[str] = Counter()
"""How many kernels this process has "compiled", and how many it has "loaded" from disk."""

_functions: Recent[Workspaces] = Recent(1024)
_kernels: Recent[Kernel] = Recent(1024)
_compiling = threading.RLock()


def kernel_for(
    call: Call, target: Target, lend: bool, validate: Callable[[], None]
) -> tuple[Kernel, Sequence[View]]:
    """The kernel for `call`, and the workspaces that it takes last if the caller will `lend` them.

    On the CPU, what is lent is torch's threads. `validate` is called before a function is made.
    """
    key = call.key(target.is_gpu)
    workspaces = _functions.get((key, target)) if key else None
    if workspaces is None:
        validate()
        function = _described(call, target)
        # Without a key, what a user function captured is known only from the IR that it has just made.
        key = key or (tvm.ir.save_json(function), foreign_lowerings(function, target))
        workspaces = _functions.get((key, target)) or _functions.add((key, target), Workspaces(function))

    views = workspaces.views(list(call.views().values())) if target.is_gpu else []
    lend = lend and (bool(views) or not target.is_gpu)
    variant = key, target, lend, tuple(view.is_aligned for view in views)
    kernel = _kernels.get(variant)
    if kernel is None:
        with _compiling:
            kernel = _kernels.get(variant) or _kernels.add(
                variant, _load(workspaces.function(views, lend and target.is_gpu), target, lend)
            )
    return kernel, views if lend else []


def function_for(call: Call, target: Target) -> Any:
    """The function that `kernel_for` builds when no workspace is lent."""
    workspaces = Workspaces(_described(call, target))
    return workspaces.function(workspaces.views(list(call.views().values())), lent=False)


def _described(call: Call, target: Target) -> Any:
    return describe(call.function(target.is_gpu), target.tvm)


def _load(function: Any, target: Target, lend: bool) -> Kernel:
    if target.simulated:  # The simulator needs the module's source, which is lost on saving.
        module = _build(function, target)
        return lambda *arrays: sim.load(module)(*arrays)
    if not target.is_gpu:
        thread_pool.prepare()
    key = None if foreign_lowerings(function, target) else fingerprint(function, target)
    data = STORE.read(key) if key else None
    if data is None:
        module = _build(function, target)
        try:
            data = objects.save(module)
        except OSError:  # The disk is full, so the kernel runs from where it was built.
            return (objects.keep(module) if target.is_gpu else module)["main"]  # type: ignore[no-any-return]
        if key:
            STORE.write(key, data)
    else:
        counts["loaded"] += 1
    if target.is_gpu:
        module = objects.load_for_good(data)
    else:
        module = objects.load(on_torch_threads(data) if lend else data)
    kernel: Kernel = module["main"]
    return kernel


def _build(function: Any, target: Target) -> Any:
    counts["compiled"] += 1
    with tvm.transform.PassContext():  # Not the caller's, which the key knows nothing of.
        return tvm.tirx.build(function.with_attr(DISJOINT, True), target=target.tvm)
