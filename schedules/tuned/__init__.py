"""Plans that won on real devices. Tables in this folder ship with the package, and the user's come first."""

import inspect
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import platformdirs

from tvm_tile.ops.typecheck import matches, type_name
from tvm_tile.schedules.common.devices import local_card, multiprocessors
from tvm_tile.schedules.common.search import ADDED
from tvm_tile.toolchain.archs import capability

from .tables import Device, Entry, Table

__all__ = [
    "Device",
    "Entry",
    "Table",
    "choose",
    "forget",
    "is_same_class",
    "or_default",
    "problem_of",
    "shape_class",
    "user_folder",
]

P = TypeVar("P")
SHIPPED = Path(__file__).parent
_serving: ContextVar[list[Path] | None] = ContextVar("tvm_tile.tuned.serving", default=None)
"""Inside `or_default`, the tables whose winners have been chosen."""
_is_ignored: ContextVar[bool] = ContextVar("tvm_tile.tuned.is_ignored", default=False)


def choose(planner: Callable[..., P], target: Any, *args: Any, **kwargs: Any) -> P:
    """`planner(target, ...)`, unless a table has a winner for this device and this class of problem."""
    default = planner(target, *args, **kwargs)
    tables = () if _is_ignored.get() else _tables((SHIPPED, user_folder()))
    winners = tables and _winners(tables, planner, _device_of(target))
    if not winners:
        return default
    problem = problem_of(planner, *args, **kwargs)
    for path, entry in reversed(winners.get(shape_class(planner, problem), [])):
        # A tile that fills the card at one size may leave it half empty at the next.
        if path.parent == SHIPPED and not _is_same_problem(planner, entry, problem):
            continue
        if any(entry.problem[name] != problem[name] for name in _added(planner) if name in entry.problem):
            continue
        try:
            plan = _plan(type(default), entry.plan)
            _check_engine(planner, target, problem, plan)
        except (TypeError, ValueError) as error:
            _pass_over(path, error)
            continue
        if hasattr(plan, "serves") and not plan.serves(problem_of(planner, **entry.problem), problem):
            continue
        if (serving := _serving.get()) is not None:
            serving.append(path)
        return cast(P, plan)
    return default


def or_default(call: Callable[[], P]) -> P:
    """`call()`. If it fails with a table's plan and succeeds with the default, the table is to blame."""
    serving: list[Path] = []
    try:
        with _setting(_serving, serving):
            return call()
    except Exception as error:
        if not serving:
            raise
        reason = error
    with _setting(_is_ignored, True):
        result = call()
    _pass_over(serving[0], reason)
    return result


def is_same_class(planner: Callable[..., Any], entry: Entry, problem: Mapping[str, Any]) -> bool:
    """Whether the entry is for this problem's class, so that a new winner takes its place."""
    if entry.planner != planner.__name__:
        return False
    if any(entry.problem.get(name) != problem.get(name) for name in _added(planner)):
        return False
    try:
        return shape_class(planner, entry.problem) == shape_class(planner, problem)
    except TypeError:
        return False


def _is_same_problem(planner: Callable[..., Any], entry: Entry, problem: Mapping[str, Any]) -> bool:
    measured = problem_of(planner, **entry.problem)
    return all(_frozen(measured[name]) == _frozen(value) for name, value in problem.items())


def _check_engine(planner: Callable[..., Any], target: Any, problem: Mapping[str, Any], plan: Any) -> None:
    if "engine" not in problem or not hasattr(plan, "engine"):
        return
    if problem["engine"] not in (None, plan.engine):
        raise ValueError(f"its problem is for {problem['engine']!r}, not for {plan.engine!r}")
    planner(target, **{**problem, "engine": plan.engine})  # It refuses an engine that cannot serve.


def user_folder() -> Path:
    """Where `tt.tune` stores its tables. Unlike kernels, they do not come back by themselves if removed."""
    return Path(os.environ.get("TVM_TILE_CACHE_DIR") or platformdirs.user_data_dir("tvm-tile"), "tuned")


def forget() -> None:
    """Read the tables again when they are next needed."""
    _tables.cache_clear()
    _winners.cache_clear()


def problem_of(planner: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """All of a planner's arguments after the target, by name."""
    bound = _signature(planner).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


def shape_class(planner: Callable[..., Any], problem: Mapping[str, Any]) -> Hashable:
    """Equal for problems that share a winner: each size counts as the power of two at or above it."""
    return tuple(
        1 << (value - 1).bit_length() if type(value) is int and value > 0 else _frozen(value)
        for name, value in problem_of(planner, **problem).items()
        if name not in _added(planner)
    )


_signature = cache(inspect.signature)


@cache
def _added(planner: Callable[..., Any]) -> tuple[str, ...]:
    """The arguments that are marked `Added`."""
    hints = get_type_hints(planner, include_extras=True)
    return tuple(name for name, hint in hints.items() if ADDED in getattr(hint, "__metadata__", ()))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _device_of(target: Any) -> Device:
    if target.kind.name != "cuda":
        return Device.cpu(target)
    return Device(_gpu_name(str(target.arch)), str(target.arch), multiprocessors(target))


@cache
def _gpu_name(arch: str) -> str:
    card = local_card(capability(arch))
    return "" if card is None else str(card.device_name)


@cache
def _tables(folders: tuple[Path, ...]) -> tuple[tuple[Path, Table], ...]:
    tables = []
    for path in (path for folder in folders for path in sorted(folder.glob("*.json"))):
        try:
            tables.append((path, Table.read(path)))
        except (OSError, ValueError) as error:
            warnings.warn(f"a table of tuned plans is ignored: {error}", stacklevel=2)
    return tuple(tables)


@cache
def _winners(
    tables: tuple[tuple[Path, Table], ...], planner: Callable[..., Any], device: Device
) -> dict[Hashable, list[tuple[Path, Entry]]]:
    """The entries for each class of problem, the most fitting last."""
    # A card with the same arch and as many SMs runs the same plans, but this card's own table is better.
    alike = [(path, table) for path, table in tables if table.device._replace(name=device.name) == device]
    winners: dict[Hashable, list[tuple[Path, Entry]]] = {}
    for path, table in sorted(alike, key=lambda each: each[1].device == device):
        for entry in (each for each in table.entries if each.planner == planner.__name__):
            try:
                _check_types(planner, entry.problem)
                winners.setdefault(shape_class(planner, entry.problem), []).append((path, entry))
            except TypeError as error:
                _pass_over(path, error)
    return winners


def _plan(kind: Any, fields: Mapping[str, Any]) -> Any:
    _check_types(kind, fields)
    return kind(**{name: _frozen(value) for name, value in fields.items()})


def _check_types(function: Any, arguments: Mapping[str, Any]) -> None:
    types = get_type_hints(function)
    for name, value in arguments.items():
        if name not in _signature(function).parameters:
            raise TypeError(f"{name!r} is not known to this release")
        if name in types and not matches(_frozen(value), types[name]):
            raise TypeError(f"{name} must be {type_name(types[name])}, not {value!r}")


def _pass_over(path: Path, reason: Exception) -> None:
    warnings.warn(f"a tuned plan in {path} is ignored: {reason}", stacklevel=2)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
