"""The gradients of the custom ops, apart from attention's."""

import math
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F

import tvm_tile as tt
import tvm_tile.torch as ttt
from tests.integrations.tensors import check, random
from tests.integrations.test_torch_ops import Calls
from tests.own_op.scaled_rows import ScaledRows


def leaves(*shapes, dtype=torch.float64):
    return [random(*shape, dtype=dtype, seed=n).requires_grad_() for n, shape in enumerate(shapes)]


def long(*case):
    return pytest.param(*case, marks=pytest.mark.long)


def scaled(a, b, bias, scale_a, scale_b, epilogue="silu"):
    return ttt.matmul(a, b, bias, epilogue, scale_a=scale_a, scale_b=scale_b)


def merged(first, second, *lses):
    return ttt.merge_attention([first, second], lses)


CASES = {
    "linear": (lambda x, w, bias: ttt.matmul(x, w.T, bias, "gelu"), [(2, 3, 4), (5, 4), (5,)]),
    "softmax": (ttt.softmax, [(3, 5)]),
    "layer_norm": (ttt.layer_norm, [(2, 3, 5), (5,), (5,)]),
    "topk": (lambda x: ttt.topk(x, 2)[0], [(3, 5)]),
    "merge": (merged, [(1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 3), (1, 2, 3)]),
}
LONG_CASES = {
    "both broadcast": (partial(ttt.matmul, epilogue="gelu_tanh"), [(2, 1, 3, 4), (3, 4, 2), (2, 1, 3, 1)]),
    "left vector": (partial(ttt.matmul, epilogue="relu"), [(4,), (2, 4, 3), ()]),
    "right vector": (scaled, [(2, 3, 4), (4,), (3,), (3, 1), ()]),
    "two vectors": (ttt.matmul, [(4,), (4,)]),
    "no rows": (ttt.matmul, [(0, 3, 4), (4, 2), (2,)]),
    "scales": (scaled, [(2, 3, 4), (1, 4, 5), (3, 5), (2, 3, 1), (5,)]),
    "softmax of columns": (partial(ttt.softmax, axis=0), [(3, 5)]),
    "softmax of a vector": (ttt.softmax, [(5,)]),
    "rms_norm": (ttt.rms_norm, [(2, 3, 5), (5,)]),
    "bare rms_norm": (ttt.rms_norm, [(5,)]),
    "layer_norm of a vector": (lambda x, bias: ttt.layer_norm(x, None, bias), [(5,), (5,)]),
    **{
        f"{name} along {axis}": (partial(ttt.reduce, op=name, axis=axis, keepdims=axis == 1), [(2, 3, 4)])
        for name in ("sum", "mean", "prod", "max", "min", "maxabs", "logsumexp")
        for axis in (None, 1, (-1, 0), ())
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, *map(long, LONG_CASES)])
def test_gradcheck_and_opcheck(name):
    function, shapes = (CASES | LONG_CASES)[name]
    inputs = leaves(*shapes)
    assert torch.autograd.gradcheck(function, inputs)
    with Calls() as calls:
        result = function(*inputs)
        torch.autograd.grad(result, inputs, torch.ones_like(result))
    forward, *backward = (each for each in calls.seen if each[0].namespace == "tvm_tile")
    torch.library.opcheck(*forward)
    for op, args in backward:
        detached = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
        torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


PEERS = {
    "max": torch.amax,
    "maxabs": lambda x, axis: x.abs().amax(axis),
    "prod": torch.prod,
    "logsumexp": torch.logsumexp,
}
NAN, INF = math.nan, math.inf
AWKWARD = [[2, 2, -2], [0, 3, 5], [0, 0, 5], [0, 0, 0], [NAN, 1, 2], [NAN, 0, 2], [INF, 1, 2], [-INF] * 3]


@pytest.mark.parametrize("name", PEERS)
def test_ties_zeros_and_nan_are_treated_as_in_pytorch(name):
    for row in AWKWARD:
        x = torch.tensor(row, dtype=torch.float32, requires_grad=True)
        results = ttt.reduce(x, name, 0), PEERS[name](x, 0)
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in results), equal_nan=True)


def test_a_part_without_keys_gets_zeros():
    inputs = first, second, *lses = leaves(*CASES["merge"][1])
    with torch.no_grad():
        first[0, 0], lses[0][0, 0], lses[1][0, 0, 0] = NAN, -INF, -INF
    out, lse = ttt.merge_attention([first, second], lses, return_lse=True)
    gradients = torch.autograd.grad([out, lse], inputs, [torch.zeros_like(out), torch.ones_like(lse)])
    assert not gradients[0].any() and not gradients[1].any()
    expected = torch.stack(lses).softmax(0).nan_to_num()
    torch.testing.assert_close(torch.stack(gradients[2:]), expected)


def gradient_of(function, n):
    def gradient(dy, *inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*inputs), inputs[n], dy)[0]

    return gradient


def check_gradients(ours, reference, *inputs):
    result = ours(*inputs)
    dy = random(*result.shape, dtype=result.dtype, seed=9)
    for n, gradient in enumerate(torch.autograd.grad(result, inputs, dy)):
        check(gradient, gradient_of(reference, n), dy, *inputs)


@pytest.mark.long
def test_one_compiled_graph_trains_in_bfloat16_at_every_length():
    def block(x, norm, w, bias):
        return ttt.matmul(ttt.rms_norm(x, norm, 0.1), w.T, bias, "silu")

    def plain(x, norm, w, bias):
        return F.silu(F.linear(F.rms_norm(x, (16,), norm, 0.1), w, bias))

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in (5, "default"), (7, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            inputs = leaves((2, length, 16), (16,), (24, 16), (24,), dtype=torch.bfloat16)
            check_gradients(compiled, plain, *inputs)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["wgmma", "mma", "wmma", "simt"])
def test_a_linear_layers_gradients_in_the_simulator(engine):
    with tt.simulate("sm_90a") as simulation:
        check_gradients(
            lambda x, w, bias: ttt.matmul(x, w.T, bias, "relu", engine=engine),
            lambda *args: F.linear(*args).relu(),
            *leaves((2, 20, 24), (40, 24), (40,), dtype=torch.float16),
        )
    assert len(simulation.launches) == 3


@pytest.mark.long
def test_the_scales_of_int8_and_float8_products_have_gradients():
    a, b = (random(5, 32) * 8).round().clamp(-16, 16), (random(32, 16, seed=1) * 8).round().clamp(-16, 16)
    for dtype in torch.int8, torch.float8_e4m3fn:
        check_gradients(
            lambda x, y: ttt.matmul(a.to(dtype), b.to(dtype), out_dtype=torch.float32, scale_a=x, scale_b=y),
            lambda x, y: (a @ b).to(x.dtype) * x * y,
            *leaves((5, 1), (16,), dtype=torch.float32),
        )


@pytest.mark.long
@pytest.mark.parametrize("is_compiled", [False, True])
def test_norms_take_float32_parameters_under_autocast(is_compiled):
    def layer(product, layer_norm, rms_norm, x, w, gain):
        with torch.autocast("cpu", torch.bfloat16):
            return layer_norm(product(x, w), None, gain) + rms_norm(product(x, w), gain)

    ours = partial(layer, ttt.matmul, ttt.layer_norm, ttt.rms_norm)
    ours = torch.compile(ours, fullgraph=True, backend="aot_eager") if is_compiled else ours
    norms = (
        lambda x, weight, bias: F.layer_norm(x.float(), (7,), weight, bias),
        lambda x, weight: F.rms_norm(x.float(), (7,), weight, 1e-6),
    )
    inputs = leaves((5, 3), (3, 7), (7,), dtype=torch.float32)
    found, expected = ours(*inputs), layer(torch.matmul, *norms, *inputs)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.square().sum(), inputs) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1.6e-2, atol=1e-3)


def test_only_what_the_gradient_reads_is_kept():
    x, w = leaves((2, 3, 4), (5, 4))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape) or each, lambda x: x):
        y = ttt.matmul(x, w.detach().T)
    assert kept == [(4, 5)]
    y.relu_().sum().backward()
    assert torch.autograd.grad(ttt.matmul(x, w.T).sum(), w)[0].is_contiguous()


@pytest.mark.slow
def test_a_second_gradient_is_right_or_an_error():
    assert torch.autograd.gradgradcheck(ttt.matmul, leaves((2, 3, 4), (4, 5)))
    (x,) = leaves((3, 5))
    (dx,) = torch.autograd.grad(ttt.softmax(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"tvm_tile\.softmax_backward has no gradient"):
        dx.sum().backward()


def test_an_op_of_your_own_gives_the_gradients_that_it_declares_and_no_others():
    x, weights = leaves((3, 4), (4,), dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="outside_scaled_rows has no gradient"):
        ttt.custom_op(ScaledRows)(x, weights).sum().backward()

    def backward(call):
        assert call.d_squares is None and call.squares.any() and call.x.shape == x.shape
        return {"x": call.d_y * call.weights}

    scale = ttt.custom_op(ScaledRows, backward=backward, saves=("weights", "squares"))
    (dx,) = torch.autograd.grad(scale(x, weights.detach()).sum(), x)
    assert (dx == weights).all()
    with pytest.raises(NotImplementedError, match="no gradient for weights"):
        scale(x, weights).sum().backward()
