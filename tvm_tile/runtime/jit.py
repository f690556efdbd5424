"""`tt.jit`: a PrimFunc as a function of arrays."""

import hashlib
import inspect
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from numbers import Integral, Real
from typing import Any

import numpy as np
from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines import ENGINES
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.search import Search, changed, size_changes
from tvm_tile.schedules.common.views import View

from .call.dispatch import entry, run
from .call.function_call import OPTIONS, Function, FunctionCall
from .call.generated import make_function
from .call.job import Job
from .call.plan_choice import CHOOSER

_Parameter = inspect.Parameter


def jit(func: Any, /, **choices: Sequence[Any]) -> Callable[..., None]:
    """`func` as a function of NumPy, torch or TVM arrays in any layout, outputs among them, and of numbers.

    It is built for the arrays' device, or for `tt.simulate`, and kept in the kernel cache. `engine=` serves
    each of its kernels that names none, but tensor cores only those with a product.
    The result's `func` is the PrimFunc.

    `func` may also be a Python function that returns a PrimFunc. Its parameters, which need defaults, are
    then the fields of the result's `Plan`: a call takes `plan=`, and `tt.tune` finds the fastest. The tuner
    tries the values listed in `choices`, and doubles and halves the other integers.
    """
    kernel: _Kernel
    if isinstance(func, tirx.PrimFunc):
        if choices:
            raise TypeError("choices need a Python function that takes them and returns a PrimFunc")
        kernel = _Kernel(func)
    elif inspect.isfunction(func):
        kernel = _TunableKernel(func, choices)
    else:
        raise TypeError(f"func must be a PrimFunc, or a function that returns one, not {type(func).__name__}")
    return kernel.public()


class _Kernel:
    options: tuple[str, ...] = ("engine",)

    def __init__(self, func: Any) -> None:
        self.default = Function(func)

    def public(self) -> Callable[..., None]:
        func, buffers = self.default.func, self.default.buffers
        parameters = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in self.default.params]
        parameters += [_Parameter(name, _Parameter.KEYWORD_ONLY, default=None) for name in self.options]
        prepare, params = partial(self.prepare), self.default.params
        numbers = {
            name: _number_reader(name, ir.dtype_of(params[name])) for name in params if name not in buffers
        }

        def run_anew(**arguments: Any) -> None:
            run(prepare, arguments, {name: read(arguments.pop(name)) for name, read in numbers.items()})

        function = entry(prepare, inspect.Signature(parameters), run_anew, buffers, numbers)
        function.__name__ = ir.identifier(str((func.attrs or {}).get("global_symbol", "main")))
        vars(function)["func"] = func
        return function

    def choose(self, job: Job) -> Function:
        return self.default

    def prepare(self, job: Job) -> None:
        engine = job["engine"]
        if engine is not None and engine not in ENGINES:
            raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {engine!r}")
        job.locate(next(iter(self.default.buffers)))
        function = self.choose(job)
        read, written = function.uses(job.target.tvm, engine)
        views = {
            name: job.output(name, is_read=name in read) if name in written else job.array(name)
            for name in function.buffers
        }
        job.alignments = function.alignments(job.target.is_gpu)
        for name in job.alignments:
            if not len(function.buffers[name].strides):
                views[name] = View.dense(name, views[name].dtype, views[name].shape)
        call = FunctionCall(function, views, engine)
        call.validate()
        job.calls.append(call)


class _TunableKernel(_Kernel):
    options = OPTIONS

    def __init__(self, make: Callable[..., Any], choices: Mapping[str, Sequence[Any]]) -> None:
        self._make, self.plan_type = make, _plan_type(make, choices)
        super().__init__(make())
        self._functions = {self.plan_type(): self.default}
        self._sizes: dict[Expr, tuple[str, int]] = {}
        """An array and an axis for each symbolic size."""
        for name, buffer in self.default.buffers.items():
            for axis, size in enumerate(buffer.shape):
                if ir.constant(size) is None:
                    self._sizes.setdefault(size, (name, axis))
        self._planner = self._make_planner()

    def public(self) -> Callable[..., None]:
        function = super().public()
        function.__name__, function.__doc__ = self._make.__name__, self._make.__doc__
        vars(function)["Plan"] = self.plan_type
        return function

    def choose(self, job: Job) -> Function:
        plan = job["plan"]
        if plan is None:
            sizes = [np.shape(job.arguments[name])[axis : axis + 1] for name, axis in self._sizes.values()]
            problem = {f"size{n}": int(size[0]) if size else 0 for n, size in enumerate(sizes)}
            plan = CHOOSER.get()(self._planner, job.target.tvm, engine=job["engine"], **problem)
        elif not isinstance(plan, self.plan_type):
            raise TypeError(f"plan must be a {self._make.__name__}.Plan, not {plan!r}")
        if plan not in self._functions:
            function = Function(self._make(**plan._asdict()))
            if list(function.params) != list(self.default.params):
                raise ValueError(f"{self._make.__name__} must give the same parameters for every plan")
            self._functions[plan] = function
        return self._functions[plan]

    def _make_planner(self) -> Callable[..., Any]:
        """Tables know it by the function's text, so that an edit leaves the old winners behind."""
        types = {"engine": str | None} | {f"size{n}": int for n in range(len(self._sizes))}
        parameters = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in ("target", *types)]
        planner = make_function(
            "planner", inspect.Signature(parameters), ["return Plan()"], {"Plan": self.plan_type}
        )
        digest = hashlib.sha256(self.default.func.script().encode()).hexdigest()[:16]
        planner.__name__, planner.__annotations__ = f"{self._make.__name__}-{digest}", types
        return planner


def _plan_type(make: Callable[..., Any], choices: Mapping[str, Sequence[Any]]) -> Any:
    defaults = {name: each.default for name, each in inspect.signature(make).parameters.items()}
    for name, default in defaults.items():
        if default is _Parameter.empty:
            raise TypeError(
                f"the parameter {name} of {make.__name__} needs a default, to be a field of its plan"
            )
    for name in choices.keys() - defaults.keys():
        raise TypeError(f"{make.__name__} has no parameter {name!r} to choose")
    for name, default in defaults.items():
        for value in (default, *choices.get(name, ())):
            if not _is_plain(value):
                raise TypeError(f"{name} must be a number, a str, None or a tuple of these, not {value!r}")

    def candidates(plan: Any, search: Search) -> list[Any]:
        changes = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
        return [plan, *changed(plan, changes)]

    def neighbours(plan: Any, search: Search) -> list[Any]:
        counts = [
            name for name, x in plan._asdict().items() if name not in choices and type(x) is int and x > 0
        ]
        listed = [{name: value} for name, values in choices.items() for value in values]
        return changed(plan, [*size_changes(plan, *counts), *listed])

    fields = namedtuple("fields", defaults, defaults=defaults.values())  # type: ignore[misc]
    members = {"__annotations__": dict.fromkeys(defaults, Any), "__slots__": ()}
    return type("Plan", (fields,), members | {"candidates": candidates, "neighbours": neighbours})


def _is_plain(value: Any) -> bool:
    """Whether a table of tuned plans can hold it."""
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, int | float | str | None)


def _number_reader(name: str, dtype: str) -> Callable[[Any], Any]:
    """A built function would wrap an integer that its parameter cannot hold."""

    def real(value: Any) -> float:
        if type(value) is not float and not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        return float(value)

    if "float" in dtype:
        return real
    low, high = (
        (0, 1) if dtype == "bool" else (int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1))
    )

    def whole(value: Any) -> int:
        if type(value) is not int and not isinstance(value, Integral | np.bool_):
            raise TypeError(f"{name} must be {'a bool' if dtype == 'bool' else 'an int'}, not {value!r}")
        if not low <= int(value) <= high:
            raise ValueError(f"{name} must be from {low} to {high}, not {value}")
        return int(value)

    return whole
