"""What the gallery's kernels compute, in plain NumPy. Each works in the dtype of its inputs."""

import numpy as np


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid_attention_backward(q, k, v, bias, dout):
    p = np.tril(1 / (1 + np.exp(-(q @ k.mT / 8 + bias[:, None, None]))))
    ds = dout @ v.mT * p * (1 - p)
    return ds @ k / 8, ds.mT @ q / 8, p.mT @ dout, ds.sum((1, 2))


def latent_decode(q, cache, lengths):
    kept = [rows[:length] for rows, length in zip(cache, lengths, strict=True)]
    return [np.stack([softmax(heads @ kv.T / 24) @ kv[:, :512] for heads, kv in zip(q, kept, strict=True)])]


def linear_attention(q, k, v):
    return np.tril(q @ k.mT) @ v, k.mT @ v


def gated_delta_rule(q, k, v, gate, beta):
    out, states = np.empty_like(v), np.zeros((len(q), 64, 64), v.dtype)
    for h, t in np.ndindex(gate.shape):
        states[h] *= np.exp(gate[h, t])
        states[h] += beta[h, t] * np.outer(k[h, t], v[h, t] - k[h, t] @ states[h])
        out[h, t] = q[h, t] @ states[h]
    return out, states


def selective_scan(x, dt, a, b, c):
    y, state = np.empty_like(x), np.zeros((len(x), *a.shape), x.dtype)
    for t in range(x.shape[-1]):
        step = dt[..., t, None]
        state = np.exp(step * a) * state + step * x[..., t, None] * b[:, None, :, t]
        y[..., t] = (state * c[:, None, :, t]).sum(-1)
    return [y]


def experts(x, gate, up, down, offsets, tokens, weights):
    out = np.zeros_like(x)
    for e, mine in enumerate(np.split(np.arange(len(tokens)), offsets[1:-1])):
        rows = x[tokens[mine]]
        active = rows @ gate[e] / (1 + np.exp(-rows @ gate[e])) * (rows @ up[e])
        np.add.at(out, tokens[mine], weights[mine, None] * (active @ down[e]))
    return [out]


def rotary_append(q, k, v, positions, slots, k_cache, v_cache):
    angles = positions[:, None] * 1e4 ** (-np.arange(32) / 32)
    cos, sin = np.cos(angles).astype(q.dtype), np.sin(angles).astype(q.dtype)

    def rotated(x):
        first, second = x[..., :32], x[..., 32:]
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    for cache, new in ((k_cache, rotated(k)), (v_cache, v)):
        cache[slots // 16, :, slots % 16] = new.swapaxes(0, 1)
    return rotated(q), k_cache, v_cache


def linear_cross_entropy(x, w, labels):
    return [-np.log(softmax(x @ w.T)[np.arange(len(x)), labels])]


def layer_norm_backward(dy, dresidual, x, weight):
    deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    normal, g = (x - x.mean(-1, keepdims=True)) / deviation, dy * weight
    dx = (g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True)) / deviation
    return dx + dresidual, (dy * normal).sum(0), dy.sum(0)


def convolution(x, w):
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return np.einsum("nhwcij,ijcf->nhwf", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)), w)
