"""Write a large expression as a list of values, each of which may use those before it.

Every later pass then takes time in proportion to the values, however often each is used. TVM's own `Let`
would not do: its simplifier puts the values back.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.ops import call

from . import graph
from .integers import DIVISIONS, SHIFTS
from .primitives import pure

LET = (
    pure("tt.let", "The last of several values. All are computed, in order.")
    .variadic("values")
    .returns(lambda args: args.values[-1].ty)
    .op()
)
BOUND = (
    pure("tt.bound", "An earlier value of the tt.let around it.")
    .option("position", int)
    .option("dtype", str)
    .returns(lambda args: args.dtype)
    .op()
)

_MOST_NODES, _MOST_WEIGHT, _MOST_DEPTH = 1000, 30_000, 40
"""Up to these, an expression stays a tree, of which the engines can prove most."""
_WORTH_SHARING, _HEAVIEST = 24, 100
_REPEATING = ir.Call, ir.Load, tirx.Min, tirx.Max, tirx.Cast, *SHIFTS, *DIVISIONS
"""What lowering may write out with several copies of each operand."""


def _weight(node: Expr, parts: Sequence[int]) -> int:
    """How large a tree may grow as it is lowered."""
    repeats = isinstance(node, _REPEATING) and not graph.is_choice(node)
    return 1 + sum(parts) * (2 if repeats else 1)


def _is_large(value: Expr) -> bool:
    def measure(node: Expr, parts: list[tuple[int, int, int]]) -> tuple[int, int, int]:
        sizes, weights, depths = zip(*parts, strict=True) if parts else ((), (), ())
        return 1 + sum(sizes), _weight(node, weights), 1 + max(depths, default=0)

    nodes, weight, depth = graph.fold(value, measure)
    return nodes > _MOST_NODES or weight > _MOST_WEIGHT or depth > _MOST_DEPTH


def share(value: Expr) -> Expr:
    """`value`, which holds no `tt.let`, as one if it is large."""
    if not _is_large(value):
        return value
    uses = Counter(graph.identity(each) for node in graph.nodes(value) for each in graph.operands(node))
    values: list[Expr] = []

    def visit(node: Expr, parts: list[tuple[Expr, int]]) -> tuple[Expr, int]:
        new = graph.rebuild(node, [each for each, _ in parts])
        weight, count = _weight(node, [each for _, each in parts]), uses[graph.identity(node)]
        most = _WORTH_SHARING if count > 1 else _HEAVIEST
        if weight <= most or not count or not tvm.ir.is_prim_expr(node):
            return new, weight
        values.append(new)
        return call(BOUND, len(values) - 1, ir.dtype_of(new)), 1

    result, _ = graph.fold(value, visit)
    return call(LET, *values, result)


def share_lookups(index: Expr) -> Expr:
    """An index such as `Pages[Sequences[t], p]` as a `tt.let`, with a value for each read.

    A guard repeats the index of its read, and TVM's simplifier goes over each test several times. As a tree,
    every further level of reads would multiply the time to build.
    """
    values: list[Expr] = []

    def visit(node: Expr, parts: list[Expr]) -> Expr:
        new = graph.rebuild(node, parts)
        if not ir.is_array_read(node):
            return new
        values.append(new)
        return call(BOUND, len(values) - 1, ir.dtype_of(new))

    reads = filter(ir.is_array_read, graph.nodes(index))
    if not any(ir.array_reads(list(read.indices)) for read in reads):
        return index
    result = graph.fold(inline(index), visit)
    return call(LET, *values, result)


def inline(value: Expr) -> Expr:
    """`value` with no `tt.let`. It may be vast as a tree, so walk it only with `graph`."""
    inlined: dict[int, Expr] = {}

    def last_of(expressions: Sequence[Expr]) -> Expr:
        values: list[Expr] = []
        done: dict[int, Expr] = {}

        def visit(node: Expr, new: list[Expr]) -> Expr:
            if ir.is_call(node, BOUND):
                return values[int(node.args[0])]
            if isinstance(node, tirx.Let):
                return inline(ir.substitute(node.body, {node.var: node.value}))
            if not ir.is_call(node, LET):
                return graph.rebuild(node, new)
            if graph.identity(node) not in inlined:
                inlined[graph.identity(node)] = last_of(node.args)
            return inlined[graph.identity(node)]

        for each in expressions:
            values.append(graph.fold(each, visit, done))
        return values[-1]

    return last_of([value])


def compact(value: Expr) -> Expr:
    """Any value, in a form that is not large as a tree."""
    return share(inline(value)) if tvm.ir.is_prim_expr(value) else value


def unfold(let: Expr, keep: Callable[[Expr], Expr]) -> Expr:
    """The result of a `tt.let`. `keep(value)` computes each earlier value, and gives what stands for it."""
    kept: list[Expr] = []

    def filled_in(value: Expr) -> Expr:
        return ir.replace_calls(value, BOUND, lambda bound: kept[int(bound.args[0])])

    *values, result = let.args
    for value in values:
        kept.append(keep(filled_in(value)))
    return filled_in(result)
