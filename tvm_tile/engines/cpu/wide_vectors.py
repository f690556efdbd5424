"""Whether fused steps should take several of the machine's vectors at a time.

LLVM then interleaves their instructions, so that none waits for the one before, and loads a constant once.
"""

from collections.abc import Sequence
from math import gcd

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.kernel.steps import StoreStep, touched
from tvm_tile.kernel.tree import Step
from tvm_tile.tile.primitives import FILLED, INSIDE, STRIDED

from .memory import Memory
from .vector import accesses
from .vector.transcendentals import FUNCTIONS

_VECTORS = 4
_MOST_NODES = 600
"""Longer steps have enough to overlap already, and would take long to compile."""
_PLAIN = {FILLED.name, INSIDE.name, STRIDED.name, "tt.fast_max", "tirx.fabs"}
_POLYNOMIALS = {"tt.fast_exp", "tt.fast_exp2", *(f"tirx.{name}" for name in FUNCTIONS["float32"])}


def widest_lanes(memory: Memory, steps: Sequence[Step]) -> int:
    """How many lanes suit these steps, or 0 for no more than one vector's."""
    arrangement, shape, statements = memory.arrangement, steps[0].shape, [step.stmt for step in steps]
    calls = {call.op.name for call in ir.collect(statements, ir.Call)}
    if len(shape) != 2 or not calls <= _PLAIN | _POLYNOMIALS or ir.collect(statements, tirx.Let):
        return 0
    if len(ir.collect(statements, tvm.ir.Expr)) > _MOST_NODES or not all(
        _runs_along(memory, x) for x in steps
    ):
        return 0
    # LLVM leaves a tile on the stack if vectors of two sizes reach it.
    matrices = [name for step in steps for name in touched(step) if len(arrangement.tiles[name].shape) == 2]
    if any(map(memory.is_in_registers, matrices)):
        return 0
    panels = [arrangement.tiles[name].panel for step in steps for name in step.reads]
    return gcd(_VECTORS * arrangement.lanes, shape[arrangement.axis], *panels)


def _runs_along(memory: Memory, step: Step) -> bool:
    """Whether each access of an array is one run of memory, or one element."""
    elements: list[Expr] = ir.array_reads(step.stmt)
    if isinstance(step, StoreStep):
        if step.combine is not None:
            return False
        elements.append(step.element)
    distances = [accesses.step(each, step.position[memory.arrangement.axis]) for each in elements]
    return all(each is not None and ir.constant(each) in (0, 1) for each in distances)
