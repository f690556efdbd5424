"""A contraction as the built-in matmul: its axes become a batch, rows, columns and a depth."""

import operator
from dataclasses import replace
from itertools import dropwhile, takewhile
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.schedules.common.devices import size_or
from tvm_tile.schedules.common.plans import MANY
from tvm_tile.schedules.matmul.epilogue import Epilogue
from tvm_tile.schedules.matmul.kernel import Implicit, Matrices
from tvm_tile.schedules.matmul.prepacked_op import Panels
from tvm_tile.schedules.matmul_plan import MatmulPlan
from tvm_tile.tile.primitives import accumulator_dtype

from .factors import Factors
from .formula import Axis, Extents, Formula, Precision
from .indices import Access, Group, access_of, length, runs
from .operands import panel_access
from .product import Consumers, plan_and_multiply
from .space import Space
from .windows import WINDOW, is_sliding, stages_of

_ENOUGH_LINES = 64
"""With so many rows or columns, further axes may as well be a batch, if that spares computing an operand."""
FEW_COLUMNS = 7
"""So few fill less than half of the CPU's vectors."""
_SHORTEST_RUN = 8
"""Of the depth. Each run is added to the sums apart, which shorter ones do not repay."""
_NEAR = 4
"""Elements this close are read about as fast as neighbours, which spares a transposition."""


def _own_axes(formula: Formula, factor: Expr, other: Expr) -> list[Axis]:
    return [axis for axis in formula.spatial if ir.mentions(factor, axis) and not ir.mentions(other, axis)]


def is_matmul(formula: Formula, factors: Factors, target: Any) -> bool:
    """False for dot products, which reuse no operand, and for few terms with one vector (depthwise)."""
    rows = _own_axes(formula, factors.left, factors.right)
    columns = _own_axes(formula, factors.right, factors.left)
    if rows and columns:
        return True
    is_batched = len(rows or columns) < len(formula.spatial)
    if is_batched and target.kind.name == "llvm" and (is_sliding(formula) or stages_of(formula) is not None):
        return False
    is_window = is_batched and size_or(length(formula.reduced, formula.extents), MANY) <= WINDOW
    return bool(rows or columns) and not is_window


def contract(
    formula: Formula,
    factors: Factors,
    target: Any,
    engine: str | None,
    precision: Precision,
    plan: MatmulPlan | None,
) -> None:
    left, right, scale = factors
    extents, out = formula.extents, access_of(formula.element, formula.extents)
    assert out is not None
    order = out.in_memory_order(formula.spatial)
    on_cpu = target.kind.name == "llvm"
    if order[-1] in set(_own_axes(formula, left, right)):
        left, right = right, left  # The result's rows are then contiguous.
    if on_cpu and _has_better_columns(formula, left, right):
        left, right, plan = right, left, None  # A given plan was for the transpose.
    a, b = access_of(left, extents), access_of(right, extents)
    rows = _lines(out.in_memory_order(_own_axes(formula, left, right)), out, a)
    columns = _lines(out.in_memory_order(_own_axes(formula, right, left)), out, b)
    if on_cpu and b is None:
        columns = _whole_vectors(columns, formula)
    panels = panel_access(right, columns, extents) if on_cpu else None
    b = panels.access if panels else b
    strided = [each for each in (a, b) if each is not None]
    passes, depth = _depth(formula, left, strided, in_runs=on_cpu)
    if panels and not panels.access.follows(depth):
        panels = b = None
    batch = runs([axis for axis in order if axis not in {*rows, *columns}], [out, *strided])

    results = Space([*batch, rows, columns], extents)
    outer = [*batch, *passes]
    outer_shape = Space(outer, extents).shape

    def leading(access: Access) -> list[Group]:
        return list(dropwhile(operator.not_, (group if access.moves(group) else () for group in outer)))

    def operand(factor: Expr, access: Access | None, down: Group, across: Group) -> Matrices | Implicit:
        if panels and access is panels.access:
            return Panels(
                access.view([*leading(access), panels.panel, down, panels.column]), False, outer_shape
            )
        space = Space([*outer, down, across], extents)
        if access is None or not (access.follows(down) and access.follows(across)):
            transposed = _lies_closer(factor, down, across, extents)
            return Implicit(space.function(factor), space.shape[-2:], ir.dtype_of(factor), transposed)
        transposed = access.is_contiguous(down) and not access.is_contiguous(across)
        stored = [across, down] if transposed else [down, across]
        return Matrices(access.view([*leading(access), *stored]), transposed, outer_shape)

    dtype = ir.dtype_of(left)
    epilogue = Epilogue(accumulator_dtype(dtype))
    if scale is not None:
        formula = replace(formula, value=ir.substitute(formula.value, {formula.total: formula.total * scale}))
    if not _is_stored_as_summed(formula, epilogue.dtype):
        epilogue = Consumers(
            epilogue.dtype, formula=formula, space=results, value=results.function(formula.value)
        )
    plan_and_multiply(
        operand(left, a, rows, depth),
        operand(right, b, depth, columns),
        Matrices(out.view(results.groups), False, outer_shape[: len(batch)]),
        outer_shape[len(batch) :],
        epilogue,
        target,
        engine,
        precision if dtype == "float32" else "full",
        plan,
    )


def _has_better_columns(formula: Formula, left: Expr, right: Expr) -> bool:
    """Whether the columns are few, and the left operand is gathered from runs that lie along its rows."""
    rows, columns = _own_axes(formula, left, right), _own_axes(formula, right, left)
    read = _first_read(left, formula.extents)
    if read is None or not columns or size_or(length(columns, formula.extents), MANY) > FEW_COLUMNS:
        return False
    is_gathered = access_of(left, formula.extents) is None or not read.follows(formula.reduced)
    return is_gathered and any(read.moves([axis]) and _is_near(read, (axis,)) for axis in rows)


def _depth(formula: Formula, left: Expr, strided: list[Access], in_runs: bool) -> tuple[list[Group], Group]:
    """The reduced axes, as those that pick a run and those of one run. Mostly there is only one run."""
    read = _first_read(left, formula.extents)
    if in_runs and read is not None and formula.reduced:
        *passes, run = runs(read.in_memory_order(formula.reduced), [read, *strided])
        # The outermost count may be unknown, since nothing is divided by it.
        known = [size_or(length(group, formula.extents), 0) for group in (*passes[1:], run)]
        if read.is_contiguous(run) and known[-1] >= _SHORTEST_RUN and min(known) > 0:
            return passes, run
    orders = [*(each.in_memory_order(formula.reduced) for each in strided), formula.reduced]
    return [], max(orders, key=lambda group: sum(each.follows(group) for each in strided))


def _lines(axes: Group, out: Access, operand: Access | None) -> Group:
    """Those of an operand's own axes that become its rows or columns. The others join the batch."""

    def size(group: Group) -> int:
        return size_or(length(group, out.extents), MANY)

    def longest(accesses: list[Access]) -> Group:
        groups = runs(axes, accesses)
        contiguous = [group for group in groups if out.is_contiguous(group) and size(group) >= 16]
        return max(contiguous or groups[::-1], key=size, default=())

    most = longest([out])
    if operand is None:
        return most
    shared = longest([out, operand])
    inner = tuple(takewhile(lambda axis: axis not in set(shared), reversed(axes)))
    # An unknown count of images may be 1, and is no reason to take their pixels one at a time.
    is_doubtful = ir.constant(length(shared, out.extents)) is None and size(inner) >= 16
    return shared if size(shared) >= _ENOUGH_LINES and not is_doubtful else most


def _whole_vectors(columns: Group, formula: Formula) -> Group:
    """Only the last axis, if it is long and fills the CPU's vectors. A padded read then needs no division."""
    size = size_or(length(columns[-1:], formula.extents), 0)
    return columns[-1:] if size >= _ENOUGH_LINES and size % 16 == 0 else columns


def _first_read(factor: Expr, extents: Extents) -> Access | None:
    loads = ir.collect(factor, ir.Load)
    return access_of(loads[0], extents) if loads else None


def _lies_closer(factor: Expr, group: Group, other: Group, extents: Extents) -> bool:
    """Whether the factor's first read has nearer neighbours along one group than along the other."""
    access = _first_read(factor, extents)
    if access is not None and group and other and access.moves(group[-1:]) and access.moves(other[-1:]):
        return access.in_memory_order([group[-1], other[-1]])[-1] is group[-1] and not _is_near(access, other)
    return _runs_along(factor, group) and not _runs_along(factor, other)


def _is_near(access: Access, group: Group) -> bool:
    return abs(size_or(access.strides[group[-1]], MANY)) <= _NEAR


def _runs_along(factor: Expr, group: Group) -> bool:
    """Whether the group's last axis moves the last index of the factor's first read."""
    loads = [load for load in ir.collect(factor, ir.Load) if len(load.indices)]
    return bool(group and loads) and ir.mentions(loads[0].indices[-1], group[-1])


def _is_stored_as_summed(formula: Formula, sum_dtype: str) -> bool:
    """Whether the value is the total, with no more than the cast that a store makes."""
    value = formula.value
    if isinstance(value, tirx.Cast) and ir.dtype_of(value.value) == sum_dtype:
        value = value.value
    return bool(value.same_as(formula.total))
