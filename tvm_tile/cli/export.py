"""Write a model, an op or a file's functions as a shared library that needs only TVM's runtime."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tvm_tile import ir
from tvm_tile.lowering.launcher import UNALIGNED
from tvm_tile.runtime import export_library
from tvm_tile.runtime.call import targets
from tvm_tile.runtime.export import require_linker

from . import export_model, workload

_PORTABLE = "x86-64-v3"


def main(args: Namespace) -> int:
    if not args.output.parent.is_dir():
        raise ValueError(f"--output: there is no folder {args.output.parent}")
    if args.output.resolve() == Path(args.what).resolve():
        raise ValueError("--output would write over the input")
    require_linker()
    is_model = args.what.lower().endswith(".onnx")
    target = _target(args, is_model)
    signatures = export_model.export(args, target) if is_model else _export_functions(args, target)
    machine = target.attrs.get("arch") or target.attrs.get("mcpu") or target.kind.name
    print(f"Wrote {args.output} for {machine}:", *signatures, sep="\n  ")
    if machine == _PORTABLE and not args.mcpu and "+avx512f" in targets.host().tvm.attrs.get("mattr", ()):
        print("It runs on any CPU with AVX2. For this machine's AVX-512, add --mcpu native.")
    return 0


def _target(args: Namespace, is_model: bool) -> Any:
    """A library may be loaded on another machine, so a default asks little of it."""
    if args.mcpu:
        return (targets.host() if args.mcpu == "native" else targets.cpu("--mcpu", args.mcpu)).tvm
    if is_model and not (args.arch or args.target or args.engine):
        has_avx2 = tvm.target.codegen.llvm_cpu_has_features(["avx2"], targets.host().tvm)
        return (targets.cpu("--mcpu", _PORTABLE) if has_avx2 else targets.host()).tvm
    target = workload.target_of(args)
    if not args.target and target.kind.name == "cuda":
        return tvm.target.Target({"kind": "cuda", "arch": target.arch})
    return target


def _export_functions(args: Namespace, target: Any) -> list[str]:
    functions = workload.functions_of(args, target)
    if workload.array_function(args) is not None:
        # The shapes chose the plan. The library is right for any size and pointer.
        functions = {name: function.without_attr(UNALIGNED) for name, function in functions.items()}
    export_library(workload.build(functions, target), args.output)
    return [f"{name}({', '.join(map(_parameter, function.params))})" for name, function in functions.items()]


def _parameter(param: ir.Expr) -> str:
    if not tirx.is_buffer_var(param):
        return str(param.name)
    shape = ", ".join(str(ir.constant(extent) or "?") for extent in param.shape)
    return f"{param.name}: {param.dtype}[{shape}]"
