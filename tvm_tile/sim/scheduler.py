"""Runs a batch of blocks to its end, with all the threads at one instruction running at once."""

import numpy as np

from .basic_blocks import Program
from .errors import Fault, KernelError
from .flow import Block, Step
from .machine import DEAD, Machine
from .memory.arrays import POISON
from .scalar_types import UNITS
from .syntax import Instruction, Register
from .threads import Group

# Polling that changes nothing this many times in a row is a deadlock.
_PATIENCE = 500


class Scheduler:
    def __init__(self, program: Program, machine: Machine) -> None:
        self._m = machine
        self._blocks = program.blocks
        self._groups = {0: machine.group}  # by the rank of the block that they wait to enter
        self._held: dict[int, int] = {}  # the gate's news when it last held its group
        self._timed_out: set[int] = set()
        self._idle = (0, 0)  # an event count, and the time-outs since it last changed
        self._needed: dict[frozenset[int], frozenset[int]] = {}
        self._every_register = range(len(machine.registers))
        self._at: Instruction = program.blocks[0].instruction
        for number in program.blocks[0].live:
            size = program.register_sizes[number]
            unset = np.full(size, POISON, np.uint8).view(UNITS[size]) if size else np.zeros(1, np.bool_)
            machine.registers[number] = unset

    def run(self) -> None:
        m = self._m
        try:
            while self._groups:
                self._enter(self._blocks[self._choose()])
            m.check_exits()
        except Fault as fault:
            thread = m.group.threads[0] if fault.thread is None else fault.thread
            where = f"at {self._at}\n  in kernel {m.launch.kernel}, {m.batch.describe(int(thread))}"
            raise KernelError(fault.kind, f"{fault.detail}\n  {where}") from None

    def _choose(self) -> int:
        ready = sorted(rank for rank in self._groups if not self._is_held(rank))
        if not ready:
            ready = self._time_out()
        if len(ready) > 1:
            # Prefer threads that no others are on their way to join.
            occupied = sum(1 << rank for rank in self._groups)
            return next((rank for rank in ready if not self._blocks[rank].before & occupied), ready[0])
        return ready[0]

    def _is_held(self, rank: int) -> bool:
        gate = self._blocks[rank].gate
        return gate is not None and rank in self._held and self._held[rank] == gate.news(self._m)

    def _time_out(self) -> list[int]:
        events, rounds = self._idle
        self._idle = (self._m.events, rounds + 1 if events == self._m.events else 0)
        polling = sorted(r for r in self._groups if (gate := self._blocks[r].gate) and gate.times_out)
        if not polling or self._idle[1] > _PATIENCE:
            raise self._deadlock()
        self._timed_out.update(polling)
        for rank in polling:
            del self._held[rank]
        return polling

    def _deadlock(self) -> KernelError:
        m, lines = self._m, []
        for rank, group in sorted(self._groups.items()):
            block, m.group = self._blocks[rank], group
            assert block.gate is not None
            who = m.batch.describe(int(group.threads[0]))
            lines.append(f"\n  {who} waits at {block.instruction}: {block.gate.reason(m)}")
        return KernelError("deadlock", f"no thread of kernel {m.launch.kernel} can go on{''.join(lines)}")

    def _enter(self, block: Block) -> None:
        m = self._m
        group = m.group = self._groups.pop(block.rank)
        self._at = block.instruction
        if block.rank in self._timed_out:
            self._timed_out.remove(block.rank)
        elif block.gate is not None and (passes := block.gate.passes(m)) is not None:
            going = group.where(passes)
            if staying := group.without(going):
                self._groups[block.rank], self._held[block.rank] = staying, block.gate.news(m)
            if going is None:
                return
            group = m.group = going
        self._run_steps(block.steps)
        if block.next is None:
            m.exit(block.instruction)
        elif block.condition is None or block.taken is None:
            self._send(group, block.next)
        else:
            taken = self._where(block.condition)
            self._send(taken, block.taken)
            self._send(group.without(taken), block.next)

    def _run_steps(self, steps: list[Step]) -> None:
        m, registers = self._m, self._m.registers
        waiting = frozenset(self._groups)
        if waiting not in self._needed:
            self._needed[waiting] = frozenset().union(*(self._blocks[rank].live for rank in waiting))
        group, needed = m.group, self._needed[waiting]
        m.needed = needed
        for step in steps:
            self._at = step.instruction
            if step.timed:
                m.clocks.tick(step.instruction)
            if step.guard is None:
                step.run(m)
            elif part := self._where(step.guard):
                if part is not group:
                    m.group, m.needed = part, self._every_register
                step.run(m)
                m.group, m.needed = group, needed
            for number in step.last_uses:
                if number not in needed:
                    registers[number] = DEAD

    def _where(self, predicate: Register) -> Group | None:
        values = self._m.registers[predicate.number]
        return self._m.group.where(~values if predicate.negated else values)

    def _send(self, group: Group | None, block: Block) -> None:
        if group is not None:
            there = self._groups.get(block.rank)
            self._groups[block.rank] = group if there is None else group.joined(there)
            self._held.pop(block.rank, None)
