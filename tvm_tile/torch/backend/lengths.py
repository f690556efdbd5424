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


def for_any_length(function: Callable[..., Any], size: str) -> Callable[..., Any]:
    """`size` is the planner's argument that varies most. The others are planned as they first come."""
    plans: dict[float, Any] = {}

    def choose(planner: Any, target: Any, **problem: Any) -> Any:
        return next(plan for limit, plan in plans.items() if problem[size] <= limit)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not plans:
            with undisturbed():
                plans.update(
                    tuned.or_default(partial(_compile_plans, partial(function, *args, **kwargs), size))
                )
        token = CHOOSER.set(choose)
        try:
            return function(*args, **kwargs)
        finally:
            CHOOSER.reset(token)

    return call


def _compile_plans(call: Callable[[], Any], size: str) -> dict[float, Any]:
    plans: dict[float, Any] = {}

    def plan_all(planner: Any, target: Any, **problem: Any) -> Any:
        for limit, length in _PLANNED_AS.items():
            plans[limit] = tuned.choose(planner, target, **problem | {size: length})
        return plans[math.inf]

    _compile(call, plan_all)
    for plan in set(plans.values()) - {plans[math.inf]}:
        _compile(call, lambda *_, **__: plan)
    return plans


def _compile(call: Callable[[], Any], chooser: Callable[..., Any]) -> None:
    token = CHOOSER.set(chooser)
    try:
        (job,) = jobs(None, call)
    finally:
        CHOOSER.reset(token)
    for each in job.calls:
        kernel_for(each, job.target, job.kind.lends, each.validate)
