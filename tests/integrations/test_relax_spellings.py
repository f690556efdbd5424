"""Graphs as importers spell them. A fused form must give what TVM alone does with the graph as it was."""

import math

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import const, op

import tvm_tile as tt
from tests.integrations.machines import kernels, on_cpu
from tests.integrations.test_relax import M, N, arrays, dispatched, module
from tests.references.attention import check_attention
from tvm_tile import ir
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.runtime import Runner

LOWEST = float(np.finfo("float32").min)
X, W, B = (2, N, 8), (8, 12), (12,)


def emit(value):
    return relax.BlockBuilder.current().emit(value)


def linear(activation):
    return lambda x, w, b: activation(emit(b + op.matmul(x, w)))


def layer_norm(x, w, b, divide=lambda d, v: d / op.sqrt(v)):
    mean = op.mean(x, -1, keepdims=True)
    variance = op.mean(op.power(x - mean, const(2.0)), -1, keepdims=True)
    return divide(x - mean, variance + const(0.1)) * w + b


def gated_mlp(x, gate, up, down):
    hidden = emit(op.matmul(x, gate))
    return x + op.matmul(hidden * op.sigmoid(hidden) * op.matmul(x, up), down)


def heads(x, count):
    return op.permute_dims(op.reshape(x, (2, x.ty.shape[1], count, 8)), [0, 2, 1, 3])


def repeated(x):
    stretched = op.broadcast_to(op.expand_dims(heads(x, 2), 2), (2, 2, 3, M, 8))
    return op.reshape(stretched, (2, 6, M, 8))


def attention(change, weigh=op.nn.softmax, scale=1.0):
    def spelled(q, k, v, mask):
        keys = op.permute_dims(repeated(k), [0, 1, 3, 2])
        scores = emit(change(op.matmul(heads(emit(q * const(scale)), 6), keys), mask))
        return op.reshape(op.permute_dims(op.matmul(weigh(scores), repeated(v)), [0, 2, 1, 3]), (2, N, 48))

    return spelled


def flat_attention(q, k, v, mask):
    """With the heads in the batch, as BART had them."""
    q, k, v = (op.reshape(emit(each), (12, -1, 8)) for each in (heads(q, 6), repeated(k), repeated(v)))
    scores = op.reshape(op.matmul(q, op.permute_dims(k, [0, 2, 1])), (2, 6, N, M)) + mask
    weights = op.reshape(op.nn.softmax(op.reshape(scores, (12 * N, M))), (12, N, M))
    return op.permute_dims(op.reshape(op.matmul(weights, v), (2, 6, N, 8)), [0, 2, 1, 3])


def without_nan(scores):
    weights = emit(op.nn.softmax(scores))
    return op.where(op.isnan(weights), const(0.0), weights)


def filled(value):
    return lambda s, mask: op.where(op.less(mask, const(-99.0)), const(value), s)


def rotary(x, angles):
    turned = op.concat([-op.strided_slice(x, [2], [4], [8]), op.strided_slice(x, [2], [0], [4])], 2)
    return x * op.cos(angles) + turned * op.sin(angles)


QKV = [(2, N, 48), (2, M, 16), (2, M, 16), (2, 1, N, M)]
FUSED_ATTENTION = ["tt_attention", "relax.reshape"]
GELU = [X, W, B], ["tt_matmul_bias_gelu"]
CASES = {
    "BERT's GELU": (linear(lambda y: y * (op.erf(y / const(2**0.5)) + const(1.0)) * const(0.5)), *GELU),
    "GELU, halved first": (
        linear(lambda y: const(0.5) * y * (const(1.0) + op.erf(const(0.5**0.5) * y))),
        *GELU,
    ),
    "nearly GELU": (
        linear(lambda y: y * (op.erf(y * const(0.707)) + const(1.0)) * const(0.5)),
        [X, W, B],
        ["tt_matmul_bias", "tt_compute_multiply_erf_add"],
    ),
    "GPT-2's GELU": (
        linear(
            lambda y: (
                const(0.5)
                * y
                * (
                    const(1.0)
                    + op.tanh(const((2 / math.pi) ** 0.5) * (y + const(0.044715) * op.power(y, const(3.0))))
                )
            )
        ),
        [X, W, B],
        ["tt_matmul_bias_gelu_tanh"],
    ),
    "layer norm": (layer_norm, [X, (8,), (8,)], ["tt_layer_norm"]),
    "layer norm by a reciprocal": (
        lambda *args: layer_norm(*args, lambda d, v: const(1.0) / op.sqrt(v) * d),
        [X, (1, 1, 8), (8,)],
        ["tt_layer_norm"],
    ),
    "a gated MLP": (gated_mlp, [X, W, W, W[::-1]], ["tt_matmul", "tt_matmul_silu_gate", "tt_matmul_bias"]),
    "a layer scale": (
        lambda x, w, b, scale: (op.matmul(x, w) + b) * scale + x,
        [X, (8, 8), (8,), (8,)],
        ["tt_matmul_bias_gate_residual"],
    ),
    "attention": (attention(lambda s, mask: s / const(8**0.5) + mask, scale=0.7), QKV, FUSED_ATTENTION),
    "attention with no NaN": (attention(lambda s, mask: mask + s, without_nan), QKV, FUSED_ATTENTION),
    "a softcap": (
        attention(lambda s, mask: op.tanh(s * const(0.3) / const(2.0)) * const(2.0) + mask),
        QKV,
        FUSED_ATTENTION,
    ),
    "a scale after the mask": (attention(lambda s, mask: (s + mask) * const(0.5)), QKV, FUSED_ATTENTION),
    "scores filled": (attention(filled(-1e4)), QKV, ["tt_compute_less", *FUSED_ATTENTION]),
    "scores filled with -inf": (attention(filled(-math.inf)), QKV, ["tt_compute_less", *FUSED_ATTENTION]),
    "heads in the batch": (flat_attention, QKV, ["tt_attention"]),
    "rotary embedding": (
        rotary,
        [X, (N, 8)],
        ["tt_compute_cos", "tt_compute_sin", "tt_compute_multiply_negative_concat_add"],
    ),
    "a copy": (lambda x: op.permute_dims(x, [2, 0, 1]), [X], ["tt_compute_copy"]),
    "a rounding": (lambda x: x.astype("float16").astype("float32") - x, [X], ["tt_compute_astype_subtract"]),
}
_OFTEN_RUN = {"layer norm", "a gated MLP", "attention", "scores filled", "rotary embedding"}


@pytest.mark.parametrize("case", CASES)
def test_what_a_spelling_becomes(case):
    function, shapes, expected = CASES[case]
    assert kernels(dispatched(function, *shapes)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [x if x in _OFTEN_RUN else pytest.param(x, marks=pytest.mark.long) for x in CASES]
)
@pytest.mark.parametrize("engine", ["cpu", pytest.param("simt", marks=pytest.mark.long)])
def test_a_fused_form_means_the_same(case, engine):
    function, shapes, _ = CASES[case]
    args, mod = arrays(shapes, n=5, m=21), dispatched(function, *shapes)
    if shapes is QKV:
        mask = args[-1]
        mask[0, 0, 0], mask[0, 0, 1], mask[1, 0, 2, 3:], mask[1, 0, 3, :7] = LOWEST, -np.inf, LOWEST, -np.inf
    if engine == "cpu":
        run = on_cpu(mod)
    else:
        run = tt.sim.load(tvm.compile(mod, Runner(engine, simulate=True).target))
    np.testing.assert_allclose(run(*args), on_cpu(module(function, *shapes))(*args), rtol=1e-4, atol=1e-5)


def test_weights_that_are_returned_keep_their_softmax():
    def both(q, k, v):
        weights = emit(op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1]))))
        return relax.Tuple([op.matmul(weights, v), weights])

    assert kernels(dispatched(both, X, X, X)) == ["tt_matmul", "tt_softmax", "tt_matmul"]


def test_constants_are_folded_and_a_causal_one_needs_no_mask():
    def causal(q, k, v):
        later = op.triu(op.full((70, 70), const(-math.inf), "float32"), 1)
        return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(k)) + later), v)

    shapes = [(70, 8)] * 3
    mod = dispatched(causal, *shapes)
    assert kernels(mod) == ["tt_attention"]
    assert not ir.collect(mod["main"], tvm.ir.GenericConst)
    args = arrays(shapes)
    check_attention(*(each[None, None] for each in (on_cpu(mod)(*args), *args)), scale=1.0, causal=True)


def test_returned_zeros_are_the_callers_own():
    mod = dispatched(lambda: relax.Tuple([op.zeros((4,), "float32"), op.zeros((4,), "float32")]))
    main = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"]
    first, second = main()
    first.copyfrom(np.ones(4, "float32"))
    assert not second.numpy().any() and not main()[0].numpy().any()


def test_a_bad_index_is_an_error():
    table = np.arange(40, dtype="float32").reshape(10, 4)
    run = on_cpu(
        DispatchTileKernels()(module(lambda ids: op.take(const(table), ids, 0), (N,), dtype="int64"))
    )
    np.testing.assert_array_equal(run(np.array([9, 0])), table[[9, 0]])
    for index in 10, -1, 2**40:
        with pytest.raises(ValueError, match="take: an index is out of range"):
            run(np.array([0, index]))
