"""The declaration of `tt.merge_attention`."""

from collections.abc import Callable
from typing import Any, Self

from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.fields import reads, writes
from tvm_tile.schedules.common.views import View
from tvm_tile.schedules.common.whole_op import Results, WholeOp

from .merge import FLOATS, merge_parts
from .plan import MAX_DIMS, dim_rule

Parts = View | tuple[View, ...]
"""One array with a leading axis of parts, or an array for each part."""


def _listed(parts: Parts) -> tuple[View, ...]:
    return (parts,) if isinstance(parts, View) else parts


def _changed(parts: Parts, change: Callable[[View], Any]) -> Any:
    return change(parts) if isinstance(parts, View) else tuple(map(change, parts))


class MergeAttention(WholeOp, name="tt.merge_attention", trusted=True):
    """O = attention over all keys, from its outputs and LSEs over parts of them."""

    outputs: Parts = reads(FLOATS, is_list=True)
    lses: Parts = reads(FLOATS, is_list=True)
    O: View = writes(FLOATS)  # noqa: E741
    lse: View | None = writes(("float32", "float64"), optional=True)

    def results(self) -> Results:
        first = _listed(self.outputs)[0]
        shape = first.shape[1:] if isinstance(self.outputs, View) else first.shape
        return {"O": (shape, first.dtype), "lse": (shape[:3], "float32")}

    def rules(self) -> list[op.Rule]:
        outputs, lses = ([op.shape_of(each) for each in _listed(x)] for x in (self.outputs, self.lses))
        is_stacked, out = isinstance(self.outputs, View), op.shape_of(self.O)
        if is_stacked != isinstance(self.lses, View) or len(outputs) != len(lses) or not outputs:
            raise ValueError(
                "outputs and lses must be two stacked arrays, or two lists of one length above 0"
            )
        if len(out) != 4:
            raise ValueError(f"a part must be [batch, heads, length, dim], not of shape {op.show(out)}")
        parts = outputs[0][:1] if is_stacked else []
        shapes = [("outputs", each, [*parts, *out]) for each in outputs]
        shapes += [("lses", each, [*parts, *out[:3]]) for each in lses]
        if self.lse is not None:
            shapes.append(("lse", op.shape_of(self.lse), out[:3]))
        rules = [
            (op.equal(shape, wanted), f"{name} must have the shape {op.show(wanted)}, not {op.show(shape)}")
            for name, shape, wanted in shapes
        ]
        rules.append(dim_rule("O", out[3], MAX_DIMS[1]))
        return [(condition, f"{self.name}: {message}") for condition, message in rules]

    def check(self) -> None:
        dtypes = sorted({each.dtype for each in _listed(self.outputs)})
        if len(dtypes) > 1:
            raise TypeError(f"outputs must have one dtype, not {', '.join(dtypes)}")
        read = {each.source for each in (*_listed(self.outputs), *_listed(self.lses))}
        for name, view in self.arrays("O", "lse").items():
            if view.source in read:
                raise ValueError(f"{name} must not be the same buffer as an input")

    def specialised(self, plan: None) -> Self:
        return self.replace(
            outputs=_changed(self.outputs, lambda view: view.fixed(-1)),
            lses=_changed(self.lses, View.unaligned),
            O=self.O.fixed(-1),
            lse=None if self.lse is None else self.lse.unaligned(),
        )

    def describe(self, plan: None, target: Any) -> None:
        outputs, lses = (_changed(parts, lambda view: view.buffer) for parts in (self.outputs, self.lses))
        merge_parts(outputs, lses, self.O.buffer, None if self.lse is None else self.lse.buffer, self.engine)
