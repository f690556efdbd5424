"""Time several libraries in one process, without one's idle threads slowing the next."""

import time
from collections.abc import Callable, Mapping

BURST = 0.03
"""Seconds for which one library runs at a time."""
SLOW = 0.5
"""A call that takes this many seconds is timed only once."""


def _wait_for_quiet() -> None:
    """Thread pools spin for a while after their last task. Wait until the process uses no CPU."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return
    raise RuntimeError("a thread pool never stops spinning; unset OMP_WAIT_POLICY and the like")


def _burst(call: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < BURST or (len(times) < 3 and sum(times) < SLOW / 5):
        # A virtual machine's CPU clock can lose time, and the least of many samples would find that.
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def fastest(calls: Mapping[str, Callable[[], object]], rounds: int, threads: int) -> dict[str, float]:
    """Each call's least time in seconds, over interleaved bursts."""
    best: dict[str, float] = {}
    for _ in range(rounds):
        for name, call in calls.items():
            if best.get(name, 0) < SLOW:
                if threads > 1:
                    _wait_for_quiet()
                best[name] = min(_burst(call), best.get(name, float("inf")))
    return best
