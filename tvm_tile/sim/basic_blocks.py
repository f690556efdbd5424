"""A parsed kernel as basic blocks of closures."""

import weakref

from . import instructions  # noqa: F401  (registers the handlers)
from .decoder import Decoder, Facts, decode
from .flow import Block, Step, arrange
from .syntax import Address, Entry, Instruction, Register, Symbol, Vector
from .wgmma_watch import watch_wgmma_registers


class Program:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        symbols = {*entry.variables, *(parameter.name for parameter in entry.parameters)}
        self.facts = Facts(symbols, _flushed_registers(entry), set())
        self._position = 0
        self._end = Instruction(
            "ret", [], None, entry.instructions[-1].line if entry.instructions else 0, "ret"
        )
        self.blocks = arrange(self._build())
        weakref.finalize(self, _unlink, self.blocks)
        self.register_sizes = {
            x.number: x.size for instruction in entry.instructions for x in _registers(instruction)
        } | {0: 0}
        if "wgmma" in self.facts.features:
            watch_wgmma_registers([step for block in self.blocks for step in block.steps])

    def _new_block(self, instruction: Instruction) -> Block:
        self._position += 1
        return Block(instruction, self._position)

    def _build(self) -> Block:
        code = [*self.entry.instructions, self._end]
        targets = {
            self.entry.labels[x.name]
            for instruction in code
            if instruction.opcode == "bra"
            for x in instruction.operands
            if isinstance(x, Symbol)
        }
        labelled = {at: Block(code[at], 0) for at in targets}
        first = block = self._new_block(code[0])
        converged = 0
        for at, instruction in enumerate(code):
            if at in labelled:
                self._position += 1
                block.next, block, converged = labelled[at], labelled[at], 0
                block.position = self._position
            if instruction.opcode.partition(".")[0] in ("bra", "ret", "exit"):
                label = instruction.operands[0] if instruction.operands else None
                if isinstance(label, Symbol):
                    target = labelled[self.entry.labels[label.name]]
                else:
                    target = self._new_block(instruction)
                block, converged = self._branch(block, instruction, instruction.guard, target), 0
            else:
                block, converged = self._append(block, instruction, converged)
        return first

    def _branch(self, block: Block, instruction: Instruction, guard: Register | None, target: Block) -> Block:
        following = self._new_block(instruction)
        if guard is None:
            block.next = target
        else:
            block.condition, block.taken, block.next = guard, target, following
        return following

    def _append(self, block: Block, instruction: Instruction, converged: int) -> tuple[Block, int]:
        """Add an instruction. `converged` is the width of the units known to be whole at this point."""
        d, guard = Decoder(instruction, self.facts), instruction.guard
        run = decode(d)
        gate = None if d.gate and guard is None and 0 < d.gate.converges <= converged else d.gate
        if gate is None and d.then is None:
            reads = d.reads if guard is None else [*d.reads, guard.number]
            block.steps.append(Step(instruction, run, guard, reads, d.writes, d.timed))
            return block, converged
        # A gate begins a block, so a guard on one becomes a branch around it.
        after = self._new_block(instruction)
        if guard is not None:
            block = self._branch(block, instruction, guard._replace(negated=not guard.negated), after)
        halves = [(gate, run), *([d.then] if d.then else [])]
        for i, (half_gate, half) in enumerate(halves):
            if half_gate is not None:
                block.next = self._new_block(instruction)
                block = block.next
                block.gate = half_gate
            writes = d.writes if i == len(halves) - 1 else []
            block.steps.append(Step(instruction, half, None, d.reads, writes, d.timed))
        if guard is not None:
            block.next = after
            return after, 0
        return block, gate.converges if gate and not d.then else 0


def _unlink(blocks: list[Block]) -> None:
    """Loops are reference cycles, which would keep a dropped kernel in memory until a full collection."""
    for block in blocks:
        block.taken = block.next = None


def _registers(instruction: Instruction) -> list[Register]:
    found, stack = [], [instruction.guard, *instruction.operands]
    while stack:
        operand = stack.pop()
        if isinstance(operand, Register):
            found.append(operand)
        elif isinstance(operand, Vector):
            stack += operand.items
        elif isinstance(operand, Address):
            stack += [operand.base, *operand.coordinates]
    return found


def _flushed_registers(entry: Entry) -> set[int]:
    """The registers that only flushing f32 instructions write. Their readers need not flush them again."""
    flushed: set[int] = set()
    other: set[int] = set()
    for instruction in entry.instructions:
        opcode = instruction.opcode
        flushes = ".ftz" in opcode and opcode.endswith(".f32") and not opcode.startswith(("cvt", "set"))
        for target in instruction.operands[:1]:
            for x in target.items if isinstance(target, Vector) else [target]:
                if isinstance(x, Register):
                    (flushed if flushes else other).add(x.number)
    return flushed - other
