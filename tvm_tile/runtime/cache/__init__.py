"""Look into the kernel cache, and empty it."""

from pathlib import Path
from typing import NamedTuple

from . import kernels, recent


class Info(NamedTuple):
    compiled: int
    """Kernels that this process has compiled."""
    loaded: int
    """Kernels that it has read from disk."""
    folder: Path
    entries: int
    bytes: int


def info() -> Info:
    sizes, counts = kernels.STORE.sizes(), kernels.counts
    return Info(counts["compiled"], counts["loaded"], kernels.STORE.folder, len(sizes), sum(sizes.values()))


def clear(*, disk: bool = False) -> None:
    """Forget the kernels and plans in memory, and if asked, those on disk."""
    recent.clear_all()
    if disk:
        kernels.STORE.trim(0)
