"""What steps may prefetch for later ones. Memory would otherwise be idle until those have to wait for it."""

from collections.abc import Sequence

from tvm_tile import ir
from tvm_tile.ir import Expr
from tvm_tile.kernel.steps import StoreStep
from tvm_tile.kernel.tree import Kernel, Step, resolve

from .fused_loops import ordered
from .vector import accesses
from .vector.vectorizer import can_fault


def _array_elements(step: Step) -> list[Expr]:
    """Those that a step reads, or the one that it stores."""
    return [step.element] if isinstance(step, StoreStep) else ir.array_reads(step.stmt)


class Lookahead:
    def __init__(self, kernel: Kernel, axis: int) -> None:
        self._axis, definitions = axis, kernel.definitions()
        steps = [node for node in kernel.body if isinstance(node, Step) and len(node.shape) == 2]
        found = [(step, resolve(each, definitions)) for step in steps for each in _array_elements(step)]
        self._rectangles = [(step, element) for step, element in found if self._is_rectangle(step, element)]

    def _is_rectangle(self, step: Step, element: Expr) -> bool:
        """Whether each line of a step is its own run of the array, at an address that is always known."""
        indices = list(element.indices)
        along, across = (accesses.step(element, step.position[n]) for n in (self._axis, 1 - self._axis))
        if along is None or across is None or ir.collect(indices, ir.Load) or can_fault(indices):
            return False
        return ir.constant(along) == 1 and ir.constant(across) != 0

    def _results(self, shape: tuple[int, ...], position: Sequence[Expr]) -> list[Expr]:
        """The elements that the block will store for this position of a tile."""
        stores = [pair for pair in self._rectangles if isinstance(pair[0], StoreStep)]
        return [step.at(element, *position) for step, element in stores if step.shape == shape]

    def for_steps(self, steps: Sequence[Step]) -> list[Expr]:
        """For steps that compute from tiles alone: the block's results, and what the next block loads."""
        shape, position = steps[0].shape, steps[0].position
        if len(shape) != 2 or any(map(_array_elements, steps)) or not any(step.reads for step in steps):
            return []
        along, line = position[self._axis], position[1 - self._axis]
        later = ordered(self._axis, along, line + shape[1 - self._axis])
        loads = [pair for pair in self._rectangles if not isinstance(pair[0], StoreStep)]
        following = [step.at(element, *later) for step, element in loads if step.shape == shape]
        return [*following, *self._results(shape, position)]
