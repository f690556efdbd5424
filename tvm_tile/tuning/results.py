"""What tuning found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tvm_tile.schedules.tuned import Device


class Trial(NamedTuple):
    """One candidate: its time, or else why it has none."""

    plan: Any
    seconds: float | None = None
    error: str | None = None

    def __str__(self) -> str:
        if self.seconds is None:
            return f"{'skipped':>12}  {self.plan}: {self.error}"
        return f"{self.seconds * 1e6:9.1f} us  {self.plan}"


@dataclass(frozen=True)
class Tuned:
    """The winner and the planner's own choice, as timed in the last round, and every trial before it."""

    best: Trial
    default: Trial
    trials: tuple[Trial, ...]
    device: Device
    path: Path
    """The table that now holds the winner."""

    @property
    def plan(self) -> Any:
        return self.best.plan

    @property
    def speedup(self) -> float:
        """The default's time over the winner's."""
        assert self.default.seconds and self.best.seconds
        return self.default.seconds / self.best.seconds

    def __str__(self) -> str:
        timed = sum(trial.seconds is not None for trial in self.trials)
        return (
            f"Timed {timed} of {len(self.trials)} plans on {self.device.name}.\n"
            f"default {self.default}\nbest    {self.best}\nStored in {self.path}"
        )
