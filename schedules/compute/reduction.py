"""A formula whose term reads its arrays by fixed strides, as a walk of `ReduceRange`s."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.addressing import may_be_aligned
from tvm_tile.ir import Expr
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import MANY
from tvm_tile.schedules.reduce.kernel import Fold, Index, count_parts
from tvm_tile.schedules.reduce.plan import plan_reduce
from tvm_tile.schedules.reduce.reductions import State, named
from tvm_tile.tile import graph

from .elementwise import elementwise, result_groups
from .formula import Axis, Formula
from .indices import Access, Group, accesses_in, analyzer_for, length, runs
from .space import Space
from .windows import WINDOW, is_sliding, slide, stages_of, window_of


def reduce_formula(formula: Formula, target: Any) -> None:
    formula = _trimmed(formula)
    extents = formula.extents
    on_cpu = target.kind.name == "llvm"
    if on_cpu and (stages := stages_of(formula)) is not None:
        along_window, rest = _in_two(formula, *stages)
        _in_each_thread(along_window, target)
        reduce_formula(rest, target)
        return
    reads = accesses_in(formula.term, extents)
    moving = {load: access for load, access in reads.items() if ir.mentions(load, *formula.reduced)}
    walked = {load: access for load, access in moving.items() if access is not None}
    if not walked or len(walked) < len(moving) or (on_cpu and is_sliding(formula)):
        _in_each_thread(formula, target)
        return
    largest = max(walked.values(), key=lambda access: sum(access.moves([axis]) for axis in extents))
    groups = runs(largest.in_memory_order(formula.reduced), list(walked.values()))
    if len(groups) == 1:
        _walk(formula, groups[0], walked, largest, target)
    elif size_or(length(formula.reduced, extents), MANY) <= WINDOW:
        _in_each_thread(formula, target)
    else:
        longest = max(groups, key=lambda group: size_or(length(group, extents), MANY))
        for each in _in_two(formula, longest):
            reduce_formula(each, target)


def _trimmed(formula: Formula) -> Formula:
    """Without the far ends of a large window that see only padding, but for one place along each axis."""
    extents = dict(formula.extents)
    is_large = size_or(length(formula.reduced, extents), 0) > WINDOW
    if not is_large or formula.term is None or graph.op_name(formula.term) != "prim.if_then_else":
        return formula
    test, _, fill = formula.term.args
    is_extreme = formula.merge in ("max", "min") and isinstance(fill, tirx.IntImm | tirx.FloatImm)
    if not (is_extreme or (formula.merge == "sum" and ir.is_zero(fill))):
        return formula

    def is_padding_from(axis: Axis, start: int) -> bool:
        later = ir.substitute(test, {axis: axis + start})
        return bool(analyzer_for(extents).can_prove(tirx.Not(later)))

    for axis in formula.reduced:
        size = size_or(extents[axis], 0)
        first = bisect_left(range(size), True, key=partial(is_padding_from, axis))
        extents[axis] = ir.i64(min(size, max(first, 1) + 1))
    return replace(formula, extents=extents)


def _in_each_thread(formula: Formula, target: Any) -> None:
    window = window_of(formula) if target.kind.name == "llvm" else None
    if window is None:
        elementwise(formula, target)
    else:
        slide(formula, window, target)


def _in_two(formula: Formula, first: Group, order: Group = ()) -> tuple[Formula, Formula]:
    """A formula that merges the `first` axes into a workspace of the axes `order`, and one for the rest."""
    rest = tuple(axis for axis in formula.reduced if axis not in set(first))
    kept = order or (*rest, *formula.spatial)
    dtype = named(formula.merge, ir.dtype_of(formula.term), "int32").widen(ir.dtype_of(formula.term))
    parts = op.workspace("partial", [formula.extents[axis] for axis in kept], dtype)
    total = ir.Var("total", dtype)
    return (
        replace(formula, out=parts, position=kept, value=total, total=total, reduced=first),
        replace(
            formula, extents={axis: formula.extents[axis] for axis in kept}, term=parts[kept], reduced=rest
        ),
    )


def _walk(formula: Formula, along: Group, walked: dict[Expr, Access], largest: Access, target: Any) -> None:
    out, groups = result_groups(formula, largest)
    groups = groups or [()]
    perpendicular = largest.is_contiguous(groups[-1]) and not largest.is_contiguous(along)
    axis = len(groups) - 1 if perpendicular else len(groups)
    results = Space(groups, formula.extents)
    terms = Space([*groups[:axis], along, *groups[axis:]], formula.extents)

    loads = [load for n, load in enumerate(walked) if not any(ir.same(load, x) for x in list(walked)[:n])]
    inputs = [walked[load].view(terms.groups) for load in loads]
    elements = [ir.Var("element", ir.dtype_of(load)) for load in loads]

    def element_for(read: Expr) -> Expr:
        return next((var for load, var in zip(loads, elements, strict=True) if ir.same(load, read)), read)

    term = terms.function(ir.rewrite(formula.term, ir.Load, element_for))
    value = results.function(formula.value)
    reduction = named(formula.merge, ir.dtype_of(formula.term), "int32")
    dtype = reduction.widen(ir.dtype_of(formula.term))

    def step(state: State, values: Sequence[Expr], coordinate: Expr, index: Index) -> State:
        x = term(terms.clamped([*index[:axis], coordinate, *index[axis:]]))
        x = ir.substitute(x, dict(zip(elements, values, strict=True)))
        return list(reduction.step(state, ir.cast(dtype, x)))

    def epilogue(state: State, index: Index) -> State:
        return [formula.value_of(value(results.clamped(index)), reduction.finish(state, terms.shape[axis]))]

    is_bare = isinstance(formula.term, ir.Load) and reduction.neutral is not None
    neutral = [reduction.neutral(ir.dtype_of(formula.term))] if is_bare and reduction.neutral else None
    fold = Fold(reduction.identity(dtype), step, reduction.merge, [*map(ir.dtype_of, loads)], neutral)
    *outer, across = results.shape
    plan = tuned.choose(
        plan_reduce,
        target,
        dtype=ir.dtype_of(largest.buffer),
        engine=None,
        outer=size_or(prod(outer), 1),
        length=size_or(terms.shape[axis], MANY),
        across=size_or(across, MANY),
        perpendicular=perpendicular,
        aligned=all(map(may_be_aligned, inputs)),
    )
    outputs = [out.view(groups)]
    if not plan.fill:
        fold.walk(inputs, outputs, axis, plan, epilogue)
        return
    parts = count_parts(inputs[0], axis, plan)
    states = fold.workspaces("partial", [parts, *results.shape])
    fold.walk(inputs, states, axis, plan, parts=parts)
    fold.merge_parts(states, outputs, plan.engine, epilogue, is_long=False)
