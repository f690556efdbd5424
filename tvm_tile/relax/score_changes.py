"""What a graph does to attention's scores before their softmax, as the options of the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common.views import View, equal
from tvm_tile.schedules.rowwise.normalise import FLOATS

from .attention_operands import is_causal_mask
from .dataflow import RESHAPES, Graph
from .tensors import dtype_of, is_known, is_same_shape, shape_of

_MOST_CHANGES = 12
"""The most ops between the first product and the softmax."""
_POSITIONS = {"add": (0, 1), "multiply": (0, 1), "divide": (0,), "tanh": (0,), "where": (1, 2)}
"""The ops that may change the scores, and which of their arguments those may be."""
_ARITHMETIC: dict[str | None, Any] = {"add": tirx.Add, "multiply": tirx.Mul, "divide": tirx.Div}


class Change(NamedTuple):
    """An op on the scores: its result, and which of its arguments they are."""

    result: Expr
    position: int


def keeps_rows(graph: Graph, var: Expr) -> bool:
    """Whether `var` is only a cast of floats, or a reshape that leaves the last axis."""
    name = graph.op_of(var)
    if name not in ("astype", *RESHAPES) or not is_known(graph.values[var].args[0]):
        return False
    x = graph.values[var].args[0]
    if name == "astype":
        return dtype_of(x) in FLOATS and dtype_of(var) in FLOATS
    return min(x.ty.ndim, var.ty.ndim) > 0 and equal(shape_of(x)[-1], shape_of(var)[-1])


def path_from_product(
    graph: Graph, scores: Expr, most: int = _MOST_CHANGES
) -> tuple[Expr, list[Change]] | None:
    """The product from which the scores come, and the changes to it, in order."""
    name = graph.op_of(scores)
    if name is None or most < 0 or not is_known(scores) or graph.escapes(scores):
        return None
    args = graph.values[scores].args
    if name == "matmul":
        return (scores, []) if all(map(is_known, args)) else None
    positions = []
    if keeps_rows(graph, scores):
        positions = [0]
    elif name in _POSITIONS and all(map(is_known, args)):
        positions = [n for n in _POSITIONS[name] if is_same_shape(shape_of(args[n]), shape_of(scores))]
    for position in positions:
        if path := path_from_product(graph, args[position], most - 1):
            first, changes = path
            return first, [*changes, Change(scores, position)]
    return None


Step = Callable[[Expr, Callable[[str], Expr]], Expr]
"""A new score, from the old one and a function that reads the named array at its position."""


@dataclass
class Scores:
    """The changes to the scores, as attention's options. What no other option can say goes into score_mod."""

    graph: Graph
    shape: Sequence[Expr]
    scale: float
    softcap: float | None = None
    steps: list[Step] = field(default_factory=list)
    views: dict[str, View] = field(default_factory=dict)
    last_added: str | None = None
    """The array that the last step adds, if that is all it does."""
    is_in_tanh: bool = False

    def take(self, change: Change) -> bool:
        """Apply one more change. False if the kernel cannot."""
        graph, var = self.graph, change.result
        name, scaling = graph.op_of(var), graph.scaling(var)
        if keeps_rows(graph, var):
            return True
        if self.is_in_tanh and not self.steps and scaling is not None and scaling[1] > 0:
            self.softcap, self.scale, self.is_in_tanh = scaling[1], self.scale * scaling[1], False
            return True
        is_plain = not self.steps and self.softcap is None and not self.is_in_tanh
        if is_plain and scaling is not None:
            self.scale *= scaling[1]
            return True
        if name == "tanh":
            self.is_in_tanh = is_plain
            return is_plain
        self._end_tanh()
        args = [
            self._operand(x, var) if n != change.position else None
            for n, x in enumerate(graph.values[var].args)
        ]
        if args.count(None) > 1:
            return False
        dtype = dtype_of(var)

        def step(score: Expr, read: Callable[[str], Expr]) -> Expr:
            values = [score if each is None else read(each) for each in args]
            if name == "where":
                return tirx.Select(
                    ir.cast("bool", values[0]), *(ir.cast(ir.dtype_of(score), x) for x in values[1:])
                )
            a, b = (ir.cast(ir.dtype_of(score), each) for each in values)
            new = _ARITHMETIC[name](a, b)
            # In float16 a mask of the lowest number swallows the scores, as it would not in float32.
            return ir.cast(ir.dtype_of(score), ir.cast(dtype, new)) if dtype == "float16" else new

        self.steps.append(step)
        self.last_added = next(filter(None, args)) if name == "add" and dtype != "float16" else None
        return True

    def _end_tanh(self) -> None:
        if self.is_in_tanh:
            self.softcap, self.is_in_tanh = 1.0, False

    def _operand(self, tensor: Expr, result: Expr) -> str | None:
        """The name of a new view that holds what `tensor` has for each score."""
        view = self.graph.view(tensor)
        if not view.broadcasts_to(shape_of(result)):
            return None
        stretched = view.broadcast_to(shape_of(result)).reshape(self.shape)
        if stretched is None:
            return None
        name = f"operand{len(self.views)}"
        self.views[name] = stretched.without_repeats()
        return name

    def options(self) -> dict[str, Any]:
        """Call it once, after the last change."""
        self._end_tanh()
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        if self.last_added is not None:
            self.steps.pop()
            mask = self.views.pop(self.last_added)
            if not self.steps and is_causal_mask(mask, *self.shape[2:]):
                options["causal"] = True
            else:
                self.views["mask"] = mask
        return options

    def function(self, arrays: dict[str, Buffer]) -> Callable[..., Expr] | None:
        def score_mod(score: Expr, *position: Expr) -> Expr:
            def read(name: str) -> Expr:
                axes = zip(self.views[name].shape, position, strict=True)
                return arrays[name][tuple(0 if equal(size, 1) else index for size, index in axes)]

            for step in self.steps:
                score = step(score, read)
            return score

        return score_mod if self.steps else None
