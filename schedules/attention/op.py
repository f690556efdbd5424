"""The declaration of `tt.attention`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines.addressing import INTERLEAVED
from tvm_tile.engines.engine import FLOAT8
from tvm_tile.ir import Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.fields import option, reads, user_function, writes
from tvm_tile.schedules.common.plans import by_rows
from tvm_tile.schedules.common.views import View, equal
from tvm_tile.schedules.common.whole_op import Results, WholeOp
from tvm_tile.tile.primitives import accumulator_dtype

from .launches import attend
from .merge import FLOATS
from .plan import USUAL_DIM, AttentionPlan
from .planner import plan_attention
from .problem import Problem
from .sizes import SCALES, Sizes

INTEGERS = ("int32", "int64")
VECTORS = ("sinks", "kv_lengths", "q_offsets", "kv_offsets", "page_table", "seed")
INPUTS = ("Q", "K", "V", "mask", *VECTORS, *SCALES)
FEW_QUERIES = (1, 8)
"""A decode step, and a speculative one."""
POSITION = ("int32",) * 4
"""The dtypes of b, h, i and j."""


class AttentionOptions(WholeOp):
    """The fields that the backward pass takes too."""

    scale: float | None = None
    causal: Literal[True, False, "top_left"] = False
    mask: View | None = reads(("bool", *FLOATS), optional=True)
    lse: View | None = writes(("float32", "float64"), optional=True)
    engine: str | None = None
    plan: Any = None
    window: tuple | None = None  # type: ignore[type-arg]
    softcap: float | None = None
    sinks: View | None = reads(FLOATS, optional=True)
    kv_lengths: View | None = reads(INTEGERS, optional=True)
    score_mod: Callable[..., Expr] | None = user_function()
    mask_mod: Callable[..., Expr] | None = user_function()
    q_offsets: View | None = reads(INTEGERS, optional=True)
    kv_offsets: View | None = reads(INTEGERS, optional=True)
    dropout: float = 0.0
    seed: View | None = reads(INTEGERS, optional=True)

    def from_arrays(self) -> Self:
        ranks = {"mask": 4, "dmask": 4, "seed": 1, "k_scale": 3, "v_scale": 3}
        return self.replace(**{name: x.with_rank(ranks[name]) for name, x in self.arrays(*ranks).items()})

    def argument_dtypes(self, name: str) -> Sequence[str]:
        score = "float64" if self["Q"].dtype == "float64" else "float32"
        return (score, *POSITION) if name == "score_mod" else POSITION


class Attention(AttentionOptions, name="tt.attention", trusted=True):
    """O = softmax(scale Q Kt) V, on arrays shaped [batch, heads, length, dim]."""

    Q: View = reads(FLOATS)
    K: View = reads((*FLOATS, *FLOAT8))
    V: View = reads((*FLOATS, *FLOAT8))
    O: View = writes(FLOATS)  # noqa: E741
    page_table: View | None = reads(INTEGERS, optional=True)
    blocks: View | None = reads("int32", optional=True, only="script")
    reuse_blocks: bool | None = option(None, only="script")
    k_scale: View | None = reads(FLOATS, optional=True)
    v_scale: View | None = reads(FLOATS, optional=True)
    empty_rows: Literal["zeros", "nan"] = "zeros"

    planner = plan_attention

    @property
    def sizes(self) -> Sizes:
        shapes = {name: op.shape_of(view) for name, view in self.arrays(*INPUTS, "O", "lse").items()}
        return Sizes(shapes, self.causal, self.window)

    @property
    def may_share_cache(self) -> bool:
        """Whether V lies as some of K's columns would, and the kernel would then read them once.

        All of a usual K is loaded twice, so that such calls never look at addresses.
        """
        k, v = self.K, self.V
        if k.dtype != v.dtype or (k.ndim, v.ndim) != (4, 4):
            return False
        depth, width = ir.constant(k.shape[3]), ir.constant(v.shape[3])
        if not (depth and width and (width < depth or width == depth > USUAL_DIM)):
            return False
        axes = zip(v.shape, k.strides, v.strides, strict=True)
        has_strides = all(equal(size, 1) or equal(of_k, of_v) for size, of_k, of_v in axes)
        return has_strides and equal(k.strides[3], 1) and all(map(equal, k.shape[:3], v.shape[:3]))

    @property
    def v_start(self) -> int | None:
        """The column of K at which V starts, if it is a view of K that is read with it."""
        if self.V.source not in {self.K.source}:
            return None
        start = ir.constant(ir.i64(self.V.offset) - ir.i64(self.K.offset)) if self.may_share_cache else None
        return start if start is not None and 0 <= start <= self.K.shape[3] - self.V.shape[3] else None

    def with_v_in_k(self, start: int) -> Self:
        return self.replace(V=self.K.part(3, start, self.V.shape[3]))

    def declared(self) -> Self:
        call = super().declared()
        return call if self.v_start is None else call.with_v_in_k(self.v_start)

    def arguments(self) -> dict[str, Any]:
        """An array call's kernel takes no V if that is a range of K's columns."""
        if (start := self.v_start) is None:
            return super().arguments()
        return super().arguments() | {"V": range(start, start + self.V.shape[3])}

    @classmethod
    def call(cls, *args: Any, **kwargs: Any) -> Expr:
        if isinstance(columns := kwargs.get("V"), range):
            kwargs["V"] = kwargs["K"][:, :, :, columns.start : columns.stop]
        return super().call(*args, **kwargs)

    def results(self) -> Results:
        rows = self.Q.shape[:3]
        return {"O": ((*rows, *self.V.shape[-1:]), self.Q.dtype), "lse": (rows, "float32")}

    def position_extents(self) -> Sequence[Expr]:
        return self.sizes.extents

    def rules(self) -> list[op.Rule]:
        sizes = self.sizes
        if self.blocks is None:
            return sizes.rules()
        if self.plan is None:
            raise ValueError("blocks needs a plan, since a block map serves one size of tile")
        shape, wanted = op.shape_of(self.blocks), sizes.map_shape(self.plan, self.mask_mod)
        message = f"tt.attention: blocks must have the shape {op.show(wanted)}, not {op.show(shape)}"
        return [*sizes.rules(), (op.equal(shape, wanted), message)]

    def check_options(self) -> None:
        q, k, v = (self[name].dtype for name in "QKV")
        if k != v or k not in (q, *FLOAT8):
            raise TypeError(f"Q, K and V must have one dtype, or K and V one float8, not {q}, {k}, {v}")
        if self.arrays(*SCALES) and k not in FLOAT8:
            raise TypeError(f"k_scale and v_scale are for a float8 K and V, not {k}")
        if self.softcap is not None and not 2.0**-64 <= self.softcap <= 2.0**64:
            raise ValueError(
                f"softcap must be a positive, finite number, or None for no cap, not {self.softcap}"
            )
        if self.scale is not None and not math.isfinite(self.scale):
            raise ValueError(f"scale must be finite, not {self.scale}")
        if self.mask_mod is not None and _dtype(self.mask_mod) != "bool":
            raise TypeError(f"mask_mod must be a function that returns a bool, not {_dtype(self.mask_mod)}")
        if self.score_mod is not None and _dtype(self.score_mod) == "bool":
            raise TypeError(
                "score_mod must be a function that returns a score, not a bool: is it a mask_mod?"
            )
        if not 0 <= self.dropout <= 1:
            raise ValueError(f"dropout must be a probability from 0 to 1, not {self.dropout}")
        if self.dropout and self.seed is None:
            raise ValueError("dropout needs a seed, which the backward pass must be given too")

    def check(self) -> None:
        self.check_options()
        if self.reuse_blocks and self.blocks is None:
            raise ValueError("reuse_blocks needs blocks")
        used = {view.source for view in self.arrays(*INPUTS).values()}
        used.update(user_functions.arrays_in(self.score_mod), user_functions.arrays_in(self.mask_mod))
        for name, view in self.arrays("O", "lse", "blocks").items():
            if view.source in used:
                raise ValueError(f"{name} must not be the same buffer as an input")

    def canonical(self) -> Self:
        """A mask that repeats one entry for all keys has one column."""
        if self.mask is None or not self.mask.ndim or not equal(self.mask.shape[-1], self.sizes.keys):
            return self
        return self.replace(mask=self.mask.without_repeats(slice(-1, None)))

    def problem(self) -> dict[str, Any]:
        mask_dtype = None if self.mask is None else self.mask.dtype
        problem = self.sizes.problem(self.score_mod, self.mask_mod, mask_dtype)
        if self.dropout:  # Its hashes take registers, as lookups do.
            problem |= {"indexed": True, "looks_up": True, "plain": False}
        cache = {"shared": self.v_start is not None, "float8": self.K.dtype in FLOAT8}
        return {"dtype": self.Q.dtype, **problem, "capped": self.softcap is not None, **cache}

    def specialised(self, plan: AttentionPlan) -> Self:
        # Packed heads go by TMA if the kernel knows how many there are.
        is_interleaved = plan.engine == "wgmma" and plan.packed and self.sizes.group in INTERLEAVED
        heads = [-3] if is_interleaved and self.Q.strides[1] > 0 else []
        page = [] if self.page_table is None else [-2]
        mask = self.mask
        if plan.engine == "cpu" and mask is not None and mask.ndim == 4:
            # Queries can lie along the vectors if the kernel knows that they share their entries.
            shared = mask.without_repeats(slice(-2, -1))
            mask = shared.fixed(-2) if shared.shape[-2] == 1 else mask
        return self.replace(
            mask=mask,
            Q=self.Q.fixed(*heads, -1),
            K=self.K.fixed(*heads, *page, -1),
            V=self.V.fixed(*heads, *page, -1),
            O=self.O.fixed(*heads, -1),
            **{name: view.unaligned() for name, view in self.arrays("lse", "blocks", *VECTORS).items()},
            **{name: _with_fixed_ones(view).unaligned() for name, view in self.arrays(*SCALES).items()},
        )

    def dispatch(self, target: Any) -> None:
        sizes, describe = self.sizes, partial(self.describe, target=target)
        queries = sizes.mean(sizes.queries, "q_offsets")
        by_rows(queries, [sizes.keys], FEW_QUERIES, lambda n: self.choose_plan(target, queries=n), describe)

    def describe(self, plan: AttentionPlan, target: Any) -> None:
        attend(self.for_kernels(), plan)

    def for_kernels(self) -> Problem:
        """Call it in a description."""
        sizes, wide = self.sizes, accumulator_dtype(self.Q.dtype)
        dim = sizes.shapes["Q"][3]
        if self.scale is not None:
            scale = float(self.scale)
        elif isinstance(dim, int):
            scale = max(dim, 1) ** -0.5
        else:
            scale = tt.scalar(tirx.rsqrt(ir.cast(wide, tirx.max(dim, 1))), "scale")
        is_idle = tirx.any(*(ir.i32(size) == 0 for size in sizes.extents))

        def function(name: str, dtype: str) -> user_functions.Function | None:
            if self[name] is None:
                return None
            count = len(self.argument_dtypes(name))
            return user_functions.read(name, self[name], dtype, is_idle, count, sizes.extents)

        functions = function("score_mod", wide), function("mask_mod", "bool")
        whole = self if self.v_start is None else self.replace(V=self.K)
        buffers = {name: view.buffer for name, view in whole.arrays(*INPUTS).items()}
        return Problem(self, sizes, scale, *functions, **buffers)


def _with_fixed_ones(scales: View) -> View:
    """The kernel must know along which axes the scales repeat."""
    scales = scales.without_repeats()
    return scales.fixed(*(axis for axis, size in enumerate(scales.shape) if size == 1))


def _dtype(value: Any) -> str:
    return type(value).__name__ if isinstance(value, int | float | str | tuple) else ir.dtype_of(value)
