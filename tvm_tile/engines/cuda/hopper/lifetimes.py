"""Group a kernel's loads into rings, by the steps that first and last need them."""

from dataclasses import dataclass

from tvm_tile import ir
from tvm_tile.engines.cuda import tma
from tvm_tile.engines.cuda.allocation import SHARED_ALIGNMENT, Memory, round_up
from tvm_tile.engines.cuda.stores import PIECE_BYTES, staging_room
from tvm_tile.engines.storage import Shared
from tvm_tile.ir import Expr
from tvm_tile.kernel.steps import (
    CopyStep,
    MapStep,
    ProductStep,
    steps_in,
    touched,
)
from tvm_tile.kernel.tree import Assign, Branch, Loop, Node, Step, resolve, walk

from .rings import Ring


@dataclass(frozen=True)
class Lifetime:
    """A ring with the first and the last node that read it."""

    ring: Ring
    first: Node
    last: Node


def find_lifetimes(memory: Memory, maps: tma.TensorMaps) -> list[Lifetime]:
    may_share = memory.kernel.options.cluster == 2 and _in_lockstep(memory)
    return _find_rings(memory, maps, memory.kernel.body, _outer_stages(memory), may_share)


def _outer_stages(memory: Memory) -> int:
    """The slots of what is loaded outside loops. With two, a block's next tile loads during this one."""

    def ring_bytes(nodes: list[Node], stages: int) -> int:
        total = 0
        for node in nodes:
            if isinstance(node, Loop):
                total += ring_bytes(node.body, node.stages)
            elif isinstance(node, Branch):
                total += ring_bytes(node.body + node.otherwise, 1)
            elif isinstance(node, CopyStep):
                storage = memory.arrangement.storage[node.writes[0]]
                assert isinstance(storage, Shared)
                total += round_up(storage.nbytes * stages, SHARED_ALIGNMENT)
        return total

    has_room = staging_room(memory, memory.shared_bytes + ring_bytes(memory.kernel.body, 2)) >= PIECE_BYTES
    return 2 if memory.kernel.options.blocks and has_room else 1


def _in_lockstep(memory: Memory) -> bool:
    """Whether the two blocks of a cluster take the same path through the kernel."""
    kernel = memory.kernel
    choices: list[Expr] = []
    for node in walk(kernel.body):
        if isinstance(node, Loop | Branch) and any(isinstance(step, CopyStep) for step in steps_in([node])):
            choices += [node.start, node.count] if isinstance(node, Loop) else [node.condition]
    return not ir.mentions(resolve(choices, memory.definitions), kernel.axes[-1], *kernel.scalars)


def _join_staged(spans: dict[tuple[int, int, int], list[CopyStep]], nodes: list[Node]) -> None:
    """Put what a Query is computed from in one ring with the operand that it then meets."""
    for first, last, updates in list(spans):
        later = (n for n in range(last + 1, len(nodes)) if isinstance(nodes[n], Step | Loop | Branch))
        after = next((n for n in later if not isinstance(nodes[n], CopyStep)), None)
        if first < last or after is None:
            continue
        if not (isinstance(nodes[last], MapStep) and isinstance(nodes[after], ProductStep)):
            continue
        if operands := spans.pop((after, after, updates), None):
            loads = spans.pop((first, last, updates)) + operands
            spans[first, after, updates] = sorted(loads, key=steps_in(nodes).index)


def _find_rings(
    memory: Memory,
    maps: tma.TensorMaps,
    nodes: list[Node],
    stages: int,
    may_share: bool,
    loop: Loop | None = None,
) -> list[Lifetime]:
    spans: dict[tuple[int, int, int], list[CopyStep]] = {}
    updates = 0  # A ring is filled all at once, so no scalar may change between its loads.
    for n, node in enumerate(nodes):
        assigned = (each.stmt.buffer for each in walk([node]) if isinstance(each, Assign))
        if any(scalar not in memory.definitions for scalar in assigned):
            updates += 1
        if isinstance(node, CopyStep):
            readers = [m for m in range(n + 1, len(nodes)) if node.writes[0] in touched(nodes[m])]
            if readers:
                spans.setdefault((readers[0], readers[-1], updates), []).append(node)
    _join_staged(spans, nodes)
    found = [
        Lifetime(Ring(memory, maps, loads, stages, may_share, loop), nodes[first], nodes[last])
        for (first, last, _), loads in spans.items()
    ]
    for node in nodes:
        if isinstance(node, Loop):
            found += _find_rings(memory, maps, node.body, node.stages, may_share, node)
        elif isinstance(node, Branch):
            found += _find_rings(memory, maps, node.body, 1, may_share)
            found += _find_rings(memory, maps, node.otherwise, 1, may_share)
    return found
