"""The tiles that each GPU engine's matmul plans are made of."""

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: tuple[int, int]
    stages: int
    """The most that are of use."""
    ways: str = "whole split"
    """The plans made of it. Each is "whole", or some of pairs, split, stream, pingpong and transposed."""


def _wgmma(rows: int, columns: int, ways: str, depth_bytes: int = 128) -> Tile:
    warps = {64: 4, 192: 12}.get(rows, 8)
    return Tile(rows, columns, depth_bytes, (4 if "pingpong" in ways else warps, 1), 8, ways)


# The largest first. Many widths let some plan fill the last wave, and each plan is a kernel to compile.
_WGMMA_TILES = [
    _wgmma(128, 256, "pairs whole split pairs+stream"),
    _wgmma(192, 192, "whole"),
    _wgmma(128, 224, "pairs whole split pairs+split"),
    _wgmma(128, 160, "pairs whole split pairs+split"),
    _wgmma(128, 96, "pairs whole pairs+split"),
    _wgmma(128, 192, "pairs whole"),
    _wgmma(128, 192, "pingpong"),
    _wgmma(128, 128, "whole split"),
    _wgmma(128, 128, "pingpong"),
    *(_wgmma(128, columns, "whole") for columns in (112, 80, 64)),
    *(_wgmma(64, columns, "whole") for columns in (224, 160, 112)),
    *(_wgmma(64, columns, "whole split") for columns in (192, 128, 96)),
    _wgmma(64, 80, "whole split", 256),
    _wgmma(64, 48, "whole", 256),
    _wgmma(64, 64, "whole split", 256),
    _wgmma(64, 32, "whole split", 256),
    *(_wgmma(256, columns, "transposed") for columns in (160, 144)),
    _wgmma(128, 144, "transposed transposed+split"),
    *(_wgmma(128, columns, "transposed") for columns in (208, 176, 112, 80)),
    *(_wgmma(256, columns, "transposed+split") for columns in (32, 16)),
    _wgmma(128, 16, "transposed+split", 256),
    _wgmma(64, 48, "transposed", 256),
    _wgmma(64, 32, "transposed transposed+split", 256),
    _wgmma(64, 16, "transposed transposed+split transposed+stream", 256),
]
THIN_TILES = [
    Tile(16, 64, 256, (1, 4), 4),
    Tile(16, 32, 512, (1, 2), 4, "split"),
    Tile(128, 16, 128, (4, 1), 4),
]
# With the last, a few rows fill one wave of an H100 at widths that would otherwise need a split.
HOPPER_THIN_TILES = [*THIN_TILES, Tile(16, 80, 256, (1, 5), 4, "whole")]
_FRAGMENT_TILES = [
    Tile(128, 128, 64, (2, 2), 4),
    Tile(64, 64, 128, (2, 2), 4),
    *THIN_TILES,
]
TILES = {
    "wgmma": _WGMMA_TILES,
    "mma": _FRAGMENT_TILES,
    "wmma": _FRAGMENT_TILES,
    "simt": [Tile(128, 128, 64, (4, 2), 3), Tile(64, 64, 64, (2, 2), 3), Tile(8, 128, 128, (1, 4), 3)],
}
# float64 sums take two registers each, and those of fp8 need more for their short sums.
MOST_SUMS = {"float64": 64 * 64, "float8_e4m3fn": 128 * 192, "float8_e5m2": 128 * 192}
# Rows of weights by columns of activations. The depth is that of a packed block.
WEIGHT_TILES = {
    "wgmma": [
        *(Tile(128, columns, 0, (8, 1), 6, "whole") for columns in (256, 192, 176, 160)),
        *(Tile(128, columns, 0, (8, 1), 6, "whole split stream") for columns in (128, 96, 64, 48)),
        *(Tile(128, columns, 0, (8, 1), 6, "whole stream") for columns in (112, 80)),
        Tile(128, 32, 0, (8, 1), 6, "split"),
        *(Tile(256, columns, 0, (8, 1), 5, "whole") for columns in (128, 64, 32)),
        Tile(256, 16, 0, (8, 1), 5),
        *(Tile(64, columns, 0, (4, 1), 5, "whole split stream") for columns in (64, 48)),
        Tile(64, 32, 0, (4, 1), 4, "whole split stream"),
        Tile(64, 16, 0, (4, 1), 6, "whole split stream"),
    ],
    "mma": [Tile(128, columns, 0, (4, 1), 4) for columns in (64, 32, 16)]
    + [Tile(64, columns, 0, (4, 1), 6) for columns in (32, 16)],
    "wmma": [Tile(64, columns, 0, (4, 1), 4) for columns in (64, 32, 16)],
    "simt": [Tile(64, 64, 0, (4, 1), 3), Tile(32, 32, 0, (4, 1), 3), Tile(32, 16, 0, (4, 1), 3)],
}
