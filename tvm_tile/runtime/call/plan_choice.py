"""The choice of a plan for real sizes."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from tvm_tile.schedules import tuned

P = TypeVar("P")

CHOOSER: ContextVar[Callable[..., Any]] = ContextVar("tvm_tile.chooser", default=tuned.choose)
"""The tuner sets this, to see what a call asks of its planner and to answer with a candidate."""


def choose_plan(planner: Callable[..., P], target: Any, dtype: str, engine: str | None, *problem: Any) -> P:
    """The plan that an array call uses when it is given none. `problem` is the planner's other arguments."""
    return cast(P, CHOOSER.get()(planner, target, dtype, engine, *problem))
