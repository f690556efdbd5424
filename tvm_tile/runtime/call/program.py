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

from .generated import Body
from .job import Call, Job

Results = View | tuple[View, ...] | None
Step = Callable[[dict[str, Any]], None]
"""Something to do with a call's arguments, by name."""
Parameter = View | str
"""An array as a kernel sees it, or the name of a number."""


class _Body(Body):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self._addresses = job, dict[str, str]()

    def address(self, array: str) -> str:
        """The variable that holds an array's address. A line that sets it is added at its first use."""
        if array not in self._addresses:
            variable = self._addresses[array] = f"address{len(self._addresses)}"
            pointer = self.name(self.job.arrays[array][0].pointer)
            self.lines.append(f"{variable} = {pointer}({self.argument(array)})")
        return self._addresses[array]


def make_program(job: Job, results: Results) -> Callable[[dict[str, Any]], Any]:
    """A function from the arguments, to which it adds the arrays that it makes, to the results.

    It keeps no array of the call that it was made for.
    """
    body, explain = _Body(job), partial(validate, [*job.checks, *job.calls])
    written = [job.arrays[name][1] for name in (*job.outs, *job.made)]
    is_idle = bool(written) and not any(view.size for view in written)
    if is_idle:
        explain()
    launches = [] if is_idle else [(call, *_kernel(job, call, explain)) for call in job.calls]
    _check_tracers(body)
    _check_overlaps(body)
    for name in job.made:
        allocate = job.kind.allocator(job.arrays[name][1], job.device)
        body.lines.append(f"{body.argument(name)} = {body.name(allocate)}()")
    for call, kernel, parameters in launches:
        if job.alignments:
            own = _Body(job)
            _launch(own, kernel, parameters, explain)
            body.lines.append(body.call(_through_copies(job, call, own.function())))
        else:
            _launch(body, kernel, parameters, explain)
    for name in job.outs:
        if note_write := job.arrays[name][0].note_write:
            body.lines.append(f"{body.name(note_write)}({body.argument(name)})")
    views = [results] if isinstance(results, View) else results or ()
    body.lines.append(f"return {', '.join(body.argument(view.source) for view in views)}")
    return body.function()


def validate(calls: Sequence[Call]) -> None:
    """Raise the first complaint of the ops' validators, in place of any exception being handled."""
    for call in calls:
        try:
            call.validate()
        except (TypeError, ValueError) as error:
            raise error from None


def _kernel(job: Job, call: Call, explain: Callable[[], None]) -> tuple[Kernel, list[Parameter]]:
    """A call's kernel and its parameters. The job gets an array to make for each workspace."""
    kernel, workspaces = kernel_for(call, job.target, job.kind.lends, explain)
    parameters = call.parameters()
    parameters += [job.result(f"workspace {len(job.made)}", [each.size], each.dtype) for each in workspaces]
    return job.kind.guarded(kernel, job.device), parameters


def _launch(
    body: _Body, kernel: Kernel, parameters: Sequence[Parameter], explain: Callable[[], None]
) -> None:
    def run(passed: str) -> None:
        launch = f"    {body.name(kernel)}({passed})"
        body.lines += ["try:", launch, "except ValueError:", f"    {body.name(explain)}()", "    raise"]

    job = body.job
    passers = [_passer(job, each) for each in parameters]
    if any(passers):
        pairs = zip(passers, parameters, strict=True)
        run(", ".join(body.call(passer or _describer(job, each)) for passer, each in pairs))
    else:
        _launch_by_address(body, parameters, run)


def _through_copies(job: Job, call: Call, launch: Step) -> Step:
    """`launch`, on a copy of each array that does not lie as the kernel needs it."""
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


def _launch_by_address(body: _Body, parameters: Sequence[Parameter], run: Callable[[str], None]) -> None:
    """A call writes only the addresses into descriptions that it reuses. Calls at once each have their own.

    NumPy's own DLPack export would refuse bfloat16 and read-only arrays, and TVM's tensors have no views.
    """
    views = {n: each for n, each in enumerate(parameters) if isinstance(each, View)}
    device = body.job.device

    def describe() -> list[tuple[dlpack.DLTensor, c_void_p]]:
        tensors = [dlpack.describe(x.dtype, x.shape, x.strides, device, 0) for x in views.values()]
        return [(tensor, c_void_p(addressof(tensor))) for tensor in tensors]

    addresses = {n: body.address(view.source) for n, view in views.items()}
    idle, new = body.name([]), body.name(describe)
    pairs = ", ".join(f"(tensor{n}, pointer{n})" for n in views)
    body.lines += ["try:", f"    own = {idle}.pop()", "except IndexError:", f"    own = {new}()"]
    body.lines += [f"[{pairs}] = own", *(f"tensor{n}.data = {each}" for n, each in addresses.items())]
    passed = [body.argument(x) if isinstance(x, str) else f"pointer{n}" for n, x in enumerate(parameters)]
    run(", ".join(passed))
    body.lines.append(f"{idle}.append(own)")


def _check_tracers(body: _Body) -> None:
    job, names = body.job, dict[Kind, list[str]]()
    for name in (*job.inputs, *job.outs):
        names.setdefault(job.arrays[name][0], []).append(name)
    for kind, own in names.items():
        if kind.may_be_tracing is not None:
            admitted = "; ".join(f"{body.name(partial(kind.admit, x))}({body.argument(x)})" for x in own)
            body.lines.append(f"if {body.name(kind.may_be_tracing)}(): {admitted}")


def _check_overlaps(body: _Body) -> None:
    """That no array which is written shares memory with another."""
    job = body.job
    for out, other in *product(job.outs, job.inputs), *combinations(job.outs, 2):
        views = job.arrays[out][1], job.arrays[other][1]
        if not all(view.size for view in views):
            continue
        (out_low, out_high), (low, high) = map(byte_span, views)
        least, most = body.name(low - out_high), body.name(high - out_low)
        first, second = body.address(out), body.address(other)
        refuse = body.name(partial(_refuse_overlap, out, other, *views))
        body.lines.append(f"if {least} < {first} - {second} < {most}: {refuse}({first}, {second})")


def _refuse_overlap(out: str, other: str, out_view: View, view: View, first: int, second: int) -> None:
    # NumPy's exact test reads no element, so it serves for device addresses too.
    if np.shares_memory(alias(out_view, first), alias(view, second)):
        raise ValueError(f"{out} overlaps {other}, which writing it would corrupt")
