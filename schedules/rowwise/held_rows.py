"""What the ops that hold a row in registers share: their views, and the choice of a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tvm_tile import ir
from tvm_tile.engines.addressing import may_be_aligned
from tvm_tile.ir import Buffer, Expr
from tvm_tile.ops import Arguments
from tvm_tile.schedules import tuned
from tvm_tile.schedules.common import operands as op
from tvm_tile.schedules.common.plans import by_length
from tvm_tile.schedules.reduce.kernel import take
from tvm_tile.schedules.reduce.op import axes_of, check_lengths
from tvm_tile.schedules.reduce.plan import SEGMENT, RowPlan, checked_plan

_LENGTHS = {False: (1024, 8192, 2**31), True: (128, 2**31)}
"""The lengths to plan for when the real one is unknown, by whether the walk is perpendicular."""


def one_axis(axis: int, region: Any) -> int:
    if not len(region.region):
        raise ValueError("X must have at least one axis")
    check_lengths(op.shape_of(region))
    return axes_of(axis, region)[0]


def as_rows(axis: int, *regions: Any) -> tuple[int, list[Buffer]]:
    """The axis, and buffers with at least one more."""
    buffers = [op.as_buffer(each) for each in regions]
    return (axis, buffers) if len(buffers[0].shape) > 1 else (1, [take(each, [None, 0]) for each in buffers])


def chunk_count(x: Buffer, axis: int, plan: RowPlan) -> Expr:
    """How many blocks share a row."""
    return op.ceildiv(ir.i32(x.shape[axis]), plan.width(axis != len(x.shape) - 1))


def with_row_plans(
    x: Buffer,
    axis: int,
    args: Arguments,
    target: Any,
    describe: Callable[[RowPlan], None],
    planner: Callable[..., RowPlan],
    *more: Any,
) -> None:
    """`describe(plan)` for the call's plan, or for one that suits x. An unknown length picks at run time."""
    length, perpendicular = ir.i64(x.shape[axis]), axis != len(x.shape) - 1
    known, given = ir.constant(length), checked_plan(RowPlan, args)

    problem = perpendicular, may_be_aligned(x), *more
    lengths = _LENGTHS[perpendicular] if known is None else [known]
    planner = planner if known is None else partial(tuned.choose, planner)
    plans = [given] if given else [planner(target, ir.dtype_of(x), args.engine, n, *problem) for n in lengths]
    most = SEGMENT if plans[-1].split else plans[-1].width(perpendicular)
    op.require(length <= most, f"the plan holds rows of {most}, and X's are longer")
    by_length(length, [(plan.width(perpendicular), partial(describe, plan)) for plan in dict.fromkeys(plans)])
