"""A prepared job with its kernels: all that is left to do when the arrays arrive."""

from collections.abc import Callable, Sequence
from ctypes import addressof, c_void_p
from functools import partial
from itertools import combinations, product
from operator import itemgetter
from typing import Any

import numpy as np

from tvm_tile import dlpack
from tvm_tile.runtime.arrays.kinds import Kind
from tvm_tile.runtime.arrays.pointers import alias, byte_span
from tvm_tile.runtime.cache.kernels import Kernel, kernel_for
from tvm_tile.schedules.common.views import View

from .job import Call, Job

Results = View | tuple[View, ...] | None
Step = Callable[[dict[str, Any]], None]
"""Something to do with a call's arguments, by name."""
Parameter = View | str
"""An array as a kernel sees it, or the name of a number."""


def make_program(job: Job, results: Results) -> Callable[[dict[str, Any]], Any]:
    """A function from the arguments, to which it adds the arrays that it makes, to the results.

    It keeps no array of the call that it was made for.
    """
    explain = partial(validate, [*job.checks, *job.calls])
    written = [job.arrays[name][1] for name in (*job.outs, *job.made)]
    launches = []
    if written and not any(view.size for view in written):
        explain()
    else:
        launches = [_through_copies(job, call, _launch(job, call, explain)) for call in job.calls]
    checks = [*_tracer_checks(job), *_overlap_checks(job)]
    made = [(name, job.kind.allocator(job.arrays[name][1], job.device)) for name in job.made]
    noted = [(name, note) for name in job.outs if (note := job.arrays[name][0].note_write)]
    views = [results] if isinstance(results, View) else results
    pick = itemgetter(*(view.source for view in views)) if views else None

    def program(arguments: dict[str, Any]) -> Any:
        for check in checks:
            check(arguments)
        for name, allocate in made:
            arguments[name] = allocate()
        try:
            for launch in launches:
                launch(arguments)
        except ValueError:
            explain()
            raise
        for name, note_write in noted:
            note_write(arguments[name])
        return pick and pick(arguments)

    return program


def validate(calls: Sequence[Call]) -> None:
    """Raise the first complaint of the ops' validators, in place of any exception being handled."""
    for call in calls:
        try:
            call.validate()
        except (TypeError, ValueError) as error:
            raise error from None


def _launch(job: Job, call: Call, explain: Callable[[], None]) -> Step:
    kernel, workspaces = kernel_for(call, job.target, job.kind.lends, explain)
    kernel, parameters = job.kind.guarded(kernel, job.device), call.parameters()
    parameters += [job.result(f"workspace {len(job.made)}", [each.size], each.dtype) for each in workspaces]
    passers = [_passer(job, each) for each in parameters]
    if not any(passers):
        return _launch_by_address(job, kernel, parameters)
    described = [passer or _describer(job, each) for passer, each in zip(passers, parameters, strict=True)]

    def launch(arguments: dict[str, Any]) -> None:
        kernel(*[passer(arguments) for passer in described])

    return launch


def _through_copies(job: Job, call: Call, launch: Step) -> Step:
    """`launch`, on a copy of each array that does not lie as the kernel needs it."""
    if not job.alignments:
        return launch
    passed, outs = call.views(), set(job.outs)
    needs = [
        (name, bytes_, *job.arrays[name]) for name, bytes_ in job.alignments.items() if passed[name].size
    ]
    gathered = {name for name, _, _, whole in needs if passed[name].is_dense and not whole.is_dense}

    def launch_on_copies(arguments: dict[str, Any]) -> None:
        copies = {}
        for name, alignment, kind, _ in needs:
            if name in gathered or kind.pointer(arguments[name]) % alignment:
                if not passed[name].is_dense:
                    raise ValueError(f"{name} must be aligned to {alignment} bytes, as its buffer declares")
                copies[name] = kind.dense_copy(name, arguments[name], alignment)
        launch(arguments | copies)
        for name, _, kind, _ in needs:
            if name in copies and name in outs:
                kind.copy_into(arguments[name], copies[name])

    return launch_on_copies


def _passer(job: Job, parameter: Parameter) -> Callable[[dict[str, Any]], Any] | None:
    """How to pass an array whose address is not enough."""
    if isinstance(parameter, str):
        return itemgetter(parameter) if job.target.simulated else None
    name, (kind, whole) = parameter.source, job.arrays[parameter.source]
    if job.target.simulated:
        writable = name not in job.inputs
        return lambda arguments: alias(parameter, kind.pointer(arguments[name]), writable)
    return kind.passer(parameter, whole, job.device)


def _describer(job: Job, parameter: Parameter) -> Callable[[dict[str, Any]], Any]:
    if isinstance(parameter, str):
        return itemgetter(parameter)
    view, pointer, device = parameter, job.arrays[parameter.source][0].pointer, job.device
    return lambda arguments: dlpack.describe(
        view.dtype, view.shape, view.strides, device, pointer(arguments[view.source])
    )


def _launch_by_address(job: Job, kernel: Kernel, parameters: Sequence[Parameter]) -> Step:
    """A call writes only the addresses into descriptions that it reuses. Calls at once each have their own.

    NumPy's own DLPack export would refuse bfloat16 and read-only arrays, and TVM's tensors have no views.
    """
    views = [(n, x, job.arrays[x.source][0].pointer) for n, x in enumerate(parameters) if isinstance(x, View)]
    numbers = [(n, x) for n, x in enumerate(parameters) if isinstance(x, str)]
    device = job.device
    idle: list[tuple[list[Any], list[Any]]] = []

    def describe() -> tuple[list[Any], list[Any]]:
        tensors, passed = [], list[Any](parameters)
        for n, view, pointer in views:
            tensor = dlpack.describe(view.dtype, view.shape, view.strides, device, 0)
            tensors.append((tensor, view.source, pointer))
            passed[n] = c_void_p(addressof(tensor))
        return tensors, passed

    def launch(arguments: dict[str, Any]) -> None:
        try:
            tensors, passed = own = idle.pop()
        except IndexError:
            tensors, passed = own = describe()
        for tensor, name, pointer in tensors:
            tensor.data = pointer(arguments[name])
        for n, name in numbers:
            passed[n] = arguments[name]
        kernel(*passed)
        idle.append(own)

    return launch


def _tracer_checks(job: Job) -> list[Step]:
    names: dict[Kind, list[str]] = {}
    for name in (*job.inputs, *job.outs):
        names.setdefault(job.arrays[name][0], []).append(name)
    return [check for kind, own in names.items() if (check := kind.tracer_check(own))]


def _overlap_checks(job: Job) -> list[Step]:
    """That no array which is written shares memory with another."""

    def checker(out: str, other: str) -> Step:
        (out_kind, out_view), (kind, view) = job.arrays[out], job.arrays[other]
        (out_low, out_high), (low, high) = byte_span(out_view), byte_span(view)
        out_pointer, pointer, least, most = out_kind.pointer, kind.pointer, low - out_high, high - out_low

        def check(arguments: dict[str, Any]) -> None:
            first, second = out_pointer(arguments[out]), pointer(arguments[other])
            # NumPy's exact test reads no element, so it serves for device addresses too.
            if least < first - second < most and np.shares_memory(
                alias(out_view, first), alias(view, second)
            ):
                raise ValueError(f"{out} overlaps {other}, which writing it would corrupt")

        return check

    pairs = [*product(job.outs, job.inputs), *combinations(job.outs, 2)]
    return [checker(*pair) for pair in pairs if all(job.arrays[name][1].size for name in pair)]
