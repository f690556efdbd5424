"""Take apart Python's functions, containers and objects, and make copies in which some parts differ."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    new_class,
)
from typing import Any
from weakref import ref


@dataclass(frozen=True)
class Attribute:
    name: str


class Global(Attribute):
    """A global that a function reads."""


class Member(Attribute):
    """An attribute of a module, or of an object's class."""


class Cell(Attribute):
    """A variable in a function's closure."""


_FIELDS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__defaults__", "__kwdefaults__"),
    CellType: ("cell_contents",),
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    defaultdict: ("default_factory",),
}
"""The parts that these types keep outside `__dict__`."""
_MAPPINGS = dict, OrderedDict, defaultdict
_COLLECTIONS = tuple, list, set, frozenset, deque
_BASES = {*_FIELDS, *_MAPPINGS, *_COLLECTIONS, SimpleNamespace, ModuleType, ref, object}
_WRITTEN_IN_PYTHON = 1 << 9, 1 << 8
"""Two flags of a type: the first is set for a class statement's, and the second is not."""


def _base(value: Any) -> Any:
    """The built-in type whose memory `value` has."""
    return _base_of(type(value).__mro__)


@lru_cache(256)
def _base_of(classes: tuple[type, ...]) -> Any:
    heap, immutable = _WRITTEN_IN_PYTHON
    return next(x for x in classes if x in _BASES or x.__flags__ & (heap | immutable) != heap)


def is_container(value: Any) -> bool:
    """Whether one of the standard library's objects is made to hold others."""
    return _base(value) in _BASES - {object} or type(value).__module__ in ("collections", "weakref")


def _items(value: Any, base: Any) -> list[Any]:
    if base is ref:
        return [value()]
    if base in _MAPPINGS:
        return [each for pair in base.items(value) for each in pair]
    return list(base.__iter__(value)) if base in _COLLECTIONS else []


def _own(value: Any) -> dict[str, Any]:
    """An object's `__dict__`, found without running any of its code."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def _slots(value: Any) -> dict[str, Any]:
    owners = [each for each in type(value).__mro__[::-1] if "__slots__" in vars(each)]
    return {name: x for each in owners for name, x in vars(each).items() if type(x) is MemberDescriptorType}


def parts_of(value: Any) -> dict[Any, Any]:
    """What `value` holds, by place: an index among its items, or an attribute. Empty if it has no copy."""
    base = _base(value)
    # A copy's `__del__` would close what the original still uses.
    if base not in _BASES or base is ModuleType or hasattr(type(value), "__del__"):
        return {}
    parts: dict[Any, Any] = dict(enumerate(_items(value, base)))
    parts |= {Attribute(name): each for name, each in _own(value).items()}
    fields = {name: vars(base)[name] for name in _FIELDS.get(base, ())}
    for name, descriptor in (fields | _slots(value)).items():
        with suppress(AttributeError, ValueError):  # It has no value yet.
            parts[Attribute(name)] = descriptor.__get__(value)
    if base is FunctionType:
        parts |= zip(map(Cell, value.__code__.co_freevars), value.__closure__ or (), strict=True)
    return parts


def name_of(owner: str, place: Any) -> str:
    """What code would call the part of `owner` at a place."""
    if isinstance(place, Global | Cell):
        return place.name
    if not isinstance(place, Attribute) or place.name in ("cell_contents", "args", "keywords"):
        return owner
    return "a default" if place.name.endswith("defaults__") else f"{owner}.{place.name}"


def copy(
    value: Any,
    changing: dict[Any, Any],
    new: Callable[[Any], Any],
    keep: Callable[[Any], None],
    space_for: Callable[[dict[str, Any]], dict[str, Any]],
) -> None:
    """Give `keep` a copy of `value` with `new(part)` for the `changing` parts, which may lead back to it.

    `space_for` gives the copy of a module's globals, which all its copied functions share.
    """
    base, parts = _base(value), parts_of(value)

    def field(name: str) -> Any:
        return new(parts[Attribute(name)])

    if base is FunctionType:
        _copy_function(value, changing, new, keep, space_for)
    elif base is ModuleType:
        keep(module := ModuleType(value.__name__))
        vars(module).update(vars(value) | {place.name: new(each) for place, each in changing.items()})
    elif base is CellType:
        keep(cell := CellType())
        cell.cell_contents = field("cell_contents")
    elif base is ref:
        keep(ref(new(value())))
    elif base is property:
        keep(property(field("fget"), value.fset, value.fdel))
    elif base in (MethodType, staticmethod, classmethod):
        keep(base(*map(field, _FIELDS[base])))
    elif base in _BASES and not hasattr(type(value), "__del__"):
        _copy_object(value, parts, changing, new, keep)


def _copy_function(
    function: Any,
    changing: dict[Any, Any],
    new: Callable[[Any], Any],
    keep: Callable[[Any], None],
    space_for: Callable[[dict[str, Any]], dict[str, Any]],
) -> None:
    space = space_for(function.__globals__)
    closure = tuple(map(new, function.__closure__ or ()))
    keep(made := FunctionType(function.__code__, space, function.__name__, None, closure))
    made.__qualname__, made.__doc__ = function.__qualname__, function.__doc__
    made.__defaults__, made.__kwdefaults__ = new(function.__defaults__), new(function.__kwdefaults__)
    vars(made).update({name: new(each) for name, each in vars(function).items()})
    space.update({place.name: new(each) for place, each in changing.items() if isinstance(place, Global)})


def _copy_object(
    value: Any,
    parts: dict[Any, Any],
    changing: dict[Any, Any],
    new: Callable[[Any], Any],
    keep: Callable[[Any], None],
) -> None:
    kind, base = type(value), _base(value)
    members = {place.name: each for place, each in changing.items() if isinstance(place, Member)}
    if members:  # Its class leads to an array, so it gets a subclass that passes for that class.
        space = {"__slots__": (), "__module__": kind.__module__, "__class__": property(lambda _: type(value))}
        kind = new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(space))
    items = _items(value, base)
    if base is partial:
        function, args, keywords = (new(parts[Attribute(name)]) for name in _FIELDS[partial])
        made = partial.__new__(kind, function, *args, **keywords)
    else:
        made = base.__new__(kind, map(new, items)) if base in (tuple, frozenset) else base.__new__(kind)
    keep(made)
    for name, each in members.items():
        type.__setattr__(kind, name, new(each))
    _own(made).update({name: new(each) for name, each in _own(value).items()})
    for name, slot in _slots(value).items():
        if Attribute(name) in parts:
            slot.__set__(made, new(parts[Attribute(name)]))
    if base is defaultdict:
        made.default_factory = new(value.default_factory)
    if base in _MAPPINGS:
        for key, each in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(made, new(key), new(each))
    elif base in (list, set, deque):
        base.__init__(made, map(new, items))


def swap(value: Any, swaps: dict[int, Any]) -> None:
    """Replace, in place, each thing in a container or an object whose id is among `swaps`."""
    base = _base(value)
    if base not in _BASES:
        return
    if base is CellType:
        with suppress(ValueError):  # It has no value yet.
            value.cell_contents = swaps.get(id(value.cell_contents), value.cell_contents)
    own = _own(value)
    own.update({name: swaps[id(each)] for name, each in own.items() if id(each) in swaps})
    if base in (*_MAPPINGS, list):
        pairs = enumerate(_items(value, base)) if base is list else base.items(value)
        for place, each in [pair for pair in pairs if id(pair[1]) in swaps]:
            base.__setitem__(value, place, swaps[id(each)])
