"""The arguments that name something to build: a built-in op at given shapes, or a user's file."""

import ast
import inspect
import runpy
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import tvm

import tvm_tile
from tvm_tile.runtime import Runner, trace
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.runtime.arrays.pointers import alias
from tvm_tile.schedules.common.views import View

_NOWHERE = 4096
"""An aligned address for arrays that are never read."""


def target_of(args: Namespace) -> Any:
    return tvm.target.Target(args.target) if args.target else Runner(args.engine, args.arch).target


def array_function(args: Namespace) -> Callable[..., Any] | None:
    """The op that the command names: a built-in, or one that a file declares. None for a file's PrimFuncs."""
    path, _, name = args.what.partition(":")
    if not path.endswith(".py"):
        exported = {name: getattr(tvm_tile, name) for name in tvm_tile.__all__}
        built_in = {name: each for name, each in exported.items() if _is_array_function(each)}
        if args.what not in built_in:
            raise ValueError(f"{args.what!r} is neither a .py file nor one of the ops {', '.join(built_in)}")
        return built_in[args.what]  # type: ignore[no-any-return]
    found = _names_in(args).get(name)
    if isinstance(found, type) and issubclass(found, tvm_tile.WholeOp):
        return tvm_tile.array_call(found)
    return found if _is_array_function(found) else None


def op_arguments(args: Namespace, function: Callable[..., Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments of an op's call. The arrays have shapes and dtypes, but no memory."""
    inputs = {x.array_name: x for x in vars(function)["array_call"].given if x.role == "input"}

    def array(name: str, text: str) -> Any:
        if text.startswith("["):  # Elements that matter, as offsets do.
            return _option(text)
        allowed = inputs[name].dtypes if name in inputs else ()
        return _array(text, args.dtype or ("float16" if not allowed or "float16" in allowed else allowed[0]))

    signature = inspect.signature(function)
    shapes = [text for text in args.arguments if "=" not in text]
    named = dict(text.split("=", 1) for text in args.arguments if "=" in text)
    try:
        given = signature.bind(*shapes, **named).arguments
    except TypeError as error:
        raise TypeError(f"{error}; {function.__name__} takes {', '.join(signature.parameters)}") from None
    positional = [array(name, text) for name, text in given.items() if name not in named]
    options = {
        name: array(name, x) if name in inputs or _is_shape(x) else _option(x) for name, x in named.items()
    }
    return positional, {"engine": args.engine, **options}


def functions_of(args: Namespace, target: Any) -> dict[str, Any]:
    """The PrimFuncs to build, by name."""
    op = array_function(args)
    if op is not None:
        positional, options = op_arguments(args, op)
        (function,) = trace(target, op, *positional, **options)
        return {op.__name__: function}
    path, _, wanted = args.what.partition(":")
    found: dict[str, Any] = {}
    for name, value in _names_in(args).items():
        if wanted in ("", name) and isinstance(value, tvm.IRModule):
            found |= {str(var.name_hint): function for var, function in value.functions_items()}
        elif wanted in ("", name) and isinstance(value, tvm.tirx.PrimFunc):
            found[name] = value
    if not found:
        named = f" named {wanted!r}, and no such op" if wanted else ""
        raise ValueError(f"{path} defines no PrimFunc or IRModule{named}")
    if args.arguments:
        raise ValueError("a file's functions have their own shapes and options, so it takes no ARGUMENT")
    return found


def _names_in(args: Namespace) -> dict[str, Any]:
    """What the command's file defines. It is run once."""
    if "file_names" not in args:
        args.file_names = runpy.run_path(args.what.partition(":")[0])
    return args.file_names  # type: ignore[no-any-return]


def _is_array_function(value: Any) -> bool:
    return inspect.isfunction(value) and "array_call" in vars(value)


def build(functions: dict[str, Any], target: Any) -> Any:
    named = {name: function.with_attr("global_symbol", name) for name, function in functions.items()}
    return tvm.tirx.build(tvm.IRModule(named), target=target)


def _array(text: str, default_dtype: str) -> Any:
    shape, _, dtype = text.partition(":")
    if not all(extent.isdecimal() for extent in shape.split("x")):
        raise ValueError(f"{text!r} is neither a shape such as 8x128 nor an option such as causal=True")
    view = View.dense(text, dtype_name(text, dtype or default_dtype), list(map(int, shape.split("x"))))
    return alias(view, _NOWHERE)


def _is_shape(text: str) -> bool:
    return text[:1].isdecimal() and ("x" in text or ":" in text)


def _option(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
