"""`tt.attention`, its backward pass and `tt.merge_attention` on arrays."""

from collections.abc import Callable
from typing import Any, Literal

from tvm_tile.schedules.attention import (
    Attention,
    AttentionBackward,
    AttentionBackwardPlan,
    AttentionPlan,
    MergeAttention,
)
from tvm_tile.schedules.common.views import View

from .call.array_call import ArrayCall
from .call.captures import Captures
from .call.job import Job
from .call.program import Results


class _AttentionCall(ArrayCall):
    def before_planning(self, job: Job, call: Attention) -> Attention:
        """Only its address tells whether V is a view of K."""
        if not call.may_share_cache:
            return call
        k_pointer, v_pointer = (job.arrays[name][0].pointer for name in "kv")
        size = call.K.itemsize
        starts = {column * size: column for column in range(call.K.shape[3] - call.V.shape[3] + 1)}

        def v_start(arguments: dict[str, Any]) -> int | None:
            return starts.get(v_pointer(arguments["v"]) - k_pointer(arguments["k"]))

        job.variant = v_start
        start = v_start(job.arguments)
        return call if start is None else call.with_v_in_k(start)

    def after_planning(self, job: Job, call: Attention, results: list[View]) -> Attention:
        """A block map serves one size of tile."""
        if job.arguments["blocks"] is not None:
            call = call.replace(blocks=job.array("blocks"), reuse_blocks=True)
        elif job["return_blocks"]:
            assert call.plan is not None
            shape = call.sizes.map_shape(call.plan, call.mask_mod)
            call = call.replace(blocks=job.result("blocks", shape, "int32"))
        if call.blocks is not None and job["return_blocks"]:
            results.append(call.blocks)
        return call


class _BackwardCall(ArrayCall):
    destination = "grads"

    def prepare(self, job: Job) -> Results:
        for name in "mask", "sinks":
            if job[f"return_d{name}"] and (job.arguments[name] is None or job.array(name).dtype == "bool"):
                raise ValueError(f"return_d{name} needs {name} to be given, as an array of floats")
        return super().prepare(job)


_attention, _merge_attention = _AttentionCall(Attention), ArrayCall(MergeAttention)
_attention_backward = _BackwardCall(AttentionBackward)


@_attention.public
def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    kv_lengths: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    *,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    page_table: Any = None,
    blocks: Any = None,
    return_blocks: bool = False,
    out: Any = None,
    engine: str | None = None,
    plan: AttentionPlan | None = None,
    k_scale: Any = None,
    v_scale: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    empty_rows: Literal["zeros", "nan"] = "zeros",
) -> Any:
    """`softmax(scale q kᵀ) v` on arrays shaped [batch, heads, length, dim]. k and v may have fewer heads.

    Query i sits at position p = i + Lk - Lq, where Lk is its sequence's entry of `kv_lengths` if given.
    `causal=True` keeps the keys j <= p, and "top_left" does so with p = i. `window=(left, right)` keeps
    p - left <= j <= p + right. A score is scaled, capped to `softcap * tanh(s / softcap)`, passed to
    `score_mod(score, b, h, i, j)`, and added to a float `mask`. Then a boolean `mask` and
    `mask_mod(b, h, i, j)` keep the keys for which they are true. `sinks` adds a logit for each head to the
    softmax's denominator. A row with no key left gives zeros, or with `empty_rows="nan"` what a plain softmax
    gives.

    With `q_offsets` or `kv_offsets`, that side has a batch of 1, in which sequence b lies from offsets[b] to
    offsets[b + 1]. With a `page_table` [batch, pages], k and v are [pages, heads, page size, dim].

    k and v may be float8, and then stand for their products with `k_scale` and `v_scale`, which broadcast to
    k's first three axes. If v is some of k's columns, as in latent attention, they are read once.

    `dropout` is the probability that a weight becomes 0. `seed`, an integer or an array of one, says which.

    `return_lse` also returns the log of each row's denominator, in float32. `return_blocks` also returns the
    map of the blocks that the masks keep, which a call with the same masks and lengths takes as `blocks`.
    """
    return _attention.run(locals())


@_attention_backward.public
def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    scale: float | None = None,
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    kv_lengths: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    dlse: Any = None,
    deterministic: bool = False,
    return_dmask: bool = False,
    return_dsinks: bool = False,
    grads: Any = None,
    engine: str | None = None,
    plan: AttentionBackwardPlan | None = None,
) -> Any:
    """The gradients `(dq, dk, dv)` of `out, lse = attention(q, k, v, return_lse=True, **options)`.

    It takes that call's options. `dout` is the gradient of `out`, and `dlse`, if given, that of `lse`.
    `return_dmask` and `return_dsinks` also return the gradients of a float `mask` and of `sinks`.
    `deterministic` gives the same bits on every run. `grads` takes three arrays for the results.
    """
    arguments = dict(locals())
    if callable(score_mod):
        for name, array in Captures("score_mod", score_mod).arrays:
            if getattr(array, "requires_grad", False):
                raise NotImplementedError(
                    f"{name}, which score_mod captures, requires a gradient, and cannot be given one. "
                    "Detach it, or pass its bias as a float mask"
                )
    return _attention_backward.run(arguments)


@_merge_attention.public
def merge_attention(
    outputs: Any, lses: Any, return_lse: bool = False, *, out: Any = None, engine: str | None = None
) -> Any:
    """Attention over all the keys, from the outputs and the LSEs of attention over parts of them.

    Give two lists with an array for each part, or two arrays whose first axis counts the parts.
    """
    return _merge_attention.run(locals())
