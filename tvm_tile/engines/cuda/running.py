"""Shortcuts for the running values of a loop, such as those of an online softmax."""

from dataclasses import fields, replace
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.layout import Layout
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    MapStep,
    ReduceStep,
    is_zero_fill,
    steps_in,
    touched,
)
from tvm_tile.kernel.tree import Kernel, Loop, Node, Step
from tvm_tile.tile import graph

from .allocation import Memory
from .reductions import Reduction

WORTH_A_BRANCH = 32
"""A thread that holds this many elements of a tile tests the factors before it scales them."""


class OwnSums(ReduceStep):
    """The half of a sum that stays in its loop: each thread adds its own elements."""


class TotalSums(ReduceStep):
    """The half of a sum that follows its loop: the threads add up their parts."""


def _as(step_class: type[ReduceStep], step: Step, **changes: Any) -> ReduceStep:
    return step_class(**{field.name: getattr(step, field.name) for field in fields(step)} | changes)


def _factor(step: Step) -> Expr | None:
    """What a map multiplies its tile by, if it does no more than that."""
    if not isinstance(step, MapStep) or not isinstance(step.value, tirx.Mul):
        return None
    return _other_operand(step, step.value.a, step.value.b)


def _scales_terms(step: Step) -> bool:
    """Whether a map may scale each part of a sum. A plain product may not: 0 times infinity is NaN."""
    if not isinstance(step, MapStep) or graph.op_name(step.value) != "tt.fast_multiply":
        return False
    return _other_operand(step, *step.value.args) is not None


def _other_operand(step: MapStep, a: Expr, b: Expr) -> Expr | None:
    for own, factor in (a, b), (b, a):
        is_own = isinstance(own, ir.Load) and own.source.same_as(step.tile)
        if is_own and not ir.mentions(factor, step.tile):
            return factor
    return None


def unless_by_one(step: Step, layout: Layout, code: Code) -> Code:
    """A map's `code`. If it scales each row, it is skipped by a thread whose factors are all 1."""
    factor = _factor(step)
    is_by_row = (
        isinstance(factor, ir.Load)
        and factor.source.name in step.reads
        and ir.same(list(factor.indices), [step.position[0]])
    )
    if not is_by_row or len(step.shape) == 1 or layout.registers < WORTH_A_BRANCH:
        return code
    factors = [step.at(factor, i, 0) for (i,) in layout.rows().positions()]
    return ir.when(tirx.any(*(each != ir.cast(ir.dtype_of(each), 1) for each in factors)), code)


def defer_sums(kernel: Kernel) -> list[Node]:
    """A kernel's body, in which threads keep their own parts of a loop's sums until it ends.

    That takes a sum that starts at 0, and that the loop only adds rows or columns to, and scales by
    `fast_multiply`.

    """
    nodes: list[Node] = []
    for node in kernel.body:
        if not isinstance(node, Loop) or kernel.walk is not None:
            nodes.append(node)
            continue
        sums = [each for each in node.body if isinstance(each, ReduceStep) and _can_wait(each, node, nodes)]
        own: dict[int, Node] = {id(each): _as(OwnSums, each) for each in sums}
        body = [own.get(id(each), each) for each in node.body]
        nodes.append(replace(node, body=body))
        nodes += [_as(TotalSums, each, reads=each.writes) for each in sums]
    return nodes


def _can_wait(step: ReduceStep, loop: Loop, before: list[Node]) -> bool:
    if len(step.parts) != 1 or step.valid is not None:
        return False
    (part,), (name,), line = step.parts, step.writes, step.position[1 - step.axis]
    is_sum = ir.same(part.merged, part.result[line] + part.element)
    earlier = [node for node in before if name in touched(node)]
    others = [each for each in steps_in([loop]) if each is not step and name in touched(each)]
    return (
        is_sum
        and ir.dtype_of(part.result) in ("float32", "float64")
        and bool(earlier)
        and is_zero_fill(earlier[-1])
        and all(each.writes == (name,) and _scales_terms(each) for each in others)
    )


def own_sums(memory: Memory, step: ReduceStep) -> Code:
    """Add a thread's own elements to its parts of the sums."""
    reduction = Reduction(memory, step)

    def line(i: Expr) -> Code:
        return reduction.in_thread(i), reduction.merge(reduction.results(i), reduction.own(i))

    return tirx.AllocBuffer(*reduction.partial), reduction.lines.each(line)


def total_sums(memory: Memory, step: ReduceStep) -> Code:
    """Give every thread that holds a part of a sum the total of all its parts."""
    reduction = Reduction(memory, step)

    def line(i: Expr) -> Code:
        (own,), (total,) = reduction.own(i), reduction.results(i)
        whole = ir.cast(ir.dtype_of(own), 0) if reduction.parts > 1 else own
        return ir.assign(own, total), reduction.shuffle(i, reduction.lane_bits), ir.assign(total, whole)

    across = reduction.across_warps() if reduction.parts > 1 else None
    return tirx.AllocBuffer(*reduction.partial), reduction.lines.each(line), across
