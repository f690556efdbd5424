"""What is remembered about each location of a global array."""

import numpy as np

from tvm_tile.sim.scalar_types import Array

_PAGE_SHIFT = 12
_PAGE = 1 << _PAGE_SHIFT


class AccessTable:
    """Columns of numbers that start as 0. They are sparse: a few blocks touch little of a huge array."""

    def __init__(self, base: int, size: int) -> None:
        self._origin = base - base % _PAGE
        self._slots = np.full((size >> _PAGE_SHIFT) + 2, -1, np.int32)  # by page
        self._slots_used = 0
        self._capacity = 0  # pages that each column has room for
        self._grain = 16  # bytes to a cell: the narrowest access so far
        self.columns: dict[str, Array] = {}

    def column(self, name: str) -> Array:
        if name not in self.columns:
            self.columns[name] = np.zeros(self._capacity * _PAGE // self._grain, np.int64)
        return self.columns[name]

    def cells(self, addresses: Array, size: int) -> Array:
        """The cells under each access in turn. This may replace the columns with larger ones."""
        if size < self._grain:
            self.columns = {name: old.repeat(self._grain // size) for name, old in self.columns.items()}
            self._grain = size
        offsets = addresses - self._origin
        pages = offsets >> _PAGE_SHIFT
        slots = self._slots.take(pages)
        if slots.min() < 0:
            self._add_pages(np.unique(pages[slots < 0]))
            slots = self._slots.take(pages)
        first = (slots.astype(np.int64) << _PAGE_SHIFT | offsets & _PAGE - 1) // self._grain
        return np.ravel(first[:, None] + np.arange(size // self._grain))

    def _add_pages(self, pages: Array) -> None:
        self._slots[pages] = self._slots_used + np.arange(len(pages))
        self._slots_used += len(pages)
        if self._slots_used > self._capacity:
            self._capacity = min(2 * self._slots_used, len(self._slots))
            for name in list(self.columns):
                old = self.columns.pop(name)
                self.column(name)[: len(old)] = old
