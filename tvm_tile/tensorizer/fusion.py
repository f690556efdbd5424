"""Group assignments into kernels: producers go into their readers, and consumers into epilogues."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Buffer, Expr
from tvm_tile.schedules.compute.formula import MERGES, Axis, Formula, Merge
from tvm_tile.tile import graph

from .nests import Assignment

_MOST_NODES = 200
"""A larger expression is stored, so that a chain of them, each used twice, does not double at every link."""


@dataclass(frozen=True, eq=False)
class _Array:
    """An array that is assigned once. Each element is `value`, or that merged over the `reduced` axes."""

    buffer: Buffer
    axes: tuple[Axis, ...]
    value: Expr
    reduced: dict[Axis, Expr] | None = None
    merge: Merge = "sum"

    @property
    def sources(self) -> list[Buffer]:
        return [load.source for load in ir.collect(self.value, ir.Load)]

    def at(self, value: Expr, indices: Sequence[Expr]) -> Expr:
        return ir.substitute(value, dict(zip(self.axes, map(ir.i64, indices), strict=True)))


def fuse(assignments: Sequence[Assignment], outputs: Collection[Buffer]) -> list[Formula]:
    """The kernels, in order, that leave in `outputs` what the assignments do. Other arrays are new ones."""
    arrays, stored, final = _assign_once(assignments, outputs)
    arrays = _needed(arrays, final)
    stored |= _too_large(arrays, stored)
    epilogues: dict[Buffer, _Array] = {}
    """For a stored array, the reduction that its kernel computes."""
    taken: set[Buffer] = set()
    for array in reversed(arrays.values()):
        if array.reduced is not None:
            chain = _consumers(array, arrays, stored, taken)
            taken.update(chain)
            stored.add(chain[-1])
            epilogues[chain[-1]] = array
    formulas = [
        _formula(x, arrays, stored, epilogues.get(x.buffer)) for x in arrays.values() if x.buffer in stored
    ]
    return [_renamed(each, final) for each in formulas]


def _assign_once(
    assignments: Sequence[Assignment], outputs: Collection[Buffer]
) -> tuple[dict[Buffer, _Array], set[Buffer], dict[Buffer, Buffer]]:
    """A new array for each assignment, those that must be stored, and the output that each last one is."""
    arrays: dict[Buffer, _Array] = {}
    latest: dict[Buffer, Buffer] = {}
    written = dict.fromkeys(each.element.source for each in assignments)
    copies = set()

    def define(like: Buffer, axes: Sequence[Axis], value: Expr, **reduction: object) -> Buffer:
        buffer = ir.buffer(like.name, map(ir.i64, like.shape), ir.dtype_of(like), "global")
        arrays[buffer] = _Array(buffer, tuple(axes), value, **reduction)  # type: ignore[arg-type]
        return buffer

    def current(load: Expr) -> Expr:
        array = load.source
        if array in written and array not in latest:
            # Its first contents are set aside, since a kernel must not read what it writes.
            axes = [ir.Var("axis", "int64") for _ in array.shape]
            latest[array] = define(array, axes, array[tuple(axes)])
            copies.add(latest[array])
        return latest.get(array, array)[tuple(load.indices)]

    for each in assignments:
        array = each.element.source
        axes = [x if isinstance(x, ir.Var) else ir.Var("axis", "int64") for x in each.position]
        if update := each.update():
            merge, term = update
            before, term = current(array[tuple(axes)]), ir.rewrite(term, ir.Load, current)
            reduced = {axis: _count(each.loops[axis]) for axis in each.reduced}
            value = define(array, axes, term, reduced=reduced, merge=merge)[tuple(axes)]
            if not (merge == "sum" and ir.is_zero(arrays[before.source].value)):
                value = MERGES[merge](before, value)
        else:
            value = ir.rewrite(each.value, ir.Load, current)
            value = ir.substitute(value, {axis: ir.i64(0) for axis in each.reduced})
        latest[array] = define(array, axes, value)
    final = {latest[array]: array for array in written if array in outputs}
    return arrays, {*copies, *final}, final


def _count(extent: Expr) -> Expr:
    """How often a loop turns. One such as `range(n - 4)` may have a negative extent."""
    is_size = all(
        isinstance(node, ir.Var | tirx.Cast | tirx.Mul) or ir.proves(node >= 0)
        for node in graph.nodes(extent)
    )
    return extent if is_size else ir.simplify(tirx.max(extent, ir.i64(0)))


def _needed(arrays: dict[Buffer, _Array], results: Collection[Buffer]) -> dict[Buffer, _Array]:
    needed = set(results)
    for array in reversed(arrays.values()):
        if array.buffer in needed:
            needed.update(array.sources)
    return {buffer: array for buffer, array in arrays.items() if buffer in needed}


def _too_large(arrays: dict[Buffer, _Array], stored: set[Buffer]) -> set[Buffer]:
    large, inlined = set(), dict[Buffer, int]()
    for buffer, array in arrays.items():
        size = len(graph.nodes(array.value)) + sum(inlined.get(each, 0) for each in array.sources)
        if array.reduced is None and size > _MOST_NODES:
            large.add(buffer)
        elif array.reduced is None and buffer not in stored:
            inlined[buffer] = size
    return large


def _consumers(
    reduction: _Array, arrays: dict[Buffer, _Array], stored: set[Buffer], taken: set[Buffer]
) -> list[Buffer]:
    """The reduction and the most arrays that follow it elementwise, if only the last is used further."""
    axes_of = {reduction.buffer: list(reduction.axes)}
    """For each array that follows, which of the reduction's axes each of its own is."""
    best = [reduction.buffer]
    for buffer, array in arrays.items():
        if array.reduced is not None or buffer in taken:
            continue
        loads = [load for load in ir.collect(array.value, ir.Load) if load.source in axes_of]
        found = [_matching_axes(array, load, axes_of[load.source]) for load in loads]
        if not found or any(each is None or not ir.same(each, found[0]) for each in found):
            continue
        earlier = set(axes_of)
        axes_of[buffer] = found[0] or []
        outside = (each for each in arrays.values() if each.buffer not in axes_of)
        if earlier.isdisjoint(stored) and all(earlier.isdisjoint(each.sources) for each in outside):
            best = list(axes_of)
    return best


def _matching_axes(reader: _Array, load: Expr, labels: Sequence[Expr]) -> list[Expr] | None:
    """The label of each of the reader's axes, if it reads every element once, in any order of axes."""
    found: dict[Axis, Expr] = {}
    extents = dict(zip(reader.axes, reader.buffer.shape, strict=True))
    for axis, extent, label in zip(load.indices, load.source.shape, labels, strict=True):
        if ir.constant(extent) == 1:
            continue
        if not isinstance(axis, ir.Var) or axis not in extents or axis in found:
            return None
        if not ir.proves(extents[axis] == extent):
            return None
        found[axis] = label
    if any(axis not in found and ir.constant(extent) != 1 for axis, extent in extents.items()):
        return None
    return [found.get(axis, ir.i64(0)) for axis in reader.axes]


def _formula(
    array: _Array, arrays: dict[Buffer, _Array], stored: set[Buffer], reduction: _Array | None
) -> Formula:
    total = None if reduction is None else ir.Var("total", ir.dtype_of(reduction.buffer))
    positions = []
    """Where the reduction is read. They differ only along axes of length 1."""

    def inlined(value: Expr) -> Expr:
        return ir.rewrite(value, ir.Load, element)

    def element(load: Expr) -> Expr:
        if reduction is not None and load.source.same_as(reduction.buffer):
            positions.append(list(load.indices))
            return total
        source = arrays.get(load.source)
        if source is None or source.buffer in stored:
            return load
        return inlined(source.at(source.value, load.indices))

    extents = dict(zip(array.axes, array.buffer.shape, strict=True))
    value = element(array.buffer[array.axes]) if array is reduction else inlined(array.value)
    if reduction is None or reduction.reduced is None:
        return Formula(array.buffer, array.axes, extents, value)
    term = inlined(reduction.at(reduction.value, positions[0]))
    extents |= reduction.reduced
    return Formula(
        array.buffer, array.axes, extents, value, total, term, reduction.merge, tuple(reduction.reduced)
    )


def _renamed(formula: Formula, names: dict[Buffer, Buffer]) -> Formula:
    term = None if formula.term is None else ir.substitute(formula.term, names)
    value = ir.substitute(formula.value, names)
    return replace(formula, out=names.get(formula.out, formula.out), value=value, term=term)
