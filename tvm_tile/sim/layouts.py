"""Where the PTX ISA puts a matrix's elements: in a warp's registers, and in swizzled shared memory."""

from functools import cache

import numpy as np

from .scalar_types import Array


@cache
def fragment(rows: int, columns: int, run: int, *, across_first: bool = False) -> Array:
    """The row-major position of each value that a warp holds, by tile, lane and index in the lane's run.

    Every matrix instruction builds on one tile of 8 rows: four lanes share a row, and each holds `run`
    neighbouring elements of it. Tiles go down the matrix and then across, unless `across_first`.
    """
    down, across = range(0, rows, 8), range(0, columns, 4 * run)
    corners = (
        [(r, c) for r in down for c in across] if across_first else [(r, c) for c in across for r in down]
    )
    lane = np.arange(32)[:, None]
    tile = lane // 4 * columns + lane % 4 * run + np.arange(run)
    return np.stack([row * columns + column + tile for row, column in corners])


def swizzle(addresses: Array, span: Array | int) -> Array:
    """Swizzles exchange 16-byte chunks by the address's 128-byte row. A span of 16 changes nothing."""
    return np.asarray(addresses ^ (addresses >> 3 & span - 16))


def descriptor_chunks(descriptors: Array, rows: int, *, transposed: bool) -> Array:
    """The addresses of the 16-byte chunks of a wgmma operand that has `rows` of M or N and 32 bytes of K.

    They are indexed by descriptor, row and half of K; or if `transposed`, by descriptor, K and 8 rows.
    """
    start, leading, stride = (((descriptors >> at & 0x3FFF) << 4)[:, None, None] for at in (0, 16, 32))
    span = np.array([16, 128, 64, 32])[descriptors >> 62 & 3][:, None, None]
    plain = span == 16
    if transposed:
        line, chunk = np.arange(16)[:, None], np.arange(rows // 8)
        line_groups, atoms = np.where(plain, leading, stride), np.where(plain, stride, leading)
    else:
        line, chunk = np.arange(rows)[:, None], np.arange(2)
        line_groups, atoms = stride, leading
    along = chunk * 16 // span * atoms + chunk * 16 % span
    return swizzle(start + line // 8 * line_groups + line % 8 * span + along, span)
