"""Calls whose lengths are symbolic.

An array call picks a plan for each length, and compiles it when it is first picked. Here a call has a few
plans, and its first run compiles them all, so that no later length waits for the compiler.
"""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from tvm_tile.process import undisturbed
from tvm_tile.runtime.cache.kernels import kernel_for
from tvm_tile.runtime.call.dispatch import jobs
from tvm_tile.runtime.call.plan_choice import CHOOSER
from tvm_tile.schedules import tuned

_PLANNED_AS = {4: 4, 16: 16, 32: 32, 256: 128, 1024: 512, math.inf: 4096}
"""Lengths up to each of these get the plan of one length."""
_SIZES = ("batch", "m", "n", "k", "kv_heads", "queries", "keys")
"""The planners' arguments that any plan serves, if more slowly."""


def for_any_length(function: Callable[..., Any], varying: str) -> Callable[..., Any]:
    """Plans follow the size that is `varying`. The other sizes are planned as they first come."""
    first: dict[str, int] = {}
    is_compiled = False

    def choose(planner: Any, target: Any, length: int | None = None, **problem: Any) -> Any:
        sizes = {name: first.setdefault(name, problem[name]) for name in _SIZES if name in problem}
        sizes[varying] = length or next(x for limit, x in _PLANNED_AS.items() if problem[varying] <= limit)
        return tuned.choose(planner, target, **problem | sizes)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_compiled
        if not is_compiled:
            for length in _PLANNED_AS.values():
                chooser = partial(choose, length=length)
                tuned.or_default(partial(_choosing, chooser, _compile, function, *args, **kwargs))
            is_compiled = True
        return _choosing(choose, function, *args, **kwargs)

    return call


def _choosing(chooser: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = CHOOSER.set(chooser)
    try:
        return function(*args, **kwargs)
    finally:
        CHOOSER.reset(token)


def _compile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    (job,) = jobs(None, function, *args, **kwargs)
    with undisturbed():
        for call in job.calls:
            kernel_for(call, job.target, job.kind.lends, call.validate)
