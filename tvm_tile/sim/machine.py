"""The state of a running batch of blocks."""

from collections.abc import Container, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .barriers import Barrier, WarpBarrier
from .clocks import TIME_SHIFT, Clocks
from .errors import Fault
from .mbarriers import MBarriers
from .memory.banks import count_conflicts
from .memory.global_memory import GlobalMemory
from .memory.local_memory import LocalMemory
from .memory.shared_memory import SharedMemory
from .scalar_types import Array
from .syntax import Instruction
from .threads import Batch, Group
from .wgmma_registers import WgmmaRegisters

DEAD = np.empty(0, np.uint8)  # in a register that no thread will read again


@dataclass
class Setup:
    """What the batches of one launch have in common."""

    register_count: int
    features: Set[str]
    symbols: dict[str, int]
    shared_spans: list[tuple[int, int]]
    local_size: int
    thread_registers: int
    global_memory: GlobalMemory


class Machine:
    """A register is an array with a value for every thread of the batch, or with one value for all.

    Register arrays are never changed in place, so instructions may share them. Arithmetic is done for every
    thread. Results are merged with the old values only in the registers that waiting threads will read.
    """

    def __init__(self, batch: Batch, setup: Setup) -> None:
        self.batch = batch
        self.launch = batch.launch
        self.setup = setup
        self.registers: list[Array] = [DEAD] * setup.register_count
        self.alive = batch.exists.copy()
        self.group = Group(batch.exists)
        self.needed: Container[int] = ()  # by threads outside the group
        self.events = 0  # counts what could let a waiting thread go on
        self.clocks = Clocks(batch, setup.features)
        self.shared = SharedMemory(batch, self.clocks, setup.shared_spans)
        self.local = LocalMemory(batch.size, setup.local_size)
        self.global_memory = setup.global_memory
        self.global_memory.races.begin(self.clocks)
        self.global_memory.early = np.full(batch.size, True) if batch.launch.is_dependent else None
        self.warp_barrier = WarpBarrier(batch, self.clocks)
        self.operand_cache: dict[tuple[int, ...], tuple[Sequence[object], Array]] = {}
        self.printed: dict[int, str] = {}  # by thread: its last `printf`, which explains a trap after it
        self._barriers: dict[int | str, Barrier] = {}
        self._known_at_exit = self.clocks.vectors(batch.blocks)

    @cached_property
    def mbarriers(self) -> MBarriers:
        return MBarriers(self.batch, self.clocks, self.shared)

    @cached_property
    def wgmma(self) -> WgmmaRegisters:
        return WgmmaRegisters(self.clocks)

    @cached_property
    def register_budget(self) -> Array:
        """For `setmaxnreg`: the registers that each thread owns."""
        return np.where(self.batch.exists, self.setup.thread_registers, 0)

    def barrier(self, name: int | str) -> Barrier:
        """A block's barrier by its number, or "cluster"."""
        if name not in self._barriers:
            blocks = self.batch.cluster_size if name == "cluster" else 1
            self._barriers[name] = Barrier(self.batch, self.clocks, blocks)
        return self._barriers[name]

    def write(self, number: int, values: Array) -> None:
        """Set a register from values for the whole batch."""
        if number in self.needed and (old := self.registers[number]) is not DEAD:
            values = np.where(self.group.mask, values, old.view(values.dtype))
        self.registers[number] = values

    def spread(self, values: Array) -> Array:
        """Values for the group's threads, on the last axis, as values for the whole batch."""
        if self.group.full:
            return np.ascontiguousarray(values)
        everyone = np.zeros((*values.shape[:-1], self.batch.size), values.dtype)
        if self.group.is_whole(32):
            rows = values.shape[:-1]
            everyone.reshape(*rows, -1, 32)[..., self.group.units(32), :] = values.reshape(*rows, -1, 32)
        else:
            everyone[..., self.group.threads] = values
        return everyone

    def count_bank_conflicts(
        self, locations: Array, size: int, lanes: Array, instruction: Instruction
    ) -> None:
        if conflicts := count_conflicts(locations, size, lanes):
            by_line = self.launch.bank_conflicts_by_line
            by_line[instruction.line] = by_line.get(instruction.line, 0) + conflicts
            self.launch.bank_conflicts += conflicts

    def exit(self, instruction: Instruction) -> None:
        threads = self.group.threads
        self.clocks.tick(instruction)
        self.alive[threads] = False
        self.events += 1
        if self.setup.features & {"bulk", "mbarrier"} or self.batch.cluster_size > 1:
            self.clocks.release(threads, self._known_at_exit, self.batch.block[threads])
        self.warp_barrier.complete(self.alive)
        for barrier in self._barriers.values():
            barrier.complete(self.alive)

    def check_exits(self) -> None:
        """A block's shared memory goes with its last thread, so nothing may still be using it."""
        visits = self.shared.visits
        for block, agent in np.argwhere((visits > 0) & (visits >= self._known_at_exit))[:1]:
            thread = int(block) * self.batch.threads
            access = self.clocks.describe(int(visits[block, agent]) << TIME_SHIFT | int(agent), thread)
            raise Fault("missing wait", f"the block may exit while {access} uses its shared memory", thread)
