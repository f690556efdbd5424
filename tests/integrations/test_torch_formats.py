"""Zero points, float8 weights and float8 caches in the custom ops."""

import pytest
import torch

import tvm_tile as tt
import tvm_tile.torch as ttt


def weights(form, *stack):
    torch.manual_seed(0)
    values, scales = torch.randint(16, (*stack, 256, 64)), torch.rand(*stack, 2, 64)
    each = scales.repeat_interleave(128, -2)
    if form == "float8":
        return tt.pack_weights(values.to(torch.float8_e4m3fn), scales, 8), values * each
    zeros = torch.randint(16, scales.shape)
    return tt.pack_weights(values, scales, zeros=zeros), (values - zeros.repeat_interleave(128, -2)) * each


@pytest.mark.parametrize("form", ["zeros", pytest.param("float8", marks=pytest.mark.slow)])
def test_matmul_and_its_gradient(form):
    (packed, matrix), a, dc = weights(form), torch.randn(1, 256, requires_grad=True), torch.randn(1, 64)
    results = [(c, *torch.autograd.grad(c, a, dc)) for c in (ttt.matmul(a, packed), a @ matrix)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-4)


@pytest.mark.slow
def test_experts_with_zero_points_and_their_gradient():
    (packed, matrices), a = weights("zeros", 2), torch.randn(3, 256, requires_grad=True)
    ours = ttt.grouped_matmul(a, packed, torch.tensor([0, 1, 3]))
    plain, dc = torch.cat([a[:1] @ matrices[0], a[1:] @ matrices[1]]), torch.randn(3, 64)
    results = [(c, *torch.autograd.grad(c, a, dc)) for c in (ours, plain)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("stack", [(), (1,)], ids=["matmul", "experts"])
def test_autocast_leaves_the_scales_of_float8_as_they_are(stack):
    ones, scales = torch.ones(*stack, 128, 16), torch.full((*stack, 1, 16), 2.0**-30)  # 0 in float16.
    packed, a = (
        tt.pack_weights((256 * ones).to(torch.float8_e4m3fn), scales, 8),
        torch.full((1, 128), 2.0**15),
    )
    with torch.autocast("cpu", torch.float16):
        c = ttt.grouped_matmul(a, packed, torch.tensor([0, 1])) if stack else ttt.matmul(a, packed)
    assert c.dtype == torch.float16 and (c == 1).all()


def test_a_float8_cache_has_no_gradient():
    q, k = torch.randn(1, 2, 3, 16, requires_grad=True), torch.randn(1, 2, 9, 16).to(torch.float8_e4m3fn)
    out = ttt.attention(q, k, k, k_scale=torch.tensor(0.5), v_scale=torch.tensor(3.0))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k.float() / 2, k.float() * 3)
    torch.testing.assert_close(out, expected)
    with pytest.raises(NotImplementedError, match="float8"):
        out.sum().backward()
