"""The interfaces. Each makes a call ready to time, or gives None if it cannot express the call."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import tvm
from torch import Tensor
from tvm import relax
from tvm.script import tirx as T

import tvm_tile as tt
import tvm_tile.torch as ttt
from tvm_tile import cli, ir
from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program
from tvm_tile.runtime.arrays.dtypes import dtype_name
from tvm_tile.runtime.call.dispatch import jobs

from .features import Call

Ready = Callable[[], Any] | None
TARGET = tt.runtime.Runner("cpu").target


def _tensors(call: Call) -> list[Tensor]:
    return [each for each in (*call.operands, *call.options.values()) if isinstance(each, Tensor)]


def _is_plain(call: Call) -> bool:
    """Whether the call has only tensors, numbers and names."""
    return all(isinstance(each, Tensor) for each in call.operands) and not any(
        map(callable, call.options.values())
    )


def _results(call: Call) -> list[Tensor]:
    found = eager(call)()
    return [torch.empty_like(each).contiguous() for each in (found if isinstance(found, tuple) else [found])]


def _filling(function: Callable[..., Any], arguments: list[Any], results: list[Tensor]) -> Ready:
    return lambda: (function(*arguments), results[0])[1]


def eager(call: Call) -> Callable[[], Any]:
    return partial(call.peer, *_tensors(call))


def arrays(call: Call, length: int) -> Ready:
    return partial(getattr(tt, call.op), *call.operands, **call.options)


def custom_op(call: Call, length: int) -> Ready:
    options = {name: getattr(torch, x) if name == "out_dtype" else x for name, x in call.options.items()}
    is_taken = _is_plain(call) and "gate" not in options
    return partial(getattr(ttt, call.op), *call.operands, **options) if is_taken else None


def compiled(call: Call, length: int) -> Ready:
    """The peer itself, under our backend."""
    if not call.in_graphs:
        return None
    torch.compiler.reset()
    return partial(torch.compile(call.peer, backend="tvm_tile"), *_tensors(call))


def _built(function: Any) -> Any:
    return tvm.tirx.build(function, target=TARGET)["main"]


def script(call: Call, length: int, symbolic: bool, build: Callable[[Any], Any] = _built) -> Ready:
    """With `symbolic`, every size that equals the length is a variable."""
    op, operands, results = call.op, list(call.operands), _results(call)
    options = {name: each for name, each in call.options.items() if name not in ("k", "out_dtype")}
    if not isinstance(operands[-1], Tensor):
        a, weights = operands
        op, operands = "quantized_matmul", [a, weights.packed, weights.scales]
        options["group"] = weights.group
    variable = ir.Var("length", "int32") if symbolic else length
    passed = []

    def parameter(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        passed.append(each)
        shape, name = [variable if size == length else size for size in each.shape], f"x{len(passed)}"
        return ir.builder.arg(name, ir.buffer(name, shape, dtype_name(name, each.dtype), "global"))

    with ir.IRBuilder() as builder, ir.builder.prim_func(s_tir=True):
        ir.builder.func_name("main")
        buffers = [parameter(each) for each in (*operands, *results)]
        T.evaluate(getattr(T.tt, op)(*buffers, **{name: parameter(x) for name, x in options.items()}))
    return _filling(build(builder.get()), passed, results)


def relax_pass(call: Call, length: int) -> Ready:
    """The peer itself, exported with a symbolic length."""
    if not call.in_graphs:
        return None

    class Model(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> Tensor:
            return call.peer(*tensors)

    tensors, variable = tuple(_tensors(call)), torch.export.Dim("length")
    shapes = tuple({n: variable for n, size in enumerate(each.shape) if size == length} for each in tensors)
    mod = from_exported_program(torch.export.export(Model(), tensors, dynamic_shapes=(shapes,)))
    with TARGET:
        mod = DispatchTileKernels()(mod)
    main = relax.VirtualMachine(tvm.compile(mod, TARGET), tvm.cpu())["main"]
    return lambda: main(*tensors)[0]


def exported(call: Call, length: int) -> Ready:
    """The library that `tvm-tile export` writes for the call's shapes."""
    if not _is_plain(call) or call.op == "merge_attention":
        return None

    def text(each: Any) -> str:
        if not isinstance(each, Tensor):
            return str(each)
        return f"{'x'.join(map(str, each.shape))}:{dtype_name(call.op, each.dtype)}"

    words = [*map(text, call.operands), *(f"{name}={text(each)}" for name, each in call.options.items())]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = str(Path(folder, "library.so"))
        cli.main(["export", call.op, *words, "--engine", "cpu", "-o", path])
        function = tvm.runtime.load_module(path)[call.op]
    # Its parameters are the arrays as the kernel sees them.
    results = _results(call)
    out = tuple(results) if len(results) > 1 else results[0]
    (job,) = jobs(TARGET, getattr(tt, call.op), *call.operands, **call.options, out=out)
    views = job.calls[0].views().values()
    return _filling(
        function, [job.arguments[x.source].as_strided(x.shape, x.strides) for x in views], results
    )


ROUTES: dict[str, Callable[[Call, int], Ready]] = {
    "Arrays": arrays,
    "Custom op": custom_op,
    "TVMScript": partial(script, symbolic=False),
    "Symbolic": partial(script, symbolic=True),
    "tt.jit": partial(script, symbolic=True, build=tt.jit),
    "Compiled": compiled,
    "Relax": relax_pass,
    "Exported": exported,
}
