"""The drop-in beside PyTorch's own `scaled_dot_product_attention`."""

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorch

import tvm_tile as tt
from tests.integrations.tensors import check, random
from tvm_tile.torch import scaled_dot_product_attention as ours


def plain(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return pytorch(*args, **options)


def samples(dtype, requires_grad=False):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == "nn.functional.scaled_dot_product_attention")
    return [
        ((each.input, *each.args), each.kwargs) for each in info.sample_inputs("cpu", dtype, requires_grad)
    ]


def check_samples(dtype):
    every = samples(dtype)
    kept = [each for each in every if not each[1]["dropout_p"]]
    results = [ours(*args, **options) for args, options in kept]
    for result, (args, options) in zip(results, kept, strict=True):
        # These are OpInfo's own tolerances.
        wider = {"atol": 5e-5, "rtol": 5e-6} if dtype == torch.float32 else {}
        if dtype.itemsize >= 4:
            torch.testing.assert_close(result, pytorch(*args, **options), **wider)
        assert result.shape == pytorch(*args, **options).shape

    def joined(parts):
        return torch.cat([each.flatten() for each in parts])

    if dtype != torch.float64:
        check(joined(results), lambda calls: joined(plain(*args, **options) for args, options in calls), kept)
    assert len(kept) >= 13


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_opinfo_samples(dtype):
    check_samples(dtype)


@pytest.mark.slow
def test_opinfo_samples_in_the_simulator():
    with tt.simulate("sm_80") as simulation:
        check_samples(torch.float16)
    assert all(each.tensor_core_flops for each in simulation.launches) and len(simulation.launches) >= 13


def dropped_as_ours(query, key, value, attn_mask=None, dropout_p=0.0, **options):
    """PyTorch's attention, without the weights that ours drops after `manual_seed(0)`."""
    identity = torch.eye(key.shape[-2], dtype=query.dtype).expand(*value.shape[:-1], -1)
    weights = plain(query, key, identity, attn_mask, **options)
    if dropout_p:
        torch.manual_seed(0)
        with torch.no_grad():
            kept = ours(query * 0, key, identity, None, dropout_p, enable_gqa=options.get("enable_gqa")) != 0
        weights = weights * kept / (1 - dropout_p)
    return weights @ value.repeat_interleave(weights.shape[-3] // value.shape[-3], -3)


@pytest.mark.parametrize(
    "dtype, step",
    [
        pytest.param(torch.float32, 12, marks=pytest.mark.slow),
        *(pytest.param(each, 1, marks=pytest.mark.long) for each in (torch.float32, torch.float64)),
    ],
    ids=str,
)
def test_opinfo_samples_with_gradients(dtype, step):
    for args, options in samples(dtype, requires_grad=True)[::step]:
        leaves = [each for each in (*args, options.get("attn_mask")) if getattr(each, "requires_grad", False)]
        expected = dropped_as_ours(*args, **options)
        torch.manual_seed(0)
        result, dout = ours(*args, **options), random(*expected.shape, dtype=dtype)
        pair = [(each, *torch.autograd.grad(each, leaves, dout)) for each in (result, expected)]
        for got, wanted in zip(*pair, strict=True):
            allowed = 256 * torch.finfo(dtype).eps * float(wanted.detach().abs().max().clamp(min=1))
            torch.testing.assert_close(got, wanted, atol=allowed, rtol=0)


KEEPS = random(2, 4, 5, 9) > 0
Q, K = (2, 4, 5, 16), (2, 4, 9, 16)
CASES = {
    "no batch": ((5, 16), (9, 16), (9, 16), {"is_causal": True}),
    "more queries than keys": (K, Q, Q, {"is_causal": True}),
    "grouped": (Q, (2, 2, 9, 16), (2, 2, 9, 16), {"enable_gqa": True}),
    "grouped differently": ((2, 6, 5, 16), (2, 2, 9, 16), (2, 3, 9, 16), {"enable_gqa": True}),
    "one key head": (Q, (2, 1, 9, 16), K, {}),
    "one query head": ((2, 1, 5, 16), K, K, {}),
    "one key batch": (Q, (1, 4, 9, 16), (9, 16), {}),
    "five axes": ((3, 1, *Q[1:]), K, K, {"attn_mask": KEEPS}),
    "three axes with a mask": (Q[1:], K[1:], K[1:], {"attn_mask": KEEPS[0]}),
    "padding": (Q, K, K, {"attn_mask": KEEPS[:, :1, :1]}),
    "empty rows": (Q, K, K, {"attn_mask": KEEPS[..., :1]}),
    "empty additive rows": (Q, K, K, {"attn_mask": torch.where(KEEPS[..., :1], 0, -math.inf)}),
    "a finite stand-in": (Q, K, K, {"attn_mask": torch.full((5, 9), torch.finfo(torch.float32).min)}),
    "negative scale and another dim": (Q, K, (2, 4, 9, 24), {"scale": -0.5}),
    "no keys": (Q, (2, 4, 0, 16), (2, 4, 0, 16), {}),
    "no queries": ((2, 4, 0, 16), K, K, {}),
    "empty batch": ((0, 3, *Q[1:]), (0, 1, *K[1:]), (0, 1, *K[1:]), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_shapes_and_masks(case):
    *shapes, options = CASES[case]
    args = [random(*shape, seed=n) for n, shape in enumerate(shapes)]
    check(ours(*args, **options), plain, *args, **options)


q, k = random(*Q), random(*K, seed=1)


def test_a_mask_and_is_causal_both_apply_as_in_pytorchs_fused_kernel():
    check(ours(q, k, k, KEEPS, is_causal=True), pytorch, q, k, k, KEEPS, is_causal=True)


@pytest.mark.parametrize("make, diagonal", [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_a_causal_bias(make, diagonal):
    check(ours(q, k, k, make(5, 9)), plain, q, k, k, torch.ones(5, 9, dtype=torch.bool).tril(diagonal))


def test_the_result_is_laid_out_as_pytorchs():
    for query in q, random(2, 5, 4, 16).transpose(1, 2), random(2, 5, 3, 4, 16)[:, :, 1].transpose(1, 2):
        result = ours(query, k, k)
        assert result.stride() == pytorch(query, k, k).stride()
        check(result, plain, query, k, k)


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        result = ours(q, k.half(), k)
    check(result, plain, q.bfloat16(), k.half().bfloat16(), k.bfloat16())


@pytest.mark.parametrize(
    "args, options, error, message",
    [
        ((q, k[:, :2], k[:, :2]), {}, ValueError, "without enable_gqa"),
        ((q, k[:, :3], k[:, :3]), {"enable_gqa": True}, ValueError, "multiple"),
        ((q, k[:1].expand(3, -1, -1, -1), k), {}, ValueError, "batches"),
        ((q[0, 0, 0], k, k), {}, ValueError, "query must have at least 2 axes"),
        ((q, k.half(), k), {}, TypeError, "one dtype"),
        ((q, k, k, KEEPS.int()), {}, TypeError, "attn_mask must be bool"),
        ((q, k, k, KEEPS[..., :3]), {}, ValueError, "mask must broadcast"),
        ((q[0], k[0], k[0], KEEPS), {}, ValueError, "attn_mask must have at most 3 axes"),
        ((q, k, k, causal_lower_right(5, 8)), {}, ValueError, "other lengths"),
        ((random(1, 1, 2, 520),) * 3, {}, ValueError, "at most 512"),
    ],
)
def test_pytorch_refuses_or_the_kernels_lack(args, options, error, message):
    with pytest.raises(error, match=message):
        ours(*args, **options)


def test_a_nested_tensor_is_refused():
    nested = torch.nested.nested_tensor([q[0, 0], k[0, 0]], layout=torch.jagged)
    with pytest.raises(TypeError, match="query must be a dense tensor"):
        ours(nested, nested, nested)
