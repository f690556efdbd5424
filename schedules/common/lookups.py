"""How a whole op's function indexes arrays: as NumPy does, with an error for a bad index that matters."""

from collections.abc import Callable, Sequence
from functools import reduce

from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.tile import graph


def is_read(node: Expr) -> bool:
    return isinstance(node, ir.Load) and node.source.scope() == "global"


def _alike(index: Expr, extent: Expr) -> tuple[Expr, Expr]:
    dtype = "int32" if ir.itemsize(ir.dtype_of(index)) < 4 or ir.dtype_of(index) == "int32" else "int64"
    return ir.cast(dtype, index), ir.cast(dtype, extent)


def nearest(load: Expr, is_position: Callable[[Expr], bool]) -> Expr:
    """A read that is safe at any indices, even a tile's padding's. A negative one counts from the end."""
    indices = []
    for given, size in zip(load.indices, load.source.shape, strict=True):
        index, extent = _alike(given, size)
        if not is_position(given):
            index = tirx.max(tirx.Select(index < 0, index + extent, index), 0)
        indices.append(ir.i32(tirx.min(index, extent - 1)))
    return load.source[tuple(indices)]


def with_faults(
    value: Expr, is_position: Callable[[Expr], bool], is_proved: Callable[[Expr, int], bool]
) -> tuple[Expr, Expr | None]:
    """`value` with safe reads, and whether a bad index affects it, unless none can.

    `is_proved(load, axis)` says whether an index is known to be good.
    """

    def visit(node: Expr, parts: list[tuple[Expr, Expr | None]]) -> tuple[Expr, Expr | None]:
        values, faults = [each for each, _ in parts], [each for _, each in parts]
        new = graph.rebuild(node, values)
        if is_read(node):
            axes = [axis for axis in range(len(values)) if not is_proved(node, axis)]
            faults += [_is_outside(values[axis], node.source.shape[axis]) for axis in axes]
            return nearest(new, is_position), _any(faults)
        if all(each is None for each in faults):
            return new, None
        if graph.is_choice(node):
            return new, _any([faults[0], _both(values[0], faults[1]), _both(tirx.Not(values[0]), faults[2])])
        if ir.dtype_of(node) == "bool" and isinstance(node, _AND + _OR):
            # A good side that decides the result makes the other one idle.
            is_open = values if isinstance(node, _AND) else [tirx.Not(each) for each in values]
            faults = [_both(_any([is_open[1 - n], faults[1 - n]]), faults[n]) for n in range(2)]
        return new, _any(faults)

    return graph.fold(value, visit)


_AND, _OR = (tirx.And, tirx.BitwiseAnd), (tirx.Or, tirx.BitwiseOr)


def _is_outside(given: Expr, size: Expr) -> Expr:
    index, extent = _alike(given, size)
    return tirx.any(index < (0 if ir.dtype_of(given) == "uint64" else 0 - extent), index >= extent)


def _any(conditions: Sequence[Expr | None]) -> Expr | None:
    given = {graph.identity(each): each for each in conditions if each is not None}
    return reduce(tirx.any, given.values()) if given else None


def _both(condition: Expr, fault: Expr | None) -> Expr | None:
    return None if fault is None else tirx.all(condition, fault)
