"""The `engine` and `plan` options, which every built-in op takes, and the choice among plans at run time."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from tvm_tile import ir
from tvm_tile.ir import Expr

from .devices import size_or

P = TypeVar("P")
ENGINE: Any = str | None
MOST = 2**31 - 1
MANY = 4096
"""The size to plan for when the real one is unknown."""


def check_plan(plan: Any) -> None:
    """Refuse counts that no engine could take. Only a field that is 0 by default may be 0."""
    for name, value in plan._asdict().items():
        default = plan._field_defaults.get(name, 1)
        is_count = plan.__annotations__.get(name) not in (str, bool, float)
        if not is_count or (value is None and default is None):
            continue
        least, is_pair = (0 if default == 0 else 1), isinstance(default, tuple)
        counts = value if is_pair and isinstance(value, tuple | list) else [value]
        are_counts = all(isinstance(each, Integral) and least <= int(each) <= MOST for each in counts)
        if not are_counts or len(counts) != (2 if is_pair else 1):
            wanted = "two whole numbers" if is_pair else "a whole number"
            raise ValueError(f"the plan's {name} must be {wanted} from {least} to {MOST}, not {value!r}")


def given_plan(kind: type[P], args: Any) -> P | None:
    """The plan that a call names, if any. It travels in the call as a plain tuple."""
    if args.plan is None:
        return None
    try:
        plan: Any = kind(*args.plan)
    except TypeError:
        raise TypeError(f"plan must be a {kind.__name__}, not {args.plan}") from None
    check_plan(plan)
    if args.engine not in (None, getattr(plan, "engine", args.engine)):
        raise ValueError(f"engine is {args.engine!r}, but the plan is for {plan.engine!r}")
    return plan  # type: ignore[no-any-return]


def by_length(length: Expr, cases: Sequence[tuple[int, Callable[[], None]]]) -> None:
    """Describe each case. At run time the first whose limit `length` keeps is taken, or else the last."""
    (limit, describe), *longer = cases
    if not longer:
        describe()
        return
    with ir.builder.If(length <= limit):
        with ir.builder.Then():
            describe()
        with ir.builder.Else():
            by_length(length, longer)


def by_rows(
    rows: Expr,
    others: Sequence[Expr],
    few: Sequence[int],
    plan: Callable[[int], P],
    describe: Callable[[P], None],
) -> None:
    """`describe(plan(rows))`. Unknown rows get a plan for up to each of `few`, and one for more.

    So a function that reads a prompt also decodes well. Rows that grow with `others` get only the last plan.
    """
    variables = ir.collect(ir.i32(rows), ir.Var)
    is_free = bool(variables) and not ir.mentions([ir.i32(each) for each in others], *variables)
    limits = [*few, MANY] if is_free else [size_or(rows, MANY)]
    plans = [plan(limit) for limit in limits]
    # Of equal neighbours, the later serves both.
    following = [*plans[1:], None]
    cases = [
        (limit, partial(describe, each))
        for limit, each, after in zip(limits, plans, following, strict=True)
        if each != after
    ]
    by_length(ir.i32(rows), cases)
