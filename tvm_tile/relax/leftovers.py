"""The ops that no whole op takes. Neighbours are fused, and each group becomes a `T.tt.compute` kernel.

TVM alone would run each as a serial loop on the CPU, and copy every permutation and slice.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.views import equal
from tvm_tile.schedules.compute.formula import Formula
from tvm_tile.schedules.compute.op import call_compute
from tvm_tile.tensorizer.fusion import fuse

from .dataflow import RESHAPES, Graph, op_name
from .kernel_call import Kernel
from .legalised import GATHERS, Legalised, legalise, operands_of, placeholder, signature_of
from .tensors import count_of, dense, is_known

FEW = 64
"""An op whose tensors have at most this many elements gains nothing from a kernel of ours."""
_LIBRARY_OPS = ("cumsum", "cumprod", "sort", "argsort", "topk", "multinomial_from_uniform")
"""TVM's pipelines have better code for these than its legaliser."""
_AT_ANY_SIZE = (*GATHERS, "full")
"""TVM's would not check their indices, or may not build."""


class Leftovers:
    """It works out each distinct op and group once, since a model repeats them in every layer."""

    def __init__(self, builder: Any, precision: str) -> None:
        self._builder, self._precision = builder, precision
        self._ops: dict[Any, Legalised | None] = {}
        self._formulas: dict[Any, tuple[list[Buffer], list[Formula]]] = {}

    def calls(self, graph: Graph) -> dict[Expr, Expr]:
        groups, copies = self._groups(graph)
        kernels = [*(self._fused(graph, each) for each in groups), *(_copy(graph, each) for each in copies)]
        return {each.result: each.call(self._builder) for each in kernels}

    def _groups(self, graph: Graph) -> tuple[list[dict[Expr, Legalised]], list[Expr]]:
        """Each group's ops, its result's last, and the views that something needs in memory."""
        groups: dict[Expr, dict[Expr, Legalised]] = {}
        copies = []
        readers: dict[Expr, set[Expr | None]] = defaultdict(set)
        """The result of each group that reads a tensor, or None for a reader that needs it in memory."""
        for var, value in reversed(graph.values.items()):
            own = readers[var] | {None} if graph.escapes(var) else readers[var]
            if not own:
                continue
            if _needs_copy(graph, var):
                copies.append(var)
                readers[graph.view(var).source].add(None)
            elif (legalised := self._legalised(var, value)) is not None:
                root = next(iter(own))
                if len(own) > 1 or root is None or not _can_inline(legalised, var, root):
                    root = var
                groups[root] = {var: legalised} | groups.get(root, {})
                for each in operands_of(value):
                    source = graph.view(each).source
                    readers[source].add(root if source.same_as(each) else None)
            else:
                for each in relax.analysis.free_vars(value):
                    readers[each].add(None)
        return list(groups.values()), copies

    def _legalised(self, var: Expr, value: Expr) -> Legalised | None:
        name = op_name(value)
        if name is None or name in (*RESHAPES, *_LIBRARY_OPS) or value.op.get_attr("FLegalize") is None:
            return None
        tensors = [var, *operands_of(value)]
        if not all(map(is_known, tensors)) or (_are_few(tensors) and name not in _AT_ANY_SIZE):
            return None
        # A size may be an argument, but nothing else that is known only as the function runs.
        others = [each for each in relax.analysis.free_vars(value) if not any(map(each.same_as, tensors))]
        if not all(tvm.ir.is_prim_expr(each) for each in others):
            return None
        signature = signature_of(value)
        if signature not in self._ops:
            self._ops[signature] = legalise(value)
        return self._ops[signature]

    def _fused(self, graph: Graph, group: dict[Expr, Legalised]) -> Kernel:
        operands = {var: operands_of(graph.values[var]) for var in group}
        inputs = list(dict.fromkeys(x for each in operands.values() for x in each if x not in group))
        numbers = {tensor: n for n, tensor in enumerate([*inputs, *group])}
        result = next(reversed(group))
        key = tuple((group[var], *map(numbers.get, operands[var])) for var in group)
        if key not in self._formulas:
            buffers = {tensor: placeholder(tensor) for tensor in numbers}
            assignments = [
                each
                for var, legalised in group.items()
                for each in legalised.assignments([buffers[x] for x in operands[var]], buffers[var])
            ]
            self._formulas[key] = (
                [buffers[x] for x in (*inputs, result)],
                fuse(assignments, {buffers[result]}),
            )
        placeholders, formulas = self._formulas[key]
        views = {f"x{n}": graph.view(each) for n, each in enumerate(inputs)} | {"y": dense(result)}

        def write(**arrays: Buffer) -> None:
            buffers = dict(zip(placeholders, arrays.values(), strict=True))
            for formula in formulas:
                if formula.out not in buffers:
                    buffers[formula.out] = op.workspace(
                        "workspace", formula.out.shape, ir.dtype_of(formula.out)
                    )
                ir.builder.evaluate(ir.substitute(call_compute(formula, None, self._precision), buffers))

        names = dict.fromkeys(each.name for each in group.values())
        sizes = [size for var, each in group.items() for size in (*each.sizes, *dense(var).shape)]
        return Kernel("_".join(["compute", *names]), result, views, write, [ir.i64(each) for each in sizes])


def _are_few(tensors: Sequence[Expr]) -> bool:
    counts = [count_of(each) for each in tensors]
    return all(count is not None and count <= FEW for count in counts)


def _can_inline(legalised: Legalised, var: Expr, root: Expr) -> bool:
    is_read_once = equal(dense(var).size, dense(root).size)
    return not legalised.reduces and (is_read_once or not legalised.is_costly)


def _needs_copy(graph: Graph, var: Expr) -> bool:
    """Whether it is a view that takes a copy. TVM reshapes a tensor that is in memory for nothing."""
    is_alias = isinstance(graph.values[var], ir.Var) or graph.op_of(var) in RESHAPES
    return is_known(var) and not is_alias and not graph.view(var).source.same_as(var) and not _are_few([var])


def _copy(graph: Graph, var: Expr) -> Kernel:
    def write(x: Buffer, y: Buffer) -> None:
        axes = tuple(ir.Var("axis", "int64") for _ in y.shape)
        formula = Formula(y, axes, dict(zip(axes, y.shape, strict=True)), x[axes])
        ir.builder.evaluate(call_compute(formula, None, "full"))

    return Kernel("compute_copy", var, {"x": graph.view(var), "y": dense(var)}, write)
