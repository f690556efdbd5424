"""The path that every array call takes."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import tvm

from tvm_tile import sim
from tvm_tile.process import undisturbed
from tvm_tile.runtime.arrays.kinds import SIGNERS
from tvm_tile.runtime.arrays.torch_modes import uncompiled
from tvm_tile.runtime.cache.kernels import function_for
from tvm_tile.runtime.cache.recent import Recent
from tvm_tile.schedules import tuned

from .generated import make_function
from .job import Job
from .op_call import is_constant
from .program import Results, make_program, validate
from .targets import Target

Prepare = Callable[[Job], Results]
Program = Callable[[dict[str, Any]], Any]

_programs: Recent[Program] = Recent(1024)
_TRACE: ContextVar[tuple[Target | None, list[Job]] | None] = ContextVar("tvm_tile.trace", default=None)
_find_program, _tracing, _simulation = _programs.get, _TRACE.get, sim.current


def run(prepare: Prepare, arguments: dict[str, Any], numbers: dict[str, Any] | None = None) -> Any:
    """Run an op on `arguments`, which must include `engine`, and which it may change.

    `prepare` is called only for layouts and constants that have not been seen lately. The kernel's `numbers`
    are not among those.
    """
    simulation = _simulation()
    signature: list[Any] = [prepare, simulation and simulation.arch]
    key: tuple[Any, ...] | None
    try:
        for value in arguments.values():
            signature.append(None if value is None else SIGNERS[type(value)](value))
        key = tuple(signature)
        program = _find_program(key)
    except (TypeError, RuntimeError):  # A list, or a tensor without strides. The job deals with both.
        key = program = None
    if program is None or _tracing() is not None:
        return uncompiled(tuned.or_default)(partial(_run_anew, prepare, arguments, numbers or {}, key))
    if numbers:
        arguments.update(numbers)
    return program(arguments)


def entry(
    prepare: Prepare,
    signature: inspect.Signature,
    otherwise: Callable[..., Any],
    arrays: Iterable[str],
    numbers: Mapping[str, Callable[[Any], Any]] | None = None,
) -> Callable[..., Any]:
    """A function that runs a prepared call as `run` would, and leaves any other to `otherwise`.

    It spells the key out, which saves a small call a quarter of its time. `arrays` names the parameters that
    may be arrays, and `numbers` has a function that checks each of the kernel's numbers.
    """
    numbers = numbers or {}
    keyed = [name for name in signature.parameters if name not in numbers]
    defaults = {name: signature.parameters[name].default for name in keyed}
    key = ", ".join(_key_entry(name, default) for name, default in defaults.items())
    passed = [f"{name!r}: {name}" for name in arrays] + [f"{name!r}: _as_{name}({name})" for name in numbers]
    lines = [
        "_simulation = _current()",
        "try:",
        f"    _program = _find((_prepare, _simulation and _simulation.arch, {key}))",
        "except (TypeError, RuntimeError):",
        "    _program = None",
        "if _program is None or _tracing() is not None:",
        f"    return _otherwise({', '.join(f'{name}={name}' for name in signature.parameters)})",
        f"return _program({{{', '.join(passed)}}})",
    ]
    names = {"_prepare": prepare, "_otherwise": otherwise, "_signers": SIGNERS, "_type": type}
    names |= {"_current": _simulation, "_find": _find_program, "_tracing": _tracing}
    for name, default in defaults.items():
        names |= {f"_default_{name}": default, f"_key_of_{name}": SIGNERS[type(default)](default)}
    names |= {f"_as_{name}": check for name, check in numbers.items()}
    return make_function("call", signature, lines, names)


def _key_entry(name: str, default: Any) -> str:
    """The text of an argument's part of the key. That of a plain default is worked out only once."""
    text = f"None if {name} is None else _signers[_type({name})]({name})"
    is_plain = isinstance(default, str | int | float)
    return f"_key_of_{name} if {name} is _default_{name} else {text}" if is_plain else text


def _run_anew(prepare: Prepare, arguments: dict[str, Any], numbers: dict[str, Any], key: Hashable) -> Any:
    target, traced = _TRACE.get() or (None, None)
    job = Job(arguments, numbers, target)
    with undisturbed():
        try:
            results = prepare(job)
        except Exception:
            validate(job.checks)
            raise
        if traced is not None:
            validate([*job.checks, *job.calls])
            traced.append(job)
            return None
        program = make_program(job, results)
        is_repeatable = all(
            value is job.arguments[name] and (name in job.arrays or is_constant(value))
            for name, value in arguments.items()
        )
        if key is not None and is_repeatable:
            _remember(prepare, key, job, program)
    return program(job.arguments | numbers)


def _remember(prepare: Prepare, key: Hashable, job: Job, program: Program) -> None:
    if (variant := job.variant) is None:
        _programs.add(key, program)
        return
    constants = {name: value for name, value in job.arguments.items() if name not in job.arrays}

    def by_variant(arguments: dict[str, Any]) -> Any:
        if (found := _find_program((key, variant(arguments)))) is not None:
            return found(arguments)
        return uncompiled(tuned.or_default)(partial(_run_anew, prepare, constants | arguments, {}, key))

    _programs.add((key, variant(job.arguments)), program)
    _programs.add(key, by_variant)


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
