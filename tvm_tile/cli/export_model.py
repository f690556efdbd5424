"""`tvm-tile export` for an ONNX model."""

import re
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import tvm
from tvm import relax

from tvm_tile import ir
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.dataflow import RESHAPES, op_name
from tvm_tile.runtime import export_library

_FREE = (*RESHAPES, "call_pure_packed", None)
"""What moves no data."""


def export(args: Namespace, target: Any) -> list[str]:
    """Write the library, and describe its function."""
    if args.dtype:
        raise ValueError("a model has its own dtypes, so it takes no --dtype")
    if find_spec("onnx") is None:
        raise ValueError("a model needs the package onnx: install it, or the extra of that name")
    from tvm_tile.relax.onnx import from_onnx

    shapes = _shapes(args.arguments)
    with _step(f"Importing {args.what}"):
        imported = from_onnx(args.what, shapes)
    with _step("Fusing"), target:
        mod = DispatchTileKernels(args.engine)(imported)
    fused, left = _calls(mod["main"])
    print(f"  Tile kernels: {_listed(fused)}\n  Left to TVM: {_listed(left)}")
    with _step("Compiling"):
        executable = tvm.compile(mod, target)
    with _step("Assembling and linking"):
        export_library(executable, args.output)
    main = imported["main"]
    result = main.body.body.ty
    results = result.fields if isinstance(result, relax.TupleType) else [result]
    params = ", ".join(f"{each.name}: {_type(each.ty)}" for each in main.params)
    return [f"main({params}) -> {', '.join(map(_type, results))}"]


def _shapes(arguments: Sequence[str]) -> dict[str, Any]:
    shapes = {}
    for text in arguments:
        name, _, shape = text.rpartition("=")
        if not name or not all(size.isdecimal() for size in shape.split("x")):
            raise ValueError(
                f"{text!r} is neither a size such as batch_size=1 nor a shape such as input_ids=1x128"
            )
        sizes = list(map(int, shape.split("x")))
        shapes[name] = sizes[0] if len(sizes) == 1 else sizes
    return shapes


@contextmanager
def _step(name: str) -> Iterator[None]:
    print(name, end="... ", flush=True)
    start, outcome = time.perf_counter(), "failed"
    try:
        yield
        outcome = f"{time.perf_counter() - start:.1f} s"
    except tvm.error.InternalError as error:
        raise ValueError(f"TVM cannot build this model: {error}") from error
    finally:
        print(outcome, flush=True)


def _calls(function: Any) -> tuple[Counter[str], Counter[str]]:
    """How often it calls each tile kernel, and each op of TVM's."""
    fused, left = Counter[str](), Counter[str]()
    for binding in ir.collect(function, relax.VarBinding):
        name = op_name(binding.value)
        if name == "call_tir":  # Functions that differ only in their shapes are numbered.
            name = re.sub(r"\d+$", "", binding.value.args[0].name_hint)
        if name is not None and name.startswith("tt_"):
            fused[name.removeprefix("tt_").removeprefix("compute_")] += 1
        elif name is not None and name not in _FREE:
            left[name] += 1
    return fused, left


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"


def _type(tensor: Any) -> str:
    sizes = (re.sub(r"T\.int64\((\d+)\)", r"\1", str(size)) for size in tensor.shape.values)
    return (
        f"{tensor.dtype}[{', '.join(sizes)}]"
        if isinstance(tensor.shape, relax.ShapeExpr)
        else str(tensor.dtype)
    )
