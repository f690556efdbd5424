"""The tools with which a handler turns one instruction into a closure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from .errors import Fault, KernelError
from .machine import Machine
from .scalar_types import DTYPES, UNITS, Array, is_float
from .syntax import Address, Instruction, Number, Operand, Register, Symbol, Vector

Run = Callable[[Machine], None]
Reader = Callable[[Machine], Array]
Writer = Callable[[Machine, Array], None]


@dataclass
class Gate:
    """Holds threads before an instruction."""

    passes: Callable[[Machine], Array | None]  # a mask of the threads that may go on, or None for all
    reason: Callable[[Machine], str]  # for a deadlock report
    times_out: bool = False  # held threads go on anyway once nothing else can run
    news: Callable[[Machine], int] = lambda m: m.events  # changes when it is worth asking again
    converges: int = 0  # the gate only gathers warps (32) or warpgroups (128)


@dataclass
class Facts:
    """What handlers learn from, and tell about, the whole kernel."""

    symbols: set[str]
    flushed: set[int]  # registers that never hold a subnormal f32
    features: set[str]
    read: set[int] = field(default_factory=set)  # registers that any instruction reads


class Decoder:
    """Handlers consume the opcode's modifiers. One that is left over makes the instruction unknown."""

    def __init__(self, instruction: Instruction, facts: Facts) -> None:
        self.instruction = instruction
        self.facts = facts
        self.name, *self.modifiers = instruction.opcode.split(".")
        self.operands = instruction.operands
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.gate: Gate | None = None
        self.then: tuple[Gate, Run] | None = None  # a second half, such as the wait after an arrival
        self.timed = False  # the closure stamps accesses or synchronises

    def unknown(self, why: str = "") -> KernelError:
        return KernelError("unsupported", f"unknown instruction {self.instruction}{why and ': ' + why}")

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def option(self, *names: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def choice(self, *names: str) -> str:
        chosen = self.option(*names)
        if chosen is None:
            raise self.unknown(f"expected one of .{', .'.join(names)}")
        return chosen

    def ignore(self, *prefixes: str) -> None:
        """Drop hints that change no result."""
        self.modifiers = [modifier for modifier in self.modifiers if not modifier.startswith(prefixes)]

    def type(self) -> str:
        for modifier in self.modifiers:
            if modifier in DTYPES:
                self.modifiers.remove(modifier)
                return modifier
        raise self.unknown("no known type")

    def items(self, operand: Operand) -> Sequence[Operand]:
        return operand.items if isinstance(operand, Vector) else (operand,)

    def integer(self, operand: Operand) -> int:
        if not (isinstance(operand, Number) and isinstance(operand.value, int)):
            raise self.unknown("expected an integer constant")
        return operand.value

    def reader(self, operand: Operand, type_: str) -> Reader:
        dtype = DTYPES[type_]
        if isinstance(operand, Register):
            self.reads.append(operand.number)
            self.facts.read.add(operand.number)
            if (operand.size == 0) != (type_ == "pred") or 0 < operand.size < dtype.itemsize:
                raise self.unknown(f"a register does not fit .{type_}")
            return _register_reader(operand, dtype)
        if isinstance(operand, Number):
            value = _constant(operand.value, type_, repr(operand.value))
            return lambda m: value
        if isinstance(operand, Symbol) and operand.name in self.facts.symbols:
            return lambda m: np.array([m.setup.symbols[operand.name] + operand.offset]).astype(dtype)
        if isinstance(operand, Symbol) and (operand.name.startswith("%") or operand.name == "WARP_SZ"):
            return lambda m: _special(m, operand.name).astype(dtype, copy=False)
        raise self.unknown(f"cannot read {operand}")

    def picker(self, operand: Operand, type_: str) -> Reader:
        """Like `reader`, for the running threads only."""
        read = self.reader(operand, type_)
        return lambda m: m.group.pick(read(m))

    def address(self, operand: Operand) -> Reader:
        """The running threads' addresses, as int64."""
        if not isinstance(operand, Address):
            raise self.unknown("expected an address")
        if isinstance(operand.base, Register) and operand.base.size == 4:
            short, wrapped = self.picker(operand.base, "u32"), np.uint32(operand.offset % 2**32)
            return lambda m: (short(m) + wrapped).astype(np.int64)
        base = self.picker(operand.base, "s64")
        return lambda m: base(m) + operand.offset

    def writer(self, operand: Operand) -> Writer:
        """Takes values for the whole batch. A wider register is filled as the values' dtype says."""
        if operand == Symbol("_"):
            return lambda m, values: None
        if not isinstance(operand, Register):
            raise self.unknown("the destination is not a register")
        number, size = operand.number, operand.size or 1
        self.writes.append(number)

        def write(m: Machine, values: Array) -> None:
            if values.itemsize != size:
                signed = values.dtype.kind == "i"
                values = (values if signed else values.view(UNITS[values.itemsize])).astype(UNITS[size])
            m.write(number, values)

        return write

    def compute(self, function: Callable[..., Array], *types: str) -> Run:
        """Operand 0 becomes a function of the others, which are read as `types`."""
        if len(self.operands) != len(types) + 1:
            raise self.unknown(f"expected {len(types) + 1} operands")
        sources = [self.reader(x, type_) for x, type_ in zip(self.operands[1:], types, strict=True)]
        return self.apply(function, sources)

    def apply(self, function: Callable[..., Array], sources: Sequence[Reader]) -> Run:
        write = self.writer(self.operands[0])
        if len(sources) == 1:
            (a,) = sources
            return lambda m: write(m, function(a(m)))
        if len(sources) == 2:
            a, b = sources
            return lambda m: write(m, function(a(m), b(m)))
        return lambda m: write(m, function(*[source(m) for source in sources]))


def _register_reader(register: Register, dtype: np.dtype[Any]) -> Reader:
    number = register.number
    if register.negated:
        return lambda m: ~m.registers[number]
    if register.size > dtype.itemsize:
        wide, unit = UNITS[register.size], UNITS[dtype.itemsize]
        return lambda m: m.registers[number].view(wide).astype(unit).view(dtype)

    def read(m: Machine) -> Array:
        values = m.registers[number]
        return values if values.dtype is dtype else values.view(dtype)

    return read


@cache
def _constant(value: int | float, type_: str, spelling: str) -> Array:
    """The spelling keeps 1 apart from 1.0, and 0.0 from -0.0, in the cache."""
    dtype = DTYPES[type_]
    if type_ == "pred":
        return np.array([value != 0])
    if isinstance(value, float):
        return np.array([value], dtype if is_float(type_) else f"f{dtype.itemsize}").view(dtype)
    return np.array([value % (1 << 8 * dtype.itemsize)], UNITS[dtype.itemsize]).view(dtype)


def _special(m: Machine, name: str) -> Array:
    if name not in m.batch.special:
        raise Fault("unsupported", f"unknown register {name}")
    return m.batch.special[name]


Handler = Callable[[Decoder], Run]
_HANDLERS: dict[tuple[str, bool | None], Handler] = {}


def handles(*names: str, floats: bool | None = None) -> Callable[[Handler], Handler]:
    """Register a handler for the opcodes that begin with `names`; with `floats`, for one kind of type."""

    def register(handler: Handler) -> Handler:
        _HANDLERS.update({(name, floats): handler for name in names})
        return handler

    return register


@cache
def _find_handler(opcode: str) -> tuple[Handler, int] | None:
    parts = opcode.split(".")
    floats = any(map(is_float, parts))
    for length in range(len(parts), 0, -1):
        name = ".".join(parts[:length])
        if handler := _HANDLERS.get((name, floats)) or _HANDLERS.get((name, None)):
            return handler, length
    return None


def decode(d: Decoder) -> Run:
    found = _find_handler(d.instruction.opcode)
    if found is None:
        raise d.unknown()
    handler, length = found
    d.name, d.modifiers = ".".join([d.name, *d.modifiers[: length - 1]]), d.modifiers[length - 1 :]
    try:
        run = handler(d)
    except IndexError:
        raise d.unknown("too few operands") from None
    if d.modifiers:
        raise d.unknown(f"the modifier .{d.modifiers[0]}")
    return run
