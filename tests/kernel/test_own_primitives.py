"""A user's primitive with no schedule is right, or is refused."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tvm.script import tirx as T
from tvm.tirx import Bind

import tvm_tile as tt
from tests.tile.kernels import launch
from tvm_tile import ir
from tvm_tile.engines import Unsupported
from tvm_tile.tile.blocks import block, load_block
from tvm_tile.tile.primitives import emit

X = np.random.default_rng(0).integers(-99, 99, (128, 64)).astype("int32")
PART = X[:64]


def result_of(
    run, expand, role="Tile", shape=(64, 64), target_shape=(64, 64), name="own.primitive", step=None
):
    """The target, which starts as PART, after a primitive that means `expand(target, source)`."""
    definition = tt.OpDef(name).arg("target", "buffer").arg("source", "buffer")
    if step:
        definition.set_attr(tt.STEP, step)
    op = definition.set_attr(tt.EXPAND, lambda args: expand(args.target, args.source)).op()

    def body(_, x, y):
        source = getattr(tt, role)(tt.Strided(x, (0, 0), shape, axes=(0, 1)[: len(shape)]))
        window = tt.Strided(y, (0, 0), target_shape, axes=(0, 1)[: len(target_shape)])
        target = (tt.Tile if len(target_shape) == 2 else tt.RowWise)(window)
        emit(op, target.tile, source.tile)
        target.store(window)

    y = PART.copy()
    launch(run, body, X, y)
    return y if len(target_shape) == 2 else y[:, 0]


def reading(value):
    return lambda target, source: load_block(target, lambda *at: value(source, *at))


ELSEWHERE = {
    "transposed": (lambda s, i, j: s[j, i], {}, PART.T),
    "one column": (lambda s, i, j: s[i, 3], {}, PART[:, [3] * 64]),
    "a taller tile": (lambda s, i, j: s[i, j] + 1, {"shape": (128, 64)}, PART + 1),
    "rows by column": (lambda s, i, j: s[j], {"role": "RowWise", "shape": (64,)}, PART[:, [0] * 64].T),
    "a diagonal": (lambda s, i: s[i, i], {"target_shape": (64,)}, PART.diagonal()),
    "an operand": (lambda s, i, j: s[i, j] + 1, {"role": "Key"}, PART + 1),
}


@pytest.mark.parametrize("case", ELSEWHERE)
def test_only_the_cpu_reads_what_another_thread_holds(run, case):
    value, options, exact = ELSEWHERE[case]
    # With one warpgroup, the same threads hold a tile's first 64 rows and a tile of 64 rows.
    if run.engine == "cpu" or (run.engine, case) == ("wgmma", "a taller tile"):
        assert_array_equal(result_of(run, reading(value), **options), exact)
    else:
        with pytest.raises(Unsupported, match=r"own\.primitive has no schedule .* it reads"):
            result_of(run, reading(value), **options)


def test_a_staged_tile_is_read_anywhere(run):
    assert_array_equal(result_of(run, reading(lambda s, i, j: s[j, i]), "Staged"), PART.T)


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_its_integers_wrap_and_never_trap(run):
    result = result_of(run, reading(lambda s, i, j: s[i, j] * 2**26 // (j - 1)))
    with np.errstate(all="ignore"):
        assert_array_equal(result, PART * 2**26 // np.arange(-1, 63, dtype="int32"))


MALFORMED = {
    "other elements of the tile that it writes": lambda t, s: load_block(t, lambda i, j: t[j, i]),
    "every element": lambda t, s: block("half", (64, 32), lambda i, j: ir.assign(t[i, j], s[i, j])),
    "its block is not": lambda t, s: block("turn", (64, 64), lambda i, j: ir.assign(t[j, i], s[i, j])),
    "writes a Staged": lambda t, s: load_block(s, lambda i, j: T.int32(1)),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_what_no_engine_runs(run, message):
    with pytest.raises(Unsupported, match=message):
        result_of(run, MALFORMED[message], "Staged" if "Staged" in message else "Tile")


@pytest.mark.parametrize("engine", ["simt"])
def test_a_name_gives_no_privilege(run):
    with pytest.raises(Unsupported, match=r"tt\.own has no schedule .* other threads hold"):
        result_of(run, reading(lambda s, i, j: s[j, i]), name="tt.own")


@pytest.mark.parametrize("engine", ["cpu"])
@pytest.mark.parametrize(
    ("step", "message"),
    [("copy", "read-only tile"), ("store", "tt.TRUSTED"), ("reduction", "form"), ("product", "declares")],
)
def test_a_block_must_be_the_step_that_it_declares(run, step, message):
    with pytest.raises(Unsupported, match=message):
        result_of(run, reading(lambda s, i, j: s[i, j]), name=f"own.{step}", step=step)


@pytest.mark.parametrize("engine", ["simt", "cpu"])
def test_a_declared_reduction_runs_as_a_built_in_one_does(run):
    def row_min(rows, tile):
        def merge(i, j):
            element, merged = ir.Var("element", "int32"), ir.Var("merged", "int32")
            return (
                Bind(element, tile[i, j]),
                Bind(merged, T.min(rows[i], element)),
                ir.assign(rows[i], merged),
            )

        return block("row_min", (64, 64), merge, reduce_last=True)

    result = result_of(run, row_min, "BounceTile", target_shape=(64,), name="own.row_min", step="reduction")
    assert_array_equal(result, PART.min(1))
