"""Calls that TVM's own importer misreads. Ours gives PyTorch's result, or says why it cannot."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F

from tests.integrations.operator_sweep import Sample, imported
from tests.integrations.tensors import random

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*LeafSpec")]
X, IMAGE = random(4, 5, 6), random(1, 2, 5, 7, seed=1)
INTEGERS, INDEX = (X * 9).int(), torch.tensor([-1, 0, 2])


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


CASES = {
    "alpha": (
        lambda x, i: (
            torch.add(x @ x[0].T, x[..., :5], alpha=3),
            torch.sub(x, i, alpha=0.5),
            torch.add(i, 2, alpha=-3),
            torch.rsub(x, 2, alpha=4),
        ),
        X,
        INTEGERS,
    ),
    "promotion": (
        lambda i, h, x: (i * 0.5, i / 4, i / (i.abs() + 1), i >= 0.5, i.clamp(0.5, 2.5), h * x[0, 0, 0]),
        INTEGERS,
        X.half(),
        X,
    ),
    "a factor beyond float16": (lambda h: (h * 1e5, h * 1e4 / 1e5), (X / 8).half()),
    "scales of elu": (F.selu, X),
    "dtypes of reductions": (
        lambda x, i: (i.cumsum(1), (i > 0).cumsum(0), x[0].prod(dtype=torch.float64), (-x.relu()).any(1)),
        X,
        INTEGERS,
    ),
    "a sum that stays narrow": (lambda i: i.cumsum(1, dtype=torch.int32), INTEGERS),
    "a row that is all masked": (lambda x: (x.argmax(1), (-x).argmin(), x.argmax(0, True)), X - torch.inf),
    "norms": (lambda x: (x.relu().norm(0, 1), torch.linalg.vector_norm(x, dtype=torch.float64)), X),
    "reading": (lambda x, i: (x[:, -1], x[i], x[:, i, i], x[i, :, i], x[:, i[:, None], i]), X, INDEX),
    "writing": (
        lambda x, i: (
            put(x, (i, i, i), 7.0),
            put(x, (slice(None), i), x[0, 0]),
            put(x, (i, ..., i), x[0, :, 0]),
        ),
        X,
        INDEX,
    ),
    "resizing": (
        lambda x: (
            F.interpolate(x, (3, 9)),
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.7, mode="bilinear"),
            F.interpolate(x, scale_factor=0.7, mode="bicubic"),
            F.interpolate(x, (8, 4), mode="bicubic"),
        ),
        IMAGE,
    ),
    "a short convolution": (lambda x: F.conv2d(x, x[..., :2, :2]), IMAGE.mul(2).round().half()),
    "attention that broadcasts": (
        lambda x: (
            F.scaled_dot_product_attention(x[0], x, x[:1], is_causal=True),
            F.scaled_dot_product_attention(*[x.view(2, 2, 1, 5, 6)] * 3, x[0, :, :5]),
        ),
        X,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_call_keeps_its_meaning(case):
    function, *args = CASES[case]
    sample = Sample(function, args, {})
    torch.testing.assert_close(imported(sample, args), sample(*args))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: F.dropout(x, training=True), "is random"),
        (lambda x: x + torch.randn_like(x), "is random"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), "divisor_override"),
        (lambda x: F.interpolate(x, (2, 3), mode="bilinear", antialias=True), "antialias"),
        (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], "result 1 of aten.max_pool2d"),
        (
            lambda x: torch.native_layer_norm(x, (7,), None, None, 0.1)[1],
            "result 1 of aten.native_layer_norm",
        ),
        (lambda x: x.mT.as_strided((70,), (1,)), "not contiguous"),
        (lambda x: x.flatten().index_add(0, INDEX + 1, x[0, 0, 0, :3]), "accumulate=True"),
        (lambda x: (x.clone(), x.add_(1)), "writes to tensors_0, and also gives its old value"),
    ],
)
def test_what_tvm_would_drop_is_refused(function, message):
    with pytest.raises(NotImplementedError, match=message):
        imported(Sample(function, (IMAGE,), {}), [IMAGE.clone()])


def test_batch_norm_in_training_mode_is_refused():
    with pytest.raises(NotImplementedError, match="eval mode"):
        imported(torch.nn.BatchNorm2d(2), [IMAGE])
