"""Reduce a buffer along any axes, in as many kernels as that takes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import MANY
from tvm_tile.schedules.common.views import View, product
from tvm_tile.tile.reduce_range import strides_of

from .kernel import Fold, Index, count_parts, without
from .plan import ReducePlan, blocks_to_fill, plan_reduce
from .reductions import Joinable, Reduction, State

Epilogue = Callable[[Expr, Index], Expr]


def walk_problem(x: View, axis: int, length: int = MANY) -> dict[str, Any]:
    """The arguments of `plan_reduce` for a walk along `axis`. `length` stands for an unknown length."""
    *others, across = without(x.shape, axis)
    return {
        "dtype": x.dtype,
        "outer": size_or(product(others), 1),
        "length": size_or(x.shape[axis], length),
        "across": size_or(across, MANY),
        "perpendicular": axis != x.ndim - 1,
        "aligned": x.is_aligned,
    }


def _choose_plan(x: View, axis: int, target: Any, engine: str | None, length: int) -> ReducePlan:
    problem = walk_problem(x, axis, length)
    plan = tuned.choose(plan_reduce, target, engine=engine, **problem)
    if ir.constant(product(without(x.shape, axis))) is not None:
        return plan
    # There may turn out to be few results.
    alone = plan_reduce(target, x.dtype, engine, 1, problem["length"], 1, False)
    return plan._replace(fill=blocks_to_fill(target) if alone.cluster > 1 else alone.fill)


def reduce_axis(
    x: Buffer,
    y: Buffer,
    reduction: Reduction,
    axis: int,
    target: Any,
    plan: ReducePlan | None = None,
    engine: str | None = None,
    length: int = 4096,
    epilogue: Epilogue = lambda value, index: value,
    axes: Sequence[int] | None = None,
) -> None:
    """`y` is `x` reduced along `axis`. y has one axis or more. `length` stands for an unknown length.

    `epilogue(value, index)` is what to store at `y[index]`. `axes` lists all the reduced axes if there are
    more, in the order in which coordinates count them.
    """
    dtype, shape, axes = ir.dtype_of(x), [ir.i64(extent) for extent in x.shape], list(axes or [axis])
    plan = plan or _choose_plan(View.of(x), axis, target, engine, length)
    element = reduction.widen(dtype)

    def fold(flat: Callable[[Expr, Index], Expr]) -> Fold:
        def step(state: State, elements: State, coordinate: Expr, index: Index) -> State:
            more = [flat(coordinate, index)] if reduction.needs_coordinates else []
            return list(reduction.step(state, elements[0], *more))

        neutral = None if reduction.neutral is None else [reduction.neutral(dtype)]
        join = reduction.join if isinstance(reduction, Joinable) else None
        return Fold(reduction.identity(element), step, reduction.merge, [element], neutral, join)

    def flat(coordinate: Expr, index: Index) -> Expr:
        position = [*index[:axis], coordinate, *index[axis:]]
        total = position[axes[0]]
        for n in axes[1:]:
            total = ir.i64(total) * shape[n] + ir.i64(position[n])
        return total

    def store(state: State, index: Index) -> State:
        return [epilogue(reduction.finish(state, prod(shape[n] for n in axes)), index)]

    has_more = len(axes) > 1 or plan.segment > 0
    if not (plan.fill or has_more):
        fold(flat).walk([x], [y], axis, plan, store)
        return

    # The other reduced axes, the segments and the parts all become the first axis of the partial states.
    rest = without(range(len(shape)), axis)
    order = sorted(rest, key=lambda n: n not in axes)
    pieces = _segments(x, axis, plan.segment) if plan.segment else []
    parts = count_parts(pieces[0], axis + 1, plan) if pieces else count_parts(x, axis, plan)
    whole = [ir.i64(pieces[0].shape[0]) + 1] if pieces else []
    sizes_ = [*whole, ir.i64(parts), *(shape[n] for n in order)]
    kept = list(y.shape)
    workspaces = fold(flat).workspaces("partial", [prod(sizes_[: -len(kept)]), *kept])
    strides = [prod(sizes_[n + 1 :], start=ir.i64(1)) for n in range(len(sizes_))]
    wanted = [len(whole), *range(len(whole)), *(len(whole) + 1 + order.index(n) for n in rest)]

    def states(offset: Expr, leading: Sequence[Expr]) -> list[Buffer]:
        extents = [[*leading, *sizes_[len(whole) :]][n] for n in wanted]
        return [op.view(each, extents, [strides[n] for n in wanted], offset) for each in workspaces]

    if not pieces:
        fold(flat).walk([x], states(0, []) if has_more else workspaces, axis, plan, parts=parts)
    for piece, first in zip(pieces, (ir.i64(0), *(each - 1 for each in whole)), strict=False):

        def in_piece(coordinate: Expr, index: Index, first: Expr = first) -> Expr:
            return flat((first + ir.i64(index[0])) * plan.segment + ir.i64(coordinate), index[1:])

        fold(in_piece).walk(
            [piece], states(first * strides[0], [piece.shape[0]]), axis + 1, plan, parts=parts
        )
    fold(flat).merge_parts(workspaces, [y], plan.engine, store, is_long=len(axes) > 1)


def _segments(x: Buffer, axis: int, segment: int) -> list[Buffer]:
    """Views of the whole segments of `axis` and of what is left. A new first axis counts the segments."""
    shape, strides = [ir.i64(extent) for extent in x.shape], strides_of(x)
    count, distance = shape[axis] // segment, strides[axis] * segment
    return [
        op.view(x, [number, *shape[:axis], length, *shape[axis + 1 :]], [distance, *strides], offset)
        for number, length, offset in ((count, segment, 0), (1, shape[axis] % segment, count * distance))
    ]
