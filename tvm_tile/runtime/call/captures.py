"""Find the arrays that a Python function can reach, and copy the function with others in their place.

Only what leads to an array is copied, and a copy keeps its type. All else is the caller's own object. An
array that this does not find, or cannot replace, is still itself: Python computes with it or raises.
"""

import dis
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tvm_tile.runtime.arrays.kinds import kind_of

from . import holders

_CONSTANTS = {bool, int, float, complex, str, bytes, type(None), type(...), range}
_TRANSPARENT = {tuple, list, dict, set, frozenset, partial, MethodType, CellType, FunctionType}
"""The types whose parts are all that there is to them."""
_EMPTY_IF_FALSE = {dict, list, set, OrderedDict}
_PLAIN = _TRANSPARENT | _EMPTY_IF_FALSE
_LIBRARIES = {"builtins", "_operator", "functools", "math", "operator", "numpy", "torch"}
_LIBRARIES |= {"tvm", "tvm_ffi", "tvm_tile"}
"""Their modules, classes and functions hold none of a caller's data."""
_UNPREDICTABLE = {"__import__", "eval", "exec", "globals", "open", "random", "rand", "randn"}
"""Code that uses one of these names may give something else next time."""
_IMPLICIT = {"__call__", "__getitem__", "__getattr__", "forward"}
"""Methods that code calls without naming them."""


class Captures:
    """All that a function holds in its closure, its globals and its defaults, and that those hold in turn."""

    def __init__(self, name: str, function: Any) -> None:
        self.arrays: list[tuple[str, Any]] = []
        """Each with the name by which the code knows it."""
        self._root = function
        self._parts: dict[int, dict[Any, Any]] = {}
        self._found: dict[int, tuple[int, str, Any]] = {}
        self._names = set(_IMPLICIT)
        self._key: list[Any] = []
        self._is_known = True
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._walk([(name, function)])
        # Of a class or a module, only the members that some code names are followed. They name more.
        count = 0
        while not self._is_known and count < len(self._names):
            count = len(self._names)
            self._walk([each for _, *owner in list(self._found.values()) for each in self._members(*owner)])

    def key(self) -> Hashable:
        """Equal for the same code and constants, with arrays in the same places. None if not known."""
        return tuple(self._key) if self._is_known else None

    def replaced(self, change: Callable[[str, Any], Any]) -> Any:
        """The function with `change(name, array)` in place of each array."""
        copies = {id(array): change(name, array) for name, array in self.arrays}
        holding = self._holding(copies)
        spaces: dict[int, dict[str, Any]] = {}
        originals = self._originals

        def type_of(*args: Any) -> Any:
            return args[0].__class__ if len(args) == 1 else type(*args)

        def space_for(space: dict[str, Any]) -> dict[str, Any]:
            # To these two built-ins as well, a copy is what it stands for.
            known = {"type": type_of, "id": lambda value: id(originals.get(id(value), value))}
            return spaces.setdefault(id(space), known | space)

        def copy(value: Any) -> Any:
            if id(value) in holding and id(value) not in copies:
                parts = self._parts[id(value)]
                changing = {place: each for place, each in parts.items() if id(each) in holding}
                holders.copy(value, changing, copy, partial(copies.__setitem__, id(value)), space_for)
            return copies.get(id(value), value)

        self._copies = copies
        function = copy(self._root)
        originals |= {id(each): self._found[key][2] for key, each in copies.items()}
        return function

    def restore(self) -> None:
        """Put the originals where the function has stored copies, as in a cache of the caller's."""
        for key in self._parts.keys() - self._copies.keys() if self._copies else ():
            holders.swap(self._found[key][2], self._originals)

    def _holding(self, arrays: Iterable[int]) -> set[int]:
        """The ids of the arrays, and of all that leads to one."""
        owners: dict[int, list[int]] = {}
        for owner, parts in self._parts.items():
            for part in parts.values():
                owners.setdefault(id(part), []).append(owner)
        # A class is never copied, so an object that code can reach through one must stay itself.
        classes = [each for _, _, each in self._found.values() if issubclass(type(each), type)]
        members = [vars(each)[name] for each in classes for name in self._names & vars(each).keys()]
        fixed = {id(each) for each in members if not hasattr(type(each), "__get__")}
        holding, waiting = set(arrays), list(arrays)
        while waiting:
            new = set(owners.get(waiting.pop(), ())) - holding - fixed
            holding |= new
            waiting += new
        return holding

    def _walk(self, waiting: list[tuple[str, Any]]) -> None:
        while waiting:
            name, value = waiting.pop()
            kind = type(value)
            if kind in _CONSTANTS or issubclass(kind, Enum | np.dtype):
                self._key.append((kind, repr(value)))
            elif issubclass(kind, np.generic):
                self._key.append((kind, value.tobytes()))
            elif id(value) in self._found:
                self._key.append(self._found[id(value)][0])
            else:
                self._found[id(value)] = len(self._found), name, value
                self._key.append(kind)
                waiting += reversed(self._visit(name, value))

    def _visit(self, name: str, value: Any) -> list[tuple[str, Any]]:
        """Note a value, and give its parts."""
        if kind_of(type(value)) is not None:
            self.arrays.append((name, value))
            return []
        if _is_library(value) and not getattr(value, "__closure__", None):
            self._key.append(_Identity(value))
            return []
        self._is_known &= type(value) in _TRANSPARENT
        if type(value) in _EMPTY_IF_FALSE and not value:  # Most of what a torch module holds.
            self._parts[id(value)] = {}
            return []
        if _package(type(value)).startswith("tvm") or (
            _package(type(value)) in sys.stdlib_module_names and not holders.is_container(value)
        ):
            return []
        parts = self._parts[id(value)] = holders.parts_of(value)
        if isinstance(value, FunctionType):
            self._key.append(value.__code__)
            if not _is_library(value):
                used, space = _names_in(value.__code__), value.__globals__
                parts |= {holders.Global(each): space[each] for each in used.globals if each in space}
                self._names |= used.all
                self._is_known &= used.all.isdisjoint(_UNPREDICTABLE)
        self._key.append(tuple(parts))
        return [(holders.name_of(name, place), each) for place, each in parts.items()]

    def _members(self, name: str, owner: Any) -> list[tuple[str, Any]]:
        """The members of a caller's module, or of an object's class, that have been named since last time."""
        if id(owner) not in self._parts or type(owner) in _PLAIN:
            return []
        spaces = [owner] if isinstance(owner, ModuleType) else reversed(type(owner).__mro__)
        members = {
            holders.Member(each): vars(space)[each]
            for space in spaces
            if _package(space) not in _LIBRARIES and _package(space) not in sys.stdlib_module_names
            for each in sorted(self._names.intersection(vars(space)))
        }
        new = {place: each for place, each in members.items() if place not in self._parts[id(owner)]}
        self._parts[id(owner)] |= new
        return [(holders.name_of(name, place), each) for place, each in new.items()]


class _Identity:
    """A key that keeps its object alive, so that no other takes its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def _package(value: Any) -> str:
    if isinstance(value, FunctionType):  # A wrapper takes the `__module__` of what it wraps.
        name = value.__globals__.get("__name__")
    else:
        name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _is_library(value: Any) -> bool:
    is_code = issubclass(type(value), ModuleType | FunctionType | type | BuiltinFunctionType)
    return isinstance(value, np.ufunc) or (is_code and _package(value) in _LIBRARIES)


class _Names(NamedTuple):
    globals: tuple[str, ...]
    all: frozenset[str]
    """Those of attributes too, and strings, which `getattr` may be given."""


@lru_cache(4096)
def _names_in(code: CodeType) -> _Names:
    instructions = list(dis.get_instructions(code))
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    names = [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    names += [name for each in inner for name in each.globals]
    strings = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    imports = ("__import__" for each in instructions if each.opname == "IMPORT_NAME")
    every = frozenset((*code.co_names, *strings, *imports)).union(*(each.all for each in inner))
    return _Names(tuple(dict.fromkeys(names)), every)
