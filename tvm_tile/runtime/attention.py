"""`tt.attention` and `tt.merge_attention` on arrays."""

from collections.abc import Callable
from typing import Any, Literal

from tvm_tile.engines.addressing import INTERLEAVED
from tvm_tile.schedules.attention import ATTENTION, MERGE_ATTENTION, AttentionPlan, plan_attention
from tvm_tile.schedules.attention.op import POSITION
from tvm_tile.schedules.attention.sizes import Sizes
from tvm_tile.schedules.common.views import View

from .call.dispatch import run
from .call.job import Job
from .call.lifting import lift, traced
from .call.program import Results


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
) -> Any:
    """`softmax(scale q kᵀ) v` on arrays shaped [batch, heads, length, dim]. k and v may have fewer heads.

    Query i sits at position p = i + Lk - Lq, where Lk is its sequence's entry of `kv_lengths` if given.
    `causal=True` keeps the keys j <= p, and "top_left" does so with p = i. `window=(left, right)` keeps
    p - left <= j <= p + right. A score is scaled, capped to `softcap * tanh(s / softcap)`, passed to
    `score_mod(score, b, h, i, j)`, and added to a float `mask`. Then a boolean `mask` and
    `mask_mod(b, h, i, j)` keep the keys for which they are true. `sinks` adds a logit for each head to the
    softmax's denominator. A row with no key left gives zeros.

    With `q_offsets` or `kv_offsets`, that side has a batch of 1, in which sequence b lies from offsets[b] to
    offsets[b + 1]. With a `page_table` [batch, pages], k and v are [pages, heads, page size, dim].

    `return_lse` also returns the log of each row's denominator, in float32. `return_blocks` also returns the
    map of the blocks that the masks keep, which a call with the same masks and lengths takes as `blocks`.
    """
    return run(_prepare, lift(locals(), "score_mod", "mask_mod"))


def _prepare(job: Job) -> Results:
    q, k, v = job.array("q"), job.array("k"), job.array("v")
    out = job.result("out", (*q.shape[:3], *v.shape[-1:]), q.dtype)
    arrays, results = {"Q": q, "K": k, "V": v, "O": out}, [out]
    if job["return_lse"]:
        results.append(job.result("lse", q.shape[:3], "float32"))
        arrays["lse"] = results[-1].unaligned()
    for name in ("mask", "sinks", "kv_lengths", "q_offsets", "kv_offsets", "page_table"):
        if (array := job.optional(name)) is not None:
            arrays[name] = array.with_rank(4) if name == "mask" else array.unaligned()
    options = job.options("scale", "causal", "window", "softcap", "engine")
    job.check(ATTENTION, **arrays, **options)

    sizes = Sizes({name: each.shape for name, each in arrays.items()}, job["causal"], job["window"])
    score = "float64" if q.dtype == "float64" else "float32"
    options["score_mod"] = traced(job, "score_mod", score, *POSITION, extents=sizes.extents)
    options["mask_mod"] = traced(job, "mask_mod", *POSITION, extents=sizes.extents)
    job.check(ATTENTION, **arrays, **options)
    score_mod, mask_mod = (options[name] and options[name][0].value for name in ("score_mod", "mask_mod"))
    mask_dtype = arrays["mask"].dtype if "mask" in arrays else None
    problem = sizes.problem(score_mod, mask_mod, mask_dtype)
    plan = job.plan(plan_attention, q.dtype, *problem, job["softcap"] is not None)
    if (blocks := job.optional("blocks")) is not None:
        options |= {"blocks": blocks.unaligned(), "reuse_blocks": True}
    elif job["return_blocks"]:
        blocks = job.result("blocks", sizes.map_shape(plan, mask_mod), "int32")
        options["blocks"] = blocks.unaligned()
    if blocks is not None and job["return_blocks"]:
        results.append(blocks)
    # Packed heads go by TMA if the kernel knows how many there are.
    is_interleaved = (
        plan.engine == "wgmma" and plan.packed and sizes.group in INTERLEAVED and q.strides[1] > 0
    )
    heads, page = [-3] if is_interleaved else [], [-2] if "page_table" in arrays else []
    for name in "QKVO":
        arrays[name] = arrays[name].fixed(*heads, *(page if name in "KV" else []), -1)
    job.call(ATTENTION, **arrays, **options, plan=plan)
    return tuple(results) if results[1:] else out


def merge_attention(
    outputs: Any, lses: Any, return_lse: bool = False, *, out: Any = None, engine: str | None = None
) -> Any:
    """Attention over all the keys, from the outputs and the LSEs of attention over parts of them.

    Give two lists with an array for each part, or two arrays whose first axis counts the parts.
    """
    arguments = {"return_lse": return_lse, "out": out, "engine": engine, "plan": None}
    for name, parts in ("outputs", outputs), ("lses", lses):
        if isinstance(parts, list | tuple):
            arguments |= {name: (len(parts),), **{f"{name}[{n}]": each for n, each in enumerate(parts)}}
        else:
            arguments[name] = parts
    return run(_prepare_merge, arguments)


def _parts(job: Job, name: str) -> View | tuple[View, ...]:
    if not isinstance(job.arguments[name], tuple):
        return job.array(name)
    if job[name] == (0,):
        raise ValueError(f"{name} must hold at least one part")
    return tuple(job.array(f"{name}[{n}]") for n in range(*job[name]))


def _prepare_merge(job: Job) -> Results:
    outputs, lses = _parts(job, "outputs"), _parts(job, "lses")
    first = outputs if isinstance(outputs, View) else outputs[0]
    out = job.result("out", first.shape[isinstance(outputs, View) :], first.dtype)
    lse = job.result("lse", out.shape[:3], "float32") if job["return_lse"] else None
    job.check(MERGE_ATTENTION, outputs=outputs, lses=lses, O=out)
    job.call(
        MERGE_ATTENTION,
        outputs=outputs.fixed(-1) if isinstance(outputs, View) else tuple(each.fixed(-1) for each in outputs),
        lses=lses.unaligned() if isinstance(lses, View) else tuple(each.unaligned() for each in lses),
        O=out.fixed(-1),
        lse=lse and lse.unaligned(),
        **job.options("engine"),
    )
    return out if lse is None else (out, lse)
