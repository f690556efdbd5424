"""The producers' side of the Hopper pipeline: they fill each ring where the kernel makes its last load."""

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from tvm_tile import ir
from tvm_tile.engines.cuda import dependent_launch
from tvm_tile.engines.cuda.allocation import Memory
from tvm_tile.engines.cuda.scalar_sums import control_in_warps, summand
from tvm_tile.engines.instructions import ptx
from tvm_tile.ir import Code, Expr
from tvm_tile.kernel.steps import (
    CopyStep,
)
from tvm_tile.kernel.tree import Assign, Node, Step, walk

from .ordering import Idle, need_scalars
from .rings import Ring, by_one_producer


@dataclass(frozen=True)
class Producer:
    memory: Memory
    rings: list[Ring]
    rank: Expr
    """The block's rank in its cluster."""
    idle: Idle

    @property
    def is_copying(self) -> bool:
        """Whether a whole warpgroup copies. Otherwise one thread drives TMA."""
        return any(ring.needs_threads for ring in self.rings)

    @property
    def is_computing(self) -> bool:
        """Whether its threads work out every element of some operand, which takes many registers."""
        return any(needed is True and not copy.vectors for ring in self.rings for needed, copy in ring.copies)

    @cached_property
    def _is_alone(self) -> bool:
        """Whether that thread also works the scalars out with no help from its warp."""
        return not self.is_copying and all(summand(node) is None for node in walk(self.memory.kernel.body))

    def tile(self) -> Code:
        """The code for one iteration of the grid."""
        body = self.memory.kernel.body
        nodes: list[Node] = [
            node for node in body if not isinstance(node, Step) or isinstance(node, CopyStep)
        ]
        # Where its first tile lies is worked out while the kernel before still runs.
        scalars = [*takewhile(_is_arithmetic, nodes)]
        rest = nodes[len(scalars) :]
        ready = self._code(scalars), need_scalars(self.memory, scalars, rest, copies=True)
        wait = dependent_launch.wait_for_earlier_kernels(self.memory.kernel)
        return ready, self.idle.hold_back(), wait, self._code(rest)

    def around(self, tiles: Code) -> Code:
        """All the producers' code."""
        drained = [ring.drain() for ring in self.rings if ring.multicast]
        if self._is_alone:
            return by_one_producer(self.memory, [tiles, drained])
        if not self.is_copying:
            tiles = ir.when(self.memory.warp == self.memory.warps, tiles)
        landed = ptx("cp.async.wait_all") if any(ring.runs_ahead for ring in self.rings) else None
        return tiles, landed, by_one_producer(self.memory, drained) if drained else None

    def _code(self, nodes: list[Node]) -> Code:
        starts: dict[Step, Ring] = {ring.loads[-1]: ring for ring in self.rings}
        code = []
        for node in nodes:
            if not isinstance(node, Step):
                code.append(control_in_warps(node, self._code))
            elif node in starts:
                code.append(starts[node].produce(self.rank, alone=self._is_alone))
        return code


def _is_arithmetic(node: Node) -> bool:
    return isinstance(node, Assign) and not ir.array_reads(node.stmt)
