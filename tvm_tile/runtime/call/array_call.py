"""A whole op as a function of arrays, made from its declaration."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from numbers import Integral, Real
from typing import Any, TypeVar, cast

from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.schedules.common.fields import Field
from tvm_tile.schedules.common.plans import check_plan
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import WholeOp

from .dispatch import entry, run
from .job import Job
from .lifting import lift, traced
from .plan_choice import CHOOSER
from .program import Results, validate

F = TypeVar("F", bound=Callable[..., Any])


class ArrayCall:
    """Runs an op on the arguments of its public function, by name."""

    destination = "out"
    """The parameter that takes the caller's arrays for the results."""

    def __init__(self, declaration: type[WholeOp]) -> None:
        self.declaration = declaration
        self._prepare = partial(self.prepare)  # It is in every key, and is quicker to compare than a method.
        fields = [field for field in declaration.fields.values() if field.only != "script"]
        self.given = [field for field in fields if field.role != "output"]
        self.outputs = [field for field in fields if field.role == "output"]
        self._required_outputs = [field for field in self.outputs if field.is_required]
        self._functions = [field.name for field in fields if field.role == "function"]
        self._lists = [field.array_name for field in fields if field.is_list]
        if not any(field.role == "input" and field.is_required for field in fields):
            raise TypeError(f"{declaration.name} needs an input, which tells an array call where to run")
        if not self._required_outputs:
            raise TypeError(f"{declaration.name} needs an output that is not optional")

    def signature(self) -> inspect.Signature:
        """Inputs and options, the required first; then `return_<name>`, `out`, `engine` and `plan`."""
        make = inspect.Parameter
        last = [field for field in self.given if field.name in ("engine", "plan")]
        first = sorted((field for field in self.given if field not in last), key=lambda x: not x.is_required)
        parameters = [make(x.array_name, make.POSITIONAL_OR_KEYWORD, default=x.default) for x in first]
        keywords: dict[str, Any] = {
            f"return_{x.array_name}": False for x in self.outputs if not x.is_required
        }
        keywords |= {self.destination: None} | {field.name: None for field in last}
        parameters += [make(name, make.KEYWORD_ONLY, default=value) for name, value in keywords.items()]
        return inspect.Signature(parameters)

    def public(self, function: F) -> F:
        """Make the op's function of one that returns `self.run(locals())`. Editors see what it wraps."""
        return cast(F, update_wrapper(self.entry(inspect.signature(function), function), function))

    def entry(self, signature: inspect.Signature, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        constants = {field.array_name for field in self.given if not field.is_array}
        arrays = [name for name in signature.parameters if name not in constants]
        function = _functions[self.declaration] = entry(self._prepare, signature, otherwise, arrays)
        vars(function)["array_call"] = self
        return function

    def run(self, arguments: dict[str, Any]) -> Any:
        """A call's key has an entry for each array, so those in lists and in functions are brought out."""
        for name in self._functions:
            if callable(arguments[name]):
                arguments = lift(arguments, name)
        for name in self._lists:
            if isinstance(arguments[name], list | tuple):
                arguments = arguments | _numbered(name, arguments[name]) | {name: (len(arguments[name]),)}
        out = arguments[self.destination]
        if out is not None and len(self._required_outputs) > 1:
            names = [field.array_name for field in self._required_outputs]
            if not (isinstance(out, tuple | list) and len(out) == len(names)):
                count = "a pair of" if len(names) == 2 else f"a tuple of {len(names)}"
                raise TypeError(
                    f"{self.destination} must be {count} arrays, for the {' and the '.join(names)}"
                )
            arguments = arguments | _numbered(self.destination, out) | {self.destination: None}
        return run(self._prepare, arguments)

    def prepare(self, job: Job) -> Results:
        call = self.declaration(**{field.name: _read(job, field) for field in self.given}).traced()
        outputs = self._make_outputs(job, call)
        call = call.replace(**outputs).from_arrays()
        call, templates = self._trace_functions(job, call)
        if not call.trusted:
            validate(job.checks)
        call = self.before_planning(job, call.canonical())
        if call.plan is not None:
            if not isinstance(call.plan, call.plan_type):
                raise TypeError(f"plan must be a {call.plan_type.__name__}, not {call.plan!r}")
            check_plan(call.plan)
        plan = call.choose_plan(job.target.tvm, CHOOSER.get())
        results = list(outputs.values())
        call = self.after_planning(job, call.replace(plan=plan), results).specialised(plan)
        job.call(self.declaration, **call.arguments() | templates)
        return results[0] if len(results) == 1 else tuple(results)

    def before_planning(self, job: Job, call: Any) -> WholeOp:
        """For an op that depends on where its arrays lie."""
        return call  # type: ignore[no-any-return]

    def after_planning(self, job: Job, call: Any, results: list[View]) -> WholeOp:
        """For an op with arrays whose shapes depend on the plan."""
        return call  # type: ignore[no-any-return]

    def _make_outputs(self, job: Job, call: WholeOp) -> dict[str, View]:
        results, outputs = call.results(), {}
        for n, field in enumerate(self._required_outputs):
            name = self.destination if len(self._required_outputs) == 1 else f"{self.destination}[{n}]"
            outputs[field.name] = job.result(name, *results[field.name], call.memory_order(field.name))
        for field in self.outputs:
            if not field.is_required and job[f"return_{field.array_name}"]:
                order = call.memory_order(field.name)
                outputs[field.name] = job.result(field.array_name, *results[field.name], order)
        return outputs

    def _trace_functions(self, job: Job, call: WholeOp) -> tuple[WholeOp, dict[str, Any]]:
        """The call with each function's value, and each function with its arrays, for the kernel."""
        names = [name for name in self._functions if call[name] is not None and not call.is_named(name)]
        # With no plan, since a given one is for the canonical form.
        arguments = call.replace(plan=None).arguments()
        job.check(self.declaration, **arguments | dict.fromkeys(names))
        if not names:
            return call, {}
        extents = call.position_extents()
        templates = {name: traced(job, call, name, extents) for name in names}
        job.check(self.declaration, **arguments | templates)
        return call.replace(**{name: each[0].value for name, each in templates.items()}), templates


_functions: dict[type[WholeOp], Callable[..., Any]] = {}


def array_call(declaration: type[WholeOp]) -> Callable[..., Any]:
    """A declared op as a function of NumPy, torch or TVM arrays, which works as `tt.matmul` does."""
    if not (
        isinstance(declaration, type) and issubclass(declaration, WholeOp) and "name" in vars(declaration)
    ):
        raise TypeError(f"expected a subclass of tt.WholeOp that has a name, not {declaration!r}")
    if declaration not in _functions:
        call = ArrayCall(declaration)
        function = call.entry(call.signature(), lambda **arguments: call.run(arguments))
        function.__name__ = function.__qualname__ = declaration.name.rpartition(".")[-1]
        function.__doc__, function.__module__ = declaration.__doc__, declaration.__module__
    return _functions[declaration]


def _numbered(name: str, arrays: Any) -> dict[str, Any]:
    return {f"{name}[{n}]": each for n, each in enumerate(arrays)}


def _read(job: Job, field: Field) -> Any:
    name = field.array_name
    if field.role != "input":
        return _option(field, job[name])
    if job.arguments[name] is None and not field.is_required:
        return None
    if not (field.is_list and isinstance(job.arguments[name], tuple)):
        return _input(job, name, field.dtypes)
    (count,) = job[name]
    if count == 0:
        raise ValueError(f"{name} must hold at least one part")
    return tuple(_input(job, f"{name}[{n}]", field.dtypes) for n in range(count))


def _input(job: Job, name: str, dtypes: tuple[str, ...]) -> View:
    view = job.array(name)
    if dtypes and view.dtype not in dtypes:
        wanted = " or ".join(filter(None, [", ".join(dtypes[:-1]), dtypes[-1]]))
        raise TypeError(f"{name} must be {wanted}, not {view.dtype}")
    return view


def _option(field: Field, value: Any) -> Any:
    """Dtypes and numbers of any library as Python's. The op's validators check the rest."""
    if field.is_dtype and value is not None:
        return dtype_name(field.name, value)
    if field.type is int:
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise TypeError(f"{field.name} must be an int, not {value!r}")
        return int(value)
    if field.type is float:
        if not isinstance(value, Real):
            raise TypeError(f"{field.name} must be a number, not {value!r}")
        return float(value)
    return value
