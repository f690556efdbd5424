"""A kernel as a tree of steps, loops and branches: the form that engines and pipelines work on."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import Arguments, arguments
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.primitives import spans_of

from .jumps import ENDLESS, leave

STAGES = "tt.stages"
"""The annotation of a pipelined loop."""
OP = "tt.op"
"""The annotation of the block that a primitive became."""
_LARGEST_DEFINITION = 20_000


@dataclass(frozen=True)
class Primitive:
    """A primitive before it is read as a `Step`: its call, or after expansion its block."""

    stmt: Stmt

    @staticmethod
    def of(op: Any, *args: Expr) -> "Primitive":
        """A call that the compiler adds. Its buffers have lost the scopes that the op's checks go by."""
        return Primitive(tirx.Evaluate(ir.Call(op, list(args), ret_ty="void")))


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A primitive after scheduling. `kernel/steps.py` has the kinds."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    """The names of tiles."""
    position: tuple[Expr, ...] = ()
    """The variables for the element that the step's fields describe. They range over `shape`."""
    shape: tuple[int, ...] = ()

    @property
    def stmt(self) -> Stmt:
        """The step as one statement, for finding all that it mentions."""
        raise NotImplementedError

    def rewritten(self, change: Callable[[Any], Any]) -> "Step":
        """The step with `change` applied to each of its expressions."""
        raise NotImplementedError

    def reads_own(self, tile: "TileInfo", load: Expr) -> bool:
        """Whether a load from a tile is of the element at the step's position, in a tile of its extent."""
        axes = tile.spans(len(self.shape))
        if not all(axis in range(len(self.shape)) for axis in axes):
            return False
        is_alike = tile.shape == tuple(self.shape[axis] for axis in axes)
        return is_alike and ir.same(list(load.indices), [self.position[axis] for axis in axes])

    def at(self, node: Any, *position: Expr) -> Any:
        """One of the step's expressions, for another element."""
        return ir.substitute(node, dict(zip(self.position, map(ir.i32, position), strict=True)))


@dataclass(frozen=True)
class Assign:
    """A store to one of the kernel's scalars."""

    stmt: Stmt


@dataclass(frozen=True)
class Loop:
    var: Expr
    start: Expr
    count: Expr
    body: list["Node"]
    annotations: dict[str, Any]
    is_endless: bool = False
    """Whether it is a `while`, which only its branch ends."""

    @property
    def stages(self) -> int:
        return int(self.annotations.get(STAGES, 1))

    def statement(self, body: ir.Code) -> Stmt:
        kind = tirx.ForKind.SERIAL
        annotations = self.annotations | ({ENDLESS: 1} if self.is_endless else {})
        return tirx.For(self.var, self.start, self.count, kind, ir.seq(body), None, annotations)


@dataclass(frozen=True)
class Branch:
    condition: Expr
    body: list["Node"]
    otherwise: list["Node"]
    ends_loop: bool = False
    """Whether it is the whole body of a loop, which ends once the condition fails."""

    def statement(self, body: ir.Code, otherwise: ir.Code) -> Stmt:
        return ir.when(self.condition, body, [otherwise, leave() if self.ends_loop else None])


Node: TypeAlias = Primitive | Step | Assign | Loop | Branch


def walk(nodes: Sequence[Node]) -> Iterator[Node]:
    """Every node, in program order."""
    for node in nodes:
        yield node
        if isinstance(node, Loop | Branch):
            yield from walk(node.body)
        if isinstance(node, Branch):
            yield from walk(node.otherwise)


def with_bodies(node: Node, change: Callable[[list[Node]], list[Node]]) -> Node:
    """`node` with `change` applied to each list of nodes directly inside it."""
    if isinstance(node, Branch):
        return replace(node, body=change(node.body), otherwise=change(node.otherwise))
    return replace(node, body=change(node.body)) if isinstance(node, Loop) else node


def map_nodes(nodes: Sequence[Node], change: Callable[[Node], Node | list[Node]]) -> list[Node]:
    """Replace every node, children first, by the node or the nodes that `change` gives."""
    result: list[Node] = []
    for node in nodes:
        new = change(with_bodies(node, lambda body: map_nodes(body, change)))
        result += new if isinstance(new, list) else [new]
    return result


def to_code(nodes: Sequence[Node], write: Callable[[Any], ir.Code]) -> ir.Code:
    """The tree as statements. `write` gives those of each primitive, step and assignment."""
    code: list[ir.Code] = []
    for node in nodes:
        if isinstance(node, Loop):
            code.append(node.statement(to_code(node.body, write)))
        elif isinstance(node, Branch):
            code.append(node.statement(to_code(node.body, write), to_code(node.otherwise, write)))
        else:
            code.append(write(node))
    return code


def primitives_in(nodes: Sequence[Node]) -> list[Primitive]:
    return [node for node in walk(nodes) if isinstance(node, Primitive)]


def scalar_code(nodes: Sequence[Node]) -> list[Any]:
    """All that is not a step: the assignments, the loops' bounds and the conditions."""
    found = []
    for node in walk(nodes):
        if isinstance(node, Assign):
            found.append(node.stmt)
        elif isinstance(node, Loop):
            found += [node.start, node.count]
        elif isinstance(node, Branch):
            found.append(node.condition)
    return found


@dataclass(frozen=True)
class TileInfo:
    buffer: Buffer
    role: str

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.buffer)

    @property
    def dtype(self) -> str:
        return ir.dtype_of(self.buffer)

    def spans(self, rank: int) -> tuple[int, ...]:
        """The axes of a step of `rank` that the tile's own run along."""
        return spans_of(self.role, rank)


@dataclass
class Kernel:
    """One `tt.grid` and all that it holds. Tiles have unique names, by which later stages know them."""

    options: Arguments
    axes: list[Expr] = field(default_factory=list)
    extents: list[Expr] = field(default_factory=list)
    body: list[Node] = field(default_factory=list)
    tiles: dict[str, TileInfo] = field(default_factory=dict)
    scalars: list[Buffer] = field(default_factory=list)
    walk: Arguments | None = None
    """The options of the kernel's ReduceRange."""

    def calls(self, *ops: Any) -> list[Arguments]:
        """The arguments of each call of these ops, before expansion."""
        found = [step.stmt.value for step in primitives_in(self.body)]
        return [arguments(call) for call in found if any(ir.is_call(call, op) for op in ops)]

    def tiles_in(self, node: Any) -> list[str]:
        """The names of the tiles that an expression or a statement mentions."""
        buffers = filter(tirx.is_buffer_var, ir.collect(node, ir.Var))
        return [*dict.fromkeys(b.name for b in buffers if b.name in self.tiles and b.scope() != "global")]

    def add_tile(self, name: str, shape: Sequence[int], dtype: str, role: str) -> Buffer:
        """Make a tile with a name like `name`."""
        # The number sets it apart from scalars and from the buffers that a schedule derives from it.
        stem = ir.identifier(name).removesuffix("_tile")
        names = (f"{stem}_{number}" for number in count(len(self.tiles)))
        name = next(each for each in names if each not in self.tiles)
        self.tiles[name] = TileInfo(ir.buffer(name, shape, dtype), role)
        return self.tiles[name].buffer

    def in_grid(self, body: ir.Code, annotations: dict[str, Any] | None = None) -> Stmt:
        """`body` in the loops of the grid. The annotations go on the outermost."""
        nest = ir.seq(body)
        for axis, extent in reversed(list(zip(self.axes, self.extents, strict=True))):
            own = annotations if axis.same_as(self.axes[0]) else None
            nest = tirx.For(axis, ir.i32(0), extent, tirx.ForKind.SERIAL, nest, None, own)
        return nest

    def definitions(self) -> dict[Buffer, Expr]:
        """The values of the scalars that are assigned once, from others that never change after that."""
        stores = [node.stmt for node in walk(self.body) if isinstance(node, Assign)]
        counts = Counter(store.buffer for store in stores)
        known: dict[Buffer, Expr] = {}
        for n, store in enumerate(stores):
            value = resolve(store.value, known)
            is_cell = shape_of(store.buffer) == (1,)
            unsettled = (later.buffer for later in stores[n:])
            is_settled = counts[store.buffer] == 1 and not ir.mentions(value, *unsettled)
            # A chain of scalars that each use the last one twice would double with each.
            if is_cell and is_settled and len(ir.collect(value, tvm.ir.Expr)) <= _LARGEST_DEFINITION:
                known[store.buffer] = value
        return known


def resolve(value: Any, definitions: dict[Buffer, Expr]) -> Any:
    """`value` with scalars replaced by their definitions."""
    return ir.rewrite(value, ir.Load, lambda load: definitions.get(load.source, load))
