"""When a GPU's plan counts as wasteful, and how that settles a tie between plans."""

from collections.abc import Callable, Iterable
from typing import TypeVar

P = TypeVar("P")

LEAST_BUSY = 0.85
"""The share of the multiprocessors' time at which a card counts as full."""
MOST_EXCESS = 1.3
"""The most that a plan should multiply the work by, or the bytes that are moved."""
TIE = 0.02
"""A cost model cannot tell apart times that differ by a smaller share than this."""


def is_wasteful(busy: float, array_bytes: float, partial_sums: int) -> bool:
    """Whether a plan leaves the card idle, or needs much workspace. Its sums are written, then read."""
    return busy < LEAST_BUSY or array_bytes + 8 * partial_sums > MOST_EXCESS * array_bytes


def settle_tie(best: P, others: Iterable[P], time: Callable[[P], float], wastes: Callable[[P], bool]) -> P:
    """`best`, or if it wastes, the first of the others that does not and is as fast.

    That one draws less power, or keeps up on a card with faster memory.
    """
    if not wastes(best):
        return best
    limit = time(best) * (1 + TIE)
    return next((plan for plan in others if time(plan) <= limit and not wastes(plan)), best)
