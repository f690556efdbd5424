"""What a plan makes of the card, and the goals for that."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import tvm

from tvm_tile.schedules.common.devices import EXACT_ARCH, multiprocessors
from tvm_tile.schedules.common.waste import LEAST_BUSY, MOST_EXCESS

H100 = tvm.target.Target({"kind": "cuda", "arch": "sm_90a", "keys": ["cuda", "gpu", EXACT_ARCH]})
SMS = multiprocessors(H100)

_PEAK_FLOPS, _PEAK_BYTES = 989e12, 3.35e12  # From the H100 SXM's datasheet, for each second.
_WORTH_SHARING = 5e-6
"""Seconds at those rates. Shorter work takes no longer than the launch and the merge that would spread it."""


class Usage(NamedTuple):
    busy: float | None
    """The share of the multiprocessors' time that is work, over whole waves. None if there is too little."""
    work: float
    """Tensor work, over what the engine's smallest tile forces."""
    traffic: float
    """Bytes of arrays and of workspace, over those of the arrays alone."""

    @property
    def misses(self) -> list[str]:
        """The names of the fields that miss their goals."""
        is_idle = self.busy is not None and self.busy < LEAST_BUSY
        missed = {"busy": is_idle, "work": self.work > MOST_EXCESS, "traffic": self.traffic > MOST_EXCESS}
        return [name for name, is_missed in missed.items() if is_missed]


class Shape(Protocol):
    @property
    def name(self) -> str: ...

    def default(self) -> Any: ...

    def alternatives(self) -> Iterator[Any]: ...

    def microseconds(self, plan: Any) -> float:
        """By the planner's cost model."""

    def usage(self, plan: Any) -> Usage: ...


def price_of_the_goals(shape: Shape) -> float | None:
    """The estimated time of the best plan that meets them all, over the default's. None if no plan does."""
    times = [shape.microseconds(plan) for plan in shape.alternatives() if not shape.usage(plan).misses]
    return min(times) / shape.microseconds(shape.default()) if times else None


def is_worth_sharing(flops: float, moved: float) -> bool:
    return max(flops / _PEAK_FLOPS, moved / _PEAK_BYTES) >= _WORTH_SHARING
