"""Masked accesses of lanes that lie evenly spaced in memory, in one run or in a few, as a convolution's do.

They touch no element outside the mask, which may be empty.
"""

from typing import TYPE_CHECKING

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.cpu.tile_layout import slope
from tvm_tile.ir import Buffer, Code, Expr
from tvm_tile.tile.reduce_range import strides_of

from .operators import constant_like, lane, reduce_lanes, select
from .vectors import broadcast, lanes_of, ramp, vector_type

if TYPE_CHECKING:
    from .vectorizer import Vectorizer

WIDEST = 4
"""Lanes that lie further apart are better read one by one."""


def _with_gaps(mask: Expr, distance: int) -> Expr:
    """The mask of a run, of which every `distance`th element is a lane."""
    if distance == 1:
        return mask
    count = lanes_of(mask)
    gaps = [broadcast(tirx.const(False), count) for _ in range(1, distance)]
    return tirx.Shuffle(
        [mask, *gaps], [count if n % distance else n // distance for n in range(count * distance)]
    )


def store_spaced(flat: Buffer, start: Expr, distance: int, mask: Expr, values: Expr) -> Code:
    span = lanes_of(values) * distance
    spread = tirx.Shuffle([values for _ in range(distance)], [n // distance for n in range(span)])
    return tirx.op.masked_store(flat, spread, ramp(start, span), _with_gaps(mask, distance))


def spaced(flat: Buffer, start: Expr, distance: int, mask: Expr, count: int) -> Expr:
    """`count` elements, `distance` apart from `start` on."""
    span, mask = count * distance, _with_gaps(mask, distance)
    whole = tirx.op.masked_load(vector_type(ir.dtype_of(flat), span), flat, ramp(start, span), mask)
    return whole if distance == 1 else tirx.Shuffle([whole], [*range(0, span, distance)])


def _slope_in_runs(index: Expr, var: Expr) -> int | None:
    """How much `index` grows with `var` while no quotient changes. It is a guess, which only speed needs."""
    if (exact := slope(index, var)) is not None:
        return exact
    if isinstance(index, tirx.Cast):
        return _slope_in_runs(index.value, var)
    if isinstance(index, tirx.Div | tirx.FloorDiv):
        return 0
    if isinstance(index, tirx.Mod | tirx.FloorMod):
        return _slope_in_runs(index.a, var)
    if not isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return None
    a, b = _slope_in_runs(index.a, var), _slope_in_runs(index.b, var)
    if a is None or b is None:
        return None
    if isinstance(index, tirx.Mul):
        return a * int(index.b.value) if isinstance(index.b, tirx.IntImm) else None
    return a + b if isinstance(index, tirx.Add) else a - b


def in_runs(lanes: "Vectorizer", element: Expr, mask: Expr) -> Expr | None:
    """An element whose address has quotients, read with one load for each run. None if it has no runs."""
    if len(element.indices) > 1 or ir.constant(strides_of(element.source)[0]) != 1:
        return None
    # The address is a scalar plus a vector of int32.
    moving, origin = element.indices[0], ir.i64(0)
    if isinstance(moving, tirx.Add) and ir.dtype_of(moving) == "int64" and not lanes.varies(moving.b):
        moving, origin = moving.a, moving.b
    if isinstance(moving, tirx.Cast) and ir.dtype_of(moving) == "int64":
        moving = moving.value
    if ir.dtype_of(moving) != "int32" or ir.array_reads(moving) or slope(moving, lanes.var) is not None:
        return None
    distance = _slope_in_runs(moving, lanes.var)
    if distance is None or not 1 <= distance <= WIDEST:
        return None

    flat, count, origin = lanes.memory.array(element.source), lanes.count, lanes.let(lanes.value(origin))
    # For each lane, where its run would have the first lane.
    starts = lanes.let(lanes.vector(moving) - tirx.Ramp(ir.i32(0), ir.i32(distance), count))
    result, left = lanes.cell(ir.dtype_of(flat), count), lanes.cell("int32", count)
    none = constant_like(starts, -(2**31))

    def take(start: Expr) -> Code:
        """Read the run that has this start, and strike out its lanes."""
        inner = lanes.branch()
        start = inner.let(start)
        members = tirx.EQ(left, broadcast(start, count))
        values = spaced(flat, origin + ir.i64(start), distance, members, count)
        return inner.code, [
            ir.assign(result, select(members, values, result)),
            ir.assign(left, select(members, none, left)),
        ]

    is_unfinished = reduce_lanes("or", tirx.NE(left, none))
    lanes.code += [
        ir.assign(result, constant_like(result, 0)),
        ir.assign(left, select(mask, starts, none)),
        take(lane(starts, 0)),
        tirx.While(is_unfinished, ir.seq(take(reduce_lanes("smax", left)))),
    ]
    return result
