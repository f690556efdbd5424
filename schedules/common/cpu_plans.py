"""Tile sizes for the CPU, where a block is one thread's task and its tiles lie in that core's cache."""

from math import ceil

from tvm_tile import thread_pool
from tvm_tile.engines.cpu.operand_layouts import FEW_LINES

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


MATMUL_TILES = [(1024, 128, 512), (512, 256, 256), (128, 256, 256), (256, 128, 512), (64, 128, 512)]
"""Rows, columns and depth. A block computes only the part of its tile that lies inside the result."""


def matmul_tile(dtype: str, batch: int, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """Rows, columns, depth and fill."""
    threads = _threads()

    def blocks(tile: tuple[int, int, int]) -> int:
        return batch * ceil(m / tile[0]) * ceil(n / tile[1])

    def time(tile: tuple[int, int, int]) -> float:
        rows, columns = min(m, tile[0]), min(n, tile[1])
        # In multiply-adds, for one element: packing B, whose short runs are slower; reading A, or else
        # widening it into a copy; and adding to the result.
        of_b = 12 + 384 / tile[1]
        of_a = 1 if dtype in ("float32", "float64", "bfloat16") else 12
        of_sums = 8
        rate = 1 + of_b / max(rows, 1) + of_a / max(columns, 1) + of_sums / max(min(k, tile[2]), 1)
        if tile[1] < n:  # Short runs are slower to write too, which a shallow product does not hide.
            rate += 6144 / tile[1] / max(k, 32)
        # Threads take blocks in turn, so they end at most one block apart.
        latest = (batch * m * n + (threads - 1) * rows * columns) / threads
        return rate * min(ceil(blocks(tile) / threads) * rows * columns, latest)

    if min(m, n) <= FEW_LINES:
        # The large operand is read once, where it lies, and long runs of it are the fastest.
        few = 1 if min(m, n) == 1 else FEW_LINES
        many = 1024 if batch * max(m, n) >= 2048 * threads else 256
        if few == 1 and max(m, n) % (2048 * threads) == 0:
            many = 2048
        tile = (few, many, 4096) if m <= n else (many, few, 4096)
    else:
        tile = min(MATMUL_TILES, key=time)
    rows, columns, depth = tile
    fill = _fill(blocks(tile), (m + n) * k) if k >= 8 * depth else 0
    return rows, columns, depth // 2 if dtype == "float64" else depth, fill


def attention_tiles(rows: int) -> list[tuple[tuple[int, int], bool]]:
    """Rows and keys, and whether grouped heads share the rows. The best comes first."""
    short = [((most, 64), True) for most in (1, FEW_LINES, 16, 32) if rows <= most]
    return [*short, ((64, 64), False), ((64, 128), False)]


def attention_fill(kv_heads: int, rows: int, keys: int) -> int:
    return _fill(kv_heads * ceil(rows / 64), kv_heads * keys * 256)


def reduce_walk(outer: int, length: int, across: int, perpendicular: bool) -> tuple[int, int, int, int]:
    """Outputs, threads, vector and fill. Here a ReduceRange's threads are only more columns of its tile."""
    if perpendicular:
        narrow = [(4, 64, 1), (16, 16, 16), (64, 4, 16)]
        walk = next((each for each in narrow if across <= each[0]), (2048, 1, 16))
    elif length <= 512:
        walk = (256, 1, 1) if length <= 16 else (16, 1, 32)
    else:
        walk = (1, 1, 64)
    return *walk, _fill(outer * ceil(across / walk[0]), outer * length * across)


def row_tiles(perpendicular: bool) -> list[tuple[int, int, int, int]]:
    """Outputs, threads, vector and steps of the tiles that hold whole rows, the narrowest first."""
    if perpendicular:
        return [(64, 16, 16, steps) for steps in (4, 64)]
    # A row is computed only to its own end. Short ones share a block, and the shortest are unrolled.
    return [*((16, 1, 16, steps) for steps in (1, 2, 4, 16)), (1, 1, 16, 8192)]


def topk_tile(length: int, perpendicular: bool) -> tuple[int, int, int, int] | None:
    """The tile that holds the best of each chunk, or None for a row that is better held whole.

    Each rank reads that tile and one chunk, so the two should be about as long.
    """
    if length <= 512:
        return None
    chunks = next((each for each in (16, 64, 256) if length <= 8 * each**2), 2048)
    return (16, 1, 16, chunks) if perpendicular else (1, 1, 16, chunks // 16)
