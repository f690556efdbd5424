"""`T.tt.reduce`: any reduction, along any axes."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.engines.addressing import may_be_aligned
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import Arguments, OpDef, call
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common import user_functions
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import ENGINE, MANY, by_length
from tvm_tile.tile.reduce_range import strides_of

from . import custom
from .custom import Traced
from .kernel import Fold, Index, count_parts, take, without
from .plan import ReducePlan, blocks_to_fill, checked_plan, plan_reduce
from .reductions import DTYPES, REDUCTIONS, Reduction, State, named, result_dtype

Epilogue = Callable[[Expr, Index], Expr]
_LENGTHS = (2048, 2**24)
"""The lengths to plan for when the real one is unknown."""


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
    if plan is None:
        *others, across = without(shape, axis)
        sizes = size_or(prod(others), 1), size_or(shape[axis], length), size_or(across, MANY)
        plan = tuned.choose(
            plan_reduce, target, dtype, engine, *sizes, axis != len(shape) - 1, may_be_aligned(x)
        )
        if ir.constant(prod(others) * across) is None:
            # There may turn out to be few results.
            alone = plan_reduce(target, dtype, engine, 1, sizes[1], 1, False)
            plan = plan._replace(fill=blocks_to_fill(target) if alone.cluster > 1 else alone.fill)
    element = reduction.widen(dtype)

    def fold(flat: Callable[[Expr, Index], Expr]) -> Fold:
        def step(state: State, elements: State, coordinate: Expr, index: Index) -> State:
            more = [flat(coordinate, index)] if reduction.needs_coordinates else []
            return list(reduction.step(state, elements[0], *more))

        neutral = None if reduction.neutral is None else [reduction.neutral(dtype)]
        return Fold(reduction.identity(element), step, reduction.merge, [element], neutral)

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


def axes_of(axis: int | tuple[int, ...] | None, region: Any) -> list[int]:
    """An `axis` option as a list of X's axes."""
    shape = op.shape_of(region)
    given = range(len(shape)) if axis is None else [axis] if isinstance(axis, int) else axis
    for each in given:
        if not -len(shape) <= each < len(shape):
            raise ValueError(f"axis {each} is out of range for X of shape {op.show(shape)}")
    if len({each % len(shape) for each in given}) < len(given):
        raise ValueError(f"axis {axis} names an axis twice")
    return [each % len(shape) for each in given]


def check_lengths(shape: Sequence[Expr]) -> None:
    if any(size_or(extent, 0) >= 2**31 for extent in shape):
        raise ValueError(f"only an axis that tt.reduce removes may have 2**31 elements: {op.show(shape)}")


def _rules(args: Arguments) -> list[op.Rule]:
    axes, y = axes_of(args.axis, args.X), op.shape_of(args.Y)
    lengths = [span.extent for span in args.X.region]
    x = [1 if n in axes else extent for n, extent in enumerate(op.shape_of(args.X))]
    check_lengths(x)
    check_lengths(y)
    keepdims = len(y) == len(x) if args.keepdims is None else args.keepdims
    kept = x if keepdims else without(x, *axes)
    rules = [(op.equal(kept, y), f"tt.reduce: Y must have the shape {op.show(kept)}, not {op.show(y)}")]
    reduction = REDUCTIONS[args.op] if isinstance(args.op, str) else Traced(*args.op)
    if reduction.needs_elements:
        is_filled = ir.all_of(lengths[n] > 0 for n in axes)
        rules.append((is_filled, f"tt.reduce: {reduction.name} has no result for an empty axis"))
    return rules


def check_op(given: Any) -> None:
    if not isinstance(given, Reduction) and not (isinstance(given, str) and given in REDUCTIONS):
        kind = ValueError if isinstance(given, str) else TypeError
        names = ", ".join(map(repr, REDUCTIONS))
        raise kind(f"op must be one of {names} or a tt.Reduction, not {given!r}")


def _validate(args: Arguments) -> None:
    if not (isinstance(args.op, tuple) and len(args.op) == len(Traced._fields)):
        check_op(args.op)
    op.refuse_broken(_rules(args))
    if args.along is not None and args.along not in axes_of(args.axis, args.X):
        raise ValueError(f"along must be one of the reduced axes, counted from 0, not {args.along}")
    x, y = op.dtype_of(args.X), op.dtype_of(args.Y)
    usual = result_dtype(args.op, x) if isinstance(args.op, str) else Traced(*args.op).result_dtype
    if args.op in ("argmax", "argmin") and y not in ("int32", "int64"):
        raise TypeError(f"Y must be int32 or int64 for {args.op}, not {y}")
    if "float" in usual and "float" not in y:
        raise TypeError(f"Y must be of a float type, as the result is {usual}, not {y}")
    if args.X.source.same_as(args.Y.source):
        raise ValueError("Y must not be the same buffer as X")


def _describe(args: Arguments, target: Any) -> None:
    for rule in _rules(args):
        op.require(*rule)
    x, y, axes = op.as_buffer(args.X), op.as_buffer(args.Y), axes_of(args.axis, args.X)
    rank, plan = len(x.shape), checked_plan(ReducePlan, args)
    along = max(axes, default=rank) if args.along is None else args.along
    kept = without(range(len(y.shape)), *axes) if len(y.shape) == rank else list(range(len(y.shape)))
    # The walk needs an axis to follow, and one for the results.
    x, y = take(x, [*[None] * (not kept), *range(rank), *[None] * (not axes)]), take(y, kept or [None])
    axes, along = [n + (not kept) for n in axes or [rank]], along + (not kept)
    if isinstance(args.op, str):
        is_short = len(axes) == 1 and size_or(x.shape[along], 0) < 2**31 and not (plan and plan.segment)
        reduction = named(args.op, ir.dtype_of(x), "int32" if is_short else "int64")
    else:
        reduction = custom.read(Traced(*args.op))
    describe = partial(reduce_axis, x, y, reduction, along, target, plan, args.engine, axes=axes)
    lengths = _LENGTHS if plan is None and ir.constant(x.shape[along]) is None else _LENGTHS[:1]
    by_length(ir.i64(x.shape[along]), [(each, partial(describe, length=each)) for each in lengths])


def call_reduce(X: Any, Y: Any, op: Any, *args: Any, **kwargs: Any) -> Expr:
    """`T.tt.reduce`. `op` is a name or a Reduction, which is traced for X's dtype."""
    if isinstance(op, Reduction):
        op = custom.trace(op, ir.dtype_of(X if tirx.is_buffer_var(X) else X.source))
    return call(REDUCE, X, Y, op.value if isinstance(op, user_functions.Template) else op, *args, **kwargs)


REDUCE = (
    OpDef("tt.reduce", "Y is X reduced along some axes. Y lacks those axes, or has them with length 1.")
    .arg("X", "region", dtype=DTYPES)
    .arg("Y", "region", dtype=DTYPES)
    .arg("op", "any")
    .option("axis", int | tuple[int, ...] | None, default=None)
    .option("keepdims", bool | None, default=None)
    .option("engine", ENGINE, default=None)
    .option("plan", tuple | None, default=None)
    .option("along", int | None, default=None)
    .validate(_validate)
    .front_end(call_reduce)
    .set_attr(tt.DESCRIBE, _describe)
    .set_attr(tt.TRUSTED, True)
    .op()
)
