"""What the Relax pass fuses, what it leaves, and that the results stay right."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import tvm_tile as tt
from tests.integrations.machines import kernels, on_cpu
from tests.references.attention import check_attention
from tests.tolerance import assert_close
from tvm_tile import ir
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.dataflow import Graph
from tvm_tile.runtime import Runner

N, M = tvm.tirx.Var("n", "int64"), tvm.tirx.Var("m", "int64")


def module(function, *shapes, dtype="float32", dataflow=True):
    params = [relax.Var(f"x{n}", relax.TensorType(shape, dtype)) for n, shape in enumerate(shapes)]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        if dataflow:
            with builder.dataflow():
                result = builder.emit_output(function(*params))
        else:
            result = builder.emit(function(*params))
        builder.emit_func_output(result)
    return builder.get()


def dispatched(*args, **options):
    mod = DispatchTileKernels()(module(*args, **options))
    relax.analysis.well_formed(mod)
    return mod


def sized(shape, n=5, m=3):
    return [ir.constant(ir.substitute(ir.i64(each), {N: ir.i64(n), M: ir.i64(m)})) for each in shape]


def arrays(shapes, dtype="float32", **sizes):
    generator = np.random.default_rng(0)
    return [generator.normal(size=sized(shape, **sizes)).astype(dtype) for shape in shapes]


def twice(function):
    return lambda x, w, *rest: function(op.matmul(x, w), *rest)


def shared(x, w, b):
    product = relax.BlockBuilder.current().emit(op.matmul(x, w))
    return relax.Tuple([product, op.add(product, b)])


def named(function):
    return lambda x, w: function(relax.BlockBuilder.current().emit(op.matmul(x, w)))


def silu(x):
    return x / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def spelled(x, axis=-1, power=2.0):
    x = relax.BlockBuilder.current().emit(x)
    mean = op.mean(op.power(x, relax.const(power)), axis, keepdims=True)
    return x * op.rsqrt(mean + relax.const(0.1))


SPELLED = ["tt_compute_power", "tt_compute_mean", "tt_compute_add_rsqrt", "tt_compute_multiply"]
X, W, B = (2, N, 8), (8, 12), (12,)
FUSED = {
    "linear": (lambda x, w, b: op.nn.relu(op.linear(x, w, b)), [X, W[::-1], B], ["tt_matmul_bias_relu"]),
    "tanh form": (twice(op.nn.gelu_tanh), [X, W], ["tt_matmul_gelu_tanh"]),
    "decomposed silu": (named(lambda y: y * op.sigmoid(y)), [X, W], ["tt_matmul_silu"]),
    "rounded": (
        twice(lambda y, b: op.nn.relu((y + b).astype("float16"))),
        [X, W, B],
        ["tt_matmul_bias_relu"],
    ),
    "two products": (
        lambda x, w, v: op.matmul(x, w) + op.matmul(x, v),
        [X, W, W],
        ["tt_matmul", "tt_matmul_bias"],
    ),
    "a second use": (shared, [X, W, B], ["tt_matmul", "tt_compute_add"]),
    "added to itself": (named(lambda y: y + y), [X, W], ["tt_matmul", "tt_compute_add"]),
    "a larger addend": (twice(op.add), [(N, 8), W, (2, N, 12)], ["tt_matmul", "tt_compute_add"]),
    "a bias afterwards": (twice(lambda y, b: op.nn.relu(y) + b), [X, W, B], ["tt_matmul_relu_residual"]),
    "rounded and widened": (
        twice(lambda y: y.astype("float16").astype("float32")),
        [X, W],
        ["tt_matmul", "tt_compute_astype"],
    ),
    "a bias across a reshape": (
        twice(lambda y, b: op.reshape(y, (2, N, 3, 4)) + b),
        [X, W, (4,)],
        ["tt_matmul", "tt_compute_add"],
    ),
    "exact in float64": (lambda x, w: op.matmul(x, w, "float64"), [X, W], ["tt_compute_matmul"]),
    "a norm of inner axes": (lambda x, w: op.nn.rms_norm(x, w, [0]), [X, (2,)], ["relax.nn.rms_norm"]),
    "no centre": (
        lambda x, w: op.nn.layer_norm(x, w, w, -1, center=False),
        [X, (8,)],
        ["tt_compute_layer_norm"],
    ),
    "a spelled norm": (lambda x, w: w * spelled(x), [X, (8,)], ["tt_rms_norm"]),
    "no weight of a row": (lambda x, w: w * spelled(x), [X, (1,)], ["tt_rms_norm", "tt_compute_multiply"]),
    "a norm in float32": (
        lambda x: spelled(x.astype("float16").astype("float32")).astype("float16"),
        [X],
        ["tt_compute_astype", "tt_rms_norm"],
    ),
    "spelled along another axis": (lambda x: spelled(x, axis=1), [(40, N, 8)], SPELLED),
    "another power": (lambda x: spelled(x, power=4.0), [X], SPELLED),
    "wide heads": (lambda x: op.nn.attention(x, x, x), [(1, N, 1, 264)], ["tt_compute_attention"]),
}


@pytest.mark.parametrize("dataflow", [True, False])
@pytest.mark.parametrize("case", FUSED)
def test_what_is_fused_and_what_is_left(case, dataflow):
    function, shapes, expected = FUSED[case]
    mod = dispatched(function, *shapes, dataflow=dataflow)
    assert kernels(mod) == expected
    tvm.ir.assert_structural_equal(DispatchTileKernels()(mod), mod)


def test_tensors_of_unknown_shape_or_unsuited_dtype_are_left():
    assert kernels(dispatched(op.matmul, None, W)) == ["relax.matmul"]
    assert kernels(dispatched(op.matmul, X, W, dtype="int32")) == ["tt_compute_matmul"]


RESULTS = {
    "vectors": (lambda v, x, u: op.matmul(op.matmul(v, x), u), lambda v, x, u: v @ x @ u, [(N,), X, (8,)]),
    "broadcast batches": (
        lambda x, y, b: op.matmul(op.permute_dims(x, [0, 1, 3, 2]), y) + b,
        lambda x, y, b: x.swapaxes(2, 3) @ y + b,
        [(2, 1, 8, N), (M, 8, 12), (N, 1)],
    ),
    "a bias for each of a batch": (
        twice(lambda y, b: op.nn.silu(y + b)),
        lambda x, w, b: silu(x @ w + b),
        [X, W, (2, 1, 12)],
    ),
    "two products": (FUSED["two products"][0], lambda x, w, v: x @ w + x @ v, [X, W, W]),
    "sizes that are expressions": (
        lambda x, w: op.matmul(op.concat([x, x], 1), w),
        lambda x, w: np.concatenate([x, x], 1) @ w,
        [X, W],
    ),
    "softmax of an inner axis": (lambda x: op.nn.softmax(x, 1), lambda x: softmax(x, 1), [X]),
    "a spelled norm": (
        lambda x, w: w * spelled(x),
        lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * w,
        [X, (8,)],
    ),
    "a norm of two axes": (
        lambda x, w: op.nn.rms_norm(op.permute_dims(x, [1, 0, 2]), w, [1, 2], 0.1),
        lambda x, w: (x / np.sqrt((x * x).mean((0, 2), keepdims=True) + 0.1)).swapaxes(0, 1) * w,
        [X, (2, 8)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", RESULTS)
def test_results(case):
    function, reference, shapes = RESULTS[case]
    mod = dispatched(function, *shapes)
    assert not {"relax.matmul", "relax.nn.softmax", "relax.nn.rms_norm"} & set(kernels(mod))
    run = on_cpu(mod)
    for n in (1, 37):
        args = arrays(shapes, n=n)
        assert_close(run(*args), reference(*(each.astype("float64") for each in args)), reference(*args))


@pytest.mark.slow
def test_int8():
    mod = dispatched(lambda x, w: op.nn.relu(op.matmul(x, w, "int32")), X, W, dtype="int8")
    x, w = ((each * 40).astype("int8") for each in arrays([X, W]))
    assert kernels(mod) == ["tt_matmul_relu"]
    np.testing.assert_array_equal(on_cpu(mod)(x, w), np.maximum(x.astype("int32") @ w, 0))


@pytest.mark.slow
@pytest.mark.parametrize("causal, window", [("BottomRight", None), ("TopLeft", 3)])
def test_attention_keeps_relaxs_diagonals(causal, window):
    shapes = [(2, N, 4, 16), (2, M, 2, 16), (2, M, 2, 8), (1, 4, 1, M)]
    run = on_cpu(dispatched(lambda *args: op.nn.attention(*args, None, causal, window), *shapes))
    for n, m in (1, 70), (5, 70), (9, 4):
        *qkv, bias = arrays(shapes, n=n, m=m)
        kept = np.tril(np.ones((n, m), bool), abs(n - m) if causal == "BottomRight" else 0)
        mask = np.where(np.triu(kept, 1 - window) if window else kept, bias, -np.inf)
        check_attention(*(each.swapaxes(1, 2) for each in (run(*qkv, bias), *qkv)), mask=mask)


@pytest.mark.slow
def test_one_token_gets_its_own_plan_on_a_named_engine():
    shapes = [(3, N, 8192), (24, 8192)]
    mod = DispatchTileKernels("wmma")(module(op.linear, *shapes, dtype="float16"))
    run = tt.sim.load(tvm.compile(mod, Runner("wmma", simulate=True).target))
    x, w = arrays(shapes, "float16", n=1)
    assert_close(run(x, w), x.astype("float64") @ w.T, x @ w.T)
    # K is split, as it would not be for many rows.
    assert [each.tensor_core_flops > 0 for each in run.launches] == [True, False]


def test_bad_options():
    with pytest.raises(ValueError, match="engine must be one of"):
        DispatchTileKernels("cuda")
    with pytest.raises(ValueError, match="precision must be"):
        DispatchTileKernels(precision="half")
    with pytest.raises(ValueError, match="engine 'wmma' cannot run this"):
        on_cpu(DispatchTileKernels("wmma")(module(op.matmul, X, W)))


SWAP = [1, 0, 2]
VIEWS = {
    "heads": (
        lambda x: op.permute_dims(op.reshape(x, (4, N * 2, 3)), SWAP),
        lambda x: x.reshape(4, -1, 3).swapaxes(0, 1),
        True,
    ),
    "reversed": (op.permute_dims, np.transpose, True),
    "there and back": (lambda x: op.flatten(op.permute_dims(op.permute_dims(x))), np.ravel, True),
    "merged after a swap": (
        lambda x: op.flatten(op.permute_dims(x, SWAP)),
        lambda x: x.swapaxes(0, 1).ravel(),
        False,
    ),
    "a piece": (
        lambda x: op.reshape(op.split(x, [2], 2)[1], (N * 4, 2, 2)),
        lambda x: x[..., 2:].reshape(-1, 2, 2),
        True,
    ),
    "a piece of a piece": (lambda x: op.split(op.split(x, 2, -1)[1], 2, 0)[1], lambda x: x[2:, :, 3:], True),
    "a merged piece": (lambda x: op.flatten(op.split(x, 2, 2)[1]), lambda x: x[..., 3:].ravel(), False),
    "pieces that overlap": (lambda x: op.split(x, [4, 2], 2)[2], lambda x: x[..., 2:], False),
    "a slice": (lambda x: op.strided_slice(x, [0, 2], [1, 2], [3, 99]), lambda x: x[1:3, :, 2:], True),
    "a slice from the end": (lambda x: op.strided_slice(x, [2], [-2], [6]), lambda x: x[..., -2:], False),
    "steps": (lambda x: op.strided_slice(x, [2], [0], [6], [2]), lambda x: x[..., ::2], False),
    "repeated": (
        lambda x: op.broadcast_to(op.expand_dims(x, 1), (4, 3, N, 6)),
        lambda x: np.broadcast_to(x[:, None], (4, 3, 5, 6)),
        True,
    ),
}


@pytest.mark.parametrize("case", VIEWS)
def test_a_view_holds_what_numpys_does(case):
    function, reference, is_free = VIEWS[case]
    main = module(function, (4, N, 6))["main"]
    view = Graph(main.body.blocks[0].bindings, {}).view(main.body.body)
    assert view.source.same_as(main.params[0]) == is_free
    x = np.arange(4 * 5 * 6).reshape(4, 5, 6)
    assert sized(view.shape) == list(reference(x).shape)
    if is_free:
        start, *strides = sized([view.offset, *view.strides])
        found = start + np.tensordot(strides, np.indices(reference(x).shape), 1)
        np.testing.assert_array_equal(found, reference(x))


def test_constant_weights_are_prepacked_once_for_the_cpu():
    x, w = arrays([(3, 5, 70), (2, 100, 70)])
    weights = relax.const(w)

    def layers(x):
        second = op.permute_dims(op.reshape(op.strided_slice(weights, [0], [1], [2]), (100, 70)))
        return op.add(op.nn.relu(op.matmul(x, second)), op.matmul(x, second))

    plain = module(layers, (3, 5, 70))
    with tvm.target.Target("llvm"):
        mod = DispatchTileKernels()(plain)
    (packed,) = set(ir.collect(mod["main"], type(weights)))
    assert packed.value.shape == (2, 70, 64)
    assert "prepacked" not in DispatchTileKernels()(plain).script()
    product = x.astype(float) @ w[1].T
    np.testing.assert_allclose(on_cpu(mod)(x), np.maximum(product, 0) + product, atol=1e-4)
