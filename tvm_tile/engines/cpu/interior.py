"""A second version of some steps' code, for the blocks whose windows reach past no edge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import MapStep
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


@dataclass
class Interior(Generic[AnyStep]):
    """Steps without their tests for edges, and where those tests would all pass."""

    steps: list[AnyStep]
    code: list[Code]
    """Computes the two below."""
    conditions: list[Expr]
    limits: list[Expr]
    """Where the windows end along an axis whose reach was left open."""


def interior_of(memory: Memory, steps: Sequence[AnyStep], reach: Sequence[Expr | None]) -> Interior[AnyStep]:
    """For the first `reach` rows and columns."""
    lanes = Vectorizer(memory)
    interior = Interior[AnyStep]([], lanes.code, [], [])

    def without_tests(step: AnyStep) -> AnyStep:
        reaches = dict(zip(step.position, reach, strict=True))
        analyzer = ir.Analyzer()
        for var, extent in zip(step.position, step.shape, strict=True):
            analyzer.bind(var, tvm.ir.Range(extent))

        def drop(inside: Expr) -> Expr:
            row, rows, column, columns = inside.args
            if ir.mentions([rows, columns], *step.position) or can_fault([rows, columns]):
                return inside
            needs = dict(reaches)
            for index in (row, column):
                if index not in needs:
                    most = analyzer.const_int_bound(index).max_value
                    if most >= 2**30:
                        return inside
                    needs[index] = ir.i32(most + 1)
            for index, limit in ((row, rows), (column, columns)):
                if needs[index] is None:
                    interior.limits.append(lanes.value(limit))
                else:
                    interior.conditions.append(lanes.value(limit) >= needs[index])
            return tirx.const(True)

        def drop_comparison(less: Expr) -> Expr:
            """A kernel's own `j < count` is an edge too."""
            is_open = any(less.a.same_as(var) and most is None for var, most in reaches.items())
            tiles = [load for load in ir.collect(less.b, ir.Load) if memory.tile_name(load.source)]
            is_fixed = not (tiles or can_fault(less.b)) and not ir.mentions(less.b, *step.position)
            if not (is_open and is_fixed and isinstance(step, MapStep)):
                return less
            interior.limits.append(lanes.value(less.b))
            return tirx.const(True)

        def change(value: Expr) -> Expr:
            return ir.rewrite(ir.replace_calls(value, INSIDE, drop), tirx.LT, drop_comparison)

        return cast(AnyStep, step.rewritten(change))

    interior.steps = [without_tests(step) for step in steps]
    return interior


def with_interior(
    memory: Memory, steps: Sequence[AnyStep], reach: Sequence[Expr], code: Callable[[list[AnyStep]], Code]
) -> Code:
    """`code(steps)`, without their tests for edges if every window holds `reach` rows and columns."""
    interior = interior_of(memory, steps, reach)
    if not interior.conditions:
        return code(list(steps))
    return interior.code, ir.when(ir.all_of(interior.conditions), code(interior.steps), code(list(steps)))
