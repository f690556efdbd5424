"""The convolution and the grouped product in PyTorch, with their gradients."""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import tvm_tile as tt
from tests.tolerance import assert_close

torch = pytest.importorskip("torch")
ours = pytest.importorskip("tvm_tile.torch")
functional = torch.nn.functional

OFFSETS = torch.tensor([0, 0, 3, 8, 8])
long = pytest.mark.long


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def with_gradients(function, inputs):
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, torch.arange(y.numel()).cos().reshape(y.shape).half().to(y))


def assert_follows(function, reference, inputs):
    """In float64, or else within the tolerance for PyTorch's own error in the inputs' dtype."""
    got, plain = with_gradients(function, inputs), with_gradients(reference, inputs)
    if inputs[0].dtype == torch.float64:
        torch.testing.assert_close(got, plain, rtol=1e-12, atol=1e-12)
        return
    exact = with_gradients(reference, [each.double() for each in inputs])
    for tensors in zip(got, exact, plain, strict=True):
        assert_close(*(each.detach().numpy() for each in tensors))


def loop(a, b, offsets=OFFSETS):
    return torch.cat([a[start:stop] @ b[g] for g, (start, stop) in enumerate(pairwise(offsets.tolist()))])


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 4, 6, 7), (6, 2, 3, 2), {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "groups": 2}),
        pytest.param((2, 3, 9, 8), (3, 1, 3, 3), {"stride": 2, "padding": 1, "groups": 3}, marks=long),
        pytest.param((3, 11), (4, 3, 3), {"padding": "same", "dilation": 2}, marks=long),
        pytest.param((2, 3, 11), (4, 3, 1), {"stride": 3}, marks=long),
        pytest.param((2, 3, 4, 4), (1, 3, 4, 4), {}, marks=long),
    ],
)
def test_conv_compiles_and_has_the_gradients_of_pytorch(x, w, options):
    inputs, theirs = leaves(x, w, w[:1]), functional.conv2d if len(w) == 4 else functional.conv1d

    def function(*inputs):
        return ours.conv(*inputs, **options, epilogue="relu")

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_follows(compiled, lambda *inputs: theirs(*inputs, **options).relu(), inputs)


def test_grouped_matmul_compiles_and_has_the_gradients_of_a_loop():
    def function(a, b):
        return ours.grouped_matmul(a, b, OFFSETS)

    inputs = leaves((8, 5), (4, 5, 3))
    assert_follows(torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True), loop, inputs)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "engine", ["cpu", *(pytest.param(x, marks=long) for x in ("wgmma", "mma", "wmma", "simt"))]
)
def test_quantized_experts_pass_a_gradient_to_their_input(engine):
    a, b = leaves((8, 136), (4, 136, 24), dtype=torch.half)
    experts = tt.quantize(b, 4, 32)
    with nullcontext() if engine == "cpu" else tt.simulate("sm_90a"):
        assert_follows(
            lambda a: ours.grouped_matmul(a, experts, OFFSETS, engine=engine),
            lambda a: loop(a, experts.dequantize().to(a.dtype)),
            [a],
        )


@long
def test_gradcheck_and_opcheck():
    x, w, bias, a, b = leaves((2, 3, 9), (4, 3, 3), (4,), (8, 5), (4, 3, 5))
    assert torch.autograd.gradcheck(lambda *x: ours.conv(*x, stride=2, epilogue="gelu"), (x, w, bias))
    assert torch.autograd.gradcheck(lambda a, b: ours.grouped_matmul(a, b.mT, OFFSETS), (a, b))
    torch.library.opcheck(torch.ops.tvm_tile.conv.default, (x, w, bias, [2], [1]))
    torch.library.opcheck(torch.ops.tvm_tile.grouped_matmul.default, (a, b.detach().mT, OFFSETS))


@long
@pytest.mark.parametrize("engine", ["wgmma", "mma", "wmma", "simt"])
def test_gradients_in_16_bits_on_the_gpu_engines(engine):
    offsets = torch.tensor([0, 70, 70, 90])
    with tt.simulate("sm_90a"):
        assert_follows(
            lambda a, b: ours.grouped_matmul(a, b, offsets, engine=engine),
            lambda a, b: loop(a, b, offsets),
            leaves((90, 40), (3, 40, 24), dtype=torch.half),
        )
        assert_follows(
            lambda x, w: ours.conv(x, w, stride=2, padding=1, engine=engine),
            lambda x, w: functional.conv2d(x, w, stride=2, padding=1),
            leaves((2, 5, 9, 10), (7, 5, 3, 3), dtype=torch.half),
        )


@long
@pytest.mark.parametrize("seed", range(24))
def test_the_gradients_of_drawn_convolutions(seed):
    """Depthwise or not, with channels first or last, and with images large enough to be summed in stages."""
    rng = np.random.default_rng(seed)
    spatial, groups = rng.choice([1, 2, 2]), int(rng.choice([1, 2, 9]))
    channels, filters = (1, 1) if groups == 9 or rng.random() < 0.2 else rng.choice([1, 3, 10, 33], 2)
    taps, stride, dilation = (rng.integers(1, most, spatial) for most in (6, 4, 3))
    size = np.maximum(rng.integers(1, 300 if spatial == 1 else 24, spatial), (taps - 1) * dilation + 1)
    inputs = leaves((rng.integers(1, 4), groups * channels, *size), (groups * filters, channels, *taps))
    if spatial == 2 and rng.random() < 0.5:
        inputs = [each.to(memory_format=torch.channels_last) for each in inputs]
    steps = {"stride": stride, "padding": rng.integers(0, 4, spatial), "dilation": dilation}
    options = {name: each.tolist() for name, each in steps.items()} | {"groups": groups}
    theirs = functional.conv2d if spatial == 2 else functional.conv1d
    assert_follows(partial(ours.conv, **options), partial(theirs, **options), inputs)


def test_a_strided_depthwise_convolution_keeps_its_channels_last():
    inputs = [each.to(memory_format=torch.channels_last) for each in leaves((2, 5, 21, 18), (5, 1, 3, 3))]
    options = {"stride": (2, 1), "padding": 1, "groups": 5}
    assert_follows(partial(ours.conv, **options), partial(functional.conv2d, **options), inputs)
    assert ours.conv(*inputs, **options).is_contiguous(memory_format=torch.channels_last)
    meta = ours.conv(*(each.to("meta") for each in inputs), **options)
    assert meta.is_contiguous(memory_format=torch.channels_last)
