"""The path that every array call takes."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import tvm

from tvm_tile import sim
from tvm_tile.process import undisturbed
from tvm_tile.runtime.arrays.kinds import kind_of
from tvm_tile.runtime.arrays.torch_modes import uncompiled
from tvm_tile.runtime.cache.kernels import function_for
from tvm_tile.runtime.cache.recent import Recent
from tvm_tile.schedules import tuned

from .job import Job
from .op_call import is_constant
from .program import Program, Results, validate
from .targets import Target

Prepare = Callable[[Job], Results]

_programs: Recent[Program] = Recent(1024)
_TRACE: ContextVar[tuple[Target | None, list[Job]] | None] = ContextVar("tvm_tile.trace", default=None)


def run(prepare: Prepare, arguments: dict[str, Any]) -> Any:
    """Run an op on `arguments`, its `locals()`, which must include `engine`.

    `prepare` is called only for layouts and constants that have not been seen lately.
    """
    simulation = sim.current()
    signature: list[Any] = [prepare, simulation and simulation.arch]
    key: tuple[Any, ...] | None
    try:
        for value in arguments.values():
            if value is None:
                signature.append(None)
            else:
                kind = kind_of(type(value))
                signature.append((type(value), value) if kind is None else kind.signature(value))
        key = tuple(signature)
        program = _programs.get(key)
    except (TypeError, RuntimeError):  # A list, or a tensor without strides. The job deals with both.
        key = program = None
    if program is not None and _TRACE.get() is None:
        return program(arguments.copy())
    return uncompiled(tuned.or_default)(partial(_run_anew, prepare, arguments, key))


def _run_anew(prepare: Prepare, arguments: dict[str, Any], key: tuple[Any, ...] | None) -> Any:
    with undisturbed():
        job, program = _prepare_anew(prepare, arguments, key)
    return program and program(job.arguments)


def _prepare_anew(
    prepare: Prepare, arguments: dict[str, Any], key: tuple[Any, ...] | None
) -> tuple[Job, Program | None]:
    """The job, and unless it is only traced, its program."""
    target, traced = _TRACE.get() or (None, None)
    job = Job(arguments, target)
    try:
        results = prepare(job)
    except Exception:
        validate(job.checks)
        raise
    if traced is not None:
        validate([*job.checks, *job.calls])
        traced.append(job)
        return job, None
    program = Program(job, results)
    is_repeatable = all(
        value is job.arguments[name] and (name in job.arrays or is_constant(value))
        for name, value in arguments.items()
    )
    if key is not None and is_repeatable:
        _programs.add(key, program)
    return job, program


def jobs(target: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Job]:
    """What `op(*args, **kwargs)` would do on `target`, or with None, where its arrays are. Nothing runs."""
    found: list[Job] = []
    token = _TRACE.set((None if target is None else Target(str(tvm.target.Target(target))), found))
    try:
        op(*args, **kwargs)
    finally:
        _TRACE.reset(token)
    return found


def trace(target: Any, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    """The PrimFuncs that `op(*args, **kwargs)` would build for `target`. No array is read or written."""
    return [function_for(each, job.target) for job in jobs(target, op, *args, **kwargs) for each in job.calls]
