"""PTX text to `Entry` values."""

import re
import struct
from dataclasses import dataclass, field, replace
from math import prod

from .errors import KernelError
from .scalar_types import DTYPES
from .syntax import Address, Entry, Instruction, Number, Operand, Register, Symbol, Variable, Vector

_NOISE = re.compile(r"^[ \t]*\.(?:loc|file)\b.*|//.*|/\*[\s\S]*?\*/", re.MULTILINE)
_HEADER = re.compile(r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?[\w%$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"(\.extern\s+)?\.(shared|global|const|local|param)\s+((?:\.\w+\s*(?:\d+\s+)?)+)"
    r"([\w$]+)\s*((?:\[\d*\])*)\s*(?:=([^;]*))?"
)


@dataclass
class _Function:
    parameters: list[Variable]
    directives: str
    start: int
    end: int


@dataclass
class _Scope:
    number: int
    names: dict[str, Operand] = field(default_factory=dict)
    families: dict[str, int] = field(default_factory=dict)  # `%r<9>` declares the family `%r`


class Source:
    """A PTX module. A kernel's body is parsed only when it is asked for."""

    def __init__(self, ptx: str) -> None:
        self.text = _NOISE.sub(lambda found: "\n" * found[0].count("\n"), ptx)
        target = re.search(r"\.target\s+(sm_\w+)", self.text)
        if target is None:
            raise ValueError("ptx has no .target directive, so it is not a PTX module")
        self.arch = target[1]
        self.kernels: list[str] = []
        self.functions: dict[str, _Function] = {}
        outside, position = "", 0
        while header := _HEADER.search(self.text, position):
            kind, results, name, parameters, directives, opening = header.groups("")
            outside += self.text[position : header.start()]
            position = header.end()
            if opening == "{":
                position = self._closing_brace(position)
                declared = _variables(f"{results},{parameters}")
                self.functions[name] = _Function(declared, directives, header.end(), position)
                if kind == "entry":
                    self.kernels.append(name)
        self.variables = {v.name: v for v in _variables(outside + self.text[position:])}

    def _closing_brace(self, position: int) -> int:
        depth = 1
        for brace in re.compile("[{}]").finditer(self.text, position):
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                return brace.start()
        raise ValueError("ptx ends inside a function")

    def entry(self, name: str) -> Entry:
        function = self.functions[name]
        directives = {
            key: tuple(map(int, re.findall(r"\d+", values)))
            for key, values in re.findall(r"\.(\w+)([\s\d,]*)", function.directives)
        }
        entry = Entry(name, function.parameters, directives)
        _BodyParser(self, entry).parse(function)
        return entry


def _variables(text: str) -> list[Variable]:
    variables = []
    for external, space, qualifiers, name, extents, initial in _VARIABLE.findall(text):
        type_ = next((q for q in re.findall(r"\.(\w+)", qualifiers) if q in DTYPES), None)
        if type_ is None:
            raise KernelError("unsupported", f"the type of variable {name}: {qualifiers.strip()}")
        size = DTYPES[type_].itemsize
        # After `.ptr`, an alignment is that of the memory pointed to.
        aligned = re.search(r"\.align\s+(\d+)", qualifiers.split(".ptr")[0])
        count = prod(int(n or 0) for n in re.findall(r"\[(\d*)\]", extents))
        values = tuple(_number(x) for x in re.findall(r"[^\s,{}]+", initial))
        alignment = int(aligned[1]) if aligned else size
        variables.append(Variable(name, space, size * count, alignment, type_, values, bool(external)))
    return variables


def _number(text: str) -> int | float:
    prefix = text[:2].lower()
    try:
        if prefix in ("0f", "0d"):
            return int(text[2:], 16) if prefix == "0f" else _double(text[2:])
        return float(text) if "." in text else int(text.rstrip("U"), 0)
    except ValueError:
        raise KernelError("unsupported", f"the constant {text}") from None


def _double(digits: str) -> float:
    value: float = struct.unpack(">d", bytes.fromhex(digits))[0]
    return value


class _BodyParser:
    def __init__(self, source: Source, entry: Entry) -> None:
        self.source = source
        self.entry = entry
        self.scopes: list[_Scope] = []
        self.scope_count = 0
        self.calling: list[str] = []
        self.branches: list[tuple[Instruction, str, list[int]]] = []
        self.tables: dict[str, list[str]] = {}

    def parse(self, function: _Function) -> None:
        self._body(function, {})
        for branch, label, scopes in self.branches:
            known = [name for n in reversed(scopes) if (name := f"{label}@{n}") in self.entry.labels]
            if not known:
                raise ValueError(f"ptx has no label {label}, which {branch} jumps to")
            branch.operands = [Symbol(known[0])]

    def _open(self) -> None:
        self.scope_count += 1
        self.scopes.append(_Scope(self.scope_count))

    def _label(self, name: str) -> None:
        self.entry.labels[f"{name}@{self.scopes[-1].number}"] = len(self.entry.instructions)

    def _body(self, function: _Function, arguments: dict[str, Operand]) -> None:
        text = self.source.text
        self._open()
        self.scopes[-1].names.update(arguments)
        line, counted, label = 1, 0, ""
        for found in _STATEMENT.finditer(text, function.start, function.end):
            if found[1] == "{":
                self._open()
            elif found[1]:
                self.scopes.pop()
            elif found[2]:
                label = found[2]
                self._label(label)
            elif found[3].startswith(".branchtargets"):
                self.tables[label] = re.findall(r"[\w$]+", found[3])[1:]
            elif found[3].startswith("."):
                self._declare(found[3])
            elif found[3].strip():
                line += text.count("\n", counted, found.start(3))
                counted = found.start(3)
                self._instruction(found[3], line)
        self._label("return")
        self.scopes.pop()

    def _declare(self, text: str) -> None:
        scope = self.scopes[-1]
        if found := re.match(r"\.reg\s*\.(\w+)\s+([^.]*)$", text):
            if found[1] not in DTYPES:
                raise KernelError("unsupported", f"registers of type .{found[1]}")
            size = 0 if found[1] == "pred" else DTYPES[found[1]].itemsize
            for name, family in re.findall(r"([\w%$]+)(<\d+>)?", found[2]):
                if family:
                    scope.families[name] = size
                else:
                    scope.names[name] = self._new_register(size)
        elif variables := _variables(text):
            for variable in variables:
                name = f"{variable.name}@{scope.number}"
                # The parameters of an inlined call live in the thread's local memory.
                space = "local" if variable.space == "param" else variable.space
                self.entry.variables[name] = replace(variable, name=name, space=space)
                scope.names[variable.name] = Symbol(name)
        elif not text.startswith(".pragma"):
            raise KernelError("unsupported", f"the directive `{text}`")

    def _new_register(self, size: int) -> Register:
        self.entry.register_count += 1
        return Register(self.entry.register_count - 1, size)

    def _instruction(self, text: str, line: int) -> None:
        found = _INSTRUCTION.match(text)
        if found is None:
            raise ValueError(f"ptx line {line} is not an instruction: {text}")
        predicate, opcode, rest = found.groups()
        guard = self._operand(predicate) if predicate else None
        if not isinstance(guard, Register | None):
            raise ValueError(f"ptx line {line} is guarded by {predicate}, which is not a register")
        words = [word.strip() for word in _OPERAND.findall(rest)]
        instruction = Instruction(opcode, [], guard, line, text)
        name = opcode.partition(".")[0]
        if name == "bra" or (name == "ret" and self.calling):
            self._branch(instruction, words[0] if words else "return")
        elif name == "brx" and guard is None:
            for case, label in enumerate(self.tables[words[1]]):
                hit = self._new_register(0)
                compared: list[Operand] = [hit, self._operand(words[0]), Number(case)]
                self.entry.instructions.append(replace(instruction, opcode="setp.eq.u32", operands=compared))
                self._branch(replace(instruction, guard=hit), label)
        elif name != "call" or guard is not None or not self._inline(words):
            instruction.operands = [self._operand(word) for word in words]
            if ".param" in opcode and any(self._is_local(x) for x in instruction.operands):
                instruction.opcode = re.sub(r"\.param(::func)?", ".local", opcode)
            self.entry.instructions.append(instruction)

    def _branch(self, instruction: Instruction, label: str) -> None:
        instruction.opcode = "bra"
        self.branches.append((instruction, label, [scope.number for scope in self.scopes]))
        self.entry.instructions.append(instruction)

    def _inline(self, words: list[str]) -> bool:
        name = next(word for word in words if not word.startswith("("))
        if name not in self.source.functions or name in self.calling:
            return False
        function = self.source.functions[name]
        passed = [self._operand(x) for word in words if word != name for x in re.findall(r"[\w%$]+", word)]
        self.calling.append(name)
        self._body(function, {p.name: x for p, x in zip(function.parameters, passed, strict=True)})
        self.calling.pop()
        return True

    def _is_local(self, operand: Operand) -> bool:
        base = operand.base if isinstance(operand, Address) else None
        return isinstance(base, Symbol) and base.name in self.entry.variables

    def _operand(self, text: str) -> Operand:
        first = text[0]
        if first == "[":
            address, _, coordinates = text[1:-1].partition(",")
            base, _, offset = address.partition("+")
            return Address(self._operand(base.strip()), _sum(offset), self._items(coordinates))
        if first in "{(" or "|" in text:
            return Vector(self._items(text))
        if first.isdigit() or first == "-":
            return Number(_sum(text) if "+" in text else _number(text))
        name, _, offset = text.lstrip("!").partition("+")
        named = self._named(name.strip())
        if isinstance(named, Register):
            return named._replace(negated=True) if first == "!" else named
        return replace(named, offset=_sum(offset)) if isinstance(named, Symbol) else named

    def _items(self, text: str) -> tuple[Operand, ...]:
        return tuple(self._operand(item) for item in re.findall(r"[^\s,|{}()]+", text))

    def _named(self, name: str) -> Operand:
        family = name.rstrip("0123456789")
        for scope in reversed(self.scopes):
            if name in scope.names:
                return scope.names[name]
            if family in scope.families and family != name:
                register = scope.names[name] = self._new_register(scope.families[family])
                return register
        if name in self.source.variables:
            self.entry.variables[name] = self.source.variables[name]
        return Symbol(name)


def _sum(text: str) -> int:
    return sum(int(_number(term)) for term in text.replace(" ", "").split("+") if term)
