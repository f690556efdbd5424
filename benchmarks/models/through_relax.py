"""Build a model as the manual does, and time the build."""

import time
from collections.abc import Callable
from typing import Any

import torch
import tvm
from tvm import relax

from tvm_tile.relax import DispatchTileKernels
from tvm_tile.relax.torch import from_exported_program
from tvm_tile.runtime import Runner


def build(
    imported: Callable[..., Any], export: Callable[[], Any] | None = None
) -> tuple[Callable[..., Any], str]:
    """A function from torch tensors to the model's first output, and how long each step took.

    `imported` takes the result of any `export`.
    """
    target, marks = Runner("cpu").target, [time.process_time()]
    exported = [] if export is None else [export()]
    marks.append(time.process_time())
    mod = imported(*exported)
    marks.append(time.process_time())
    with target:
        mod = DispatchTileKernels()(mod)
    marks.append(time.process_time())
    main = relax.VirtualMachine(tvm.compile(mod, target), tvm.cpu())["main"]
    marks.append(time.process_time())

    def run(*inputs: torch.Tensor) -> Any:
        result = main(*inputs)
        return result if hasattr(result, "__dlpack__") else result[0]

    steps = zip(("export", "import", "pass", "compile"), marks, marks[1:], strict=False)
    parts = [f"{name} {stop - start:.1f}" for name, start, stop in steps if export or name != "export"]
    return run, f"Built in {marks[-1] - marks[0]:.1f} s: {', '.join(parts)}"


def build_exported(
    model: torch.nn.Module, inputs: tuple[Any, ...], **options: Any
) -> tuple[Callable[..., Any], str]:
    return build(from_exported_program, lambda: torch.export.export(model, inputs, **options))
