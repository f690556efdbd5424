"""A kernel that makes no sense is refused in plain words, and before TVM sees it."""

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tvm_tile as tt
from tvm_tile import ir


def build(body, arch="sm_80", **options):
    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")
        x, y = (ir.builder.arg(name, ir.buffer(name, (64, 64), "float16", "global")) for name in "xy")
        with tt.grid(1, **options):
            body(x, y)
    return tvm.build(builder.get(), target={"kind": "cuda", "arch": arch})


def window(x, shape=(32, 32)):
    return tt.Strided(x, (0, 0), shape)


def multiply(x, y, shape=(32, 32), dtype="float16"):
    total = tt.Tile((shape[0], shape[0]))
    total.add_product(tt.Query(window(x, shape), dtype=dtype), tt.Key(window(x, shape), dtype=dtype))
    total.store(window(y, total.shape))


def reads_another_element(x, y):
    tile = tt.Tile((32, 32))
    tile.load(lambda i, j: tile[j, i])


def reads_a_view_elsewhere(x, y):
    tile = tt.Tile((32, 32))
    tile.load(lambda i, j: tile.T[i, 0])


def reads_an_operand(x, y):
    key = tt.Key(window(x))
    tt.Tile((32, 32), lambda i, j: key[i, j])


def loads_ahead_from_a_changing_scalar(x, y):
    total, at = tt.Tile((32, 32)), tt.scalar(x[0, 0].astype("int32"))
    with tt.pipeline(2):
        total.add_product(tt.Query(tt.Strided(x, (at, 0), (32, 32))), tt.Key(window(x)))
        ir.builder.buffer_store(at.source, at + 1, [0])


def nests_a_grid(x, y):
    with tt.grid(2):
        tt.Tile((32, 32))


CASES = {
    "Query is read-only": lambda x, y: tt.Query(window(x)).load(tt.Filled(0)),
    "left operand must be a Query, not a Key": lambda x, y: tt.Tile((32, 32)).add_product(
        tt.Key(window(x)), tt.Key(window(x))
    ),
    "right operand must be a Key or a Value": lambda x, y: tt.Tile((32, 32)).add_product(
        *[tt.Query(window(x))] * 2
    ),
    "accumulator must be a Tile": lambda x, y: tt.Query(window(x)).add_product(
        tt.Query(window(x)), tt.Key(window(x))
    ),
    "right operand must be a matrix.*not RowWise": lambda x, y: tt.Tile((32, 32)).add_product(
        tt.Query(window(x)), tt.RowWise(32)
    ),
    r"shapes do not match: \(32, 16\)": lambda x, y: tt.Tile((32, 16)).add_product(
        tt.Query(window(x)), tt.Key(window(x))
    ),
    "must be float32, not float16": lambda x, y: tt.Tile(window(x)).add_product(
        tt.Query(window(x)), tt.Key(window(x))
    ),
    "one dtype": lambda x, y: tt.Tile((32, 32)).add_product(
        tt.Query(window(x), dtype="bfloat16"), tt.Key(window(x))
    ),
    r"window of shape \(32, 32\) does not match": lambda x, y: tt.Tile((16, 32)).store(window(y)),
    "target must be a Strided window, not Filled": lambda x, y: tt.Tile((32, 32)).store(tt.Filled(0)),
    r"RowWise of shape \(16,\) does not match": lambda x, y: tt.Tile((32, 32), tt.RowWise(16)),
    "source must be a number, a window": lambda x, y: tt.Tile((32, 32), "0"),
    "must return one number or scalar expression, not NoneType": lambda x, y: tt.Tile(
        (32, 32), lambda i, j: None
    ),
    "give a window": lambda x, y: tt.Tile(x),
    r"function takes \(i, j\)": lambda x, y: tt.Tile((32, 32), lambda i: i),
    "other elements of the array": lambda x, y: tt.Tile((32, 32)).store(window(y), lambda i, j: y[j, i]),
    "dtype must be": lambda x, y: tt.Tile((32, 32), dtype="half"),
    "positive integers known at build time": lambda x, y: tt.Tile((32, 0)),
    "origin has 1 indices": lambda x, y: tt.Strided(x, (0,), (32, 32)),
    "origin must not be negative": lambda x, y: tt.Strided(x, (-1, 0), (32, 32)),
    "axes must be 2 of": lambda x, y: tt.Strided(x, (0, 0), (32, 32), axes=(1, 1)),
    r"view of shape \(16, 32\) does not match": lambda x, y: tt.Tile((32, 32), tt.Tile((32, 32))[:16]),
    "view can be read only at": reads_a_view_elsewhere,
    "view is read-only": lambda x, y: tt.Tile((32, 32)).T.load(tt.Filled(0)),
    "bounds 16:48 must be in order, within an axis of 32": lambda x, y: tt.Tile((32, 32))[:, 16:48],
    "has no step": lambda x, y: tt.Tile((32, 32))[:, ::2],
    "bounds must be known at build time": lambda x, y: tt.Tile((32, 32))[: x[0, 0].astype("int32")],
    "tile of a reduction must be a Tile or a BounceTile, not a Staged": lambda x, y: tt.reduce_rows(
        [tt.RowWise(32)], [tt.Staged((32, 32))], lambda a, b: a
    ),
    r"only at \[i, j\]": reads_another_element,
    "only an operand of a product": reads_an_operand,
    "read outside the function": lambda x, y: tt.scalar(tt.Tile((32, 32))[0, 0]),
    "with tile.store": lambda x, y: ir.builder.buffer_store(y, x[0, 0], [0, 0]),
    "range of a for loop": lambda x, y: (tt.pipeline(2), tt.Tile((32, 32))),
    "stages must be at least 1": lambda x, y: tt.pipeline(2, stages=0),
    "cannot be nested": nests_a_grid,
    "scalar that the loop updates": loads_ahead_from_a_changing_scalar,
    "cannot store to 'x' and load an operand from it": lambda x, y: multiply(x, x),
}


@pytest.mark.parametrize("message", CASES)
def test_misuse(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        build(CASES[message])


@pytest.mark.parametrize(
    "options, sizes, message",
    [
        ({"engine": "wmma"}, {"dtype": "float64"}, "accumulator of a float64"),
        ({"engine": "wmma"}, {"dtype": "float32"}, "'wmma' cannot run this: .*float32"),
        ({"engine": "mma"}, {"shape": (24, 32)}, r"this: a tile's .* of \(16, 16\), not \(24, 24\)"),
        ({"engine": "mma"}, {"shape": (32, 8)}, "multiple of"),
        ({"engine": "mma", "warps": (4, 1)}, {}, r"with warps=\(4, 1\)"),
        ({"engine": "mma", "warps": (1, 1)}, {"shape": (256, 16)}, "does not fit the registers"),
        ({"engine": "wgmma"}, {}, r"multiple of \(64, 16\)"),
        ({"engine": "wgmma", "warps": (2, 2)}, {"shape": (64, 32)}, r"warps must be \(4, 1\)"),
    ],
)
def test_an_engine_says_why_it_refuses(options, sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(lambda x, y: multiply(x, y, **sizes), "sm_90a", **options)


def test_with_no_engine_named_the_next_one_takes_a_small_tile():
    assert "mma.sync" in tt.toolchain.cuda_source(build(multiply, "sm_90a"))


def test_primitives_need_a_function_and_a_grid():
    with pytest.raises(RuntimeError, match=r"inside a @T\.prim_func"):
        tt.Tile((16, 16))
    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")
        tt.Tile((16, 16))
    with pytest.raises(ValueError, match=r"outside a `for \.\.\. in tt\.grid"):
        tvm.build(builder.get(), target="llvm")


@pytest.mark.parametrize("line", ["c = tt.Tile((16, 16))", "c = d", "c, e = d, d", "c %= d", "c[0, 0] = 1"])
def test_assigning_to_a_tile_of_an_outer_scope(line):
    text = f"""
@T.prim_func(s_tir=True)
def kernel():
    for block in tt.grid(1):
        c = tt.Tile((16, 16))
        d = tt.Tile((16, 16))
        for step in range(2):
            {line}
"""
    with pytest.raises(Exception, match=r"c is a tile: change it with c\.load"):
        tvm.script.from_source(text, {"T": T, "tt": tt})


def test_parameters_that_share_an_annotation():
    matrix = T.Buffer((16, 16), "float16")

    @T.prim_func(s_tir=True, check_well_formed=False)
    def layer(A: matrix, B: matrix, C: T.Buffer((16, 16), "float16")):
        T.tt.matmul(A, B, C)

    with pytest.raises(ValueError, match="share one"):
        tvm.build(layer, target="llvm")


def test_parameters_that_share_only_a_name():
    sizes = ("x", 3), ("x", 8), ("y", 8)
    unused, x, y = (ir.buffer(name, (size,), "float32", "global") for name, size in sizes)
    func = tvm.tirx.PrimFunc([unused, x, y], tvm.tirx.Evaluate(T.tt.softmax(x, y))).with_attr("s_tir", True)
    out = np.empty(8, "float32")
    tt.jit(func)(np.zeros(3, "float32"), np.zeros(8, "float32"), out)
    assert (out == 1 / 8).all()
