"""The engines, and the choice among them."""

from collections.abc import Callable
from typing import Any, TypeVar

from .cpu.engine import Cpu
from .cuda.mma import Mma
from .cuda.simt import Simt
from .cuda.wgmma import Wgmma
from .cuda.wmma import Wmma
from .engine import SCHEDULE, Arranged, Arrangement, Engine, Unsupported

__all__ = ["ENGINES", "SCHEDULE", "Arranged", "Arrangement", "Engine", "Unsupported", "choose", "engine_for"]

R = TypeVar("R")

ENGINES: dict[str, Engine] = {engine.name: engine for engine in (Wgmma(), Mma(), Wmma(), Simt(), Cpu())}
"""By name, the fastest first."""


def choose(name: str | None, attempt: Callable[[Engine], R]) -> R:
    """`attempt(engine)` with the named engine, or else with the fastest that does not raise Unsupported."""
    if name is not None and name not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {name!r}")
    reasons = []
    for engine in ENGINES.values() if name is None else [ENGINES[name]]:
        try:
            return attempt(engine)
        except Unsupported as error:
            reasons.append(f"engine {engine.name!r} cannot run this: {error}")
    raise Unsupported(reasons[0] if name else "\n  ".join(["no engine suits the target and dtype", *reasons]))


def engine_for(name: str | None, target: Any, dtype: str | None, precision: str = "full") -> str:
    """The name of the engine that multiplies `dtype` on `target`. A dtype of None asks for no product."""

    def attempt(engine: Engine) -> str:
        engine.check(target, dtype, precision)
        return engine.name

    return choose(name, attempt)
