"""Attention under autograd."""

from contextlib import suppress

import pytest

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint

import tvm_tile.torch as ttt
from tests.integrations.tensors import random
from tests.integrations.test_torch_gradients import leaves
from tests.integrations.test_torch_ops import Calls
from tvm_tile.runtime.call.dispatch import jobs

pytestmark = pytest.mark.slow
HEADS = (1, 2, 3, 4), (1, 1, 5, 4), (1, 1, 5, 4)


def with_everything(q, k, v, mask, sinks):
    torch.manual_seed(0)
    return ttt.attention(q, k, v, causal=True, mask=mask, softcap=2.0, sinks=sinks, dropout=0.25)


def test_gradcheck_and_opcheck():
    inputs = leaves(*HEADS, (3, 5), (2,))
    assert torch.autograd.gradcheck(with_everything, inputs, atol=1e-8, rtol=1e-6)
    with Calls() as calls:
        torch.autograd.grad(with_everything(*inputs).sum(), inputs)
    forward, (op, args) = (each for each in calls.seen if each[0].namespace == "tvm_tile")
    torch.library.opcheck(*forward)
    detached = [each.detach() if isinstance(each, torch.Tensor) else each for each in args]
    torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


def in_shards(q, k, v):
    parts = [
        ttt.attention(q, *each, return_lse=True) for each in zip(k.split(3, 2), v.split(3, 2), strict=True)
    ]
    return ttt.merge_attention(*zip(*parts, strict=True))


@pytest.mark.long
def test_merged_shards_have_the_gradients_of_the_whole():
    inputs, dout = leaves(*HEADS, dtype=torch.float32), random(*HEADS[0])
    whole = torch.nn.functional.scaled_dot_product_attention(*inputs, enable_gqa=True)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, dout) for x in (in_shards(*inputs), whole)))


def test_dropout_follows_the_seed_when_compiled_and_checkpointed():
    (x,) = leaves((2, 9, 2, 16), dtype=torch.float32)

    def layer(x):
        heads = x.transpose(1, 2)
        return sum(ttt.scaled_dot_product_attention(heads, heads, heads, None, 0.5) * n for n in (1, -1))

    def gradient(function, seed):
        torch.manual_seed(seed)
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    expected = gradient(layer, 0)
    assert expected.any(), "each call draws anew"
    assert not torch.equal(gradient(layer, 1), expected)
    torch.testing.assert_close(
        gradient(torch.compile(layer, fullgraph=True, backend="aot_eager"), 0), expected
    )
    torch.testing.assert_close(gradient(lambda x: checkpoint(layer, x, use_reentrant=False), 0), expected)


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_deterministic_algorithms_select_the_reproducible_plan(is_deterministic):
    q, lse = torch.zeros(1, 1, 512, 16, dtype=torch.half), torch.zeros(1, 1, 512)
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        (job,) = jobs({"kind": "cuda", "arch": "sm_80"}, traced_backward, q, lse)
    finally:
        torch.use_deterministic_algorithms(False)
    assert bool(job.calls[0].arguments["plan"].fill) == is_deterministic


def traced_backward(q, lse):
    with suppress(TypeError):  # A call that is only traced has no results.
        torch.ops.tvm_tile.attention_backward(q, q, q, q, q, lse)


def test_what_has_no_gradient_is_an_error():
    q, k, v = leaves(*HEADS, dtype=torch.float32)
    with pytest.raises(NotImplementedError, match="no gradient with a page_table"):
        ttt.attention(q, k, v, page_table=torch.zeros(1, 1, dtype=torch.int32)).sum().backward()
    (dq,) = torch.autograd.grad(ttt.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="attention_backward has no gradient"):
        dq.sum().backward()
