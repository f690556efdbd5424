"""Let a product run the steps that end a block, on each register tile as its sums are finished.

The stores then drain while the next tile is multiplied, and the sums never leave L1.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import MapStep, ProductStep, StoreStep, steps_in, touched
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node, Step, scalar_code, walk
from tvm_tile.tile.primitives import STRIDED

from .fused_loops import each_vector, ordered, value_to_store, write_out
from .interior import interior_of
from .llvm import rolled
from .memory import Memory
from .tile_layout import slope
from .vector import accesses
from .vector.vectorizer import Vectorizer, can_fault
from .vector.vectors import lanes_of
from .wide_vectors import widest_lanes

Cells = Callable[[Expr, Expr, int], Expr]
"""`cells(line, start, lanes)`, counted from the corner of a `Patch`."""


@dataclass(frozen=True)
class Epilogue:
    steps: Sequence[Step]
    """Maps, and then one store."""
    is_due: Expr
    """Whether the product is running for the last time."""


def take_epilogue(
    nodes: list[Node], can_run: Callable[[ProductStep, list[Step]], bool], taken: dict[Step, Epilogue]
) -> list[Node]:
    """A block's nodes without the last steps, if the product before them can run those. `taken` gets them."""
    if nodes and isinstance(branch := nodes[-1], Branch):
        return [*nodes[:-1], replace(branch, body=take_epilogue(branch.body, can_run, taken))]
    end = len(nodes)
    while end and isinstance(nodes[end - 1], Assign | MapStep | StoreStep):
        end -= 1
    if not end:
        return nodes
    last, steps = nodes[end - 1], steps_in(nodes[end:])
    assigns = [node for node in nodes[end:] if isinstance(node, Assign)]
    loop = last if isinstance(last, Loop) and last.body and not last.is_endless else None
    product = loop.body[-1] if loop else last
    if not (isinstance(product, ProductStep) and _is_epilogue(steps) and can_run(product, steps)):
        return nodes
    if not _can_come_first(assigns, nodes[end - 1 :]):
        return nodes
    kept = [*nodes[: end - 1], *assigns, last]
    if loop is None:
        taken[product] = Epilogue(steps, tirx.const(True))
        return kept
    taken[product] = Epilogue(steps, tirx.EQ(loop.var, loop.start + loop.count - 1))
    return kept if ir.proves(loop.count > 0) else [*kept, Branch(loop.count <= 0, [*steps], [])]


def _is_epilogue(steps: Sequence[Step]) -> bool:
    """Whether they end in their only store, and the order of its elements cannot matter."""
    if not steps or not isinstance(store := steps[-1], StoreStep):
        return False
    read = {each.source for each in ir.array_reads([step.stmt for step in steps])}
    are_maps = all(isinstance(step, MapStep) for step in steps[:-1])
    return are_maps and store.combine is None and store.array not in read


def _can_come_first(assigns: Sequence[Assign], nodes: Sequence[Node]) -> bool:
    """Whether some of the assignments among `nodes` may move ahead of all the rest."""
    for assign in assigns:
        earlier = nodes[: next(n for n, node in enumerate(nodes) if node is assign)]
        passed = [node for node in earlier if not isinstance(node, Assign)]
        code = [*scalar_code(passed), *(step.stmt for step in steps_in(passed))]
        written = [store.buffer for store in ir.collect(code, tirx.BufferStore)]
        written += [node.stmt.buffer for node in walk(passed) if isinstance(node, Assign)]
        read = {load.source.name for load in ir.collect(assign.stmt, ir.Load)}
        if (
            ir.mentions(code, assign.stmt.buffer)
            or ir.mentions(assign.stmt, *written)
            or read & touched(*passed)
        ):
            return False
    return True


@dataclass(frozen=True)
class Patch:
    """Part of a tile: `lines` lines from `line` on, by `length` elements from `start` on."""

    line: Expr
    lines: Expr
    start: Expr
    length: Expr


class PatchEpilogue:
    """An epilogue's steps for one patch. `code` comes before the rest."""

    def __init__(self, memory: Memory, steps: Sequence[Step], accumulator: str, patch: Patch) -> None:
        self.memory, self.steps, self.accumulator, self.patch = memory, steps, accumulator, patch
        self.axis, out = memory.arrangement.axis, Vectorizer(memory)
        reach = ordered(self.axis, patch.start + patch.length, patch.line + patch.lines)
        interior = interior_of(memory, steps, reach)
        self.inner_steps = [_unclamped(step, reach, out, interior.conditions) for step in interior.steps]
        self.is_inside = out.let(ir.all_of(interior.conditions))
        """Whether the patch reaches past no edge, so that `inner_steps` serve."""
        self.code = interior.code, out.code
        self.widest = widest_lanes(memory, self.inner_steps)
        calls = ir.collect([step.stmt for step in self.inner_steps], ir.Call)
        self.is_short = self.widest > 0 and all(ir.is_call(call, STRIDED) for call in calls)
        """Whether it is worth a copy for each sum of a register tile."""

    def inner_vector(self, line: Expr, along: Expr, sums: Expr) -> Code:
        return self._vector(self.inner_steps, line, along, sums)

    def prefetches(self, length: int) -> Code:
        """Of the first `length` elements of each line, in the arrays where each is a run of its own."""

        def line(n: Expr) -> Code:
            out, position = (
                Vectorizer(self.memory, count=length),
                ordered(self.axis, self.patch.start, self.patch.line + n),
            )
            for step in self.inner_steps:
                stored = [step.element] if isinstance(step, StoreStep) else []
                for element in (*ir.array_reads(step.stmt), *stored):
                    if self._is_matrix(step, element):
                        start = accesses.offset(out, step.at(element, *position))
                        out.code.append(accesses.prefetch_lanes(out, element, start))
            return out.code

        return rolled(self.patch.lines, line, "line")

    def _is_matrix(self, step: Step, element: Expr) -> bool:
        """Whether each line is its own run of the array, at an address that is safe to work out."""
        indices = list(element.indices)
        along, across = (accesses.step(element, step.position[n]) for n in (self.axis, 1 - self.axis))
        if along is None or across is None or can_fault(indices) or _reads_tile(self.memory, indices):
            return False
        return ir.constant(along) == 1 and ir.constant(across) != 0

    def loops(self, sums: Cells, usual_length: int) -> Code:
        """For the whole patch."""
        patch, lanes = self.patch, self.memory.arrangement.lanes_in(self.steps[0].shape[self.axis])
        wide = max(lanes, min(self.widest, usual_length))

        def nest(steps: Sequence[Step], count: int) -> Code:
            def line(n: Expr) -> Code:
                return each_vector(
                    patch.length, count, lambda x: self._vector(steps, n, x, sums(n, x, count))
                )

            return rolled(patch.lines, line, "line")

        is_plain = tirx.all(self.is_inside, patch.length & wide - 1 == 0)
        return ir.when(is_plain, nest(self.inner_steps, wide), nest(self.steps, lanes))

    def _vector(self, steps: Sequence[Step], n: Expr, along: Expr, sums: Expr) -> Code:
        line, start = ir.Var("line", "int32"), ir.Var("start", "int32")
        position, out = ordered(self.axis, start, line), Vectorizer(self.memory, start, lanes_of(sums))
        out.held = {self.accumulator: out.let(sums)}
        for step in steps:
            out.known = {}
            if isinstance(step, MapStep):
                out.held[step.writes[0]] = out.let(out.value(step.at(step.value, *position)))
            elif isinstance(step, StoreStep):
                write_out(out, step, position, value_to_store(out, step, position))
        return tirx.Bind(line, self.patch.line + n), tirx.Bind(start, self.patch.start + along), out.code


def _reads_tile(memory: Memory, node: Any) -> bool:
    return any(memory.tile_name(load.source) for load in ir.collect(node, ir.Load))


def _unclamped(step: Step, reach: Sequence[Expr], out: Vectorizer, conditions: list[Expr]) -> Step:
    """A step with `index` for each `min(index, last)`, as a bias has. `conditions` gets what that needs."""

    def drop(least: Expr) -> Expr:
        slopes = {slope(least.a, var) for var in step.position}
        is_index = ir.dtype_of(least) == "int32" and slopes == {0, 1}
        is_known = not (_reads_tile(out.memory, least) or can_fault(least))
        if not (is_index and is_known) or ir.mentions(least.b, *step.position):
            return least
        furthest = step.at(least.a, *(each - 1 for each in reach))
        conditions.append(out.value(furthest) <= out.value(least.b))
        return least.a

    return step.rewritten(lambda value: ir.rewrite(value, tirx.Min, drop))
