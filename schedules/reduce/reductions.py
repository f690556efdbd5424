"""What each reduction computes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeAlias

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules import ieee
from tvm_tile.tile import fast

State: TypeAlias = Sequence[Expr]
DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def widened(dtype: str) -> str:
    """The type in which elements of `dtype` are summed."""
    if "float" in dtype:
        return "float64" if dtype == "float64" else "float32"
    return "uint64" if dtype.startswith("uint") else "int64"


def comparable(dtype: str) -> str:
    """The narrowest type of a register that holds every value of `dtype`."""
    if ir.itemsize(dtype) >= 4:
        return dtype
    return "float32" if "float" in dtype else "int32"


def _inexact(dtype: str) -> str:
    return widened(dtype) if "float" in dtype else "float64"


@dataclass(frozen=True)
class Reduction:
    """A reduction, as functions on a state: a list of one or more TIR expressions.

    Threads each take some of the elements by `step`, and their states are merged in no stated order.
    """

    name: str
    identity: Callable[[str], Any]
    """The state of no elements, given the dtype in which elements arrive. It sets the state's dtypes."""
    step: Callable[..., Any]
    """`step(state, x)` is the state after one more element. `needs_coordinates` adds x's index."""
    merge: Callable[[State, State], Any]
    """The state of two sets of elements together."""
    finish: Callable[[State, Expr], Expr] = lambda state, count: state[0]
    """The result, from the state and the number of elements."""
    _: KW_ONLY
    needs_coordinates: bool = False
    needs_elements: bool = False
    """Whether an empty axis is an error."""
    widen: Callable[[str], str] = widened
    """The dtype in which an array's elements arrive."""
    neutral: Callable[[str], Any] | None = None
    """An element of an array's dtype that changes no result. With one, no step tests for the end."""


@dataclass(frozen=True, kw_only=True)
class Joinable(Reduction):
    """A reduction in which two elements can become one. That is cheaper than a step for each."""

    join: Callable[[Expr, Expr], Expr]


def _fold(name: str, neutral: Callable[[str], Any], merge: Callable[..., Expr], **options: Any) -> Reduction:
    """A reduction whose state is one value of its elements' type."""
    return Joinable(
        name,
        lambda dtype: [ir.cast(dtype, neutral(dtype))],
        lambda state, x: [merge(state[0], x)],
        lambda a, b: [merge(a[0], b[0])],
        neutral=neutral,
        join=merge,
        **options,
    )


def _add_exactly(state: State, x: Expr) -> State:
    """Knuth's two-sum: the state's second part collects what rounding takes from its first."""
    total, lost = state
    new = ieee.add(total, x)
    taken = ieee.subtract(new, total)
    error = ieee.add(ieee.subtract(total, ieee.subtract(new, taken)), ieee.subtract(x, taken))
    return [new, ieee.add(lost, error)]


def _add_closely(state: State, x: Expr) -> State:
    """Dekker's shorter form. It is exact unless x outweighs the total, and then loses only x's last bit."""
    total, lost = state
    new = ieee.add(total, x)
    return [new, ieee.add(lost, ieee.subtract(x, ieee.subtract(new, total)))]


_COMPENSATED_SUM = Joinable(
    "sum",
    lambda dtype: [ir.cast(dtype, 0)] * 2,
    _add_closely,
    lambda a, b: _add_exactly([a[0], ieee.add(a[1], b[1])], b[0]),
    # Once the total is infinite, its error is NaN or the opposite infinity.
    lambda state, count: tirx.Select(tirx.isnan(ieee.add(*state)), state[0], ieee.add(*state)),
    neutral=lambda _: 0,
    join=ieee.add,
)


_WIDE_PRODUCT = Reduction(
    "prod",
    lambda _: [ir.cast("float64", 1)],
    lambda state, x: [state[0] * ieee.to_double(x)],
    lambda a, b: [a[0] * b[0]],
    lambda state, count: ieee.to_single(state[0]),
    neutral=lambda _: 1,
)


def _mean(total: Reduction) -> Reduction:
    def finish(state: State, count: Expr) -> Expr:
        return ieee.divide(total.finish(state, count), count)

    return replace(total, name="mean", finish=finish, widen=_inexact)


def _magnitude(x: Expr) -> Expr:
    # As in NumPy, the magnitude of a signed type's lowest integer is that integer.
    dtype = ir.dtype_of(x)
    return x if dtype[0] in "ub" else ir.cast(dtype, ieee.absolute(ir.cast(comparable(dtype), x)))


def _is_true(x: Expr) -> Expr:
    is_zero = ieee.at_most(ieee.absolute(x), 0) if "float" in ir.dtype_of(x) else x == ir.cast(x.ty.dtype, 0)
    return ir.i32(tirx.Not(is_zero))


def _truth(name: str, neutral: int, merge: Callable[[Expr, Expr], Expr]) -> Reduction:
    return Reduction(
        name,
        lambda _: [ir.i32(neutral)],
        lambda state, x: [merge(state[0], _is_true(x))],
        lambda a, b: [merge(a[0], b[0])],
        lambda state, count: ir.cast("bool", state[0] != 0),
        widen=comparable,
        neutral=lambda _: neutral,
    )


def position(largest: bool, index_dtype: str) -> Reduction:
    """argmax or argmin. As in NumPy, NaN beats every number, and the first of equals wins."""
    worst = ieee.lowest if largest else ieee.highest

    def beats(a: Expr, b: Expr) -> Expr:
        return tirx.Not(tirx.any(ieee.at_most(a, b) if largest else ieee.at_most(b, a), ieee.is_nan(b)))

    def step(state: State, x: Expr, coordinate: Expr) -> State:
        # A thread meets its elements in order, so an equal one comes too late.
        pairs = zip((x, ir.cast(index_dtype, coordinate)), state, strict=True)
        return [tirx.Select(beats(x, state[0]), *pair) for pair in pairs]

    def merge(a: State, b: State) -> State:
        takes_a = tirx.any(beats(a[0], b[0]), tirx.all(tirx.Not(beats(b[0], a[0])), a[1] < b[1]))
        return [tirx.Select(takes_a, *pair) for pair in zip(a, b, strict=True)]

    return Reduction(
        "argmax" if largest else "argmin",
        # If no element beats the worst value then all are equal, and the answer is 0.
        lambda dtype: [worst(dtype), ir.cast(index_dtype, 0)],
        step,
        merge,
        lambda state, count: state[1],
        needs_coordinates=True,
        needs_elements=True,
        widen=comparable,
        neutral=worst,
    )


def merge_exponentials(a: State, b: State) -> State:
    """For states that hold the largest element and the sum of exp(x - largest). It takes one exponential."""
    # The difference of equal infinities is NaN, which this maximum drops.
    ratio = fast.exp(-fast.maximum(tirx.abs(a[0] - b[0]), ir.cast(ir.dtype_of(a[0]), 0)))
    smaller, larger = (tirx.Select(a[0] < b[0], *sums) for sums in ((a[1], b[1]), (b[1], a[1])))
    return [ieee.maximum(a[0], b[0]), smaller * ratio + larger]


def _add_logarithm(state: State, count: Expr) -> Expr:
    # The two terms may cancel, and leave a result near 0.
    total = ieee.to_double(state[0]) + tirx.log(ieee.to_double(state[1]))
    return ieee.to_single(total) if ir.dtype_of(state[0]) == "float32" else total


_LOGSUMEXP = Reduction(
    "logsumexp",
    lambda dtype: [ir.cast(dtype, -math.inf), ir.cast(dtype, 0)],
    lambda state, x: merge_exponentials(state, [x, ir.cast(ir.dtype_of(x), 1)]),
    merge_exponentials,
    _add_logarithm,
    widen=_inexact,
)
_SUM = _fold("sum", lambda _: 0, ieee.add)
_MAX = _fold("max", ieee.lowest, ieee.maximum, needs_elements=True, widen=comparable)

REDUCTIONS = {
    each.name: each
    for each in (
        _SUM,
        _fold("prod", lambda _: 1, ieee.multiply),
        _mean(_SUM),
        _MAX,
        _fold("min", ieee.highest, ieee.minimum, needs_elements=True, widen=comparable),
        Reduction(
            "maxabs",
            lambda dtype: _MAX.identity(comparable(dtype)),
            lambda state, x: _MAX.step(state, _magnitude(x)),
            _MAX.merge,
            needs_elements=True,
            widen=lambda dtype: dtype if dtype.startswith("int") else comparable(dtype),
        ),
        position(True, "int64"),
        position(False, "int64"),
        _truth("any", 0, tirx.max),
        _truth("all", 1, tirx.min),
        _LOGSUMEXP,
    )
}


def named(name: str, dtype: str, index_dtype: str) -> Reduction:
    """A built-in reduction, in the form that suits these elements and coordinates."""
    reduction = REDUCTIONS[name]
    if name in ("sum", "mean") and dtype in ("float32", "float64"):
        # These have no wider type to be summed in at full speed.
        return _COMPENSATED_SUM if name == "sum" else _mean(_COMPENSATED_SUM)
    if name in ("any", "all") and dtype == "bool":
        return replace(reduction, step=lambda state, x: reduction.merge(state, [x]))
    if (name, dtype) == ("prod", "float32"):
        # Every factor would add a rounding error of its own, in whatever order they were taken.
        return _WIDE_PRODUCT
    if name in ("logsumexp", "maxabs") and "float" in dtype:
        return replace(reduction, neutral=lambda _: 0 if name == "maxabs" else -math.inf)
    return position(name == "argmax", index_dtype) if reduction.needs_coordinates else reduction


def result_dtype(name: str, dtype: str) -> str:
    """NumPy's dtype for the result of a built-in reduction."""
    if name in ("argmax", "argmin"):
        return "int64"
    if name in ("any", "all"):
        return "bool"
    if "float" in dtype:
        return dtype
    if name in ("mean", "logsumexp"):
        return "float64"
    return widened(dtype) if name in ("sum", "prod") else dtype
