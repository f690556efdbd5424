"""The kinds of call that probes make, each with its inputs and its reference."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tvm_tile as tt
from tests.references import normal, product, reductions, tensor_cores
from tests.references.attention import attention, paged
from tests.references.attention_gradients import gradients
from tests.references.conv import conv
from tests.references.grouped import grouped_product
from tests.references.matmul import EPILOGUES, integers, to_tf32
from tvm_tile.runtime import Runner
from tvm_tile.schedules import AttentionPlan, MatmulPlan
from tvm_tile.schedules.matmul_plan import matmul_plans

Array = NDArray[Any]
Shapes = Sequence[tuple[int, ...]]
_GROUP, _PAGE = 64, 16


def _normal(seed: int, shape: Sequence[int], dtype: str) -> Array:
    """Releases of ml_dtypes round float64 differently, and a replay needs the very same inputs."""
    return normal(seed, *shape, dtype=dtype if dtype == "float16" else "float32").astype(dtype)


def _random(shapes: Shapes, dtype: str) -> list[Array]:
    return [integers(n, *s) if dtype == "int8" else _normal(n, s, dtype) for n, s in enumerate(shapes)]


class Kind(NamedTuple):
    call: Callable[..., Any]
    """Takes a Runner, the inputs, the options and `out`."""
    reference: Callable[..., Array]
    """Takes the inputs, the dtype to round each step to, and the options."""
    inputs: Callable[[Shapes, str], list[Array]] = _random
    on_tensor_cores: Callable[..., Array] | None = None
    """Where their truncated sums would show: the plain result, from the inputs and a real card's arch."""
    plan: Any = None
    """The class of the option `plan`, which a fixture stores as a list."""


def _on(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda run, *inputs, **options: run(op, *inputs, **options)


def _product(a: Array, b: Array, dtype: Any, precision: str = "full", out_dtype: str | None = None) -> Array:
    if a.dtype == np.int8:
        return a.astype(np.int64) @ b
    return (
        product(*map(to_tf32, (a, b)), dtype)
        if precision == "tf32" and dtype != np.float64
        else product(a, b, dtype)
    )


def _in_largest_tiles(run: Runner, a: Array, b: Array, out: Array) -> Any:
    """The plan of large products. On Hopper, its blocks are persistent and share their loads in pairs."""
    return run(tt.matmul, a, b, out=out, plan=matmul_plans(run.target, a.dtype.name, run.engine)[0])


def _fused(a: Array, b: Array, bias: Array, dtype: Any, epilogue: str) -> Array:
    return np.asarray(EPILOGUES[epilogue](product(a, b, dtype).astype(np.float64) + bias)).astype(dtype)


def _weights(shapes: Shapes, dtype: str) -> list[Array]:
    depth, columns = shapes[1]
    return [
        _normal(0, shapes[0], dtype),
        integers(1, depth, columns),
        _normal(2, (depth // _GROUP, columns), dtype),
    ]


def _quantized(run: Runner, a: Array, values: Array, scales: Array, bits: int, **options: Any) -> Any:
    return run(tt.matmul, a, tt.pack_weights(values >> 8 - bits, scales, bits, _GROUP), **options)


def _dequantized(a: Array, values: Array, scales: Array, dtype: Any, bits: int) -> Array:
    return product(
        a, ((values >> 8 - bits) * scales.astype(np.float64).repeat(_GROUP, 0)).astype(dtype), dtype
    )


def _weights_and_zeros(shapes: Shapes, dtype: str) -> list[Array]:
    a, values, scales = _weights(shapes, dtype)
    return [a, values >> 4, scales, integers(3, *scales.shape) >> 4]


def _with_zeros(run: Runner, a: Array, values: Array, scales: Array, zeros: Array, out: Array) -> Any:
    return run(tt.matmul, a, tt.pack_weights(values, scales, 4, _GROUP, zeros), out=out)


def _less_zeros(a: Array, values: Array, scales: Array, zeros: Array, dtype: Any) -> Array:
    return _dequantized(a, values - zeros.repeat(_GROUP, 0), scales, dtype, bits=8)


def _float8_weights(shapes: Shapes, dtype: str) -> list[Array]:
    a, _, scales = _weights(shapes, dtype)
    return [a, _normal(1, shapes[1], "float8_e4m3fn"), scales.astype("float32")]


def _in_float8(run: Runner, a: Array, values: Array, scales: Array, out: Array) -> Any:
    return run(tt.matmul, a, tt.pack_weights(values, scales, 8, _GROUP), out=out)


def _from_float8(a: Array, values: Array, scales: Array, dtype: Any) -> Array:
    return product(a, (values.astype(np.float64) * scales.repeat(_GROUP, 0)).astype(dtype), dtype)


def _grouped(run: Runner, a: Array, b: Array, offsets: list[int], out: Array) -> Any:
    return run(tt.grouped_matmul, a, b, np.array(offsets, "int32"), out=out)


def _attention(*inputs: Any, **options: Any) -> Array:
    return np.asarray(attention(*inputs, **options)[0])


def _with_mask(run: Runner, q: Array, k: Array, v: Array, signs: Array, **options: Any) -> Any:
    return run(tt.attention, q, k, v, mask=signs > 0, **options)


def _masked(q: Array, k: Array, v: Array, signs: Array, dtype: Any) -> Array:
    return _attention(q, k, v, dtype, mask=signs > 0)


def _in_pages(run: Runner, q: Array, k: Array, v: Array, kv_lengths: list[int], **options: Any) -> Any:
    keys, values, table = paged(k, v, kv_lengths, _PAGE)
    return run(
        tt.attention, q, keys, values, kv_lengths=np.array(kv_lengths, "int32"), page_table=table, **options
    )


def _latent(run: Runner, q: Array, kv: Array, width: int, out: Array) -> Any:
    return run(tt.attention, q, kv, kv[..., :width], out=out)


def _of_latent(q: Array, kv: Array, dtype: Any, width: int) -> Array:
    return _attention(q, kv, kv[..., :width], dtype)


def _float8_cache(shapes: Shapes, dtype: str) -> list[Array]:
    """Q, K and V, and powers of two as each key's scales."""
    cache = [_normal(n, shapes[n], "float8_e4m3fn") for n in (1, 2)]
    scales = [np.float32(2) ** (integers(n, *shapes[1][:3]) >> 6) for n in (3, 4)]
    return [_normal(0, shapes[0], dtype), *cache, *scales]


def _with_scales(
    run: Runner, q: Array, k: Array, v: Array, k_scale: Array, v_scale: Array, out: Array
) -> Any:
    return run(tt.attention, q, k, v, k_scale=k_scale, v_scale=v_scale, out=out)


def _scaled(q: Array, k: Array, v: Array, k_scale: Array, v_scale: Array, dtype: Any) -> Array:
    return _attention(q, k * k_scale[..., None], v * v_scale[..., None], dtype)


def _backward(run: Runner, dout: Array, *qkv: Array, out: Array, deterministic: bool, **options: Any) -> Any:
    """The three gradients lie end to end in `out`."""
    result, lse = attention(*qkv, np.float64, **options)
    starts = np.cumsum([each.size for each in qkv[:2]])
    forward = result.astype(dout.dtype), lse.astype("float32")
    found = run(tt.attention_backward, dout, *qkv, *forward, deterministic=deterministic, **options)
    for part, gradient in zip(np.split(out, starts), found, strict=True):
        part[:] = gradient.ravel()


def _gradients(
    dout: Array, q: Array, k: Array, v: Array, dtype: Any, deterministic: bool, **options: Any
) -> Array:
    found = gradients(np.dtype(dtype).name, dout, q, k, v, **options)
    return np.concatenate([each.ravel() for each in found])


def _topk(run: Runner, x: Array, k: int, out: Array) -> Any:
    return run(tt.topk, x, k, out=(out, np.empty(out.shape, "int64")))


def _largest(x: Array, k: int) -> Array:
    return -np.sort(-x)[:, :k]


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, dtype, **options: function(x.astype(np.float64), **options).astype(dtype)


KINDS = {
    "matmul": Kind(_on(tt.matmul), _product),
    "matmul to float32": Kind(_on(tt.matmul), _product, on_tensor_cores=tensor_cores.product),
    "matmul in the largest tiles": Kind(_in_largest_tiles, _product),
    "fused matmul": Kind(_on(tt.matmul), _fused, plan=MatmulPlan),
    "quantized matmul": Kind(_quantized, _dequantized, _weights, plan=MatmulPlan),
    "matmul with zero points": Kind(_with_zeros, _less_zeros, _weights_and_zeros),
    "matmul by float8 weights": Kind(_in_float8, _from_float8, _float8_weights),
    "latent attention": Kind(_latent, _of_latent),
    "attention to float8": Kind(_with_scales, _scaled, _float8_cache),
    "grouped matmul": Kind(_grouped, lambda a, b, dtype, offsets: grouped_product(a, b, offsets, dtype)),
    "conv": Kind(_on(tt.conv), conv, plan=MatmulPlan),
    "attention": Kind(_on(tt.attention), _attention, plan=AttentionPlan),
    "masked attention": Kind(_with_mask, _masked, plan=AttentionPlan),
    "paged attention": Kind(_in_pages, _attention, plan=AttentionPlan),
    "attention backward": Kind(_backward, _gradients),
    "reduce": Kind(_on(tt.reduce), _in_float64(reductions.reduce)),
    "topk": Kind(_topk, _in_float64(_largest)),
    "softmax": Kind(_on(tt.softmax), _in_float64(reductions.softmax)),
    "layer_norm": Kind(_on(tt.layer_norm), _in_float64(reductions.layer_norm)),
}
