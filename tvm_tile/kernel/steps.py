"""The kinds of step that a scheduled kernel is made of. A back end has an emitter for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import call
from tvm_tile.tile.merging import Combine, merged
from tvm_tile.tile.primitives import FILLED, PRINT_ELEMENT
from tvm_tile.tile.scan_op import Scanned, scan_code

from .errors import Unsupported
from .tree import Node, Step, walk

Change = Callable[[Any], Any]
Emitter = TypeVar("Emitter")


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadStep(Step):
    """`tile[position] = value`."""

    tile: Buffer
    value: Expr

    @cached_property
    def stmt(self) -> Stmt:
        return tirx.BufferStore(self.tile, self.value, list(self.position))

    def rewritten(self, change: Change) -> "LoadStep":
        return replace(self, value=change(self.value))


class MapStep(LoadStep):
    """A tile's new value, which the thread that holds an element computes."""


class CopyStep(LoadStep):
    """The value of a read-only tile. It reads no tile, so any thread may make it, and ahead of time."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreStep(Step):
    """`element = value` where `inside`, a `tt.inside` call, holds."""

    element: Expr
    inside: Expr
    value: Expr
    combine: Combine | None = None
    """How the value merges with what the array holds. None overwrites it."""

    @property
    def array(self) -> Buffer:
        return self.element.source

    @cached_property
    def stmt(self) -> Stmt:
        value = merged(self.value, self.combine, ir.dtype_of(self.array)) if self.combine else self.value
        return tirx.IfThenElse(self.inside, ir.assign(self.element, value), None)

    def rewritten(self, change: Change) -> "StoreStep":
        inside, value = change(self.inside), change(self.value)
        element = self.array[tuple(change(index) for index in self.element.indices)]
        return replace(self, element=element, inside=inside, value=value)


@dataclass(frozen=True, eq=False)
class Reduced:
    """One of the tiles that a reduction merges together, such as the values or the indices of an argmax."""

    result: Buffer
    tile: Buffer
    element: Expr
    """The variable that stands for the tile's element."""
    merged: Expr
    """The result's next value, from every part's `result` and `element`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceStep(Step):
    """Merge the elements along `axis` of some tiles into their results."""

    parts: tuple[Reduced, ...]
    valid: Expr | None = None
    """The elements from here on along the axis change no result, and may be skipped."""
    axis: int = 1

    @cached_property
    def stmt(self) -> Stmt:
        kept = self.position[1 - self.axis]
        elements = [tirx.Bind(part.element, part.tile[self.position]) for part in self.parts]
        merges, stores = [], []
        for part in self.parts:
            merged = ir.Var("merged", ir.dtype_of(part.result))
            merges.append(tirx.Bind(merged, part.merged))
            stores.append(ir.assign(part.result[kept], merged))
        code = ir.seq(elements, merges, stores)
        return code if self.valid is None else ir.when(self.position[self.axis] < self.valid, code)

    def rewritten(self, change: Change) -> "ReduceStep":
        valid = None if self.valid is None else change(self.valid)
        parts = tuple(replace(part, merged=change(part.merged)) for part in self.parts)
        return replace(self, parts=parts, valid=valid)


@dataclass(frozen=True, eq=False, kw_only=True)
class PrintStep(Step):
    """Print `value` under `label`, at each position where `where` holds."""

    value: Expr
    where: Expr
    label: str

    @cached_property
    def stmt(self) -> Stmt:
        return ir.when(self.where, call(PRINT_ELEMENT, self.value, self.label))

    def rewritten(self, change: Change) -> "PrintStep":
        return replace(self, value=change(self.value), where=change(self.where))


@dataclass(frozen=True, eq=False, kw_only=True)
class ScanStep(Step):
    """Merge each element of some tiles, in place, with all those before it along `axis`."""

    parts: tuple[Scanned, ...]
    axis: int
    reverse: bool

    @cached_property
    def stmt(self) -> Stmt:
        return scan_code(self.parts, self.position, self.axis, self.reverse)

    def rewritten(self, change: Change) -> "ScanStep":
        return replace(self, parts=tuple(replace(part, merged=change(part.merged)) for part in self.parts))


@dataclass(frozen=True, eq=False, kw_only=True)
class CodeStep(Step):
    """A step that handles its whole tiles, and so has no position."""

    code: Stmt

    @property
    def stmt(self) -> Stmt:
        return self.code

    def rewritten(self, change: Change) -> "CodeStep":
        return replace(self, code=change(self.code))


class TensorizedStep(CodeStep):
    """What an engine's `SCHEDULE` rule made of any primitive but a product."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ProductStep(CodeStep):
    """`accumulator += left @ right`, tensorized onto an engine's intrinsic. The three are names of tiles."""

    accumulator: str
    left: str
    right: str
    transpose_a: bool
    transpose_b: bool


def emitter_for(emitters: Mapping[type[Any], Emitter], step: Step) -> Emitter:
    """A back end's emitter for the class of `step`."""
    if type(step) not in emitters:
        raise Unsupported(f"this back end has no emitter for a {type(step).__name__}")
    return emitters[type(step)]


def split_leading_scalars(nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes before the first that is a step or holds one, and the rest."""
    leading = [*takewhile(lambda node: not steps_in([node]), nodes)]
    return leading, [*nodes[len(leading) :]]


def steps_in(nodes: Sequence[Node]) -> list[Step]:
    """Every step under `nodes`, in program order."""
    return [node for node in walk(nodes) if isinstance(node, Step)]


def touched(*nodes: Node) -> set[str]:
    """The tiles that any step under these nodes reads or writes."""
    return {name for step in steps_in(nodes) for name in (*step.reads, *step.writes)}


def is_zero_fill(node: Node) -> bool:
    return isinstance(node, MapStep) and ir.is_call(node.value, FILLED) and ir.is_zero(node.value.args[0])
