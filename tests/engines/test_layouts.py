from itertools import product

import pytest

from tvm_tile.engines.cuda.simt import walk_layout
from tvm_tile.engines.layout import BOUNCE, MMA, SIMT
from tvm_tile.engines.storage import Shared

LAYOUTS = {
    "mma": MMA,
    "simt": SIMT,
    **BOUNCE,
    "walk": walk_layout(4, 8, 2, False),
    "across": walk_layout(16, 4, 2, True),
}


def cells(shape):
    return product(*map(range, shape))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_register_of_each_lane_holds_one_element(layout):
    assert sorted(layout.holder(*at) for at in cells(layout.shape)) == list(cells((32, layout.registers)))


def test_the_mma_layout_is_the_one_in_the_ptx_isa():
    for lane, half, n in cells((32, 2, 4)):
        row, column = (lane >> 2) + 8 * (n >= 2), 8 * half + lane % 4 * 2 + (n & 1)
        assert MMA.holder(row, column) == (lane, 4 * half + n)


@pytest.mark.parametrize("name, rows", [("contiguous", 1), ("split_rows", 2)])
def test_a_lane_of_a_bounce_tile_holds_one_run_in_each_of_its_rows(name, rows):
    held = [at for at in cells((16, 16)) if BOUNCE[name].holder(*at)[0] == 13]
    first = held[0]
    assert held == [(first[0] + 8 * r, first[1] + c) for r, c in cells((rows, 8 // rows))]


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("columns", [16, 32, 48, 64, 96, 256])
def test_shared_matrices_have_no_overlap_and_no_bank_conflict(columns, swizzled):
    storage = Shared((16, columns), 2, swizzled)
    offsets = {storage.offset(*at) for at in cells(storage.shape)}
    assert len(offsets) == 16 * columns
    assert 2 * max(offsets) < storage.nbytes
    for first, column in product((0, 8), range(0, columns, 8)):
        assert len({storage.offset(first + row, column) // 8 % 8 for row in range(8)}) == 8
