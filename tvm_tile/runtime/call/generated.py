"""Functions with a signature that is only known at run time."""

import inspect
from collections.abc import Callable, Sequence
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
