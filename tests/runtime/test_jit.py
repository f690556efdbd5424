"""`tt.jit`: a user's PrimFunc on arrays."""

from itertools import product

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te, topi
from tvm.script import tirx as T

import tvm_tile as tt
from tests.engines.cuda.test_public_intrinsics import aligned, by_hand, te_matmul
from tests.references import normal
from tests.tuning.conftest import user_folder  # noqa: F401
from tvm_tile.runtime import cache
from tvm_tile.tuning import Trial, Tuner, device
from tvm_tile.tuning.calls import OpenCall

M, N = tvm.ir.Var("m", "int32"), tvm.ir.Var("n", "int32")


def make_axpy(rows=16, columns=32, factor=1):
    @T.prim_func(s_tir=True)
    def axpy(X: T.Buffer((M, N), "float32"), alpha: T.float32, Y: T.Buffer((M, N), "float32")):
        for down, across in tt.grid(T.ceildiv(M, rows), T.ceildiv(N, columns)):
            x = tt.Tile(tt.Strided(X, (down * rows, across * columns), (rows, columns)))
            y = tt.Tile(tt.Strided(Y, (down * rows, across * columns), (rows, columns)))
            window = tt.Strided(Y, (down * rows, across * columns), (rows, columns))
            y.store(window, lambda i, j: alpha * x[i, j] + y[i, j] * factor)

    return axpy


axpy = tt.jit(make_axpy())


def whole(seed, *shape):
    return np.round(8 * normal(seed, *shape, dtype="float32"))


LAYOUTS = {
    "dense": lambda x: x[:19, :37].copy(),
    "offset rows": lambda x: x[1:20, 3:40],
    "turned and reversed": lambda x: x.T[18::-1, :74:2],
    "empty": lambda x: x[:0, :37],
}


@pytest.mark.parametrize("engine", ["cpu", "simt"])
def test_any_layout(run):
    for layout in LAYOUTS.values():
        x, memory = layout(whole(0, 80, 80)), whole(1, 80, 80)
        x.flags.writeable = False
        y, wanted = layout(memory), memory.copy()
        expected = 3 * x + y
        run(axpy, x, 3, y)
        np.testing.assert_array_equal(y, expected)
        assert (memory != wanted).sum() <= y.size


def test_new_sizes_and_numbers_compile_nothing_and_the_disk_has_the_kernel(empty_cache):
    for n, alpha in (5, 1.5), (9, 2), (9, np.float32(3)):
        y = np.zeros((n, n), "float32")
        axpy(np.ones_like(y), alpha, Y=y)
        assert (y == alpha).all()
    cache.clear()
    tt.jit(make_axpy())(y + 1, 1, y)
    assert empty_cache() == (1, 1) and (y == 7).all()


def test_torch_and_tvm_arrays():
    torch = pytest.importorskip("torch")
    x, y = torch.ones(6, 4).T, torch.ones(4, 6)
    for _ in range(2):
        axpy(x, 2, y)
    assert (y == 5).all() and (x._version, y._version) == (0, 2)
    z = tvm.runtime.tensor(y.numpy())
    axpy(y, 1, z)
    assert (z.numpy() == 10).all()


@T.prim_func(s_tir=True)
def layer(X: T.Buffer((M, 32), "float16"), W: T.Buffer((8, 32), "float16"), best: T.Buffer((M,), "int64")):
    scores = T.alloc_buffer((M, 8), "float32")
    T.tt.matmul(X, W, scores, transpose_b=True)
    T.tt.reduce(scores, best, "argmax", axis=1)


@pytest.mark.slow
def test_whole_ops_follow_the_simulator_and_the_engine():
    w, best = np.eye(8, 32, dtype="float16"), np.zeros(6, "int64")
    with tt.simulate("sm_80") as simulation:
        tt.jit(layer)(w[[7, 0, 4]], w, best[::2], engine="simt")
    assert best.tolist() == [7, 0, 0, 0, 4, 0]
    assert simulation.launches and not any(each.tensor_core_flops for each in simulation.launches)


@T.prim_func(s_tir=True)
def doubled_square(X: T.Buffer((64, 64), "float16"), Y: T.Buffer((64, 64), "float32")):
    for _ in tt.grid(1):
        c = tt.Tile((64, 64))
        with tt.pipeline(1):
            c.add_product(
                tt.Query(tt.Strided(X, (0, 0), (64, 64))), tt.Value(tt.Strided(X, (0, 0), (64, 64)))
            )
        c.store(tt.Strided(Y, (0, 0), (64, 64)))
    for _ in tt.grid(1):
        y = tt.Tile(tt.Strided(Y, (0, 0), (64, 64)))
        y.store(tt.Strided(Y, (0, 0), (64, 64)), lambda i, j: y[i, j] * 2)


def test_a_tensor_core_engine_takes_only_the_kernels_with_products():
    x, y = np.eye(64, dtype="float16"), np.zeros((64, 64), "float32")
    with tt.simulate("sm_90a"):
        tt.jit(doubled_square)(x, y, engine="wgmma")
    np.testing.assert_array_equal(y, 2 * x)
    (func,) = tt.runtime.trace(
        {"kind": "cuda", "arch": "sm_90a"}, tt.jit(doubled_square), x, y, engine="wmma"
    )
    assert func.script().count('"wmma"') == 1


@T.prim_func(s_tir=True)
def plain(X: T.Buffer((64,), "float32"), count: T.int32, Y: T.Buffer((64,), "float32")):
    for i in range(count):
        for j in T.vectorized(16):
            Y[i * 16 + j] = X[i * 16 + j] + 1


@T.prim_func(s_tir=True)
def flattening(X: T.Buffer((2, 2), "float32"), Y: T.Buffer((4,), "float32")):
    flat = T.decl_buffer((4,), "float32", data=X.data)
    for i in range(4):
        Y[i] = flat[i]


def test_plain_loops_take_unaligned_and_strided_arrays():
    x, function = whole(0, 129), tt.jit(plain)
    for view in x[1:65], x[1::2]:
        y = np.zeros(65, "float32")[1:]
        function(view, 3, y)
        np.testing.assert_array_equal(y, np.where(np.arange(64) < 48, view + 1, 0))


@T.prim_func(s_tir=True)
def flat_increment(Y: T.Buffer((2, 2), "int64")):
    flat = T.decl_buffer((4,), "int64", data=Y.data)
    flat[1] = flat[1] + 1


def test_an_array_whose_address_is_taken_goes_through_a_copy():
    function, torch = tt.jit(flat_increment), pytest.importorskip("torch")
    for start in range(8):
        for kind, step in [*product((np.asarray, torch.from_numpy), (1, 2)), (tvm_ffi.from_dlpack, 1)]:
            y = np.ones(16, "int64")[start::step][:4].reshape(2, 2)
            function(kind(y))
            assert y.tolist() == [[1, 2], [1, 1]]


def test_wmma_gets_the_alignment_that_its_buffers_declare():
    intrinsics = tt.wmma_intrinsics("int8", "nn", load_scope="global")
    function = tt.jit(by_hand(te_matmul(64, 32, 64, "int8", "nn"), intrinsics, "global").mod["main"])
    memory = aligned(whole(0, 64 * 64 + 16), "int8")
    a, b, c = memory[16:].reshape(64, 64), memory[:4096].reshape(64, 64)[:, ::2], np.ones((32, 64), "int32").T
    with tt.simulate("sm_80"):
        function(a, b, c)
    np.testing.assert_array_equal(c, a.astype("int32") @ b)


def test_a_function_from_te_whose_parameters_share_a_name():
    a, b = te.placeholder((3, 4)), te.placeholder((3, 4))
    function, out = tt.jit(te.create_prim_func([a, b, topi.subtract(a, b)])), np.zeros((4, 3), "float32").T
    function(X[:3], X[1:], out)
    np.testing.assert_array_equal(out, X[:3] - X[1:])


X, FROZEN = whole(0, 4, 4), np.frombuffer(bytes(64), "float32").reshape(4, 4)


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: axpy(X, 1, X[:3] + 0), ValueError, "m is 4 in X, but 3 in Y"),
        (lambda: axpy(X[0], 1, X + 0), ValueError, r"X must have the shape \(m, n\), not \(4,\)"),
        (lambda: axpy(X, 1, np.ones((4, 4))), TypeError, "Y must have the dtype float32, not float64"),
        (lambda: axpy(X, 1, FROZEN), ValueError, "Y is read-only"),
        (lambda: axpy(X, 1, X.T), ValueError, "Y overlaps X"),
        (lambda: axpy(X, 1, None), TypeError, "Y must be a NumPy array"),
        (lambda: axpy(X, "1", X + 0), TypeError, "alpha must be a number"),
        (lambda: axpy(X, 1, X + 0, engine="gpu"), ValueError, "engine must be one of"),
        (lambda: tt.jit(plain)(X, 2**31, X), ValueError, "count must be from"),
        (lambda: tt.jit(tvm.IRModule({"f": plain})), TypeError, "func must be a PrimFunc"),
        (lambda: tt.jit(lambda rows: plain), TypeError, "rows of <lambda> needs a default"),
        (lambda: tt.jit(make_axpy, warps=[1]), TypeError, "no parameter 'warps'"),
    ],
)
def test_refusals(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_it_is_tuned_over_its_parameters(monkeypatch):
    tunable, x = tt.jit(make_axpy, factor=[1, 5]), whole(0, 40, 40)
    best = tunable.Plan(rows=8, factor=5)

    def attempt(*args):
        return (Trial(p, 1 + sum(abs(a - b) for a, b in zip(p, best, strict=True))) for p in args[-1])

    monkeypatch.setattr(Tuner, "_attempt", attempt)
    assert tt.tune(tunable, x, 2.0, x + 0, progress=False).plan == best
    # The factor shows which plan ran: the winner serves its class of sizes, in a new function too.
    for rows, plan, factor in (33, None, 5), (9, None, 1), (33, tunable.Plan(), 1):
        y = np.ones((rows, 40), "float32")
        (tunable if plan else tt.jit(make_axpy))(x[:rows], 0, y, plan=plan)
        assert (y == factor).all()


def test_the_tuner_passes_numbers_and_checks_an_array_that_is_updated(tmp_path):
    tunable, x, y = tt.jit(make_axpy), whole(0, 40, 40), whole(1, 40, 40).T
    opened, site = OpenCall(lambda: tunable(x, 2.0, y), None), device.Site(None, None)

    def measure(plan):
        library = tmp_path / f"{plan.factor}.so"
        device.build(*opened.functions(plan), str(opened.job.target.tvm), library)
        return device.measure(opened.on_device(plan, [library], site, tmp_path))

    assert measure(tunable.Plan()) > 0
    np.testing.assert_array_equal(np.fromfile(tmp_path / "expected0", "float32").reshape(40, 40), 2 * x + y)
    with pytest.raises(ValueError, match="its Y differs"):
        measure(tunable.Plan(factor=2))


def test_a_scheduled_function_and_one_that_matches_a_region():
    @T.prim_func(s_tir=True)
    def marked(X: T.Buffer((4, 16), "float32"), Y: T.Buffer((4, 16), "float32")):
        T.tt.softmax(X, Y)
        with T.sblock("mark"):
            row = T.match_buffer(Y[1, 0:16], (16,), "float32", offset_factor=1)
            row[2] = 9.0

    expected = np.full((4, 16), 1 / 16)
    expected[1, 2] = 9
    (scheduled,) = tt.schedule(marked, tt.runtime.Runner("cpu").target).mod.functions.values()
    for func in marked, scheduled:
        y = np.empty((4, 16), "float32")
        tt.jit(func)(np.zeros((16, 4), "float32").T, y)
        np.testing.assert_array_equal(y, expected)

    # On a GPU, the block that is bound to no threads would run on the host.
    for func, arguments in (marked, (y * 0, y)), (plain, (y.ravel() * 0, 3, y.ravel())):
        with tt.simulate("sm_80"), pytest.raises(ValueError, match="is bound to no threads"):
            tt.jit(func)(*arguments)


def test_a_returned_number_is_not_dropped():
    @T.prim_func(s_tir=True)
    def first(X: T.Buffer((4,), "int32")) -> T.int32:
        return X[0]

    with pytest.raises(TypeError, match="returns a number"):
        tt.jit(first)
