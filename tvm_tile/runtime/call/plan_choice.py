"""The choice of a plan for real sizes."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tvm_tile.schedules import tuned

CHOOSER: ContextVar[Callable[..., Any]] = ContextVar("tvm_tile.chooser", default=tuned.choose)
"""The tuner sets this, to see what a call asks of its planner and to answer with a candidate."""
