"""Where a tile can live."""

from dataclasses import dataclass
from math import gcd
from typing import Any, TypeAlias

from .layout import Layout


@dataclass(frozen=True)
class Registers:
    """Registers with a known layout."""

    layout: Layout
    scope: str = "local"


@dataclass(frozen=True)
class Fragments:
    """Opaque 16x16 WMMA fragments. The layout's elements are whole fragments."""

    layout: Layout
    scope: str


@dataclass(frozen=True)
class Shared:
    """A row-major matrix in shared memory, arranged so that eight rows of a column meet no bank twice.

    Swizzled, it is cut into panels at most 128 bytes wide, and each row's 16-byte chunks are permuted as
    TMA and wgmma expect. Otherwise each row is padded by 16 bytes, which is all that WMMA can address.
    """

    shape: tuple[int, ...]
    itemsize: int
    swizzled: bool
    scope: str = "shared.dyn"
    widest_panel: int = 128
    """In bytes."""

    @property
    def chunk(self) -> int:
        """Elements in 16 bytes."""
        return 16 // self.itemsize

    @property
    def panel(self) -> int:
        """Columns in a panel."""
        return gcd(self.shape[1], self.widest_panel // self.itemsize)

    @property
    def pitch(self) -> int:
        """Elements from one row to the next."""
        return self.panel if self.swizzled else (self.shape[1] // self.chunk | 1) * self.chunk

    @property
    def alignment(self) -> int:
        return 8 * self.panel * self.itemsize if self.swizzled else 32

    @property
    def nbytes(self) -> int:
        return self.shape[0] * (self.shape[1] if self.swizzled else self.pitch) * self.itemsize

    def linear_offset(self, i: Any, j: Any) -> Any:
        """An element's offset before the swizzle, which is how descriptors address it."""
        if not self.swizzled:
            return i * self.pitch + j
        return j // self.panel * (self.shape[0] * self.panel) + i * self.panel + j % self.panel

    def offset(self, i: Any, j: Any) -> Any:
        """An element's offset in elements. Takes integers or expressions."""
        chunks = self.panel // self.chunk
        if not self.swizzled or chunks == 1:
            return self.linear_offset(i, j)
        chunk = (j // self.chunk % chunks) ^ (i % 8 // (8 // chunks))
        return self.linear_offset(i, j // self.panel * self.panel) + chunk * self.chunk + j % self.chunk


@dataclass(frozen=True)
class Dense(Shared):
    """A matrix too small to swizzle. It is one panel, with no padding."""

    @staticmethod
    def suits(shape: tuple[int, ...], itemsize: int) -> bool:
        return shape[0] < 8 and shape[1] <= 256 and shape[1] * itemsize in (32, 64, 128, 256, 512, 1024)

    @property
    def panel(self) -> int:
        return self.shape[1]

    @property
    def pitch(self) -> int:
        return self.shape[1]

    @property
    def alignment(self) -> int:
        return 128


@dataclass(frozen=True)
class Plain:
    """A row-major array of one CPU thread."""

    scope: str = "local"


Storage: TypeAlias = Registers | Fragments | Shared | Plain
