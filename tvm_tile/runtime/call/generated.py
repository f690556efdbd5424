"""Functions whose signatures or steps are only known at run time."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any


def make_function(
    name: str, signature: inspect.Signature, lines: Sequence[str], names: dict[str, Any]
) -> Callable[..., Any]:
    """A function with these lines as its body, in which `names` are the globals.

    It is compiled, as a dataclass's `__init__` is. `Signature.bind` would take longer than a small kernel.
    """
    parameters = signature.parameters.values()
    bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
    source = "\n    ".join([f"def {name}{inspect.Signature(bare)}:", *lines])
    made: dict[str, Any] = {}
    exec(compile(source, f"<{name}>", "exec"), names, made)
    function = made[name]
    optional = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in optional if each.kind is not each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
    return function  # type: ignore[no-any-return]


class Body:
    """The lines of a function of `arguments`. Spelled out, a few short steps take far less time than a loop.

    No value becomes text, so bodies with the same steps share their compiled code.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._values: list[Any] = []

    def name(self, value: Any) -> str:
        """What the lines call a value."""
        self._values.append(value)
        return f"_{len(self._values) - 1}"

    def argument(self, key: str) -> str:
        return f"arguments[{self.name(key)}]"

    def call(self, step: Callable[[dict[str, Any]], Any]) -> str:
        return f"{self.name(step)}(arguments)"

    def function(self) -> Callable[[dict[str, Any]], Any]:
        return _maker(tuple(self.lines), len(self._values))(*self._values)  # type: ignore[no-any-return]


@lru_cache(maxsize=1024)
def _maker(lines: tuple[str, ...], count: int) -> Callable[..., Any]:
    values = [inspect.Parameter(f"_{n}", inspect.Parameter.POSITIONAL_ONLY) for n in range(count)]
    inner = ["def program(arguments):", *(f"    {line}" for line in lines), "return program"]
    return make_function("program", inspect.Signature(values), inner, {})
