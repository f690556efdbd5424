"""Calls on arrays, and the cache of the kernels that they compile."""

from . import cache
from .call.dispatch import trace
from .export import export_library
from .runner import Runner

__all__ = ["Runner", "cache", "export_library", "trace"]
