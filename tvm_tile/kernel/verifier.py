"""Check each primitive's block against the step that it declares, and read the step's fields from it.

This is the only code that knows the form of those blocks. Built-in primitives pass through it as any other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr, Stmt
from tvm_tile.ops import arguments
from tvm_tile.tile import merging
from tvm_tile.tile.blocks import product_step
from tvm_tile.tile.keys import STEP, TRUSTED, StepKind
from tvm_tile.tile.parts import Part, split_offset
from tvm_tile.tile.primitives import INSIDE, MATRICES, OPERANDS, PRINT_ELEMENT, READ_ONLY, VECTORS
from tvm_tile.tile.scan_op import Scanned

from .errors import Unsupported
from .steps import CopyStep, MapStep, PrintStep, Reduced, ReduceStep, ScanStep, StoreStep
from .tree import Kernel, Step

Holds = Callable[[Part, tuple[int, ...]], bool]
"""Whether each thread of a step of some shape holds its own elements of part of a tile."""


class _Mismatch(Exception):
    """A block is not the step that it declares. The message completes "..., and"."""


@dataclass(frozen=True)
class _Element:
    """What a nest of loops does at one position."""

    stmt: Stmt
    position: tuple[Expr, ...]
    shape: tuple[int, ...]


def read_step(op: Any, nest: Stmt, kernel: Kernel, engine: str, reads_anywhere: bool, holds: Holds) -> Step:
    """The step of a block that `engine` has left to run element by element."""
    kind = STEP.get(op) or "map"
    try:
        if kind == "product":
            raise _Mismatch("a product needs one")
        if kind == "store" and not TRUSTED.get(op):
            raise _Mismatch("no guard keeps its store inside the array; keep it there, and set tt.TRUSTED")
        form, read = _READERS[kind]
        element = _element_of(nest)
        step = read(kernel, element) if element else None
        if step is None:
            raise _Mismatch(f"its block is not {form}")
        if not isinstance(step, ScanStep):
            _check_reads(kernel, step, reads_anywhere, holds)
    except _Mismatch as reason:
        raise Unsupported(f"{op.name} has no schedule on the engine {engine!r}, and {reason}") from None
    return step


def read_product(op: Any, nest: Stmt) -> dict[str, Any]:
    """The fields of a `ProductStep`, from its block, which an engine then replaces."""
    element = _element_of(nest)
    operands = [load.source for load in ir.collect(nest, ir.Load)]
    if element and len(element.shape) == len(operands) == 3 and all(len(x.shape) == 2 for x in operands):
        # Where an operand starts in its tile makes no difference.
        stmt = ir.rewrite(element.stmt, tirx.Add, lambda index: split_offset(index)[0])
        c, a, b = operands
        for transpose_a, transpose_b in product((False, True), repeat=2):
            if ir.same(stmt, product_step(c, a, b, transpose_a, transpose_b, *element.position)):
                tiles = {"accumulator": c.name, "left": a.name, "right": b.name}
                return tiles | {"transpose_a": transpose_a, "transpose_b": transpose_b}
    raise Unsupported(f"{op.name} declares a product, and its block is not `c[i, j] += a[i, k] * b[k, j]`")


def _element_of(nest: Stmt) -> _Element | None:
    """None unless the loops have constant bounds, and visit each position of one block once."""
    position, shape = [], []
    while isinstance(nest, tirx.For):
        extent = ir.constant(nest.extent)
        if extent is None or not ir.is_zero(nest.min) or nest.step is not None:
            return None
        position.append(nest.loop_var)
        shape.append(extent)
        nest = nest.body
    if isinstance(nest, s_tir.SBlockRealize):
        block = nest.block
        is_plain = ir.same(list(nest.iter_values), position) and ir.proves(nest.predicate)
        if not is_plain or block.init is not None or block.match_buffers:
            return None
        axes = [axis.var for axis in block.iter_vars]
        nest = ir.substitute(block.body, dict(zip(axes, position, strict=True)))
    return _Element(nest, tuple(position), tuple(shape))


def _common_fields(kernel: Kernel, element: _Element) -> dict[str, Any]:
    read = [load.source for load in ir.collect(element.stmt, ir.Load)]
    written = [store.buffer for store in ir.collect(element.stmt, tirx.BufferStore)]
    return {
        "reads": tuple(kernel.tiles_in(read)),
        "writes": tuple(kernel.tiles_in(written)),
        "position": element.position,
        "shape": element.shape,
    }


def _role(kernel: Kernel, buffer: Buffer) -> str | None:
    return kernel.tiles[buffer.name].role if kernel.tiles_in(buffer) else None


def _assigns_a_whole_tile(kernel: Kernel, element: _Element) -> bool:
    store = element.stmt
    return (
        isinstance(store, tirx.BufferStore)
        and _role(kernel, store.buffer) is not None
        and ir.same(list(store.indices), list(element.position))
        and kernel.tiles[store.buffer.name].shape == element.shape
    )


def _read_map(kernel: Kernel, element: _Element) -> Step | None:
    if not _assigns_a_whole_tile(kernel, element):
        return None
    role = _role(kernel, element.stmt.buffer)
    if role in READ_ONLY:
        raise _Mismatch(f"it writes a {role}, which is read-only")
    return MapStep(tile=element.stmt.buffer, value=element.stmt.value, **_common_fields(kernel, element))


def _read_copy(kernel: Kernel, element: _Element) -> Step | None:
    if not _assigns_a_whole_tile(kernel, element) or _role(kernel, element.stmt.buffer) not in READ_ONLY:
        return None
    fields = _common_fields(kernel, element)
    # Only the threads that hold a tile can compute from it.
    step_class = MapStep if fields["reads"] else CopyStep
    return step_class(tile=element.stmt.buffer, value=element.stmt.value, **fields)


def _read_store(kernel: Kernel, element: _Element) -> Step | None:
    test = element.stmt
    if not (isinstance(test, tirx.IfThenElse) and ir.is_call(test.condition, INSIDE)):
        return None
    store = test.then_case
    if test.else_case is not None or not isinstance(store, tirx.BufferStore):
        return None
    if store.buffer.scope() != "global":
        return None
    target = store.buffer[tuple(store.indices)]
    fields = _common_fields(kernel, element)
    value, combine = merging.split(store.value)
    return StoreStep(element=target, inside=test.condition, value=value, combine=combine, **fields)


def _read_reduction(kernel: Kernel, element: _Element) -> Step | None:
    if len(element.shape) != 2:
        return None
    body, test = element.stmt, None
    if isinstance(body, tirx.IfThenElse) and body.else_case is None:
        body, test = body.then_case, body.condition
    code = ir.statements(body)
    count = len(code) // 3
    if not code or [type(stmt) for stmt in code] != [tirx.Bind] * 2 * count + [tirx.BufferStore] * count:
        return None
    axis = 0 if _role(kernel, code[-1].buffer) == "ColumnWise" else 1
    if test is not None and not (isinstance(test, tirx.LT) and test.a.same_as(element.position[axis])):
        return None
    parts, kept = [], 1 - axis
    for load, merge, store in zip(code[:count], code[count : 2 * count], code[2 * count :], strict=True):
        is_element = isinstance(load.value, ir.Load) and _role(kernel, load.value.source) in MATRICES
        is_result = _role(kernel, store.buffer) == VECTORS[kept]
        is_own = ir.same(list(store.indices), [element.position[kept]])
        if not (is_element and is_result and is_own and store.value.same_as(merge.var)):
            return None
        parts.append(Reduced(store.buffer, load.value.source, load.var, merge.value))
    valid = None if test is None else test.b
    step = ReduceStep(parts=tuple(parts), valid=valid, axis=axis, **_common_fields(kernel, element))
    loads = [load.value for load in code[:count]]
    return step if ir.same(loads, [part.tile[element.position] for part in parts]) else None


def _read_scan(kernel: Kernel, element: _Element) -> Step | None:
    """The parts are taken on trust, and the code that they give must then be the block's."""
    binds = ir.collect(element.stmt, tirx.Bind)
    count = len(binds) // 3
    reads, merges = binds[: 2 * count], binds[2 * count :]
    if not binds or len(binds) % 3 or not all(isinstance(bind.value, ir.Load) for bind in reads):
        return None
    parts = []
    for earlier, later, merge in zip(reads[::2], reads[1::2], merges, strict=True):
        tile, before = later.value.source, earlier.value.source
        if _role(kernel, tile) not in (*MATRICES, *VECTORS) or kernel.tiles[tile.name].shape != element.shape:
            return None
        if kernel.tiles_in(merge.value) or ir.mentions(merge.value, *element.position):
            return None
        parts.append(
            Scanned(tile, earlier.var, later.var, merge.value, None if before.same_as(tile) else before)
        )
    carries = {None if part.carry is None else _role(kernel, part.carry) for part in parts}
    for axis, reverse in product(range(len(element.shape)), (False, True)):
        if carries != {None} and (len(element.shape) == 1 or carries != {VECTORS[1 - axis]}):
            continue
        step = ScanStep(parts=tuple(parts), axis=axis, reverse=reverse, **_common_fields(kernel, element))
        if ir.same(step.stmt, element.stmt):
            return step
    return None


def _read_print(kernel: Kernel, element: _Element) -> Step | None:
    line, where = element.stmt, ir.cast("bool", True)
    if isinstance(line, tirx.IfThenElse) and line.else_case is None:
        line, where = line.then_case, line.condition
    if not ir.is_call_of(line, PRINT_ELEMENT):
        return None
    args = arguments(line.value)
    return PrintStep(value=args.value, where=where, label=args.label, **_common_fields(kernel, element))


_READERS: dict[StepKind, tuple[str, Callable[[Kernel, _Element], Step | None]]] = {
    "map": ("`tile[i, j] = value` for every element of a tile", _read_map),
    "copy": ("`tile[i, j] = value` for every element of a read-only tile", _read_copy),
    "store": ("`if tt.inside(...): array[...] = value`", _read_store),
    "reduction": ("of the form that `tt.reduce_rows` has", _read_reduction),
    "scan": ("of the form that `tt.scan` has", _read_scan),
    "print": ("`if condition: tt.print_element(value, label)`", _read_print),
}
"""For each kind, the form of its block in words, and what reads that form."""


def _check_reads(kernel: Kernel, step: Step, reads_anywhere: bool, holds: Holds) -> None:
    """A GPU's thread holds only its own elements of a tile, and no engine orders a step's own elements."""
    roles = {kernel.tiles[name].role for name in (*step.reads, *step.writes)}
    if len(step.shape) == 1 and roles.issuperset(VECTORS) and not reads_anywhere:
        raise _Mismatch("it mixes a RowWise and a ColumnWise, whose elements other threads hold")
    for load in ir.collect(step.stmt, ir.Load):
        if load.source.name not in step.reads or load.source.scope() == "global":
            continue
        tile = kernel.tiles[load.source.name]
        is_own = step.reads_own(tile, load)
        if load.source.name in step.writes and not is_own:
            raise _Mismatch("it reads other elements of the tile that it writes; write a second tile")
        if reads_anywhere or tile.role == "Staged":
            continue
        if tile.role in OPERANDS:
            raise _Mismatch(f"it reads a {tile.role}, which only a product can")
        part = Part.read_by(load, step.position)
        if not (is_own or (part and part.fits(step.shape) and holds(part, step.shape))):
            raise _Mismatch(
                f"it reads elements of a {tile.role} that other threads hold; read a tile of the same shape "
                "at [i, j], a RowWise at [i], a ColumnWise at [j], or a Staged tile anywhere"
            )
