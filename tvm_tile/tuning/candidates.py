"""The plans worth trying. Each plan is asked for its own, as `schedules/common/search.py` sets out."""

from typing import Any

from tvm_tile.schedules.common.search import Search, changed, size_changes


def first_plans(default: Any, search: Search) -> list[Any]:
    """The default as it suits the device, then the other plans that it proposes."""
    proposed = list(default.candidates(search)) if hasattr(default, "candidates") else []
    return list(dict.fromkeys(proposed)) or [default]


def neighbours(plan: Any, search: Search) -> list[Any]:
    """The plans one change away. The compiler still refuses some of them."""
    if hasattr(plan, "neighbours"):
        found = plan.neighbours(search)
    else:
        counts = [name for name, value in plan._asdict().items() if type(value) is int and value > 0]
        found = changed(plan, size_changes(plan, *counts))
    return [each for each in dict.fromkeys(found) if each != plan]
