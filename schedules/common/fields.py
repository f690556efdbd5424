"""The fields of a whole op: the arrays that it reads and writes, its user functions and its options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tvm_tile.ops.parameters import REQUIRED

Interface = Literal["script", "arrays"]


@dataclass(frozen=True)
class Field:
    """A class's annotation gives a field its `name` and `type`. A bare default makes it an option."""

    role: Literal["input", "output", "function", "option"]
    default: Any = REQUIRED
    dtypes: tuple[str, ...] = ()
    only: Interface | None = None
    is_list: bool = False
    is_dtype: bool = False
    is_traced: bool = False
    array_name: str = ""
    """What an array call names it."""
    name: str = ""
    type: Any = None

    @property
    def is_array(self) -> bool:
        return self.role in ("input", "output")

    @property
    def is_required(self) -> bool:
        return self.default is REQUIRED

    @property
    def takes_names(self) -> bool:
        """Whether a str may stand for a function."""
        return str in get_args(self.type)


def reads(
    dtype: str | Sequence[str] = (),
    *,
    optional: bool = False,
    is_list: bool = False,
    only: Interface | None = None,
    array_name: str = "",
) -> Any:
    """An input of these dtypes, or of any. With `is_list`, it may also be several arrays.

    An array call names it in lower case, unless there is an `array_name`.
    """
    default = None if optional else REQUIRED
    return Field("input", default, _names(dtype), only, is_list=is_list, array_name=array_name)


def writes(dtype: str | Sequence[str] = (), *, optional: bool = False, only: Interface | None = None) -> Any:
    """An output. An array call returns it, or if it is optional, returns it when given `return_<name>`."""
    return Field("output", None if optional else REQUIRED, _names(dtype), only)


def user_function() -> Any:
    """An optional Python function, which is traced into the call. It may capture arrays."""
    return Field("function", None)


def option(
    default: Any = REQUIRED, *, only: Interface | None = None, is_dtype: bool = False, is_traced: bool = False
) -> Any:
    """A constant. One that is `only` for "arrays" shapes the results, and never reaches the description.

    With `is_dtype`, any library's dtype arrives as its name. With `is_traced`, the op's `traced` method turns
    it into expressions.
    """
    return Field("option", default, only=only, is_dtype=is_dtype, is_traced=is_traced)


def _names(dtype: str | Sequence[str]) -> tuple[str, ...]:
    return (dtype,) if isinstance(dtype, str) else tuple(dtype)
