"""The declaration of `tt.attention_backward`."""

from collections.abc import Sequence
from typing import Any, Self

from tvm_tile.engines import Unsupported
from tvm_tile.ir import Expr
from tvm_tile.schedules.attention.merge import FLOATS
from tvm_tile.schedules.attention.op import INPUTS, VECTORS, Attention, AttentionOptions
from tvm_tile.schedules.attention.plan import USUAL_DIM
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.fields import reads, writes
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results

from .launches import attend_backward
from .plan import AttentionBackwardPlan, plan_attention_backward

_GRADIENTS = {"dQ": "Q", "dK": "K", "dV": "V", "dmask": "mask", "dsinks": "sinks"}
_HEADS = ("dO", "Q", "K", "V", "O", "dQ", "dK", "dV")


class AttentionBackward(AttentionOptions, name="tt.attention_backward", trusted=True):
    """dQ, dK and dV, from the gradient dO of an attention's output O, its LSE and its options."""

    dO: View = reads(FLOATS, array_name="dout")
    Q: View = reads(FLOATS)
    K: View = reads(FLOATS)
    V: View = reads(FLOATS)
    O: View = reads(FLOATS, array_name="out")  # noqa: E741
    lse: View = reads(("float32", "float64"))
    dQ: View = writes(FLOATS)
    dK: View = writes(FLOATS)
    dV: View = writes(FLOATS)
    dlse: View | None = reads(("float32", "float64"), optional=True)
    dmask: View | None = writes(FLOATS, optional=True)
    dsinks: View | None = writes(FLOATS, optional=True)
    deterministic: bool = False

    planner = plan_attention_backward

    @property
    def forward(self) -> Attention:
        """The call that this is the backward pass of."""
        shared = ["Q", "K", "V", "O", *AttentionOptions.fields.keys() - {"plan"}]
        return Attention(**{name: self[name] for name in shared})

    def results(self) -> Results:
        given = {name: self[of] for name, of in _GRADIENTS.items() if self[of] is not None}
        return {name: (view.shape, view.dtype) for name, view in given.items()}

    def position_extents(self) -> Sequence[Expr]:
        return self.forward.position_extents()

    def rules(self) -> list[op.Rule]:
        rules = self.forward.rules()
        for name, of in (_GRADIENTS | {"dO": "O", "dlse": "lse"}).items():
            if self[name] is None:
                continue
            if self[of] is None or self[of].dtype == "bool":
                raise ValueError(f"{name} is the gradient of {of}, which must then be an array of floats")
            shape, wanted = op.shape_of(self[name]), op.shape_of(self[of])
            message = f"{name} must have the shape of {of}, {op.show(wanted)}, not {op.show(shape)}"
            rules.append((op.equal(shape, wanted), f"{self.name}: {message}"))
        return rules

    def check(self) -> None:
        self.forward.check_options()
        if self.dO.dtype != self.Q.dtype:
            raise TypeError(f"dO must have the dtype of Q, {self.Q.dtype}, not {self.dO.dtype}")
        if self.deterministic and self.plan is not None and not self.plan.fill:
            raise ValueError("a plan with a fill of 0 adds to dQ atomically, so it cannot be deterministic")
        used = {view.source for view in self.arrays(*INPUTS, "dO", "O", "lse", "dlse").values()}
        used.update(user_functions.arrays_in(self.score_mod), user_functions.arrays_in(self.mask_mod))
        for name, view in self.arrays(*_GRADIENTS).items():
            if view.source in used:
                raise ValueError(f"{name} must not be the same buffer as an input or another gradient")
            used.add(view.source)

    def problem(self) -> dict[str, Any]:
        problem = self.forward.problem()
        is_plain = self.score_mod is None and not any(problem[x] for x in ("ragged", "indexed", "capped"))
        shared = "dtype", "dims", "kv_heads", "queries", "keys", "span", "group", "causal"
        own = {"plain": is_plain, "deterministic": self.deterministic}
        return {name: problem[name] for name in (*shared, "ragged", "indexed")} | own

    def specialised(self, plan: AttentionBackwardPlan) -> Self:
        vectors = self.arrays("lse", "dlse", "dsinks", "mask", "dmask", *VECTORS)
        return self.replace(
            **{name: self[name].fixed(-1) for name in _HEADS},
            **{name: view.unaligned() for name, view in vectors.items()},
        )

    def describe(self, plan: AttentionBackwardPlan, target: Any) -> None:
        if plan.engine != "cpu" and (dim := max(self.forward.sizes.dims)) > USUAL_DIM:
            raise Unsupported(f"on a GPU, the backward pass takes head dims up to {USUAL_DIM}, not {dim}")
        attend_backward(self, self.forward.for_kernels(), plan)
