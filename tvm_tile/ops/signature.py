"""An op's signature, and the making and reading of calls that follow it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import tvm

from .keys import AttrKey, get_op
from .parameters import Operand, Option
from .values import VOID, is_none


class Arguments(SimpleNamespace):
    """A call's arguments by name, as `args.x` or `args["x"]`. `vars(args)` lists them in order."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(frozen=True)
class Signature:
    """What an op takes and gives."""

    doc: str
    parameters: tuple[Operand | Option, ...] = ()
    variadic: Operand | None = None
    result: Callable[[Arguments], Any] | None = None
    validators: tuple[Callable[[Arguments], object], ...] = ()

    @cached_property
    def python(self) -> inspect.Signature:
        """The same signature, as that of a Python function."""
        make = inspect.Parameter
        fixed = [make(p.name, make.POSITIONAL_OR_KEYWORD, default=p.default) for p in self.parameters]
        rest = [make(self.variadic.name, make.VAR_POSITIONAL)] if self.variadic else []
        return inspect.Signature(fixed + rest)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """All the arguments of a Python call, by name."""
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{error}; it takes {self.python}") from None
        bound.apply_defaults()
        return bound.arguments

    def write(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """The arguments of a TVM call, from those of a Python call."""
        given = self.bind(args, kwargs)
        exprs = [p.write(given[p.name]) for p in self.parameters]
        if self.variadic:
            exprs += map(self.variadic.write, given[self.variadic.name])
        # A trailing None that is also the default says nothing, so it is left out.
        while 0 < len(exprs) <= len(self.parameters):
            if not is_none(exprs[-1]) or self.parameters[len(exprs) - 1].default is not None:
                break
            exprs.pop()
        return exprs

    def read(self, exprs: Sequence[Any]) -> Arguments:
        """The arguments of a TVM call, by name."""
        fixed, rest = exprs[: len(self.parameters)], exprs[len(self.parameters) :]
        omitted = self.parameters[len(fixed) :]
        if (rest and not self.variadic) or any(p.default is not None for p in omitted):
            raise TypeError(f"the call has {len(exprs)} arguments; it takes {self.python}")
        values = {p.name: p.read(expr) for p, expr in zip(self.parameters, fixed, strict=False)}
        values |= {p.name: None for p in omitted}
        if self.variadic:
            values[self.variadic.name] = tuple(map(self.variadic.read, rest))
        return Arguments(**values)

    def result_type(self, exprs: Sequence[Any], args: Arguments) -> Any:
        """The type of a call. Unless declared, that of the first argument if it is a scalar, else void."""
        if self.result is not None:
            return as_type(self.result(args))
        first = self.parameters[0] if self.parameters else self.variadic
        is_scalar = isinstance(first, Operand) and first.kind == "scalar"
        return exprs[0].ty if exprs and is_scalar else VOID


SIGNATURE = AttrKey("tvm_tile.signature", Signature)


def as_type(dtype: Any) -> Any:
    """The `tvm.ir.Type` for a dtype's name, "void" or "handle"."""
    if isinstance(dtype, tvm.ir.Type):
        return dtype
    if not isinstance(dtype, str):
        raise TypeError(f"a dtype must be a name such as 'float32' or a tvm.ir.Type, not {dtype!r}")
    try:
        return tvm.ir.Var("result", dtype).ty
    except (ValueError, tvm.error.InternalError):
        raise ValueError(f"{dtype!r} is not a dtype") from None


def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Check the arguments, run the validators and return the `tvm.ir.Call` of `op`, an op or its name."""
    op = get_op(op)
    signature = signature_of(op)
    with blaming(op.name):
        exprs = signature.write(args, kwargs)
        named = signature.read(exprs)
        for validator in signature.validators:
            if validator(named) is False:
                raise ValueError("a validator refused the arguments")
        return tvm.ir.Call(op, exprs, ret_ty=signature.result_type(exprs, named))


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put an op's name before any complaint about its arguments."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if name not in str(error):
            error.args = (f"{name}: {error}",)
        raise


def arguments(call: Any) -> Arguments:
    """The arguments of a `tvm.ir.Call` by name, with options as Python values."""
    if not isinstance(call, tvm.ir.Call) or not isinstance(call.op, tvm.ir.Op):
        raise TypeError(f"expected the tvm.ir.Call of an op, not {type(call).__name__}")
    try:
        return signature_of(call.op).read(list(call.args))
    except TypeError as error:
        raise TypeError(f"{call.op.name}: {error}") from None


def signature_of(op: Any) -> Signature:
    signature = SIGNATURE.get(op)
    if signature is None:
        raise ValueError(f"op {op.name!r} was not defined with OpDef, so it has no signature")
    return signature
