"""The kernel cache: in memory, then on disk, and else the compiler."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import tvm

from tvm_tile import sim, thread_pool
from tvm_tile.lowering.aliasing import DISJOINT
from tvm_tile.lowering.expand import describe
from tvm_tile.runtime.arrays.views import View
from tvm_tile.runtime.call.op_call import Launch
from tvm_tile.runtime.call.places import Place
from tvm_tile.runtime.call.scratch import Scratch
from tvm_tile.runtime.openmp import on_torch_threads

from . import objects
from .fingerprint import fingerprint, foreign_lowerings
from .recent import Recent
from .store import Store

Kernel = Callable[..., Any]

STORE = Store("kernels", format=1)
counts: Counter[str] = Counter()
"""How many kernels this process has "compiled", and how many it has "loaded" from disk."""

_functions: Recent[Scratch] = Recent(1024)
_kernels: Recent[Kernel] = Recent(1024)
_compiling = threading.RLock()


def kernel_for(
    launch: Launch, place: Place, lend: bool, validate: Callable[[], None]
) -> tuple[Kernel, Sequence[View]]:
    """The kernel for `launch`, and the scratch arrays that it takes last if the caller will `lend` them.

    On the CPU, what is lent is torch's threads. `validate` is called before a function is made.
    """
    key = launch.key(place.is_gpu)
    scratch = _functions.get((key, place)) if key else None
    if scratch is None:
        validate()
        function = _described(launch, place)
        # Without a key, what a hook captured is known only from the IR that it has just made.
        key = key or (tvm.ir.save_json(function), foreign_lowerings(function, place))
        scratch = _functions.get((key, place)) or _functions.add((key, place), Scratch(function))

    views = scratch.views(list(launch.views().values())) if place.is_gpu else []
    lend = lend and (bool(views) or not place.is_gpu)
    variant = key, place, lend, tuple(view.is_aligned for view in views)
    kernel = _kernels.get(variant)
    if kernel is None:
        with _compiling:
            kernel = _kernels.get(variant) or _kernels.add(
                variant, _load(scratch.function(views, lend and place.is_gpu), place, lend)
            )
    return kernel, views if lend else []


def function_for(launch: Launch, place: Place) -> Any:
    """The function that `kernel_for` builds when no scratch is lent."""
    scratch = Scratch(_described(launch, place))
    return scratch.function(scratch.views(list(launch.views().values())), lent=False)


def _described(launch: Launch, place: Place) -> Any:
    return describe(launch.function(place.is_gpu), place.target)


def _load(function: Any, place: Place, lend: bool) -> Kernel:
    if place.simulated:  # The simulator needs the module's source, which is lost on saving.
        module = _build(function, place)
        return lambda *arrays: sim.load(module)(*arrays)
    if not place.is_gpu:
        thread_pool.prepare()
    key = None if foreign_lowerings(function, place) else fingerprint(function, place)
    data = STORE.read(key) if key else None
    if data is None:
        module = _build(function, place)
        try:
            data = objects.save(module)
        except OSError:  # The disk is full, so the kernel runs from where it was built.
            return (objects.keep(module) if place.is_gpu else module)["main"]  # type: ignore[no-any-return]
        if key:
            STORE.write(key, data)
    else:
        counts["loaded"] += 1
    if place.is_gpu:
        module = objects.load_for_good(data)
    else:
        module = objects.load(on_torch_threads(data) if lend else data)
    kernel: Kernel = module["main"]
    return kernel


def _build(function: Any, place: Place) -> Any:
    counts["compiled"] += 1
    with tvm.transform.PassContext():  # Not the caller's, which the key knows nothing of.
        return tvm.tirx.build(function.with_attr(DISJOINT, True), target=place.target)
