"""The arguments that name something to build: a built-in op at given shapes, or a user's file."""

import ast
import inspect
import runpy
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import tvm

import tvm_tile
from tvm_tile.engines import ENGINES
from tvm_tile.runtime import Runner, trace
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.runtime.arrays.pointers import alias
from tvm_tile.schedules.common.views import View

_NOWHERE = 4096
"""An aligned address for arrays that are never read."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "what",
        metavar="OP|FILE",
        help="an array op such as matmul, or FILE.py[:NAME] with TVMScript functions",
    )
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="an array, as 8x128 or 8x128:int8, or an option, as causal=True, op=sum or mask=8x8:bool",
    )
    parser.add_argument("--dtype", default="float16", help="of arrays that name none (default: %(default)s)")
    parser.add_argument("--engine", choices=list(ENGINES))
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--arch", help="such as sm_90a (default: this machine's GPU, else one that suits the engine)"
    )
    where.add_argument("--target", help="any TVM target, such as llvm")


def target_of(args: Namespace) -> Any:
    return tvm.target.Target(args.target) if args.target else Runner(args.engine, args.arch).target


def is_file(args: Namespace) -> bool:
    return str(args.what).partition(":")[0].endswith(".py")


def op_call(args: Namespace) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
    """The array op and its arguments. The arrays have shapes and dtypes, but no memory."""
    exported = {name: getattr(tvm_tile, name) for name in tvm_tile.__all__}
    ops = {
        name: each
        for name, each in exported.items()
        if inspect.isfunction(each) and "plan" in inspect.signature(each).parameters
    }
    if args.what not in ops:
        raise ValueError(f"{args.what!r} is neither a .py file nor one of the ops {', '.join(ops)}")
    positional = [_array(text, args.dtype) for text in args.arguments if "=" not in text]
    named = (text.split("=", 1) for text in args.arguments if "=" in text)
    options = {name: _option(text, args.dtype) for name, text in named}
    return ops[args.what], positional, {"engine": args.engine, **options}


def functions_of(args: Namespace, target: Any) -> dict[str, Any]:
    """The PrimFuncs to build, by name."""
    if not is_file(args):
        op, positional, options = op_call(args)
        functions = trace(target, op, *positional, **options)
        return {args.what + (f"_{n}" if len(functions) > 1 else ""): f for n, f in enumerate(functions)}
    if args.arguments:
        raise ValueError("a file's functions have their own shapes and options, so it takes no ARGUMENT")
    path, _, wanted = args.what.partition(":")
    found: dict[str, Any] = {}
    for name, value in runpy.run_path(path).items():
        if wanted in ("", name) and isinstance(value, tvm.IRModule):
            found |= {str(var.name_hint): function for var, function in value.functions_items()}
        elif wanted in ("", name) and isinstance(value, tvm.tirx.PrimFunc):
            found[name] = value
    if not found:
        raise ValueError(f"{path} defines no PrimFunc or IRModule" + f" named {wanted!r}" * bool(wanted))
    return found


def build(functions: dict[str, Any], target: Any) -> Any:
    named = {name: function.with_attr("global_symbol", name) for name, function in functions.items()}
    return tvm.tirx.build(tvm.IRModule(named), target=target)


def _array(text: str, default_dtype: str) -> Any:
    shape, _, dtype = text.partition(":")
    if not all(extent.isdecimal() for extent in shape.split("x")):
        raise ValueError(f"{text!r} is neither a shape such as 8x128 nor an option such as causal=True")
    view = View.dense(text, dtype_name(text, dtype or default_dtype), list(map(int, shape.split("x"))))
    return alias(view, _NOWHERE)


def _option(text: str, default_dtype: str) -> Any:
    if text[:1].isdecimal() and ("x" in text or ":" in text):
        return _array(text, default_dtype)
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
