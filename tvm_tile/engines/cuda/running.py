"""Shortcuts for the running values of a loop, such as those of an online softmax."""

from dataclasses import fields, replace
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.engines.layout import Layout
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import ReduceStep, Work, is_zero_fill, touched, works
from tvm_tile.kernel.tree import Kernel, Loop, Node

from .allocation import Memory
from .row_reductions import Reduction

WORTH_A_BRANCH = 32
"""A thread that holds this many elements of a tile tests the factors before it scales them."""


class OwnSums(ReduceStep):
    """The half of a row sum that stays in its loop: each thread adds its own columns."""

    kind = "own sums"


class TotalSums(ReduceStep):
    """The half of a row sum that follows its loop: the threads add up their parts."""

    kind = "total sums"


def _as(step_class: type[ReduceStep], step: Work, **changes: Any) -> ReduceStep:
    return step_class(**{field.name: getattr(step, field.name) for field in fields(step)} | changes)


def _factor(work: Work) -> Expr | None:
    """What a map multiplies its tile by, if it does no more than that."""
    if work.kind != "map" or not isinstance(work.stmt.value, tirx.Mul):
        return None
    value = work.stmt.value
    for own, factor in (value.a, value.b), (value.b, value.a):
        is_own = isinstance(own, ir.Load) and own.source.same_as(work.stmt.buffer)
        if is_own and not ir.mentions(factor, work.stmt.buffer):
            return factor
    return None


def unless_by_one(work: Work, layout: Layout, code: Code) -> Code:
    """A map's `code`. If it scales each row, it is skipped by a thread whose factors are all 1."""
    factor = _factor(work)
    is_by_row = isinstance(factor, ir.Load) and factor.source.name in work.reads and len(factor.indices) == 1
    if not is_by_row or len(work.shape) == 1 or layout.registers < WORTH_A_BRANCH:
        return code
    factors = [work.at(factor, i, 0) for (i,) in layout.rows().positions()]
    return ir.when(tirx.any(*(each != ir.cast(ir.dtype_of(each), 1) for each in factors)), code)


def defer_sums(kernel: Kernel) -> list[Node]:
    """A kernel's body, in which threads keep their own parts of a loop's row sums until it ends.

    That takes a sum that starts at 0, and that the loop only adds rows to and scales.
    """
    nodes: list[Node] = []
    for node in kernel.body:
        if not isinstance(node, Loop) or kernel.walk is not None:
            nodes.append(node)
            continue
        sums = [each for each in node.body if isinstance(each, Work) and _can_wait(each, node, nodes)]
        own: dict[int, Node] = {id(each): _as(OwnSums, each) for each in sums}
        body = [own.get(id(each), each) for each in node.body]
        nodes.append(replace(node, body=body))
        nodes += [_as(TotalSums, each, reads=each.writes) for each in sums]
    return nodes


def _can_wait(work: Work, loop: Loop, before: list[Node]) -> bool:
    if work.kind != "reduce" or len(work.writes) != 1 or ir.collect(work.stmt, tirx.IfThenElse):
        return False
    (name,), (element, merged) = work.writes, ir.collect(work.stmt, tirx.Bind)
    (store,) = ir.collect(work.stmt, tirx.BufferStore)
    is_sum = ir.same(merged.value, store.buffer[tuple(store.indices)] + element.var)
    earlier = [node for node in before if name in touched(node)]
    others = [each for each in works([loop]) if each is not work and name in touched(each)]
    return (
        is_sum
        and ir.dtype_of(store.buffer) in ("float32", "float64")
        and bool(earlier)
        and is_zero_fill(earlier[-1])
        and all(each.writes == (name,) and _factor(each) is not None for each in others)
    )


def own_sums(memory: Memory, work: Work) -> Code:
    """Add a thread's own columns to its parts of the sums."""
    reduction = Reduction(memory, work)
    (tile,) = reduction.tiles

    def row(i: Expr) -> Code:
        def take(j: Expr) -> Code:
            return reduction.take(i, [tile[i, j]], reduction.columns.register(j) == 0)

        return reduction.columns.each(take), reduction.merge(reduction.results(i), reduction.own(i))

    return tirx.AllocBuffer(*reduction.partial), reduction.rows.each(row)


def total_sums(memory: Memory, work: Work) -> Code:
    """Give every thread that holds a part of a sum the total of all its parts."""
    reduction = Reduction(memory, work)

    def row(i: Expr) -> Code:
        (own,), (total,) = reduction.own(i), reduction.results(i)
        whole = ir.cast(ir.dtype_of(own), 0) if reduction.parts > 1 else own
        return ir.assign(own, total), reduction.shuffle(i, reduction.lane_bits), ir.assign(total, whole)

    across = reduction.across_warps() if reduction.parts > 1 else None
    return tirx.AllocBuffer(*reduction.partial), reduction.rows.each(row), across
