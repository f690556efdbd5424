"""The one declaration of a whole op, from which each of its interfaces is made."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, get_origin, get_type_hints

from tvm_tile import ops
from tvm_tile import tile as tt
from tvm_tile.ir import Expr
from tvm_tile.ops import Arguments, OpDef
from tvm_tile.ops.parameters import REQUIRED, Operand
from tvm_tile.ops.signature import blaming, signature_of
from tvm_tile.schedules import tuned

from . import operands, user_functions
from .devices import size_or
from .fields import Field
from .operands import Rule
from .plans import ENGINE, MANY, given_plan
from .views import View, is_symbolic

Results = dict[str, tuple[Sequence[Expr], str]]
"""The shape and the dtype of each output, by its field's name."""


class WholeOp:
    """`class Gram(WholeOp, name="demo.gram")` declares an op, and defines `T.demo.gram` in TVMScript.

    The class's annotations are the op's fields, in the order of that call. `engine`, and `plan` if there is a
    planner, come last unless they are declared. An instance is one call, with a `View` for each array.

    `trusted=True` says that the description keeps its windows inside the arrays and its integers in range,
    and that the canonical form hides no broken rule.
    """

    name: ClassVar[str]
    fields: ClassVar[dict[str, Field]]
    trusted: ClassVar[bool]
    tvm_op: ClassVar[Any]
    """The `tvm.ir.Op`."""
    planner: ClassVar[Any] = None
    """`planner(target, engine=..., **problem)` gives a plan: a NamedTuple, which it names as its result."""
    plan_type: ClassVar[Any] = None

    engine: str | None = None
    plan: Any = None

    # What an op defines. Only `results` and `describe` have no default.

    def results(self) -> Results:
        """What an array call makes. The outputs are not known yet, and sizes may be PyTorch's symbols."""
        raise NotImplementedError

    def memory_order(self, name: str) -> Sequence[int] | None:
        """The axes of a new result, from the outermost in memory. By default they are in order."""
        return None

    def rules(self) -> list[Rule]:
        """Conditions on sizes. Those that are open at build time are checked as the kernel is launched."""
        rules = []
        for name, (shape, _) in self.results().items():
            if self[name] is not None:
                found = operands.shape_of(self[name])
                message = f"{name} must have the shape {operands.show(shape)}, not {operands.show(found)}"
                rules.append((operands.equal(shape, found), message))
        return rules

    def check(self) -> None:
        """Raise for dtypes, ranks and options that do not suit."""
        for name, (_, dtype) in self.results().items():
            if self[name] is not None and self[name].dtype != dtype:
                raise TypeError(f"{name} must have the dtype {dtype}, not {self[name].dtype}")

    def canonical(self) -> Self:
        """The same call with its axes rearranged for the planner. TVMScript skips it if a plan is given."""
        return self

    def problem(self) -> dict[str, Any]:
        """The planner's arguments, which are also the tuner's key. A symbolic size is planned as 4096."""
        return {}

    def describe(self, plan: Any, target: Any) -> None:
        """Write the kernels in tile primitives. The memory of an array `X` is `self.X.buffer`."""
        raise NotImplementedError

    def dispatch(self, target: Any) -> None:
        """Choose a plan and describe it. An op may describe several, for symbolic sizes to pick among."""
        self.describe(self.choose_plan(target), target)

    def argument_dtypes(self, name: str) -> Sequence[str]:
        """The dtypes on which the user function `name` is traced."""
        raise NotImplementedError(f"{self.name} has the user function {name}, so it needs argument_dtypes")

    def position_extents(self) -> Sequence[Expr]:
        """If the last arguments of the user functions are positions, how many values each can take."""
        return ()

    def traced(self) -> Self:
        """With each option that `is_traced` as a call holds it."""
        return self

    def from_arrays(self) -> Self:
        """An array call as TVMScript would write it, where NumPy's conventions allow more."""
        return self

    def specialised(self, plan: Any) -> Self:
        """With all that an array call compiles in. Its kernel sees no lengths but those that are `fixed`."""
        return self

    def declared(self) -> Self:
        """With a buffer of its own for each view, since no declaration may stand inside a kernel."""
        views = {name: _each(lambda view: View.of(view.buffer), self[name]) for name in self._array_names}
        return self.replace(**views)

    # What an op uses.

    def __init__(self, **values: Any) -> None:
        for name, field in self.fields.items():
            setattr(self, name, values.pop(name, None if field.is_required else field.default))
        if values:
            raise TypeError(f"{self.name} has no field {next(iter(values))!r}")

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def replace(self, **changes: Any) -> Self:
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def arrays(self, *names: str) -> dict[str, View]:
        """Those of these fields that are given."""
        return {name: self[name] for name in names if getattr(self, name, None) is not None}

    def arguments(self) -> dict[str, Any]:
        """Those of the TVMScript call. An array call's kernel takes its arrays in this order."""
        return {name: self[name] for name in self._argument_names}

    def choose_plan(self, target: Any, choose: Callable[..., Any] | None = None, **changes: Any) -> Any:
        """The call's own plan, or else a tuned one or the planner's, for the problem with these changes."""
        if self.plan is not None or self.planner is None:
            return self.plan
        problem = {"engine": self.engine, **self.problem(), **changes}
        known = {name: size_or(x, MANY) if is_symbolic(x) else x for name, x in problem.items()}
        return (choose or tuned.choose)(type(self).planner, target, **known)

    @classmethod
    def call(cls, *args: Any, **kwargs: Any) -> Expr:
        """The op's `tvm.ir.Call` on buffers or regions, as TVMScript makes it."""
        with blaming(cls.name):
            given = signature_of(cls.tvm_op).bind(args, kwargs)
            views = {name: _views(cls.fields[name], given[name]) for name in cls._array_names}
        call = cls(**given | views).traced()
        for name, field in cls.fields.items():
            if field.is_traced:
                given[name] = user_functions.filled_in(call[name])
            elif field.role == "function" and not call.is_named(name):
                given[name] = user_functions.trace(name, given[name], *call.argument_dtypes(name))
        return ops.call(cls.tvm_op, **given)

    def is_named(self, name: str) -> bool:
        """Whether a user function is one of the op's own, given by name. Its field's type must allow that."""
        return isinstance(self[name], str) and self.fields[name].takes_names

    # The op's definition in TVM.

    _array_names: ClassVar[list[str]]
    _argument_names: ClassVar[list[str]]

    def __init_subclass__(cls, name: str | None = None, trusted: bool = False) -> None:
        """A class with no name only holds what several ops share."""
        cls.fields = _fields_of(cls)
        if name is None:
            return
        for method in ("results", "describe"):
            if getattr(cls, method) is getattr(WholeOp, method):
                raise TypeError(f"{name} must define {method}")
        cls.name, cls.trusted = name, trusted
        cls.fields.setdefault(
            "engine", Field("option", None, array_name="engine", name="engine", type=ENGINE)
        )
        if cls.planner is not None:
            cls.plan_type = _plan_type(name, cls.planner)
            # It travels in a call as a plain tuple.
            cls.fields["plan"] = Field("option", None, array_name="plan", name="plan", type=tuple | None)
        in_script = [field for field in cls.fields.values() if field.only != "arrays"]
        cls._array_names = [field.name for field in in_script if field.is_array]
        cls._argument_names = [field.name for field in sorted(in_script, key=_rank)]
        cls._define(in_script)

    @classmethod
    def _define(cls, fields: Sequence[Field]) -> None:
        definition = OpDef(cls.name, inspect.cleandoc(cls.__doc__ or ""))
        for field in fields:
            if field.role == "function" or field.is_list or field.is_traced:
                definition.arg(field.name, "any", default=field.default)
            elif field.is_array:
                definition.arg(field.name, "region", dtype=field.dtypes, default=field.default)
            else:
                definition.option(field.name, field.type, default=field.default)

        def front_end(*args: Any, **kwargs: Any) -> Expr:
            return cls.call(*args, **kwargs)

        definition.validate(cls._validate).front_end(front_end)
        cls.tvm_op = definition.set_attr(tt.DESCRIBE, cls._describe).set_attr(tt.TRUSTED, cls.trusted).op()
        front_end.__name__, front_end.__doc__ = cls.name, cls.__doc__
        vars(front_end)["__signature__"] = signature_of(cls.tvm_op).python

    @classmethod
    def _read(cls, args: Arguments) -> Self:
        values = vars(args) | {name: _views(cls.fields[name], args[name]) for name in cls._array_names}
        if cls.planner is not None:
            values["plan"] = given_plan(cls.plan_type, args)
        return cls(**values)

    @classmethod
    def _validate(cls, args: Arguments) -> None:
        call = cls._read(args)
        operands.refuse_broken(call.rules())
        call.check()

    @classmethod
    def _describe(cls, args: Arguments, target: Any) -> None:
        call = cls._read(args)
        for rule in call.rules():
            operands.require(*rule)
        for name in cls._array_names:
            _each(operands.require_inside, _regions(cls.fields[name], args[name]))
        if call.plan is None:  # A plan is for the axes as they stand.
            call = call.canonical()
        call.declared().dispatch(target)


def _fields_of(cls: type[WholeOp]) -> dict[str, Field]:
    """Those of its base, and then its own. The required ones of both come first."""
    inherited, own = getattr(cls, "fields", {}), {}
    for name, annotation in inspect.get_annotations(cls, eval_str=True).items():
        origin: Any = get_origin(annotation)
        if origin is ClassVar:
            continue
        if name not in ("engine", "plan") and (hasattr(WholeOp, name) or name in WholeOp.__annotations__):
            raise TypeError(f"{cls.__name__} cannot have a field called {name!r}, which WholeOp uses")
        value = vars(cls).get(name, REQUIRED)
        if annotation is View and not isinstance(value, Field):
            raise TypeError(f"{cls.__name__}.{name} is an array, so it must be tt.reads() or tt.writes()")
        field = value if isinstance(value, Field) else Field("option", value)
        array_name = field.array_name or (name.lower() if field.is_array else name)
        own[name] = dataclasses.replace(field, name=name, type=annotation, array_name=array_name)
    first = [name for each in (inherited, own) for name, field in each.items() if field.is_required]
    fields = inherited | own
    return {name: fields[name] for name in (*first, *fields)}


def _plan_type(name: str, planner: Any) -> Any:
    kind = get_type_hints(planner).get("return")
    if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")):
        raise TypeError(f"the planner of {name} must be annotated to return a NamedTuple, not {kind}")
    if "engine" not in inspect.signature(planner).parameters:
        raise TypeError(f"the planner of {name} must take an engine, which is None unless the call names one")
    return kind


def _rank(field: Field) -> int:
    """Required inputs, then outputs, then optional inputs, then the rest."""
    if field.role == "input":
        return 0 if field.is_required else 2
    return 1 if field.role == "output" else 3


def _each(change: Callable[[Any], Any], arrays: Any) -> Any:
    """`change` applied to an array field, which holds None, one array or a tuple of them."""
    if arrays is None:
        return None
    return tuple(map(change, arrays)) if type(arrays) in (tuple, list) else change(arrays)


def _regions(field: Field, value: Any) -> Any:
    operand = Operand(field.name, "region", field.dtypes, field.default)

    def region(each: Any) -> Any:
        return operand.read(operand.write(each))

    return _each(region, value) if field.is_list and value is not None else region(value)


def _views(field: Field, value: Any) -> Any:
    def view_of(region: Any) -> View:
        view = View.of(region.source)
        for axis, span in enumerate(region.region):
            view = view.part(axis, span.min, span.extent)
        return view

    return _each(view_of, _regions(field, value))
