"""What the random kernels found, each in its smallest form."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm.script import tirx as T

import tvm_tile as tt
from tests.differential.compare import results
from tests.tile.kernels import launch, ones_product
from tvm_tile import ir


def whole(array):
    return tt.Strided(array, (0, 0), (64, 16))


def result_of(run, body, **options):
    y = np.zeros((64, 16), "float32")
    launch(run, body, y, **options)
    return y


def filled(role, rows, dtype="float16"):
    return role((rows, 16), tt.Filled(1), dtype=dtype)


@pytest.mark.parametrize("engine", ["cpu"])
def test_a_float_divided_by_the_only_blocks_number(run):
    def body(block, y):
        ratio = tt.scalar((y[0, 0] + 1) / T.float32(block))
        tt.Tile((64, 16), tt.Filled(ratio)).store(whole(y))

    assert_array_equal(result_of(run, body), np.inf)


@pytest.mark.parametrize("engine", ["wgmma"])
def test_a_constant_operand_in_tf32(run):
    def body(_, y):
        c = tt.Tile((64, 16))
        c.add_product(filled(tt.Query, 64, "float32"), filled(tt.Key, 16, "float32"))
        c.store(whole(y))

    assert_array_equal(result_of(run, body, precision="tf32"), 16)


@pytest.mark.parametrize("engine", ["wmma"])
def test_a_product_that_nothing_reads(run):
    def body(_, y):
        c = tt.Tile(whole(y))
        c.add_product(filled(tt.Query, 64), filled(tt.Key, 16))
        c.load(tt.Filled(y[0, 0] + 3))
        c.store(whole(y))

    assert_array_equal(result_of(run, body), 3)


@pytest.mark.parametrize("engine", ["wmma"])
@pytest.mark.parametrize("never", [lambda block: block > 0, lambda block: tt.edge(block, 0, 3)])
def test_a_product_in_a_branch_that_never_runs(run, never):
    def body(block, y):
        ones_product().store(whole(y))
        with ir.builder.If(never(block)), ir.builder.Then():
            ones_product()

    assert_array_equal(result_of(run, body), 16)


@pytest.mark.slow
def test_an_index_that_is_a_remainder_of_a_loops_variable():
    """NVRTC crashed on this kernel while the remainder had 64 bits."""
    assert [each["outcome"] for each in results([(1600, "wgmma")])] == ["right"]


@pytest.mark.parametrize("engine", ["cpu"])
@pytest.mark.parametrize("depth", [32, 256])
def test_operands_that_round_a_wider_array(run, depth):
    def body(_, a, b, y):
        c = tt.Tile((64, 64))
        left = tt.Query(tt.Strided(a, (0, 0), (64, depth)), dtype="float16")
        c.add_product(left, tt.Value(tt.Strided(b, (0, 0), (depth, 64)), dtype="float16"))
        c.store(tt.Strided(y, (0, 0), (64, 64)))

    a, b = (np.full(shape, 1 + 2**-12, "float32") for shape in ((64, depth), (depth, 64)))
    y = np.zeros((64, 64), "float32")
    launch(run, body, a, b, y)
    assert_array_equal(y, depth)
