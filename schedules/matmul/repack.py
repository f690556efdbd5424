"""Copy an operand that the copy units cannot read into a workspace that they can."""

from collections.abc import Sequence
from math import prod

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines import ENGINES
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.matmul_plan import MatmulPlan

from .kernel import Matrices

Pair = tuple[bool, bool]
"""A fact about A and about B."""
LEAST_DEPTH, LEAST_PRODUCTS = 128, 2**27
"""Below these, slow loads cost less than another launch."""
_CACHE_LINE = 128
"""A tile's row that starts inside one takes two from L2."""


def needs_depth_last(engine: str, dtype: str) -> bool:
    """Whether an engine is fast only on operands that are contiguous along K."""
    return ENGINES[engine].tensor_cores and ir.itemsize(dtype) != 2


def choose_repack(
    plan: MatmulPlan, dtype: str, sizes: Sequence[int], unaligned: Pair, transposed: Pair
) -> Pair:
    """Which of A and B to repack, for a batch, M, N and K: those that several blocks would load slowly."""
    _, m, n, k = sizes
    if plan.engine == "cpu" or k < LEAST_DEPTH or prod(sizes) < LEAST_PRODUCTS:
        return False, False
    turns = needs_depth_last(plan.engine, dtype)
    rows, columns = (plan.columns, plan.rows) if plan.transposed else (plan.rows, plan.columns)
    return (
        n > columns and (unaligned[0] or (turns and transposed[0])),
        m > rows and (unaligned[1] or (turns and not transposed[1])),
    )


def repacked(name: str, source: Matrices, transposed: bool) -> Matrices:
    """The same matrices, stored in the given order, with each line padded by zeros to whole cache lines."""
    dtype, own_batch = ir.dtype_of(source.buffer), list(source.buffer.shape)[:-2]
    turns, vector = transposed != source.transposed, 16 // ir.itemsize(dtype)
    stored = Matrices(source.buffer, turns, own_batch)
    lines, length = stored.shape
    unit = _CACHE_LINE // ir.itemsize(dtype)
    copy = op.workspace(name, (*own_batch, lines, op.ceildiv(length, unit) * unit), dtype)
    # Each thread writes whole vectors, and a warp's lanes read along the source's contiguous axis.
    outputs, threads = (128, 2) if turns else (16, 16)
    shape = (outputs, 4 * threads * vector) if turns else (4 * outputs, threads * vector)
    extents = op.ceildiv(lines, shape[0]), op.ceildiv(length, shape[1])
    with tt.grid(*own_batch, *extents, engine="simt", name="repack") as (*outer, down, across):
        tt.ReduceRange.lay_out_threads(outputs, threads, vector)
        corner = down * shape[0], across * shape[1]
        tt.Tile(stored.window(outer, corner, shape)).store(tt.Strided(copy, (*outer, *corner), shape))
    return Matrices(copy, transposed, source.batch)
