"""How the arguments of an array call travel in a custom op's schema, which has few types and no unions."""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args, get_origin

from tvm_tile.schedules.common.fields import Field

_SCALARS = {bool: "bool", int: "int", float: "float", str: "str"}


class Encoding(NamedTuple):
    """One argument as one or more of the schema's. Without functions, it travels as it is."""

    declared: dict[str, str]
    """The schema's text for each, such as "float? scale=None", by name."""
    encode: Callable[[Any], tuple[Any, ...]] | None = None
    decode: Callable[..., Any] | None = None


def encoding_of(field: Field, default: Any) -> Encoding | None:
    """None for an argument that no schema can hold, such as a function."""
    name, is_optional = field.array_name, default is None

    def declared(kind: str) -> dict[str, str]:
        text = f"{kind}? {name}" if is_optional else f"{kind} {name}"
        return {name: text if default is inspect.Parameter.empty else f"{text}={default!r}"}

    def encode_name(value: Any) -> tuple[Any]:
        if value is not None and not isinstance(value, str):
            raise TypeError(
                f"{name} must be a name, since a custom op cannot take a {type(value).__name__}: "
                "make the array call inside a torch.library.custom_op of your own"
            )
        return (value,)

    if field.is_list:
        return Encoding(declared("Tensor[]"), _encode_list)
    if field.is_array:
        return Encoding(declared("Tensor"))
    if field.is_dtype:
        return Encoding(declared("ScalarType"))
    if field.role == "function" or field.is_traced:
        return Encoding(declared("str"), encode_name) if field.takes_names else None
    kinds = _kinds(field.type)
    if kinds == {int} and field.only == "arrays":  # It shapes the results, so tracing may not know it.
        return Encoding(declared("SymInt"))
    if kinds == {int, tuple[int, ...]}:
        return Encoding(declared("int[]"), _encode_axes, _decode_axes)
    if len(kinds) > 1:
        return None
    (kind,) = kinds
    if kind in _SCALARS:
        return Encoding(declared(_SCALARS[kind]))
    items = set(get_args(kind)) - {...}
    if get_origin(kind) is tuple and items in ({int}, {float}, {bool}):
        default = list(default) if isinstance(default, tuple) else default
        return Encoding(declared(f"{_SCALARS[items.pop()]}[]"), None, _decode_tuple)
    return None


def _kinds(annotation: Any) -> set[Any]:
    """The types that an annotation allows, apart from None's."""
    if get_origin(annotation) is Literal:
        return {type(each) for each in get_args(annotation)} - {type(None)}
    if get_origin(annotation) in (None, tuple):
        return {annotation} - {type(None)}
    return {kind for part in get_args(annotation) for kind in _kinds(part)}


def _encode_list(tensors: Any) -> tuple[Any]:
    return (None if tensors is None else list(tensors),)


def _encode_axes(axis: Any) -> tuple[Any]:
    return ([axis] if isinstance(axis, int) else axis,)


def _decode_axes(axes: list[int] | None) -> Any:
    return axes[0] if axes is not None and len(axes) == 1 else _decode_tuple(axes)


def _decode_tuple(items: list[Any] | None) -> Any:
    return None if items is None else tuple(items)
