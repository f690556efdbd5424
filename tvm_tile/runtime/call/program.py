"""A prepared job with its kernels: all that is left to do when the arrays arrive."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, product
from typing import Any

import numpy as np

from tvm_tile.runtime.arrays.pointers import alias, byte_span
from tvm_tile.runtime.cache.kernels import Kernel, kernel_for
from tvm_tile.schedules.common.views import View

from .job import Job
from .op_call import OpCall

Results = View | tuple[View, ...]
Passer = Callable[[Any], Any] | None


class Program:
    """It keeps no array of the call that it was made for."""

    def __init__(self, job: Job, results: Results) -> None:
        self._arrays = job.arrays
        self._validate = partial(validate, [*job.checks, *job.calls])
        self._results = (
            results.source if isinstance(results, View) else tuple(each.source for each in results)
        )
        self._outs = [(name, job.arrays[name][0].note_write) for name in job.outs]
        self._pairs = [
            self._pair(*names)
            for names in (*product(job.outs, job.inputs), *combinations(job.outs, 2))
            if all(job.arrays[name][1].size for name in names)
        ]
        has_work = any(job.arrays[name][1].size for name in (*job.outs, *job.made))
        if not has_work:
            self._validate()
        self._steps = [self._step(job, call) for call in job.calls] if has_work else []
        self._allocators = [
            (name, kind.allocator(view, job.device))
            for name, (kind, view) in job.arrays.items()
            if name in job.made
        ]

    def __call__(self, arrays: dict[str, Any]) -> Any:
        for check in self._pairs:
            check(arrays)
        for name, allocate in self._allocators:
            arrays[name] = allocate()
        try:
            for kernel, passers in self._steps:
                kernel(
                    *[arrays[name] if passer is None else passer(arrays[name]) for name, passer in passers]
                )
        except ValueError:
            self._validate()
            raise
        for name, note_write in self._outs:
            note_write(arrays[name])
        results = self._results
        return arrays[results] if isinstance(results, str) else tuple(arrays[name] for name in results)

    def _step(self, job: Job, call: OpCall) -> tuple[Kernel, list[tuple[str, Passer]]]:
        kind = job.arrays[job.inputs[0]][0]
        kernel, workspaces = kernel_for(call, job.target, kind.lends, self._validate)
        views = list(call.views().values())
        views += [job.result(f"workspace {len(job.made)}", [each.size], each.dtype) for each in workspaces]
        return kind.guarded(kernel, job.device), [(view.source, _passer(job, view)) for view in views]

    def _pair(self, out: str, other: str) -> Callable[[dict[str, Any]], None]:
        """A check that two arrays share no memory."""
        (out_kind, out_view), (kind, view) = self._arrays[out], self._arrays[other]
        (out_low, out_high), (low, high) = byte_span(out_view), byte_span(view)

        def check(arrays: dict[str, Any]) -> None:
            first, second = out_kind.pointer(arrays[out]), kind.pointer(arrays[other])
            meet = low - out_high < first - second < high - out_low
            # NumPy's exact test reads no element, so it serves for device addresses too.
            if meet and np.shares_memory(alias(out_view, first), alias(view, second)):
                raise ValueError(f"{out} overlaps {other}, which writing it would corrupt")

        return check


def validate(calls: Sequence[OpCall]) -> None:
    """Raise the first complaint of the ops' validators, in place of any exception being handled."""
    for call in calls:
        try:
            call.validate()
        except (TypeError, ValueError) as error:
            raise error from None


def _passer(job: Job, view: View) -> Passer:
    kind, whole = job.arrays[view.source]
    if not job.target.simulated:
        return kind.passer(view, whole, job.device)
    writable = view.source not in job.inputs
    return lambda array: alias(view, kind.pointer(array), writable)
