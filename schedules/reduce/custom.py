"""A user's Reduction as the argument of a call.

Its functions are traced into a tuple of expressions. That prints, parses and pickles with the function that
holds it, and two reductions are one kernel only if they compute the same.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tvm

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import user_functions
from tvm_tile.tile.tracing import trace_several

from .reductions import Reduction, State

_STATE_DTYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")


class Traced(NamedTuple):
    name: str
    needs_elements: bool
    element_dtype: str
    state_dtypes: tuple[str, ...]
    result_dtype: str
    identity: State
    step: State
    """Its arguments are the state's parts, the element and the coordinate."""
    merge: State
    finish: Expr


def trace(reduction: Reduction, dtype: str) -> Traced:
    """`reduction` for an array of `dtype`."""
    element = reduction.widen(dtype)

    def parts(role: str, function: Callable[..., Any], *dtypes: str) -> list[Expr]:
        label = f"the {role} of reduction {reduction.name!r}"
        # A plain number stays one, to take its dtype from its place.
        values = trace_several(label, function, *user_functions.arguments(*dtypes))
        if any(map(user_functions.arrays_in, values)):
            raise TypeError(f"{label} cannot read an array")
        return values

    def state(role: str, function: Callable[..., Any], *dtypes: str) -> tuple[Expr, ...]:
        values = parts(role, function, *dtypes)
        if len(values) != size:
            raise TypeError(
                f"the {role} of reduction {reduction.name!r} gives {len(values)} values; its state has {size}"
            )
        return tuple(map(ir.cast, kinds, values))

    identity = [_typed(element, each) for each in parts("identity", lambda: reduction.identity(element))]
    kinds, size = tuple(map(ir.dtype_of, identity)), len(identity)
    if not kinds or not set(kinds) <= set(_STATE_DTYPES):
        allowed = ", ".join(_STATE_DTYPES)
        raise TypeError(f"the state of reduction {reduction.name!r} must be values of {allowed}, not {kinds}")
    taken = [element, "int64"] if reduction.needs_coordinates else [element]
    step = state("step", lambda *a: reduction.step(a[:size], *a[size:]), *kinds, *taken)
    merge = state("merge", lambda *a: reduction.merge(a[:size], a[size:]), *kinds, *kinds)
    finish, *more = parts("finish", lambda *a: reduction.finish(a[:size], a[size]), *kinds, "int64")
    if more:
        raise TypeError(
            f"the finish of reduction {reduction.name!r} must give one value, not {len(more) + 1}"
        )
    finish = _typed(element, finish)
    # What was computed in a wider float goes back to the array's.
    result = dtype if "float" in dtype and ir.dtype_of(finish) == element else ir.dtype_of(finish)
    name = ir.identifier(reduction.name)
    return Traced(
        name, reduction.needs_elements, element, kinds, result, tuple(identity), step, merge, finish
    )


def _typed(dtype: str, value: Any) -> Expr:
    if isinstance(value, tvm.ir.Expr):
        return value
    return ir.cast("float64" if isinstance(value, float) and "float" not in dtype else dtype, value)


def needs_coordinates(traced: Traced) -> bool:
    return any(user_functions.reads_argument(each, len(traced.step) + 1) for each in traced.step)


def read(traced: Traced) -> Reduction:
    """The reduction again. Call it in a description, outside `tt.grid`."""

    def state(values: State) -> Callable[..., State]:
        functions = [
            user_functions.read("op", *pair) for pair in zip(values, traced.state_dtypes, strict=True)
        ]
        return lambda *arguments: [each(*arguments) for each in functions]

    identity, step, merge = map(state, (traced.identity, traced.step, traced.merge))
    is_expr = isinstance(traced.finish, tvm.ir.Expr)
    finish = user_functions.read(
        "op", traced.finish, ir.dtype_of(traced.finish) if is_expr else traced.result_dtype
    )
    return Reduction(
        traced.name,
        lambda _: identity(),
        lambda old, x, coordinate: step(*old, x, coordinate),
        lambda a, b: merge(*a, *b),
        lambda total, count: finish(*total, count),
        needs_coordinates=True,
        needs_elements=traced.needs_elements,
        widen=lambda _: traced.element_dtype,
    )
