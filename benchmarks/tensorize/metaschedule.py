"""The best function that MetaSchedule finds for this CPU in a number of trials.

Its default cost model predicts at random until it has 100 samples, so 64 trials are 64 draws from its design
space. They are built and timed in this process, on the clock that times the other contenders.
"""

from collections.abc import Callable
from math import inf
from typing import Any

from tvm import tirx
from tvm.s_tir import meta_schedule as ms


def best_of(func: Any, target: Any, trials: int, time: Callable[[Any], float]) -> Any:
    """The built module of the fastest trial by `time(module)`, or None if none builds."""
    context = ms.TuneContext(
        func,
        target=target,
        space_generator="post-order-apply",
        search_strategy="replay-trace",
        rand_state=1,
        num_threads=1,
    )
    context.pre_tuning(trials, trials, context.generate_design_space())
    best, least = None, inf
    for candidate in context.generate_measure_candidates() or ():
        try:
            module = tirx.build(candidate.sch.mod, target=target)
        except (RuntimeError, ValueError):
            continue  # A trial that fails counts, as it does in MetaSchedule.
        if (seconds := time(module)) < least:
            best, least = module, seconds
    context.post_tuning()
    return best
