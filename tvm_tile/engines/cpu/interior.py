"""A second version of some steps' code, for the blocks whose windows reach past no edge."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.tree import Step
from tvm_tile.tile.primitives import INSIDE

from .memory import Memory
from .vector.vectorizer import Vectorizer, can_fault

AnyStep = TypeVar("AnyStep", bound=Step)


def round_up(count: Expr, unit: int) -> Expr:
    """`unit` is a power of two."""
    return count + (unit - 1) & -unit


def units_in(count: Expr, unit: int) -> Expr:
    """How many units cover `count`. `unit` is a power of two."""
    return count + (unit - 1) >> unit.bit_length() - 1 if unit > 1 else count


def with_interior(
    memory: Memory, steps: Sequence[AnyStep], reach: Sequence[Expr], code: Callable[[list[AnyStep]], Code]
) -> Code:
    """`code(steps)`, without their tests for edges if every window holds `reach` rows and columns."""
    lanes, conditions = Vectorizer(memory), list[Expr]()

    def without_tests(step: AnyStep) -> AnyStep:
        reaches = dict(zip(step.position, reach, strict=True))

        analyzer = ir.Analyzer()
        for var, extent in zip(step.position, step.shape, strict=True):
            analyzer.bind(var, tvm.ir.Range(extent))

        def need(index: Expr) -> Expr | None:
            if index in reaches:
                return reaches[index]
            most = analyzer.const_int_bound(index).max_value
            return ir.i32(most + 1) if most < 2**30 else None

        def drop(inside: Expr) -> Expr:
            row, rows, column, columns = inside.args
            needs, limits = [need(row), need(column)], [rows, columns]
            if (
                any(each is None for each in needs)
                or ir.mentions(limits, *step.position)
                or can_fault(limits)
            ):
                return inside
            conditions.extend(lanes.value(limit) >= least for limit, least in zip(limits, needs, strict=True))
            return tirx.const(True)

        return cast(AnyStep, step.rewritten(lambda value: ir.replace_calls(value, INSIDE, drop)))

    interior = [without_tests(step) for step in steps]
    if not conditions:
        return code(list(steps))
    return lanes.code, ir.when(ir.all_of(conditions), code(interior), code(list(steps)))
