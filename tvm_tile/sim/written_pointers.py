"""Which of a kernel's pointers its stores may go through. Reads through the others cannot race."""

from collections import defaultdict

from .syntax import Address, Entry, Instruction, Operand, Register, Symbol, Vector


def stored_through(entry: Entry) -> set[str] | None:
    """The parameters and variables that stores to global memory take their addresses from.

    This follows every 64-bit register back to all that it is ever computed from. It gives None, for any
    array, where an address may have come from memory or from two halves.
    """
    definitions: dict[int, list[Instruction]] = defaultdict(list)
    for instruction in entry.instructions:
        for target in _items(instruction.operands[0]) if instruction.operands else ():
            if isinstance(target, Register) and target.size == 8:
                definitions[target.number].append(instruction)
    # With each operand: whether it is the address of a tensor map, which holds the array's.
    stack = [
        (operand.base, bool(operand.coordinates))
        for instruction in entry.instructions
        if _stores_globally(instruction.opcode)
        for operand in [x for x in instruction.operands if isinstance(x, Address)][:1]
    ]
    names, seen = set(), set()
    while stack:
        operand, is_map = item = stack.pop()
        if isinstance(operand, Symbol):
            names.add(operand.name)
        elif isinstance(operand, Register) and item not in seen:
            seen.add(item)
            for instruction in definitions[operand.number]:
                for source in instruction.operands[1:]:
                    if isinstance(source, Address) and instruction.opcode.startswith("ld.param"):
                        if is_map or not isinstance(source.base, Symbol):
                            return None
                        names.add(source.base.name)
                    elif isinstance(source, Address | Vector):
                        return None
                    else:
                        stack.append((source, is_map))
    return names


def _items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Vector) else (operand,)


def _stores_globally(opcode: str) -> bool:
    if opcode.startswith(("cp.async.bulk", "cp.reduce")):
        return ".global.shared" in opcode
    stores = opcode.startswith(("st.", "atom.", "red.", "wmma.store"))
    return stores and ".shared" not in opcode and ".local" not in opcode
