"""Tile sizes for the CPU, where a block is one thread's task and its tiles lie in that core's cache."""

from collections.abc import Sequence
from functools import cache
from math import ceil
from pathlib import Path
from typing import Any

from tvm_tile import ir, thread_pool
from tvm_tile.engines.cpu.isa import isa_of
from tvm_tile.engines.cpu.operand_layouts import FEW_LINES, SOME_LINES

Tile = tuple[int, int, int]
"""Rows, columns and depth."""

BLOCKS_PER_THREAD = 4
"""A split axis makes this many blocks for each thread, so that none waits long for the last."""
WORTH_SPLITTING = 2**19
"""Fewer elements are read in less time than it takes to merge the parts of a split axis."""


def _threads() -> int:
    return thread_pool.size()


def _fill(blocks: int, elements: int) -> int:
    """How many blocks to make by splitting an axis, or 0 if the threads have even shares without."""
    is_uneven = blocks < 2 * _threads() and blocks % _threads() != 0
    return BLOCKS_PER_THREAD * _threads() if is_uneven and elements >= WORTH_SPLITTING else 0


@cache
def _l2_bytes() -> int:
    """The size of a core's L2 cache, or that of the smaller ones where the system does not say."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if (folder / "size").exists() and (folder / "level").read_text().strip() == "2":
            return int((folder / "size").read_text().strip().removesuffix("K")) * 1024
    return 512 * 1024


def _depth(dtype: str, lines: int, share_of_l2: float, least: int, most: int) -> int:
    """The depth, a power of two, at which so many lines of an operand take at most that share of L2."""
    fitting = int(_l2_bytes() * share_of_l2) // (lines * (8 if dtype == "float64" else 4))
    return max(least, min(most, 1 << max(fitting, 1).bit_length() - 1))


def _span(batch: int, m: int, n: int, rows: int, columns: int) -> float:
    """How many results the busiest thread computes. Threads end at most one block apart."""
    threads, block = _threads(), min(m, rows) * min(n, columns)
    turns = ceil(batch * ceil(m / rows) * ceil(n / columns) / threads)
    return min(turns * block, (batch * m * n + (threads - 1) * block) / threads)


def _run_length(batch: int, length: int, choices: Sequence[int]) -> int:
    """The share of an axis for each block. Long runs are faster to read, if the threads end together."""
    return min(choices, key=lambda each: _span(batch, 1, length, 1, each) * (1 + 16 / each))


def _split(batch: int, m: int, n: int, k: int, tile: Tile) -> int:
    rows, columns, depth = tile
    return _fill(batch * ceil(m / rows) * ceil(n / columns), (m + n) * k) if k >= 8 * depth else 0


def matmul_tiles(dtype: str) -> list[Tile]:
    """For many rows and columns. A block computes only the part of its tile that lies inside the result."""
    # B's panels are read again for each strip of A, so they stay in L2 while A and the sums pass through.
    shapes = [(1024, 256), (1024, 128), (256, 256), (256, 128), (256, 64), (64, 256), (64, 128)]
    return [(rows, columns, _depth(dtype, columns, 1 / 4, 256, 512)) for rows, columns in shapes]


def is_streamed(dtype: str, m: int, n: int, k: int) -> bool:
    """Whether there are some rows, but too few to repay packing B. A shallow product repays it sooner."""
    return FEW_LINES < m <= SOME_LINES and n >= 64 and k >= min(12 * m, 256) and ir.itemsize(dtype) > 1


def matmul_tile(dtype: str, batch: int, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """Rows, columns, depth and fill."""

    def time(tile: Tile) -> float:
        rows, columns = min(m, tile[0]), min(n, tile[1])
        # In multiply-adds, for one element: packing B; reading A; adding to the sums; and writing the result.
        # The first and the last are slower in short runs.
        of_b, of_a, of_sums, of_result = 12 + 384 / tile[1], 3, 4, 3072 / max(columns, 64)
        rate = 1 + of_b / max(rows, 1) + of_a / max(columns, 1) + of_sums / tile[2] + of_result / max(k, 1)
        if n <= tile[1] // 2:  # Each panel prefetches its share of A, and here some would be missing.
            rate *= 1.2
        return rate * _span(batch, m, n, tile[0], tile[1])

    # With few rows or columns, the large operand is read once, where it lies.
    if min(m, n) <= FEW_LINES:
        few = max(1, min(m, n))  # So few are all computed, whether they lie inside the result or not.
        many = _run_length(batch, max(m, n), [4096 >> n for n in range(7)])
        # With one line, memory sets the pace, and a step that cuts the other operand's lines breaks its runs.
        depth = 16384 if few == 1 and k > 4096 and max(m, n) >= 64 * _threads() else 4096
        tile = (few, many, depth) if m <= n else (many, few, depth)
    elif is_streamed(dtype, m, n, k):
        rows = SOME_LINES // 2 if m <= SOME_LINES // 2 else SOME_LINES
        # A few lines of B stay in L1 while they meet each strip of A.
        tile = rows, _run_length(batch, n, (512, 128)), 512 if dtype == "float64" else 1024
    else:
        tile = min(matmul_tiles(dtype), key=time)
    return *tile, _split(batch, m, n, k, tile)


def quantized_tile(batch: int, m: int, n: int, k: int, precision: str) -> tuple[int, int, int]:
    """The tile's length along N and along M, and its fill."""
    if m <= SOME_LINES:
        along_n, along_m = _run_length(batch, n, (2048, 512, 128)), 1 if m == 1 else SOME_LINES
    elif precision == "int8":
        along_n, along_m = _run_length(batch * ceil(m / 64), n, (512, 128)), 64
    else:
        along_n, along_m = _run_length(batch * ceil(m / 256), n, (256, 128)), 256
    return along_n, along_m, _split(batch, n, m, k, (along_n, along_m, 512))


PANEL = 64
"""How many columns of prepacked weights lie together."""


def prepacked_tile(dtype: str, batch: int, m: int, n: int, k: int) -> tuple[int, int, int]:
    """Rows, depth and fill."""
    # Each block reads its panel again, so lower ones are only for sharing few panels among the threads.
    tall = min((256, 64), key=lambda rows: _span(batch, m, n, rows, PANEL) * (1 + 4 / rows))
    rows = SOME_LINES if m <= SOME_LINES else tall
    depth = _depth(dtype, PANEL, 1 / 8, 256, 512)  # The next step's weights arrive beside this one's.
    return rows, depth, _split(batch, m, n, k, (rows, PANEL, depth))


def attention_tiles(rows: int) -> list[tuple[tuple[int, int], bool]]:
    """Rows and keys, and whether grouped heads share the rows. The best comes first."""
    # The last block ends with the keys, so a long one wastes nothing, and a few rows take fewer steps.
    short = [(tile, True) for tile in ((1, 256), (FEW_LINES, 256), (16, 64), (32, 64)) if rows <= tile[0]]
    return [*short, ((64, 64), False), ((64, 128), False)]


def suits_large_tiles(heads: int, queries: int) -> bool:
    """Whether tiles of twice the size, which copy V and rescale half as often, give threads even shares."""
    return queries > 64 and (_threads() == 1 or heads * ceil(queries / 128) >= 16 * _threads())


def attention_fill(kv_heads: int, rows: int, keys: int) -> int:
    return _fill(kv_heads * ceil(rows / 64), kv_heads * keys * 256)


def reduce_walk(target: Any, length: int, across: int, perpendicular: bool) -> tuple[int, int, int, int, int]:
    """Outputs, threads, vector, steps and joined. A ReduceRange's threads are only more columns here."""
    # Four of the machine's vectors keep it busy, and leave it registers for a state of several parts.
    wide = isa_of(target).vector_bytes
    if perpendicular:
        narrow = [(4, 64, 1, 1, 0), (16, 16, 16, 1, 1), (64, 4, 16, 1, 4)]
        return next((each for each in narrow if across <= each[0]), (2048, 1, 16, 4, 8))
    if length <= 16:
        return 256, 1, 1, 1, 16 if length > 12 else 0
    # A lane adds at most 16 elements in a row without compensation, as in NumPy's pairwise sum.
    if length <= 512:
        return 16, 1, 32, 1, wide // 2
    return 1, 1, wide, 1, 16


def reduce_fill(blocks: int, elements: int) -> int:
    return _fill(blocks, elements)


def row_tiles(perpendicular: bool) -> list[tuple[int, int, int, int]]:
    """Outputs, threads, vector and steps of the tiles that hold whole rows, the narrowest first."""
    if perpendicular:
        return [(64, 16, 16, steps) for steps in (4, 64)]
    # A row is computed only to its own end. Short ones share a block, and the shortest are unrolled.
    # A block's tiles should stay in L1 from one pass to the next.
    return [*((16, 1, 16, steps) for steps in (1, 2, 4, 8)), (4, 1, 16, 32), (1, 1, 16, 8192)]


def topk_tile(length: int, perpendicular: bool) -> tuple[int, int, int, int] | None:
    """The tile that holds the best of each chunk, or None for a row that is better held whole.

    Each rank reads that tile and one chunk, so the two should be about as long.
    """
    if length <= 512:
        return None
    chunks = next((each for each in (16, 64, 256) if length <= 8 * each**2), 2048)
    return (16, 1, 16, chunks) if perpendicular else (1, 1, 16, chunks // 16)
