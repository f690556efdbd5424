"""The threads that run side by side, and subsets of them."""

from functools import cached_property
from math import prod

import numpy as np

from .launch import Dim3, Launch
from .scalar_types import Array

WARP = 32
WARPGROUP = 128


def unravel(linear: Array, shape: Dim3) -> list[Array]:
    """The x, y and z of linear indices, x fastest."""
    return [linear % shape[0], linear // shape[0] % shape[1], linear // (shape[0] * shape[1])]


def warp_bits(mask: Array) -> Array:
    """A mask over threads as one 32-bit word for each warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32)


def padded_threads(block: Dim3, unit: int) -> int:
    return -(-prod(block) // unit) * unit


class Batch:
    """Whole clusters of one launch. Threads are numbered through the batch, block after block."""

    def __init__(self, launch: Launch, clusters: Array, unit: int) -> None:
        self.launch = launch
        self.cluster_size = prod(launch.cluster)
        self.blocks = len(clusters) * self.cluster_size
        self.threads = padded_threads(launch.block, unit)  # of one block
        self.size = self.blocks * self.threads
        self.block, self.tid = np.divmod(np.arange(self.size), self.threads)
        self.rank = self.block % self.cluster_size
        self.exists = self.tid < prod(launch.block)
        x, y, z = (n // size for n, size in zip(launch.grid, launch.cluster, strict=True))
        self._cluster_grid = (x, y, z)
        self._cluster_index = unravel(np.repeat(clusters, self.cluster_size), self._cluster_grid)
        self._in_cluster = unravel(np.arange(self.blocks) % self.cluster_size, launch.cluster)
        self._block_index = [
            cluster * size + inner
            for cluster, size, inner in zip(
                self._cluster_index, launch.cluster, self._in_cluster, strict=True
            )
        ]
        bx, by, bz = self._block_index
        self.grid_block = ((bz * launch.grid[1] + by) * launch.grid[0] + bx)[self.block]

    def describe(self, thread: int) -> str:
        block = tuple(int(axis[self.block[thread]]) for axis in self._block_index)
        index = tuple(int(axis) for axis in unravel(self.tid[thread], self.launch.block))
        return f"block {block}, thread {index}"

    @cached_property
    def special(self) -> dict[str, Array]:
        """PTX's special registers."""
        launch, lane = self.launch, self.tid % WARP
        below = (1 << lane) - 1
        values: dict[str, Array | int] = {
            "%laneid": lane,
            "%warpid": self.tid // WARP,
            "%lanemask_eq": below + 1,
            "%lanemask_lt": below,
            "%lanemask_le": 2 * below + 1,
            "%lanemask_ge": ~below,
            "%lanemask_gt": ~(2 * below + 1),
            "%cluster_ctarank": self.rank,
            "%cluster_nctarank": self.cluster_size,
            "WARP_SZ": WARP,
        }
        for i, axis in enumerate("xyz"):
            values |= {
                f"%tid.{axis}": unravel(self.tid, launch.block)[i],
                f"%ntid.{axis}": launch.block[i],
                f"%ctaid.{axis}": self._block_index[i][self.block],
                f"%nctaid.{axis}": launch.grid[i],
                f"%clusterid.{axis}": self._cluster_index[i][self.block],
                f"%nclusterid.{axis}": self._cluster_grid[i],
                f"%cluster_ctaid.{axis}": self._in_cluster[i][self.block],
                f"%cluster_nctaid.{axis}": launch.cluster[i],
            }
        return {name: np.atleast_1d(value).astype(np.uint32) for name, value in values.items()}


class Group:
    """Threads that are at the same instruction. Never empty."""

    def __init__(self, mask: Array, count: int | None = None) -> None:
        self.mask = mask
        self.count = int(np.count_nonzero(mask)) if count is None else count
        self.full = self.count == len(mask)
        self._units: dict[int, Array] = {}

    @cached_property
    def threads(self) -> Array:
        return np.flatnonzero(self.mask)

    def units(self, width: int) -> Array:
        """The warps or warpgroups that have a thread here."""
        if width not in self._units:
            self._units[width] = np.flatnonzero(self.mask.reshape(-1, width).any(axis=1))
        return self._units[width]

    def is_whole(self, width: int) -> bool:
        return self.full or len(self.units(width)) * width == self.count

    def pick(self, values: Array) -> Array:
        """This group's part of a register."""
        if len(values) == 1:
            return values.repeat(self.count)
        return values if self.full else values.take(self.threads)

    def where(self, condition: Array) -> "Group | None":
        if len(condition) == 1:
            return self if condition[0] else None
        mask = condition if self.full else self.mask & condition
        count = int(np.count_nonzero(mask))
        if count == self.count:
            return self
        return Group(mask, count) if count else None

    def without(self, part: "Group | None") -> "Group | None":
        if part is None:
            return self
        return None if part is self else Group(self.mask ^ part.mask, self.count - part.count)

    def joined(self, other: "Group") -> "Group":
        return Group(self.mask | other.mask, self.count + other.count)
