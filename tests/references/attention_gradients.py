"""Attention's gradients by PyTorch's autograd, on the formula written out."""

import numpy as np
import torch

from tests.tolerance import assert_close


def gradients(dtype, dout, q, k, v, dlse=None, mask=None, sinks=None, **options):
    """Those of q, k, v, a float mask and sinks, with every step in `dtype`. The functions get tensors."""

    def tensor(x):
        if x is None or x.dtype == bool:
            return x if x is None else torch.from_numpy(x)
        return torch.from_numpy(x.astype("float64")).to(getattr(torch, dtype)).requires_grad_()

    leaves = [tensor(x) for x in (q, k, v, mask, sinks)]
    out, lse = _attention(*leaves, **options)
    loss = (out * tensor(dout)).sum()
    if dlse is not None:
        loss = loss + (lse * tensor(dlse)).sum()
    wanted = [x for x in leaves if x is not None and x.requires_grad]
    return [x.double().numpy() for x in torch.autograd.grad(loss, wanted, materialize_grads=True)]


def _attention(
    q,
    k,
    v,
    mask,
    sinks,
    scale=None,
    causal=False,
    window=(None, None),
    softcap=None,
    kv_lengths=None,
    score_mod=None,
    mask_mod=None,
    factors=1,
):
    """`factors` multiply the weights, as dropout does."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    b, h, i, j = map(torch.from_numpy, np.indices((*q.shape[:3], k.shape[2]), sparse=True))
    lengths = k.shape[2] if kv_lengths is None else torch.as_tensor(kv_lengths)[b]
    position = i if causal == "top_left" else i + lengths - q.shape[2]
    k, v = (torch.where(j.mT < lengths, x, 0) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    kept = (j < lengths).expand(scores.shape)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        scores = score_mod(scores, b, h, i, j).to(q.dtype)
    if mask is not None:
        kept = kept & (mask if mask.dtype == torch.bool else mask != -np.inf)
        scores = scores if mask.dtype == torch.bool else scores + mask
    if causal:
        kept = kept & (j <= position)
    if window[0] is not None:
        kept = kept & (j >= position - window[0])
    if window[1] is not None:
        kept = kept & (j <= position + window[1])
    if mask_mod is not None:
        kept = kept & mask_mod(b, h, i, j)
    # One more key has the sink's logit. Without sinks, it only gives a row with no key something to weigh.
    last = torch.where(kept.any(-1, keepdim=True), -np.inf, 0).to(q.dtype)
    last = last if sinks is None else sinks[:, None, None].expand(last.shape)
    scores = torch.cat([torch.where(kept, scores, -np.inf), last], -1)
    weights = scores.softmax(-1)[..., :-1] * torch.as_tensor(factors, dtype=q.dtype)
    return weights @ v, scores.logsumexp(-1)


def check_gradients(results, dout, q, k, v, **options):
    exact, plain = (gradients(dtype, dout, q, k, v, **options) for dtype in ("float64", q.dtype.name))
    for result, *references in zip(results, exact, plain, strict=True):
        assert_gradient(result, *references)


def assert_gradient(result, exact, plain):
    if result.dtype == np.float64:  # PyTorch has no wider type.
        np.testing.assert_allclose(result, exact, rtol=0, atol=1e-13 * max(1, np.abs(exact).max(initial=0)))
    else:
        assert_close(result, exact, plain)
