"""Median times of calls that take turns, so that all meet the same clocks and the same heat."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice
from math import ceil
from typing import Any

import torch
from torch import Tensor

Calls = Sequence[Callable[[], Any]]
"""One contender's call on each set of inputs."""

SAMPLES = 7
_MOST_CALLS = 64
_HUNG_SECONDS = 20
_CLOCK = 2.5e9  # No GPU's is faster.


def input_sets(
    make: Callable[[], Sequence[Tensor]], on_host: bool, most: int | None = None
) -> list[Sequence[Tensor]]:
    """Enough sets of inputs, up to `most`, that none is still in L2 when its turn comes again."""
    first = make()
    if on_host:
        return [first]
    cached = torch.cuda.get_device_properties(0).L2_cache_size
    count = ceil(3 * cached / sum(each.nbytes for each in first))
    if most is not None:
        count = min(count, most)
    return [first, *(make() for _ in range(count - 1))]


def medians(
    contenders: Mapping[str, Calls], on_host: bool, samples: int = SAMPLES, sample_seconds: float = 0.005
) -> dict[str, float]:
    """Seconds for one call. A sample runs through the sets of inputs a whole number of times."""
    batches, queueing = {}, {}
    for name, calls in contenders.items():
        _host_seconds(calls)
        once = _host_seconds(calls) if on_host else _device_seconds(calls, 0)
        rounds = min(ceil(sample_seconds / (once * len(calls))), ceil(_MOST_CALLS / len(calls)))
        batches[name] = list(islice(cycle(calls), rounds * len(calls)))
        queueing[name] = _host_seconds(batches[name]) * len(batches[name])
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(samples):
        for name, batch in batches.items():
            times[name].append(
                _host_seconds(batch) if on_host else _device_seconds(batch, 2 * queueing[name])
            )
    return {name: statistics.median(each) for name, each in times.items()}


def synchronize() -> None:
    """Wait for the device, but not for a kernel that hangs."""
    if torch.cuda.is_available():
        done, limit = torch.cuda.Event(), time.monotonic() + _HUNG_SECONDS
        done.record()
        while not done.query():
            if time.monotonic() > limit:
                raise RuntimeError(f"a kernel is still running after {_HUNG_SECONDS} s")
            time.sleep(1e-4)


def _host_seconds(calls: Calls) -> float:
    """How long each call takes to return."""
    start = time.perf_counter()
    for call in calls:
        call()
    seconds = time.perf_counter() - start
    synchronize()
    return seconds / len(calls)


def _device_seconds(calls: Calls, head_start: float) -> float:
    """The device spins while the calls are queued, so it runs them back to back however slow Python is."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(head_start * _CLOCK))
    start.record()
    for call in calls:
        call()
    end.record()
    synchronize()
    return float(start.elapsed_time(end)) / 1000 / len(calls)
