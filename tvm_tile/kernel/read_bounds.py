"""An element outside its array reads as zero. What the loops' bounds prove to be inside costs nothing."""

from collections.abc import Callable
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_tile import ir
from tvm_tile.ir import Expr, Stmt
from tvm_tile.tile import graph
from tvm_tile.tile.sharing import LET

from .tree import Kernel


def is_within(index: Expr, extent: Expr) -> Expr:
    """`0 <= index < extent`. Compilers would rearrange two plain comparisons into ones that overflow."""
    dtype = "int32" if ir.dtype_of(index) == "int32" else "int64"
    index, extent = ir.cast(dtype, index), ir.cast(dtype, extent)
    return index | (extent - 1 - index) >= 0


def range_tests(element: Expr, proves: Callable[[Expr], bool]) -> list[Expr]:
    """What must hold, and is not proved, for an element to be inside its array."""
    tests = []
    for index, extent in zip(element.indices, element.source.shape, strict=True):
        size = ir.i32(extent) if ir.dtype_of(index) == "int32" else ir.i64(extent)
        position = ir.cast(ir.dtype_of(size), index)
        if not (proves(position >= 0) and proves(position < size)):
            tests.append(is_within(index, extent))
    return tests


def guarded(kernel: Kernel, load: Expr, proves: Callable[[Expr], bool]) -> Expr:
    if any(kernel.tiles[name].role != "Staged" for name in kernel.tiles_in(load.source)):
        return load  # It is read only at the element being computed.
    tests = range_tests(load, proves)
    return tirx.if_then_else(ir.all_of(tests), load, ir.cast(ir.dtype_of(load), 0)) if tests else load


def guard_lets(kernel: Kernel, node: Any) -> Any:
    """Guard the reads of each `tt.let`, even in a trusted kernel: they have left the tests around them."""

    def guard(let: Expr) -> Expr:
        return ir.rewrite(let, ir.Load, lambda load: guarded(kernel, load, ir.proves))

    return ir.replace_calls(node, LET, guard)


def guard_primitive(kernel: Kernel, step: Expr, nest: Stmt) -> Stmt:
    """The blocks of a user's primitive, with guards on what they read of the arrays that it was given."""
    given = {each.source if isinstance(each, tvm.ir.TensorRegion) else each for each in step.args}
    calls = ir.collect(nest, ir.Call)
    addressed = {each.args[0].source for each in calls if graph.op_name(each) == "tirx.address_of"}
    analyzer = ir.Analyzer()
    for axis in (axis for block in ir.collect(nest, s_tir.SBlock) for axis in block.iter_vars):
        analyzer.bind(axis.var, axis.dom)

    def guard(load: Expr) -> Expr:
        is_array = load.source.scope() == "global" and load.source in given - addressed
        return guarded(kernel, load, analyzer.can_prove) if is_array else load

    return ir.rewrite(nest, ir.Load, guard)


def refuse_outside(load: Expr) -> None:
    """A constant index outside a constant shape is a mistake, and not an edge."""
    for index, extent in zip(load.indices, load.source.shape, strict=True):
        size = int(extent) if isinstance(extent, tirx.IntImm) else None
        if isinstance(index, tirx.IntImm) and (int(index) < 0 or (size is not None and int(index) >= size)):
            axis = "an axis" if size is None else f"an axis of length {size}"
            raise ValueError(f"index {int(index)} is outside {axis} of {load.source.name!r}")
