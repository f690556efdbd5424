"""Read a nest of loops as assignments to whole arrays, which can run one after another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.schedules.compute.formula import MERGES, Axis, Merge
from tvm_tile.schedules.compute.indices import widened
from tvm_tile.schedules.reduce.reductions import DTYPES
from tvm_tile.tile import graph
from tvm_tile.tile.effects import refuse_effects

_DTYPES = (*DTYPES, "float8_e4m3fn", "float8_e5m2")


class Mismatch(Exception):
    """Why a block cannot be rewritten."""

    def __init__(self, block: str, reason: str) -> None:
        super().__init__(f"block {block!r} {reason}")


@dataclass(frozen=True)
class Assignment:
    """`element = value` at every position of `loops`."""

    name: str
    loops: Mapping[Axis, Expr]
    element: Expr
    value: Expr

    @property
    def position(self) -> list[Expr]:
        return list(self.element.indices)

    @property
    def reduced(self) -> list[Axis]:
        return [axis for axis in self.loops if not ir.mentions(self.element, axis)]

    def position_of(self, element: Expr) -> list[Expr]:
        """An element's indices, with 0 for the variable of a loop that runs once."""
        once = {axis: ir.i64(0) for axis, extent in self.loops.items() if ir.constant(extent) == 1}
        return [ir.simplify(ir.substitute(index, once)) for index in element.indices]

    def is_own(self, value: Expr) -> bool:
        """Whether `value` is the element that is assigned."""
        is_read = isinstance(value, ir.Load) and value.source.same_as(self.element.source)
        return is_read and ir.same(self.position_of(value), self.position_of(self.element))

    def update(self) -> tuple[Merge, Expr] | None:
        """The merge and the term, if the value is `merge(element, term)`."""
        value, dtype = self.value, ir.dtype_of(self.value)
        if isinstance(value, tirx.Sub) and not dtype.startswith("uint"):
            value = tirx.Add(value.a, value.b * ir.cast(dtype, -1))
        for merge, kind in MERGES.items():
            if not (isinstance(value, kind) and self.reduced):
                continue
            for own, term in (value.a, value.b), (value.b, value.a):
                if self.is_own(own) and not ir.mentions(term, self.element.source):
                    return merge, term
        return None


def read_nest(nest: Stmt) -> list[Assignment]:
    """The assignments that have a nest's effect. It raises Mismatch if there are none."""
    blocks = ir.collect(nest, s_tir.SBlock)
    stores = ir.collect(nest, tirx.BufferStore)
    names = [*(block.name_hint for block in blocks), *(store.buffer.name for store in stores), "root"]
    assignments = list(_flatten(nest, _Scope(str(names[0]), {}, {}, {})))
    for each in assignments:
        _check(each)
    for first, second in combinations(assignments, 2):
        _check_order(first, second)
        _check_order(second, first)
    return assignments


@dataclass(frozen=True)
class _Scope:
    name: str
    loops: dict[Axis, Expr]
    values: dict[Expr, Expr]
    """What each variable stands for."""
    private: dict[Buffer, tuple[Buffer, list[Axis]]]
    """For a buffer that is allocated inside loops, an array with a copy of it for each turn of those."""

    def read(self, value: Expr) -> Expr:
        def in_array(load: Expr) -> Expr:
            array, axes = self.private.get(load.source, (load.source, []))
            return array[(*axes, *(widened(ir.substitute(each, self.values)) for each in load.indices))]

        return ir.substitute(ir.rewrite(value, ir.Load, in_array), self.values)

    def with_private(self, buffer: Buffer) -> "_Scope":
        array = ir.buffer(buffer.name, [*self.loops.values(), *buffer.shape], ir.dtype_of(buffer), "global")
        return replace(self, private={**self.private, buffer: (array, list(self.loops))})

    def with_value(self, var: Expr, value: Expr) -> "_Scope":
        return replace(self, values={**self.values, var: ir.cast(ir.dtype_of(var), value)})

    def assignment(self, element: Expr, value: Expr) -> Assignment:
        return Assignment(self.name, self.loops, self.read(element), self.read(value))


def _flatten(code: Stmt, scope: _Scope) -> Iterator[Assignment]:
    statements = ir.statements(code)
    for n, stmt in enumerate(statements):
        if isinstance(stmt, tirx.BufferStore):
            yield scope.assignment(stmt.buffer[tuple(stmt.indices)], stmt.value)
        elif isinstance(stmt, tirx.For):
            yield from _flatten(stmt.body, _inside_loop(stmt, scope))
        elif isinstance(stmt, s_tir.SBlockRealize):
            yield from _flatten_block(stmt, scope)
        elif isinstance(stmt, tirx.AllocBuffer):
            scope = scope.with_private(stmt.buffer)
        elif isinstance(stmt, tirx.Bind) and ir.dtype_of(stmt.var) in _DTYPES:
            value = scope.read(stmt.value)
            is_index = not (ir.collect(value, ir.Load) or ir.collect(value, ir.Call))
            if not (is_index or _is_update(stmt, statements[n + 1 :])):
                # It keeps the value that it has here, whatever is stored later.
                array = ir.buffer(stmt.var.name, scope.loops.values(), ir.dtype_of(value), "global")
                yield Assignment(scope.name, scope.loops, array[tuple(scope.loops)], value)
                value = array[tuple(scope.loops)]
            scope = scope.with_value(stmt.var, value)
        elif not (isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, tirx.IntImm)):
            raise Mismatch(
                scope.name, f"holds a statement that is no loop or assignment: {type(stmt).__name__}"
            )


def _is_update(bind: Stmt, rest: list[Stmt]) -> bool:
    """Whether a value is only stored, before what it reads has changed, as in TE's reductions of tuples."""
    for n, stmt in enumerate(rest):
        if isinstance(stmt, tirx.BufferStore) and stmt.value.same_as(bind.var):
            changed = [store.buffer for store in ir.collect(rest[:n], tirx.BufferStore)]
            return not (
                ir.mentions(bind.value, *changed) or ir.mentions([*rest[:n], *rest[n + 1 :]], bind.var)
            )
    return False


def _inside_loop(loop: Stmt, scope: _Scope) -> _Scope:
    if loop.kind == tirx.ForKind.THREAD_BINDING:
        raise Mismatch(scope.name, "is bound to threads already")
    start, extent = scope.read(loop.min), scope.read(loop.extent)
    if ir.mentions([start, extent], *scope.loops) or ir.collect([start, extent], ir.Load):
        raise Mismatch(scope.name, f"has a loop over {loop.loop_var.name} whose bounds vary")
    if loop.step is not None and ir.constant(loop.step) != 1:
        raise Mismatch(scope.name, f"has a loop over {loop.loop_var.name} whose step is not 1")
    axis = ir.Var(loop.loop_var.name, "int64")
    scope = replace(scope, loops={**scope.loops, axis: ir.simplify(ir.i64(extent))})
    return scope.with_value(loop.loop_var, axis if ir.is_zero(start) else axis + ir.i64(start))


def _flatten_block(realize: Stmt, outer: _Scope) -> Iterator[Assignment]:
    block = realize.block
    scope = replace(outer, name=str(block.name_hint))
    if not ir.proves(realize.predicate):
        raise Mismatch(scope.name, "has a predicate")
    if len(block.match_buffers):
        raise Mismatch(scope.name, "matches buffers of its own")
    reduced = set()
    for axis, given in zip(block.iter_vars, realize.iter_values, strict=True):
        value = outer.read(given)
        if ir.collect(value, ir.Load):
            raise Mismatch(scope.name, f"reads its axis {axis.var.name} from an array")
        scope = scope.with_value(axis.var, value)
        if axis.iter_type == tirx.IterVar.CommReduce and block.init is not None:
            # The init runs where every such axis is at its start, which must be in its loop's first turn.
            turn = ir.simplify(widened(value) - widened(outer.read(axis.dom.min)))
            loops = [each for each in scope.loops if each.same_as(turn)]
            if not (loops or ir.is_zero(turn)):
                raise Mismatch(scope.name, f"reduces over {axis.var.name}, which is not one whole loop")
            reduced.update(loops)
    for buffer in block.alloc_buffers:
        scope = scope.with_private(buffer)
    if block.init is not None:
        spatial = {axis: extent for axis, extent in scope.loops.items() if axis not in reduced}
        for each in _flatten(block.init, replace(scope, loops=spatial)):
            if ir.mentions([each.element, each.value], *reduced):
                raise Mismatch(scope.name, "has an init that depends on a reduced axis")
            yield each
    yield from _flatten(block.body, scope)


def _check(assignment: Assignment) -> None:
    name, loops, array = assignment.name, assignment.loops, assignment.element.source
    position = assignment.position
    for index, extent in zip(position, array.shape, strict=True):
        covered = loops.get(index) if isinstance(index, ir.Var) else None
        covered = ir.i64(1) if ir.is_zero(index) else covered
        is_once = ir.is_zero(index) or sum(index.same_as(each) for each in position) == 1
        if covered is None or not is_once or not ir.proves(covered == ir.i64(extent)):
            raise Mismatch(name, f"does not write all of {array.name}, with one loop for each of its axes")
    try:
        refuse_effects(assignment.value)
    except TypeError:
        raise Mismatch(name, "calls a function that may have a side effect") from None
    for node in graph.nodes(assignment.value):
        if not tvm.ir.is_prim_expr(node) or ir.dtype_of(node) not in _DTYPES or isinstance(node, tirx.Let):
            raise Mismatch(name, f"has a value that tiles cannot hold: {node}")
    reads = [load for load in ir.collect(assignment.value, ir.Load) if load.source.same_as(array)]
    if not all(map(assignment.is_own, reads)):
        raise Mismatch(name, f"reads other elements of {array.name}, which it writes")
    if assignment.update() is None and any(ir.constant(loops[axis]) != 1 for axis in assignment.reduced):
        raise Mismatch(
            name, f"assigns each element of {array.name} again, but not by a sum, product, max or min"
        )


def _check_order(writer: Assignment, other: Assignment) -> None:
    """Two assignments can be taken apart if each turn of the loops that they share has its own elements."""
    array = writer.element.source
    uses = [load for load in ir.collect([other.element, other.value], ir.Load) if load.source.same_as(array)]
    shared = [
        axis for axis, extent in writer.loops.items() if axis in other.loops and ir.constant(extent) != 1
    ]
    for use in uses:
        pairs = list(zip(writer.position, use.indices, strict=True))
        if not all(any(axis.same_as(a) and axis.same_as(b) for a, b in pairs) for axis in shared):
            raise Mismatch(other.name, f"uses {array.name} while the same loops are still writing it")
