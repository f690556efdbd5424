"""Write an op, or a file's functions, as a shared library that needs only TVM's runtime."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.runtime import export_library

from . import workload


def add_arguments(parser: ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the library, such as matmul.so")


def main(args: Namespace) -> int:
    if not args.output.parent.is_dir():
        raise ValueError(f"--output: there is no folder {args.output.parent}")
    target = workload.target_of(args)
    if not args.target and target.kind.name == "cuda":  # A library may be loaded on a later card.
        target = tvm.target.Target({"kind": "cuda", "arch": target.arch})
    functions = workload.functions_of(args, target)
    if workload.array_function(args) is not None:
        # The shapes chose the plan. The library is right for any size and pointer.
        functions = {name: function.without_attr(UNALIGNED) for name, function in functions.items()}
    export_library(workload.build(functions, target), args.output)
    machine = target.attrs.get("arch") or target.attrs.get("mcpu") or target.kind.name
    print(f"Wrote {args.output} for {machine}:")
    for name, function in functions.items():
        print(f"  {name}({', '.join(map(_parameter, function.params))})")
    return 0


def _parameter(param: ir.Expr) -> str:
    if not tirx.is_buffer_var(param):
        return str(param.name)
    shape = ", ".join(str(ir.constant(extent) or "?") for extent in param.shape)
    return f"{param.name}: {param.dtype}[{shape}]"
