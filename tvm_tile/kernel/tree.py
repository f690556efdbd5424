"""A kernel as a tree of steps, loops and branches: the form that engines and pipelines work on."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeAlias

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import Arguments, arguments
from tvm_tile.tile import primitives
from tvm_tile.tile.blocks import shape_of
from tvm_tile.tile.effects import refuse_effects
from tvm_tile.tile.keys import EXPAND
from tvm_tile.tile.numbers import check_functions
from tvm_tile.tile.snapshots import drop_needless, written

STAGES = "tt.stages"
"""The annotation of a pipelined loop."""
OP = "tt.op"
"""The annotation of the block that a primitive became."""
_LARGEST_DEFINITION = 20_000


@dataclass(frozen=True)
class Primitive:
    """A primitive before it is read as a `Step`: its call, or after expansion its block."""

    stmt: Stmt


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A primitive after scheduling. `kernel/steps.py` has the kinds."""

    kind: ClassVar[str]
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

    @property
    def stages(self) -> int:
        return int(self.annotations.get(STAGES, 1))

    def statement(self, body: ir.Code) -> Stmt:
        kind = tirx.ForKind.SERIAL
        return tirx.For(self.var, self.start, self.count, kind, ir.seq(body), None, self.annotations)


@dataclass(frozen=True)
class Branch:
    condition: Expr
    body: list["Node"]
    otherwise: list["Node"]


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
        name = f"{ir.identifier(name).removesuffix('_tile')}_{len(self.tiles)}"
        self.tiles[name] = TileInfo(ir.buffer(name, shape, dtype), role)
        return self.tiles[name].buffer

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


def read_kernel(launch: Stmt, nest: Stmt) -> Kernel:
    """The kernel that a `tt.launch` statement and the loops after it describe."""
    kernel = Kernel(arguments(launch.value))
    for _ in range(kernel.options.axes):
        if not isinstance(nest, tirx.For):
            raise ValueError("tt.grid(...) must be used as the range of a for loop")
        kernel.axes.append(nest.loop_var)
        kernel.extents.append(nest.extent)
        nest = nest.body

    nest = ir.rewrite(drop_needless(nest), tirx.For, _with_fixed_bounds)
    renamed: dict[Any, Expr] = {}
    for bind in ir.collect(nest, tirx.Bind):
        kernel.scalars.append(ir.buffer(ir.identifier(bind.var.name) + "_", (1,), ir.dtype_of(bind.var)))
        renamed[bind.var] = kernel.scalars[-1][0]
    for old in (alloc.buffer for alloc in ir.collect(nest, tirx.AllocBuffer)):
        if role := primitives.role_of(old):
            renamed[old] = kernel.add_tile(old.name, shape_of(old), ir.dtype_of(old), role)
        elif old.scope() == "local":
            renamed[old] = ir.buffer(ir.identifier(old.name) + "_", shape_of(old), ir.dtype_of(old))
            kernel.scalars.append(renamed[old])
        else:
            raise ValueError(
                f"a tile kernel cannot allocate the {old.scope()} buffer {old.name!r}; use a tile"
            )
    nest = ir.rewrite(nest, tirx.Bind, lambda bind: ir.assign(renamed[bind.var], bind.value))
    kernel.body = read_body(kernel, ir.substitute(nest, renamed))
    return kernel


def _with_fixed_bounds(loop: Stmt) -> Stmt:
    """As in Python, a loop's bounds are those that it starts with. C would read them at each iteration."""
    changed, code, bounds = written(loop.body), [], [loop.min, loop.extent, loop.step]
    for n, bound in enumerate(bounds):
        if bound is not None and ir.mentions(bound, *changed):
            declaration, bounds[n] = ir.variable("bound", bound)
            code.append(declaration)
    if not code:
        return loop
    start, extent, step = bounds
    fixed = tirx.For(loop.loop_var, start, extent, loop.kind, loop.body, None, loop.annotations, step)
    return ir.seq(code, fixed)


def read_body(kernel: Kernel, code: ir.Code) -> list[Node]:
    """The tree for a kernel's statements, before expansion or after scheduling."""
    nodes: list[Node] = []
    stages = None
    for stmt in ir.statements(code):
        if stages is not None and not isinstance(stmt, tirx.For | tirx.AllocBuffer | tirx.BufferStore):
            raise ValueError("tt.pipeline(...) must be used as the range of a for loop")
        if ir.is_call_of(stmt, primitives.PIPELINE):
            stages = arguments(stmt.value).stages
        elif ir.is_call_of(stmt, primitives.REDUCE_RANGE):
            if kernel.walk not in (None, arguments(stmt.value)):
                raise ValueError(
                    "the ReduceRanges of one kernel must agree in outputs, threads, vector and cluster"
                )
            kernel.walk = arguments(stmt.value)
        elif isinstance(stmt, tirx.For):
            nodes.append(_read_loop(kernel, stmt, stages))
            stages = None
        elif isinstance(stmt, tirx.IfThenElse):
            _check_scalar(kernel, stmt.condition)
            nodes.append(
                Branch(stmt.condition, read_body(kernel, stmt.then_case), read_body(kernel, stmt.else_case))
            )
        elif isinstance(stmt, tirx.BufferStore):
            if stmt.buffer not in set(kernel.scalars):
                raise ValueError(
                    f"a tile kernel writes {stmt.buffer.name!r} with tile.store(...), not by indexing"
                )
            _check_scalar(kernel, stmt.value)
            nodes.append(Assign(stmt))
        elif _is_step(stmt):
            nodes.append(Primitive(stmt))
        elif not (isinstance(stmt, tirx.AllocBuffer) or ir.same(stmt, ir.seq())):
            raise ValueError(
                "a tile kernel holds tile primitives, scalars, for loops and ifs, "
                f"not this {type(stmt).__name__}: {str(stmt).strip().splitlines()[-1]}"
            )
    return nodes


def _read_loop(kernel: Kernel, stmt: Stmt, stages: int | None) -> Loop:
    if stmt.kind not in (tirx.ForKind.SERIAL, tirx.ForKind.UNROLLED) or ir.dtype_of(stmt.loop_var) != "int32":
        raise ValueError(
            f"loop {stmt.loop_var.name!r} of a tile kernel must be a serial loop over int32, "
            "as range(T.int32(n)) is"
        )
    _check_scalar(kernel, [stmt.min, stmt.extent])
    annotations = dict(stmt.annotations) | ({STAGES: stages} if stages else {})
    if stmt.step is None or ir.constant(stmt.step) == 1:
        return Loop(stmt.loop_var, stmt.min, stmt.extent, read_body(kernel, stmt.body), annotations)
    body = ir.substitute(stmt.body, {stmt.loop_var: stmt.min + stmt.loop_var * stmt.step})
    count = tirx.ceildiv(stmt.extent, stmt.step)
    return Loop(stmt.loop_var, ir.i32(0), count, read_body(kernel, body), annotations)


def _check_scalar(kernel: Kernel, value: Any) -> None:
    check_functions(value)
    refuse_effects(value)
    if names := kernel.tiles_in(value):
        raise ValueError(f"tile {names[0]!r} is read outside the function given to a load or a store")


def _is_step(stmt: Stmt) -> bool:
    if isinstance(stmt, s_tir.SBlockRealize):
        return OP in stmt.block.annotations
    is_call = isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, ir.Call)
    return is_call and EXPAND.get(stmt.value.op) is not None
