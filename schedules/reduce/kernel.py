"""The one walk that every reduction takes, and the merging of its parts when it is split."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from tvm import tirx

from tvm_tile import ir
from tvm_tile import tile as tt
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.common import operands as op

from .plan import LEAST_STEPS, MOST_STEPS, ReducePlan, RowPlan, plan_merge, step_length
from .reductions import State

Index = Sequence[Expr]
Epilogue = Callable[[State, Index], State]
"""What to store for a state, given its index among the results."""


@dataclass(frozen=True)
class Block:
    """A block's share: `plan.outputs` results from the index `first` on, and one `part` of `axis`."""

    plan: ReducePlan | RowPlan
    axis: int
    first: Index
    part: Expr

    def range(self, buffer: Buffer, start: Expr = 0, end: Expr | None = None) -> tt.ReduceRange:
        origin = [*self.first[: self.axis], start, *self.first[self.axis :]]
        across, plan = without(range(len(origin)), self.axis)[-1], self.plan
        return tt.ReduceRange(
            buffer,
            origin,
            axis=self.axis,
            across=across,
            end=end,
            outputs=plan.outputs,
            threads=plan.threads,
            vector=plan.vector,
            cluster=plan.cluster,
        )

    def results(self, buffer: Buffer, *leading: Expr) -> tt.Strided:
        """The block's results in an array that lacks `axis`."""
        return tt.Strided(buffer, [*leading, *self.first], self.plan.outputs)

    def index(self, i: Expr) -> Index:
        """The index of the block's `i`th result."""
        return [*self.first[:-1], self.first[-1] + i]


def without(items: Sequence[Expr], *axes: int) -> list[Expr]:
    return [each for n, each in enumerate(items) if n not in axes]


@contextmanager
def reduce_grid(x: Buffer, axis: int, plan: ReducePlan | RowPlan, parts: Expr, name: str) -> Iterator[Block]:
    """A kernel with a block for each of `parts` parts of `axis`, for each group of results."""
    *others, across = without([ir.i32(extent) for extent in x.shape], axis)
    groups = op.ceildiv(across, plan.outputs)
    with tt.grid(*others, parts, groups, engine=plan.engine, name=name) as (*outer, part, group):
        yield Block(plan, axis, [*outer, group * plan.outputs], part)


def _pick(function: Callable[..., State], k: int) -> Callable[..., Expr]:
    return lambda *position: function(*position)[k]


def _advance(state: Sequence[Any], following: Callable[..., State], kind: type[Any]) -> None:
    """Each part of the state is computed from the old parts, before any is replaced."""
    values = [_pick(following, k) for k in range(len(state))]
    held = [kind(state[0].shape, value) for value in values[1:]]
    for tile, value in zip(state, [values[0], *held], strict=True):
        tile.load(value)


@dataclass(frozen=True)
class Fold:
    """A reduction over several arrays of one shape."""

    identity: State
    step: Callable[..., State]
    """From a state, an element of each array, their coordinate, and `result(i)` for their row i."""
    merge: Callable[[State, State], State]
    dtypes: Sequence[str]
    """In which the elements arrive."""
    neutral: State | None = None
    join: Callable[[Expr, Expr], Expr] | None = None
    """What makes one element of two. It needs a single array, a neutral element and no coordinates."""

    @staticmethod
    def of_states(identity: State, merge: Callable[[State, State], State]) -> "Fold":
        """The fold whose elements are states."""
        return Fold(identity, lambda a, b, *_: merge(a, b), merge, [*map(ir.dtype_of, identity)], identity)

    def rows(
        self, ranges: Sequence[tt.ReduceRange], steps: int = 1, result: Callable[[Expr], Any] = lambda i: i
    ) -> list[tt.RowWise]:
        """Walk the ranges, loading `steps` steps at a time. A thread has a state for each element."""
        first = ranges[0]
        state = [
            tt.BounceTile(first.shape, tt.Filled(x), dtype=ir.dtype_of(x), name="state")
            for x in self.identity
        ]

        def load(n: Expr) -> list[tt.Tile]:
            sources = zip(ranges, self.neutral or [0] * len(ranges), strict=True)
            return [tt.Tile(each.window(n, fill)) for each, fill in sources]

        def stepped(n: Expr, tiles: Sequence[tt.Tile], i: Expr, j: Expr) -> State:
            coordinate, old = first.coordinate(n, j), [each[i, j] for each in state]
            elements = [ir.cast(dtype, each[i, j]) for each, dtype in zip(tiles, self.dtypes, strict=True)]
            new = self.step(old, elements, coordinate, result(i))
            if self.neutral is not None:
                return new
            return [
                tirx.Select(coordinate < first.coordinate_end, *pair) for pair in zip(new, old, strict=True)
            ]

        with first.steps(steps) as turn:
            numbers = [turn * steps + k for k in range(steps)]
            loaded = [load(n) for n in numbers]  # All of them, before any is used.
            for n, tiles in zip(numbers, loaded, strict=True):
                _advance(state, partial(stepped, n, tiles), tt.Tile)
        rows = self._first_states(first)
        tt.reduce_rows(rows, state, self.merge)
        return rows

    def joined_rows(self, walked: tt.ReduceRange, steps: int) -> list[tt.RowWise]:
        """`rows`, with one state for each result, which takes the elements of `steps` steps as one."""
        assert self.join is not None
        assert self.neutral is not None
        join, (dtype,), (neutral,) = self.join, self.dtypes, self.neutral
        state = self._first_states(walked)
        with walked.steps(steps) as turn:
            elements = tt.BounceTile(walked.window(turn * steps, neutral, steps), dtype=dtype)
            joined = tt.RowWise(walked.shape[0], tt.Filled(ir.cast(dtype, neutral)), dtype=dtype)
            left = walked.coordinate_end - walked.coordinate(turn * steps, 0)
            tt.reduce_rows([joined], [elements], lambda a, b: [join(a[0], b[0])], left)
            _advance(state, lambda i: self.step([x[i] for x in state], [joined[i]], None, None), tt.RowWise)
        return state

    def _first_states(self, walked: tt.ReduceRange) -> list[tt.RowWise]:
        return [tt.RowWise(walked.shape[0], tt.Filled(x), dtype=ir.dtype_of(x)) for x in self.identity]

    def walk(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        axis: int,
        plan: ReducePlan,
        epilogue: Epilogue = lambda state, _: state,
        parts: Expr | None = None,
    ) -> None:
        """One kernel that folds `inputs` along `axis`. With `parts`, the outputs have a first axis more."""
        unit = plan.steps * step_length(plan, axis != len(inputs[0].shape) - 1)
        share = 0 if parts is None else tt.scalar(steps_in_part(inputs[0].shape[axis], unit, parts), "share")
        with reduce_grid(inputs[0], axis, plan, 1 if parts is None else parts, "reduce") as block:
            start = block.part * share * unit
            end = None if parts is None else start + share * unit
            ranges = [block.range(each, start, end) for each in inputs]
            if plan.joined and self.join is not None:
                rows = self.joined_rows(ranges[0], plan.joined)
            else:
                rows = self.rows(ranges, plan.steps, block.index)
            for k, output in enumerate(outputs):
                window = block.results(output) if parts is None else block.results(output, block.part)
                rows[0].store(
                    window, _pick(lambda i: epilogue([each[i] for each in rows], block.index(i)), k)
                )

    def workspaces(self, name: str, shape: Sequence[Expr]) -> list[Buffer]:
        """An array for each part of the state."""
        return [op.workspace(f"{name}{k}", shape, ir.dtype_of(x)) for k, x in enumerate(self.identity)]

    def merge_parts(
        self,
        states: Sequence[Buffer],
        outputs: Sequence[Buffer],
        engine: str,
        epilogue: Epilogue,
        is_long: bool,
    ) -> None:
        """Merge states along their first axis, in a fixed order. If that `is_long`, it is split once more."""
        merging = Fold.of_states(self.identity, self.merge)
        if is_long:
            plan = plan_merge(engine, is_long)
            parts = count_parts(states[0], 0, plan)
            fewer = self.workspaces("merged", [parts, *list(states[0].shape)[1:]])
            merging.walk(states, fewer, 0, plan, parts=parts)
            states = fewer
        merging.walk(states, outputs, 0, plan_merge(engine, False), epilogue)


def steps_in_part(length: Expr, step: int, parts: Expr) -> Expr:
    """How many steps each part of a split walk takes."""
    return op.ceildiv(op.ceildiv(ir.i32(length), step), parts)


def count_parts(x: Buffer, axis: int, plan: ReducePlan) -> Expr:
    """How many parts to cut `axis` into."""
    shape = [ir.i32(extent) for extent in x.shape]
    *others, across = without(shape, axis)
    steps = shape[axis] // step_length(plan, axis != len(shape) - 1)
    unsplit = prod(others) * op.ceildiv(across, plan.outputs)
    enough = op.parts_to_fill(plan.fill // plan.cluster, unsplit, steps, LEAST_STEPS)
    return ir.simplify(tirx.max(enough, steps // MOST_STEPS))
