"""`torch.compile(backend="tvm_tile")`, beside eager mode."""

import copy
import math
import tomllib
from contextlib import nullcontext
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tvm_tile as tt
from tests.integrations.compiled import Compiled
from tests.integrations.tensors import check, random
from tvm_tile.torch.backend import compile_graph

X, W, B = random(2, 5, 32), random(32, 32, seed=1) / 4, random(32, seed=2)
Q, K, V = random(2, 4, 6, 16), random(2, 2, 6, 16, seed=1), random(2, 2, 6, 16, seed=2)
DROPPED = ~torch.ones(6, 6, dtype=torch.bool).tril(-1)  # The first row keeps no key.


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    value = project["entry-points"]["torch_dynamo_backends"]["tvm_tile"]
    assert EntryPoint("tvm_tile", value, "torch_dynamo_backends").load() is compile_graph


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer_norm(x, weight):
    mean = x.mean(-1, keepdim=True)
    return weight * ((x - mean) / torch.sqrt(((x - mean) ** 2).mean(-1, keepdim=True) + 1e-5)) + weight


def gelu_tanh(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def gelu(x):
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


def in_place_residual(x, w, b):
    y = F.linear(x, w)
    y += x
    return F.relu(y, inplace=True)


# Each has a function of X, W and B, and the calls that are left of it.
LAYERS = {
    "gated": (lambda x, w, b: F.silu(F.linear(x, w)) * F.linear(x, w.flip(0)) + x, "flip t MATMUL t MATMUL"),
    "gelu": (lambda x, w, b: gelu(F.linear(x, w, b)), "t MATMUL"),
    "flattened": (
        lambda x, w, b: gelu_tanh(torch.addmm(b, x.view(-1, 32), w).view(2, 5, 32)),
        "view MATMUL view",
    ),
    "in place": (in_place_residual, "t MATMUL"),
    "rms norm": (lambda x, w, b: rms_norm(x, b), "RMS_NORM"),
    "layer norm": (lambda x, w, b: layer_norm(x, b), "LAYER_NORM"),
    "named norm": (lambda x, w, b: F.layer_norm(x, (32,), b, b), "LAYER_NORM"),
    "conv": (
        lambda x, w, b: F.conv1d(x, w[:5, :15].view(5, 5, 3), b[:5]).relu(),
        "getitem view getitem CONV contiguous",
    ),
}


@pytest.mark.parametrize("case", LAYERS)
def test_a_layer_is_fused(case):
    function, calls = LAYERS[case]
    compiled = Compiled(function)
    check(compiled(X, W, B), function, X, W, B)
    assert compiled.calls == calls


NEAR_MISSES = {
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "another cubic": lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.0447 * x**3))),
    "another axis": lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6),
    "unbiased": lambda x: (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5),
    "eps outside": lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "transposed result": lambda x: rms_norm(x.mT, 2.0).mT.view(-1),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_what_only_looks_like_a_layer_stays(case):
    assert torch.equal(Compiled(NEAR_MISSES[case])(X), NEAR_MISSES[case](X))


def test_a_change_in_place_is_seen_by_the_same_reads():
    def function(x, residual, w):
        y, scale = F.linear(x, w), torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        x[0].mul_(3)
        residual += F.linear(x, w)
        return y + residual, x * scale

    ours, eager = [X.clone(), X.clone(), W], [X.clone(), X.clone(), W]
    torch.testing.assert_close((Compiled(function)(*ours), ours), (function(*eager), eager))


def rotary(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


@pytest.mark.parametrize("engine", ["cpu", "simt"])
def test_rotary_embeddings(engine):
    dtype = torch.float32 if engine == "cpu" else torch.float16
    x, tables = random(2, 3, 9, 40, dtype=dtype).transpose(1, 2), random(2, 1, 1, 3, 40, seed=1, dtype=dtype)
    compiled = Compiled(rotary)
    with nullcontext() if engine == "cpu" else tt.simulate("sm_90a"):
        out = compiled(x, *tables)
    check(out, rotary, x, *tables)
    assert (compiled.calls, out.stride()) == ("ROTARY", rotary(x, *tables).stride())


def repeated(x):
    return x[:, :, None, :, :].expand(2, 2, 2, -1, 16).reshape(2, 4, -1, 16)


def spelled(masked):
    def attend(q, k, v):
        weights = masked(q @ repeated(k).transpose(2, 3) / 4).softmax(-1)
        return (F.dropout(weights, 0.1, training=False) @ repeated(v)).transpose(1, 2).contiguous()

    return attend


def added(number):
    return spelled(
        lambda s: (
            s + torch.zeros(6, 6, dtype=s.dtype).masked_fill(DROPPED, number or torch.finfo(s.dtype).min)
        )
    )


ATTENTIONS = {
    "named": lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v), ~DROPPED),
    "least added": added(None),
    "-inf added": added(-math.inf),
    "-1e9 filled": spelled(lambda s: s.masked_fill(DROPPED, -1e9)),
    "-inf filled": spelled(lambda s: s.masked_fill(DROPPED, -math.inf)),
    "capped": spelled(lambda s: torch.tanh(s / 2) * 2),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_means_the_same_for_a_wholly_masked_row(case):
    compiled = Compiled(ATTENTIONS[case])
    out, expected = compiled(Q, K, V), ATTENTIONS[case](Q, K, V)
    torch.testing.assert_close(out, expected, equal_nan=True, check_stride=True)
    assert "ATTENTION" in compiled.calls and "expand" not in compiled.calls


def test_a_mask_beyond_the_kernels_range_stays_with_pytorch():
    mask = torch.zeros(6, 6, dtype=torch.float64).masked_fill(DROPPED, -1e300)

    def attend(q):
        return (q @ q.mT + mask).softmax(-1).float() @ q

    assert torch.equal(Compiled(attend)(Q), attend(Q))


def test_the_least_float16_swallows_the_scores():
    inputs = [each.half() for each in (Q, K, V)]
    torch.testing.assert_close(Compiled(added(None))(*inputs), added(None)(*inputs), atol=3e-3, rtol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32, bias=False)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(B.clone())

    def forward(self, x):
        q = self.first(rms_norm(x, self.gain)).unflatten(-1, (2, 16)).transpose(1, 2)
        is_dropped = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu()
        out = (q @ q.transpose(-1, -2) * 0.25).masked_fill(is_dropped, -1e9).softmax(-1) @ q
        out *= 2
        return x + checkpoint(self.second, out.transpose(1, 2).flatten(2), use_reentrant=False)


@pytest.mark.slow
def test_training_steps_and_every_way_to_change_a_weight():
    eager, model = Block(), Block()
    compiled, start = Compiled(model), copy.deepcopy(eager.state_dict())
    changes = [
        lambda each: torch.optim.SGD(each.parameters(), lr=0.1).step(),
        lambda each: each.first.weight.data.mul_(2),
        lambda each: each.load_state_dict(start),
        lambda each: setattr(each.first.weight, "data", W.clone()),
    ]
    for change in changes:
        for each in compiled, eager:
            each(X).square().mean().backward()
        torch.testing.assert_close(*([x.grad for x in each.parameters()] for each in (model, eager)))
        for each in model, eager:
            change(each)
            each.zero_grad()
        with torch.no_grad():
            torch.testing.assert_close(compiled(X), eager(X))
    assert {"RMS_NORM", "MATMUL", "ATTENTION"} <= set(compiled.calls.split())


@pytest.mark.slow
def test_second_derivatives():
    def penalty_gradients(wrap):
        model, x = Block(), X.clone().requires_grad_()
        model.forward = wrap(model.forward)
        (slope,) = torch.autograd.grad(model(x).square().mean(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    torch.testing.assert_close(penalty_gradients(Compiled), penalty_gradients(lambda forward: forward))


@pytest.mark.slow
@torch.no_grad()
def test_a_new_length_compiles_nothing():
    model = Block()
    compiled = Compiled(model, dynamic=True)
    compiled(random(2, 70, 32))
    before = tt.runtime.cache.info()
    for length in 2, 5, 17, 100, 600:
        x = random(2, length, 32)
        torch.testing.assert_close(compiled(x), model(x))
    after = tt.runtime.cache.info()
    assert (after.compiled, after.loaded, len(compiled.graphs)) == (before.compiled, before.loaded, 1)
    assert {"RMS_NORM", "MATMUL", "ATTENTION"} <= set(compiled.calls.split())


def test_autocast_gives_eagers_dtypes():
    def function(x, w, b):
        with torch.autocast("cpu"):
            y = F.gelu(F.linear(x, w, b))
        return y, y + x

    compiled = Compiled(function)
    torch.testing.assert_close(compiled(X, W, B), function(X, W, B), atol=0.02, rtol=0.02)
    assert "MATMUL" in compiled.calls


def test_a_default_device_does_not_turn_the_kernels_off():
    with torch.device("cpu"), tt.simulate("sm_80") as simulation:
        torch.compile(lambda x: F.rms_norm(x, (32,)), backend=compile_graph, mode="reduce-overhead")(X)
    assert simulation.launches


def test_transforms_stay_with_pytorch():
    def slope(x):
        return torch.func.grad(lambda x: F.linear(x, W).sum())(x)

    torch.testing.assert_close(Compiled(slope)(X), slope(X))
    compiled = Compiled(lambda x: F.linear(x, W))
    compiled(X)
    with torch.autograd.forward_ad.dual_level():
        out = compiled(torch.autograd.forward_ad.make_dual(X, X))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(out).tangent, F.linear(X, W))
