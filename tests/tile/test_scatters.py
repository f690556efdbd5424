"""Windows whose rows come from a table, with a count that is known only at run time."""

import numpy as np
import pytest

import tvm_tile as tt
from tests.tile.kernels import launch

pytestmark = pytest.mark.rotate_engines


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rows_are_gathered_and_scattered(run, dtype):
    def body(_, x, rows, count, y):
        source = tt.Strided(x, lambda i: (rows[i] // count[1], 0), (64, 32), valid=(count[0], None))
        tt.Tile(source).store(tt.Strided(y, lambda i: (rows[i], 0), (64, 32), valid=(count[0], None)))

    x = np.arange(64 * 32).reshape(64, 32).astype(dtype)
    rows, y = np.random.default_rng(0).permutation(64).astype("int32")[:50], np.zeros_like(x)
    launch(run, body, x, rows, np.int32([50, 2]), y)
    exact = np.zeros_like(x)
    exact[rows] = x[rows // 2]
    np.testing.assert_array_equal(y, exact)


def test_rows_come_from_a_chain_of_lookups(run):
    def body(_, x, links, y):
        def row(i):
            return links[links[links[links[i]] // 2]], 0

        tt.Tile(tt.Strided(x, row, (64, 32), valid=(50, None))).store(y[0:64, 0:32])

    x = np.arange(64 * 32, dtype="float32").reshape(64, 32)
    links, y = np.random.default_rng(1).integers(0, 64, 50).astype("int32"), np.ones_like(x)
    launch(run, body, x, links, y)
    followed = np.pad(links, (0, 14))  # An entry past the table's end reads as 0.
    exact = np.zeros_like(x)
    exact[:50] = x[followed[followed[followed[links] // 2]]]
    np.testing.assert_array_equal(y, exact)
