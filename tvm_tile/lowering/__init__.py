"""From tile primitives to TVM's code generators. `stages.py` lists the way."""

from .build import install
from .stages import lower, schedule

__all__ = ["install", "lower", "schedule"]
